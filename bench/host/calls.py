"""A call of each public op, in float16."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import voxkern

CHANNELS = 32


def _parameter(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.float16, requires_grad=True)


def public_calls(length: int) -> dict[str, Callable[[], Any]]:
    """Return {name: call}, on a batch of two inputs with `length` elements along each spatial axis."""
    calls: dict[str, Callable[[], Any]] = {}

    def add(name: str, rank: int, *arguments: Any, title: str = "", **options: Any) -> None:
        input = torch.empty(2, CHANNELS, *[length] * rank, dtype=torch.float16, requires_grad=True)
        calls[title or name] = functools.partial(getattr(voxkern, name), input, *arguments, **options)

    scale, bias = _parameter(CHANNELS), _parameter(CHANNELS)
    for rank in 1, 2, 3:
        weight = _parameter(CHANNELS, CHANNELS, *[3] * rank)
        add(f"conv{rank}d", rank, weight, bias, padding=1)
        add(f"conv_transpose{rank}d", rank, _parameter(CHANNELS, CHANNELS, *[2] * rank), bias, stride=2)
        add(f"coord_conv{rank}d", rank, _parameter(CHANNELS, CHANNELS + rank, *[3] * rank), bias, padding=1)
        add(f"max_pool{rank}d", rank, 2)
        add(f"avg_pool{rank}d", rank, 2)
    add("conv3d", 3, weight, bias, padding=1, activation="leaky_relu", title="conv3d with an activation")
    add("causal_conv3d", 3, weight, bias, padding=1)
    add("add_coords", 3)
    add("group_norm", 3, 8, scale, bias, activation="silu")
    add("instance_norm", 3, weight=scale, bias=bias, activation="leaky_relu")
    add("batch_norm", 3, torch.zeros(CHANNELS), torch.ones(CHANNELS), scale, bias, training=True)
    add("channel_rms_norm", 3, scale, activation="silu")
    add("interpolate", 3, scale_factor=2, mode="trilinear")
    add("interpolate_argmax", 3, scale_factor=2, mode="trilinear")
    templates, weights = (_parameter(CHANNELS, CHANNELS, 3, 3) for _ in range(2))
    offsets = _parameter(1, CHANNELS, CHANNELS, 1, 1)
    add("mex", 2, offsets, use_unshared_regions=False)
    add("similarity", 2, templates, weights, blocks=3, strides=1)
    add(
        "similarity_mex",
        2,
        templates,
        weights,
        offsets,
        similarity={"blocks": 3, "strides": 1},
        mex={"use_unshared_regions": False},
    )
    return calls
