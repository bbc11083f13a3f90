"""Draws the README's chart, docs/step.svg, from the first table of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS = "#2563c9", "#9aa4b5"


def main() -> None:
    text = (DOCS / "benchmarks.md").read_text("utf-8")
    table = re.search(r"(^\| 135M \|.*\n)+", text, re.M)[0]
    rows = [re.sub(r"[`*]|,(?=\d)", "", line).split(" | ")[1:] for line in table.splitlines()]
    memory = re.search(r"peak resident memory is ([\d,]+) MiB", text)[1].replace(",", "")
    names = ["Snugfit, NF4", *(f"PEFT: {row[0]}" for row in rows)]
    panels = {
        # The machine's speed drifts between rows, so only a row's own ratio compares.
        "time, as a multiple of Snugfit's": [1, *(float(row[3].split()[0]) for row in rows)],
        "peak memory, MiB": [int(memory), *(int(row[4]) for row in rows)],
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(1, 2, sharey=True, figsize=(9, 2.8), layout="constrained")
    figure.suptitle("A training step of SmolLM2-135M, on two CPU cores")
    for each, (title, values) in zip(axes, panels.items(), strict=True):
        bars = each.barh(names, values, color=[OURS] + [THEIRS] * len(rows))
        each.bar_label(bars, fmt="{:,g}", padding=3)
        each.set(xlabel=title, xticks=[], xlim=(0, 1.15 * max(values)), frame_on=False)
        each.tick_params(left=False)
    axes[0].invert_yaxis()
    figure.savefig(DOCS / "step.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
