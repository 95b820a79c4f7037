"""Registers an op with torch. `define.py` describes the declaration that it is made from."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, TypeAlias, get_type_hints

import torch
from torch import Tensor

from voxkern import _inductor, _torch
from voxkern.ops.batching import Mapped
from voxkern.ops.runner import Runner, spread
from voxkern.runtime import compile_cache

Size: TypeAlias = Annotated[int, "may be symbolic"]

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    Size: "SymInt",
    Size | None: "SymInt?",
    list[int]: "SymInt[]",
    list[int] | None: "SymInt[]?",
    list[float]: "float[]",
    list[bool]: "bool[3]",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    str | None: "str?",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
}
_library = torch.library.Library("voxkern", "FRAGMENT")
OPS: dict[str, "Op"] = {}


def flattened(fields: Sequence[Any], are_groups: Sequence[bool]) -> list[Any]:
    arguments: list[Any] = []
    for index, field in enumerate(fields):
        arguments.extend(field if are_groups[index] else (field,))  # torch 2.11 cannot trace `+=` here.
    return arguments


class Op:
    """Translates between a declaration, which reads values by name, and torch, which passes them in order."""

    def __init__(self, name: str, declaration: Any, results: int, extras: int, float64_kernels: bool) -> None:
        self._declaration, self._results, self._extras = declaration, results, extras
        # Each field has a position among the arguments, or else a slice and its group's class.
        self._places: list[tuple[Any, Any]] = []
        arguments: list[str] = []
        for field, kind in get_type_hints(declaration, include_extras=True).items():
            group, start = None if kind in _SCHEMA_TYPES else kind, len(arguments)
            arguments += _schema_of(group) if group else [f"{_SCHEMA_TYPES[kind]} {field}"]
            self._places.append((slice(start, len(arguments)) if group else start, group))
        self.are_groups = tuple(group is not None for _, group in self._places)
        self.operands = [argument.split()[1] for argument in arguments if argument.startswith("Tensor")]
        self._has_list = arguments[0].startswith("Tensor[]")
        self.has_derivatives = hasattr(declaration, "vjp")

        returned = ", ".join(["Tensor"] * (results + extras))
        _library.define(f"{name}({', '.join(arguments)}) -> ({returned})", tags=[torch.Tag.pt2_compliant_tag])
        self.overload = overload = getattr(torch.ops.voxkern, name).default
        self.runner = runner = Runner(overload, self.parsed, len(self.operands), float64_kernels)
        overload.call_site = runner.call_site  # Inductor's generated code finds it here.
        # When Dynamo falls back to calling an op, it would go on to trace the op's own Python.
        run = _torch.hidden_from_dynamo(lambda *flat: runner.run(self._plain(flat)))
        _library.impl(overload, run, "CompositeExplicitAutograd")
        autograd = self._autograd_kernel(name) if self.has_derivatives else torch.library.fallthrough_kernel
        _library.impl(overload, autograd, "Autograd", with_keyset=self.has_derivatives)
        torch.library.register_fake(overload, self._fake, lib=_library)
        if not self._has_list:
            torch.library.register_vmap(overload, self._vmap, lib=_library)
        if hasattr(declaration, "flops"):
            _torch.register_flop_formula(overload, lambda *flat, out_val: self.parsed(flat).flops(out_val))

    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> None:
        saved = self.parsed(arguments).save(output)
        tensors = {name: saved.pop(name) for name in list(saved) if isinstance(saved[name], Tensor)}
        ctx.save_for_backward(*tensors.values())
        ctx.save_for_forward(*tensors.values())
        ctx.tensor_names, ctx.others = list(tensors), saved
        if self._extras:
            ctx.mark_non_differentiable(*output[self._results :])

    def vjp(self, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return a gradient for each operand, then None for the input that holds the other arguments."""
        names = self.operands
        if self._has_list:
            parts = range(len(ctx.needs_input_grad) - len(names))
            names = [f"{names[0]}[{index}]" for index in parts] + names[1:]
        needs = {name for name, needed in zip(names, ctx.needs_input_grad, strict=False) if needed}
        gradients, found = gradients[: self._results], {}
        if any(gradient is not None for gradient in gradients):
            found = self._declaration.vjp(_saved(ctx), needs, *map(_torch.without_subclass, gradients))
        return *(found.get(name) if name in needs else None for name in names), None

    def jvp(self, ctx: Any, *tangents: Tensor | None) -> Any:
        by_name = SimpleNamespace(**dict(zip(self.operands, tangents, strict=False)))
        found = self._declaration.jvp(_saved(ctx), by_name)
        return (found, *[None] * self._extras) if self._extras else found

    def _fake(self, *flat: Any) -> Any:
        compile_cache.add_source_to_keys()
        _inductor.register_op(self.overload)
        return self.parsed(flat).fake()

    def _plain(self, flat: tuple[Any, ...]) -> tuple[Any, ...]:
        count, plain = len(self.operands), _torch.without_subclass
        if self._has_list:
            return list(map(plain, flat[0])), *map(plain, flat[1:count]), *flat[count:]
        return *map(plain, flat[:count]), *flat[count:]

    def parsed(self, flat: Sequence[Any]) -> Any:
        """Return the declaration that holds these arguments."""
        fields = [group(*flat[place]) if group else flat[place] for place, group in self._places]
        return self._declaration(*fields)

    def _autograd_kernel(self, name: str) -> Callable[..., Any]:
        """Return the kernel for reverse mode. `torch.func` and forward mode go through `transformable`."""

        def forward(ctx: Any, *inputs: Any) -> Any:
            arguments, keyset = inputs[-1]
            output = _torch.below_autograd(self.overload, arguments, keyset)
            ctx.set_materialize_grads(self._results + self._extras == 1)
            self.save(ctx, arguments, output)
            return output

        def backward(ctx: Any, *gradients: Tensor | None) -> Any:  # Compiled autograd refuses a bound method.
            return self.vjp(ctx, *gradients)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"voxkern_{name}_", (torch.autograd.Function,), methods)

        def kernel(keyset: Any, *arguments: Any) -> Any:
            operands = spread(arguments[: len(self.operands)])
            if any(map(_torch.has_tangent, operands)):
                raise NotImplementedError(
                    f"{self.overload} has no forward-mode derivative where it is called directly, as an "
                    "exported program does: differentiate the module itself, or use reverse mode"
                )
            if _torch.needs_gradient(*operands):
                arguments = self._plain(arguments)
                return function.apply(*spread(arguments[: len(self.operands)]), (arguments, keyset))
            return _torch.below_autograd(self.overload, arguments, keyset)

        return _torch.hidden_from_dynamo(kernel)

    def _vmap(self, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        call = self.parsed(arguments)
        operands = dict(zip(self.operands, zip(arguments, dims, strict=False), strict=False))
        mapped = Mapped(
            info.batch_size, operands, lambda fields: self.overload(*flattened(fields, self.are_groups))
        )
        found = call.vmap(mapped) if hasattr(call, "vmap") else None
        return found or mapped.looped(self.overload, arguments[len(operands) :])


def _schema_of(group: Any) -> list[str]:
    defaults = {name: f"={value}" for name, value in group._field_defaults.items()}
    hints = get_type_hints(group, include_extras=True)
    return [f"{_SCHEMA_TYPES[kind]} {name}{defaults.get(name, '')}" for name, kind in hints.items()]


def _saved(ctx: Any) -> SimpleNamespace:
    return SimpleNamespace(**ctx.others, **dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)))
