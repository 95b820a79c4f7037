"""`causal_conv3d`: whole clips, chunks, the cache and its gradients."""

import io
import operator
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.functional import jacobian
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import voxkern
from tests.harness import (
    DEVICE,
    FORMATS,
    Causal,
    check,
    compile_passes,
    kernels,
    short_id,
    torch_path,
    workloads,
)
from voxkern.kernels.conv.config import ConvConfig
from voxkern.kernels.conv.igemm import heuristic, main_loop
from voxkern.ops.library.conv import ConvSettings, continued_conv3d
from voxkern.runtime import dispatch
from voxkern.workloads.conv import all_passes

both_back_ends = pytest.mark.parametrize("back_end", [kernels, torch_path])
CLIP = Causal((2, 8, 5, 3, 4), 8, (3, 2, 1), padding=((1, 0), (0, 0)))
CASES = {
    "zeros": CLIP,
    "replicated time": replace(CLIP, time_padding_mode="replicate"),
    "reflected plane": replace(CLIP, padding_mode="reflect", stride=(2, 1, 1)),
    "both replicated": replace(CLIP, padding_mode="replicate", time_padding_mode="replicate"),
    "cache": replace(CLIP, cache=True),
    "cache, a mode for each axis": Causal(
        (1, 8, 4, 3, 4), 8, padding=((1, 1), (1, 1)), padding_mode=("reflect", "zeros"), cache=True
    ),
    "cache, strided": replace(CLIP, cache=True, stride=(2, 1, 1), padding_mode="circular"),
    "cache, depthwise": replace(CLIP, cache=True, groups=8),
    "cache, thin": Causal((2, 1, 4, 3, 4), 8, padding=((1, 1), (1, 1)), cache=True),
}


def in_chunks(case, lengths):
    def run(input, weight, bias):
        outputs, cache = [], None
        for chunk in input.split(lengths, 2):
            modes = {"padding_mode": case.padding_mode, "time_padding_mode": case.time_padding_mode}
            output, cache = voxkern.causal_conv3d(
                chunk, weight, bias, *case.window, cache=cache, return_cache=True, **modes
            )
            outputs.append(output)
        return torch.cat(outputs, 2)

    return run


@both_back_ends
@pytest.mark.parametrize("name", CASES)
def test_values(name, back_end):
    check(CASES[name], CASES[name].operands(torch.float16, FORMATS[len(name) % 2]), back_end)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_every_case_compiles(name):
    assert compile_passes(CASES[name], torch.float16, "sm_90", FORMATS[len(name) % 2])


@pytest.mark.sweep
@pytest.mark.versions
@pytest.mark.parametrize("arch", ["sm_80", "sm_100", "gfx942"])
def test_a_cache_compiles_for_other_gpus(arch):
    for case, dtype in *workloads("wan-384", "wan-out").values(), (CASES["cache, depthwise"], torch.float16):
        with voxkern.testing.compile_for(arch) as compiled:
            case.in_voxkern(*case.new_operands(dtype, FORMATS[1], "cpu")[:3])
        assert {"implicit_gemm_kernel", "diagonal_kernel", "depthwise_kernel"} & {
            one.name for one in compiled
        }


@pytest.mark.versions
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("loads_twice", [False, True], ids=["as for NVIDIA", "as for AMD"])
def test_both_kernels_read_a_cache_and_a_slice_of_channels(loads_twice, diagonal, monkeypatch):
    if loads_twice:
        if DEVICE == "cuda":
            pytest.skip("the GPU decides")
        monkeypatch.setattr(main_loop, "is_hip", lambda: True)
    monkeypatch.setattr(heuristic, "fprop_config", lambda *_: ConvConfig(64, 16, 16, 4, 2, diagonal, 2))
    case = CASES["cache"]
    input, weight, bias, _ = case.operands(torch.float32, torch.channels_last_3d)
    cache, chunk = (part.clone(memory_format=torch.channels_last_3d) for part in input.split([2, 3], 2))
    for chunk_as in chunk, torch.cat([chunk, chunk], 1)[:, 8:]:
        with kernels():
            output = voxkern.causal_conv3d(chunk_as, weight, bias, *case.window, cache=cache)
        assert_close(output, case.in_reference(input, weight, bias).float())


