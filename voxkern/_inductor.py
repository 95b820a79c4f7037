"""The private names of Dynamo, AOTAutograd and Inductor that voxkern uses. `_torch.py` has torch's others.

Each function imports what it needs, since importing the compiler takes seconds.
"""

import contextlib
import copy
import hashlib
import operator
import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils import _pytree

# This Inductor setting maps function names to text, and is part of the key of every graph that torch caches.
_CACHE_KEYS = "unsafe_marked_cacheable_functions"
_GraphPass: TypeAlias = Callable[[torch.fx.Graph], None]


def recompile_limit(limit: int) -> contextlib.AbstractContextManager[Any]:
    """Set how often Dynamo recompiles a function before leaving it eager. All back ends share the count."""
    import torch._dynamo as dynamo

    return dynamo.config.patch(recompile_limit=limit)  # type: ignore[no-any-return]


def raise_default_recompile_limit(limit: int) -> None:
    """Change Dynamo's default `recompile_limit`, in every thread. A limit that the user sets still wins."""
    from torch._dynamo import config

    config._config["recompile_limit"].default = limit  # type: ignore[attr-defined]


def trace_comparisons_with_text() -> None:
    """Tell torch 2.11 that a tensor never equals a string, as later versions know. It would break the graph.

    Wan's decoder makes that comparison of its caches, in a loop, and Dynamo leaves such a loop eager.
    """
    if torch.__version__ >= "2.12":
        return
    from torch._dynamo.variables import BuiltinVariable, ConstantVariable

    builtin: Any = BuiltinVariable
    insert = builtin._handle_insert_op_in_graph

    def insert_unless_text(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        has_text = any(isinstance(arg, ConstantVariable) and isinstance(arg.value, str) for arg in args)
        if has_text and self.fn in (operator.eq, operator.ne):
            return ConstantVariable.create(self.fn is operator.ne)
        return insert(self, tx, args, kwargs)

    builtin._handle_insert_op_in_graph = insert_unless_text
    builtin.call_function_handler_cache.clear()


def inductor_settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Return the Inductor settings that `torch.compile` would derive from its `mode` and `options`."""
    import torch._inductor as inductor

    named = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return inductor.list_mode_options(mode or "default") | named


def with_our_additions(
    settings: dict[str, Any],
    cache_keys: dict[str, str],
    before: Sequence[_GraphPass],
    after: Sequence[_GraphPass],
) -> dict[str, Any]:
    """Add our cache keys to the user's, and our joint-graph passes to those before and after Inductor's."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Passes(CustomGraphPass):
        def __init__(self, given: Any, ours: Sequence[_GraphPass]) -> None:
            self._given = given if isinstance(given, (list, tuple)) else [given] * (given is not None)
            self._ours = ours

        def __call__(self, graph: torch.fx.Graph) -> None:
            for graph_pass in *self._given, *self._ours:
                graph_pass(graph)

        def uuid(self) -> str | None:
            """Identify the user's passes; `cache_keys` cover ours. None turns the caches off."""
            uuids = [given.uuid() if isinstance(given, CustomGraphPass) else None for given in self._given]
            return None if None in uuids else repr(uuids)

    def users(name: str) -> Any:
        return settings.get(name, getattr(config, name))

    passes = {"joint_custom_pre_pass": before, "joint_custom_post_pass": after}
    added = {name: Passes(users(name), ours) for name, ours in passes.items()}
    return settings | added | {_CACHE_KEYS: users(_CACHE_KEYS) | cache_keys}


def decompositions() -> dict[Any, Any]:
    """Return the decompositions that Inductor's lowerings rely on, under its current settings."""
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


class _Decompositions(dict[Any, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """torch 2.13 pickles the table for its caches' keys, and silently stops caching if that fails.

        The keys already cover torch's version and voxkern's source, which determine the table.
        """
        return dict, ()


def compile_with_inductor(
    graph: Any, examples: Sequence[Any], settings: dict[str, Any], undecomposed: Collection[Any] = ()
) -> Any:
    """Hand the graph on to Inductor, which a back end has no public way to do."""
    from torch._inductor import compile_fx, config

    with config.patch(settings):
        table = _Decompositions(
            {op: entry for op, entry in decompositions().items() if op not in undecomposed}
        )
    chosen = table if undecomposed else None
    return compile_fx.compile_fx(graph, list(examples), config_patches=settings, decompositions=chosen)


def with_fixed_strides(tensor: Tensor) -> Any:
    """Trace an op that makes Inductor lay the tensor out in the order that it has now."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order(tensor, tensor.stride())


def has_dual_level(module: torch.fx.GraphModule) -> bool:
    """Whether Dynamo's graph uses forward-mode AD, which it does without the Python API's bookkeeping."""
    return any(getattr(node.target, "__name__", "") == "_enter_dual_level" for node in module.graph.nodes)


def specialise_epsilons(module: torch.fx.GraphModule) -> None:
    """Make a constant of each float that is added under a root, as in a norm that is written by hand.

    With `dynamic=True`, torch would make a tensor of it, and our kernels take it as a number.
    """
    for node in module.graph.nodes:
        if isinstance(number := node.meta.get("example_value"), torch.SymFloat) and number.node.has_hint():
            roots = [str(root.target) for total in node.users for root in total.users]
            if any("sqrt" in name for name in roots):
                float(number)


def tracing_again(is_forced: bool) -> contextlib.AbstractContextManager[Any]:
    """Skip AOTAutograd's cache if `is_forced`. Inductor's own cache still serves the generated code."""
    from torch._functorch import config

    return config.patch({"enable_autograd_cache": False} if is_forced else {})  # type: ignore[no-any-return]


def share_triton_cache_with_inductor(examples: Sequence[Any]) -> None:
    """Move Triton's disk cache now, as Inductor will when it makes its first GPU kernel.

    Otherwise kernels that are compiled before that moment would not be found by the next process.
    """
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    if gpus := [example.device for example in examples if isinstance(example, Tensor) and example.is_cuda]:
        os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(gpus[0].index))


def add_to_compile_cache_keys(cache_keys: dict[str, str]) -> None:
    """Add to every graph's key. The public `cache_key_tag` is the user's, and keys autotuning too."""
    if config := sys.modules.get("torch._inductor.config"):
        # An update in place would go unseen, since torch 2.13 caches its settings until one is assigned.
        setattr(config, _CACHE_KEYS, getattr(config, _CACHE_KEYS) | cache_keys)


def register_op(op: Any) -> None:
    """Tell Inductor how to call the op, if it is loaded. Without these hooks it writes the ordinary call."""
    hooks: Any = sys.modules.get("torch._inductor.codegen.custom_extern_kernel_codegen")
    lowering: Any = sys.modules.get("torch._inductor.lowering")
    with contextlib.suppress(AttributeError):
        hooks.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = hooks.CustomCodegen(_write_call_site)
    # Inductor would register this fallback itself. But torch 2.11 first formats the op's inputs for its log,
    # with all that they depend on, which takes time exponential in the model's depth.
    with contextlib.suppress(AttributeError):
        if op not in lowering.lowerings:
            layout = torch._library.utils.get_layout_constraint_tag(op, with_default=True)
            lowering.make_fallback(op, lowering.tag_to_layout_constraint(layout))


def _write_call_site(node: Any, write_line: Callable[[Any], None]) -> None:
    """Write `op.call_site(site, *arguments)` into Inductor's Python wrapper."""
    from torch._inductor import config
    from torch._inductor.codegen import wrapper
    from torch._inductor.virtualized import V

    if type(V.graph.wrapper_code) not in (wrapper.PythonWrapperCodegen, wrapper.SubgraphPythonWrapperCodegen):
        write_line(wrapper.ExternKernelAllocLine(V.graph.wrapper_code, node))
        return
    layouts = [
        (input.get_size(), input.get_stride(), input.get_dtype(), input.get_device()) for input in node.inputs
    ]
    call = node.python_kernel_name, node.unflatten_args(layouts, node.constant_args), node.kwargs
    # Without Inductor's assertions, nothing would notice an operand whose layout is not the compiled one.
    is_fixed = config.size_asserts and all(map(_is_constant, _pytree.tree_leaves(call)))
    site = hashlib.sha256(repr(call).encode()).hexdigest()[:32] if is_fixed else None
    arguments = node.codegen_args()
    named = dict(keyword.split("=", 1) for keyword in node.codegen_kwargs())
    schema = node.op_overload._schema.arguments
    arguments += [
        named.get(parameter.name, repr(parameter.default_value)) for parameter in schema[len(arguments) :]
    ]
    # The dispatcher leaves out trailing defaults. Doing so too lets both ways in share a plan.
    while (last := schema[len(arguments) - 1]).has_default_value() and arguments[-1] == repr(
        last.default_value
    ):
        arguments.pop()
    write_line(f"{node.get_name()} = {node.python_kernel_name}.call_site({site!r}, {', '.join(arguments)})")


def _is_constant(value: Any) -> bool:
    """Whether a call's argument is the same on every call. Symbols come as SymInts or as sympy's."""
    is_plain = value is None or isinstance(value, (int, float, str, torch.dtype, torch.device))
    return is_plain or getattr(value, "is_number", False) is True


def restarts_dynamo(error: Exception) -> bool:
    """Whether the error is only Inductor's request that Dynamo trace again."""
    from torch._dynamo.exc import RestartAnalysis

    return isinstance(error, RestartAnalysis)


def back_up_graphs(module: torch.fx.GraphModule) -> Callable[[], None]:
    """Return a function that undoes all edits of the graphs. A plain copy would lack the inputs' sources."""
    owners = [owner for owner in module.modules() if isinstance(owner, torch.fx.GraphModule)]
    copies = {owner: copy.deepcopy(owner.graph) for owner in owners}
    for original, duplicate in zip(module.graph.nodes, copies[module].nodes, strict=True):
        if hasattr(original, "_dynamo_source"):
            duplicate._dynamo_source = original._dynamo_source

    def restore() -> None:
        for owner, graph in copies.items():
            owner.graph = graph

    return restore


def is_subgraph(graph: torch.fx.Graph) -> bool:
    """Whether the graph belongs to an op such as `cond`. AOTAutograd describes only the outer graph."""
    return "desc" not in graph.output_node().meta


def is_overwritten_after(joint: torch.fx.Graph, input: torch.fx.Node) -> bool:
    """Whether AOTAutograd copies an output into this input, as it does for one that needs a gradient."""
    outputs = joint.output_node().meta.get("desc", ())
    return "desc" in input.meta and any(
        getattr(output, "mutated_input", None) == input.meta["desc"] for output in outputs
    )


def marked_dynamic(value: Any) -> set[Any]:
    """Return the symbols that the user marked dynamic, in the graph that has this symbolic value."""
    return {
        size.node.expr
        for input in value.node.shape_env.tracked_fakes or ()
        if (constraints := getattr(input.symbolic_context, "constraint_sizes", None))
        for size, constraint in zip(input.fake.shape, constraints, strict=True)
        if isinstance(size, torch.SymInt) and constraint is not None and not constraint.warn_only
    }


def current_back_end() -> Any:
    """Return the back end that Dynamo will hand this trace to, without its own and DDP's wrappers."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    found = InstructionTranslator.current_tx().output.compiler_fn
    while True:
        holders = found, getattr(found, "__self__", None)
        names = "_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn"
        inner = [getattr(holder, name) for holder in holders for name in names if hasattr(holder, name)]
        if not inner:
            return found
        found = inner[0]
