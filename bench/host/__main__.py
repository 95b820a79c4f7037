"""The meter's commands. Each prints a Markdown table."""

import copy
import functools
import os
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
import triton
import typer

import voxkern
from bench.autoencoders import AUTOENCODERS
from bench.host.calls import public_calls
from bench.host.null_gpu import in_bare_launches, null_gpu, without_data
from bench.unet import PlainConvUNet
from voxkern.graph.backend import compile_graph

app = typer.Typer(add_completion=False, help="Measure the host's time with no GPU, on Linux.")


def _training_step(model: Any, length: int) -> Callable[[], None]:
    """Return the forward and backward passes under float16 autocast, with no loss or optimiser."""
    volume, parameters = torch.empty(2, 1, length, length, length), list(model.parameters())
    gradients: list[torch.Tensor] = []

    def step() -> None:
        with torch.autocast("cpu", torch.float16):
            outputs = model(volume)
        gradients[:] = gradients or map(torch.empty_like, outputs)
        torch.autograd.backward(outputs, gradients)
        for parameter in parameters:
            parameter.grad = None

    return step


def _print_table(headings: list[str], rows: list[list[str]], unit: float | None = None) -> None:
    for row in headings, ["---"] * len(headings), *rows:
        print(f"| {' | '.join(row)} |")
    launch = f" A bare launch took {unit * 1e6:.1f} us." if unit else ""
    print(f"\ntorch {torch.__version__}, Triton {triton.__version__}.{launch}")


@app.command()
def step(length: int = 128, rounds: int = 30) -> None:
    """Time nnU-Net's training step on two volumes of LENGTH cubed."""
    with null_gpu() as launches:
        voxkern.patch(patched := PlainConvUNet(), channels_last=True)
        steps = {"`patch(channels_last=True)`": _training_step(patched, length)}
        with without_data():
            steps["`patch(channels_last=True)`"]()
        for title, dynamic in ("The back end", False), ("The back end, with dynamic shapes", True):
            steps[title] = _training_step(
                torch.compile(PlainConvUNet(), backend=functools.partial(compile_graph), dynamic=dynamic),
                length,
            )
            steps[title]()  # Tracing needs torch's real ops.
        times, unit = in_bare_launches(list(steps.values()), rounds)
        rows = []
        for (title, run), bare_launches in zip(steps.items(), times, strict=True):
            launches.value = 0
            with without_data():
                run()
            rows.append(
                [title, str(launches.value), f"{bare_launches:,.0f}", f"{bare_launches * unit * 1e3:.1f}"]
            )
    _print_table(["Way in", "Launches", "Bare launches' time", "ms"], rows, unit)


@app.command()
@torch.no_grad()
def fused(rounds: int = 10) -> None:
    """Time Wan 2.1's decoder and nnU-Net's inference, fused and layer by layer."""
    rows = []
    with null_gpu() as launches:
        for title, (call, shapes, chunks) in _inference_cases().items():
            first_calls = []
            with without_data():
                for shape in shapes:
                    step = functools.partial(call, torch.empty(shape, dtype=torch.bfloat16))
                    first_calls.append(f"{timeit.timeit(step, number=1):.1f}")
                launches.value = 0
                step()
            count = launches.value
            (bare_launches,), unit = in_bare_launches([step], rounds)
            each = [f"{count / chunks:.0f}", f"{bare_launches / chunks:,.0f}"]
            rows.append([title, *each, f"{bare_launches / chunks * unit * 1e3:.1f}", *first_calls])
    headings = ["Launches", "Bare launches' time", "ms", "First call, s", "At a new size, s"]
    _print_table(["Call", *headings], rows, unit)


def _inference_cases() -> dict[str, tuple[Callable[..., Any], list[tuple[int, ...]], int]]:
    """Return {title: (call, its input's shape at first and at last, its chunks)}."""
    wan, unet = AUTOENCODERS["Wan 2.1"], PlainConvUNet().eval()
    models = [wan.hollow(), unet, copy.deepcopy(unet)]
    for model, fuse in zip(models, [True, True, False], strict=True):
        voxkern.patch(model, channels_last=True, fuse=fuse)
    latents = [(*wan.latent[:3], 104, 60), wan.latent]
    volumes: list[tuple[int, ...]] = [(1, 1, 96, 160, 160), (1, 1, 128, 128, 128)]
    autocast = torch.autocast("cpu", torch.float16)
    return {
        "Wan 2.1, for each chunk": (models[0].decode, latents, wan.latent[2]),
        "nnU-Net": (autocast(models[1]), volumes, 1),
        "nnU-Net, with `channels_last=True` alone": (autocast(models[2]), volumes, 1),
    }


@app.command()
def ops(small: int = 8, large: int = 96, rounds: int = 30) -> None:
    """Time a repeated eager call of each public op, on inputs of two lengths."""

    def train(call: Callable[[], torch.Tensor]) -> None:
        if (output := call()).requires_grad:  # Labels have no backward pass.
            torch.autograd.backward(output, torch.empty_like(output))

    rows = []
    with null_gpu():
        by_size = public_calls(small), public_calls(large)
        for name in by_size[0]:
            steps = [torch.no_grad()(calls[name]) for calls in by_size]
            steps += [functools.partial(train, calls[name]) for calls in by_size]
            times, unit = in_bare_launches(steps, rounds)
            rows.append([f"`{name}`", *(f"{bare_launches:.1f}" for bare_launches in times)])
    _print_table(["Op", "Forward, small", "Large", "With backward, small", "Large"], rows, unit)


@app.command()
def first_step(length: int = 128) -> None:
    """Time the back end's first step. TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR name the caches to use."""

    def clocks() -> list[float]:
        return [time.perf_counter(), time.process_time() + sum(os.times()[2:4]), time.thread_time()]

    with null_gpu():
        run = _training_step(torch.compile(PlainConvUNet(), backend=compile_graph, dynamic=False), length)
        before = clocks()
        run()
        seconds = [f"{end - start:.1f}" for start, end in zip(before, clocks(), strict=True)]
    _print_table(["By the clock, s", "Processor, with children", "This thread"], [seconds])


if __name__ == "__main__":
    torch.set_num_threads(1)
    app()
