"""Print tables of the manual from the committed results: `python -m benchmarks.tables`."""

import json
from pathlib import Path

from .census import summary

_RESULTS = Path(__file__).with_name("results")
_PEERS = {"ort_fusions": "`ort_fusions`", "ort.transformers": "ort.transformers"}
_EXPORT = {"float16 export": "The export, in float16"}


def _results(name):
    return json.loads((_RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def _times(name):
    return {(row["case"], row["variant"]): row["milliseconds"] for row in _results(name)["rows"]}


def _table(corner, rows, columns, time_of):
    """`rows` and `columns` map the names in the results to their titles."""
    lines = [[corner, *columns.values()]]
    for row, title in rows.items():
        times = (time_of(row, column) for column in columns)
        lines.append([title, *("" if each is None else f"{each:.1f}" for each in times)])
    return _markdown(lines)


def _markdown(lines):
    head, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([head, "|" + "---|" * len(lines[0]), *body])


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
    rows = _results("census").values()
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
    "benchmarks.md": [webgpu_decoder, webgpu_encoders],
    "census.md": [census_coverage, census_waste],
}

if __name__ == "__main__":
    print(*(table() for tables in TABLES.values() for table in tables), sep="\n\n")
