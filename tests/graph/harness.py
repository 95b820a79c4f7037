"""Runs a function as it is and through the rewrites, and compares all that its caller can see."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.uncompiled import run_rewritten
from tests.harness import DEVICE
from voxkern.graph import calls, layout
from voxkern.graph.nodes import is_backward, is_view


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in shapes]


def on_hidden_tensors(function):
    """Negate its operands first. In training, nothing is folded that would save one of a graph's inputs."""
    return lambda *operands: function(*[-one for one in operands])


class Calling(torch.nn.Module):
    """A function as a module, which `torch.export` needs."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        return self.function(*operands)


class Rewritten:
    """A back end that stops short of Inductor, whose C++ takes seconds to build, and that keeps the nodes.

    `names` and `backward_names` count each pass's layers and ops, apart from views and `on_hidden_tensors`.
    `copies` counts those that the layout added, by reason. `readers` has the functions that read each node.
    """

    def __init__(self):
        self.names, self.backward_names, self.copies = Counter(), Counter(), Counter()
        self.graphs, self.readers, self._layers = 0, {}, []

    def __call__(self, module, examples):
        with self.watching():
            return run_rewritten(module, examples)

    def watching(self):
        lay_out = layout.lay_out

        def recorded(graph):
            self.graphs += 1
            for node in graph.nodes:
                self.readers[node] = {user.target for user in node.users}
                name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "neg")
                is_tensor_op = hasattr(node.target, "tags") and not name.startswith("sym_")
                if (is_tensor_op or node.target in calls.LAYERS) and not is_view(node) and name != "neg":
                    name = f"aten.{name}" if is_tensor_op and name.startswith("convolution") else name
                    (self.backward_names if is_backward(node) else self.names)[name] += 1
                if node.target in calls.LAYERS:
                    results = {use.args[1] for use in node.users if use.target is calls.result}
                    self._layers.append((node.target, {**node.kwargs, "results": results}))
            self.copies += (found := lay_out(graph))
            return found

        return mock.patch.object(layout, "lay_out", recorded)

    def keywords(self, function=calls.convolution):
        return [keywords for target, keywords in self._layers if target is function]


@contextlib.contextmanager
def without_generated_code():
    """The real back end, with Inductor's graph passes and its partitioner. Their graphs run as they are."""
    real = compile_fx.compile_fx

    def run_as_is(graph, *_, **__):
        # Generated code returns no views that autograd knows of.
        return make_boxed_func(lambda *inputs: tree_map_only(torch.Tensor, torch.detach, graph(*inputs)))

    def inductor(graph, examples, **keywords):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return real(graph, examples, **{"inner_compile": run_as_is} | keywords)

    with mock.patch.object(compile_fx, "compile_fx", inductor):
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


def steps_of(tensor):
    """Its strides, apart from those of unit axes, which no one can rely on."""
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_like_eager(function, *operands, backend=None, dynamic=None, **tolerances):
    """Gives the back end, with the nodes that it made."""
    torch.compiler.reset()
    twin, backend = copy.deepcopy(function), backend or Rewritten()
    expected = observed(function, function, operands)
    actual = observed(torch.compile(twin, backend=backend, dynamic=dynamic), twin, operands)
    assert_close(actual, expected, **tolerances)
    assert list(map(steps_of, actual[0])) == list(map(steps_of, expected[0]))
    return backend
