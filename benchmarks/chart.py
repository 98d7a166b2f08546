"""Draws the results of `python -m benchmarks.training --json FILE` as an SVG chart."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import OURS

FRAMEWORKS = {
    OURS: ("Fluxlet", "#1f6feb"),
    "torch": ("PyTorch", "#ee6c4d"),
    "flax": ("Flax", "#9aa5b1"),
}


def fastest_ms(results: dict[str, Any], framework: str) -> float | None:
    """The best time among a framework's variants."""
    times = [r["step_ms"] for name, r in results.items() if name.split("-")[0] == framework]
    return min(times, default=None)


def draw(output: dict[str, Any]) -> Figure:
    rows = {name: row for name, row in output["rows"].items() if row["fastest_peer"]}
    figure = Figure(figsize=(max(9, len(rows)), 3.4), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(FRAMEWORKS)
    for offset, (framework, (label, colour)) in enumerate(FRAMEWORKS.items(), start=-1):
        speeds = {
            position + offset * width: row["results"][row["fastest_peer"]]["step_ms"] / time
            for position, row in enumerate(rows.values())
            if (time := fastest_ms(row["results"], framework))
        }
        if speeds:
            bars = axes.bar(list(speeds), list(speeds.values()), width, label=label, color=colour)
            if framework == OURS:
                axes.bar_label(bars, fmt="{:.2f}x", padding=2)
    where = "GPU" if output["device"] == "gpu" else "{cores} cores of {processor}"
    where, precision = where.format(**output["machine"]), output.get("precision") or "float32"
    axes.set_title(f"Training steps a second, {precision}, on {where}")
    axes.set_ylabel("relative to the fastest peer")
    axes.set_xticks(range(len(rows)), list(rows))
    axes.axhline(1, color="black", linewidth=0.5, zorder=0)
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    options = parser.parse_args()
    # A fixed salt and no date make the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": OURS, "svg.fonttype": "none"}):
        figure = draw(json.loads(options.results.read_text()))
        figure.savefig(options.chart, format="svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
