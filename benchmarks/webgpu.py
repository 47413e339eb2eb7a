"""A decoder and four encoders on the WebGPU provider, beside their exports and two peers.

FOLDER holds the exports that `benchmarks.webgpu_models` writes.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
import time
from pathlib import Path

import onnx

from onnx_sdpa_fuse import FuseError
from onnx_sdpa_fuse.backends.devices.providers import WEBGPU
from onnx_sdpa_fuse.check.running import sessions
from onnx_sdpa_fuse.check.timing.benchmark import milliseconds

from . import measure, seeded, webgpu_runs
from .measure import Row
from .webgpu_cases import cases_of
from .webgpu_variants import BY_HAND, EXPORTED, make_variants

_PATIENCE = 200  # A variant that takes more milliseconds than this is timed once.


def _started(title, variant, case):
    """Return the variant's row without its time, and its run; None if it fails."""
    row = Row("webgpu", title, variant.name)
    try:
        run = webgpu_runs.started(variant, case)
        mask = None if "position_ids" in case.feed else case.feed.get("attention_mask")
        row.error = measure.error_of(case.expected, run.output(), mask)
        row.kernels = "" if variant.is_captured else webgpu_runs.placement(variant, case)
    except FuseError as error:
        row.note = "fails: " + " ".join(str(error).split())[-300:]
        return row, None
    return row, run


def _timed(started):
    runs = {row.variant: run for row, run in started if run}
    times = {name: milliseconds(run) for name, run in runs.items()}
    times |= measure.in_turns({name: runs[name] for name in runs if times[name] < _PATIENCE})
    yardstick = BY_HAND if BY_HAND in times else EXPORTED
    for row, run in started:
        row.milliseconds = times.get(row.variant)
        if run and yardstick in times:
            row.note = f"{row.milliseconds / times[yardstick]:.2f} times {yardstick}"
        yield row


def _prepared(scratch, seconds, folder):
    start, export = time.monotonic(), folder / "export.onnx.xz"
    (source := scratch / folder.name / "float32.onnx").parent.mkdir()
    onnx.save(seeded.load_filled(export), source)
    checkpoint = seeded.Checkpoint.of(seeded.load_emptied(export))
    variants = make_variants(folder, source, checkpoint, seconds)
    print(f"Converted {folder.name} in {time.monotonic() - start:.0f} s.", flush=True)
    groups = [
        [
            _started(f"{folder.name}, {case.title}", variant, case)
            for variant in variants
            if variant.only_for in (None, case.title)
        ]
        for case in cases_of(folder.name, source, checkpoint.config)
    ]
    print(f"Started {folder.name} after {time.monotonic() - start:.0f} s.", flush=True)
    return lambda: (row for started in groups for row in _timed(started))


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help="default: all in the folder")
    parser.add_argument("--seconds", type=float, help="give up on a conversion after so many")
    parser.add_argument("--out", type=Path, help="write the results as JSON")
    return parser.parse_args()


def main():
    given, rows = _arguments(), []
    measure.quiet()
    if problem := sessions.provider_problem(WEBGPU):
        sys.exit(f"Cannot run on WebGPU: {problem}")
    names = given.models or sorted(each.name for each in given.folder.iterdir())
    results = {"device": WEBGPU.title, "onnxruntime": sessions.onnxruntime().__version__}
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [(Path(scratch), given.seconds, given.folder / name) for name in names]
        for row in measure.side_by_side(_prepared, jobs):
            print(row, flush=True)
            rows.append(dataclasses.asdict(row))
            if given.out:
                given.out.write_text(json.dumps(results | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
