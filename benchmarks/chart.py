"""Draw the manual's chart from the committed results: `python -m benchmarks.chart CHART.svg`."""

import sys

import matplotlib.pyplot as plt

from .tables import TUNED, UNTUNED, ratios

_GROUPS = (("No rule is tuned for it", UNTUNED, "#e69f00"), ("Tuned", TUNED, "#0072b2"))


def draw(path):
    figure, axes = plt.subplots(figsize=(8, 7), layout="constrained")
    for label, families, colour in _GROUPS:
        shares = ratios(families)
        names = [families[each].split(",")[0] for each in shares]
        bars = axes.barh(names, list(shares.values()), color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_xlabel("time as a share of torch.compile's (less is better)")
    axes.set_title("--fast on an H200, with --skip-padding for padded batches")
    axes.legend(loc="center right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(sys.argv[1])
