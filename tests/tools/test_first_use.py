"""What a new layer or a new size costs the host, in counts."""

import itertools
import threading
from collections import defaultdict
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
import triton
from triton.runtime._async_compile import active_mode

import voxkern
from tests.tuning.harness import LAYER
from voxkern.kernels.conv.igemm.fprop import diagonal_kernel, implicit_gemm_kernel
from voxkern.kernels.pack import pack_kernel
from voxkern.runtime import compiling, device
from voxkern.testing import _compiler
from voxkern.testing._rehearsal import rehearse


def call_layer():
    return LAYER.in_voxkern(*LAYER.operands(torch.float16, device="cpu")[:3])


@pytest.mark.versions
def test_a_layers_kernels_compile_side_by_side_and_are_listed_once(monkeypatch):
    both, threads, real = threading.Barrier(2), [], triton.compiler.compile

    def compile_in_company(*arguments, **keywords):
        threads.append(threading.current_thread())
        if len(threads) <= 2:
            both.wait(600)
        return real(*arguments, **keywords)

    monkeypatch.setattr(triton.compiler, "compile", compile_in_company)
    monkeypatch.setattr(compiling, "usable_cores", lambda: 2)
    for kernel in pack_kernel, diagonal_kernel, implicit_gemm_kernel:
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    with voxkern.testing.compile_for("sm_90") as first:
        call_layer()
    with voxkern.testing.compile_for("sm_90") as second:
        call_layer()
    assert (len(set(threads)), both.broken) == (2, False)
    assert threading.current_thread() not in threads
    assert [kernel.hash for kernel in first] == [kernel.hash for kernel in second]


def unet_step(size):
    """The convolutions of nnU-Net's default network, with their gradients."""

    def layer(channels, filters, level, taps=3, stride=1, op=voxkern.conv3d):
        pair = (filters, channels) if op is voxkern.conv3d else (channels, filters)
        shapes = (2, channels, *(length >> level for length in size)), (*pair, taps, taps, taps), (filters,)
        operands = [
            torch.empty(shape, dtype=torch.half, requires_grad=shape[:2] != (2, 1)) for shape in shapes
        ]
        output = op(*operands, stride, (taps - 1) // 2)
        torch.autograd.grad(output, [one for one in operands if one.requires_grad], torch.empty_like(output))

    widths = 32, 64, 128, 256, 320, 320
    layer(1, 32, 0)
    layer(320, 320, 5)
    for level, (narrow, wide) in enumerate(itertools.pairwise(widths)):
        layer(narrow, narrow, level)
        layer(narrow, wide, level, stride=2)
        layer(wide, narrow, level + 1, 2, 2, voxkern.conv_transpose3d)
        layer(2 * narrow, narrow, level)
        layer(narrow, 3, level, 1)


def test_an_nnunet_step_compiles_80_kernels_and_another_size_few(monkeypatch):
    keys, counts = set(), []
    monkeypatch.setattr(triton.JITFunction, "_do_compile", lambda kernel, key, *_: keys.add((kernel, key)))
    monkeypatch.setattr(_compiler._Driver, "get_current_device", lambda _: "one with no kernels yet")
    for size in (128, 128, 128), (96, 160, 160):
        with voxkern.testing.compile_for("sm_90"):
            unet_step(size)
        counts.append(len(keys) - sum(counts))
    assert 50 < counts[0] <= 80
    assert counts[1] <= 10


def test_a_layer_is_compiled_ahead_before_its_trial_and_not_in_a_graph(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    events = mock.Mock(**{"clock.return_value": 50.0})
    monkeypatch.setattr(compiling, "compile_together", events.compile)
    with rehearse(events.clock):
        with mock.patch.object(device, "is_capturing", return_value=True):
            call_layer()
        assert not events.mock_calls
        for _ in range(2):
            call_layer()
    assert [name for name, *_ in events.mock_calls] == ["compile", "clock", "clock", "compile"]


def test_progress_is_reported_once_short_waits_add_up_and_counts_earlier_kernels(monkeypatch, caplog):
    monkeypatch.setattr(compiling, "time", mock.Mock(monotonic=itertools.count(step=3).__next__))
    progress, done = compiling._Progress(), Future()
    done.set_result(None)
    for _ in range(6):  # Each wait takes 3 seconds, and reports are due after 5 and after 10 more.
        progress.wait_for_any({done}, 0.25)
    assert [message.split(" of this")[0] for message in caplog.messages] == [
        f"voxkern: compiling kernels ({count} done, 25%" for count in (2, 6)
    ]


def test_an_interrupt_waits_only_for_a_short_queue(monkeypatch):
    started = []

    def new_launch(number):
        def submit():
            return active_mode.get().submit(number, lambda: started.append(number), lambda _: None)

        return mock.Mock(compile=submit)

    monkeypatch.setattr(compiling, "usable_cores", lambda: 2)
    monkeypatch.setattr(compiling.progress, "wait_for_any", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        compiling.compile_together(list(map(new_launch, range(100))))
    assert sorted(started) == [0, 1, 2, 3]
