"""Fuses a norm's statistics into the convolution before it, and its scaling into the convolution after it."""

from torch.fx import Graph, Node

from voxkern.geometry.activation import Activation
from voxkern.graph import calls, report
from voxkern.graph.epilogues import has_epilogue, is_activated
from voxkern.graph.nodes import (
    add_call,
    add_result,
    aten,
    is_cast,
    is_constant,
    layers,
    only_reader,
    operand,
    options,
    readers,
    replace,
    results,
    update,
    value,
)
from voxkern.graph.sizes import are_provably_equal
from voxkern.ops import views
from voxkern.ops.conv import UNIT_AXES
from voxkern.ops.library.normed_conv import Norm
from voxkern.passes.conv import ConvPass
from voxkern.portable.norm.moments import new_channel_moments
from voxkern.runtime import dispatch


def join_norms_and_convolutions(graph: Graph) -> None:
    for norm in layers(graph, calls.normalisation):
        conv, settings = options(norm)["input"], options(norm)["settings"]
        if conv.target is not calls.convolution or settings.kind == "rms" or options(norm)["moments"]:
            continue
        given = options(conv)
        if given["settings"].transposed or given.get("affine") or is_activated(conv):
            continue
        if not dispatch.is_surely_torch(given["settings"].backend, value(conv).device):
            update(norm, moments=add_result(conv, "moments", new_channel_moments(value(conv))))
            report.fused(conv, "norms' statistics")
            _fold_into_next_conv(norm)


def zero_cancelled_biases(graph: Graph) -> None:
    """A norm that takes off each channel's mean gives it a gradient that sums to 0, which is the bias's."""
    for conv in layers(graph, calls.convolution_backward):
        gradient = options(conv)["grad_output"]
        norm = operand(gradient) if gradient.target is calls.result else gradient
        if norm.target is not calls.normalisation_backward or gradient.args[1] != "input":
            continue
        settings, channels = options(norm)["settings"], value(gradient).shape[1]
        if settings.kind in ("group", "batch") and are_provably_equal([value(settings.groups)], [channels]):
            for bias in results(conv, "bias") if isinstance(channels, int) else ():
                last = reader if (reader := only_reader(bias)) and is_cast(reader) else bias
                like = {"dtype": value(last).dtype, "device": value(last).device}
                replace(last, add_call(last, aten.full.default, [channels], 0, **like))


def _fold_into_next_conv(norm: Node) -> None:
    given, convs = options(norm), readers(norm)
    settings, forward = given["settings"], [conv for conv in convs if conv.target is calls.convolution]
    if given["residual"] or given["slopes"] or len(forward) != 1 or not is_constant(settings):
        return
    # Running statistics need the pooled moments, which only the norm's own op gives.
    pooled = results(norm, "moments")
    if any(use.target is not calls.normalisation_backward for moments in pooled for use in moments.users):
        return
    activation = Activation(settings.activation, settings.slope)
    if all(_takes_prologue(conv, norm) for conv in convs) and _prologue_wins(forward[0], norm, activation):
        fields = Norm(settings.kind, settings.groups, settings.eps, *activation)
        normed = given["moments"], given["weight"], given["bias"], fields
        for conv in convs:
            update(conv, parts=[given["input"]], normed=normed)
        for moments in pooled:
            replace(moments, given["moments"])
        report.fused(forward[0], "norms as prologues")


def _takes_prologue(conv: Node, norm: Node) -> bool:
    if conv.target not in calls.CONVOLUTIONS or list(options(conv)["parts"]) != [norm]:
        return False
    settings = options(conv)["settings"]
    is_fused = has_epilogue(conv) or options(conv).get("history") or settings.upsample
    return not (is_fused or settings.transposed) and is_constant(settings)


def _prologue_wins(conv: Node, norm: Node, activation: Activation) -> bool:
    target, fakes = dispatch.current_target(), value([norm, options(conv)["weight"]])
    if target is None or not all(isinstance(size, int) for fake in fakes for size in fake.shape):
        return False
    shapes = [views.as_volume(fake, UNIT_AXES[fake.dim() - 2]).shape for fake in fakes]
    plain = ConvPass(
        "forward", options(conv)["settings"].geometry(*shapes), fakes[0].dtype, False, True, True
    )
    return plain.fused(normed=activation).prologue_wins(target.gpu)
