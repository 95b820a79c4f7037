"""Speed-ups as bars on a log axis, so that half as fast is as long as twice as fast."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from bench.suite_run import Run

TITLES = {"voxkern-triton": "Triton forced", "voxkern": "As dispatched"}
WIN, LOSS = "#0072b2", "#d55e00"


def save_chart(run: Run, path: Path) -> None:
    figure = Figure(figsize=(6 + 3 * len(run.ours), 1.6 + 0.26 * len(run.rows)), layout="constrained")
    ratios = [ratio for row in run.rows for variant in run.ours if (ratio := row.speed_up(variant))]
    reach = 1.6 * max([1.5, *ratios, *(1 / ratio for ratio in ratios)])
    panels = figure.subplots(1, max(len(run.ours), 1), sharey=True, squeeze=False)[0]
    for axes, variant in zip(panels, run.ours, strict=False):
        for place, row in enumerate(run.rows):
            ratio = row.speed_up(variant)
            if ratio is None:
                wrong = variant in row.variants and not row.variants[variant]["agrees"]
                axes.text(
                    1, place, " WRONG" if wrong else " not measured", va="center", color=LOSS, weight="bold"
                )
                continue
            axes.barh(place, ratio - 1, left=1, color=WIN if ratio >= 1 else LOSS)
            axes.text(
                ratio, place, f" {ratio:.2f} ", va="center", ha="left" if ratio >= 1 else "right", size=8
            )
        axes.set_xscale("log", base=2)
        axes.set(title=TITLES[variant], xlim=(1 / reach, reach), ylim=(len(run.rows) - 0.4, -0.6))
        axes.set_xlabel("slower  ←  speed-up over the fastest torch  →  faster")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}x"))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.axvline(1, color="black", linewidth=0.8)
    panels[0].set_yticks(range(len(run.rows)), [row.title for row in run.rows])
    figure.suptitle(run.caption, size=10)
    figure.savefig(path, dpi=110)
