"""The private names of torch that voxkern uses, each with the reason that no public one will do.

Modules also override `_conv_forward`, `_save_to_state_dict`, `_load_from_state_dict` and
`_replicate_for_data_parallel`, which are how torch's own layers are extended. `_inductor.py` has the
compiler's private names.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext

# This is the only common base of the convolution modules.
ConvModule = torch.nn.modules.conv._ConvNd
# These are the common bases of the norms of every rank, and define their `forward`.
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
# There is no public way to suspend a TorchFunctionMode.
without_torch_function = torch._C.DisableTorchFunction
# Whether subclasses get their turn at a function. Their own `__torch_function__` turns that off.
calls_subclasses = torch._C._is_torch_function_enabled
# A subclass with this as its `__torch_function__` is treated as a plain tensor.
no_torch_function: Any = torch._C._disabled_torch_function_impl
# This exchanges two tensors' contents. The public `swap_tensors` refuses one that has weak references.
swap_contents = torch._C._swap_tensor_impl
FakeMode = fake_tensor.FakeTensorMode
# Dynamo breaks the graph at such a function. `torch.compiler.disable` would import Dynamo with voxkern.
never_compiled = torch._compile._disable_dynamo
# Autograd does not track this reshape as a view. torch's own ops use it for their fresh results.
untracked_view = torch.ops.aten._unsafe_view.default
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
    """Whether forward-mode AD or a `torch.func` transform is active. Neither has a public test."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11 the public test is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's class implements each of torch's ops itself, and so would not know ours."""
    kind = type(tensor)
    # Dynamo takes only traceable wrappers, and in torch 2.11 it misjudges the last test.
    if torch.compiler.is_dynamo_compiling():
        return hasattr(tensor, "__tensor_flatten__")
    return is_wrapper_class(kind)


def is_wrapper_class(kind: type[Tensor]) -> bool:
    is_plain = kind in PLAIN_TENSORS or hasattr(kind, "stands_for_plain")  # A fused call's placeholders do.
    return not is_plain and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def without_subclass(value: Any) -> Any:
    """View a subclass as a plain tensor, as torch's own kernels do. It may override any method."""
    if value is None or type(value) in PLAIN_TENSORS or not isinstance(value, Tensor) or is_wrapper(value):
        return value
    with torch._C.DisableTorchFunctionSubclass():
        return Tensor.as_subclass(value, Tensor)


def running_node() -> Any:
    """Return the autograd node whose backward is running in this thread. A Function's node is its `ctx`."""
    return torch._C._current_autograd_node()


def is_in_autograd_function() -> bool:
    """Whether a Function's `forward` is running. It turns forward mode off, as inference mode does too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def enclosing_function_forwards() -> Iterator[dict[str, Any]]:
    """Yield the local variables of each `autograd.Function.forward` that the caller runs in.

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
    """Whether saved-tensor hooks are active. The public API can push and pop them, but not read them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def enclosing_nonreentrant_checkpoints() -> list[Any]:
    """Return the `_CheckpointFrame` of each enclosing checkpoint. Its `recompute_fn` repeats the pass.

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
    """Whether a function mode is active, other than the default device's, which changes no op of ours."""
    if torch.compiler.is_compiling() or not torch._C._is_torch_function_mode_enabled():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(not isinstance(mode, DeviceContext) for mode in modes)


def has_dispatch_modes() -> bool:
    """Whether a dispatch mode, such as a tracer or a FLOP counter, is active. It has no public test."""
    return torch._C._len_torch_dispatch_stack() > 0


