"""`conv3d` and `nn.Conv3d` as replacements for torch's: argument forms, strides, dtypes and errors."""

import copy
import inspect
import itertools
import pickle
from collections import UserList

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE, FORMATS, Case, kernels, short_id, torch_path
from voxkern.ops.tensors import is_channels_last
from voxkern.workloads.conv import all_passes

both_back_ends = pytest.mark.parametrize("back_end", [kernels, torch_path])


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"padding": "valid"},
        {"padding": "same", "dilation": (1, 3, 2)},
        {"stride": 2, "padding": 1, "dilation": 2},
        {"stride": [2], "padding": [1], "dilation": (1,)},
        {"stride": torch.Size([1, 2, 3]), "padding": [2, 0, 1]},
        {"stride": np.int64(2), "padding": tuple(np.arange(3)), "groups": np.int32(1)},
    ],
    ids=str,
)
@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
def test_torchs_argument_forms(arguments, batch):
    operands = randn(*batch, 2, 6, 7, 8), randn(4, 2, 3, 2, 3), randn(4)
    assert_close(voxkern.conv3d(*operands, **arguments), F.conv3d(*operands, **arguments))


@pytest.mark.parametrize(
    ("padding", "stride", "sides"),
    [
        ("full", 1, (2, 2, 1, 1, 2, 2)),
        ("same", 2, (0, 1, 0, 1, 0, 1)),
        ("same", (5, 1, 4), (0, 0, 0, 1, 1, 1)),
        (((2, 0), 1, [0, 3]), 1, (0, 3, 1, 1, 2, 0)),
        ([(1, 2)], 2, (1, 2) * 3),
    ],
    ids=str,
)
def test_further_padding_forms(padding, stride, sides):
    module = voxkern.nn.Conv3d(2, 4, (3, 2, 3), stride, padding, device=DEVICE, dtype=torch.float64)
    input = randn(2, 2, 6, 7, 8)
    expected = F.conv3d(F.pad(input, sides), module.weight, module.bias, stride)
    assert_close(voxkern.conv3d(input, module.weight, module.bias, stride, padding), expected)
    assert_close(module(input), expected)


@both_back_ends
def test_unbatched_input_without_a_bias(back_end):
    operands = randn(2, 3, 4, 5), randn(4, 2, 2, 2, 2), randn(4, 2, 3, 4)
    with back_end():
        assert_close(all_passes(voxkern.conv3d, operands), all_passes(F.conv3d, operands))


@both_back_ends
def test_empty_batch(back_end):
    case = Case((0, 2, 3, 4, 5), 4, padding_mode="reflect")
    with back_end():
        output, grad_input, grad_weight, grad_bias = all_passes(case.in_voxkern, case.operands(torch.float32))
    assert (output.shape, grad_input.shape) == ((0, 4, 3, 4, 5), case.input)
    assert_close([grad_weight, grad_bias], [torch.zeros(shape, device=DEVICE) for shape in case.shapes[1:3]])


@both_back_ends
@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_any_subset_of_the_gradients(wanted, back_end):
    case = Case((1, 2, 2, 3, 3), 4)
    *leaves, grad_output = operands = case.operands(torch.float64)
    expected = all_passes(case.in_torch, operands)[1:]
    with back_end():
        case.in_voxkern(*map(torch.Tensor.requires_grad_, leaves, wanted)).backward(grad_output)
    assert_close(
        [leaf.grad for leaf in leaves], [e if w else None for e, w in zip(expected, wanted, strict=True)]
    )


@both_back_ends
@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize(
    ("input_format", "weight_format"), list(itertools.product(FORMATS, repeat=2)), ids=short_id
)
def test_output_is_channels_last_if_the_input_or_the_weight_is(
    input_format, weight_format, channels, back_end
):
    input = randn(2, channels, 3, 4, 5).to(memory_format=input_format)
    weight = randn(6, channels, 2, 2, 2).to(memory_format=weight_format)
    expected = (
        torch.channels_last_3d if torch.channels_last_3d in (input_format, weight_format) else input_format
    )
    with back_end():
        output = voxkern.conv3d(input, weight)
    assert output.stride() == torch.empty(output.shape, memory_format=expected).stride()


def test_the_memory_format_rule_is_torchs():
    for shape, order in itertools.product(
        itertools.product([1, 3], repeat=5), itertools.permutations(range(5))
    ):
        tensor = torch.empty_permuted(shape, order)
        for view in tensor, tensor[:, :2, :, ::2], tensor[:, :1].expand(shape):
            expected = torch._prims_common.suggest_memory_format(view) == torch.channels_last_3d
            assert is_channels_last(view) == expected, (view.shape, view.stride())


