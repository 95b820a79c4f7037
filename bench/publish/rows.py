"""The rows of a GPU's results file, and what each can be said to beat."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

CUDA_GRAPHS = "-cuda-graphs"  # ends the name of a variant that ran with them
TORCH_VARIANTS = ("eager", "compiled", "compiled-channels-last", "diagonal-sum")


class SpeedUp(NamedTuple):
    ratio: float
    over: str  # the torch variant, with a remark if no compiled one was timed

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x over {self.over}"


@dataclass(frozen=True)
class Row:
    name: str
    fields: dict[str, Any]  # as in the file, where any of them may be absent

    def figures(self, field: str = "ms") -> dict[str, float]:
        """One figure for each variant that has it."""
        return {variant: figure for variant, figure in (self.fields.get(field) or {}).items() if figure}

    def peers(self, variant: str) -> dict[str, float]:
        """The times of torch's variants. Those with CUDA graphs count only if `variant` has them too."""
        suffix = CUDA_GRAPHS if variant.endswith(CUDA_GRAPHS) else ""
        return {
            name: ms for name, ms in self.figures().items() if name.removesuffix(suffix) in TORCH_VARIANTS
        }

    def speed_up(self, variant: str = "voxkern") -> SpeedUp | None:
        """Compare a variant with the fastest of its peers."""
        ms, peers = self.figures(), self.peers(variant)
        if variant not in ms or not peers:
            return None
        best = min(peers, key=ms.__getitem__)
        has_compiled = any(name.startswith("compiled") for name in peers)
        return SpeedUp(ms[best] / ms[variant], best if has_compiled else f"{best} (compiled not timed)")

    @property
    def provenance(self) -> str:
        """Sentences that say what was measured, and how."""
        versions = {"commit": "Commit", "torch": "torch", "triton": "Triton"}
        known = ", ".join(
            f"{title} {self.fields.get(field) or 'unknown'}" for field, title in versions.items()
        )
        return " ".join(filter(None, [f"{known}.", self.fields.get("method"), self.fields.get("note")]))


class Results(NamedTuple):
    gpu: str
    models: list[Row]
    layers: list[Row]


def load(folder: Path) -> list[Results]:
    """Read every GPU's file. Raises ValueError, which names the file, if one holds something else."""
    loaded = []
    for path in sorted(folder.glob("*.json")):
        try:
            saved = json.loads(path.read_bytes())
            models, layers = (
                [Row(name, dict(fields)) for name, fields in saved.get(kind, {}).items()]
                for kind in ("models", "layers")
            )
            loaded.append(Results(saved["gpu"], models, layers))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a results file ({error!r})") from error
    if not loaded:
        raise ValueError(f"{folder} holds no results file")
    return loaded
