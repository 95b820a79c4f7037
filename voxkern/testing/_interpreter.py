"""Launch ordinary `triton.jit` kernels in Triton's interpreter.

`TRITON_INTERPRET=1` must be set before Triton is imported, and then nothing compiles. Here the language
is patched for one launch at a time, so a process can interpret, compile and use a GPU.
"""

import contextlib
import functools
import itertools
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

from voxkern.testing._builder import Builder, widen
from voxkern.testing._launches import redirected
from voxkern.testing._memory import CheckedMemory


def interpreting() -> AbstractContextManager[None]:
    return redirected(_launch)


def _launch(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    bound = kernel.signature.bind(
        *args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs}
    )
    bound.apply_defaults()
    sizes = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    memory = CheckedMemory()
    arguments = {
        parameter.name: value
        if parameter.is_constexpr
        else _convert(parameter.name, value, memory, parameter.annotation_type)
        for parameter, value in zip(kernel.params, bound.arguments.values(), strict=True)
    }
    builder = Builder(memory)
    builder.set_grid_dim(*sizes)
    # A GPU overflows and divides by zero silently, for example in masked lanes.
    with _patched_language(builder), np.errstate(all="ignore"):
        for program in itertools.product(*map(range, sizes)):
            builder.set_grid_idx(*program)
            memory.start_program(f"program {program} of {kernel.fn.__name__}")
            _call(kernel, **arguments)


def _convert(name: str, value: Any, memory: CheckedMemory, annotation: str = "") -> Any:
    """Convert an argument to the type that a real launch would give it."""
    if isinstance(value, tuple):
        members = [_convert(f"{name}[{index}]", member, memory) for index, member in enumerate(value)]
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    if isinstance(value, torch.Tensor):
        dtype, value = tl.str_to_ty(mangle_type(value), None), memory.add(name, value)
    elif isinstance(value, bool):
        dtype = tl.int1
    elif isinstance(value, int):
        dtype = tl.int32 if -(2**31) <= value < 2**31 else tl.int64
    elif isinstance(value, float):
        dtype = tl.float64 if annotation == "fp64" else tl.float32
    else:
        return value.value if isinstance(value, tl.constexpr) else value
    handle = interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype)
    return tl.tensor(handle, dtype)


@functools.cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _call(function: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(function.fn)(*args, **kwargs)


def _as_method(function: JITFunction, instance: Any, owner: Any = None) -> Any:
    return functools.partial(function, instance) if isinstance(instance, tl.tensor) else function  # x.sum()


def _sum(reduction: Any, tile: tl.tensor, inherited: Any = interpreter.ReduceOps.sum) -> Any:
    if tile.dtype != tl.bfloat16:
        return inherited(reduction, tile)
    wide = tl.tensor(widen(tile.handle), tl.block_type(tl.float32, list(tile.shape)))
    return inherited(reduction, wide).to(tl.bfloat16)


@contextlib.contextmanager
def _patched_language(builder: Builder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(interpreter, "interpreter_builder", builder))
        stack.enter_context(mock.patch.object(interpreter.interpreter_semantic, "builder", builder))
        # Triton patches the language modules that it finds among a function's globals.
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        stack.callback(scope.restore)
        # Triton 3.6 converts a one-element array with int(), which numpy 2.4 refuses.
        scope.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        scope.set_attr(interpreter.ReduceOps, "sum", _sum)
        scope.set_attr(JITFunction, "__call__", _call)
        scope.set_attr(JITFunction, "__get__", _as_method)
        yield
