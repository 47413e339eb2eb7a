"""Print tables of the manual from the committed results: `python -m benchmarks.tables`."""

import json
from pathlib import Path
from statistics import geometric_mean

from .census import summary

_RESULTS = Path(__file__).with_name("results")
_PEERS = {"ort_fusions": "`ort_fusions`", "ort.transformers": "ort.transformers"}
_EXPORT = {"float16 export": "The export, in float16"}
_FAMILY_VARIANTS = {
    "float32": "Unchanged",
    "fast": "`--fast`",
    "fast skip-padding": "With `--skip-padding`",
}
_PADDED = "32 × 512, 53% real tokens"
_FIRST = {
    "roberta": f"RoBERTa, {_PADDED}",
    "modernbert": f"ModernBERT, {_PADDED}",
    "qwen3-embed": f"Qwen3-Embedding, {_PADDED}",
    "clip-text": "CLIP text, 256 × 77",
    "gemma3": "Gemma 3, 4 × 2,048",
    "phi3": "Phi-3, 2 × 2,048",
    "dinov2": "DINOv2, 8 × 518²",
    "siglip": "SigLIP, 64 × 224²",
    "segformer": "SegFormer, 8 × 512²",
    "depth": "Depth Anything, 8 × 518²",
    "wav2vec2": "wav2vec2, 8 × 10 s",
    "unet": "Stable Diffusion UNet, 8 × 64²",
    "vae": "VAE decoder, 2 × 64²",
    "flux": "Flux, 2 × 4,352",
}
_FURTHER = {
    "nomic": f"NomicBERT, {_PADDED}",
    "deberta": f"DeBERTa-v3, {_PADDED}",
    "embedding-gemma": "EmbeddingGemma, 32 × 1,024, 53% real tokens",
    "lfm2": "LFM2, 8 × 1,024",
    "dinov3": "DINOv3, 16 × 512²",
    "rt-detr": "RT-DETR's encoder, 8 × 640²",
    "hubert": "HuBERT-large, 8 × 10 s",
    "parakeet": "Parakeet, 16 × 30 s",
    "sd3": "SD3, 2 × 128²",
    "sdxl": "SDXL's UNet, 2 × 128²",
}
TUNED = _FIRST | _FURTHER
UNTUNED = {
    "olmo2": "OLMo 2, 4 × 1,024",
    "mobilevit": "MobileViT, 64 × 256²",
    "dit": "DiT, 8 × 64²",
    "eurobert": f"EuroBERT, {_PADDED}",
    "granite": "Granite, 4 × 1,024",
    "dpt": "DPT, 8 × 384²",
    "wavlm": "WavLM, 8 × 10 s",
    "sana": "Sana, 8 × 32²",
}
# torch.compile ran these on slow kernels, so a ratio would flatter this tool.
_WITHOUT_A_RATIO = ("dinov2", "depth", "wav2vec2", "hubert", "wavlm")


