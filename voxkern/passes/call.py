"""Runs the passes of one call of an op, each in its kernels or else in torch."""

import marshal
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from voxkern.runtime import dispatch, replay
from voxkern.runtime.failures import BuildError
from voxkern.runtime.settings import uses_tf32, without_autocast
from voxkern.tuning import lookup
from voxkern.tuning.interface import Operands, Pass


class Call:
    """An op writes `call.replay() or call.run(passes)`, so that a repeated call does not even build them.

    Both give a list of results for each pass. `arguments` are plain values: all that the passes depend on,
    apart from their operands.
    """

    def __init__(
        self, title: str, operands: Operands, backend: str, *arguments: Any, float64_kernels: bool = False
    ) -> None:
        self.target = target = dispatch.resolve(backend, operands[0], title, float64_kernels=float64_kernels)
        self._operands, self._allows_torch = operands, not dispatch.requires_triton(backend)
        # It is read once, since a trial in another thread may change it for a moment.
        self.tf32 = target is not None and uses_tf32(operands[0].dtype, target.gpu)
        self._key: Hashable = None
        if target and (circumstances := lookup.circumstances(target)):
            choices = title, backend, marshal.dumps(arguments, 2), self.tf32
            self._key = replay.key_of((choices, target.device, circumstances), operands)

    def replay(self) -> list[list[Tensor]] | None:
        """If an earlier call like this one ran wholly in the kernels."""
        recording = replay.find(self._key)
        if not (recording and self.target and all(recording.results)):
            return None
        with self.target.launching():
            return recording.replay(self._operands)

    def run(self, passes: Sequence[Pass]) -> list[list[Tensor]]:
        """The passes are of one class, and the first operand has the batch."""
        operands, device = self._operands, self._operands[0].device
        if operands[0].shape[0] == 0:
            return [[result.zero_() for result in one.new_results(device)] for one in passes]
        if self.target and self.target.list_passes:
            self.target.list_passes(passes, operands)
            return [one.new_results(device) for one in passes]
        with without_autocast(device):
            found = self._in_kernels(passes)
            left = [one for one, results in zip(passes, found, strict=True) if not results]
            from_torch = iter(left[0].run_torch(left, operands) if left else [])
        return [results or next(from_torch) for results in found]

    def _in_kernels(self, passes: Sequence[Pass]) -> list[list[Tensor]]:
        """A pass that is left to torch has no results."""
        target, operands, allows_torch = self.target, self._operands, self._allows_torch
        if target is None:
            return [[] for _ in passes]
        with target.launching():
            if recording := replay.find(self._key):
                return recording.replay(operands)
            lookup.compile_if_new(passes, operands, target, allows_torch)
            for one in passes:  # all of them first, since one's verdict can bind the others
                lookup.measure_if_asked(one, operands, target, allows_torch)
            while True:  # each failure rules out one config
                shared: dict[str, Any] = {}
                try:
                    with replay.recording(self._key, operands) as found:
                        for one in passes:
                            config = lookup.choose(one, target.gpu, allows_torch)
                            found.append([] if config is None else one.run(config, operands, shared))
                    return found
                except BuildError as failure:
                    lookup.note_failure(one, failure, target, allows_torch)
