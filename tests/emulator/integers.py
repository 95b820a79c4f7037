"""The integer and bitwise part of `arithmetic`."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tests.emulator.dtypes import DTYPES, Array, width
from tests.emulator.errors import Unsupported

_Function: TypeAlias = Callable[..., Any]

UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "shl": np.left_shift,  # numpy too gives 0, or the sign, for a shift past the width
    "shr": np.right_shift,
}


def function_of(op: str, flags: tuple[str, ...], same: list[str]) -> tuple[_Function, list[str]]:
    """The function, and the types of its operands. `same` has the instruction's type for each."""
    type = same[0]
    if op == "min" and flags == ("relu",):  # a clamp to [0, b], as replicate padding compiles to on sm_90
        return lambda a, b: np.maximum(np.minimum(a, b), 0), same
    if set(flags) - {"lo", "hi", "wide", "l", "r", "wrap", "clamp"}:
        raise Unsupported("this modifier")
    if op in ("mul", "mad"):
        multiply, product_type = _multiplication(flags, type)
        return (multiply if op == "mul" else lambda a, b, c: multiply(a, b) + c), [type, type, product_type]
    if op in ("shl", "shr") and (bits := width(type)) != 32:
        return (lambda a, by: UFUNCS[op](a, np.minimum(by, bits).astype(a.dtype))), [type, "u32"]
    others: dict[str, tuple[_Function, list[str]]] = {
        "div": (lambda a, b: (a - np.fmod(a, b)) // b, same),  # toward zero
        "popc": (lambda a: np.bitwise_count(a).astype(np.uint32), same),
        "bfe": (_extract_field, [type, "u32", "u32"]),
        "bfi": (_insert_field, [type, type, "u32", "u32"]),
        "shf": (functools.partial(_funnel_shift, flags), same),
        "prmt": (_permute_bytes, same),
        "lop3": (_look_up, same),
    }
    return others[op] if op in others else (UFUNCS[op], same)


def _multiplication(flags: tuple[str, ...], type: str) -> tuple[_Function, str]:
    """With the type of its result."""
    bits = width(type)
    double = f"{type[0]}{2 * bits}"
    wide = DTYPES.get(double, object)  # 128 bits take Python's integers
    if "wide" in flags:
        return (lambda a, b: a.astype(wide) * b), double
    if "hi" in flags:
        return (lambda a, b: (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype)), type
    return np.multiply, type


def _extract_field(a: Array, start: Array, length: Array) -> Any:
    bits = 8 * a.itemsize
    above = bits - np.minimum(start + length, bits)
    return a << above.astype(a.dtype) >> (above + start).astype(a.dtype)


def _insert_field(field: Array, into: Array, start: Array, length: Array) -> Any:
    start = start.astype(into.dtype)
    bits = ((1 << length.astype(into.dtype)) - 1) << start
    return (into & ~bits) | (field << start & bits)


def _funnel_shift(flags: tuple[str, ...], low: Array, high: Array, by: Array) -> Any:
    both = high.astype(np.uint64) << 32 | low
    by = (by & 31 if "wrap" in flags else np.minimum(by, 32)).astype(np.uint64)
    return (both << by >> 32 if "l" in flags else both >> by).astype(np.uint32)


def _permute_bytes(low: Array, high: Array, selectors: Array) -> Array:
    """Each 4 bits of the selectors choose a byte, or with their top bit its sign."""
    both, result = high.astype(np.uint64) << 32 | low, np.zeros_like(low)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (both >> (selector & 7) * np.uint64(8) & 255).astype(np.uint32)
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _look_up(a: Array, b: Array, c: Array, truth_table: Array) -> Array:
    result = np.zeros_like(a)
    for row in range(8):
        if truth_table[0] >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result