def _results(name):
    return json.loads((_RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def _times(name):
    return {(row["case"], row["variant"]): row["milliseconds"] for row in _results(name)["rows"]}


def _table(corner, rows, columns, time_of, digits=1):
    """`rows` and `columns` map the names in the results to their titles."""
    lines = [[corner, *columns.values()]]
    for row, title in rows.items():
        times = (time_of(row, column) for column in columns)
        lines.append([title, *("" if each is None else f"{each:,.{digits}f}" for each in times)])
    return _markdown(lines)


def _markdown(lines):
    head, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([head, "|" + "---|" * len(lines[0]), *body])


def ratios(families, best="fast skip-padding"):
    """Return each time as a share of torch.compile's, the lowest first. `best` counts if it ran."""
    times = _times("h200")
    found = {
        name: (times.get((name, best)) or times[name, "fast"]) / times[name, "torch.compile"]
        for name in families
        if name not in _WITHOUT_A_RATIO
    }
    return dict(sorted(found.items(), key=lambda pair: pair[1]))


def _beside_torch_compile(families):
    found = ratios(families)
    times = _times("h200") | {(name, "ratio"): each for name, each in found.items()}
    rows = {name: families[name] for name in (*found, *families)}
    columns = _FAMILY_VARIANTS | {"torch.compile": "torch.compile", "ratio": "Ratio"}
    return _table("Model, batch × size", rows, columns, lambda *key: times.get(key), 2)


def tuned_families():
    return _beside_torch_compile(TUNED)


def untuned_families():
    return _beside_torch_compile(UNTUNED)


def families_in_short():
    times = _times("h200")

    def row(title, families):
        gains = [times[name, "float32"] / times[name, "fast"] for name in families]
        means = (
            geometric_mean(ratios(families, e).values()) for e in ("fast", "fast skip-padding")
        )
        span = f"{min(gains):.1f} to {max(gains):.1f} times"
        return [f"{len(families)} {title}", span, *(f"{each:.2f}" for each in means)]

    head = [
        "Families",
        "Gain over the export",
        "Share of torch.compile's time",
        "With `--skip-padding`",
    ]
    return _markdown([head, row("untuned", UNTUNED), row("tuned", TUNED)])


def _some_families(variants):
    """Those on which the first of `variants` ran."""
    times = _times("h200")
    rows = {e: title for e, title in TUNED.items() if (e, next(iter(variants))) in times}
    return _table("Model, batch × size", rows, variants, lambda *key: times.get(key), 2)


def beside_ort_fusions():
    return _some_families({"ort_fusions": "`ort_fusions`", "fast": "`--fast`"})


def steady_lengths():
    return _some_families({"fast steady": "`--fast --lengths steady`", "fast": "`--fast`"})


def _generation(corner, phase, variants):
    times = _times("h200")
    cases = {
        "llama-1b, batch 1, unpadded": "Llama, batch 1",
        "llama-1b, batch 8, unpadded": "Llama, 8",
        "smollm2, batch 1, unpadded": "SmolLM2, 1",
        "smollm2, batch 8, unpadded": "SmolLM2, 8",
        "smollm2, batch 8, left-padded": "SmolLM2, 8, left-padded",
    }
    return _table(corner, variants, cases, lambda row, e: times.get((f"{phase}, {e}", row)), 2)


def steps():
    variants = {
        "unfused": "Unfused",
        "by hand": "By hand, two buffers",
        "fast shared-cache, CUDA graph": "`--fast --shared-cache`, in a CUDA graph",
        "fast shared-cache, batch fixed, CUDA graph": "The same, batch fixed at 1",
        "by hand, CUDA graph": "By hand, in a CUDA graph",
        "genai builder, CUDA graph": "onnxruntime-genai's builder, in a CUDA graph",
        "reading alone": "Reading weights and cache once",
    }
    return _generation("A step", "step", variants)


def prompts():
    variants = {
        "unfused": "Unfused",
        "fast shared-cache, CUDA graph": "`--fast --shared-cache`",
        "fast shared-cache, batch fixed, CUDA graph": "The same, batch fixed at 1",
        "by hand, CUDA graph": "By hand",
        "genai builder, CUDA graph": "onnxruntime-genai's builder",
    }
    return _generation("The prompt", "prefill", variants)


def whisper_steps():
    rows = {
        f"whisper-{size}, batch {batch}": f"Whisper-{size}, batch {batch}"
        for size in ("tiny", "small")
        for batch in (1, 8)
    }
    columns = {
        "float32": "Unchanged, in float32",
        "fast shared-cache, CUDA graph": "`--fast --shared-cache`, in a CUDA graph",
        "by hand, CUDA graph": "By hand, in a CUDA graph",
    }
    times = _times("h200")
    return _table("A step of", rows, columns, lambda *key: times[key], 2)


def fixed_cache():
    rows = {
        f"{filled} of {capacity} filled": f"{filled:,} of {capacity:,} filled"
        for capacity in (2048, 32768)
        for filled in (256, capacity - 1)
    }
    times, columns = _times("h200"), {"unfused": "Unfused", "fused": "Fused"}
    return _table("Positions", rows, columns, lambda *key: times[key], 2)


def experts_and_hybrids():
    times = _times("today")
    stacks = {"qwen3_moe": "Qwen3-MoE", "lfm2": "LFM2", "qwen3_5": "Qwen3.5", "t5": "T5"}
    runs = [f"{phase}, batch {batch}" for phase in ("prompt", "step") for batch in (1, 8)]

    def cell(case):
        return "; ".join(f"{times[case, each]:.2f}" for each in ("fast shared-cache", "by hand"))

    rows = ([title, *(cell(f"{name}, {run}") for run in runs)] for name, title in stacks.items())
    return _markdown([["Layers of", *map(str.capitalize, runs)], *rows])


def _cpu_rows(case):
    return [row for row in _results("cpu")["rows"] if row["case"] == case]


def quantised_encoder():
    rows = _cpu_rows("MiniLM 8x256, right-padded")
    cells = ([e["variant"], f"{e['milliseconds']:.0f}", f"{e['error']:.3f}"] for e in rows)
    return _markdown([["MiniLM", "Time", "Error"], *cells])


def quantised_decoder():
    rows = _cpu_rows("SmolLM2, a step")
    cells = ([e["variant"], f"{e['milliseconds']:.1f}", e["note"].split(" at ")[1]] for e in rows)
    return _markdown([["SmolLM2", "A step", "Same top token as the 4-bit original"], *cells])


def families_on_the_cpu():
    times, titles = _times("cpu"), TUNED | UNTUNED
    rows = {name: title.split(",")[0] for name, title in titles.items() if (name, "fast") in times}
    return _table("Family", rows, _FAMILY_VARIANTS, lambda *key: times.get(key), 0)


def the_tool_itself():
    times, rows = _times("cpu"), {each: each for each in ("3 layers", "30 layers")}
    columns = {"no flag": "No flag", "float16 layers": "`--float16 --layers`"}
    return _table("Llama", rows, columns, lambda *key: times[key] / 1000)


def webgpu_decoder():
    times = _times("webgpu")
    ours = {
        "fast": "`--fast`, on a growing cache",
        "fast shared-cache": "`--fast --shared-cache`",
        "fast shared-cache, captured": "The same, captured",
        "by hand": "By hand",
        "by hand, captured": "By hand, captured",
    }
    cases = {"smollm2, prompt": "Prompt", "smollm2, step": "Step"}
    return _table("", _EXPORT | _PEERS | ours, cases, lambda row, case: times.get((case, row)))


def webgpu_encoders():
    times = _times("webgpu")
    cases = {
        "minilm, 1 × 32 unpadded": "MiniLM, 1 × 32",
        "minilm, 16 × 256 padded": "MiniLM, 16 × 256, padded",
        "bert, 8 × 512 padded": "BERT-base, 8 × 512, padded",
        "dinov2, batch 1": "DINOv2-small, 1 × 518²",
        "whisper, batch 1": "Whisper-base's encoder, 1 × 30 s",
    }
    variants = _EXPORT | _PEERS | {"fast": "`--fast`"}
    return _table("Model, batch × size", cases, variants, lambda *key: times.get(key))


def census_coverage():
    rows = [row for row in _results("census").values() if "not_exported" not in row]
    counts = {
        "Architectures": len(rows),
        "Attention blocks": sum(row["found"] for row in rows),
        "Of those, fused": sum(row["fused"] for row in rows),
        "Results that verify": sum(row["verdict"] == "passed" for row in rows),
        "Converted to float16 by `--fast`": sum(row["fast"] == "float16" for row in rows),
        "Fused alike after onnxslim, and after onnxsim": sum(
            row["forms"] == row["onnxslim"] == row["onnxsim"] for row in rows
        ),
    }
    return _markdown([("", "Count"), *((title, str(count)) for title, count in counts.items())])


def census_waste():
    return _markdown(summary.ranking(_results("census")))


TABLES = {
    "../README.md": [families_in_short],
    "benchmarks.md": [
        untuned_families,
        tuned_families,
        beside_ort_fusions,
        steady_lengths,
        steps,
        prompts,
        whisper_steps,
        fixed_cache,
        experts_and_hybrids,
        webgpu_decoder,
        webgpu_encoders,
        quantised_encoder,
        quantised_decoder,
        families_on_the_cpu,
        the_tool_itself,
    ],
    "census.md": [census_coverage, census_waste],
}

if __name__ == "__main__":
    print(*(table() for tables in TABLES.values() for table in tables), sep="\n\n")
