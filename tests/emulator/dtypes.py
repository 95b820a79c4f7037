"""PTX's types as numpy's. bfloat16, TF32 and packed pairs are kept as their bits."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

UNSIGNED: dict[int, Any] = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
DTYPES: dict[str, Any] = {
    "pred": np.bool_,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "bf16": np.uint16,
    **dict.fromkeys(["tf32", "f16x2", "bf16x2", "s16x2", "u16x2"], np.uint32),
    **{f"{kind}{bits}": UNSIGNED[bits] for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}").type for bits in (8, 16, 32, 64)},
}
TF32_BITS = np.uint32(0xFFFFE000)
_BF16_NAN = 0x7FFF


def width(type: str) -> int:
    return 1 if type == "pred" else 8 * np.dtype(DTYPES[type]).itemsize


def from_bf16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bf16(values: Array) -> Array:
    """Round to nearest, ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(values), _BF16_NAN, rounded).astype(np.uint16)


def as_float(data: Array, type: str) -> Array:
    """The values of `type` that the bytes of `data` hold, as float32, or as float64 for f64."""
    values: Array = data.view(DTYPES[type])
    if type == "bf16":
        return from_bf16(values)
    if type == "tf32":
        return (values & TF32_BITS).view(np.float32)
    return values if type == "f64" else values.astype(np.float32)
