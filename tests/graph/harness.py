"""Runs a function as it is and through the rewrites, and compares all that its caller can see."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tests.harness import DEVICE
from voxkern.graph import calls
from voxkern.graph.backend import rewrite
from voxkern.graph.nodes import name_of


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in shapes]


def on_hidden_tensors(function):
    """Negate its operands first. In training, nothing is folded that would save one of a graph's inputs."""
    return lambda *operands: function(*[-one for one in operands])


class Rewritten:
    """A back end that stops short of Inductor, whose C++ takes seconds to build, and that keeps the nodes."""

    def __init__(self, traces=True):
        self.nodes, self._traces = [], traces

    def __call__(self, module, examples):
        module = self.kept(rewrite(module))
        # Not `module.forward`, in which fx writes (-1) ** x without its brackets.
        return aot_eager(module, examples) if self._traces else torch.fx.Interpreter(module).run

    def kept(self, module):
        self.nodes += [node for one in module.modules() for node in one.graph.nodes]
        return module

    @property
    def names(self):
        """How often each function is called, ours by their own names, apart from `on_hidden_tensors`."""
        called = (node for node in self.nodes if node.op.startswith("call") and name_of(node) != "neg")
        return Counter(name_of(node) or node.target.__name__ for node in called)

    def keywords(self, function=calls.convolution):
        return [dict(node.kwargs) for node in self.nodes if node.target is function]


@contextlib.contextmanager
def without_generated_code():
    """The real back end, with Inductor's graph passes and its partitioner. Their graphs run as they are."""

    def run_as_is(graph, *_, **__):
        return make_boxed_func(graph.forward)

    def inductor(graph, examples, settings):
        with (
            torch._inductor.config.patch(settings),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            return compile_fx(graph, examples, inner_compile=run_as_is)

    with mock.patch("torch._inductor.compile", inductor):
        yield


def observed(run, function, operands):
    """The results, the gradients and the module's buffers afterwards."""
    is_module = isinstance(function, torch.nn.Module)
    results = tree_leaves(run(*operands))
    generator = torch.Generator(DEVICE).manual_seed(0)
    trained = [one for one in results if one.requires_grad]
    losses = [
        (one * torch.randn(one.shape, generator=generator, device=DEVICE).to(one.dtype)).sum()
        for one in trained
    ]
    wanted = [one for one in (*operands, *(function.parameters() if is_module else ())) if one.requires_grad]
    gradients = torch.autograd.grad(losses, wanted, materialize_grads=True) if losses else ()
    return results, gradients, list(function.buffers()) if is_module else []


def assert_like_eager(function, *operands, backend=None, dynamic=None, **tolerances):
    """Gives the back end, with the nodes that it made."""
    torch.compiler.reset()
    twin, backend = copy.deepcopy(function), backend or Rewritten()
    expected = observed(function, function, operands)
    actual = observed(torch.compile(twin, backend=backend, dynamic=dynamic), twin, operands)
    assert_close(actual, expected, **tolerances)
    for own, eagers in zip(actual[0], expected[0], strict=True):
        assert [a for a, size in zip(own.stride(), own.shape, strict=True) if size > 1] == [
            a for a, size in zip(eagers.stride(), own.shape, strict=True) if size > 1
        ]
    return backend
