"""Tables and a chart, from the JSON files of `python -m benchmarks`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks.results import OURS, Results, Row, comparison, ratios

CHARTED = ("engine", "query", "indexing", "bm25", "dense")  # the sections that have peers
AHEAD, BEHIND = "#2a6fb0", "#d1662b"


def chart(runs: Sequence[Results], file: Path) -> None:
    """A bar for each rival in each case, from parity to how many times faster we are."""
    panels: dict[str, dict[Row, float]] = {}
    for run in runs:
        if bars := ratios([row for name in CHARTED for row in run.sections.get(name, [])]):
            panels.setdefault(run.title, {}).update(bars)  # runs on one corpus share a panel
    if not panels:
        raise SystemExit(f"there is nothing to chart; run one of {', '.join(CHARTED)} with a peer")
    heights = [len(bars) + 1 for bars in panels.values()]
    drawing = Figure((9, 0.6 + 0.4 * len(panels) + 0.2 * sum(heights)), layout="constrained")
    grid = drawing.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)
    for axes, (title, bars) in zip(grid.flat, panels.items(), strict=True):
        drawn = axes.barh(
            [f"{row.case} \N{MIDDLE DOT} {row.system}" for row in bars],
            [ratio - 1 for ratio in bars.values()],
            left=1,
            color=[AHEAD if ratio >= 1 else BEHIND for ratio in bars.values()],
        )
        axes.bar_label(drawn, [f"{ratio:.1f}x" for ratio in bars.values()], padding=3, fontsize=8)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set_ylim(len(bars) - 0.4, -0.6)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.tick_params(labelsize=8, left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    shown = [1, *(ratio for bars in panels.values() for ratio in bars.values())]
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(shown) / 1.3, max(shown) * 1.3)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(f"their time / {OURS}'s (right of the line, {OURS} is faster)", fontsize=9)
    drawing.savefig(file, dpi=130)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path, help="an .svg or .png file to draw")
    given = parser.parse_args(arguments)
    runs = [Results.load(file) for file in given.files]
    for run in runs:
        print(run.heading(), comparison(run.rows), sep="\n")
    if given.chart:
        chart(runs, given.chart)


if __name__ == "__main__":
    main()
