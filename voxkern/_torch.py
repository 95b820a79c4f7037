"""Every private name of torch's that voxkern uses, each with the reason that no public one will do.

Modules also override `_conv_forward`, `_save_to_state_dict`, `_load_from_state_dict` and
`_replicate_for_data_parallel`, which are how torch's own layers are extended.
"""

import contextlib
import copy
import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext

# The only common base of the convolution modules.
ConvModule = torch.nn.modules.conv._ConvNd
# Likewise of the norms of every rank. They define the methods that compute.
InstanceNormModule = torch.nn.modules.instancenorm._InstanceNorm
BatchNormModule = torch.nn.modules.batchnorm._BatchNorm
# Autocast's lists differ by device and version, and only the dispatcher holds them.
AUTOCAST_TO_FLOAT32 = frozenset(
    (name, device)
    for name in ("group_norm", "upsample_trilinear3d")
    for device in ("cpu", "cuda")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device.upper()}")
)
# The last two are what torch's tracers put in the place of plain tensors.
PLAIN_TENSORS = (Tensor, torch.nn.Parameter, fake_tensor.FakeTensor, functional_tensor.FunctionalTensor)
# torch documents this base class, but exports it from no public module.
DispatchMode = _python_dispatch.TorchDispatchMode
# A TorchFunctionMode has no public way to look away for a while.
without_torch_function = torch._C.DisableTorchFunction
# Dynamo records some of `torch.nn.functional` by the functions that those wrap.
native_functional = torch._C._nn
# Dynamo breaks the graph at such a function. `torch.compiler.disable` would import Dynamo with voxkern.
never_compiled = torch._compile._disable_dynamo
# A reshape that autograd does not track as a view, which torch's own ops use for their fresh results.
untracked_view = torch.ops.aten._unsafe_view.default
# Inductor's setting of {function's name: text}. It is part of the key of every graph that torch caches.
_CACHE_KEYS = "unsafe_marked_cacheable_functions"
_GraphPass: TypeAlias = Callable[[torch.fx.Graph], None]
# Only autograd calls these kernels in public, and it does not run inside an op. The first also gives 1 / rms.
rms_norm = torch.ops.aten._fused_rms_norm.default
rms_norm_backward = torch.ops.aten._fused_rms_norm_backward.default
prelu_backward = torch.ops.aten._prelu_kernel_backward.default


def _public_fp32_precision(backend: str, op: str) -> str:
    setting: Any = torch.backends.cudnn.conv if op == "conv" else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return str(setting.fp32_precision)


# Every call of an op reads these settings, and their public attributes take eight times as long.
fp32_precision = getattr(torch._C, "_get_fp32_precision_getter", _public_fp32_precision)


def is_transformed() -> bool:
    """Under forward-mode AD or one of `torch.func`'s transforms. Neither has a public test."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def is_exporting() -> bool:
    """In torch 2.11 the public test is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class computes each of torch's ops itself, and so would not know ours."""
    kind = type(tensor)
    if torch.compiler.is_dynamo_compiling():  # it takes no other wrappers, and 2.11 misjudges the test below
        return hasattr(tensor, "__tensor_flatten__")
    return kind not in PLAIN_TENSORS and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def without_subclass(value: Any) -> Any:
    """A subclass may override any method, and torch's own kernels never see that."""
    if value is None or type(value) in PLAIN_TENSORS or not isinstance(value, Tensor) or is_wrapper(value):
        return value
    with torch._C.DisableTorchFunctionSubclass():
        return Tensor.as_subclass(value, Tensor)


def running_node() -> Any:
    """The autograd node whose backward pass is running in this thread, or None. A Function's is its `ctx`."""
    return torch._C._current_autograd_node()


