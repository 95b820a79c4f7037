"""Which calls are fused, under which settings, and what happens when one fails."""

import copy
import enum
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import voxkern
from bench.on_gpu.checks import FUSED_CALL_STEP
from bench.on_gpu.step import StepFailedError
from tests.deferred.harness import Body, assert_like_eager, fused, volume, watching
from tests.harness import DEVICE, called_ops, kernels, python
from voxkern.deferred import placeholders, programs, snapshots, state, steps, tape
from voxkern.graph import calls
from voxkern.runtime import dispatch


def block(model, x):
    return F.silu(model.norm(model.conv(F.pad(x, (1, 1)))))


class Autoencoder(nn.Module):
    """Its decoder keeps a cache between chunks."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Body(block), Body(Autoencoder.chunk)

    def chunk(self, x, caches):
        x = self.norm(self.conv(x))
        caches[0], x = x[:, :, -1:].clone(), torch.cat([caches[0], x], 2)
        return F.conv3d(x, self.conv.weight[:, :, :2], padding=(0, 1, 1))

    def encode(self, x):
        return self.encoder(x)

    def decode(self, z):
        caches = [torch.zeros_like(z[:, :, :1])]
        return torch.cat([self.decoder(frame, caches) for frame in z.split(1, 2)], 2)

    def forward(self, x):
        return self.decode(self.encode(x))


def is_fused(run):
    with torch.no_grad(), watching() as graphs:
        run()
    return graphs.graphs > 0


@pytest.mark.versions
def test_a_block_is_one_graph_of_two_ops_on_the_kernels():
    model, x = Body(block), volume(1, 2, 2, 3, 2)
    with torch.no_grad(), watching() as graphs:
        expected = model(x)
        with kernels():
            assert_close(fused(model)(x), expected)
    assert (graphs.graphs, graphs.names["convolution"], graphs.names["normalisation"]) == (1, 1, 1)
    assert graphs.names.keys() == {"convolution", "normalisation"}
    assert not graphs.copies  # The snapshots are channels-last already.


def test_with_gradients_it_runs_as_patch_does():
    model, x = Body(block), volume()
    voxkern.patch(patched := copy.deepcopy(model))
    ours = fused(model)
    with watching() as graphs:
        assert called_ops(lambda: ours(x).sum().backward()) == called_ops(lambda: patched(x).sum().backward())
    assert not graphs.graphs
    assert torch.equal(ours.conv.weight.grad, patched.conv.weight.grad)


def test_the_report_names_the_fused_methods():
    report = voxkern.patch(nn.ModuleDict({"vae": Autoencoder()}), fuse=True)
    assert report.fused == [
        "vae.forward",
        "vae.encode",
        "vae.decode",
        "vae.encoder.forward",
        "vae.decoder.forward",
    ]
    assert str(report).endswith(f"Fused without gradients: {', '.join(report.fused)}")
    assert not voxkern.patch(nn.Conv3d(1, 1, 1), fuse=True).fused
    with pytest.raises(TypeError, match="fuse"):
        voxkern.patch(Autoencoder(), fuse="yes")


@pytest.mark.parametrize("undo", [voxkern.unpatch, voxkern.patch])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_it_can_be_undone(undo, is_wrapped):
    class Fresh(Body):
        def forward(self, x):
            return block(self, x)

    model, x = Fresh(None), volume()
    if is_wrapped:  # An offloading hook does this.
        model.forward = hook = lambda x, original=model.forward: original(x)
    for _ in range(2):
        voxkern.patch(model, fuse=True)
    assert is_fused(lambda: model(x))
    assert not is_fused(lambda: Fresh(None)(x))
    undo(model)
    assert not is_fused(lambda: model(x))
    assert vars(model).get("forward") is (hook if is_wrapped else None)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
@torch.no_grad()
def test_a_copy_is_fused_and_uses_its_own_weights(duplicate):
    model, x = Body(block), volume()
    ours = duplicate(fused(model))
    ours._modules = ours._modules | {"conv": copy.deepcopy(ours.conv)}
    for twin in ours, model:
        twin.conv.weight.neg_()
    assert is_fused(lambda: assert_close(ours(x), model(x)))


@pytest.mark.sweep
def test_a_pickle_is_fused_in_a_new_process_without_inductor(tmp_path):
    layers = nn.Conv3d(2, 2, 3), nn.InstanceNorm3d(2), nn.ReLU()
    torch.save(fused(nn.Sequential(*layers)), tmp_path / "model.pt")
    script = f"""
