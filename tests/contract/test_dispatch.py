"""Which back end runs, and what the package needs in order to run."""

import contextlib
import importlib
import logging
import runpy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import voxkern
from tests.harness import Case, assert_accurate, kernels, python
from voxkern.runtime import device, dispatch
from voxkern.workloads.conv import all_passes

CASE = Case((1, 2, 2, 3, 3), 2)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "voxkern")
    return caplog


def test_auto_takes_torch_on_a_cpu_and_says_why(log):
    all_passes(CASE.in_voxkern, CASE.operands(torch.float32, device="cpu"))
    assert [message.split(", since the tensors are on cpu")[0] for message in log.messages] == [
        "conv3d: torch",
        "conv3d_backward: torch",
    ]


def test_the_log_names_each_config_and_its_source(log):
    with kernels():
        all_passes(CASE.in_voxkern, CASE.operands(torch.float32))
    assert len(log.messages) == 4
    assert all(
        ": triton on " in message and message.endswith("from the heuristic") for message in log.messages
    )
    assert "block_m=" in log.messages[0]


def test_triton_never_falls_back():
    with voxkern.backend("triton"), pytest.raises(RuntimeError, match="required, but the tensors are on cpu"):
        CASE.in_voxkern(*CASE.operands(torch.float32, device="cpu")[:3])
    with kernels(), pytest.raises(RuntimeError, match=r"no kernels for torch\.complex64"):
        CASE.in_voxkern(*CASE.operands(torch.complex64)[:3])


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match=r"backend must be one of .*'cudnn'"), voxkern.backend("cudnn"):
        pass


def test_choices_nest_end_with_their_block_and_stay_in_their_thread():
    with voxkern.testing.interpret(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(dispatch.current_choice).result() == "auto"
        with contextlib.suppress(KeyError), voxkern.backend("torch"):
            assert dispatch.resolve(dispatch.current_choice(), torch.empty(0), "op") is None
            raise KeyError
        assert dispatch.current_choice() == "triton@interpret:sm_90"
    assert dispatch.current_choice() == "auto"


def test_backward_keeps_the_back_end_in_another_thread_after_the_block(log):
    *leaves, grad_output = operands = CASE.operands(torch.float32)
    with kernels():
        output = CASE.in_voxkern(*(leaf.requires_grad_() for leaf in leaves))
    with ThreadPoolExecutor(1) as pool:
        gradients = pool.submit(torch.autograd.grad, output, leaves, grad_output).result()
    assert [": triton on " in message for message in log.messages] == [True] * 4
    assert_accurate(CASE, operands, [output.detach(), *gradients])


def test_backward_keeps_torch_inside_a_block_that_asks_for_kernels():
    leaves = [leaf.requires_grad_() for leaf in CASE.operands(torch.float32, device="cpu")[:3]]
    output = CASE.in_voxkern(*leaves)
    with voxkern.testing.compile_for("sm_90") as launched:
        output.sum().backward()
    assert not launched


@pytest.mark.parametrize(
    ("hip", "properties", "arch", "runs"),
    [
        (None, {"major": 9, "minor": 0}, "sm_90", True),
        (None, {"major": 12, "minor": 0}, "sm_120", True),
        (None, {"major": 7, "minor": 5}, "sm_75", False),
        ("7.0", {"gcnArchName": "gfx942:sramecc+:xnack-"}, "gfx942", True),
        ("7.0", {"gcnArchName": "gfx1100"}, "gfx1100", False),
    ],
)
def test_choices_for_described_gpus(hip, properties, arch, runs, monkeypatch):
    shared_memory = {"shared_memory_per_block" if hip else "shared_memory_per_block_optin": 65536}
    described = SimpleNamespace(name="A GPU", multi_processor_count=7, **shared_memory, **properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: described)
    monkeypatch.setattr(torch.cuda, "device", guard := mock.Mock())
    for cached in "describe", "why_no_kernels", "target_of":
        monkeypatch.setattr(device, cached, getattr(device, cached).__wrapped__)
    half, double = (
        SimpleNamespace(device=torch.device("cuda:3"), dtype=d) for d in (torch.half, torch.double)
    )

    assert dispatch.resolve("torch", half, "op") is dispatch.resolve("auto", double, "op") is None
    if runs:
        target = dispatch.resolve("auto", half, "op")
        assert (
            target.gpu == dispatch.resolve("triton", double, "op").gpu == device.Gpu("A GPU", arch, 7, 65536)
        )
        for current in 3, 0:  # only another current device needs the guard
            monkeypatch.setattr(torch.cuda, "current_device", mock.Mock(return_value=current))
            target.launching()
        guard.assert_called_once_with(half.device)
    else:
        assert dispatch.resolve("auto", half, "op") is None
        with pytest.raises(RuntimeError, match=f"cuda:3 is {arch}"):
            dispatch.resolve("triton", half, "op")


def test_import_loads_neither_triton_nor_cuda():
    code = "import sys, torch, voxkern; print('triton' in sys.modules, torch.cuda.is_initialized())"
    assert python("-c", code, check=True).stdout == "False False\n"


def test_the_cpu_path_needs_no_triton():
    code = """
import sys
sys.modules["triton"] = None
import torch, voxkern
module = voxkern.nn.Conv3d(1, 1, 3, padding=1, bias=False)
torch.nn.init.ones_(module.weight)
output = module(torch.ones(1, 2, 2, 2))
output.sum().backward()
print(output.sum().item(), module.weight.grad.sum().item())
for block in voxkern.backend("triton"), voxkern.testing.interpret():
    try:
        with block:
            module(output)
    except RuntimeError as error:
        print(error)
"""
    assert python("-c", code, check=True).stdout.splitlines() == [
        "64.0 64.0",
        *["the Triton back end was required, but Triton is not installed"] * 2,
    ]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("torch", "torch auto"),
        (" Triton\r", "triton auto"),
        ("", "auto auto"),
        ("cudnn", "VOXKERN_BACKEND must be one of ('auto', 'triton', 'torch'), but is 'cudnn'"),
    ],
)
def test_the_environment_sets_every_threads_default_and_a_block_overrules_it(value, expected, monkeypatch):
    monkeypatch.setenv("VOXKERN_BACKEND", value)
    fresh = runpy.run_path(dispatch.__file__)
    try:
        with ThreadPoolExecutor(1) as pool:
            default = pool.submit(fresh["current_choice"]).result()
        with fresh["backend"]("auto"):
            found = f"{default} {fresh['current_choice']()}"
    except ValueError as error:
        found = str(error)
    assert found == expected


def test_a_triton_that_cannot_be_imported_leaves_a_gpu_to_torch(monkeypatch):
    monkeypatch.setattr(device, "describe", lambda _: device.Gpu("A GPU", "sm_90", 7, 65536))
    broken = mock.Mock(side_effect=ImportError("GLIBCXX_3.4.30 not found"))
    with (
        mock.patch.object(importlib, "import_module", broken),
        pytest.warns(UserWarning, match="GLIBCXX.*Reinstall"),
    ):
        assert "cannot be imported" in device.why_no_kernels.__wrapped__(torch.device("cuda"))
