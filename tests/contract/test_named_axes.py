"""`layout` and `spatial`: any order of the axes gives the same function, and checkpoints remember it."""

import contextlib
import functools
import io
import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE, conv_vectors, kernels, torch_path
from voxkern.workloads.conv import all_passes

both_back_ends = pytest.mark.parametrize("back_end", [kernels, torch_path])
assert_exact = functools.partial(assert_close, rtol=0, atol=1e-12)
ORDERS = ["".join(order) for order in itertools.permutations("NCTHW")]
KERNEL, STRIDE = {"W": 3, "T": 1, "H": 2}, {"T": 2, "H": 1, "W": 1}
PADDING = {"H": (1, 0), "T": 0, "W": 1}
# Each with its parameters' shapes, and its per-axis arguments.
OPS = {
    "conv3d": ([(4, 2, 1, 2, 3), (4,)], {"stride": STRIDE, "padding": PADDING}),
    "conv_transpose3d": (
        [(2, 4, 1, 2, 3), (4,)],
        {"stride": STRIDE, "output_padding": {"T": 1, "H": 0, "W": 0}},
    ),
    "max_pool3d": ([], {"kernel_size": KERNEL, "stride": STRIDE, "padding": PADDING}),
    "avg_pool3d": ([], {"kernel_size": KERNEL, "stride": STRIDE, "padding": PADDING}),
    "add_coords": ([], {"extent": {"H": (0, 1), "W": (2, 4), "T": (-1, 3)}}),
    "causal_conv3d": ([(4, 2, 2, 2, 3), (4,)], {"stride": STRIDE}),
    "coord_conv3d": ([(4, 5, 1, 2, 3), (4,)], {"stride": STRIDE, "padding": PADDING}),
}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, device=DEVICE)


def arranged(tensor, source, target):
    return tensor.permute([source.index(letter) for letter in target])


def assert_orders_agree(name, orders, back_end):
    (shapes, by_letter), op = OPS[name], getattr(voxkern, name)
    plain = functools.partial(
        op, **{key: [value[letter] for letter in "THW"] for key, value in by_letter.items()}
    )
    input, parameters = randn(2, 2, 3, 4, 5), [randn(*shape) for shape in shapes]
    with torch_path():
        grad_output = torch.randn_like(plain(input, *parameters))
        expected = all_passes(plain, [input, *parameters, grad_output])
    for layout in orders:
        moved = [arranged(tensor, "NCTHW", layout).contiguous() for tensor in (input, grad_output)]
        with back_end():
            named = functools.partial(op, **by_letter, layout=layout, spatial="THW")
            results = all_passes(named, [moved[0], *parameters, moved[1]])
        assert_exact([*(arranged(result, layout, "NCTHW") for result in results[:2]), *results[2:]], expected)


@pytest.mark.parametrize("name", OPS)
def test_all_120_orders_on_the_torch_path(name):
    assert_orders_agree(name, ORDERS, torch_path)


@pytest.mark.parametrize("name", OPS)
def test_some_orders_through_the_kernels(name):
    assert_orders_agree(name, ["NTCHW", "WHTNC"], kernels)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "conv3d")) for name in OPS]
)
def test_all_120_orders_through_the_kernels(name):
    assert_orders_agree(name, ORDERS, kernels)


@both_back_ends
@pytest.mark.parametrize("name", OPS)
def test_other_axes_are_batch_axes_and_names_may_be_words(name, back_end):
    (shapes, by_letter), op = OPS[name], getattr(voxkern, name)
    input, parameters = randn(2, 3, 2, 3, 2, 3), [randn(*shape) for shape in shapes]
    words = {"N": "N", "B": "beam", "C": "C", "T": "time", "H": "H", "W": "width"}

    def each_beam(input, *parameters):
        return torch.stack([op(one, *parameters, **by_letter, spatial="THW") for one in input.unbind(1)], 1)

    def named(input, *parameters):
        by_word = {key: {words[at]: one for at, one in value.items()} for key, value in by_letter.items()}
        names = {"layout": tuple(words[at] for at in "TBCHNW"), "spatial": ("time", "H", "width")}
        output = op(arranged(input, "NBCTHW", "TBCHNW"), *parameters, **by_word, **names)
        return arranged(output, "TBCHNW", "NBCTHW")

    with torch_path():
        operands = [input, *parameters, torch.randn_like(each_beam(input, *parameters))]
        expected = all_passes(each_beam, operands)
    with back_end():
        assert_exact(all_passes(named, operands), expected)


@pytest.mark.parametrize("batch", [2, 0])
def test_pooling_over_time_alone(batch):
    input = randn(batch, 6, 5, 3)
    output, indices = voxkern.max_pool1d(input, 2, return_indices=True, layout="NTFC", spatial="T")
    assert_exact(output, input.unflatten(1, (3, 2)).amax(2))
    assert_exact(input.gather(1, indices), output)


