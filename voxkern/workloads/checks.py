"""The self-check, which compares every kernel with the reference, using the configs that this GPU gets."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, float64

from voxkern._errors import ArgumentError
from voxkern.kernels.conv.sm90.config import NarrowConfig, WgradConfig, WideConfig
from voxkern.passes.conv import ConvOperands
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu, Target
from voxkern.runtime.dispatch import backend
from voxkern.runtime.plan import Operands
from voxkern.runtime.settings import tf32_allowed
from voxkern.tuning.exactness import poison
from voxkern.tuning.interface import Pass
from voxkern.tuning.lookup import config_for, forcing
from voxkern.tuning.records import Key
from voxkern.workloads import limits
from voxkern.workloads.accuracy import labels_share_of_bound, patch_shares_of_bound, shares_of_bound
from voxkern.workloads.catalogue import Layer, Workload
from voxkern.workloads.causal import CausalLayer
from voxkern.workloads.conv import LAYOUTS, ConvLayer, all_passes
from voxkern.workloads.coords import CoordLayer
from voxkern.workloads.fused import AffineLayer, FusedLayer
from voxkern.workloads.interpolate import ArgmaxLayer, InterpolationLayer
from voxkern.workloads.norm import FlooredRmsLayer, NormLayer
from voxkern.workloads.pool import PoolLayer
from voxkern.workloads.simnets import MexLayer, MixtureLayer, PatchLayer, SimilarityLayer
from voxkern.workloads.transposed import TransposedLayer

_SMALL_OUTPUT = (3, 10, 16)  # a full tile and a ragged one
_SMALLER_OUTPUT = (2, 5, 6)  # for wide layers, whose reference is slow
_SMALL_IMAGE = (6, 7)


@dataclass(frozen=True)
class Check:
    """Runs the configs of the full-sized workload, on a volume that is small enough for the reference."""

    workload: Workload
    layout: str
    tf32: bool = False
    spread: int = 1  # scales a SimNets layer's values. A large scale forces the exact fallback
    learns_epsilon: bool = False
    # Configs that are no default, for whichever passes they can run. The workload must then be small.
    configs: tuple[Config, ...] = ()

    def __post_init__(self) -> None:
        try:
            limits.check_reference(self._small)
        except ArgumentError as error:
            message = f"{self.workload.name} is too large for the reference, even on a small volume: {error}"
            raise ArgumentError(message) from error

    @property
    def name(self) -> str:
        return f"{self.workload.name} {self.layout}"

    def can_run(self, gpu: Gpu) -> bool:
        passes = self.workload.passes(self.layout, gpu) if self.configs else []
        return all(any(pass_.algorithm_for(config, gpu) for pass_ in passes) for config in self.configs)

    def run(self, target: Target) -> dict[str, float]:
        """Return each result's error, as a fraction of the bound."""
        if not self.can_run(target.gpu):  # Other kernels would pass in their place.
            raise RuntimeError(f"this GPU cannot run {self.configs}")
        layer = self._small
        if isinstance(layer, PoolLayer | InterpolationLayer):
            return self._run_pool(layer, target)
        if isinstance(layer, NormLayer):
            return self._run_norm(layer, target)
        if isinstance(layer, PatchLayer):
            return self._run_patches(layer, target)
        return self._run_conv(layer, target)

    @property
    def _small(self) -> Layer:
        full = self.workload.layer
        if self.configs:
            return full
        if isinstance(full, NormLayer | PoolLayer | InterpolationLayer):
            return full.reduced()
        if isinstance(full, PatchLayer):
            return full.with_output(2, _SMALL_IMAGE)
        wide = max(full.input[1], full.filters) > 64 or max(full.stride) > 2
        return full.with_output(2, _SMALLER_OUTPUT if wide else _SMALL_OUTPUT)

    def _passes(self, small: Layer, target: Target) -> list[tuple[Pass, Config]]:
        """Return the small layer's passes, each with the config that it gets at full size."""
        full = self.workload.named_passes(self.layout, target.gpu)
        named = replace(self.workload, layer=small).named_passes(self.layout, target.gpu)
        return [(pass_, self._config_for(full.get(name, pass_), target.gpu)) for name, pass_ in named.items()]

    def _config_for(self, pass_: Pass, gpu: Gpu) -> Config:
        own = (config for config in self.configs if pass_.algorithm_for(config, gpu))
        return next(own, None) or config_for(pass_, gpu)

    def _tuned_configs(self, small: Layer, target: Target) -> dict[Key, Config]:
        """Return the full-sized layer's tuned configs, keyed by the small layer's passes."""
        tuned = {
            pass_.key.plain_layer: config
            for pass_ in self.workload.passes(self.layout, target.gpu)
            if (config := config_for(pass_, target.gpu)) != pass_.default_config(target.gpu)
        }
        keys = (pass_.key for pass_ in replace(self.workload, layer=small).passes(self.layout, target.gpu))
        return {key: tuned[key.plain_layer] for key in keys if key.plain_layer in tuned}

    def _run_pool(self, small: PoolLayer | InterpolationLayer, target: Target) -> dict[str, float]:
        dtype = self.workload.dtype
        operands = small.random_operands(dtype, self.layout, torch.Generator(target.device).manual_seed(0))
        results: list[Tensor | None] = [None, None]
        argmax: list[Tensor] = []
        with target.launching():
            for index, (pass_, config) in enumerate(self._passes(small, target)):
                results[index], *argmax = _poisoned_run(pass_, config, [operands[index], *argmax, None])
        if isinstance(small, ArgmaxLayer) and results[0] is not None:
            return {"labels": labels_share_of_bound(small, operands[0], results[0])}
        return shares_of_bound(small, operands, results)

    def _run_norm(self, small: NormLayer, target: Target) -> dict[str, float]:
        dtype = self.workload.dtype
        operands = small.random_operands(dtype, self.layout, torch.Generator(target.device).manual_seed(0))
        named, (forward, *rest) = small.named(operands[:-1]), self._passes(small, target)
        with target.launching():
            output, moments = _poisoned_run(*forward, named)
            gradients = [
                _poisoned_run(*pair, [named.input, moments, *named[2:], operands[-1]]) for pair in rest
            ]
        # Pad with None where no pass gives a gradient: in inference, or for a residual with no activation.
        results = [output, *itertools.chain(*gradients), *[None] * len(operands)]
        return shares_of_bound(small, operands, results[: len(operands)])

    def _run_patches(self, small: PatchLayer, target: Target) -> dict[str, float]:
        """Check through the public op. Default configs depend on the size, so only tuned ones are forced."""
        generator = torch.Generator(target.device).manual_seed(0)
        operands = small.random_operands(self.workload.dtype, self.layout, generator)
        for operand in operands[:2]:
            operand.mul_(self.spread)
        if self.learns_epsilon:
            operands.insert(-1, torch.ones((), device=target.device))
        with tf32_allowed(matmul=False), backend("triton"), forcing(self._tuned_configs(small, target)):
            results = all_passes(small.in_voxkern, operands)
        return patch_shares_of_bound(small, operands, results)

    def _run_conv(self, small: ConvLayer, target: Target) -> dict[str, float]:
        dtype = self.workload.dtype
        generator = torch.Generator(target.device).manual_seed(0)
        operands = small.new_operands(dtype, LAYOUTS[self.layout], target.device)
        for operand in operands:
            operand.normal_(generator=generator)
            if self.tf32:  # operands that TF32 holds exactly keep the bound as tight as without it
                operand.copy_(operand.half())
        input, weight, bias, grad_output = operands
        own_weight = weight[:, : small.geometry.in_channels]
        backward_args = ConvOperands([input], own_weight, grad_output=grad_output).flatten()
        arguments: list[Operands] = [
            small.forward_operands(input, weight, bias).flatten(),
            backward_args,
            backward_args,
            [grad_output, None] if isinstance(small, CoordLayer) else backward_args,
        ]

        results: list[Tensor | None] = [None] * 4
        with tf32_allowed(self.tf32), target.launching():
            passes = self._passes(small, target)
            has_parts = isinstance(small, FusedLayer) or (isinstance(small, CausalLayer) and small.cache)
            if has_parts and self.workload.train:  # Only the op assembles the parts' gradients.
                with backend("triton"), forcing({pass_.key: config for pass_, config in passes}):
                    results, passes = [*all_passes(small.in_voxkern, operands)], passes[:1]
            for index, (pass_, config) in enumerate(passes):
                results[index] = _poisoned_run(pass_, config, arguments[index])[0]
        if isinstance(small, CoordLayer) and results[2] is not None and results[3] is not None:
            added = results[3][:, :-1].unflatten(1, (-1, *small.kernel))
            results[2:] = torch.cat([results[2], added], 1), results[3][:, -1]
        with tf32_allowed(False):
            return shares_of_bound(small, operands, results, tf32=self.tf32)