@both_back_ends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_id)
@pytest.mark.parametrize("groups", [1, 2])
def test_the_output_may_be_changed_in_place(groups, dtype, back_end):
    operands = [
        randn(*shape, dtype=dtype) for shape in ((1, 2, 2, 3, 3), (4, 2 // groups, 1, 2, 2), (1, 4, 2, 2, 2))
    ]
    with back_end():
        results = all_passes(lambda x, w: voxkern.conv3d(x, w, groups=groups).relu_(), operands)
    assert_close(results, all_passes(lambda x, w: F.conv3d(x, w, groups=groups).relu_(), operands))


@pytest.mark.parametrize("conjugate", [False, True])
def test_complex(conjugate):
    case = Case((2, 2, 3, 4, 5), 4, groups=2, padding_mode="circular")
    operands = case.operands(torch.complex128)
    operands[1] = operands[1].conj() if conjugate else operands[1]
    assert_close(all_passes(case.in_voxkern, operands), all_passes(case.in_torch, operands))


@both_back_ends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short_id)
def test_autocast(dtype, back_end):
    case = Case((1, 4, 2, 3, 4), 4)
    operands = case.operands(torch.float32)
    operands[3] = operands[3].to(dtype)
    with back_end():
        expected = all_passes(case.in_voxkern, [operand.to(dtype) for operand in operands])
        with torch.autocast(DEVICE, dtype):
            results = all_passes(case.in_voxkern, operands)
            assert case.in_voxkern(*case.operands(torch.float64)[:3]).dtype == torch.float64
    assert_close(results, [expected[0], *(gradient.float() for gradient in expected[1:])], rtol=0, atol=0)


INPUT, WEIGHT = torch.zeros(1, 4, 3, 4, 5), torch.zeros(6, 4, 3, 3, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": INPUT[0, 0]}, r"input must be \(N, C, D, H, W\).*\(3, 4, 5\)"),
        ({"input": INPUT[:, :3]}, r"input must have 4 channels .* but has 3"),
        ({"input": INPUT[:, :, :0], "padding": 2}, "spatial axis 0 has size 0"),
        ({"input": INPUT.to(torch.uint8)}, "input must be .*float32.* but is torch.uint8"),
        ({"input": INPUT.numpy()}, "input must be a Tensor, but got ndarray"),
        ({"input": INPUT.to_sparse()}, "input must be a dense tensor"),
        ({"weight": WEIGHT[0]}, r"weight must be .*\(4, 3, 3, 3\)"),
        ({"weight": WEIGHT[:0]}, "weight must not be empty"),
        (
            {"weight": WEIGHT.half()},
            "weight must have the input's dtype, torch.float32, but has torch.float16",
        ),
        ({"bias": torch.zeros(5)}, r"bias must have shape \(6,\).*\(5,\)"),
        ({"bias": torch.zeros(6).double()}, "bias must have the input's dtype"),
        ({"stride": 0}, "stride must be at least 1, but got 0"),
        ({"stride": (1, 2)}, r"stride must be one int or have 3 entries, but got \(1, 2\)"),
        ({"stride": 1.5}, "stride must be made of ints, but got 1.5"),
        ({"dilation": (1, -1, 1)}, "dilation must be at least 1"),
        ({"dilation": 2}, r"axis 0 it spans 5 \(size 3, dilation 2\) and input has 3"),
        ({"padding": -1}, "padding must be at least 0, but got -1"),
        ({"padding": "half"}, "padding must be numbers or one of .*'half'"),
        ({"groups": 0}, "groups must be at least 1, but got 0"),
        ({"groups": 4, "weight": WEIGHT[:, :1]}, "groups=4 must divide the output channels"),
    ],
)
def test_bad_arguments_raise_what_torch_raises(arguments, message):
    arguments = {"input": INPUT, "weight": WEIGHT, **arguments}
    with pytest.raises((RuntimeError, TypeError)) as from_torch:
        F.conv3d(**arguments)
    caught_as = TypeError if from_torch.type is TypeError else RuntimeError
    with voxkern.testing.compile_for("sm_90") as launched, pytest.raises(caught_as, match=message):
        voxkern.conv3d(**arguments)
    assert not launched


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"padding_mode": "constant"}, "padding_mode must be one of .*'constant'"),
        ({"padding_mode": ("zeros", "reflect")}, "padding_mode must be one mode or have 3 entries"),
        ({"padding_mode": ("zeros", "wrap", "zeros")}, "padding_mode must be one of .*'wrap'"),
        ({"padding_mode": "reflect", "padding": 3}, r"at most 2 with padding_mode='reflect'.*\(3, 3\)"),
        ({"padding_mode": "circular", "padding": (0, (0, 5), 0)}, r"at most 4 .* axis 1.*\(0, 5\)"),
        ({"padding": ((1, 1, 1), 0, 0)}, r"an int or a \(before, after\) pair"),
        ({"padding": (1,) * 6}, "padding must be one int or have 3 entries"),
        ({"bias": torch.zeros(6, device="meta")}, "bias must be on the input's device, cpu, but is on meta"),
    ],
)
def test_bad_arguments_of_our_own(arguments, message):
    with pytest.raises(ValueError, match=message):
        voxkern.conv3d(INPUT, WEIGHT, **arguments)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    "arguments",
    [{"padding": (1, 0, 2), "stride": 2, "groups": 2}, {"padding": "same", "bias": False}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
def test_the_module_is_torchs(arguments, padding_mode):
    modules = []
    for namespace in torch.nn, voxkern.nn:
        torch.manual_seed(1)
        modules.append(
            namespace.Conv3d(4, 6, (3, 2, 3), **arguments, padding_mode=padding_mode).to(
                DEVICE, torch.float64
            )
        )
    theirs, ours = modules
    assert isinstance(ours, torch.nn.Conv3d)
    assert repr(ours) == repr(theirs)
    assert vars(ours).keys() == vars(theirs).keys()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    input = randn(1, 4, 3, 4, 5)
    with kernels():
        assert_close(ours(input), theirs(input))


@pytest.mark.parametrize("kind", ["Conv3d", "CoordConv3d", "CausalConv3d"])
def test_a_module_takes_a_mode_for_each_named_axis(kind):
    modes = {"W": "circular", "H": "reflect"} | ({} if kind == "CausalConv3d" else {"T": "zeros"})
    layer = getattr(voxkern.nn, kind)(2, 3, 3, padding=1, padding_mode=modes, spatial="THW").to(DEVICE)
    assert layer.padding_mode[-2:] == ("reflect", "circular")
    input = torch.randn(1, 2, 3, 4, 5, device=DEVICE)
    padded = voxkern.add_coords(input) if kind == "CoordConv3d" else input
    padded = F.pad(F.pad(padded, (1, 1, 0, 0, 0, 0), "circular"), (0, 0, 1, 1, 0, 0), "reflect")
    padded = F.pad(padded, (0, 0, 0, 0, *((2, 0) if kind == "CausalConv3d" else (1, 1))))
    with kernels():
        assert_close(layer(input), F.conv3d(padded, layer.weight, layer.bias))


def test_the_module_takes_any_iterable():
    module = voxkern.nn.Conv3d(2, 2, UserList([1, 3, 5]), np.array([1, 2, 2]), (k // 2 for k in (1, 3, 5)))
    assert (module.kernel_size, module.stride, module.padding) == ((1, 3, 5), (1, 2, 2), (0, 1, 2))


@pytest.mark.parametrize("name", [f"Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in (1, 2, 3)])
def test_the_modules_signature_is_torchs(name):
    ours, theirs = (
        inspect.signature(getattr(module, name)).parameters.values() for module in (voxkern.nn, torch.nn)
    )
    assert [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY] == [
        (p.name, p.default) for p in theirs
    ]


def test_the_module_survives_copying_and_pickling():
    module, input = voxkern.nn.Conv3d(2, 2, 3, padding=((2, 0), 1, 1)), torch.randn(2, 3, 4, 4)
    pickled = pickle.dumps(module)
    assert b"voxkern.nn._" not in pickled
    for twin in copy.deepcopy(module), pickle.loads(pickled):
        assert_close(twin(input), module(input))


@pytest.mark.parametrize(
    "arguments", [{"padding": "half"}, {"padding_mode": "wrap"}, {"groups": 3}, {"stride": 0}], ids=str
)
def test_the_module_refuses_bad_arguments_when_it_is_built(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        voxkern.nn.Conv3d(4, 4, 3, **arguments)


def test_meta_tensors():
    module = voxkern.nn.Conv3d(2, 4, 3, stride=2, padding="same", device="meta")
    assert module(torch.empty(1, 2, 5, 6, 7, device="meta")).shape == (1, 4, 3, 3, 4)
