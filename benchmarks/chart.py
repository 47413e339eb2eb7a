"""Draw the manual's chart: `python -m benchmarks.chart RESULTS.json CHART.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from .families import FAST, SKIPPING
from .family_models import FAMILIES
from .whole import COMPILED

_FASTER, _SLOWER = "#0072b2", "#e69f00"


def ratios(rows):
    """Return each family's time as a share of torch.compile's, the lowest last."""
    times = {(row["case"], row["variant"]): row["milliseconds"] for row in rows}
    found = {}
    for name, family in FAMILIES.items():
        ours = times.get((name, SKIPPING if family.is_padded else FAST))
        if ours and (theirs := times.get((name, COMPILED))):
            found[family.title] = ours / theirs
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))


def draw(results, path):
    figure, axes = plt.subplots(figsize=(8, 5.5), layout="constrained")
    shares = ratios([row for row in results["rows"] if row["suite"] == "families"])
    colours = [_FASTER if share < 1 else _SLOWER for share in shares.values()]
    bars = axes.barh(list(shares), list(shares.values()), color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_xlabel("time with --fast, as a share of torch.compile's (less is better)")
    axes.set_title(results["device"])
    axes.spines[["top", "right"]].set_visible(False)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