def _poisoned_run(pass_: Pass, config: Config, operands: Operands) -> list[Tensor]:
    """Run the pass into a poisoned result, so that an element which no kernel writes is caught."""
    results = pass_.new_results(operands[0].device)
    poison(results[0])
    pass_.run_into(config, operands, results)
    return results


def standard_checks() -> list[Check]:
    """Return checks that cover every portable kernel, dtype and layout, with the commonest first."""
    return _conv_checks() + _pool_checks() + _norm_checks() + _interpolation_checks() + _patch_checks()


def hopper_checks(gpu: Gpu) -> list[Check]:
    """Return the checks of the Hopper kernels, if this GPU runs them.

    The sizes are ragged, and the programs few, so that each program crosses from one tile into the next.
    """

    def check(name: str, layer: ConvLayer, dtype: torch.dtype, *configs: Config) -> Check:
        workload = Workload(f"sm90-{name}", "check", layer, dtype, train=name != "causal")
        return Check(workload, "channels_last", configs=configs)

    narrow, wide = ConvLayer((2, 32, 4, 13, 19), 32), ConvLayer((1, 64, 2, 9, 19), 128)
    odd, strided = ConvLayer((1, 48, 3, 9, 19), 48), ConvLayer((1, 32, 5, 19, 38), 64, stride=(2, 2, 2))
    cached = CausalLayer((1, 96, 4, 13, 17), 96, padding=((1, 1),) * 2, padding_mode="replicate", cache=True)
    fused = FusedLayer((1, 64, 3, 7, 9), 32, parts=(32, 32), upsample=(1, 2, 2), residual=True)
    narrow_wgrad = WgradConfig(32, 32, 8, 3, True)
    checks = [
        check("narrow", narrow, float16, NarrowConfig(32, 3, 3), narrow_wgrad),
        check("wide", wide, float16, WideConfig(64, 2, 4, False), WgradConfig(64, 64, 8, 12, False)),
        check("strided", strided, float16, WideConfig(32, 2, 3, True)),
        check("48", odd, bfloat16, NarrowConfig(48, 2, 2), WgradConfig(48, 48, 8, 6, False)),
        check("causal", cached, bfloat16, WideConfig(96, 3, 1, False)),
        check("fused", replace(fused, activation="silu"), bfloat16, NarrowConfig(32, 2, 3), narrow_wgrad),
        check("coord", CoordLayer(narrow.input, 32), float16, NarrowConfig(32, 2, 3)),
    ]
    return [check for check in checks if check.can_run(gpu)]


