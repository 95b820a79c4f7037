"""One chart of every speed-up, on a log axis, so that half as fast is as long as twice as fast."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator
from PIL import Image, PngImagePlugin

from bench.chart import LOSS, WIN
from bench.publish.rows import Results, Row

# For each panel's title, its bars: a row's name, its speed-up, and what that is over.
Panels = dict[str, list[tuple[str, float, str]]]

_METADATA_KEY = "Description"


def panels_of(all_results: Sequence[Results]) -> Panels:
    return {
        f"{results.gpu}: {kind}": bars
        for results in all_results
        for kind, rows in (("models", results.models), ("layers", results.layers))
        if (bars := _bars(rows))
    }


def _bars(rows: Sequence[Row]) -> list[tuple[str, float, str]]:
    bars = [
        (row.name + " *" * bool(row.fields.get("method")), round(speed_up.ratio, 4), str(speed_up))
        for row in rows
        if (speed_up := row.speed_up())
    ]
    return sorted(bars, key=lambda bar: -bar[1])


def is_current(path: Path, panels: Panels) -> bool:
    """Whether the image shows these figures. Its pixels vary with matplotlib, so its metadata holds them."""
    if not path.exists():
        return False
    with Image.open(path) as image:
        return bool(image.info.get(_METADATA_KEY) == json.dumps(panels))


def save(path: Path, panels: Panels) -> None:
    counts = [len(bars) for bars in panels.values()]
    ratios = [1.0, *(ratio for bars in panels.values() for _, ratio, _ in bars)]
    figure = Figure(figsize=(8, 0.7 + 0.6 * len(counts) + 0.19 * sum(counts)), layout="constrained")
    grid = figure.add_gridspec(len(counts) or 1, height_ratios=counts or None)
    least, most = min(ratios) / 1.3, max(ratios)
    for index, (title, bars) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[index])
        for place, (_, ratio, label) in enumerate(bars):
            axes.barh(place, ratio - 1, left=1, color=WIN if ratio >= 1 else LOSS)
            axes.text(max(ratio, 1), place, f" {label}", va="center", size=8)
        axes.set_xscale("log", base=2)
        # The right of the axis is left free for the longest bar's label.
        axes.set(xlim=(least, most * (most / least) ** 0.8), ylim=(len(bars) - 0.4, -0.6))
        axes.set_title(title, size=10)
        axes.set_yticks(range(len(bars)), [name for name, _, _ in bars], size=8)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.axvline(1, color="black", linewidth=0.8)
    caption = "voxkern's speed-up over the fastest torch variant that was timed, without CUDA graphs"
    if any(name.endswith("*") for bars in panels.values() for name, _, _ in bars):
        caption += "\n* The results file gives this row's own method"
    figure.supxlabel(caption, size=9)
    figure.savefig(drawn := io.BytesIO(), dpi=90, format="png")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(_METADATA_KEY, json.dumps(panels))
    # Every version of the image stays in git, and a palette makes it much smaller.
    Image.open(drawn).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(
        path, pnginfo=metadata, optimize=True
    )
