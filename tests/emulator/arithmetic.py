"""Instructions whose one result is a function of their operands."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tests.emulator import integers
from tests.emulator.dtypes import DTYPES, TF32_BITS, Array, from_bf16, to_bf16
from tests.emulator.errors import Unsupported
from tests.emulator.state import WARP

_Function: TypeAlias = Callable[..., Any]

_COMPARISONS: dict[str, _Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),  # false for NaN, unlike numpy's
    **dict.fromkeys(["lt", "lo"], np.less),
    **dict.fromkeys(["le", "ls"], np.less_equal),
    **dict.fromkeys(["gt", "hi"], np.greater),
    **dict.fromkeys(["ge", "hs"], np.greater_equal),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
_FLOAT: dict[str, _Function] = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "copysign": lambda a, b: np.copysign(b, a),
}
_TO_INTEGER: dict[str, _Function] = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}
_OTHER_LANE: dict[str, _Function] = {
    "bfly": np.bitwise_xor,
    "up": np.subtract,
    "down": np.add,
    "idx": lambda lane, operand: operand % WARP,
}


def comparison(name: str) -> _Function:
    """With a "u" after its name, a comparison also holds for NaN."""
    if name in _COMPARISONS:
        return _COMPARISONS[name]
    ordered = _COMPARISONS[name.removesuffix("u")]
    return lambda a, b: ordered(a, b) | np.isnan(a) | np.isnan(b)


@functools.cache
def function_of(
    op: str, flags: tuple[str, ...], types: tuple[str, ...], count: int
) -> tuple[_Function, list[str]]:
    """The function, and the types of its `count` operands."""
    type = types[-1]
    same = [type] * count
    if op == "cvta" and "global" in flags:
        return np.asarray, same
    if op == "cvt":
        return _conversion(flags, *types), same
    if op == "selp":
        return (lambda a, b, is_a: np.where(is_a, a, b)), [type, type, "pred"]
    if op == "shfl":
        return functools.partial(_shuffle, flags[1]), ["b32", "s32", "b32", "b32"]
    if op == "redux":
        reduce = integers.UFUNCS[flags[1]].reduce
        return (lambda a, members: reduce(a.reshape(-1, WARP), 1, a.dtype).repeat(WARP)), same
    if type.endswith("x2"):
        half = type.removesuffix("x2")
        each, _ = function_of(op, flags, (half,), count)
        return (lambda *pairs: each(*[pair.view(DTYPES[half]) for pair in pairs]).view(np.uint32)), same
    if type == "bf16":
        wide, _ = function_of(op, flags, ("f32",), count)
        narrow: _Function = np.asarray if op == "setp" else to_bf16
        return (lambda *operands: narrow(wide(*map(from_bf16, operands)))), same
    if op == "setp" and count == 2:
        return comparison(flags[0]), same
    if op == "setp":
        compare, combine = comparison(flags[0]), integers.UFUNCS[flags[1]]
        return (lambda a, b, c: combine(compare(a, b), c)), [type, type, "pred"]
    if type.startswith("f"):
        return _float_function(op, flags, type), same
    return integers.function_of(op, flags, same)


def _shuffle(mode: str, values: Array, operand: Array, clamp: Array, members: Array) -> Array:
    if clamp[0] != (0 if mode == "up" else WARP - 1):
        raise Unsupported("a shuffle within part of a warp")
    thread = np.arange(len(values))
    lane = thread & (WARP - 1)
    other = _OTHER_LANE[mode](lane, operand)
    return values.take(np.where(other & -WARP, thread, thread - lane + other))  # its own, if that is no lane


def _conversion(flags: tuple[str, ...], target: str, source: str) -> _Function:
    if set(flags) - {"rn", "rna", "ftz", *_TO_INTEGER}:
        raise Unsupported("this rounding")
    if target in ("f16x2", "bf16x2"):
        half = _conversion(flags, target.removesuffix("x2"), source)
        return lambda high, low: (
            half(high).view(np.uint16).astype(np.uint32) << 16 | half(low).view(np.uint16)
        )
    if target == "tf32":  # to nearest, ties away from zero
        return lambda a: (a.view(np.uint32) + np.isfinite(a) * np.uint32(0x1000)) & TF32_BITS
    widen: _Function = from_bf16 if source == "bf16" else np.asarray
    rounded: _Function = next((_TO_INTEGER[flag] for flag in flags if flag in _TO_INTEGER), np.asarray)
    narrow: _Function = to_bf16 if target == "bf16" else lambda a: a.astype(DTYPES[target])
    return lambda a: narrow(rounded(widen(a)))


def _float_function(op: str, flags: tuple[str, ...], type: str) -> _Function:
    if set(flags) - {"rn", "ftz", "approx", "full", "NaN"}:
        raise Unsupported("this rounding")
    function: _Function
    if op == "fma":
        function = functools.partial(_fused_multiply_add, np.longdouble if type == "f64" else np.float64)
    elif op in ("max", "min"):
        ignoring_nan, keeping_nan = (np.fmax, np.maximum) if op == "max" else (np.fmin, np.minimum)
        function = functools.partial(_of_all, keeping_nan if "NaN" in flags else ignoring_nan)
    elif op == "div" and "rn" not in flags:
        function = _times_reciprocal
    elif "approx" in flags and type == "f32":
        function = functools.partial(_approximately, _FLOAT[op])
    else:
        function = _FLOAT[op]
    if "ftz" in flags:
        return lambda *operands: _flushed(function(*map(_flushed, operands)))
    return function


def _fused_multiply_add(wide: Any, a: Array, b: Array, c: Array) -> Any:
    return (np.multiply(a, b, dtype=wide) + c).astype(a.dtype)


def _of_all(choose: _Function, *operands: Array) -> Any:
    return functools.reduce(choose, operands)


def _flushed(a: Array) -> Array:
    return np.where(np.abs(a) < np.finfo(a.dtype).tiny, a * 0, a)


def _times_reciprocal(a: Array, b: Array) -> Any:
    """The fast division, which rounds twice."""
    mantissa, exponent = np.frexp(b)
    return (a * np.ldexp((1 / mantissa).astype(np.float64), -exponent)).astype(np.float32)


def _approximately(function: _Function, a: Array) -> Any:
    """Up to an ulp away from the rounded result, unless that is exact. The operand's hash picks the way."""
    exact = function(a.astype(np.float64))
    result = exact.astype(np.float32)
    step = (a.view(np.uint32) * np.uint32(2654435761) >> 16) % 3 - np.float32(1)
    is_rough = (result != exact) & np.isfinite(result) & (np.frexp(result)[0] != 0.5) & (result != 0)
    return np.where(is_rough, result + step * np.spacing(result), result).astype(np.float32)