@st.composite
def streams(draw):
    taps, stride, dilation = (draw(st.integers(1, most)) for most in (4, 4, 2))
    lengths = draw(st.lists(st.integers(0, 4), min_size=1, max_size=5).filter(sum))
    modes = draw(st.sampled_from(["zeros", "reflect"])), draw(st.sampled_from(["zeros", "replicate"]))
    window = (taps, 2, 1), (stride, 1, 2), ((1, 0), (0, 0)), (dilation, 1, 1)
    return Causal((2, 2, sum(lengths), 2, 3), 3, *window, 1, *modes), lengths


def assert_chunks_equal_the_clip(case, lengths, back_end):
    operands = case.operands(torch.float64)
    with back_end():
        results = all_passes(in_chunks(case, lengths), operands)
    assert_close(results, all_passes(case.in_reference, operands), rtol=0, atol=1e-12)


@settings(max_examples=200)
@given(streams())
def test_any_chunks_equal_the_whole_clip_on_the_torch_path(stream):
    assert_chunks_equal_the_clip(*stream, torch_path)


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize("stride", [1, 2])
def test_chunks_equal_the_whole_clip_through_the_kernels(stride, mode):
    case = replace(CLIP, stride=(stride, 1, 1), time_padding_mode=mode)
    assert_chunks_equal_the_clip(case, [1, 1, 3], kernels)


@pytest.mark.sweep
@settings(max_examples=40)
@given(streams())
def test_any_chunks_equal_the_whole_clip_through_the_kernels(stream):
    assert_chunks_equal_the_clip(*stream, kernels)


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize("frames", [0, 1, 2, 4])
@pytest.mark.parametrize("batch", [slice(None), 0], ids=["batched", "unbatched"])
def test_a_tensor_of_earlier_frames_as_the_cache(batch, frames, mode):
    case = replace(CLIP, time_padding_mode=mode)
    input, weight, bias, _ = case.operands(torch.float64)
    cache, chunk = input[batch].split([frames, 5 - frames], -3)
    output = voxkern.causal_conv3d(chunk, weight, bias, *case.window, cache=cache, time_padding_mode=mode)
    assert_close(output, case.in_reference(input, weight, bias)[batch, :, frames:])


@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
def test_the_cache_is_small_and_lets_the_chunk_go(memory_format):
    module, cache = voxkern.nn.CausalConv3d(4, 4, 3, padding=1), None
    with torch.no_grad():
        for _ in range(3):
            chunk = torch.randn(2, 4, 7, 3, 3).to(memory_format=memory_format)
            storage = weakref.ref(chunk.untyped_storage())
            _, cache = module(chunk, cache, return_cache=True)
            del chunk
            assert storage() is None
            assert cache.frames.untyped_storage().nbytes() == 2 * 4 * 2 * 3 * 3 * 4
            assert cache.frames.is_contiguous(memory_format=memory_format)


def test_a_detached_cache_stops_gradients():
    module = voxkern.nn.CausalConv3d(2, 2, 3, padding=1)
    first, second = (torch.randn(1, 2, 2, 3, 3, requires_grad=True) for _ in range(2))
    _, cache = module(first, return_cache=True)
    assert torch.autograd.grad(module(second, cache).sum(), first)[0].any()
    assert torch.autograd.grad(module(second, cache.detach()).sum(), first, allow_unused=True) == (None,)


@pytest.mark.parametrize("name", ["wan-96", "hunyuan-128"])
@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
def test_no_copy_of_the_clip_but_its_repack(name, memory_format):
    case, dtype = workloads("causal")[name]
    input, weight, bias, output = case.new_operands(dtype, memory_format, "cpu")
    with (
        voxkern.testing.compile_for("sm_90"),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run,
    ):
        case.in_voxkern(input, weight, bias)
    assert not {call.name for call in run.events()} & {"aten::cat", "aten::pad", "aten::copy_"}
    allocated = sum(max(call.self_cpu_memory_usage, 0) for call in run.events())
    assert allocated == output.nbytes + (input.nbytes + weight.nbytes) * (memory_format == FORMATS[0])