def _pool_checks() -> list[Check]:
    stem = PoolLayer(True, (2, 8, 4, 6, 32), (3, 3, 3), (2, 2, 2), ((1, 1),) * 3, (1, 1, 1))
    border = replace(stem, is_max=False, padding=((2, 0), (0, 1), (1, 1)), count_include_pad=False)
    rows = [
        ("max-pool", stem, float16, "contiguous"),
        ("max-pool-dilated", replace(stem, dilation=(1, 2, 3), ceil_mode=True), float32, "channels_last"),
        ("avg-pool-border", border, bfloat16, "channels_last"),
    ]
    return [Check(Workload(name, "check", layer, dtype), layout) for name, layer, dtype, layout in rows]


def _norm_checks() -> list[Check]:
    volume, odd = (2, 32, 8, 8, 8), (2, 6, 7, 9, 11)
    rows = [
        ("instance", NormLayer("instance_norm", volume, "leaky_relu"), float16, "channels_last"),
        ("group", NormLayer("group_norm", odd, "prelu", True, num_groups=2), float32, "contiguous"),
        ("batch", NormLayer("batch_norm", volume, "gelu"), bfloat16, "contiguous"),
        ("rms", NormLayer("channel_rms_norm", odd, "silu"), bfloat16, "channels_last"),
        ("floored", FlooredRmsLayer("channel_rms_norm", odd), float32, "channels_last"),
    ]
    return [
        Check(Workload(f"norm-{name}", "check", layer, dtype), layout) for name, layer, dtype, layout in rows
    ]


