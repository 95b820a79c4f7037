"""The Markdown that README.md and docs/benchmarks.md show of the results."""

import textwrap
from collections.abc import Iterable, Sequence

from bench.publish.rows import CUDA_GRAPHS, TORCH_VARIANTS, Results, Row
from bench.report import table

_HEADLINES = {"nnunet-train": "nnU-Net's training step", "wan-decode": "Wan 2.1's video decoder"}
_WAYS = {
    "voxkern": ", with the back end",
    "voxkern" + CUDA_GRAPHS: ", the back end in CUDA graphs",
    "fused": ", with `patch(fuse=True)`",
}
# The table of layers has these and every row that loses. The chart has them all.
_FEATURED_LAYERS = {
    *("nnunet-32", "nnunet-64-32", "nnunet-down", "nnunet-128", "odd-size", "mednext-k3", "wan-96"),
    *("wan-384", "coord-32", "coord-stem", "instance-norm", "mex-1x1", "mex-3x3", "similarity-l2"),
}


def headline(results: Results) -> str:
    """The README's table of the models that matter most, or nothing if the GPU timed none of them."""
    lines = []
    for row in results.models:
        ms = row.figures()
        for variant, way in _WAYS.items() if row.name in _HEADLINES else ():
            if variant != "voxkern" and variant not in ms:
                continue
            compiled = [ms[name] for name in row.peers(variant) if name.startswith("compiled")]
            title = _HEADLINES[row.name] + way
            times = map(_number, (ms.get("eager"), min(compiled, default=None), ms.get(variant)))
            lines.append([title, *times, _speed_up(row, variant)])
    headings = [f"{results.gpu}, ms", "Eager torch", "Best compiled torch", "voxkern", "Speed-up"]
    return table(headings, lines) if lines else ""


def report(results: Results) -> str:
    """A GPU's section of the benchmarks page."""
    layers = [row for row in results.layers if row.name.split()[0] in _FEATURED_LAYERS or _loses(row)]
    sources = list(dict.fromkeys(row.provenance for row in [*results.models, *layers]))
    parts = [f"### {results.gpu}"]
    if results.models:
        parts += [_models(results.models, sources), _peaks(results.models)]
    if layers:
        parts += [_layers(layers, sources), _summary(results.layers)]
    notes = (_wrapped(f"{number}. {source}", "   ") for number, source in enumerate(sources, start=1))
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def _models(rows: Sequence[Row], sources: list[str]) -> str:
    variants, lines = _columns(rows, "ms"), []
    for row in rows:
        for ours in _our_variants(row):
            suffix = ours.removeprefix("voxkern")
            times = (_number(row.figures().get(variant + suffix)) for variant in variants)
            title = f"`{row.name}`" + ", CUDA graphs" * bool(suffix)
            lines.append([title, *times, _speed_up(row, ours), sources.index(row.provenance) + 1])
    return table(["Model, ms", *variants, "voxkern's speed-up", "Note"], lines)


def _peaks(rows: Sequence[Row]) -> str:
    variants = _columns(rows, "peak_gb")
    lines = [
        [
            f"`{row.name}`",
            *(_number(row.figures("peak_gb").get(variant)) for variant in variants),
            _number(row.figures("first_step_s").get("voxkern")),
        ]
        for row in rows
        if row.figures("peak_gb") or row.figures("first_step_s")
    ]
    return table(["Model, peak GB", *variants, "voxkern's first step, s"], lines) if lines else ""


def _layers(rows: Sequence[Row], sources: list[str]) -> str:
    variants = _columns(rows, "ms")
    lines = (
        [
            f"`{row.name}`",
            *(_number(row.figures().get(variant)) for variant in variants),
            _speed_up(row),
            ", ".join(_slower_passes(row)),
            sources.index(row.provenance) + 1,
        ]
        for row in rows
    )
    return table(["Layer, ms", *variants, "Speed-up", "Passes that eager torch wins", "Note"], lines)


def _summary(layers: Sequence[Row]) -> str:
    compared = [row for row in layers if row.speed_up()]
    return (
        f"The file has {len(layers)} layers, {len(compared)} of them beside torch. "
        f"voxkern loses {sum(map(_loses, compared))} of those, and the table has every loss."
    )


def _our_variants(row: Row) -> list[str]:
    """The back end without CUDA graphs, and with them if that was timed."""
    with_graphs = "voxkern" + CUDA_GRAPHS
    return ["voxkern", with_graphs] if with_graphs in row.figures() else ["voxkern"]


def _columns(rows: Iterable[Row], field: str) -> list[str]:
    """The variants that some row has, with torch's first."""
    found = dict.fromkeys(name.removesuffix(CUDA_GRAPHS) for row in rows for name in row.figures(field))
    return [name for name in dict.fromkeys([*TORCH_VARIANTS, "patched", *found]) if name in found]


def _loses(row: Row) -> bool:
    speed_up = row.speed_up()
    return speed_up is not None and speed_up.ratio < 1


def _slower_passes(row: Row) -> list[str]:
    return [
        name.replace("_", " ")
        for name, times in (row.fields.get("passes") or {}).items()
        if times.get("torch_us") and times.get("voxkern_us") and times["torch_us"] < times["voxkern_us"]
    ]


def _speed_up(row: Row, variant: str = "voxkern") -> str:
    return str(row.speed_up(variant) or "")


def _number(figure: float | None) -> str:
    """Round to three significant digits, and add no trailing zeros that were not measured."""
    return "" if figure is None else f"{float(f'{figure:.3g}'):,g}"


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)
