"""The steps that check the kernels' results."""

import functools
from collections.abc import Iterator, Sequence
from unittest import mock

import torch

import voxkern
from bench.on_gpu import precompile
from bench.on_gpu.step import Job, Run, Step, StepFailedError
from voxkern.runtime import dispatch, launch
from voxkern.runtime.device import Target
from voxkern.runtime.settings import fastest_cudnn
from voxkern.tuning import tables
from voxkern.workloads.checks import Check

_CHECKS_IN_A_JOB = 6  # a job's imports take about as long as one check's kernels


def check_steps(checks: Sequence[Check]) -> list[Step]:
    steps = []
    for start in range(0, len(checks), _CHECKS_IN_A_JOB):
        batch = checks[start : start + _CHECKS_IN_A_JOB]
        job = Job(f"checks from {batch[0].name}", functools.partial(_compile, batch))
        steps += [Step(f"check {check.name}", functools.partial(_check, check), [job]) for check in batch]
    return steps


def _compile(checks: Sequence[Check], run: Run, target: Target) -> str:
    on_cpu = target._replace(
        device=torch.device("cpu"), launching=target.compiling, time_us=None, can_bind=False
    )
    with dispatch.stand_in("precompile", on_cpu):
        return precompile.compile_kernels([functools.partial(check.run, on_cpu) for check in checks], target)


def _check(check: Check, run: Run, target: Target) -> str:
    shares = check.run(target)
    found = ", ".join(f"{name} {share:.2f}" for name, share in shares.items()) + " of the bound"
    if not all(share <= 1 for share in shares.values()):
        raise StepFailedError(found)
    return found


def _trials(run: Run, target: Target) -> str:
    """An untuned model's first step under `cudnn.benchmark`, where a wrong result or a fallback warns."""
    model = torch.nn.Sequential(voxkern.nn.Conv3d(8, 8, (1, 1, 3)), voxkern.nn.MaxPool3d(2))
    volume = torch.randn(1, 8, 2, 4, 10, dtype=torch.float16, device=target.device, requires_grad=True)
    tables.reload()  # forgets the trials of earlier steps
    findings = tables.findings_for(target.gpu)
    with fastest_cudnn(), voxkern.backend("auto"):
        model.to(target.device, volume.dtype)(volume).sum().backward()
    if findings.unusable or not findings.torch_won:
        raise StepFailedError("a pass fell back to torch, or none was tried; see log.txt")
    return f"torch won {sum(findings.torch_won.values())} of {len(findings.torch_won)}"


def _bound_plans(run: Run, target: Target) -> str:
    """Check that bound plans give the first call's bits: plainly, on another stream and in a CUDA graph."""
    shapes = (1, 8, 2, 4, 8), (8, 8, 1, 1, 3)
    operands = [torch.randn(shape, device=target.device).half().requires_grad_() for shape in shapes]

    def step() -> list[torch.Tensor]:
        output = voxkern.instance_norm(voxkern.conv3d(operands[0], operands[1]), activation="relu")
        return [output.detach(), *torch.autograd.grad(output, operands, output.detach())]

    def repeat() -> Iterator[tuple[str, list[torch.Tensor]]]:
        yield "the second call", step()
        if target.device.type == "cuda":
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                on_stream = step()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # It synchronises first.
                captured = step()
            graph.replay()
            yield from [("another stream", on_stream), ("a CUDA graph", captured)]

    with voxkern.backend("triton"):
        first = step()
        with mock.patch.object(launch, "start", wraps=launch.start) as ordinary_launch:
            wrong = [name for name, results in repeat() if not all(map(torch.equal, results, first))]
    if wrong:
        raise StepFailedError(f"results differ from the first call's in {', '.join(wrong)}")
    if target.can_bind and ordinary_launch.called:
        raise StepFailedError("the plans were not bound, so this Triton's launcher must have changed")
    return "the same bits"


class _ChunksOnTwoStreams(torch.nn.Module):
    """It reads a weight twice, and then a result on another stream, which a fused call does its own way."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = torch.nn.Conv3d(8, 8, (1, 1, 3)), torch.nn.GroupNorm(2, 8)

    def forward(self, volume: torch.Tensor) -> list[torch.Tensor]:
        hidden = self.norm(volume).relu()
        hidden = torch.cat([self.conv(frame) for frame in hidden.split(1, 2)], 2)
        module = torch.get_device_module(volume.device)
        main, side = module.current_stream(), module.Stream()
        side.wait_stream(main)
        with module.stream(side):
            read = hidden.sin()
        main.wait_stream(side)
        return [hidden, read]


@torch.no_grad()
def _fused_call(run: Run, target: Target) -> str:
    """Check a fused call's values and strides against eager's, on its first run and with bound plans."""
    model = _ChunksOnTwoStreams().to(target.device, torch.float16)
    volume = torch.randn(1, 8, 2, 4, 8, dtype=torch.float16, device=target.device)
    expected = model(volume)
    voxkern.patch(model, fuse=True)
    with voxkern.backend("triton"):
        for _ in range(2):
            for ours, eagers in zip(model(volume), expected, strict=True):
                if ours.stride()[1:] != eagers.stride()[1:] or not torch.allclose(ours, eagers, atol=1e-2):
                    raise StepFailedError("a result's values or strides differ from eager's")
    return "eager's values and strides"


FUSED_CALL_STEP = Step("check a fused call", _fused_call)
BOUND_PLANS_STEP = Step("check bound plans", _bound_plans)
TRIALS_STEP = Step("check trials", _trials)