def enclosing_function_forwards() -> Iterator[dict[str, Any]]:
    """The local variables of each `forward(ctx, ...)` of an `autograd.Function` that the caller runs in.

    Reentrant checkpointing is such a Function, and tells the code that it runs nothing.
    """
    # A Function turns forward-mode AD off, so ordinary calls skip the search of the stack.
    frame = None if torch._C._is_fwd_grad_enabled() else sys._getframe()
    while frame is not None:
        is_forward = frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",)
        if is_forward and isinstance(frame.f_locals.get("ctx"), torch.autograd.function.BackwardCFunction):
            yield frame.f_locals
        frame = frame.f_back


def has_saved_tensor_hooks() -> bool:
    """Hooks can be pushed and popped in public, but not read."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def enclosing_nonreentrant_checkpoints() -> list[Any]:
    """The `_CheckpointFrame` of each one that the caller runs in. Its `recompute_fn` repeats the pass.

    Only a checkpoint's saved-tensor hooks refer to it, and only the top of their stack can be read.
    """
    autograd: Any = torch._C._autograd
    stack = []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    return [
        pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents
        for pack, _ in stack
        if getattr(pack, "__qualname__", "") == "_checkpoint_hook.__init__.<locals>.pack_hook"
        and pack.__module__ == "torch.utils.checkpoint"
    ]


def has_function_modes() -> bool:
    """Other than the default device's, which changes no op of ours. The stack cannot be read in public."""
    if torch.compiler.is_compiling() or not torch._C._is_torch_function_mode_enabled():
        return False
    return any(
        not isinstance(one, DeviceContext) for one in torch.overrides._get_current_function_mode_stack()
    )


def has_dispatch_modes() -> bool:
    """Such as a tracer's or a counter's. Likewise."""
    return torch._C._len_torch_dispatch_stack() > 0


@contextlib.contextmanager
def below_other_modes(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """A mode that is entered comes first, and would hide the call from the others."""
    if not has_function_modes():
        with mode:
            yield
        return
    with torch.overrides._pop_mode_temporarily() as top, below_other_modes(mode):
        torch.overrides._push_mode(top)
        try:
            yield
        finally:
            torch.overrides._pop_mode()


def is_beyond_functions() -> bool:
    """Under `functionalize`, or nested forward mode, neither of which an `autograd.Function` supports."""
    if not is_transformed() or torch.compiler.is_compiling():
        return False
    functorch = torch._C._functorch
    kinds = [level.key() for level in functorch.get_interpreter_stack() or []]
    return functorch.TransformType.Functionalize in kinds or forward_mode_depth() > 1


def has_tangent(tensor: Tensor | None) -> bool:
    """Asking for the level first keeps `unpack_dual` out of ordinary calls, and of their compiled graphs."""
    return (
        forward_ad._current_level >= 0
        and tensor is not None
        and forward_ad.unpack_dual(tensor).tangent is not None
    )


def forward_mode_depth() -> int:
    """How many `torch.func.jvp` calls are open. An `autograd.Function` is not told."""
    functorch = torch._C._functorch
    return sum(
        level.key() == functorch.TransformType.Jvp for level in functorch.get_interpreter_stack() or []
    )


def needs_gradient(*operands: Tensor | None) -> bool:
    """The wrappers of `is_grads_batched` count, since they hide `requires_grad` and have no public test."""
    if torch.is_grad_enabled():
        for one in operands:
            if one is not None and (one.requires_grad or _is_batched_gradient(one)):
                return True
    return False


def _is_batched_gradient(tensor: Tensor) -> bool:
    """Dynamo cannot trace the test, and never meets such a wrapper."""
    return not torch.compiler.is_dynamo_compiling() and torch._C._functorch.is_legacy_batchedtensor(tensor)


def below_autograd(op: Any, arguments: Any, keyset: Any = None) -> Any:
    """Call an op without its autograd kernel, as that kernel has to, with the `keyset` that it was given.

    `torch.library.register_autograd` hides this, but it drops tangents silently, and it is slower.
    """
    with torch._C._AutoDispatchBelowAutograd():
        if keyset is None:
            return op(*arguments)
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)