def _interpolation_checks() -> list[Check]:
    doubled = InterpolationLayer((2, 8, 4, 6, 32), scale_factor=2, mode="trilinear")
    rows = [
        ("trilinear", doubled, float16, "contiguous"),
        ("nearest", replace(doubled, scale_factor=(1, 2, 2), mode="nearest"), bfloat16, "channels_last"),
        (
            "resize",
            replace(doubled, scale_factor=(0.7, 1, 1.4), align_corners=True),
            float32,
            "channels_last",
        ),
    ]
    labels = ArgmaxLayer((2, 22, 3, 3, 9), (7, 5, 23), mode="trilinear")
    return [
        *(Check(Workload(name, "check", layer, dtype), layout) for name, layer, dtype, layout in rows),
        Check(Workload("labels", "check", labels, float16, train=False), "contiguous"),
    ]


def _patch_checks() -> list[Check]:
    def check(name: str, layer: PatchLayer, dtype: torch.dtype, layout: str, **options: Any) -> Check:
        return Check(Workload(name, "check", layer, dtype), layout, **options)

    image = (2, 4, 32, 32)
    mex = MexLayer(image, 20, (4, 3, 3), padding=(0, 1, 1), use_unshared_regions=False)
    pointwise = MexLayer((2, 32, 8, 8), 70, (32, 1, 1), softmax_mode=True, unshared_offset_region=(2,))
    pool = MexLayer(image, 1, (1, 3, 3), (1, 2, 2), unshared_offset_region=(1, 2, 2), epsilon=-2.0)
    l2 = SimilarityLayer(image, 20, (2, 3), (1, 1))
    volume = MexLayer(
        (2, 4, 8, 16, 16), 20, (4, 2, 1, 3), (1,) * 4, (0, 1, 0, 1), unshared_offset_region=(2,)
    )
    windowed = replace(mex, input=(2, 20, 32, 32), blocks=(20, 2, 3))
    mixture = MixtureLayer((2, 2, 8, 16, 16), 40, (2, 2, 2), (1, 1, 1), (0, 0, 1), outputs=5)
    marginal = replace(
        l2, padding=(1, 1), normalization_term=True, ignore_nan_input=True, out_of_bounds_value=math.nan
    )
    return [
        check("mex", pointwise, float32, "contiguous"),
        check("mex-learnt", mex, float16, "channels_last", learns_epsilon=True),
        check("mex-flat", replace(mex, epsilon=1e-4), float32, "contiguous"),
        check("mex-wide", replace(mex, num_instances=5), float32, "contiguous", spread=256),
        check("max-plus", replace(mex, num_instances=5, epsilon=math.inf), bfloat16, "contiguous"),
        check("mex-pool", pool, float64, "contiguous"),
        check("l2", l2, float32, "contiguous"),
        check("l2-marginal", marginal, float32, "channels_last"),
        check("mex-volume", volume, float32, "channels_last"),
        check("mex-windowed", windowed, float32, "channels_last"),
        check("mex-redone", windowed, float32, "contiguous", spread=256),
        check("mixture", mixture, float32, "contiguous"),
        check("l1", replace(l2, num_instances=5, similarity_function="L1"), float16, "contiguous"),
    ]


