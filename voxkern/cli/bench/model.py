"""The user's model and its inputs, checked before anything is compiled or timed."""

import contextlib
import copy
import dataclasses
import math
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import voxkern
from voxkern._errors import ArgumentError
from voxkern.runtime import memory
from voxkern.runtime.settings import fastest_cudnn

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_MAX_CHARACTERS = 300
_INPUT_SEED, _GRADIENT_SEED = 1, 2  # The weights have seed 0, and a shared seed would correlate the draws.


@dataclass
class Task:
    """The definition of one step, which every variant shares."""

    shapes: list[list[int]]
    device: torch.device
    dtype: torch.dtype
    autocast: torch.dtype | None
    train: bool
    channels_last: bool
    compiled_part: str = ""  # the name of a submodule, to compile it instead of the whole model
    _output_gradients: list[Tensor] = field(default_factory=list)

    def inputs(self) -> list[Tensor]:
        """Return the same values at every call, in new tensors, since a model may write to them."""
        return [self.laid_out(tensor) for tensor in self._random(self.shapes, _INPUT_SEED)]

    def laid_out(self, tensor: Tensor) -> Tensor:
        layout = _CHANNELS_LAST.get(tensor.ndim) if self.channels_last else None
        return tensor.to(self.dtype, memory_format=layout or torch.preserve_format)

    def lay_out_weights(self, model: nn.Module) -> None:
        for weight in model.parameters():
            if weight.is_floating_point() and not nn.parameter.is_lazy(weight):
                weight.data = self.laid_out(weight.data)

    def forward(self, model: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
        with (
            torch.set_grad_enabled(self.train),
            torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None),
        ):
            return list(_tensors(model(*inputs)))

    def backward(self, model: nn.Module, outputs: list[Tensor]) -> list[Tensor | None]:
        """Return the gradient of each parameter that requires one, or None where no output depends on it."""
        roots = [output for output in outputs if output.requires_grad]
        if not self._output_gradients:
            # At this scale float16 neither underflows in these gradients nor overflows in the weights'.
            pairs = zip(self._random([list(y.shape) for y in roots], _GRADIENT_SEED), roots, strict=True)
            self._output_gradients = [(dy / math.sqrt(dy.numel())).to(y.dtype) for dy, y in pairs]
        learnt = [weight for weight in model.parameters() if weight.requires_grad]
        try:
            torch.autograd.backward(roots, self._output_gradients)
            return [weight.grad for weight in learnt]
        finally:
            for weight in learnt:
                weight.grad = None

    def step(self, model: nn.Module, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs and the gradients. No weight changes, so the variants stay comparable."""
        outputs = self.forward(model, inputs)
        if not self.train:
            return outputs, []
        gradients = [torch.zeros(()) if grad is None else grad for grad in self.backward(model, outputs)]
        return [output.detach() for output in outputs], gradients

    def _random(self, shapes: list[list[int]], seed: int) -> list[Tensor]:
        generator = torch.Generator(self.device).manual_seed(seed)
        return [torch.randn(shape, generator=generator, device=self.device) for shape in shapes]


def parse_shape(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]{0,17}([,x] ?[1-9][0-9]{0,17}){0,15}", text):
        raise ArgumentError(
            f"--input must be positive sizes, as in 2,1,128,128,128, but is {_cut(repr(text))}"
        )
    return [int(size) for size in re.split("[,x]", text)]


def build(path: str, task: Task) -> nn.Module:
    """Build the model in stock torch on the task's device, and run it once to initialise lazy layers."""
    _check_fits("the input", sum(map(math.prod, task.shapes)) * task.dtype.itemsize, task)
    if not re.fullmatch(r"[\w.]+:[\w.]+", path):
        raise ArgumentError(f"name the model as package.module:function, not {_cut(repr(path))}")
    sys.path.insert(0, os.getcwd())  # `python -m` does this, but an installed command does not
    with _as_bad_input(f"cannot import {path}"):
        function = pkgutil.resolve_name(path)
    torch.manual_seed(0)
    with _as_bad_input(f"cannot call {path}()"):
        model = function()
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{path}() must return a torch.nn.Module, but gave {type(model).__name__}")
    voxkern.unpatch(model)
    with _as_bad_input(f"cannot move the model to {task.device}"):
        model.to(task.device, task.dtype).train(task.train)
    _check_fits("one layer", _largest_layer_bytes(model, task), task)
    with _as_bad_input(f"the model fails on an input of {shapes_text(task.shapes)}"):
        reason = _why_no_step(model, task)
    if reason:
        raise ArgumentError(reason)
    task.lay_out_weights(model)
    return model


def shapes_text(shapes: list[list[int]]) -> str:
    return " and ".join("x".join(map(str, shape)) for shape in shapes)


def error_line(error: BaseException) -> str:
    # Dynamo's first line only names the back end, and the cause follows.
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    return _cut("".join(char if char.isprintable() else "?" for char in f"{type(error).__name__}: {text}"))


def _cut(text: str) -> str:
    return text[:_MAX_CHARACTERS] + "..." * (len(text) > _MAX_CHARACTERS)


@contextlib.contextmanager
def _as_bad_input(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # A script may exit as it is imported.
        raise ArgumentError(f"{_cut(what)}: {error_line(error)}") from error


def _why_no_step(model: nn.Module, task: Task) -> str | None:
    """Run one step, and return the reason if it has nothing to time."""
    try:
        # torch keeps the first cuDNN algorithm that it runs for a layer, even one chosen with no search.
        with fastest_cudnn():
            outputs = task.forward(model, task.inputs())
            if not any(output.numel() for output in outputs):
                return "the model must return a tensor, or tensors in a list, a dict or a dataclass"
            if not task.train:
                return None
            if not any(weight.requires_grad for weight in model.parameters()):
                return "--train needs a model with a parameter that requires a gradient"
            if not any(output.requires_grad for output in outputs):
                return "--train has nothing to differentiate, since no output requires a gradient"
            if all(gradient is None for gradient in task.backward(model, outputs)):
                return "--train has nothing to differentiate, since no output depends on a trained parameter"
    except Exception as error:
        if not memory.ran_out(error):  # Another variant may still fit in memory.
            raise
    return None


def _check_fits(what: str, size: int, task: Task) -> None:
    if size > (capacity := memory.capacity_bytes(task.device)):
        raise ArgumentError(
            f"{_cut(shapes_text(task.shapes))} is too large: {what} takes {size / 2**30:.4g} GiB, "
            f"and {task.device} has {capacity / 2**30:.4g}"
        )


def _largest_layer_bytes(model: nn.Module, task: Task) -> int:
    """Size the layers on the meta device, since too large an allocation may get the process killed."""
    sizes = [0]
    with contextlib.suppress(Exception):  # Not every model runs without values.
        meta_model = copy.deepcopy(model).to("meta")
        for layer in meta_model.modules():
            layer.register_forward_hook(lambda _, __, out: sizes.extend(map(torch.numel, _tensors(out))))
        meta_model(*(torch.empty(shape, dtype=task.dtype, device="meta") for shape in task.shapes))
    return max(sizes) * (task.autocast or task.dtype).itemsize


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, member.name) for member in dataclasses.fields(value)])
