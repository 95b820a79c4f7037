"""After doubling, two of three taps meet the same entry. Added up, they make a transposed convolution.

In half precision the sums of the weights would be rounded, which spoils a filter whose taps cancel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from voxkern.graph import calls
from voxkern.graph.nodes import example, note, replace


def merge_after_doubling(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=calls.convolution):
        own: dict[str, Any] = node.kwargs
        if own.keys() != {"parts", "weight", "bias", "window", "upsample"} or set(own["upsample"] or ()) != {
            2
        }:
            continue
        (input, *others), window = own["parts"], own["window"]
        is_wide = all(one.element_size() >= 4 for one in map(example, (node, input)))
        if others or not is_wide or window["groups"] != 1:
            continue
        geometry = calls.geometry_of([example(input)], example(own["weight"]), window, own["upsample"])
        windows = [axis[1:] for axis in geometry.axes]
        if windows.count((3, 1, 1, 1, 1)) == len(own["upsample"]) and set(geometry.padding_modes) == {
            "zeros"
        }:
            with graph.inserting_before(node):
                weight = graph.call_function(merged_taps, (own["weight"],))
            window = {"stride": 2, "padding": 1, "output_padding": 0, "groups": 1, "dilation": 1}
            replace(
                node,
                calls.transposed_convolution,
                input=input,
                weight=weight,
                bias=own["bias"],
                window=window,
            )
            note(node, "merged the taps that meet the same entry")


def merged_taps(weight: Tensor) -> Tensor:
    for dim in range(2, weight.dim()):
        first, second, third = weight.unbind(dim)
        weight = torch.stack([third, second + third, first + second, first], dim)
    return weight.transpose(0, 1)