@contextlib.contextmanager
def below_other_modes(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Enter `mode` at the bottom of the stack. On top, it would hide each call from the other modes."""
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
    """Whether `functionalize` or nested forward mode is active. An `autograd.Function` supports neither."""
    if not is_transformed() or torch.compiler.is_compiling():
        return False
    functorch = torch._C._functorch
    kinds = [level.key() for level in functorch.get_interpreter_stack() or []]
    return functorch.TransformType.Functionalize in kinds or forward_mode_depth() > 1


def has_tangent(tensor: Tensor | None) -> bool:
    """Whether the tensor is dual. Testing the level first keeps `unpack_dual` out of compiled graphs."""
    return (
        forward_ad._current_level >= 0
        and tensor is not None
        and forward_ad.unpack_dual(tensor).tangent is not None
    )


def forward_mode_depth() -> int:
    """Count the open `torch.func.jvp` calls, of which an `autograd.Function` is not told."""
    functorch = torch._C._functorch
    return sum(
        level.key() == functorch.TransformType.Jvp for level in functorch.get_interpreter_stack() or []
    )


def needs_gradient(*operands: Tensor | None) -> bool:
    """Whether autograd must record the call. `is_grads_batched` wrappers count: they hide `requires_grad`."""
    if torch.is_grad_enabled():
        for operand in operands:
            if operand is not None and (operand.requires_grad or _is_batched_gradient(operand)):
                return True
    return False


def _is_batched_gradient(tensor: Tensor) -> bool:
    # Dynamo cannot trace the test, and never meets such a wrapper.
    return not torch.compiler.is_dynamo_compiling() and torch._C._functorch.is_legacy_batchedtensor(tensor)


def below_autograd(op: Any, arguments: Any, keyset: Any = None) -> Any:
    """Call an op below its autograd kernel. That kernel passes on the `keyset` that it was given.

    `torch.library.register_autograd` hides this, but it drops tangents silently, and it is slower.
    """
    with torch._C._AutoDispatchBelowAutograd():
        if keyset is None:
            return op(*arguments)
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)


def register_flop_formula(op: Any, formula: Callable[..., int]) -> None:
    """Register a FLOP formula lazily. The public function imports Triton, which `import voxkern` must not.

    A counter asks each op that it meets to decompose. Ours decline, and register their formula then.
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
    """Register a pytree node in the form that exported programs hold, which the public function cannot."""
    _pytree._register_namedtuple(kind, serialized_type_name=stored_name)


def is_view(tensor: Tensor) -> bool:
    """Whether the tensor is a view, which an op must not return. Only `_base` tells."""
    return tensor._base is not None


def version(tensor: Tensor) -> int:
    """Return the tensor's count of in-place changes, which has no public name."""
    return tensor._version


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide bookkeeping from the user's modes, which may count ops or make tensors fake."""
    with without_torch_function(), _python_dispatch._disable_current_modes():
        yield


@contextlib.contextmanager
def as_numbers() -> Iterator[None]:
    """Read sizes as plain ints. `jit.trace` would make tensors of them, and a subclass may hide them."""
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
    """Name the kernel that torch would choose. Its rule is too long and too changeable to copy."""
    return str(torch._C._select_conv_backend(input, weight, None, *window).name)


def conv_keeps_channels_last(input: Tensor, weight: Tensor, window: tuple[Any, ...]) -> bool:
    """Whether torch's result would be channels-last, which depends on the kernel that it would choose."""
    backend = torch._C._select_conv_backend(input, weight, None, *window)
    return torch._C._conv_determine_backend_memory_format(input, weight, backend) != torch.contiguous_format


def stored_parameters(layer: torch.nn.Module) -> list[Tensor | None]:
    """Return the weight and bias, unless parametrised: reading those would run code that may have state."""
    return [layer._parameters[name] for name in ("weight", "bias") if name in layer._parameters]


def check_input_rank(layer: Any, input: Tensor) -> None:
    """Run a batch norm's own check, which subclasses override."""
    layer._check_input_dim(input)


def output_padding(layer: Any, input: Tensor, output_size: Any, rank: int) -> list[int]:
    """Derive the output padding from `output_size` as torch's transposed layers do, with their errors."""
    window = layer.stride, layer.padding, layer.kernel_size
    return layer._output_padding(input, output_size, *window, rank, layer.dilation)  # type: ignore[no-any-return]


def copied_padding(layer: Any) -> list[int]:
    """Return the padding that torch's layer hands to `pad` in a non-zero mode. Image tilers overwrite it."""
    return layer._reversed_padding_repeated_twice  # type: ignore[no-any-return]


def has_hooks(layer: torch.nn.Module) -> bool:
    """Whether any hook applies to the layer. The public API can add and remove hooks, but not list them."""
    own = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return bool(own[0] or own[1] or own[2] or own[3] or has_global_hooks())


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def hooked_modules(model: torch.nn.Module) -> list[torch.nn.Module] | None:
    """Return the modules that have forward hooks, or None if one of the model's parts is compiled.

    Every fused call does this, so it avoids `model.modules()`, which builds a name for each module.
    """
    modules: list[Any] = [model]
    seen = {id(model), id(None)}
    for module in modules:
        if module._compiled_call_impl or "_orig_mod" in module._modules:
            return None
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return [module for module in modules if module._forward_pre_hooks or module._forward_hooks]


def hook_first(module: torch.nn.Module, hook: Callable[..., None]) -> Iterator[Any]:
    """Put the hook before the module's forward hooks of each kind that it has, and yield the handles."""
    if module._forward_pre_hooks:
        yield module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    if module._forward_hooks:
        yield module.register_forward_hook(hook, prepend=True, with_kwargs=True)


def nearest_exact_backward(gradient: Tensor, input_shape: Sequence[int]) -> Tensor:
    """Compute the gradient of `interpolate(volume, mode="nearest-exact")`, which has no public name."""
    found: Tensor = torch.ops.aten._upsample_nearest_exact3d_backward(
        gradient, gradient.shape[2:], input_shape
    )
    return found


@contextlib.contextmanager
def faking(examples: Any) -> Iterator[None]:
    """Enter the mode of these fake tensors, with the dispatcher that symbolic sizes need and no autocast."""
    from torch._dispatch.python import enable_python_dispatcher

    fakes = (leaf for leaf in _pytree.tree_leaves(examples) if isinstance(leaf, fake_tensor.FakeTensor))
    mode = next((fake.fake_mode for fake in fakes), contextlib.nullcontext())
    with mode, enable_python_dispatcher(), torch._C._DisableAutocast():
        yield


def without_fx_sources() -> contextlib.AbstractContextManager[None]:
    """Keep new GraphModules from generating their Python, which torch would never free."""
    from torch.fx._lazy_graph_module import _use_lazy_graph_module

    return _use_lazy_graph_module(True)


def is_integer_arithmetic(size: torch.SymInt) -> bool:
    """Whether `evaluate_size` can compute the size, which it cannot if that has passed through a float."""
    nodes, known = [size.node.expr], {"Add", "Mul", "Pow", "FloorDiv", "CleanDiv", "PythonMod", "Max", "Min"}
    for node in nodes:
        nodes += node.args
    return all(node.is_Symbol or node.is_Integer or type(node).__name__ in known for node in nodes)


def evaluate_size(size: torch.SymInt, symbols: Sequence[Any], values: Sequence[torch.SymInt]) -> Any:
    """Compute a symbolic size again from the values of its symbols, so that a tracer sees the arithmetic."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, dict(zip(symbols, values, strict=True)), size.node.expr)


@contextlib.contextmanager
def traced_as(kernels: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Run these kernels in place of their ops in a functional trace, unless they return NotImplemented.

    A table of decompositions comes too late: it applies below autograd, where composite ops are already gone.
    Only the Python dispatcher reads these kernels, so eager calls in other threads are not affected.
    """
    keys = torch.DispatchKey.Autograd, torch.DispatchKey.CompositeImplicitAutograd
    originals = {op: {key: op.py_kernels[key] for key in keys if key in op.py_kernels} for op in kernels}

    def install(op: Any, by_key: dict[Any, Any]) -> None:
        for key in keys:
            op.py_kernels.pop(key, None)
        op.py_kernels.update(by_key)
        op._dispatch_cache.clear()

    def run(op: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_traced = isinstance(input, functional_tensor.FunctionalTensor)
        if is_traced and (result := kernels[op](input, *args, **kwargs)) is not NotImplemented:
            return result
        current = {key: op.py_kernels[key] for key in keys}
        install(op, originals[op])
        try:
            return op(input, *args, **kwargs)
        finally:
            install(op, current)

    try:
        for op in kernels:
            install(op, dict.fromkeys(keys, functools.partial(run, op)))
        yield
    finally:
        for op, by_key in originals.items():
            install(op, by_key)


def composite_decompositions() -> dict[Any, Any]:
    """Return export's decompositions of just the ops that torch composes from others, such as `conv3d`."""
    table: dict[Any, Any] = torch.export.default_decompositions().materialize()
    return {op: function for op, function in table.items() if op._can_decompose()}


def is_tracing_checkpoint() -> bool:
    """Whether a checkpoint's mode is on, which is how torch 2.13 tags the ops to compute again."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def metadata_being_traced() -> dict[str, Any] | None:
    """Return what the next node will be tagged with, or None in the dry run that comes before a trace."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return torch.fx.traceback.get_current_meta() if get_proxy_mode() else None


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make Dynamo skip the function and its callees. `compiler.disable` would import it, and slow calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def constant_to_dynamo(function: Callable[..., bool]) -> Callable[..., bool]:
    """Make Dynamo call the function while it traces. `assume_constant_result` would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class LiveValue:
    """An object whose `value` is the result of `read()`, even on every call of compiled code.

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


def override_dtensor_op(op: Any, function: Callable[..., Any]) -> None:
    """From now on, run `function` for the op on DTensors. If it returns None, DTensor's own rule runs."""
    handlers = sys.modules["torch.distributed.tensor"].DTensor._op_dispatcher._custom_op_handlers

    def handle(op: Any, arguments: Any, keywords: Any) -> Any:
        if (result := function(*arguments, **keywords)) is not None:
            return result
        handlers.pop(op, None)
        try:
            return op(*arguments, **keywords)
        finally:
            handlers[op] = handle

    handlers.setdefault(op, handle)


def is_watching_ops() -> bool:
    """Whether the profiler or a dispatch mode is on. Both see only the ops that go through the dispatcher."""
    return torch._C._autograd._profiler_enabled() or has_dispatch_modes()


def fast_allocator(device: torch.device) -> Callable[..., Tensor]:
    """Return Inductor's `empty_strided(shape, strides, dtype)` for the current device, if it has one.

    Inductor's skips the dispatcher, and so the NaN fill that deterministic algorithms ask for.
    """
    allocator = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if allocator is None or torch.are_deterministic_algorithms_enabled():
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return allocator  # type: ignore[no-any-return]


def without_memory(kind: type[Tensor], layout: Sequence[Any], reports_queries: bool = False) -> Tensor:
    """Make a tensor of a shape, strides, offset, dtype and device, whose class implements every op.

    With `reports_queries`, even C++ that reads its sizes calls `__torch_dispatch__`.
    """
    shape, strides, offset, dtype, device = layout
    policy = "sizes" if reports_queries else None
    tensor = Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, None, dtype, torch.strided, device, False, False, policy
    )
    if reports_queries:
        _refuse_addresses(tensor)
    return tensor


def plain_alias(tensor: Tensor) -> Tensor:
    """Return a plain tensor on the same memory, without asking the tensor's class."""
    with without_torch_function(), torch._C._DisableTorchDispatch():
        return tensor.detach()


def _refuse_addresses(tensor: Tensor) -> None:
    """Make C++ raise where it would get a null pointer. Only torch's GPU builds can give a reason."""
    if refuse := getattr(torch._C, "_set_storage_access_error_msg", None):
        refuse(tensor, "voxkern has not computed this tensor yet: call its `data_ptr()` from Python first")
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)