def register_flop_formula(op: Any, formula: Callable[..., int]) -> None:
    """The public function of this name would import Triton, which `import voxkern` must not.

    A counter asks each op that it meets to decompose. Ours decline, and take that moment to tell it.
    """
    decompose = op.decompose

    def tell_counters() -> None:
        counters = [
            getattr(mode, "counter", None) for mode in _python_dispatch._get_current_dispatch_mode_stack()
        ]
        for holder in sys.modules.get("torch.utils.flop_counter"), *counters:
            getattr(holder, "flop_registry", {}).setdefault(op.overloadpacket, formula)

    def decline(*arguments: Any, **keywords: Any) -> Any:
        tell_counters()
        return decompose(*arguments, **keywords)

    tell_counters()
    op.decompose = decline


def register_named_tuple(kind: type, stored_name: str) -> None:
    """The public `register_pytree_node` would store it in another form than exported programs hold."""
    _pytree._register_namedtuple(kind, serialized_type_name=stored_name)


def is_view(tensor: Tensor) -> bool:
    """An op must not return one, and only `_base` tells."""
    return tensor._base is not None


def version(tensor: Tensor) -> int:
    """How often it was changed in place, which nothing public tells."""
    return tensor._version


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide bookkeeping from the user's modes, which may count ops or make tensors fake."""
    with without_torch_function(), _python_dispatch._disable_current_modes():
        yield


@contextlib.contextmanager
def as_numbers() -> Iterator[None]:
    """Read sizes as they are: `jit.trace` would make tensors of them, and a subclass may refuse to tell."""
    state = torch._C._get_tracing_state() if torch.jit.is_tracing() else None  # type: ignore[attr-defined]
    if state:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with torch._C.DisableTorchFunctionSubclass():
            yield
    finally:
        if state:
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def conv_backend_name(input: Tensor, weight: Tensor, window: tuple[Any, ...]) -> str:
    """Which kernel torch would choose. The rule is long and differs between versions, so it is not copied."""
    return str(torch._C._select_conv_backend(input, weight, None, *window).name)


def conv_keeps_channels_last(input: Tensor, weight: Tensor, window: tuple[Any, ...]) -> bool:
    """Whether torch's result would be channels-last, which depends on the kernel that it would choose."""
    backend = torch._C._select_conv_backend(input, weight, None, *window)
    return torch._C._conv_determine_backend_memory_format(input, weight, backend) != torch.contiguous_format


def stored_parameters(layer: torch.nn.Module) -> list[Tensor | None]:
    """Not those that are parametrised: reading `weight` would run that once more, and it may have state."""
    return [layer._parameters[name] for name in ("weight", "bias") if name in layer._parameters]


def check_input_rank(layer: Any, input: Tensor) -> None:
    """A batch norm's own check, which subclasses override."""
    layer._check_input_dim(input)


def output_padding(layer: Any, input: Tensor, output_size: Any, rank: int) -> list[int]:
    """What torch's transposed convolution makes of `output_size`, with its own errors."""
    window = layer.stride, layer.padding, layer.kernel_size
    return layer._output_padding(input, output_size, *window, rank, layer.dilation)  # type: ignore[no-any-return]


def copied_padding(layer: Any) -> list[int]:
    """What torch's convolution hands to `pad` when its mode is not zeros. Tools that tile images set it."""
    return layer._reversed_padding_repeated_twice  # type: ignore[no-any-return]


def has_hooks(layer: torch.nn.Module) -> bool:
    """Hooks can be added and removed in public, but not listed."""
    own = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return bool(own[0] or own[1] or own[2] or own[3] or torch.nn.modules.module._has_any_global_hook())


def nearest_exact_backward(gradient: Tensor, input_shape: Sequence[int]) -> Tensor:
    """Of `interpolate(volume, mode="nearest-exact")`. It has no public name."""
    found: Tensor = torch.ops.aten._upsample_nearest_exact3d_backward(
        gradient, gradient.shape[2:], input_shape
    )
    return found


