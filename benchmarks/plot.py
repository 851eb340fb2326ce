"""Draw the times in docs/performance/tensors.md that have a target, as tensors.png beside it."""

from __future__ import annotations

import re

from matplotlib.figure import Figure

from benchmarks.harness import DOCS

_TIME = r"\S+ s(?: \(\S+\))?"
_ROW = re.compile(rf"\| (.+?) \| (.+?) \| {_TIME} \| (.+?): {_TIME} \| (\S+)× \| ≤ (\S+)×")


def draw() -> None:
    rows = _ROW.findall((DOCS / "performance/tensors.md").read_text().replace("`", ""))[::-1]
    labels = [f"{work}: {what}  vs  {peer}" for work, what, peer, _, _ in rows]
    ratios, targets = ([float(row[column]) for row in rows] for column in (3, 4))
    colours = ["#2a7ab0" if ratio <= most else "#d0702c" for ratio, most in zip(ratios, targets)]

    figure = Figure(figsize=(11, 0.27 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(labels, ratios, color=colours), fmt="%.2f", padding=3, fontsize=8)
    axes.scatter(targets, labels, marker="|", s=120, color="black", label="target", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.set_xlabel(
        "archiver's time / the peer's time (shorter is better; orange misses its target)"
    )
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(DOCS / "performance/tensors.png", dpi=90)


if __name__ == "__main__":
    draw()
