"""Counts the bytes that nnU-Net's training step moves, with no GPU: `python -m bench.traffic`.

Nothing is computed, and no tensor's memory is touched. torch's ops are modelled. voxkern's run their real
launchers for sm_90, up to the launch. docs/benchmarks.md has the rules, and what they leave out.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import voxkern
from voxkern.runtime import launch

_FREE = {
    "_unsafe_view",
    "as_strided_",
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
_OVERWRITE = {"copy_", "zero_", "fill_"}
# By a part of the name of an op, or of a kernel and its module. The first match counts.
_KINDS = {
    "Repacks": ("pack", "unfold"),
    "Norms": ("norm",),
    "Convolutions": ("conv", "split_sum"),
    "Activations": ("relu",),
    "Other": ("",),
}


class Step(NamedTuple):
    """One of torch's ops, or one launch."""

    name: str
    bytes: int
    shapes: list[torch.Size]

    @property
    def kind(self) -> str:
        return next(kind for kind, parts in _KINDS.items() if any(part in self.name for part in parts))


def count(run: Callable[[], object]) -> list[Step]:
    """Its tensors are on the CPU, and need hold no values."""
    counter = _Counter()
    with (
        voxkern.testing.compile_for("sm_90"),
        mock.patch.object(launch, "start", counter.launch),
        mock.patch("voxkern.tuning.lookup.compile_if_new"),
        counter,
    ):
        run()
    return counter.steps


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = op.overloadpacket.__name__, keywords or {}
        if op.namespace == "voxkern":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments, **keywords)
        if op.is_view or name in _FREE:
            return op(*arguments, **keywords)
        if op._schema.is_mutable:
            result = keywords.get("out", arguments[0])
        else:
            hollow, named = _hollow((arguments, keywords), "meta")
            result = _hollow(op(*hollow, **named | dict.fromkeys(named.keys() & {"device"}, "meta")), "cpu")
        if name == "convolution_backward":  # a pass for each gradient
            moved = arguments[:3] * sum(arguments[-1][:2]) + arguments[:1] * arguments[-1][2]
        else:
            moved = [*arguments[name in _OVERWRITE :], result]
        if "norm" in name:  # once more, for the statistics or the sums
            moved += arguments[: 1 + ("backward" in name)]
        self._note(name, _tensors(moved))
        return result

    def launch(self, kernel: Any, programs: int, arguments: Any, constants: Any) -> None:
        distinct = {one.data_ptr(): one for one in sorted(_tensors((arguments, constants)), key=_bytes)}
        self._note(f"{kernel.fn.__module__}.{kernel.fn.__name__}", list(distinct.values()))

    def _note(self, name: str, tensors: Sequence[Tensor]) -> None:
        self.steps.append(Step(name, sum(map(_bytes, tensors)), [one.shape for one in tensors]))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensor: Tensor) -> int:
    """An expanded axis is read once."""
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not size)
    return math.prod(sizes) * tensor.element_size()


def _hollow(tree: Any, device: str) -> Any:
    return tree_map_only(
        Tensor, lambda one: torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device=device), tree
    )


def nnunet_step(inplace: bool = True, **patch: bool) -> list[Step]:
    """Forward and backward under float16 autocast, with no loss or optimiser. With no keywords, unpatched."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet  # type: ignore[import-untyped]

    blocks = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "conv_bias": True}
    blocks |= {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": inplace}, "deep_supervision": True}
    with torch.device("meta"):
        model = PlainConvUNet(
            1, 6, (32, 64, 128, 256, 320, 320), nn.Conv3d, 3, [1] + [2] * 5, 2, 3, 2, **blocks
        )
    model.to_empty(device="cpu")
    if patch:
        voxkern.patch(model, **patch)

    def run() -> None:
        with torch.autocast("cpu", torch.float16):
            outputs = model(torch.empty(2, 1, 128, 128, 128))
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])

    return count(run)


def main() -> None:
    print(f"| Counted GB | {' | '.join(_KINDS)} | Total |")
    for title, steps in {
        "torch": nnunet_step(),
        "torch, with no activation in place": nnunet_step(inplace=False),
        "`patch(model)`": nnunet_step(channels_last=False),
        "`patch(model, channels_last=True)`": nnunet_step(channels_last=True),
    }.items():
        totals: Counter[str] = Counter()
        for step in steps:
            totals[step.kind] += step.bytes
        figures = [*(totals[kind] for kind in _KINDS), totals.total()]
        print(f"| {title} | {' | '.join(f'{one / 1e9:.1f}' for one in figures)} |")


if __name__ == "__main__":
    main()
