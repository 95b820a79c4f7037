"""Turns a plan into straight-line Python that passes raw addresses to the compiled kernels.

Triton's ordinary launch binds its arguments, specialises them and looks the kernel up, which takes most of a
training step's host time. A plan that has run once knows all of that, so its function is just:

    def run(t0):
        if has_hooks(): return run_unbound([t0])
        p0 = t0.data_ptr()
        stream = current_stream(0)
        t1 = empty((8, 32), (32, 1), float16)
        p1 = t1.data_ptr()
        launcher(2, 1, 1, stream, function, metadata, None, None, None, (p0 + 64, sizes), p1, BLOCK)
        return t1

`CompiledKernel.run` is private to Triton, though Inductor calls it too. It is the same from 3.6 to 3.9.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from voxkern import _torch
from voxkern.runtime.launch import Launch
from voxkern.runtime.plan import Allocate, Free, Plan, TorchCall, tensors_in, view_of


def bind(plan: Plan, device: torch.device) -> Callable[..., Any]:
    """Return a function of the plan's operands. The plan must have run, and `device` must be current.

    Raises AttributeError if Triton gave no compiled kernels, or if they lack what the function needs.
    """
    driver, source, compiled = triton.runtime.driver.active, _Source(plan), iter(plan.compiled)
    source.add(f"stream = {source.name(driver.get_current_stream)}({driver.get_current_device()})")
    empty = source.name(_torch.fast_allocator(device))
    for step in plan.steps:
        match step:
            case Allocate(slot):
                like = plan.slots[slot]
                source.assign(
                    [slot], f"{empty}({(*like.shape,)}, {like.stride()}, {source.name(like.dtype)})"
                )
            case Launch():
                source.name(kernel := next(compiled))  # Triton 3.9 unloads a kernel that nothing holds.
                arguments = ", ".join(source.text(value, source.address) for value in _in_order(step))
                handles = f"{source.name(kernel.function)}, {source.name(kernel.packed_metadata)}"
                # The three Nones stand for the launch's metadata and its two hooks.
                launcher = (
                    f"{source.name(kernel.run)}({step.programs}, 1, 1, stream, {handles}, None, None, None"
                )
                source.add(f"{launcher}, {arguments})")
            case TorchCall(_, arguments, results):
                tensors = source.text(arguments, source.tensor)
                call = f"{source.name(step.run)}({source.name(device)}, *{tensors})"
                source.assign(list(map(plan.slot_of, results)), call, unpack=True)
            case Free(slot):
                source.add(f"del t{slot}")
    source.add(f"return {source.text(plan.results, source.tensor)}")
    return source.define()


def _has_hooks() -> bool:
    """Whether a profiler such as Proton watches launches. Only an ordinary launch tells it of them."""
    enter, exit = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(exit, "calls", exit))


def _in_order(launch: Launch) -> list[Any]:
    """Return a value for each of the kernel's parameters. The launcher takes the constants too."""
    named = {name: launch.constants[name] for name in launch.kernel.arg_names if name in launch.constants}
    bound = launch.kernel.signature.bind(*launch.arguments, **named)
    bound.apply_defaults()
    return list(bound.arguments.values())


class _Source:
    """The text of a plan's function, in which `t3` is the tensor in slot 3 and `p3` is its address."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._globals: dict[str, Any] = {"view_of": view_of, "has_hooks": _has_hooks, "run_unbound": plan.run}
        operands = ", ".join(f"t{slot}" for slot in range(len(plan.operands)))
        self._lines = [f"def run({operands}):", f"if has_hooks(): return run_unbound([{operands}])"]
        launched = [(launch.arguments, [*launch.constants.values()]) for launch in plan.launches]
        self._addressed = set(map(plan.slot_of, tensors_in(launched)))
        self._take_addresses(list(range(len(plan.operands))))

    def add(self, line: str) -> None:
        self._lines.append(line)

    def assign(self, slots: list[int], expression: str, unpack: bool = False) -> None:
        targets = ", ".join(f"t{slot}" for slot in slots)
        self.add(f"[{targets}] = {expression}" if unpack else f"{targets} = {expression}")
        self._take_addresses(slots)

    def name(self, value: Any) -> str:
        """Make `value` a global of the function, and return its name."""
        self._globals[name := f"c{len(self._globals)}"] = value
        return name

    def text(self, value: Any, tensor_text: Callable[[Tensor], str]) -> str:
        """Return an expression that builds `value`. Whatever holds no tensor is built already."""
        if isinstance(value, Tensor):
            return tensor_text(value)
        if next(tensors_in(value), None) is None:
            return self.name(value)
        members = "".join(f"{self.text(member, tensor_text)}, " for member in value)
        is_plain = type(value) is tuple or tensor_text == self.address  # The C launcher reads no field names.
        if is_plain:
            return f"({members})"
        return f"[{members}]" if isinstance(value, list) else f"{self.name(type(value))}({members})"

    def address(self, view: Tensor) -> str:
        slot, offset = self._plan.slot_of(view), self._plan.offset_of(view) * view.element_size()
        return f"p{slot} + {offset}" if offset else f"p{slot}"

    def tensor(self, view: Tensor) -> str:
        slot = self._plan.slot_of(view)
        if view is self._plan.slots[slot]:
            return f"t{slot}"
        return f"view_of(t{slot}, {(*view.shape,)}, {view.stride()}, {self._plan.offset_of(view)})"

    def define(self) -> Callable[..., Any]:
        exec(compile("\n    ".join(self._lines), "<voxkern launch plan>", "exec"), self._globals)
        return self._globals.pop("run")  # type: ignore[no-any-return]

    def _take_addresses(self, slots: list[int]) -> None:
        self._lines += [f"p{slot} = t{slot}.data_ptr()" for slot in slots if slot in self._addressed]
