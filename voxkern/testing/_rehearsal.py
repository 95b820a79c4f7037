"""A stand-in GPU for rehearsing the tuner, made of the compiler, the interpreter and a given timer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from voxkern.runtime import dispatch
from voxkern.runtime.device import InterpretedGpu, Target
from voxkern.testing import _GPUS, _compiler, _interpreter

GPU = replace(InterpretedGpu(**vars(_GPUS["sm_90"])), name="Rehearsal")  # No real GPU will read its file.


@contextlib.contextmanager
def rehearse(time_us: Callable[[Callable[[], object]], float]) -> Iterator[Target]:
    compiling = functools.partial(_compiler.compiling, GPU)
    target = Target(GPU, torch.device("cpu"), _interpreter.interpreting, compiling, time_us)
    with dispatch.stand_in("rehearsal", target), dispatch.backend("auto"):
        yield target
