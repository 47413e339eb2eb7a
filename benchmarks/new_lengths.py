"""BERT-base on right-padded batches, each of a length that the process has never seen."""

import statistics

import numpy as np

from onnx_sdpa_fuse.check.timing.benchmark import median_milliseconds, milliseconds

from . import measure
from .measure import Row
from .variants import path_of

BATCH, SHORTEST, LONGEST = 16, 300, 512
_OURS = ("default", "layers", "layers steady", "layers skip-padding")
VARIANTS = ("unfused", *_OURS, "onnxscript", "ort.transformers")
CASE = f"bert float16 {BATCH}x{SHORTEST}-{LONGEST} never seen, right-padded"


def needed(provider, wants):
    return [("bert", "float16", variant) for variant in VARIANTS if wants("bert", variant)]


def _prepared(folder, provider, variant):
    """The longest length warms up."""
    session = measure.open_session(path_of(folder, "bert", "float16", variant), provider)

    def bound(length):
        return session.bound(measure.text_feed(BATCH, length, "right-padded"))

    def rows():
        times = []
        for length in np.random.default_rng(0).permutation(range(SHORTEST, LONGEST)):
            if sum(times) < measure.PATIENCE:
                times.append(milliseconds(bound(length)))
        yield Row("lengths", CASE, variant, statistics.mean(times), note=f"{len(times)} lengths")

    median_milliseconds(bound(LONGEST))
    return rows


def run(folder, provider, wants):
    jobs = [(folder, provider, variant) for *_, variant in needed(provider, wants)]
    return measure.side_by_side(_prepared, jobs)