def faking(example: Tensor) -> contextlib.AbstractContextManager[Any]:
    """The mode of one of Dynamo's fake tensors, in which new tensors are fake too."""
    return example.fake_mode  # type: ignore[attr-defined,no-any-return]


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """With all that it calls. `torch.compiler.disable` would import Dynamo, and slow every call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def constant_to_dynamo(function: Callable[..., bool]) -> Callable[..., bool]:
    """Dynamo calls it while tracing. `torch.compiler.assume_constant_result` would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class LiveValue:
    """Its `value` is the result of `read()`, which runs as plain Python on every call of compiled code too.

    Dynamo traces a property once, unless its getter is a builtin. Then it treats the value as data: guards
    read it before each call, and a tensor becomes an input of the graph.
    """

    value: Any = property(next)

    @hidden_from_dynamo
    def __next__(self) -> Any:
        return self.read()

    def read(self) -> Any:
        raise NotImplementedError


def check_dtensor_convolutions(check: Callable[[Any], None]) -> None:
    """From now on, call `check` with the input of each `aten.convolution` of DTensors, before it runs."""
    handlers = sys.modules["torch.distributed.tensor"].DTensor._op_dispatcher._custom_op_handlers
    if getattr(handler := handlers[torch.ops.aten.convolution.default], "check", None) is check:
        return

    def checked(op: Any, arguments: Any, keywords: Any) -> Any:
        check(arguments[0])
        return handler(op, arguments, keywords)

    vars(checked)["check"] = check
    handlers[torch.ops.aten.convolution.default] = checked


def recompile_limit(limit: int) -> contextlib.AbstractContextManager[Any]:
    """Beyond it Dynamo leaves a function eager. All back ends share the count, and only its config has it."""
    import torch._dynamo as dynamo

    return dynamo.config.patch(recompile_limit=limit)  # type: ignore[no-any-return]


def inductor_settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """What torch.compile would make of these for Inductor."""
    import torch._inductor as inductor

    named = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return inductor.list_mode_options(mode or "default") | named


