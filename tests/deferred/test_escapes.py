"""Code that the recorder cannot see reads placeholders, and writes to what pending calls read."""

import contextlib
import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils import cpp_extension, dlpack
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.deferred.harness import Body, assert_like_eager, fused, volume, watching
from tests.harness import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
in_both_modes = pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])

SCRIPTS = torch.jit.CompilationUnit("""
def double(x: Tensor):
    return x.mul_(2)

def widen(x: Tensor):
    return x.unsqueeze_(0)

def same(x: Tensor):
    return x

def centred(x: Tensor):
    return x - x.sum() / x.size(1)
""")


def in_thread(function, *arguments):
    mode = torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(mode()(function), *arguments).result()


def unseen(function, *arguments):
    with torch._C.DisableTorchFunction():
        return function(*arguments)


def by_numpy(tensor):
    array = tensor.detach().numpy()
    array *= 2


WRITES = {
    "in place": lambda x: x.mul_(2),
    "data": lambda x: x.data.mul_(2),
    "new data": lambda x: setattr(x, "data", x * 2),
    "out": lambda x: torch.mul(x, 2, out=x.data),
    "TorchScript": SCRIPTS.double,
    "no torch function": lambda x: unseen(lambda: x.data.mul_(2)),
    "another thread": lambda x: in_thread(lambda: x.data.mul_(2)),
    "storage": lambda x: x.untyped_storage().fill_(0),
    "DLPack": lambda x: torch.from_dlpack(x.detach()).mul_(2),
    **({"NumPy": by_numpy, "NumPy in a thread": lambda x: in_thread(by_numpy, x)} if DEVICE == "cpu" else {}),
}


@in_both_modes
@pytest.mark.parametrize("target", ["input", "weight", "placeholder"])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.versions
def test_a_write_comes_after_the_calls_before_it(write, target, context):
    def run(model, x):
        hidden = model.norm(x)
        before = model.conv(hidden) + x
        WRITES[write]({"input": x, "weight": model.conv.weight, "placeholder": hidden}[target])
        return before, model.conv(hidden) + x

    if DEVICE != "cpu" and target == "weight" and write in ("no torch function", "another thread"):
        pytest.skip("on a GPU this raises, as test_calls.py checks")
    assert_like_eager(run, context=context)


@pytest.mark.skipif(DEVICE != "cpu", reason="NumPy has no GPU arrays")
def test_an_array_that_was_kept_from_before_may_be_written_to():
    def run(model, x):
        arrays = x.numpy(), model.conv.weight.detach().numpy()
        before = model.conv(x)
        for array in arrays:
            np.negative(array, out=array)
        return before, model.conv(x + 1)

    assert_like_eager(run)


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


class Marked(Tensor):
    pass


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def under(mode, function):
    def run(x):
        with mode():
            return function(x)

    return run


READS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.sum() > 0),
    "tolist": lambda x: x[0, 0, 0].tolist(),
    "text": lambda x: [ord(letter) for letter in f"{x[0, 0, 0, 0]!r} {x.mean():.3f}"],
    "address": lambda x: x[1].data_ptr() - x.data_ptr(),
    "iteration": list,
    "as an index": lambda x: torch.arange(9, device=DEVICE)[(x.sum() * 0).long() :],
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": saved,
    "a subclass": lambda x: x.as_subclass(Marked).relu() + x,
    "its class, for another tensor": lambda x: [
        use(torch.ones(2, 2).as_subclass(type(x)))
        for use in (torch.sin, SCRIPTS.centred, lambda y: y.as_subclass(Marked))
    ],
    "a parameter": lambda x: nn.Parameter(x, requires_grad=False).data,
    "TorchScript": SCRIPTS.centred,
    "TorchScript that returns it": SCRIPTS.same,
    "TorchScript that reshapes it": lambda x: (SCRIPTS.widen(y := x * 2), y.dim(), y * 2)[1:],
    "an ATen op": torch.ops.aten.sin.default,
    "another thread": lambda x: in_thread(lambda: (x.shape, x.sin(), x[0])),
    "a Function": Plain.apply,
    "a checkpoint": lambda x: checkpoint(F.silu, x, use_reentrant=False),
    "vmap": torch.vmap(lambda x: F.silu(x) + 1),
    "vmap's closure": lambda x: torch.vmap(lambda y: y * x)(torch.ones(2, 1, device=DEVICE)),
    "forward mode": lambda x: torch.func.jvp(torch.sin, (x,), (x * 2,)),
    "a dispatch mode": under(lambda: FlopCounterMode(display=False), F.silu),
    "a default device": under(lambda: torch.device(DEVICE), lambda x: x + torch.ones(5)),
    "inference mode": under(torch.inference_mode, lambda x: (F.silu(x), x[0])),
    "gradients": under(torch.enable_grad, lambda x: torch.func.grad(lambda y: y.square().sum())(x)),
    "torch.compile": lambda x: torch.compile(lambda y: F.silu(y) * y.shape[1], backend="aot_eager")(x),
}