def stream_reader(device: torch.device) -> Callable[[], Any]:
    """Return a function that identifies the current stream, far faster than `torch.cuda.current_stream`."""
    if device.type == "cuda":
        return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
    return torch.cpu.current_stream


def layout_settings() -> tuple[Any, ...]:
    """Return the settings that decide the dtypes and the strides of eager results."""
    libraries = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    if not torch._C._is_any_autocast_enabled():
        return libraries
    return *libraries, *[
        torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in ("cpu", "cuda")
    ]


def untransformed() -> contextlib.AbstractContextManager[Any]:
    """Hide work from `torch.func`, for work that was asked for before a transform began."""
    return pyfunctorch.temporarily_clear_interpreter_stack()


@contextlib.contextmanager
def quiet_fakes() -> Iterator[None]:
    """Keep fake tensors from logging each error that they raise."""
    previous, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        yield
    finally:
        fake_tensor.log.disabled = previous


def is_mutable(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def eager_strides(op: Any, args: Any, kwargs: Any) -> tuple[int, ...] | None:
    """Return the strides that eager's C++ gives a reshape or a pointwise op, if it can tell without data.

    Fake tensors have rules of their own for both, in Python, and so have meta tensors for pointwise ops.
    """
    key = torch.DispatchKey.CompositeExplicitAutogradNonFunctional
    if torch.Tag.pointwise in op.tags and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        op = functools.partial(op._op_dk, key)
    elif op is not torch.ops.aten.view.default:
        return None

    def hollow(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    with unobserved():
        args, kwargs = _pytree.tree_map_only(Tensor, hollow, (args, kwargs))
        strides: tuple[int, ...] = op(*args, **kwargs).stride()
    return strides


def composition(op: Any, device: torch.device) -> Callable[..., Any] | None:
    """Return the function by which eager torch composes the op from others on this device, if it does.

    `op.decompose` prefers the compiler's, whose strides and aliases may differ.
    """
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = has_kernel("CompositeImplicitAutograd") and not has_kernel(device.type.upper())
    return functools.partial(op._op_dk, torch.DispatchKey.CompositeImplicitAutograd) if is_composite else None
