"""The promise as a property, for layers and for what feeds attention.

GENERATED_LAYERS=10000 runs more than the default.
"""

import contextlib
import os

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from onnx_sdpa_fuse import fuse_sdpa
from tests import support
from tests.passes.layers.generator import Layers
from tests.passes.layers.mutations import Mutant
from tests.rule_book import REWRITTEN, SIZES, entries_of
from tests.support import assert_same_outputs, count, feed_for

FIRST = int(os.environ.get("FIRST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("GENERATED_LAYERS", 120)))
OPTIONS = [{}, {}, {"device": "cpu"}, {"lengths": "steady"}, {"runtime": "standard"}]
WRITTEN_OUT = ("ReduceMean", "Pow", "Erf", "Tanh", "Softmax")
(FAST,) = entries_of("fast", "rewritten")
REJECTIONS = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
)


def feeds_for(model):
    styles = ("left", "right", "open")
    return [
        feed_for(model, *each, seed=at) for at, each in enumerate(zip(SIZES, styles, strict=True))
    ]


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_generated_layers_are_fused_and_keep_their_outputs(seed):
    graph = Layers(seed)
    is_half = graph.chance(0.3)
    model = support.to_float16(graph.model()) if is_half else graph.model()
    options = graph.pick(OPTIONS) | {"layers": True}
    fused = fuse_sdpa(model, **options)
    assert [name for name in WRITTEN_OUT if count(fused, name)] == []
    assert_same_outputs(model, fused, feeds_for(model), 3e-2 if is_half else 1e-4)
    assert fuse_sdpa(fused, **options) == fused


def accepted_feeds(model):
    """Those on which `model` runs, to finite outputs."""
    accepted = []
    with contextlib.suppress(*REJECTIONS):
        session = support.session(model, optimise=False)
        for feed in feeds_for(model):
            with contextlib.suppress(*REJECTIONS):
                accepted += [feed] * all(np.isfinite(y).all() for y in session.run(None, feed))
    return accepted


def runnable_mutant(random, entries=REWRITTEN, share=0.7):
    """`share` of them are made from `entries`, and the rest from generated layers."""
    while True:
        entry = entries[random.integers(len(entries))]
        model = entry.model if random.random() < share else Layers(random.integers(2**30)).model()
        mutant = Mutant(support.to_float16(model) if random.random() < 0.25 else model, random)
        if feeds := accepted_feeds(mutant.model):
            return mutant, feeds


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mutant_keeps_its_outputs(seed):
    mutant, feeds = runnable_mutant(np.random.default_rng(seed))
    options = mutant.pick(OPTIONS) | {"layers": True}
    fused = fuse_sdpa(mutant.model, **options)
    is_half = onnx.TensorProto.FLOAT16 in mutant.types.values()
    if fused == mutant.model:
        return
    try:
        assert_same_outputs(mutant.model, fused, feeds, 3e-2 if is_half else 2e-4)
    except REJECTIONS:  # Excused only where onnxruntime's optimiser spoils the original too.
        with pytest.raises(REJECTIONS):
            assert_same_outputs(mutant.model, mutant.model, feeds)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_a_mutant_of_a_form_for_fast_keeps_its_outputs(seed):
    mutant, feeds = runnable_mutant(np.random.default_rng(seed), FAST, share=1)
    fused = fuse_sdpa(mutant.model, fast=True)
    try:
        assert_same_outputs(mutant.model, support.runnable(fused), feeds, 3e-2)
    except REJECTIONS:
        with pytest.raises(REJECTIONS):
            assert_same_outputs(mutant.model, mutant.model, feeds)