def with_our_additions(
    settings: dict[str, Any],
    cache_keys: dict[str, str],
    before: Sequence[_GraphPass],
    after: Sequence[_GraphPass],
) -> dict[str, Any]:
    """Add to the user's cache keys, and to their passes before and after Inductor's over the joint graph."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Passes(CustomGraphPass):
        def __init__(self, given: Any, ours: Sequence[_GraphPass]) -> None:
            self._given = given if isinstance(given, (list, tuple)) else [given] * (given is not None)
            self._ours = ours

        def __call__(self, graph: torch.fx.Graph) -> None:
            for one in *self._given, *self._ours:
                one(graph)

        def uuid(self) -> str | None:
            """None turns the caches off, as a pass with no identity does. `cache_keys` cover ours."""
            uuids = [one.uuid() if isinstance(one, CustomGraphPass) else None for one in self._given]
            return None if None in uuids else repr(uuids)

    def users(name: str) -> Any:
        return settings.get(name, getattr(config, name))

    passes = {"joint_custom_pre_pass": before, "joint_custom_post_pass": after}
    added = {name: Passes(users(name), ours) for name, ours in passes.items()}
    return settings | added | {_CACHE_KEYS: users(_CACHE_KEYS) | cache_keys}


def compile_with_inductor(graph: Any, examples: Sequence[Any], settings: dict[str, Any]) -> Any:
    """A back end has no public way to go on to Inductor."""
    import torch._inductor as inductor

    return inductor.compile(graph, list(examples), settings)


def share_triton_cache_with_inductor(examples: Sequence[Any]) -> None:
    """Move Triton's disk cache now, as Inductor will when it makes its first GPU kernel.

    Otherwise kernels that are compiled before that moment would not be found by the next process.
    """
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    if gpus := [example.device for example in examples if isinstance(example, Tensor) and example.is_cuda]:
        os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(gpus[0].index))


def add_to_compile_cache_keys(cache_keys: dict[str, str]) -> None:
    """The public `cache_key_tag` is the user's, and changing it would discard Inductor's autotuning too."""
    if config := sys.modules.get("torch._inductor.config"):
        getattr(config, _CACHE_KEYS).update(cache_keys)


def call_sites_from_inductor(op: Any) -> None:
    """Make Inductor write `op.call_site(site, *arguments)`. Without its hook, it writes the ordinary call."""
    module: Any = sys.modules.get("torch._inductor.codegen.custom_extern_kernel_codegen")
    with contextlib.suppress(AttributeError):
        module.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = module.CustomCodegen(_write_call_site)


def _write_call_site(node: Any, write_line: Callable[[Any], None]) -> None:
    from torch._inductor.codegen import wrapper
    from torch._inductor.virtualized import V

    if type(V.graph.wrapper_code) not in (wrapper.PythonWrapperCodegen, wrapper.SubgraphPythonWrapperCodegen):
        write_line(wrapper.ExternKernelAllocLine(V.graph.wrapper_code, node))
        return
    layouts = [
        (input.get_size(), input.get_stride(), input.get_dtype(), input.get_device()) for input in node.inputs
    ]
    call = node.python_kernel_name, node.unflatten_args(layouts, node.constant_args), node.kwargs
    is_symbolic = any(getattr(value, "free_symbols", None) for value in _pytree.tree_leaves(call))
    site = None if is_symbolic else hashlib.sha256(repr(call).encode()).hexdigest()[:32]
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


def is_watching_ops() -> bool:
    """Whether the profiler or a dispatch mode is on. Both see only the ops that go through the dispatcher."""
    return torch._C._autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack() > 0


def fast_allocator(device: torch.device) -> Callable[..., Tensor]:
    """Return Inductor's `empty_strided(shape, strides, dtype)` for the current device, if it has one.

    Inductor's skips the dispatcher, and so the NaN fill that deterministic algorithms ask for.
    """
    allocator = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if allocator is None or torch.are_deterministic_algorithms_enabled():
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return allocator  # type: ignore[no-any-return]


def restarts_dynamo(error: Exception) -> bool:
    """Whether it is how Inductor asks Dynamo to trace again, and so is no failure."""
    from torch._dynamo.exc import RestartAnalysis

    return isinstance(error, RestartAnalysis)


def back_up_graphs(module: torch.fx.GraphModule) -> Callable[[], None]:
    """Give a function that undoes all edits of its graphs. A plain copy lacks the inputs' sources."""
    copies = {
        one: copy.deepcopy(one.graph) for one in module.modules() if isinstance(one, torch.fx.GraphModule)
    }
    for original, duplicate in zip(module.graph.nodes, copies[module].nodes, strict=True):
        if hasattr(original, "_dynamo_source"):
            duplicate._dynamo_source = original._dynamo_source

    def restore() -> None:
        for owner, graph in copies.items():
            owner.graph = graph

    return restore


def is_overwritten_after(joint: torch.fx.Graph, input: torch.fx.Node) -> bool:
    """Whether AOTAutograd copies an output into this input, as it does for one that needs a gradient."""
    outputs = joint.output_node().meta.get("desc", ())
    return "desc" in input.meta and any(
        getattr(one, "mutated_input", None) == input.meta["desc"] for one in outputs
    )


def marked_dynamic(value: Any, with_range: bool = False) -> set[Any]:
    """The symbols of the sizes that the user marked dynamic, in the graph that has this symbolic value."""
    return {
        size.node.expr
        for input in value.node.shape_env.tracked_fakes or ()
        if (constraints := getattr(input.symbolic_context, "constraint_sizes", None))
        for size, constraint in zip(input.fake.shape, constraints, strict=True)
        if isinstance(size, torch.SymInt) and constraint is not None and not constraint.warn_only
        if not with_range or hasattr(constraint, "vr")
    }


def current_back_end() -> Any:
    """The function that Dynamo will hand this trace to, from under the wrappers that it and DDP add."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    found = InstructionTranslator.current_tx().output.compiler_fn
    while True:
        holders = found, getattr(found, "__self__", None)
        names = "_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn"
        inner = [getattr(holder, name) for holder in holders for name in names if hasattr(holder, name)]
        if not inner:
            return found
        found = inner[0]