@pytest.mark.parametrize("layout", ["NFCT", "FNCT", "FCTN"])
def test_an_extent_for_each_sample_follows_n(layout):
    input, extent = randn(2, 3, 1, 4), [[[0, 1]], [[2, 5]]]
    expected = torch.stack([voxkern.add_coords(one, extent=extent) for one in input.unbind(1)], 1)
    output = voxkern.add_coords(arranged(input, "NFCT", layout), extent=extent, layout=layout, spatial="T")
    assert_exact(arranged(output, layout, "NFCT"), expected)


@pytest.mark.parametrize("name", ["Conv3d", "ConvTranspose3d", "CoordConv3d", "MaxPool3d", "AvgPool3d"])
def test_each_axis_may_name_its_padding(name):
    def output(padding):
        torch.manual_seed(0)
        layer = getattr(voxkern.nn, name)(*(2, 3) * ("Conv" in name), 3, 2, padding, spatial="THW")
        return layer(torch.randn(2, 2, 6, 5, 4))

    assert_close(output(("same", "valid", 1)), output(((0, 1), 0, 1)))
    assert_close(output({"W": "full", "T": "full", "H": "full"}), output("full"))


def test_a_causal_layer_streams_along_its_first_name():
    names = {"layout": ("H", "N", "beam", "time", "W", "C"), "spatial": ("time", "W", "H")}
    conv = voxkern.nn.CausalConv3d(2, 3, 3, {"time": 2, "H": 1, "W": 1}, {"H": "same", "W": 0}, **names)
    clip, cache, outputs = torch.randn(4, 2, 3, 7, 5, 2), None, []
    for chunk in clip.split([1, 1, 3, 2], 3):
        output, cache = conv(chunk, cache, return_cache=True)
        outputs.append(output)
    assert cache.frames.shape == (4, 2, 3, 2, 5, 2)
    standard = clip.permute(1, 2, 5, 3, 4, 0).flatten(0, 1)
    expected = voxkern.causal_conv3d(standard, conv.weight, conv.bias, (2, 1, 1), (0, 1))
    assert_close(torch.cat(outputs, 3), expected.unflatten(0, (2, 3)).permute(5, 0, 1, 3, 4, 2))


