"""The promise as a property, for models at old opsets.

GENERATED_OLD_MODELS=1000 runs more than the default.
"""

import os

import numpy as np
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import fuse_sdpa, operators
from onnx_sdpa_fuse.backends.backend import Backend
from onnx_sdpa_fuse.backends.device import Device
from onnx_sdpa_fuse.backends.devices.cpu import CPU
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.graph import opsets
from onnx_sdpa_fuse.passes.plain import weights
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from onnx_sdpa_fuse.rewriting.opset_limits import opset_objection
from tests.graph.generator import OldNetwork, at_each_version, examples
from tests.passes.layers.test_promise import REJECTIONS
from tests.support import assert_close, assert_same_outputs, feed_for, runnable, session

FIRST = int(os.environ.get("FIRST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("GENERATED_OLD_MODELS", 40)))
OPTIONS = [
    {},
    {"layers": True},
    {"layers": True, "runtime": "standard"},
    {"fast": True, "device": "cpu"},
    {"fast": True},
]
NEWEST = Device.newest_opset


@pytest.mark.parametrize("seed", SEEDS)
def test_an_old_network_keeps_its_outputs(seed):
    network = OldNetwork(seed)
    model, options = network.model(), network.pick(OPTIONS)
    fused = runnable(fuse_sdpa(model, **options))
    tolerance = 2e-2 if options == {"fast": True} else 1e-4
    assert_same_outputs(model, fused, [feed_for(model, {})], tolerance)


@pytest.fixture(scope="module")
def old_examples():
    """Those that onnxruntime runs, each with its name and its results."""
    found = []
    for case in examples():
        for model in at_each_version(case, NEWEST):
            try:
                results = session(model, optimise=False).run(None, {})
            except (*REJECTIONS, RuntimeError):
                continue
            if model.graph.node[0].op_type not in operators.RANDOM and "train" not in case.name:
                found.append((f"{case.name} at {model.opset_import[0].version}", model, results))
    return found


def is_same(expected, actual):
    if expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    try:
        assert_close(expected, actual, 2e-3 if expected.dtype == np.float16 else 1e-5)
    except AssertionError:
        return False
    return True


@pytest.mark.sweep
@pytest.mark.xdist_group("examples")
def test_each_example_of_onnx_keeps_its_meaning_at_a_higher_opset(old_examples):
    compared, wrong = 0, []
    for name, model, expected in old_examples:
        analyses = analyses_of(ir.from_proto(model))
        for wanted in (each for each in (17, 20, NEWEST) if each > analyses.opset):
            if not opset_objection(analyses.model, analyses.facts, Backend(CPU, HOST), wanted):
                opsets.raise_to(raised := ir.from_proto(model), wanted)
                actual = session(ir.to_proto(raised), optimise=False).run(None, {})
                wrong += [name] * (not all(map(is_same, expected, actual)))
                compared += 1
    assert wrong == []
    assert compared > 2000


@pytest.mark.sweep
@pytest.mark.xdist_group("examples")
def test_each_example_of_onnx_is_folded_as_onnxruntime_runs_it(old_examples, monkeypatch):
    monkeypatch.setattr(weights, "is_weight", lambda value: value.is_initializer())
    compared, wrong = 0, []
    for name, model, expected in old_examples:
        analyses = analyses_of(ir.from_proto(model))
        constants = weights._Constants(analyses, list(weights._constant_nodes(analyses.model)))
        for value, array in zip(analyses.model.graph.outputs, expected, strict=True):
            if folded := constants.fold(value):
                wrong += [name] * (not is_same(array, folded.tensor.numpy()))
                compared += 1
    assert wrong == []
    assert compared > 500
