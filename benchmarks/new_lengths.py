"""BERT-base on right-padded batches, each of a length that the process has never seen."""

import statistics

import numpy as np

from onnx_sdpa_fuse import FuseError
from onnx_sdpa_fuse.check import sessions
from onnx_sdpa_fuse.check.benchmark import median_milliseconds, milliseconds

from . import measure
from .measure import Row
from .variants import PEERS, path_of

BATCH, SHORTEST, LONGEST = 16, 300, 512
VARIANTS = ("unfused", "fused", *PEERS)
CASE = f"bert float16 {BATCH}x{SHORTEST}-{LONGEST} never seen, right-padded"
_FIRST = 8


def needed(provider):
    return [("bert", "float16", variant) for variant in VARIANTS]


def _feed(length):
    return measure.text_feed(BATCH, length, "right-padded")


def _measured(path, provider):
    """The longest length warms up. Returns the time of each other one, and one output."""
    measure.check_made(path)
    session, times = sessions.Session(path, provider), []
    median_milliseconds(session.bound(_feed(LONGEST)))
    for length in np.random.default_rng(0).permutation(range(SHORTEST, LONGEST)):
        if sum(times) < measure.PATIENCE:
            times.append(milliseconds(session.bound(_feed(length))))
    return times, next(iter(session.run(_feed(SHORTEST + 1)).values()))


def run(folder, provider):
    outputs, mask = {}, _feed(SHORTEST + 1)["attention_mask"]
    for variant in VARIANTS:
        path = path_of(folder, "bert", "float16", variant)
        try:
            times, outputs[variant] = measure.in_new_process(_measured, path, provider)
        except FuseError as error:
            yield Row("lengths", CASE, variant, note=measure.brief(error))
            continue
        error = measure.error_of(outputs["unfused"], outputs[variant], mask)
        note = f"{len(times)} lengths; the first {_FIRST}: {statistics.mean(times[:_FIRST]):.2f}"
        yield Row("lengths", CASE, variant, statistics.mean(times), error=error, note=note)
