"""Draw the manual's chart: `python -m benchmarks.chart RESULTS.json CHART.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

CASES = {
    "bert float16 16x512, unpadded": "BERT-base\n16×512",
    "modernbert float16 32x512, right-padded": "ModernBERT\n32×512, padded",
    "vit float16 64x197, unpadded": "ViT-base\n64×197",
    "swin float16 64x3136, unpadded": "Swin-T\n64 images",
    "whisper float16 4x1500, unpadded": "Whisper encoder\n4×1500",
    "gpt2 float16 8x1024, unpadded": "GPT-2\n8×1024",
    "qwen3 float16 2x2048, unpadded": "Qwen3\n2×2048",
}
TOOLS = {
    "default": ("onnx-sdpa-fuse", "#56b4e9"),
    "layers": ("onnx-sdpa-fuse --layers", "#0072b2"),
    "onnxscript": ("onnxscript", "#e69f00"),
    "torch.compile": ("torch.compile", "#009e73"),
}
_BAR = 0.22


def speed_ups(rows, variant):
    """Over the unfused model; 0 where the tool or its model fails."""
    times = {(row["case"], row["variant"]): row["milliseconds"] for row in rows}
    for case in CASES:
        yield times[case, "unfused"] / times[case, variant] if times[case, variant] else 0


def draw(results, path):
    figure, axes = plt.subplots(figsize=(11, 3.8), layout="constrained")
    for at, (variant, (name, colour)) in enumerate(TOOLS.items()):
        heights = list(speed_ups(results["rows"], variant))
        places = [case + (at - 1.5) * _BAR for case in range(len(CASES))]
        bars = axes.bar(places, heights, _BAR, label=name, color=colour)
        axes.bar_label(bars, [f"{each:.2f}" if each else "fails" for each in heights], fontsize=8)
    axes.axhline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(CASES)), CASES.values())
    axes.set(ylabel="speed-up over the unfused model", title=f"float16, {results['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(TOOLS), frameon=False)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
