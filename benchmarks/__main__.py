"""Run the benchmarks: `python -m benchmarks [SUITE ...]`. See docs/benchmarks.md."""

import argparse
import dataclasses
import itertools
import json
import os
import tempfile
from pathlib import Path

import onnxruntime
import torch
import transformers

from onnx_sdpa_fuse.check.sessions import CUDA, best_provider

from . import blocks, fixed_cache, generation, measure, new_lengths, scaling, variants, whole

SUITES = {
    "blocks": blocks,
    "models": whole,
    "lengths": new_lengths,
    "generation": generation,
    "cache": fixed_cache,
    "scaling": scaling,
}


def _make_models(folder, jobs):
    """In parallel, and before anything is timed."""
    with measure.new_processes(os.cpu_count()) as pool:
        ordered = sorted(dict.fromkeys(jobs), key=lambda job: variants.stage(job[2]))
        for _, stage in itertools.groupby(ordered, lambda job: variants.stage(job[2])):
            list(pool.map(variants.make, itertools.repeat(folder), *zip(*stage, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--out", type=Path, help="write the results as JSON")
    parser.add_argument("--keep", type=Path, help="keep the exported models here, and reuse them")
    given, provider = parser.parse_args(), best_provider()
    if unknown := set(given.suites) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(unknown)}")
    suites = [
        SUITES[name]
        for name in given.suites or SUITES
        if provider == CUDA or name not in ("lengths", "generation", "cache")
    ]
    measure.quiet()
    results = {
        "device": torch.cuda.get_device_name()
        if provider == CUDA
        else f"CPU, {os.cpu_count()} cores",
        "versions": {
            each.__name__: each.__version__ for each in (onnxruntime, torch, transformers)
        },
        "rows": [],
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        _make_models(
            folder,
            [job for each in suites if hasattr(each, "needed") for job in each.needed(provider)],
        )
        for row in (row for suite in suites for row in suite.run(folder, provider)):
            print(row, flush=True)
            results["rows"].append(dataclasses.asdict(row))
            if given.out:
                given.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
