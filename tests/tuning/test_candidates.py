"""Every portable config that the tuner would try on an H100 compiles, and is right in the interpreter.

Each runs once, on a small copy of the first workload that offers it. A compile takes several times as long as
a run, so the sweep compiles enough of them to have every pair of fields' values, and `exhaustive` the rest.
The interpreter cannot run the Hopper kernels, so `tests/hopper` takes their configs.
"""

import collections
import itertools
from dataclasses import replace

import pytest
import torch

import voxkern
from voxkern.kernels.conv.igemm import variants
from voxkern.kernels.simnets.heuristic import is_windowed
from voxkern.passes.conv import ConvPass
from voxkern.testing import _GPUS
from voxkern.tuning.exactness import largest_error, poison
from voxkern.workloads import catalogue
from voxkern.workloads.conv import LAYOUTS, ConvLayer
from voxkern.workloads.simnets import MexLayer, PatchLayer

GPU = _GPUS["sm_90"]


def kernel_of(pass_):
    """Passes that launch the same kernel have the same name here."""
    name = pass_.key.pass_name
    if not isinstance(pass_, ConvPass):
        return name, getattr(pass_, "is_windowed", False)
    return name.replace("input_gradient", "forward"), variants.is_plain_gemm(pass_)


def compiled_fields(config):
    return tuple(config.tiles().items())


def first_offers():
    """By kernel and compiled fields: where that config is first offered, and the config."""
    offers = {}
    for layout, workload in itertools.product(LAYOUTS, catalogue.built_in()):
        for index, pass_ in enumerate(workload.passes(layout, GPU)):
            for config in filter(pass_.is_portable, pass_.candidates(GPU)):
                place = workload, layout, index, pass_.name
                offers.setdefault((kernel_of(pass_), compiled_fields(config)), (place, config))
    return offers


def with_every_value(offers):
    """Few of their keys, among which each kernel still meets every value of a field that it is offered."""
    left = collections.defaultdict(dict)
    for kernel, fields in offers:
        left[kernel][fields] = set(fields) or {()}
    for kernel, values in left.items():
        while covered := values[best := max(values, key=lambda fields, values=values: len(values[fields]))]:
            yield kernel, best
            values.update({fields: own - covered for fields, own in values.items()})


def by_pass(keys, *marks):
    configs = collections.defaultdict(list)
    for place, config in (offer for key, offer in OFFERS.items() if key in keys):
        configs[place].append(config)
    suffix = "-rest" * bool(marks)
    return [
        pytest.param(workload, layout, index, own, id=f"{workload.name}-{layout}-{name}{suffix}", marks=marks)
        for (workload, layout, index, name), own in configs.items()
    ]


OFFERS = first_offers()
COMPILED = set(with_every_value(OFFERS))


def small(layer):
    if isinstance(layer, PatchLayer):
        layer = layer.with_output(1, (2, 2))
        if layer.num_instances == 1:  # pooling, with a region for each channel
            return replace(layer, input=(1, 3, 5, 5))
        channels = 16 if is_windowed(layer.geometry, layer.formula, "tf32") else min(layer.input[1], 8)
        if isinstance(layer, MexLayer):
            layer = replace(
                layer, blocks=(channels, *layer.blocks[1:]), strides=(channels, *layer.strides[1:])
            )
        return replace(layer, input=(1, channels, *layer.input[2:]), num_instances=12)
    if isinstance(layer, ConvLayer):
        channels, filters = min(layer.input[1], 24), min(layer.filters, 24)
        groups = channels if layer.groups > 1 else 1
        layer = replace(layer, input=(1, channels, *layer.input[2:]), filters=filters, groups=groups)
        if getattr(layer, "parts", ()):
            layer = replace(layer, parts=(16, channels - 16))
        # One tap in H, and short patches, keep the interpreter's loops short.
        kernel = (min(layer.kernel[0], 4 if layer.stride[0] > 4 else 7), 1, min(layer.kernel[2], 4))
        stride = (min(layer.stride[0], 4), 1, min(layer.stride[2], 4))
        layer = replace(
            layer, kernel=kernel, stride=stride, padding=(*layer.padding[:-2], (0, 0), layer.padding[-1])
        )
        return layer.with_output(1, (2, 2, 8))
    return replace(reduced := layer.reduced(), input=(1, 8, *reduced.input[2:]))


def small_pass(workload, layout, index):
    return replace(workload, layer=small(workload.layer)).passes(layout, GPU)[index]


@pytest.mark.sweep
@pytest.mark.parametrize(("workload", "layout", "index", "configs"), by_pass(OFFERS))
def test_every_candidate_is_right(workload, layout, index, configs):
    pass_ = small_pass(workload, layout, index)
    operands, results = pass_.new_operands("cpu"), pass_.new_results("cpu")
    with voxkern.testing.interpret():
        expected, allowed = pass_.prepare_check(operands, GPU, torch.Generator().manual_seed(0))
        for config in configs:
            poison(results[0])
            pass_.run_into(config, operands, results)
            assert largest_error(results[0], expected) <= allowed, config


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("workload", "layout", "index", "configs"),
    by_pass(COMPILED) + by_pass(OFFERS.keys() - COMPILED, pytest.mark.exhaustive),
)
def test_every_candidate_compiles(workload, layout, index, configs):
    pass_ = small_pass(workload, layout, index)
    with voxkern.testing.compile_for("sm_90"):
        launches = [launch for config in configs for launch in pass_.plan(config).compile()]
    assert len({launch.kernel.hash for launch in launches}) >= len(configs) // 2
