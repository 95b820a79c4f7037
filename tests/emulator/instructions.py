"""Turns a line of PTX into an action. A new instruction goes into `_BUILDERS`, or else into `arithmetic`."""

import numpy as np

from tests.emulator import arithmetic, matrix, transfers
from tests.emulator.dtypes import DTYPES, UNSIGNED, as_float, width
from tests.emulator.errors import Unsupported
from tests.emulator.ptx import Instruction, members
from tests.emulator.registers import Mask, side_by_side, write, write_each
from tests.emulator.state import Action, State


def _barrier(state: State, line: Instruction) -> Action:
    if line.op == "fence" and line.flags[:2] == ("proxy", "async"):
        return lambda mask: state.shared.proxy_fence()
    if "warp" in line.flags:  # a warp's threads are always in step
        return lambda mask: None
    if "sync" in line.flags and line.operands == ["0"]:
        return lambda mask: state.shared.barrier()
    if "sync" in line.flags and line.operands[1:] == ["128"]:
        numbers = state.registers.operand(line.operands[0], "u32").reshape(-1, 128)

        def run(mask: Mask) -> None:
            if np.count_nonzero(numbers != numbers[:, :1]) or len(set(numbers[:, 0])) < len(numbers):
                raise Unsupported("a named barrier that is not one warp group's own")
            state.shared.warp_group_barrier()

        return run
    raise Unsupported("this barrier")


def _move(state: State, line: Instruction) -> Action:
    """It also joins registers into a wider one, and takes one apart."""
    (type,), (result, operand) = line.types, line.operands
    results, parts = state.registers.results(result), len(members(operand))
    if parts > 1:
        operands = state.registers.operands(operand, f"b{width(type) // parts}")
        return lambda mask: write_each(results, side_by_side(operands).view(DTYPES[type]).T, mask)
    (whole,) = state.registers.operands(operand, type)
    if len(results) > 1:
        pieces = whole.view(UNSIGNED[width(type) // len(results)]).reshape(state.threads, -1).T
        return lambda mask: write_each(results, pieces, mask)
    return lambda mask: write(results[0], whole, mask)


def _compare(state: State, line: Instruction) -> Action:
    """A comparison of packed pairs has two results."""
    half = line.types[0].removesuffix("x2")
    if half == line.types[0]:
        return _compute(state, line)
    results, compare = state.registers.results(line.operands[0]), arithmetic.comparison(line.flags[0])
    a, b = (state.registers.operand(text, "b32") for text in line.operands[1:])
    return lambda mask: write_each(
        results, compare(as_float(a, half), as_float(b, half)).reshape(-1, 2).T, mask
    )


def _compute(state: State, line: Instruction) -> Action:
    name, *texts = line.operands
    function, types = arithmetic.function_of(line.op, line.flags, line.types, len(texts))
    operands = [state.registers.operand(text, type) for text, type in zip(texts, types, strict=False)]
    (result,) = state.registers.results(name)
    if not isinstance(function, np.ufunc):
        return lambda mask: write(result, function(*operands), mask)
    # Most instructions are one ufunc, which is several times faster when it writes in place.
    out = state.registers.operand(name, "pred" if line.op == "setp" else line.types[-1])
    return lambda mask: function(*operands, out=out, where=True if mask is None else mask)


_BUILDERS = {
    "mov": _move,
    "setp": _compare,
    **dict.fromkeys(["bar", "barrier", "fence"], _barrier),
    "nanosleep": lambda state, line: lambda mask: None,
    "ld": transfers.load,
    "st": transfers.store,
    "cp": transfers.copy,
    "ldmatrix": transfers.load_fragments,
    "stmatrix": transfers.store_fragments,
    "mma": matrix.warp_product,
    "wgmma": matrix.group_product,
}


def build(state: State, line: Instruction) -> Action:
    try:
        return _BUILDERS.get(line.op, _compute)(state, line)
    except (LookupError, ValueError) as error:
        raise Unsupported("this instruction") from error