def test_derivatives_of_every_order_and_mode():
    case = Causal((1, 2, 4, 2, 2), 2, (3, 2, 1), (2, 1, 1), ((0, 1), (0, 0)), time_padding_mode="replicate")
    leaves = [leaf.requires_grad_() for leaf in case.operands(torch.float64)[:3]]
    assert gradcheck(in_chunks(case, [1, 1, 2]), leaves, check_forward_ad=True)
    assert gradgradcheck(in_chunks(case, [1, 1, 2]), leaves, check_fwd_over_rev=True)


def test_a_compiled_module_streams():
    module = voxkern.nn.CausalConv3d(2, 3, 3, (2, 1, 1), 1, time_padding_mode="replicate")
    compiled, clip = torch.compile(module, backend="aot_eager", fullgraph=True), torch.randn(1, 2, 8, 4, 4)
    outputs, cache = [], None
    for chunk in clip.split([1, 1, 3, 3], 2):
        output, cache = compiled(chunk, cache, return_cache=True)
        outputs.append(output)
    assert_close(torch.cat(outputs, 2), module(clip))


def test_a_cache_can_be_stored_and_exported():
    module, (first, second) = voxkern.nn.CausalConv3d(2, 2, 3, (2, 1, 1)), torch.randn(2, 1, 2, 3, 4, 4)
    cache = module(first, return_cache=True)[1].detach()
    torch.save(cache, stored := io.BytesIO())
    assert_close(module(second, torch.load(io.BytesIO(stored.getvalue()))), module(second, cache))

    torch.export.save(torch.export.export(module, (first, None, True)), program := io.BytesIO())
    _, exported_cache = torch.export.load(program).module()(first, None, True)
    assert_close(module(second, exported_cache), module(second, cache))


@pytest.mark.parametrize("frames", [1, 4])
def test_a_vectorised_jacobian_through_a_cache(frames):
    weight = torch.randn(2, 1, 3, 1, 1)
    inputs = torch.randn(1, 1, frames, 1, 2), torch.randn(1, 1, 2, 1, 2)

    def run(input, earlier):
        output, cache = voxkern.causal_conv3d(input, weight, cache=earlier, return_cache=True)
        return output, cache.frames

    assert_close(jacobian(run, inputs, vectorize=True), jacobian(run, inputs))


def test_gradients_cross_checkpointed_chunks():
    module, clip = voxkern.nn.CausalConv3d(2, 2, 3), torch.randn(1, 2, 4, 3, 3, requires_grad=True)
    _, cache = checkpoint(module, clip[:, :, :2], None, True, use_reentrant=False)
    last = checkpoint(module, clip[:, :, 2:], cache, use_reentrant=False)
    assert_close(*(torch.autograd.grad(output.sum(), clip) for output in (last, module(clip)[:, :, 2:])))


def streamed(step, clip):
    outputs, cache = [], None
    for chunk in clip.split(2, 2):
        output, cache = step(chunk, cache)
        outputs.append(output)
    return torch.cat(outputs, 2)


@pytest.fixture(params=[None, "aot_eager", pytest.param("voxkern", marks=pytest.mark.sweep)])
def step(request):
    """Takes a chunk and a cache, and gives the output and the next cache."""
    torch.compiler.reset()
    module = voxkern.nn.CausalConv3d(2, 2, 3, padding=1)

    def run(chunk, cache):
        return module(chunk.tanh(), cache, return_cache=True)

    return torch.compile(run, backend=request.param, fullgraph=True) if request.param else run


@pytest.fixture
def clip():
    return torch.randn(1, 2, 6, 3, 3, requires_grad=True)


