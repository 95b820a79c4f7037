"""The convolutions' formulas for `FlopCounterMode`.

`torch.utils.flop_counter` imports Triton, and a counter copies the formulas when it is built. So they are
registered when something else imports that module.
"""

import importlib.abc
import importlib.machinery
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from voxkern.ops import conv_library, coords_library
from voxkern.ops.conv_library import Settings

_COUNTER = "torch.utils.flop_counter"
_Shape = Sequence[int]


def _products(input: _Shape, weight: _Shape, output: _Shape, settings: Sequence[Any]) -> int:
    windows = input if Settings(*settings).transposed else output
    return 2 * math.prod(windows) * math.prod(weight[1:])


def _forward(input: _Shape, weight: _Shape, bias: Any, *settings: Any, out_shape: _Shape) -> int:
    return _products(input, weight, out_shape, settings)


def _continued(
    input: _Shape, weight: _Shape, bias: Any, history: Any, *settings: Any, out_shape: _Shape
) -> int:
    return _products(input, weight, out_shape, settings)


def _backward(
    output: _Shape, input: _Shape, weight: _Shape, wanted: list[bool], *settings: Any, **_: Any
) -> int:
    return _products(input, weight, output, settings) * sum(wanted[:2])


def _with_coordinates(input: _Shape, weight: _Shape, *_: Any, out_shape: _Shape) -> int:
    """The coordinate channels take no products."""
    return 2 * math.prod(out_shape) * input[1] * math.prod(weight[2:])


def _register(counter: Any) -> None:
    for op, formula in (
        (conv_library.forward_op, _forward),
        (conv_library.continued_op, _continued),
        (conv_library.backward_op, _backward),
        (coords_library.conv_op, _with_coordinates),
    ):
        if op.overloadpacket not in counter.flop_registry:
            counter.register_flop_formula(op.overloadpacket)(formula)


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def register_formulas() -> None:
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _AfterImport())
