"""Counts the bytes that a training step or a video's decoding moves, with no GPU: `python -m bench.traffic`.

Nothing is computed, and no tensor's memory is touched. torch's ops are modelled. voxkern's run their real
launchers for sm_90, up to the launch. bench/counts.md has the rules, and what they leave out.
"""

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

import voxkern
from bench.autoencoders import AUTOENCODERS, Autoencoder
from bench.models import MODELS, Model, nnunet
from bench.uncompiled import run_rewritten
from voxkern import _torch
from voxkern.deferred import state
from voxkern.runtime import launch

_BYTES_PER_SECOND, _FLOPS_PER_SECOND = 3e12, 800e12  # about what an H100 sustains, in half precision
_PRODUCTS = "igemm.fprop", "igemm.wgrad", "conv.pointwise", "conv.depthwise"  # kernels' modules
_WAYS = "torch", "back end", "fused"
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_OVERWRITE = {"copy_", "zero_", "fill_", "new_zeros", "new_ones", "zeros_like", "ones_like"}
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
    flops: float = 0
    live: int = 0  # bytes, of all that the run has allocated and still holds

    @property
    def seconds(self) -> float:
        return max(self.flops / _FLOPS_PER_SECOND, self.bytes / _BYTES_PER_SECOND)

    @property
    def kind(self) -> str:
        return next(kind for kind, parts in _KINDS.items() if any(part in self.name for part in parts))


def count(run: Callable[[], object]) -> list[Step]:
    """Its tensors are on the CPU, and need hold no values."""
    counter = _Counter()
    with (
        voxkern.testing.compile_for("sm_90"),
        mock.patch.object(launch, "start", counter.launch),
        mock.patch("voxkern.runtime.compiling.compile_ahead", lambda *_: None),  # noqa: PT008, a Mock holds tensors
        # A fused call leaves a dispatch mode every op as it comes, and hides its graphs from a later one.
        mock.patch.object(state, "has_dispatch_modes", bool),
        mock.patch.object(state, "unobserved", _torch.without_torch_function),
        counter,
    ):
        run()
    return counter.steps


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        start, keywords = len(self.steps), keywords or {}
        result = self._run(op, arguments, keywords)
        if "attention" in op.name():  # a CPU's has no formula
            query, key = arguments[:2]
            self._share(4 * query.numel() * key.shape[-2], start)
        elif formula := flop_registry.get(op.overloadpacket):
            self._share(formula(*arguments, **keywords, out_val=result), start)
        return result

    def _share(self, flops: float, start: int) -> None:
        """Among the steps of one op that multiply."""
        own = [at for at in range(start, len(self.steps)) if "voxkern" not in self.steps[at].name]
        launches = [
            at for at in range(start, len(self.steps)) if any(one in self.steps[at].name for one in _PRODUCTS)
        ]
        total = sum(self.steps[at].bytes for at in launches or own)
        for at in launches or own:
            self.steps[at] = self.steps[at]._replace(flops=flops * self.steps[at].bytes / total)

    def _run(self, op: Any, arguments: Any, keywords: Any) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace == "voxkern":
            op.decompose(*arguments, **keywords)  # which declines, and registers the op's FLOPs
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments, **keywords)
        if op.is_view or name in ("_unsafe_view", "as_strided_", "_local_scalar_dense"):
            return op(*arguments, **keywords)
        if name in _FREE:
            return self._held(op(*arguments, **keywords))
        if name == "equal":  # A fused call checks that a filter which it reads again has not changed.
            self._note(name, arguments)
            return True
        if op._schema.is_mutable:
            result = keywords.get("out", arguments[0])
        else:
            hollow, named = _hollow((arguments, keywords), "meta")
            named |= dict.fromkeys(named.keys() & {"device"}, "meta")
            result = self._held(_hollow(op(*hollow, **named), "cpu"))
            if all(one.numel() <= 1 for one in _tensors((arguments, result))):  # it may be a size
                return op(*arguments, **keywords)
        if name == "convolution_backward":  # a pass for each gradient
            moved = arguments[:3] * sum(arguments[-1][:2]) + arguments[:1] * arguments[-1][2]
        else:
            moved = [*arguments[name in _OVERWRITE :], result]
        if "norm" in name:  # once more, for the statistics or the sums
            moved += arguments[: 1 + ("backward" in name)]
        is_repack = name in ("clone", "_to_copy") and result.stride() != arguments[0].stride()
        self._note("repack" if is_repack else name, _tensors(moved))
        return result

    def launch(self, kernel: Any, programs: int, arguments: Any, constants: Any) -> None:
        distinct = {one.data_ptr(): one for one in sorted(_tensors((arguments, constants)), key=_bytes)}
        self._note(f"{kernel.fn.__module__}.{kernel.fn.__name__}", list(distinct.values()))

    def _note(self, name: str, tensors: Sequence[Tensor]) -> None:
        live = sum(storage.nbytes() for storage in self._live)
        self.steps.append(Step(name, sum(map(_bytes, tensors)), [one.shape for one in tensors], live=live))

    def _held(self, result: Any) -> Any:
        self._live.update(one.untyped_storage() for one in _tensors(result) if not one.is_meta)
        return result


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