import logging, sys, torch
logging.basicConfig(level="INFO", stream=sys.stdout)
with torch.no_grad():
    torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)(torch.randn(1, 2, 5, 5, 5))
print("torch._inductor.compile_fx" in sys.modules)
"""
    output = python("-c", script, check=True).stdout
    assert "Convolutions taken: 1 of 1. Norms: 1." in output
    assert output.endswith("False\n")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@torch.no_grad()
def test_tracers_and_counters_see_what_they_see_of_a_patched_model():
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Conv3d(2, 2, 3), nn.ReLU()).to(DEVICE, torch.float64), volume()
    ours, other = fused(model), volume()
    with watching() as graphs:
        tools = [
            torch.jit.script(ours),
            torch.jit.trace(ours, x, check_trace=False),
            torch.fx.symbolic_trace(ours),
            torch.export.export(ours, (x,)).module(),
            torch.compile(ours, backend="aot_eager", fullgraph=True),
            lambda x: torch.vmap(ours)(x[None])[0],
        ]
        for tool in tools:
            assert_close(tool(other), model(other))
        with FlopCounterMode(display=False) as counter:
            ours(x)
    assert counter.get_flop_counts()["Sequential.0"]
    assert not graphs.graphs


@torch.no_grad()
def test_an_autoencoders_chunks_share_graphs_and_keep_their_caches_channels_last():
    model, counts = Autoencoder(), []
    ours = fused(model)
    with watching() as graphs, mock.patch.object(tape, "_laid_out", wraps=tape._laid_out) as handed_out:
        for frames in 3, 9:
            z = volume(1, 2, frames, 4, 5)
            assert_close(ours.decode(z), model.decode(z))
            counts.append(graphs.graphs)
    assert counts[1] <= 2 * counts[0] <= 4  # The latent's strides differ.
    assert handed_out.call_count == 3 + 9  # Only the frames are.
    assert all(conv["history"] for conv in graphs.keywords()[1::2])
    assert assert_like_eager(model).names["convolution"]


@torch.no_grad()
def test_channels_last_does_not_show_in_an_autoencoders_own_layers():
    class Projecting(Autoencoder):
        def decode(self, z):
            return self.encoder.conv(super().decode(z))

    model, z = Projecting(), volume()
    voxkern.patch(ours := copy.deepcopy(model), channels_last=True, fuse=True)
    assert_close(ours.decode(z), model.decode(z), check_stride=True)


def test_what_the_model_keeps_is_real_afterwards_even_if_it_raises():
    def run(model, x):
        model.kept = [model.conv(x)]
        model.kept += [model.kept[0][:, 1:]]
        raise KeyboardInterrupt

    model, x = Body(run), volume()
    for twin in model, (ours := fused(model)):
        with torch.no_grad(), pytest.raises(KeyboardInterrupt):
            twin(x)
    assert [type(one) for one in ours.kept] == [torch.Tensor] * 2
    assert_close(ours.kept, model.kept, check_stride=True)
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize(
    "wrong",
    [
        lambda model, y: y[:, 2],
        lambda model, y: y[:, [2]].cpu(),
        lambda model, y: y.transpose(1, 2).view(-1),
        lambda model, y: y + y[..., :2],
        lambda model, y: y[:, :1].clone().add_(y),
        lambda model, y: y.add_(y[:, :1]),
        lambda model, y: model.conv(y[:, :1]),
        lambda model, y: model.conv(y.float()),
        lambda model, y: F.conv3d(y, model.conv.weight, model.conv.bias[:1]),
        lambda model, y: F.pad(y, (9, 0, 0, 0, 0, 0), "reflect"),
        lambda model, y: F.group_norm(y, 3),
        lambda model, y: torch.cat([y, y[0]]),
        lambda model, y: F.instance_norm(y[:, :, :1, :1, :1]),
    ][:: 1 if DEVICE == "cpu" else 2],  # A bad index would assert on a GPU.
)
@torch.no_grad()
def test_a_bad_call_raises_eagers_error_where_it_is_made(wrong, caplog):
    def run(model, x):
        y = model.conv(x[:1])
        with pytest.raises((RuntimeError, IndexError, ValueError)) as caught:
            wrong(model, y)
        return repr(caught.value)

    model, x = Body(run), volume()
    assert fused(model)(x) == model(x)
    assert not caplog.records


@torch.no_grad()
def test_running_out_of_memory_raises_that_and_the_next_call_works():
    def run(model, x):
        model.kept = model.conv(x)
        return model.kept.sin()

    model, x = Body(run), volume()
    ours = fused(model)
    with (
        mock.patch.object(tape, "program_for", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        ours(x)
    with pytest.raises(RuntimeError, match="has no value"):
        ours.kept + 1
    assert_close(ours(x), model(x))


def test_a_rewrite_that_fails_gives_the_right_result_with_a_warning():
    model, x = Body(block), volume()
    programs.program_for.cache_clear()
    failing = mock.patch.object(programs, "rewrite_graph", side_effect=KeyError("oops"))
    with torch.no_grad(), failing, pytest.warns(UserWarning, match=r"a rewrite failed.*oops"):
        assert_close(fused(model)(x), model(x))
    programs.program_for.cache_clear()


def test_each_call_keeps_the_autocast_and_the_inference_mode_that_it_was_made_under():
    def run(model, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            half = model.conv(x)
        full = model.conv(x)
        with torch.inference_mode():
            inferred = model.conv(full)
        with torch.autocast(DEVICE, torch.float16):
            return (
                half.isfinite(),
                half.dtype == torch.bfloat16,
                full.sin(),
                inferred,
                model.conv(x).dtype == torch.half,
            )

    assert_like_eager(Body(run).float(), volume(dtype=torch.float32))


@torch.no_grad()
def test_each_call_keeps_the_back_end_and_the_precision_that_it_was_made_under():
    def run(model, x):
        with (
            voxkern.backend("torch" if DEVICE == "cpu" else "triton"),
            voxkern.runtime.settings.tf32_allowed(True),
        ):
            y, expected[:] = model.conv(x), [settings()]
        return y.sin()

    def settings():
        return dispatch.current_choice(), torch.backends.cudnn.conv.fp32_precision

    def program_for(*arguments):
        seen.append(settings())
        return programs.program_for(*arguments)

    seen, expected, before = [], [], settings()
    with mock.patch.object(tape, "program_for", program_for):
        fused(Body(run))(volume())
    assert seen == expected != [before] == [settings()]


@pytest.mark.versions
def test_threads_share_a_model():
    model = Autoencoder()
    ours, inputs = fused(model), [volume(1, 2, 3, 4, 3 + at % 3) for at in range(12)]
    programs.program_for.cache_clear()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(ours), inputs))
    assert programs.program_for.cache_info().hits
    with torch.no_grad():
        assert_close(results, list(map(model, inputs)))


@pytest.mark.skipif(DEVICE != "cpu", reason="it watches the CPU's stand-in streams")
@torch.no_grad()
def test_a_call_runs_on_its_own_stream_and_each_later_stream_waits_for_it():
    def run(model, x):
        with torch.cpu.stream(side):
            y = model.conv(x)
        with torch.cpu.stream(reader):
            y.sin()
            log.append("read")
        with torch.cpu.stream(other):
            y.cos()
            log.append("read again")

    def program_for(*arguments):
        log.append(("ran on", torch.cpu.current_stream()))
        return programs.program_for(*arguments)

    log, (side, reader, other) = [], [torch.cpu.Stream() for _ in range(3)]
    with (
        mock.patch.object(tape, "program_for", program_for),
        mock.patch.object(torch.cpu.Stream, "wait_stream", lambda *pair: log.append(pair)),
    ):
        fused(Body(run))(volume())
    late = log[log.index(("ran on", side)) :]
    assert (
        late.index((reader, side)) < late.index("read") < late.index((other, side)) < late.index("read again")
    )
    assert late[-1] == (torch.cpu.current_stream(), side)


@pytest.mark.parametrize("is_on_side", [False, True])
def test_an_event_comes_after_earlier_calls_but_a_wait_for_a_stream_ends_no_graph(is_on_side):
    module, types = torch.get_device_module(DEVICE), []

    def run(model, x):
        y, side = model.conv(x), module.Stream()
        side.wait_stream(module.current_stream())
        types.append(type(y := y.relu()))
        module.Event().record(side if is_on_side else None)
        types.append(type(y))
        return model.conv(y)

    graphs = assert_like_eager(run)
    assert [kind is torch.Tensor for kind in types[2:]] == [False, True]
    assert (graphs.graphs, graphs.names["relu"]) == (2, 0)


def test_the_gpu_commands_check_passes_and_can_fail():
    with kernels():
        target = dispatch.current_target()
        assert FUSED_CALL_STEP.work(None, target) == "eager's values and strides"
        with mock.patch.object(tape, "_laid_out", lambda tensor, _: tensor), pytest.raises(StepFailedError):
            FUSED_CALL_STEP.work(None, target)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@torch.no_grad()
def test_a_side_stream_and_a_cuda_graph_on_a_gpu():
    def run(model, x):
        y, main, side = model.conv(x), torch.cuda.current_stream(), torch.cuda.Stream()
        torch.cuda._sleep(10**8)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            z = model.conv(y.sin())
        main.wait_stream(side)
        return y + z

    assert_like_eager(run)
    model, x, graph = Body(block).float(), volume(dtype=torch.float32), torch.cuda.CUDAGraph()
    (ours := fused(model))(x)
    with torch.cuda.graph(graph):
        output = ours(x)
    x.normal_()
    graph.replay()
    assert_close(output, model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_caches_are_bounded_and_hold_no_tensor(monkeypatch):
    monkeypatch.setattr(steps, "_MAX_STEPS", 6)
    steps.steps.clear()
    model = Body(block)
    ours = fused(model)
    for width in range(2, 8):
        x = volume(1, 2, 2, 2, width)
        assert_close(output := ours(x), model(x))
    assert len(steps.steps) == 6
    assert programs.program_for.cache_info().maxsize
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, output, ours.conv.weight)]
    del x, output, ours
    assert not any(storage() for storage in storages)
    gc.collect()
    assert not placeholders.references


@torch.no_grad()
def test_a_number_that_keeps_changing_stops_making_graphs():
    model, x = Body(lambda model, x, step: model.conv(model.conv(x) * step)), volume(1, 2, 2, 7, 2)
    ours = fused(model)
    with watching() as graphs:
        for step in range(40):
            assert_close(ours(x, step / 7), model(x, step / 7))
    assert graphs.graphs <= 18


def test_a_long_loop_is_cut_into_tapes(monkeypatch):
    def run(model, x):
        x = model.conv(x)
        for _ in range(100):
            x = x.tanh()
        for _ in range(2000):
            x = x.transpose(3, 4)
        return x.tanh()

    monkeypatch.setattr(tape, "_MAX_ENTRIES", 20)
    assert assert_like_eager(run).graphs > 1


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("frames", [1, 4, 5])
def test_frame_by_frame_calls_of_a_layer_become_one_with_its_cache(stride, frames):
    def run(model, x):
        outputs, cache = [], None
        for _ in range(2):
            x = model.norm(x)
            padded = F.pad(x, (0, 0, 0, 0, 2, 0), "replicate") if cache is None else torch.cat([cache, x], 2)
            cache = padded[:, :, -2:].clone()
            starts = range(0, padded.shape[2] - 2, stride)
            convolve = lambda at: F.conv3d(padded[:, :, at : at + 3], *filters, (stride, 1, 1))  # noqa: B023, E731
            filters = model.conv.weight, model.conv.bias
            outputs.append(torch.cat(list(map(convolve, starts)), 2))
        return outputs, cache

    graphs = assert_like_eager(run, volume(1, 2, frames, 4, 4))
    assert graphs.names["convolution"] == 2
    if stride == 1 or frames > stride:  # A lone window that leaves frames unread is a slice of the padding.
        assert [bool(conv.get("history")) for conv in graphs.keywords(calls.convolution)] == [False, True]
        assert "replication_pad3d" not in graphs.names


def test_numpys_numbers_and_enumerations_are_constants():
    def run(model, x):
        x = F.interpolate(
            model.norm(x), scale_factor=np.float32(2), mode=enum.StrEnum("Mode", "nearest").nearest
        )
        return F.leaky_relu(F.conv3d(x, model.conv.weight, None, (np.int64(2),) * 3), np.float64(0.1))

    graphs = assert_like_eager(run)
    assert (graphs.graphs, graphs.names.keys()) == (1, {"normalisation", "convolution"})


@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 3, 4, 5), (2, 2, 3, 2, 2, 5)], ids=str)
def test_a_norm_in_training_updates_its_running_statistics(shape):
    def run(model, x):
        y = model.conv(x)
        return F.batch_norm(
            y.view(shape) if shape[2:] else y.mean((2, 3, 4)), *model.buffers(), training=True
        )

    model = Body(run)
    model.register_buffer("mean", volume(2))
    model.register_buffer("variance", volume(2).abs())
    assert_like_eager(model)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.versions
def test_gradients_inside_a_fused_call_reach_through_a_function(reentrant):
    def run(model, x):
        x = model.norm(x)
        with torch.enable_grad():
            y = checkpoint(model.conv, x.requires_grad_(), use_reentrant=reentrant)
            (y.square().sum() + x.sum()).backward()
        return x.grad, torch.zeros_like(model.conv(x.detach()), requires_grad=True)

    assert_like_eager(run)


@pytest.mark.parametrize("changes", [False, True])
@torch.no_grad()
def test_a_gpu_reports_an_unseen_change_of_a_shared_weight_at_the_end(changes):
    def run(model, x):
        first = model.conv(x)
        with torch._C.DisableTorchFunction():
            model.conv.weight.data.mul_(2 if changes else 1)
        return model.conv(model.conv(first))

    model, x = Body(run), volume()
    with mock.patch.object(snapshots, "_answers_at_once", return_value=False):
        if changes:
            with pytest.raises(RuntimeError, match="weight changed between two of its calls"):
                fused(model)(x)
        else:
            assert_close(fused(model)(x), model(x))


@torch.no_grad()
def test_nothing_is_deferred_in_a_capture_that_began_inside():
    def run(model, x):
        before = type(model.conv(x))
        with mock.patch.object(state, "is_capturing", return_value=True):
            return before, type(model.conv(x))

    assert fused(Body(run))(volume()) == (placeholders.Placeholder, torch.Tensor)


def test_a_growing_output_and_a_broadcast_operand_are_not_copied_whole():
    def run(model, x):
        output = x.repeat(1, 1, 5, 1, 1)
        return torch.cat([output, model.conv(x) + x[:1, :, :1].expand_as(x)], 2)

    with mock.patch.object(
        tape, "take_snapshot", lambda *given: kept.append(snapshots.take_snapshot(*given)) or kept[-1]
    ):
        kept = []
        assert_like_eager(run, x := volume())
    assert [snapshot.untyped_storage().nbytes() // 8 for snapshot in kept] == [x.numel(), 108, 2, 40]


@torch.no_grad()
def test_a_handwritten_norm_in_half_precision_takes_a_strided_gain_and_a_bias_on_the_kernels():
    def run(model, x, gain):
        return F.normalize(x.float()).to(x.dtype) * 2**0.5 * gain[:, :1, None, None] + gain[:, 1:, None, None]

    x, gain = volume(dtype=torch.bfloat16), volume(2, 2, dtype=torch.bfloat16)
    with kernels(), watching() as graphs:
        found = fused(Body(lambda model, x, gain: run(model, F.pad(x, (0, 0)), gain)))(x, gain)
    assert graphs.names["normalisation"] == 1
    assert_close(found, run(None, x.double(), gain.double()).to(x.dtype))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's kernels convert every weight")
def test_on_a_cpu_a_layer_that_is_mostly_weight_runs_at_once_with_no_snapshot():
    def run(model, x, weight):
        return F.conv3d(F.group_norm(x, 1), weight).relu()

    assert assert_like_eager(run, volume(1, 128, 3, 3, 3), volume(128, 128, 3, 3, 3)).names == {
        "normalisation": 1
    }


def test_voxkerns_own_layers_fuse_too():
    def run(model, x):
        y, cache = model.causal(voxkern.group_norm(model.conv(x), 1), return_cache=True)
        y = model.located(model.causal(F.silu(y), cache))
        return voxkern.max_pool3d(voxkern.conv3d(y, model.conv.weight, padding=1).relu(), 2), cache.frames

    model = Body(run)
    model.causal = voxkern.nn.CausalConv3d(2, 2, 3, padding=1).to(DEVICE, torch.float64)
    model.located = voxkern.nn.CoordConv3d(2, 2, 1).to(DEVICE, torch.float64)
    assert "relu" not in assert_like_eager(model).names
    with torch.no_grad(), kernels():
        assert fused(model)(volume(1, 2, 2, 2, 2))[0].isfinite().all()


def test_it_is_saved_with_the_same_state_dict():
    model = Autoencoder()
    torch.save(fused(model).state_dict(), file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), model.state_dict())