@in_both_modes
@pytest.mark.parametrize("read", READS)
@pytest.mark.versions
def test_whatever_is_handed_a_placeholder_gets_a_real_tensor(read, context):
    def run(model, x):
        hidden = model.conv(x)
        return READS[read](hidden), hidden, model.conv(hidden)

    torch.compiler.reset()
    assert_like_eager(run, context=context)


@pytest.mark.parametrize("read", [dlpack.to_dlpack, lambda x: Tensor.as_subclass(x, Marked)])
@torch.no_grad()
def test_the_few_functions_that_cannot_be_served_raise_until_python_has_taken_the_address(read):
    with pytest.raises(RuntimeError):
        fused(Body(lambda model, x: read(model.conv(x))))(volume())
    assert fused(Body(lambda model, x: (y := model.conv(x)).data_ptr() and read(y)))(volume()) is not None


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_with_a_compiled_part_runs_layer_by_layer(in_place):
    torch.compiler.reset()
    model, x = Body(lambda model, x: model.conv(model.norm(model.conv(x)).relu())), volume()
    ours = fused(model)
    if in_place:
        ours.norm.compile(backend="aot_eager")
    else:
        ours.norm = torch.compile(ours.norm, backend="aot_eager", fullgraph=True)
    with torch.no_grad(), watching() as graphs:
        assert_close(ours(x), model(x))
    assert not graphs.graphs


@in_both_modes
def test_hooks_see_eagers_classes_and_strides(context):
    def run(model, x):
        return model.conv(model.norm(model.conv(x)).relu_().transpose(3, 4))

    def look(module, inputs, *output):
        seen.extend([(type(one), one.stride(), one.clone()) for one in (*inputs, *output)])

    seen, x, eager = [], volume(), Body(run)
    for model in eager, fused(eager):
        model.norm.register_forward_hook(look)
        model.conv.register_forward_pre_hook(look)
        with context():
            model(x)
        assert (len(model.norm._forward_hooks), len(model.conv._forward_pre_hooks)) == (1, 1)
    for ours, eagers in zip(seen[4:], seen[:4], strict=True):
        assert ours[:2] == eagers[:2]
        assert_close(ours[2], eagers[2])


def test_a_thread_that_keeps_reading_placeholders_disturbs_nothing():
    def run(model, x):
        for _ in range(30):
            shared[:] = [x := model.norm(model.conv(x)).relu_()]
        return x

    def read():
        while not done.is_set():
            sums.extend(tensor.sum() for tensor in list(shared))

    shared, sums, done, model, x = [], [], threading.Event(), Body(run), volume()
    with torch.no_grad(), ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        expected, reader = model(x), pool.submit(read)
        stack.callback(done.set)
        for _ in range(3):
            assert_close(fused(model)(x), expected)
    reader.result()
    assert sums


EXTENSION = """
#include <torch/python.h>

at::Tensor sum_of(const at::Tensor& x, const at::Tensor& y) {
  auto result = at::empty_like(x);
  for (int64_t i = 0; i < x.numel(); i++)
    result.data_ptr<double>()[i] = x.const_data_ptr<double>()[i] + y.data_ptr<double>()[i];
  return result;
}
void negate(at::Tensor x) {
  for (int64_t i = 0; i < x.numel(); i++) x.data_ptr<double>()[i] *= -1;
}
void twice(at::Tensor x) { x.mul_(2); }
double first(const at::Tensor& x) { return *x.data_ptr<double>(); }
"""


@pytest.mark.sweep
@pytest.mark.skipif(DEVICE != "cpu", reason="the extension reads the host's memory")
def test_a_cpp_extension_reads_and_writes_through_pointers(tmp_path):
    names = ["sum_of", "negate", "twice", "first"]
    extension = cpp_extension.load_inline(
        "pointers", EXTENSION, functions=names, build_directory=str(tmp_path), no_implicit_headers=True
    )

    def run(model, x):
        hidden = model.conv(x)
        before = model.conv(hidden)
        extension.negate(x), extension.negate(model.conv.weight), extension.twice(hidden)
        return before, extension.sum_of(model.conv(hidden), model.norm(x))

    assert_like_eager(run)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"data_ptr|not allocated yet"):
        fused(Body(lambda model, x: extension.first(model.conv(x))))(volume())
