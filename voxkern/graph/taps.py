"""Turns 2x nearest upsampling and a 3-tap convolution into one transposed convolution.

Two of the three taps read the same element, so their weights can be added. Half precision is left alone:
rounding those sums would spoil a filter whose taps cancel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from voxkern.graph import calls
from voxkern.graph.nodes import example, note, replace


def merge_after_doubling(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=calls.convolution):
        kwargs: dict[str, Any] = node.kwargs
        has_only_upsampling = kwargs.keys() == {"parts", "weight", "bias", "window", "upsample"}
        if not has_only_upsampling or set(kwargs["upsample"] or ()) != {2}:
            continue
        (input, *others), window = kwargs["parts"], kwargs["window"]
        is_wide = all(tensor.element_size() >= 4 for tensor in map(example, (node, input)))
        if others or not is_wide or window["groups"] != 1:
            continue
        geometry = calls.geometry_of([example(input)], example(kwargs["weight"]), window, kwargs["upsample"])
        windows = [axis[1:] for axis in geometry.axes]
        pads_zeros = set(geometry.padding_modes) == {"zeros"}
        if pads_zeros and windows.count((3, 1, 1, 1, 1)) == len(kwargs["upsample"]):
            with graph.inserting_before(node):
                weight = graph.call_function(merged_taps, (kwargs["weight"],))
            window = {"stride": 2, "padding": 1, "output_padding": 0, "groups": 1, "dilation": 1}
            bias = kwargs["bias"]
            replace(node, calls.transposed_convolution, input=input, weight=weight, bias=bias, window=window)
            note(node, "merged the taps that read the same element")


def merged_taps(weight: Tensor) -> Tensor:
    for dim in range(2, weight.dim()):
        first, second, third = weight.unbind(dim)
        weight = torch.stack([third, second + third, first + second, first], dim)
    return weight.transpose(0, 1)
