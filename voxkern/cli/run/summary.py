"""The line that `voxkern run` ends with, from the entries of its journal."""

from collections.abc import Sequence
from typing import Any


def summarise(entries: Sequence[dict[str, Any]], has_failed: bool = False) -> str:
    latest = {entry["event"]: entry for entry in entries}
    if graphs := [entry for entry in entries if entry["event"] == "graph"]:
        sentences = _what_was_compiled(graphs)
    elif has_failed:
        sentences = [
            "compiled nothing. The program failed or was stopped before torch.compile finished a graph."
        ]
    else:
        sentences = ["compiled nothing.", *_why_nothing(latest)]
    if missing := latest.get("unavailable"):
        sentences.append(
            f"{missing['python']} cannot load voxkern ({missing['error']}), so it kept torch's back end. "
            "Install this version of voxkern in that environment."
        )
    if named := latest.get("named"):
        sentences.append(f"The program chose the back end {named['backend']} itself, which was kept.")
    return " ".join(" ".join(sentences).split())


def _what_was_compiled(graphs: Sequence[dict[str, Any]]) -> list[str]:
    devices = " and ".join(sorted({graph["device"] for graph in graphs}))
    sentences = [f"compiled {_counted(len(graphs), 'graph')} on {devices}."]
    served = [graph for graph in graphs if not graph["why_left"]]
    if rewritten := [graph for graph in served if graph["convolutions"]]:
        taken, total = map(sum, zip(*(graph["convolutions"] for graph in rewritten), strict=True))
        took = f"Its ops took {taken} of {_counted(total, 'convolution')}."
        sentences.append(took if total else "It found no convolution.")
    if cached := len(served) - len(rewritten):
        sentences.append(f"torch's cache held {_counted(cached, 'graph')} that voxkern rewrote earlier.")
    if any(graph["device"] == "cpu" for graph in served):
        sentences.append("On a CPU its ops run in torch, without the Triton kernels.")
    reasons = [graph["why_left"] for graph in graphs if graph["why_left"]]
    for reason in dict.fromkeys(reasons):
        sentences.append(f"It left {_counted(reasons.count(reason), 'graph')} to Inductor, since {reason}.")
    return sentences


def _why_nothing(latest: dict[str, Any]) -> list[str]:
    if "torch" not in latest:
        return ["It saw no Python import torch. The command must keep PYTHONPATH, and not use -I, -E or -S."]
    if "default" in latest:
        return ["torch.compile was called, but no graph was finished. TORCH_LOGS=dynamo shows why."]
    if "named" in latest or "unavailable" in latest:
        return []
    return [
        "The program never called torch.compile. "
        "Turn on its option for that, unless it already calls voxkern.patch, which needs no compiler."
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
