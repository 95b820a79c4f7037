"""Seeded random layers, which grow until they are worth timing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Any, Self

import torch
from torch import Tensor

import voxkern
from voxkern.portable.cpu import overruns_in_channels_last
from voxkern.workloads.causal import CausalLayer
from voxkern.workloads.conv import ConvLayer
from voxkern.workloads.transposed import TransposedLayer

_TAPS = {1: (1, 2, 3, 3, 4, 5, 7, 9, 15), 2: (1, 2, 3, 3, 3, 4, 5, 7), 3: (1, 2, 3, 3, 3, 4, 5)}
_MOST_PRODUCTS = 2**30  # before it grows; a few larger layers would take most of the run
_MODES = ("zeros",) * 6 + ("reflect", "replicate", "circular")


@dataclass(frozen=True)
class Pool:
    """Unlike `PoolLayer`, of any rank."""

    name: str
    input: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.input, tuple(self.in_torch(torch.empty(self.input, device="meta")).shape)

    def in_torch(self, input: Tensor) -> Any:
        return self._in(torch.nn.functional, input)

    def in_voxkern(self, input: Tensor) -> Any:
        return self._in(voxkern, input)

    def _in(self, library: object, input: Tensor) -> Any:
        op = getattr(library, self.name)
        return op(input, self.kernel, self.stride, self.padding, ceil_mode=self.ceil_mode)


@dataclass(frozen=True)
class Row:
    layer: ConvLayer | Pool
    dtype: torch.dtype
    channels_last: bool
    gradients: tuple[int, ...]  # the operands that need one, counted from the input

    def grown(self) -> Self:
        """With about twice the input. Axes take turns, from the last."""
        shape = list(self.layer.input)
        dim = min(reversed(range(2, len(shape))), key=shape.__getitem__)
        shape[dim] = 2 * shape[dim] - shape[dim] % 2
        return replace(self, layer=replace(self.layer, input=tuple(shape)))

    def steps(self) -> list[Callable[[], object]]:
        """torch's, then voxkern's."""
        *operands, grad_output = map(self._operand, self.layer.shapes)
        if grad_output.dim() == 3:  # at rank 1 data can be transposed, but no module's weight is
            operands[1:] = [torch.rand(operand.shape, dtype=self.dtype) for operand in operands[1:]]
        leaves = [operands[index].requires_grad_() for index in self.gradients]

        def step(op: Callable[..., Tensor]) -> Callable[[], object]:
            if not leaves:
                return lambda: op(*operands)
            return lambda: torch.autograd.grad(op(*operands), leaves, grad_output)

        return [step(self.layer.in_torch), step(self.layer.in_voxkern)]

    def _operand(self, shape: tuple[int, ...]) -> Tensor:
        if self.channels_last and len(shape) > 1:
            return torch.rand(shape[0], *shape[2:], shape[1], dtype=self.dtype).movedim(-1, 1)
        return torch.rand(shape, dtype=self.dtype)


def draw(random: Random) -> Row:
    """On an input that holds only a few windows."""
    kind = random.choice(["plain"] * 5 + ["transposed"] * 2 + ["causal", "max", "avg"])
    rank = 3 if kind == "causal" else random.choice([1, 2, 2, 3, 3, 3])
    batch = random.choice([1, 1, 1, 2, 4, 16])
    is_pool = kind in ("max", "avg")
    layer = _pool(random, kind, rank, batch) if is_pool else _conv(random, kind, rank, batch)
    if isinstance(layer, ConvLayer) and layer.products[2] * math.prod(layer.weight) > _MOST_PRODUCTS:
        return draw(random)
    dtype = random.choice([torch.float32] * 4 + [torch.bfloat16, torch.float64])
    if kind == "avg" and rank == 3 and dtype == torch.bfloat16:  # torch has no such kernel
        dtype = torch.float32
    gradients = random.choice([(), (0,)] if is_pool else [(), (), (0, 1, 2), (0, 1, 2), (1, 2)])
    channels_last = random.random() < 0.5
    if channels_last and isinstance(layer, ConvLayer) and overruns_in_channels_last(layer.geometry):
        gradients = ()  # torch's side would crash
    return Row(layer, dtype, channels_last, gradients)


def _pool(random: Random, kind: str, rank: int, batch: int) -> Pool:
    kernel = _per_axis(random, rank, (2, 2, 3, 3, 5))
    stride = random.choice([kernel, _per_axis(random, rank, (1, 2))])
    padding = random.choice([(0,) * rank, tuple(taps // 2 for taps in kernel)])
    input = (batch, _count(random, 1024), *(taps + random.randint(1, 4) for taps in kernel))
    return Pool(f"{kind}_pool{rank}d", input, kernel, stride, padding, random.random() < 0.2)


def _conv(random: Random, kind: str, rank: int, batch: int) -> ConvLayer:
    kernel = _per_axis(random, rank, _TAPS[rank])
    stride = _per_axis(random, rank, (1, 2, 2) if kind == "transposed" else (1, 1, 1, 1, 2, 2, 3))
    dilation = _per_axis(random, rank, (1, 1, 1, 1, 1, 2, 3) if max(kernel) <= 5 else (1,))
    reaches = [(taps - 1) * step for taps, step in zip(kernel, dilation, strict=True)]
    same = tuple((reach // 2, reach - reach // 2) for reach in reaches)
    padding = random.choice([same, same, ((0, 0),) * rank])

    form = random.choice(["dense"] * 4 + ["grouped", "depthwise"])
    groups = 1 if form == "dense" else 1 + _count(random, 31 if form == "grouped" else 1023)
    channels, filters = _count(random, 1024 // groups), _count(random, 1024 // groups)
    if form == "depthwise":
        channels, filters = 1, random.choice([1, 1, 1, 2, 4])
    input = (batch, groups * channels, *(reach + random.randint(2, 5) for reach in reaches))
    layer = input, groups * filters, kernel, stride
    if kind == "transposed":
        return TransposedLayer(*layer, padding, dilation, groups)
    mode = random.choice(_MODES)
    if kind == "causal":
        time_mode = random.choice(["zeros", "replicate"])
        return CausalLayer(*layer, padding[1:], dilation, groups, mode, time_mode, random.random() < 0.3)
    return ConvLayer(*layer, padding, dilation, groups, mode)


def _per_axis(random: Random, rank: int, choices: tuple[int, ...]) -> tuple[int, ...]:
    """Mostly the same on every axis."""
    return (
        (random.choice(choices),) * rank if random.random() < 0.75 else tuple(random.choices(choices, k=rank))
    )


def _count(random: Random, most: int) -> int:
    """Log-uniform. Half of them are powers of two, as in most models."""
    exponent = random.uniform(0, math.log2(most))
    return min(round(2 ** (round(exponent) if random.random() < 0.5 else exponent)), most)
