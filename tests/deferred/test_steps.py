"""A step's layouts are those of eager torch: on this device, and under a GPU's autocast on fake tensors."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import voxkern
from tests.deferred.harness import Body, assert_like_eager, fused, volume
from voxkern.deferred import functions, steps
from voxkern.deferred.placeholders import Placeholder

# Each takes a volume of 4 channels, and a weight for it.
CALLS = {
    "conv": lambda x, w: F.conv3d(x, w),
    "1x1x1": lambda x, w: F.conv3d(x, w[:, :, :1, :1, :1]),
    "transposed": lambda x, w: F.conv_transpose3d(x, w, stride=2),
    "depthwise": lambda x, w: F.conv3d(x, w[:, :1], groups=4),
    "group norm": lambda x, w: F.group_norm(x, 2),
    "instance norm": lambda x, w: F.instance_norm(x),
    "batch norm": lambda x, w: F.batch_norm(x, w[:, 0, 0, 0, 0], w[:, 1, 0, 0, 0].abs()),
    "normalize": lambda x, w: F.normalize(x),
    "layer norm": lambda x, w: F.layer_norm(x.movedim(1, -1), [4]),
    "rms norm": lambda x, w: F.rms_norm(x.movedim(1, -1), [4], eps=0.1),
    "max pool": lambda x, w: F.max_pool3d(x, (1, 2, 2)),
    "avg pool": lambda x, w: F.avg_pool3d(x, (1, 2, 2)),
    "nearest": lambda x, w: F.interpolate(x, scale_factor=2),
    "trilinear": lambda x, w: F.interpolate(x, scale_factor=2, mode="trilinear"),
    "area": lambda x, w: F.interpolate(x, (1, 2, 2), mode="area"),
    "bicubic": lambda x, w: F.interpolate(x[:, :, 0], scale_factor=2, mode="bicubic"),
    "2D pools": lambda x, w: (F.max_pool2d(x[:, :, 0], 2), F.avg_pool2d(x[:, :, 0], 2)),
    "no batch": lambda x, w: (F.conv3d(x[0], w), F.max_pool3d(x[0], (1, 2, 2)), F.pad(x[0], (1, 1))),
    **{
        mode: lambda x, w, mode=mode: F.pad(x, (1, 1, 1, 0, 0, 0), mode)
        for mode in ("constant", "replicate", "reflect", "circular")
    },
    "cat": lambda x, w: (torch.cat([x, x], 1), torch.cat([x.contiguous(), x], 2), torch.stack([x, x], 3)),
    "copies": lambda x, w: (x.clone(), x[:, :, :1].clone(), x.flip(2), x.roll(1, 3), torch.zeros_like(x)),
    "repeats": lambda x, w: (x.repeat(1, 1, 2, 1, 1), x.repeat_interleave(2, 2)),
    "reductions": lambda x, w: (x.mean(1, keepdim=True), x.var((2, 3)), x.softmax(1), x.sum(0)),
    "pointwise": lambda x, w: (x + x.contiguous(), x[:, :1] * x, F.prelu(x, w[:, 0, 0, 0, 0]), F.gelu(x)),
}


@pytest.mark.versions
@pytest.mark.parametrize(
    "call", [pytest.param(name, marks=[pytest.mark.sweep] * (at % 4 > 0)) for at, name in enumerate(CALLS)]
)
def test_a_call_gives_eagers_strides_in_each_format(call):
    def run(model, x, w):
        return CALLS[call](F.pad(x, (0, 0)).permute(order).contiguous().permute(inverse), w)

    orders = [(0, 1, 2, 3, 4), (0, 2, 3, 4, 1), (0, 2, 1, 3, 4)]
    for order, shape, is_last in itertools.product(orders, [(2, 4, 3, 4, 5), (1, 4, 1, 4, 5)], [False, True]):
        inverse = [order.index(dim) for dim in range(5)]
        weight = volume(4, 4, 1, 3, 3, dtype=torch.float32)
        weight = weight.contiguous(memory_format=torch.channels_last_3d) if is_last else weight
        assert_like_eager(run, volume(*shape, dtype=torch.float32), weight, rtol=1e-4, atol=1e-4)


@pytest.mark.versions
@pytest.mark.parametrize(
    "call", ["conv", "group norm", "instance norm", "max pool", "avg pool", "nearest", "trilinear"]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@torch.no_grad()
def test_a_gpus_autocast_gives_a_step_eagers_dtype(call, dtype):
    with steps.fake_mode:
        x = torch.empty(2, 4, 3, 4, 5, dtype=dtype, device="cuda:0")
        w = torch.empty(4, 4, 1, 3, 3, device="cuda:0")
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would see that there is no GPU.
    try:
        with steps.fake_mode:
            expected = CALLS[call](x, w)
        with voxkern.backend("triton"):
            step = steps._trace([steps.Layout.of(x), steps.Layout.of(w)], CALLS[call])
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert (step.results[0].shape, step.results[0].dtype) == (expected.shape, expected.dtype)
    assert list(step.reads.values()) == ([torch.float16] * 2 if call == "conv" else [dtype])


# Any that is not here takes the tensor alone. "x" stands for a volume of (2, 2, 3, 4, 5).
ARGUMENTS = {
    (2,): "pow clamp clamp_ clamp_min __rsub__ __rdiv__ __pow__ __idiv__ softmax __getitem__ unsqueeze split "
    "chunk repeat_interleave",
    ("x",): "add sub mul div add_ sub_ mul_ div_ to type_as view_as expand_as",
    (0, 1): "transpose movedim select",
    (0, 1, 1): "narrow",
    (0, (1, 2)): "unflatten",
    ((5,),): "layer_norm rms_norm",
    ((1,),): "flip",
    ((2, 2, 3, 4, 5),): "view reshape expand repeat",
    ((4, 3, 2, 1, 0),): "permute",
    (0.5, False): "dropout dropout3d",
}


@torch.no_grad()
def test_each_listed_function_is_really_deferred():
    def run(model, x):
        left = set()
        for function in functions.DEFERRED - functions.STARTERS - functions.CONCATENATIONS:
            name = {"TensorBase.pow": "pow"}.get(function.__qualname__, function.__name__)
            rest = next((rest for rest, names in ARGUMENTS.items() if name in names.split()), ())
            y = model.conv(x)
            arguments = {
                "stack": [[y, y]],
                "linear": [y, x[0, 0, 0]],
                "prelu": [y, model.norm.weight],
                "__getitem__": [y, 1],
                "dropout1d": [y[0, 0], 0.5, False],
                "dropout2d": [y[0], 0.5, False],
            }.get(name, [y, *[x if one == "x" else one for one in rest]])
            function(*arguments)
            left |= {name} if type(y) is not Placeholder else set()
        return left

    assert not fused(Body(run))(volume())
