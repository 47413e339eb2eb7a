"""The rows of the census as text: what is not covered, and the ranking of waste."""

import statistics
from collections import Counter

from onnx_sdpa_fuse.check.timing import kinds
from onnx_sdpa_fuse.report.wrapping import table

from .simplifiers import SIMPLIFIERS

_NOTABLE = 0.1  # The share of a model's bytes from which a kind counts as large in it.
_REPEATED = "(of these, from weights and sizes alone)"


def summary(rows):
    """`rows` holds each model's row by its name."""
    exported = [row for row in rows.values() if "not_exported" not in row]
    fused, found = (sum(row.get(key, 0) for row in exported) for key in ("fused", "found"))
    passed = sum(row["verdict"] == "passed" for row in exported)
    lines = [
        f"{len(exported)} of {len(rows)} models are exported, and {passed} verify."
        f" {fused} of {found} blocks are fused."
    ]
    lines += [f"  {name}: {problem}" for name, row in rows.items() for problem in _problems(row)]
    return "\n".join([*lines, "", *table(ranking(rows))])


def _problems(row):
    if "not_exported" in row:
        return [f"not exported: {row['not_exported']}"]
    problems = [f"left: {reason}" for reason in row.get("left", ())]
    if row["verdict"] != "passed":
        problems.append(row["verdict"])
    if "bytes" not in row:
        problems.append(f"--fast {row['fast']}")
    elif row["fused_by_fast"] < row.get("fused", 0):
        problems.append(f"--fast fuses only {row['fused_by_fast']} blocks")
    problems += [f"--fast declines {each}" for each in row.get("declined", ())]
    changed = (name for name in SIMPLIFIERS if name in row and row[name] != row.get("forms"))
    return problems + [f"after {name}: {row[name]}" for name in changed]


def shares(row):
    """Return the share of all of a model's bytes for each kind that only moves them."""
    total, by_kind = sum(row["bytes"].values()), Counter()
    for operator, count in row["bytes"].items():
        by_kind[kinds.kind_of_work(operator)] += count
    by_kind[_REPEATED] = row["repeated_bytes"]
    return {kind: count / total for kind, count in by_kind.items() if kind not in kinds.COMPUTING}


def ranking(rows):
    """Every model has the same weight, whatever its size."""
    by_model = {name: shares(row) for name, row in rows.items() if row.get("bytes")}
    by_kind = {
        kind: Counter({name: found.get(kind, 0) for name, found in by_model.items()})
        for kind in sorted({kind for found in by_model.values() for kind in found})
    }
    lines = [("kind", "mean share", f"models above {_NOTABLE:.0%}", "largest in")]
    for kind in sorted(by_kind, key=lambda each: (each == _REPEATED, -by_kind[each].total())):
        found = by_kind[kind]
        notable = sum(share > _NOTABLE for share in found.values())
        largest = ", ".join(f"{name} {share:.0%}" for name, share in found.most_common(3))
        lines.append((kind, f"{statistics.mean(found.values()):.1%}", str(notable), largest))
    return lines
