"""An op's registration with torch, from its declaration. `define` says what that holds."""

import functools
import pickle
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, TypeAlias, get_type_hints

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.ops.batching import Mapped
from voxkern.passes.call import Call, run_first_call
from voxkern.runtime import compile_cache, dispatch, plan_cache
from voxkern.runtime.device import Target
from voxkern.runtime.plan import ALIGNMENT
from voxkern.runtime.settings import Settings, read_settings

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
    torch.dtype | None: "ScalarType?",
    str | None: "str?",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
}
_ORDINARY_TENSORS = Tensor, torch.nn.Parameter
_library = torch.library.Library("voxkern", "FRAGMENT")
OPS: dict[str, "Op"] = {}


def flattened(fields: Sequence[Any], are_groups: Sequence[bool]) -> list[Any]:
    arguments: list[Any] = []
    for at, field in enumerate(fields):
        arguments.extend(field if are_groups[at] else (field,))  # torch 2.11 cannot trace `+=` here
    return arguments


def spread(operands: Sequence[Any]) -> Sequence[Any]:
    """The first may be a list, whose members autograd must see one by one."""
    return (*operands[0], *operands[1:]) if isinstance(operands[0], list) else operands


class Op:
    """Translates between a declaration, which reads values by name, and torch, which passes them in order."""

    def __init__(self, name: str, declaration: Any, results: int, extras: int, float64_kernels: bool) -> None:
        self._name, self._float64_kernels = name, float64_kernels
        self._declaration, self._results, self._extras = declaration, results, extras
        self._places: list[tuple[Any, Any]] = []  # of each field among the arguments, with its group's class
        arguments: list[str] = []
        for field, kind in get_type_hints(declaration, include_extras=True).items():
            group, start = None if kind in _SCHEMA_TYPES else kind, len(arguments)
            arguments += _schema_of(group) if group else [f"{_SCHEMA_TYPES[kind]} {field}"]
            self._places.append((slice(start, len(arguments)) if group else start, group))
        self.are_groups = tuple(group is not None for _, group in self._places)
        self.operands = [argument.split()[1] for argument in arguments if argument.startswith("Tensor")]
        self._has_list = arguments[0].startswith("Tensor[]")
        self._backend_place = arguments.index("str backend")

        returned = ", ".join(["Tensor"] * (results + extras))
        _library.define(f"{name}({', '.join(arguments)}) -> ({returned})", tags=[torch.Tag.pt2_compliant_tag])
        self.overload = overload = getattr(torch.ops.voxkern, name).default
        # Where Dynamo falls back on calling an op, it would go on to trace the op's own Python.
        run = _torch.hidden_from_dynamo(lambda *flat: self._run(self._plain(flat)))
        _library.impl(overload, run, "CompositeExplicitAutograd")
        _library.impl(overload, self._autograd_kernel(name), "Autograd", with_keyset=True)
        torch.library.register_fake(overload, self._fake, lib=_library)
        overload.call_site = self._call_site  # Inductor's generated code finds it here.
        if not self._has_list:
            torch.library.register_vmap(overload, self._vmap, lib=_library)
        if hasattr(declaration, "flops"):
            _torch.register_flop_formula(overload, lambda *flat, out_val: self._parsed(flat).flops(out_val))

    def save(self, ctx: Any, arguments: Sequence[Any], output: Any) -> None:
        saved = self._parsed(arguments).save(output)
        tensors = {name: saved.pop(name) for name in list(saved) if isinstance(saved[name], Tensor)}
        ctx.save_for_backward(*tensors.values())
        ctx.save_for_forward(*tensors.values())
        ctx.tensor_names, ctx.others = list(tensors), saved
        if self._extras:
            ctx.mark_non_differentiable(*output[self._results :])

    def vjp(self, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """A gradient for each operand, and None for the one input of a Function that holds the rest."""
        names = self.operands
        if self._has_list:
            names = [
                *(f"{names[0]}[{at}]" for at in range(len(ctx.needs_input_grad) - len(names))),
                *names[1:],
            ]
        needs = {name for name, needed in zip(names, ctx.needs_input_grad, strict=False) if needed}
        gradients, found = gradients[: self._results], {}
        if any(gradient is not None for gradient in gradients):
            found = self._declaration.vjp(_saved(ctx), needs, *map(_torch.without_subclass, gradients))
        return *(found.get(name) if name in needs else None for name in names), None

    def jvp(self, ctx: Any, *tangents: Tensor | None) -> Any:
        found = self._declaration.jvp(
            _saved(ctx), SimpleNamespace(**dict(zip(self.operands, tangents, strict=False)))
        )
        return (found, *[None] * self._extras) if self._extras else found

    def target(self, flat: Sequence[Any]) -> Target | None:
        operand = spread(flat[:1])[0]
        return dispatch.resolve(
            flat[self._backend_place], operand, self._name, float64_kernels=self._float64_kernels
        )

    def build(self, flat: Sequence[Any], target: Target | None, settings: Settings) -> Call:
        """Build the plan for these arguments. Only their tensors' layouts are read."""
        count = len(self.operands)
        call = Call(
            spread(flat[:count]), target, not dispatch.requires_triton(flat[self._backend_place]), settings
        )
        operands = call.plan.operands
        if self._has_list:
            operands = [operands[: len(flat[0])], *operands[len(flat[0]) :]]
        call.plan.finish(self._parsed([*operands, *flat[count:]]).build(call))
        return call

    def _run(self, flat: Sequence[Any], site: Hashable = None) -> Any:
        """Run the call's plan, building it if need be. Once that is cached, `site` finds it too."""
        count, settings, plans = len(self.operands), read_settings(), plan_cache.plans
        operands = spread(flat[:count])
        layouts = [
            tensor is not None
            and (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT)
            for tensor in operands
        ]
        # pickle takes lists, and tells -0.0 from 0.0 and finds NaN equal to itself.
        key = self, pickle.dumps(flat[count:]), settings, *layouts
        if (cached := plans.get(key)) is None:
            target = self.target(flat)
            build = functools.partial(self.build, flat, target, Settings(*settings))
            return run_first_call(build, operands, target, key)
        if site:
            plans[site, settings] = cached
        return cached.run(operands)

    def _call_site(self, site: str | None, *flat: Any) -> Any:
        """Run the op for Inductor's code, without the dispatcher.

        `site` names the operands' layouts and the other arguments, or is None if some of them are symbolic.
        """
        operands, addresses = spread(flat[: len(self.operands)]), 0
        for tensor in operands:
            if type(tensor) in _ORDINARY_TENSORS:
                addresses |= tensor.data_ptr()
            elif tensor is not None:
                return self.overload(*flat)
        if _torch.is_watching_ops():
            return self.overload(*flat)
        if site is None or addresses % ALIGNMENT:
            return self._run(flat)
        cached = plan_cache.plans.get((site, read_settings()))
        return cached.run(operands) if cached else self._run(flat, site)

    def _fake(self, *flat: Any) -> Any:
        compile_cache.add_source_to_keys()
        _torch.call_sites_from_inductor(self.overload)
        return self._parsed(flat).fake()

    def _plain(self, flat: tuple[Any, ...]) -> tuple[Any, ...]:
        count = len(self.operands)
        if self._has_list:
            return (
                list(map(_torch.without_subclass, flat[0])),
                *map(_torch.without_subclass, flat[1:count]),
                *flat[count:],
            )
        return *map(_torch.without_subclass, flat[:count]), *flat[count:]

    def _parsed(self, flat: Sequence[Any]) -> Any:
        return self._declaration(
            *[group(*flat[place]) if group else flat[place] for place, group in self._places]
        )

    def _autograd_kernel(self, name: str) -> Callable[..., Any]:
        """For reverse mode. `torch.func` and forward mode take the slower route of `transformable`."""

        def forward(ctx: Any, *inputs: Any) -> Any:
            arguments, keyset = inputs[-1]
            output = _torch.below_autograd(self.overload, arguments, keyset)
            ctx.set_materialize_grads(self._results + self._extras == 1)
            self.save(ctx, arguments, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self.vjp)}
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
        call = self._parsed(arguments)
        operands = dict(zip(self.operands, zip(arguments, dims, strict=False), strict=False))
        mapped = Mapped(
            info.batch_size, operands, lambda one: self.overload(*flattened(one, self.are_groups))
        )
        found = call.vmap(mapped) if hasattr(call, "vmap") else None
        return found or mapped.looped(self.overload, arguments[len(operands) :])


def _schema_of(group: Any) -> list[str]:
    defaults = {name: f"={value}" for name, value in group._field_defaults.items()}
    hints = get_type_hints(group, include_extras=True)
    return [f"{_SCHEMA_TYPES[kind]} {name}{defaults.get(name, '')}" for name, kind in hints.items()]


def _saved(ctx: Any) -> SimpleNamespace:
    return SimpleNamespace(**ctx.others, **dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)))
