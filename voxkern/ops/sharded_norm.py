"""The norms on `DTensor`s. Ranks exchange only the moments, and two sums in the backward pass."""

from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.distributed.shards import Shards
from voxkern.ops.library import norm as library
from voxkern.ops.library.norm import NormSettings
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.norm.formulas import NormOperands


@_torch.never_compiled
def norm(operands: NormOperands, settings: NormSettings) -> tuple[Tensor, Tensor]:
    """Apply `library.norm` to a sharded input."""
    input, *vectors, residual = operands
    shards = Shards(input, residual)
    local = NormOperands(shards.local(input), *shards.parameters(*vectors), shards.local(residual))  # type: ignore[call-arg]
    if settings.kind in ("fixed", "rms"):
        output, moments = library.norm(local, settings)
    else:
        output, moments = _GlobalNorm.apply(shards, settings, settings.geometry(input.shape).set_size, *local)
    saved = [input, None if settings.activation == "none" else residual]
    output = shards.joined(output, input.shape[shards.dim], settings.channels_last, saved)
    return output, shards.by_sample(moments) if settings.kind == "group" else moments


class _GlobalNorm(torch.autograd.Function):
    """A norm with moments reduced over all ranks. `count` is the global number of elements per statistic."""

    @staticmethod
    def forward(ctx: Any, shards: Shards, settings: NormSettings, count: int, *given: Any) -> Any:
        operands, over_batch = NormOperands(*given), settings.kind == "batch"
        fraction = settings.geometry(operands.input.shape).set_size / max(count, 1)
        bare = NormOperands(operands.input, None, None, None, None, None)
        rank_mean, rank_variance = library.norm(bare, settings._replace(activation="none"))[1].unbind(2)
        mean = shards.summed(fraction * rank_mean, over_batch)
        variance = shards.summed(fraction * (rank_variance + (rank_mean - mean).square()), over_batch)
        operands = operands._replace(moments=torch.stack([mean, variance], 2))
        ctx.save_for_backward(*operands)
        ctx.mark_non_differentiable(operands.moments)
        ctx.layer = shards, settings, count
        return library.norm(operands, settings)[0], operands.moments

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> Any:
        """Compute dx = (g - mean(g) - u * mean(g * u)) / std, for the normalised input u and its gradient g.

        With fixed moments, the op returns the first term, and the two sums as its parameters' gradients.
        """
        (shards, settings, count), tensors = ctx.layer, ctx.saved_tensors  # a checkpoint unpacks only once
        input, moments, weight, bias, slopes, residual = tensors
        if len(moments) == 0:  # neither this rank nor those that it reduces with have a sample
            needed = zip(tensors, ctx.needs_input_grad[3:], strict=True)
            return None, None, None, *(torch.zeros_like(saved) if needs else None for saved, needs in needed)
        channels, groups = input.shape[1], settings.groups
        ones = input.new_ones(channels, dtype=accumulator_dtype(input.dtype))
        gain, shift = ones * (1 if weight is None else weight), ones * (0 if bias is None else bias)
        fixed = settings._replace(kind="fixed", groups=channels)
        # A fixed norm takes one set of moments, so per-sample moments need one call per sample.
        samples = [slice(i, i + 1) for i in range(len(input))] if len(moments) > 1 else [slice(None)]
        moments = moments.repeat_interleave(channels // groups, 1)
        calls = [
            NormOperands(input[n], moments[n], gain, shift, slopes, None if residual is None else residual[n])
            for n in samples
        ]
        results = [
            library.norm_gradients(grad_output[n], call, fixed, NormOperands._fields)
            for n, call in zip(samples, calls, strict=True)
        ]
        sums = torch.stack([torch.stack([grads["weight"], grads["bias"]]) for grads in results])  # type: ignore[list-item]
        group_sums = (sums * gain).unflatten(2, (groups, -1)).sum(3)
        means = shards.summed(group_sums, settings.kind == "batch") / count
        scale = (moments[:, None, :, 1] + settings.eps).rsqrt()
        terms = -means.repeat_interleave(channels // groups, 2) * scale
        plain = fixed._replace(activation="none")
        for call, grads, (slope, offset) in zip(calls, results, terms, strict=True):
            correction = NormOperands(*call[:2], slope, offset, None, grads["input"])
            grads["input"] = library.norm(correction, plain)[0]
        operands = NormOperands(*tensors)
        return None, None, None, *(_combined(name, results, operands) for name in NormOperands._fields)


def _combined(name: str, results: list[Any], saved: NormOperands) -> Any:
    if name == "moments" or getattr(saved, name) is None:
        return None
    parts = [grads[name] for grads in results]
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts) if name in ("input", "residual") else torch.stack(parts).sum(0)
