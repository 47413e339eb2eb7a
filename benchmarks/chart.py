"""Draw the manual's chart: `python -m benchmarks.chart RESULTS.json CHART.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

CASES = {
    "bert float16 16x512, unpadded": "BERT-base\n16×512",
    "bert float16 16x300-512 never seen, right-padded": "BERT-base\nnew lengths",
    "vit float16 64x197, unpadded": "ViT-base\n64×197",
    "whisper float16 4x1500, unpadded": "Whisper encoder\n4×1500",
    "gpt2 float16 8x1024, unpadded": "GPT-2\n8×1024",
    "llama float16 2x2048, unpadded": "Llama\n2×2048",
}
TOOLS = {
    "fused": ("onnx-sdpa-fuse", "#0072b2"),
    "onnxscript": ("onnxscript", "#e69f00"),
    "ort.transformers": ("onnxruntime.transformers", "#999999"),
    "torch opset 23": ("torch.onnx at opset 23", "#009e73"),
}
_BAR = 0.2


def speed_ups(rows, variant):
    """Over the unfused model; 0 where the tool or its model fails."""
    times = {(row["case"], row["variant"]): row["milliseconds"] for row in rows}
    for case in CASES:
        # Where lengths are static, the default is the steady model, which is run only once.
        key = (case, variant) if (case, variant) in times else (case, f"{variant} steady")
        yield times[case, "unfused"] / times[key] if times[key] else 0


def draw(results, path):
    figure, axes = plt.subplots(figsize=(10, 3.8), layout="constrained")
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
