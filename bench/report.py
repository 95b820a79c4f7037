"""Turn a saved benchmark run into report.md and report.png, and compare it with an earlier run."""

import argparse
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench.chart import TITLES, save_chart
from bench.suite_run import CONV2D, OURS, PEERS, Row, Run, load


def write_report(run: Run, folder: Path, earlier: Run | None = None) -> Path:
    machine = run.machine
    versions = ", ".join(
        f"{name} {machine[name]}" for name in ("voxkern", "torch", "triton", "python") if machine[name]
    )
    sections = [
        "# voxkern benchmarks",
        f"**{run.caption}.** {versions}.",
        "A speed-up is the median time of the fastest torch variant over ours. "
        "`torch-diagonal` is a conv2d of every frame, then the diagonal sum.",
        "![Speed-up of each row](report.png)",
        "## Geometric means",
        _summary(run),
        "## Losses and wrong results",
        _losses(run),
        "## Times, in microseconds",
        _times(run),
        *_beside_conv2d(run),
        "## Rates and memory",
        _ceilings(run),
        _rates(run),
    ]
    if earlier is not None:
        sections += ["## Against the earlier run", *_comparison(run, earlier)]
    folder.mkdir(parents=True, exist_ok=True)
    save_chart(run, folder / "report.png")
    (folder / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return folder / "report.md"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "/") for cell in line) + " |" for line in lines)


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x, slower**"


def _time(variant: dict[str, Any] | None) -> str:
    if variant is None:
        return "-"
    graph = f" (graph {variant['graph_seconds'] * 1e6:,.1f})" if variant["graph_seconds"] else ""
    return f"{variant['seconds'] * 1e6:,.1f}{graph}" if variant["agrees"] else "**WRONG**"


def _summary(run: Run) -> str:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in run.rows:
        groups.setdefault((row.group, row.layout), []).append(row)

    def mean(rows: list[Row], variant: str) -> str:
        ratios = [ratio for row in rows if (ratio := row.speed_up(variant))]
        part = f" ({len(ratios)} of {len(rows)} rows)" if len(ratios) < len(rows) else ""
        return _ratio(statistics.geometric_mean(ratios) if ratios else None) + part

    return table(
        ["Group", "Layout", "Rows", *map(TITLES.__getitem__, run.ours)],
        (
            [*names, len(rows), *(mean(rows, variant) for variant in run.ours)]
            for names, rows in groups.items()
        ),
    )


def _losses(run: Run) -> str:
    wrong = [
        [row.title, name, "**WRONG**"]
        for row in run.rows
        for name, found in row.variants.items()
        if not found["agrees"]
    ]
    slower = sorted(
        (ratio, row.title, name)
        for row in run.rows
        for name in run.ours
        if (ratio := row.speed_up(name)) and ratio < 1
    )
    rows = wrong + [[title, name, _ratio(ratio)] for ratio, title, name in slower]
    return table(["Row", "Variant", "Result"], rows) if rows else "None."


def _times(run: Run) -> str:
    def cells(row: Row) -> list[str]:
        facts = next(iter(row.variants.values()))
        shape = "x".join(map(str, facts["input"]))
        problem = f"{shape}, {facts['dtype']}, {'train' if facts['train'] else 'forward'}"
        times = (_time(row.variants.get(name)) for name in (*PEERS, *run.ours))
        return [row.title, problem, *times, *(_ratio(row.speed_up(name)) for name in run.ours)]

    return table(
        ["Row", "Input", *PEERS, *run.ours, *map(TITLES.__getitem__, run.ours)], map(cells, run.rows)
    )


def _beside_conv2d(run: Run) -> list[str]:
    def cells(row: Row) -> list[str]:
        conv = row.variants[CONV2D]
        ours = (row.variants.get(name) for name in run.ours)
        ratios = (f"{one['seconds'] / conv['seconds']:.2f}" if one and one["agrees"] else "-" for one in ours)
        return [row.title, _time(conv), *ratios]

    rows = [cells(row) for row in run.rows if CONV2D in row.variants]
    headings = ["Row", "conv2d, us", *(f"{name} / conv2d" for name in run.ours)]
    return ["## Beside a conv2d of the same shape and precision", table(headings, rows)] if rows else []


def _ceilings(run: Run) -> str:
    by_dtype = {found["dtype"]: found for row in run.rows for found in row.variants.values()}
    products = ", ".join(
        f"{found['ceiling_tflops']:,.3g} TFLOP/s in {dtype}" for dtype, found in by_dtype.items()
    )
    copy = next(iter(by_dtype.values()))["ceiling_gbps"]
    return f"Ceilings on this machine: a matrix product, {products}; a copy, {copy:,.0f} GB/s."


def _rates(run: Run) -> str:
    def cells(row: Row, name: str) -> list[str]:
        found = row.variants[name]
        rate = (
            f"{found['tflops']:,.3g} TFLOP/s"
            if found["bound_by"] == "compute"
            else f"{found['gbps']:,.1f} GB/s"
        )
        return [
            row.title,
            name,
            rate,
            f"{found['share_of_ceiling']:.0%}",
            f"{found['peak_bytes'] / 2**20:,.1f}",
        ]

    rows = (cells(row, name) for row in run.rows for name in (row.peer, *OURS) if name in row.variants)
    return table(["Row", "Variant", "Rate", "Share of ceiling", "Peak MiB"], rows)


def _comparison(run: Run, earlier: Run) -> list[str]:
    notes = (
        [] if earlier.caption == run.caption else [f"**The machines differ.** Earlier: {earlier.caption}."]
    )
    now, before = (
        {(row.title, name): found for row in each.rows for name, found in row.variants.items()}
        for each in (run, earlier)
    )
    rows = []
    for key in dict.fromkeys([*now, *before]):
        new, old = now.get(key), before.get(key)
        comparable = (
            new
            and old
            and new["agrees"]
            and old["agrees"]
            and all(new[f] == old[f] for f in ("input", "dtype"))
        )
        rows.append(
            [
                *key,
                _time(old),
                _time(new),
                _ratio(old["seconds"] / new["seconds"] if new and old and comparable else None),
            ]
        )
    return [*notes, table(["Row", "Variant", "Earlier, us", "Now, us", "Speed-up"], rows)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("run", type=Path, help="the file that --benchmark-json saved")
    parser.add_argument("--against", type=Path, metavar="EARLIER", help="another such file, to compare with")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: the run's folder")
    arguments = parser.parse_args()
    try:
        run, earlier = load(arguments.run), load(arguments.against) if arguments.against else None
        print(write_report(run, arguments.out or arguments.run.parent, earlier))
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
