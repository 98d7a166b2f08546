"""Draws the results of `python -m benchmarks.training --json FILE` as an SVG chart."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import OURS

FRAMEWORKS = {
    OURS: ("Fluxlet", "#1f6feb"),
    "torch": ("PyTorch", "#ee6c4d"),
    "flax": ("Flax", "#9aa5b1"),
}
TALLEST = 6
"""A taller bar would flatten the others, so it is cut off here, under its true label."""


def fastest_ms(results: dict[str, Any], framework: str) -> float | None:
    """The best time among a framework's variants."""
    times = [r["step_ms"] for name, r in results.items() if name.split("-")[0] == framework]
    return min(times, default=None)


def draw_run(axes: Axes, run: dict[str, Any]) -> None:
    rows = {name: row for name, row in run["rows"].items() if row["fastest_peer"]}
    width = 0.8 / len(FRAMEWORKS)
    for offset, (framework, (label, colour)) in enumerate(FRAMEWORKS.items(), start=-1):
        speeds = {
            position + offset * width: row["results"][row["fastest_peer"]]["step_ms"] / time
            for position, row in enumerate(rows.values())
            if (time := fastest_ms(row["results"], framework))
        }
        if speeds:
            heights = [min(speed, TALLEST) for speed in speeds.values()]
            bars = axes.bar(list(speeds), heights, width, label=label, color=colour)
            if framework == OURS:
                axes.bar_label(bars, [f"{speed:.2f}x" for speed in speeds.values()], padding=2)
    axes.set_title(run.get("precision") or "float32", loc="left")
    axes.set_xticks(range(len(rows)), list(rows))
    axes.axhline(1, color="black", linewidth=0.5, zorder=0)
    axes.margins(x=0.01, y=0.12)
    axes.spines[["top", "right"]].set_visible(False)


def draw(runs: list[dict[str, Any]], processor: str | None = None) -> Figure:
    """A panel for each run."""
    first, machine = runs[0], runs[0]["machine"]
    if any((run["machine"], run["device"]) != (machine, first["device"]) for run in runs):
        raise ValueError("the results are from different machines, devices or versions")
    size = (max(9, 1.15 * len(first["rows"])), 0.6 + 2.4 * len(runs))
    figure = Figure(figsize=size, layout="constrained")
    for axes, run in zip(figure.subplots(len(runs), squeeze=False).flat, runs, strict=True):
        draw_run(axes, run)
    cpu = f"{machine['cores']} cores of {processor or machine['processor']}"
    where = "a GPU" if first["device"] == "gpu" else cpu
    figure.suptitle(f"Training steps a second, relative to the fastest peer, on {where}")
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside right center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="a JSON file for each panel")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    parser.add_argument("--processor", help="its name, since a virtual machine's can be vague")
    options = parser.parse_args()
    if options.chart.suffix == ".json":
        parser.error(f"the last argument is the chart to write, and would replace {options.chart}")
    runs = [json.loads(file.read_text()) for file in options.results]
    # A fixed salt and no date make the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": OURS, "svg.fonttype": "none"}):
        draw(runs, options.processor).savefig(options.chart, format="svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
