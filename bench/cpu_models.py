"""Whole models on a CPU, beside eager and compiled torch: `python -m bench.cpu_models`."""

import argparse
import copy
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bench.alternating import best_seconds
from bench.models import MODELS, Model, nnunet

_WIDTHS, _PATCH = (32, 64, 128, 256), (1, 1, 48, 64, 64)
_REDUCED = {
    "PlainConvUNet": Model(partial(nnunet, _WIDTHS), _PATCH),
    "ResidualEncoderUNet": Model(partial(nnunet, _WIDTHS, residual=True), _PATCH),
    **{name: MODELS[name]._replace(shape=_PATCH) for name in ("SegResNet", "MedNeXt", "UNet")},
    "SwinUNETR": MODELS["SwinUNETR"]._replace(shape=(1, 1, 32, 64, 64)),
    "ResNet-18": MODELS["ResNet-18"]._replace(shape=(2, 3, 16, 112, 112)),
}


def _step(model: nn.Module, input: Tensor) -> None:
    with torch.set_grad_enabled(model.training):
        outputs = tree_leaves(model(input))
    if model.training:
        model.zero_grad()
        torch.stack([one.square().mean() for one in outputs]).sum().backward()


def _figures(model: Model, trains: bool, beside_compiled: bool) -> str:
    torch.compiler.reset()
    eager, input = model.make().train(trains), torch.randn(model.shape)
    variants = [("voxkern", torch.preserve_format)]
    if beside_compiled:
        variants += [("inductor", torch.preserve_format), ("inductor", torch.channels_last_3d)]
    steps = [partial(_step, eager, input)]
    for backend, memory_format in variants:
        own = copy.deepcopy(eager).to(memory_format=memory_format)  # type: ignore[call-overload]
        own.compile(backend=backend)
        steps.append(partial(_step, own, input.to(memory_format=memory_format)))
    theirs, ours, *compiled = best_seconds(*steps, rounds=15 if beside_compiled else 7)
    beside = "".join(f"; compiled {1e3 * one:,.0f}, {one / ours:.2f}x" for one in compiled)
    return f"{1e3 * theirs:,.0f} → {1e3 * ours:,.0f}, {theirs / ours:.2f}x{beside}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=list(_REDUCED), help="default: all")
    parser.add_argument("--compiled", action="store_true", help="time Inductor too, in both formats")
    options = parser.parse_args()
    print("| Eager → back end | Input | Inference, ms | Training, ms |")
    for name in options.model or _REDUCED:
        cells = [_figures(_REDUCED[name], trains, options.compiled) for trains in (False, True)]
        print(f"| {name} | {'x'.join(map(str, _REDUCED[name].shape))} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