def _conv_checks() -> list[Check]:
    volume = (2, 32, 64, 128, 128)
    narrow, no_padding = ConvLayer(volume, 32), ((0, 0),) * 3
    flat = replace(narrow, kernel=(2, 1, 3), padding=((1, 0), (0, 0), (2, 1)))
    rows = [
        ("diagonal", narrow, float16, "contiguous"),
        ("wide", replace(flat, input=(2, 128, 32, 32, 32), filters=136), bfloat16, "channels_last"),
        ("strided", replace(narrow, input=(2, 16, 64, 64, 64), stride=(1, 2, 2)), bfloat16, "contiguous"),
        ("phases", replace(narrow, input=(2, 32, 32, 32, 32), stride=(2, 2, 2)), float16, "channels_last"),
        (
            "slices",
            ConvLayer((1, 96, 4, 192, 128), 96, (2, 3, 1), padding=((1, 0), (1, 1), (0, 0))),
            bfloat16,
            "contiguous",
        ),
        ("coord", CoordLayer(volume, 32), bfloat16, "contiguous"),
        (
            "coord-radius",
            CoordLayer(volume, 8, (1, 2, 3), padding_mode="reflect", radius=True),
            float32,
            "channels_last",
        ),
        ("depthwise", replace(narrow, groups=32), float16, "contiguous"),
        (
            "depthwise-up",
            TransposedLayer((2, 6, 32, 32, 32), 12, (2, 1, 3), (1, 1, 2), flat.padding, groups=6),
            bfloat16,
            "channels_last",
        ),
        ("stem", replace(narrow, input=(2, 1, 64, 128, 128)), float16, "contiguous"),
        ("head", ConvLayer(volume, 3, (1, 1, 1), padding=no_padding), float16, "contiguous"),
        ("up", TransposedLayer(volume, 16, (2, 2, 2), (2, 2, 2), no_padding), float16, "contiguous"),
        ("split", replace(flat, input=(1, 256, 2, 4, 4), filters=16), float16, "contiguous"),
        (
            "causal",
            CausalLayer(volume, 16, (3, 1, 2), padding=((0, 0), (1, 0)), cache=True),
            bfloat16,
            "channels_last",
        ),
        (
            "fused",
            FusedLayer(
                volume, 16, (2, 1, 2), parts=(24, 8), upsample=(1, 2, 1), residual=True, activation="silu"
            ),
            bfloat16,
            "channels_last",
        ),
        ("affine", AffineLayer(volume, 32, (2, 1, 2), activation="relu"), float16, "channels_last"),
        ("tf32", flat, float32, "channels_last"),
        ("reflect", replace(flat, padding_mode="reflect"), float16, "channels_last"),
        (
            "replicate-odd",
            replace(flat, input=(1, 3, 45, 91, 75), filters=5, padding_mode="replicate"),
            float16,
            "contiguous",
        ),
        ("circular-grouped", replace(flat, groups=2, padding_mode="circular"), float32, "contiguous"),
        ("dilated", replace(flat, input=(1, 6, 9, 9, 9), dilation=(2, 1, 2)), float64, "channels_last"),
    ]
    return [
        Check(Workload(name, "check", layer, dtype, train=name != "affine"), layout, name == "tf32")
        for name, layer, dtype, layout in rows
    ]