@both_back_ends
@pytest.mark.parametrize(
    ("keywords", "arrays"), conv_vectors("named_conv", "named_conv_transpose", "named_pool")
)
def test_returnns_vectors(keywords, arrays, back_end, request):
    rank, names = len(keywords["spatial"]), {name: keywords[name] for name in ("layout", "spatial")}
    window = keywords.get("pool_size") or arrays["filter"].shape[2:]
    is_consistent = keywords.get("same_rule") == "consistent"
    padding = [((taps - 1) // 2, taps // 2) for taps in window] if is_consistent else keywords["padding"]
    with back_end():
        if "mode" in keywords:
            options = {"count_include_pad": False} if keywords["mode"] == "avg" else {}
            pool = getattr(voxkern, f"{keywords['mode']}_pool{rank}d")
            output = pool(arrays["input"], window, keywords["strides"], padding, **options, **names)
        else:
            conv = getattr(voxkern, f"conv{'_transpose' * ('transpose' in request.node.name)}{rank}d")
            output = conv(arrays["input"], arrays["filter"], None, keywords["strides"], padding, **names)
    assert_exact(arranged(output, keywords["layout"], keywords["output_layout"]), arrays["output"])


@pytest.mark.parametrize(("layout", "repacks"), [("NTCHW", 1), ("WHTCN", 1), ("NTHWC", 0)])
def test_naming_axes_costs_no_copy(layout, repacks):
    input = torch.empty([16 if letter == "C" else 8 for letter in layout], dtype=torch.float16)
    weight = torch.empty(16, 16, 1, 1, 3, dtype=torch.float16).to(memory_format=torch.channels_last_3d)
    with voxkern.testing.compile_for("sm_90") as launched, profile(activities=[ProfilerActivity.CPU]) as run:
        output = voxkern.conv3d(input, weight, layout=layout, spatial="THW")
    assert [kernel.name for kernel in launched] == ["pack_kernel"] * repacks + ["implicit_gemm_kernel"]
    assert "aten::copy_" not in {call.name for call in run.events()}
    assert output.is_contiguous() == (layout == "NTHWC")


def test_rank_1_needs_no_spatial_and_a_layout_needs_no_batch():
    input, weight = randn(2, 7, 3), randn(4, 3, 2)
    output = voxkern.conv1d(input, weight, stride={"T": 2}, layout="NTC")
    assert output.is_contiguous()
    assert_exact(output, torch.conv1d(input.mT, weight, stride=2).mT)
    assert_exact(voxkern.conv1d(input[0], weight, stride=2, layout="TC"), output[0])


def test_spatial_orders_the_coordinates_and_the_indices():
    input = randn(1, 1, 3, 4)
    swapped = voxkern.add_coords(input, layout="NCHW", spatial="WH")
    assert_exact(swapped, voxkern.add_coords(input)[:, [0, 2, 1]])
    output, indices = voxkern.max_pool2d(input, (3, 2), return_indices=True, layout="NCHW", spatial="WH")
    assert_exact(output, input.mT.flatten()[indices])


@pytest.mark.parametrize("output_size", [{"H": 6, "W": 7}, (7, 6), (2, 6, 3, 7)], ids=str)
def test_output_size_follows_the_names(output_size):
    module = voxkern.nn.ConvTranspose2d(2, 3, 3, 2, 1, layout="NHCW", spatial="WH")
    assert module(torch.randn(2, 3, 2, 4), output_size).shape == (2, 6, 3, 7)


def test_errors_name_the_axis():
    input, names = torch.ones(1, 2, 1, 9), {"layout": "NHCW", "spatial": "WH"}
    with pytest.raises(ValueError, match="on spatial axis H it spans 3"):
        voxkern.conv2d(input, torch.ones(1, 1, 3, 3), **names)
    with pytest.raises(ValueError, match="on spatial axis H it spans 3"):
        voxkern.max_pool2d(input, 3, **names)
    with pytest.raises(ValueError, match=r"from \[18, 4\] to \[19, 5\] here, in the order 'WH'"):
        voxkern.nn.ConvTranspose2d(1, 1, 2, 2, **names)(input, (4, 18))


MODULES = {
    "Conv3d": (2, 3, KERNEL, STRIDE, PADDING),
    "ConvTranspose3d": (2, 3, KERNEL, STRIDE, PADDING),
    "CoordConv3d": (2, 3, KERNEL, STRIDE, PADDING),
    "MaxPool3d": (KERNEL, STRIDE, PADDING),
    "AvgPool3d": (KERNEL, STRIDE, PADDING),
}


def build(name, spatial, **options):
    return torch.nn.Sequential(
        getattr(voxkern.nn, name)(*MODULES[name], layout="NTCHW", spatial=spatial, **options)
    )


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


@pytest.mark.parametrize("store", [through_torch, through_safetensors])
@pytest.mark.parametrize("name", MODULES)
def test_a_checkpoint_gives_the_same_function_in_any_order(name, store):
    source, input = build(name, "HWT"), torch.randn(2, 3, 2, 4, 5)
    state = store(source.state_dict())
    before = {key: value.clone() for key, value in state.items()}
    for order in itertools.permutations("THW"):
        target = build(name, "".join(order))
        target.load_state_dict(state)
        assert_close(target(input), source(input))
    assert_close(state, before)


def test_the_stored_form():
    """Released checkpoints hold exactly this."""
    state = voxkern.nn.Conv2d(1, 1, 1, spatial="WH", device="meta").state_dict()
    assert list(state) == ["weight", "bias", "spatial"]
    assert_close(state["spatial"], torch.tensor([87, 72], dtype=torch.uint8))


@pytest.mark.parametrize("store", [through_torch, through_safetensors])
def test_a_checkpoint_remembers_words(store):
    source, target = (
        voxkern.nn.CoordConv2d(1, 2, {"t": 1, "mél": 2}, layout=("t", "C", "mél"), spatial=spatial)
        for spatial in (("t", "mél"), ("mél", "t"))
    )
    assert bytes(source.state_dict()["spatial"].tolist()) == "t\0mél\0".encode()
    target.load_state_dict(store(source.state_dict()))
    assert_close(target(input := torch.randn(3, 1, 4)), source(input))
    assert voxkern.nn.MaxPool2d(2, spatial=("W", "H")).state_dict()["spatial"].tolist() == [87, 72]


def test_a_causal_checkpoint_may_reorder_all_but_time():
    source, target, other = (
        voxkern.nn.CausalConv3d(2, 3, KERNEL, layout="NTCHW", spatial=order)
        for order in ("THW", "TWH", "HTW")
    )
    target.load_state_dict(source.state_dict())
    assert_close(target(input := torch.randn(2, 3, 2, 4, 5)), source(input))
    with pytest.raises(ValueError, match="another axis would be causal"):
        other.load_state_dict(source.state_dict())


def test_a_module_built_on_meta_takes_a_checkpoint_in_another_order():
    source, target = build("Conv3d", "THW"), build("Conv3d", "WTH", device="meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert_close(target(input := torch.randn(2, 3, 2, 4, 5)), source(input))


@pytest.mark.parametrize("spatial", [None, "THW"])
def test_a_plain_checkpoint_loads_into_either(spatial):
    plain, module = torch.nn.Conv3d(2, 3, (1, 2, 3)), voxkern.nn.Conv3d(2, 3, (1, 2, 3), spatial=spatial)
    module.load_state_dict(plain.state_dict())
    assert_close(module(input := torch.randn(2, 2, 3, 4, 5)), plain(input))
    assert (module.state_dict().keys() == plain.state_dict().keys()) == (spatial is None)


def weight_normed(spatial):
    return torch.nn.utils.parametrizations.weight_norm(voxkern.nn.Conv2d(2, 2, 3, spatial=spatial))


@pytest.mark.parametrize(
    ("make", "spatial", "message"),
    [
        (
            lambda spatial: voxkern.nn.Conv2d(2, 2, 3, spatial=spatial),
            "XY",
            "'HW' in the checkpoint and 'XY'",
        ),
        (
            lambda spatial: voxkern.nn.AddCoords(spatial=spatial),
            "WH",
            "build this AddCoords with spatial='HW'",
        ),
        (weight_normed, "WH", "weight is parametrised"),
    ],
    ids=["other letters", "coordinates", "parametrised"],
)
def test_a_checkpoint_that_would_change_the_function_is_refused(make, spatial, message):
    target = make(spatial)
    before = {key: value.clone() for key, value in target.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(make("HW").state_dict())
    assert_close(target.state_dict(), before)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"layout": "NCHH", "spatial": "HW"}, "'NCHH' repeats H"),
        ({"layout": "NDHW", "spatial": "HW"}, "must name the channel axis C"),
        ({"layout": "NCH", "spatial": "HW"}, "names 1, 'H': N is the batch"),
        ({"layout": "NCHW", "spatial": "HX"}, "spatial must be among the names 'HW' of layout='NCHW'"),
        ({"layout": "NCHW", "spatial": "CH"}, "spatial must leave out N"),
        ({"layout": "NWCH"}, "needs spatial.*such as spatial='WH'"),
        ({"layout": "N,CHW", "spatial": "HW"}, "a letter for each axis and nothing else"),
        ({"spatial": "THW"}, "must name 2 spatial axes"),
        ({"layout": "CHW", "spatial": "HW"}, r"has 3 and the input has shape \(1, 2, 4, 4\)"),
        ({"spatial": "HW", "stride": {"H": 1}}, "stride must have an entry for each name of spatial='HW'"),
        ({"stride": {"H": 1, "W": 2}}, "pass spatial='HW'"),
        ({"layout": set("NCHW")}, "layout must be a string of letters or a tuple of words"),
        ({"spatial": ("row", 1)}, "spatial must be a string of letters or a tuple of words"),
        ({"spatial": ("row", "a\0b")}, "each word of spatial must be printable"),
        ({"spatial": ("row", "")}, "each word of spatial must be printable and not empty"),
    ],
)
@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d", "CoordConv2d", "MaxPool2d", "AvgPool2d"])
def test_bad_names_say_how_to_fix_them(name, names, message):
    module = functools.partial(getattr(voxkern.nn, name), *(2, 2) * ("Conv" in name), 2, **names)
    with pytest.raises((ValueError, TypeError), match=message):
        module()(torch.zeros(1, 2, 4, 4))
    with contextlib.nullcontext() if names.get("layout") == "CHW" else pytest.raises((ValueError, TypeError)):
        module()  # all but the input's length is known when it is built


@pytest.mark.parametrize("name", MODULES)
def test_named_modules_compile_and_export(name):
    torch.compiler.reset()
    module, input = build(name, "WTH"), torch.randn(2, 3, 2, 4, 5)
    assert_close(
        torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)(input), module(input)
    )
    assert_close(torch.export.export(module, (input,)).module()(input), module(input))


@pytest.mark.versions
def test_words_and_batch_axes_compile_and_export():
    torch.compiler.reset()
    layout = ("time", "N", "beam", "H", "W", "C")
    model = torch.nn.Sequential(
        voxkern.nn.CausalConv3d(2, 3, 2, padding=("same", 0), layout=layout, spatial=("time", "H", "W")),
        voxkern.nn.AddCoords(layout=layout, spatial=("time",)),
        voxkern.nn.MaxPool1d(2, padding=("same",), layout=layout, spatial=("time",)),
    )
    input, larger = torch.randn(6, 2, 3, 4, 5, 2), torch.randn(6, 7, 3, 4, 5, 2)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)(input), model(input))
    program = torch.export.export(model, (input,), dynamic_shapes=[{1: torch.export.Dim("batch")}])
    assert_close(program.module()(larger), model(larger))