reentrant = partial(checkpoint, use_reentrant=True)


@pytest.mark.versions
def test_a_gradient_that_a_reentrant_checkpoint_would_lose_is_refused(step, clip):
    with pytest.raises(RuntimeError, match="use use_reentrant=False"):
        streamed(partial(reentrant, step), clip).sum().backward()
    _, cache = reentrant(step, clip[:, :, :2], None)
    output, _ = step(clip[:, :, 2:4], cache.frames.clone())
    with pytest.raises(RuntimeError, match="use use_reentrant=False"):
        torch.autograd.grad(output.sum(), clip)


@pytest.mark.versions
@pytest.mark.parametrize("how", ["whole loop", "detached", "as a tensor", "warmed up without gradients"])
def test_a_reentrant_checkpoint_that_loses_no_gradient(step, clip, how):
    def with_frames(chunk, frames):
        output, cache = step(chunk, frames)
        return output, cache.frames

    def run(wrapped):
        if how == "whole loop":
            return wrapped(partial(streamed, step), clip)
        if how == "detached":
            return streamed(lambda chunk, cache: wrapped(step, chunk, cache and cache.detach()), clip)
        if how == "as a tensor":
            return streamed(partial(wrapped, with_frames), clip)
        with torch.no_grad():
            _, cache = wrapped(step, clip[:, :, :2], None)
        return wrapped(step, clip[:, :, 2:4], cache)[0]

    (expected,) = torch.autograd.grad(run(operator.call).square().sum(), clip)
    run(reentrant).square().sum().backward()
    assert_close(clip.grad, expected)


@pytest.mark.versions
def test_a_reentrant_checkpoint_inside_compiled_code_passes_a_caches_gradient_on(clip):
    module = voxkern.nn.CausalConv3d(2, 2, 3, padding=1)
    step = partial(reentrant, lambda chunk, cache: module(chunk, cache, return_cache=True))
    output = torch.compile(lambda clip: streamed(step, clip), backend="aot_eager", fullgraph=True)(clip)
    assert_close(*(torch.autograd.grad(each.square().sum(), clip) for each in (output, module(clip))))


def test_the_module_loads_a_plain_convolutions_weights():
    plain, module = (
        torch.nn.Conv3d(2, 4, 3, padding=(0, 1, 1)),
        voxkern.nn.CausalConv3d(2, 4, 3, padding="same"),
    )
    module.load_state_dict(plain.state_dict())
    clip = torch.randn(1, 2, 5, 4, 4)
    assert_close(module(clip)[:, :, 2:], plain(clip))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"padding": (2, 1, 1)}, "padding must be that of H and W alone"),
        ({"time_padding_mode": "reflect"}, "time_padding_mode must be one of"),
        ({"cache": torch.zeros(1, 2, 2, 4, 5)}, r"cache must have the input's shape.*\(1, 2, 2, 4, 5\)"),
        ({"cache": torch.zeros(2, 2, 4, 4)}, "cache must have the input's shape"),
        ({"cache": torch.zeros(1, 2, 2, 4, 4).double()}, "cache must have the input's dtype"),
        ({"cache": [torch.zeros(1, 2, 2, 4, 4)]}, "cache must be a Tensor or the last call's cache"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        voxkern.causal_conv3d(torch.zeros(1, 2, 3, 4, 4), torch.zeros(2, 2, 3, 3, 3), **arguments)


def test_a_1x1x1_layer_reads_its_cache():
    """No public function gives such a layer a cache, so the op is called directly."""
    input, cache, weight = (
        torch.randn(*shape, device=DEVICE) for shape in [(1, 8, 2, 2, 4)] * 2 + [(8, 8, 1, 1, 1)]
    )
    with kernels():
        settings = ConvSettings([1] * 3, [0] * 6, [1] * 3, 1, "zeros", False, dispatch.current_choice())
        output = continued_conv3d(input, weight, None, cache, settings)
    torch.testing.assert_close(output, torch.conv3d(torch.cat([cache, input], 2), weight))
