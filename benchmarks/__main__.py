"""Run the benchmarks: `python -m benchmarks [SUITE ...]`. See docs/benchmarks.md."""

import argparse
import concurrent.futures
import dataclasses
import json
import os
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import onnxruntime
import torch
import transformers

from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.running.sessions import provider_here

from . import (
    blocks,
    families,
    fixed_cache,
    generation,
    measure,
    new_lengths,
    quantised,
    scaling,
    speech,
    variants,
    whole,
)

SUITES = {
    "families": families,
    "blocks": blocks,
    "models": whole,
    "lengths": new_lengths,
    "generation": generation,
    "speech": speech,
    "cache": fixed_cache,
    "quantised": quantised,
    "scaling": scaling,
}


def _make_models(folder, jobs):
    """In parallel, and before anything is timed. Each variant starts once its export is made."""
    derived = defaultdict(list)
    for job in dict.fromkeys(jobs):
        source = variants.source_of(*job)
        derived[source or job] += [job] * bool(source)
    with measure.new_processes(os.cpu_count()) as pool:
        exports = {pool.submit(variants.make, folder, *job): job for job in derived}
        others = [
            pool.submit(variants.make, folder, *job)
            for export in concurrent.futures.as_completed(exports)
            for job in derived[exports[export]]
        ]
        for each in (*exports, *others):
            each.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--out", type=Path, help="write the results as JSON")
    parser.add_argument("--keep", type=Path, help="keep the exported models here, and reuse them")
    parser.add_argument("--only", default="", help="a pattern that 'SUBJECT VARIANT' must match")
    given, provider = parser.parse_args(), provider_here(CUDA)
    if unknown := set(given.suites) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(unknown)}")
    suites = [
        SUITES[name]
        for name in given.suites or SUITES
        if provider == CUDA or name not in ("lengths", "generation", "speech", "cache")
    ]

    def wants(subject, variant):
        return bool(re.search(given.only, f"{subject} {variant}"))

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
            [
                job
                for each in suites
                if hasattr(each, "needed")
                for job in each.needed(provider, wants)
            ],
        )
        for row in (row for suite in suites for row in suite.run(folder, provider, wants)):
            print(row, flush=True)
            results["rows"].append(dataclasses.asdict(row))
            if given.out:
                given.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
