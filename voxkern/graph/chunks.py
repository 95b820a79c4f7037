"""Merges the calls of a layer that a model runs on a few samples or frames at a time for torch's sake.

In training each chunk has a backward call of its own, which reads that chunk, so they are left.
"""

import itertools
from typing import Any

from torch.fx import Graph, Node

from voxkern.graph import calls, report
from voxkern.graph.epilogues import has_epilogue
from voxkern.graph.nodes import (
    add_node,
    aten,
    cast,
    concatenated,
    is_backward,
    is_cast,
    layers,
    operand,
    options,
    replace,
    value,
)
from voxkern.graph.sizes import holds
from voxkern.graph.slices import Slice, sliced
from voxkern.graph.windows import Window


def join_chunks(graph: Graph) -> None:
    for node in layers(graph, aten.cat.default):
        if _are_alike(norms := concatenated(node, 0), calls.normalisation, "input"):
            given = options(norms[0])
            is_by_sample = given["settings"].kind == "group" and not (given["moments"] or given["residual"])
            if is_by_sample and (whole := _whole([options(norm)["input"] for norm in norms], 0, 0)):
                _join(node, norms, input=cast(node, whole, value(node).dtype))
        elif _are_alike(convs := concatenated(node, 2), calls.convolution, "parts"):
            chunks = [part for conv in convs for part in options(conv)["parts"]]
            if len(chunks) == len(convs) and _slides_along_time(convs[0]):
                given = options(convs[0])
                taps, stride = value(given["weight"]).shape[2], given["settings"].stride[0]
                # Each chunk must end with a whole window, and the next begin one stride after that window.
                are_whole = all(holds((value(chunk).shape[2] - taps) % stride == 0) for chunk in chunks)
                if are_whole and (whole := _whole(chunks, 2, taps - stride, unread=stride - 1)):
                    _join(node, convs, parts=[cast(node, whole, value(node).dtype)])


def _are_alike(chunks: list[Node], function: Any, varied: str) -> bool:
    """Return whether the nodes all call `function`, differ only in one operand, and have one user each."""
    if not chunks or any(chunk.target is not function or len(chunk.users) > 1 for chunk in chunks):
        return False
    # Autocast may have cast the parameters for each call.
    settings = [
        {name: _uncast(option) for name, option in options(chunk).items() if name != varied}
        for chunk in chunks
    ]
    return settings.count(settings[0]) == len(chunks) and len({value(chunk).dtype for chunk in chunks}) == 1


def _uncast(option: Any) -> Any:
    return (operand(option), value(option).dtype) if isinstance(option, Node) and is_cast(option) else option


def _slides_along_time(conv: Node) -> bool:
    settings = options(conv)["settings"]
    is_bare = not (
        has_epilogue(conv) or options(conv).get("history") or settings.upsample or settings.transposed
    )
    time = Window.of(conv).sides[0], settings.dilation[0]
    return is_bare and value(conv).dim() == 5 and time == ((0, 0), 1)


def _whole(chunks: list[Node], dim: int, overlap: int, unread: int = 0) -> Node | None:
    """Return the tensor that these chunks cover in order, if each shares `overlap` with the last.

    Up to `unread` entries may be left at its end.
    """
    if any(is_backward(user) for chunk in chunks for user in chunk.users):
        return None
    pieces = [_extent(operand(chunk) if is_cast(chunk) else chunk, dim) for chunk in chunks]
    whole = _adjoined(pieces, overlap)
    if not whole or not holds(whole.start == 0):
        return None
    return whole.source if holds(whole.stop + unread >= value(whole.source).shape[dim]) else None


def _extent(node: Node, dim: int) -> Slice:
    """Describe the node as a slice of the largest tensor that it is cut from."""
    if node.target is aten.clone.default:
        return _extent(operand(node), dim)
    if piece := sliced(node, dim):
        outer = _extent(piece.source, dim)
        return Slice(outer.source, outer.start + piece.start, outer.start + piece.stop)
    joined = _adjoined([_extent(part, dim) for part in concatenated(node, dim)], 0)
    return joined or Slice(node, 0, value(node).shape[dim])


def _adjoined(pieces: list[Slice], overlap: int) -> Slice | None:
    if len({piece.source for piece in pieces}) != 1:
        return None
    are_adjacent = all(
        holds(last.stop - overlap == piece.start) for last, piece in itertools.pairwise(pieces)
    )
    return pieces[0]._replace(stop=pieces[-1].stop) if are_adjacent else None


def _join(node: Node, chunks: list[Node], **whole: Any) -> None:
    layer = add_node(
        node, chunks[0].target, value(node), (), {**options(chunks[0]), **whole}, origin=chunks[0]
    )
    replace(node, layer)
    report.fused(layer, "chunked calls")
