"""The interpreter's operations, corrected where Triton's own differ from a GPU.

Triton keeps bfloat16 as uint16 bit patterns, and computes on them as if they were integers.
"""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from voxkern.testing._memory import Array, CheckedMemory, Kind

_BFLOAT16_NAN = 0x7FC0
_TF32_BITS = np.uint32(0xFFFFE000)


def widen(handle: TensorHandle) -> TensorHandle:
    if handle.dtype != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(values: Array) -> TensorHandle:
    """Round to nearest, ties to even."""
    values = values.astype(np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return TensorHandle(np.where(np.isnan(values), _BFLOAT16_NAN, rounded).astype(np.uint16), tl.bfloat16)


def _through_float32(operation: Callable[..., TensorHandle], *operands: TensorHandle) -> TensorHandle:
    result = operation(*map(widen, operands))
    if result.data.dtype == bool:
        return TensorHandle(result.data, tl.int1)
    return _to_bfloat16(result.data) if operands[-1].dtype == tl.bfloat16 else result


class Builder(InterpreterBuilder):  # type: ignore[misc]
    def __init__(self, memory: CheckedMemory) -> None:
        super().__init__()
        self._memory = memory
        # Outside debug mode, overflow checks are computed and then thrown away.
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)

    def get_bf16(self, value: float) -> TensorHandle:
        return _to_bfloat16(np.array([value]))

    def cast_impl(self, source: TensorHandle, target: tl.dtype) -> TensorHandle:
        if target.scalar == tl.bfloat16:
            return _to_bfloat16(widen(source).data)
        return super().cast_impl(widen(source), target)

    def unary_op(self, operand: TensorHandle, op: Any) -> TensorHandle:
        inherited = super().unary_op
        return _through_float32(lambda a: inherited(a, op), operand)

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
        inherited = super().binary_op
        return _through_float32(lambda a, b: inherited(a, b, op), left, right)

    def create_inline_asm(self, asm: str, *rest: Any) -> Any:
        """Skip the wgmma wait that kernels emit on a Hopper machine, since dots are synchronous here."""
        if asm.startswith("wgmma.wait_group"):
            return types.SimpleNamespace(get_result=lambda index: self.get_int32(0))
        return super().create_inline_asm(asm, *rest)

    def create_fma(self, *operands: TensorHandle) -> TensorHandle:
        return _through_float32(super().create_fma, *operands)

    def create_maxnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmin)

    def create_exp2(self, operand: TensorHandle) -> TensorHandle:
        result = super().create_exp2(operand)
        if result.dtype == tl.float32:  # A GPU runs ex2.approx.ftz, which flushes denormals.
            result.data[result.data < np.finfo(np.float32).smallest_normal] = 0
        return result

    def create_dot(
        self, a: TensorHandle, b: TensorHandle, acc: TensorHandle, precision: Any, *rest: Any
    ) -> TensorHandle:
        if a.dtype == tl.float32 and precision.name == "TF32":  # tensor cores ignore the low 13 bits
            a, b = (
                TensorHandle((h.data.view(np.uint32) & _TF32_BITS).view(np.float32), h.dtype) for h in (a, b)
            )
        return super().create_dot(widen(a), widen(b), acc, precision, *rest)

    def _checked(self, pointers: TensorHandle, mask: Array | bool, kind: Kind) -> TensorHandle:
        return TensorHandle(self._memory.translate(pointers.data, mask, kind), pointers.dtype)

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, other: TensorHandle | None, *rest: Any, **named: Any
    ) -> TensorHandle:
        if other is None:  # Masked lanes are undefined on a GPU, so poison them.
            dtype = pointers.get_element_ty()
            stored = _get_np_dtype(dtype)
            float_or_int = np.nan if stored.kind == "f" else np.iinfo(stored).max
            poison = _BFLOAT16_NAN if dtype == tl.bfloat16 else float_or_int
            other = TensorHandle(np.full(pointers.data.shape, poison, stored), dtype)
        checked = self._checked(pointers, mask.data, "load")
        return super().create_masked_load(checked, mask, other, *rest, **named)

    def create_masked_store(
        self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> Any:
        return super().create_masked_store(self._checked(pointers, mask.data, "store"), value, mask, *rest)

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> Any:
        return super().create_atomic_rmw(op, self._checked(pointers, mask.data, "atomic"), value, mask, *rest)

    def create_atomic_cas(self, pointers: TensorHandle, *rest: Any) -> Any:
        return super().create_atomic_cas(self._checked(pointers, True, "atomic"), *rest)