def training_step(model: Model, through_back_end: bool = False, **patch: bool) -> list[Step]:
    """Forward and backward under float16 autocast, with no loss or optimiser. With no keywords, torch's."""
    network = model.make()
    if patch:
        voxkern.patch(network, **patch)
    if through_back_end:
        _compile(network)
    input = torch.empty(model.shape)

    def run() -> None:
        with _autocast():
            outputs = tree_leaves(network(input))
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])

    return count(run)


def decoding(autoencoder: Autoencoder, way: str = "torch", stores_fp8: bool = False) -> list[Step]:
    """In bfloat16, with the model's own chunks and its default tiling. `way` is one of `_WAYS`."""
    network = autoencoder.hollow()
    if stores_fp8:
        network.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    if way == "back end":
        _compile(network.decoder)
    elif way == "fused":
        voxkern.patch(network, fuse=True)
    latent = torch.empty(autoencoder.latent, dtype=torch.bfloat16)
    with torch.no_grad():
        return count(lambda: network.decode(latent))


def _compile(module: torch.nn.Module) -> None:
    """The rewritten graph runs as it is, so without Inductor's fusions."""
    torch.compiler.reset()
    module.compile(backend=run_rewritten)


@contextlib.contextmanager
def _autocast() -> Iterator[None]:
    """A CPU's, but it leaves pooling in half precision, as a GPU's does."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch("voxkern.ops.pool._autocast", lambda input, _: input),
        torch.autocast("cpu", torch.float16),
    ):
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for name in "avg_pool3d", "max_pool3d":
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        yield


def totals(steps: Sequence[Step]) -> tuple[float, float, float]:
    """The GB moved, the milliseconds at the rates above, and the GB at the peak."""
    moved, seconds = sum(step.bytes for step in steps), sum(step.seconds for step in steps)
    return moved / 1e9, seconds * 1e3, max(step.live for step in steps) / 1e9


def share_in_products(steps: Sequence[Step]) -> float:
    """Of the time: in convolutions, attention and linear layers."""
    return sum(step.seconds for step in steps if step.flops) / sum(step.seconds for step in steps)


def main() -> None:
    plain = MODELS["PlainConvUNet"]
    print(f"| Counted GB | {' | '.join(_KINDS)} | Total |")
    for title, steps in {
        "torch": training_step(plain),
        "torch, with no activation in place": training_step(
            plain._replace(make=partial(nnunet, inplace=False))
        ),
        "`patch(model)`": training_step(plain, channels_last=False),
        "`patch(model, channels_last=True)`": training_step(plain, channels_last=True),
        '`backend="voxkern"`': training_step(plain, through_back_end=True),
    }.items():
        figures = [
            *(sum(step.bytes for step in steps if step.kind == kind) / 1e9 for kind in _KINDS),
            totals(steps)[0],
        ]
        print(f"| {title} | {' | '.join(f'{one:.1f}' for one in figures)} |")
    print("\n| torch → back end | Input | GB | ms | Peak GB | Share of the time in products |")
    for name, model in MODELS.items():
        _print_row(name, model.shape, training_step(model), training_step(model, through_back_end=True))
    print(f"\n| {' → '.join(_WAYS)} | Latent | GB | ms | Peak GB | Share of the time in products |")
    for name, one in AUTOENCODERS.items():
        # Dynamo would unroll the loop in which this model builds its mask, once for each latent voxel.
        ways = _WAYS[::2] if name == "HunyuanVideo 1.5" else _WAYS
        _print_row(name, one.latent, *(decoding(one, way) for way in ways))
    wan = AUTOENCODERS["Wan 2.1"]
    _print_row("Wan 2.1, stored in FP8", wan.latent, *(decoding(wan, way, True) for way in _WAYS[::2]))


def _print_row(name: str, shape: Sequence[int], *runs: list[Step]) -> None:
    figures = [
        [f"{one:.1f}" for one in totals(steps)] + [f"{share_in_products(steps):.0%}"] for steps in runs
    ]
    cells = " | ".join(map(" → ".join, zip(*figures, strict=True)))
    print(f"| {name} | {'x'.join(map(str, shape))} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
