"""Run the rule book."""

import json

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests import support
from tests.rule_book import FORMS, FUSED, REFUSED, REWRITTEN, SIZES, UNCHANGED, feeds_for
from tests.support import OPTION_SETS, assert_same_outputs, count, feed_for

RUNTIMES = [{}, {"runtime": "standard"}, {"runtime": "onnxruntime-1.18"}]


def distinct_fusions(model, option_sets=OPTION_SETS, **more):
    """The result of each set of options, once."""
    results = (fuse_sdpa(model, **more | options) for options in option_sets)
    return {each.SerializeToString(): each for each in results if each != model}.values()


def tensor_work(model):
    """The operators of `model`, but for the sums and differences of sizes."""
    sizes, work = set(), []
    for node in support.nodes(model.graph):
        is_arithmetic = node.op_type in ("Add", "Sub") and sizes & set(node.input)
        if node.op_type == "Shape" or sizes & set(node.input[:1]):
            sizes.update(node.output)
        work += [] if is_arithmetic else [node.op_type]
    return work


@pytest.mark.parametrize("entry", REFUSED, ids=str)
def test_near_miss_is_refused_with_its_reason(entry):
    model = entry.model
    (unfused,) = analyze(model).unfused
    assert entry.refusal in unfused.reason
    assert fuse_sdpa(model) == model


@pytest.mark.parametrize("entry", UNCHANGED, ids=str)
def test_near_miss_is_left_as_it_is(entry):
    assert fuse_sdpa(entry.model, **entry.options) == entry.model


@pytest.mark.parametrize("entry", FUSED, ids=str)
def test_form_is_understood(entry):
    model = entry.model
    report, fused = analyze(model), fuse_sdpa(model)
    block = json.loads(json.dumps(report.to_dict()))["fused"][0]
    found = block | {
        "blocks": len(report.fused),
        "guards": len(block["routes"]) - 1,
        "transposes": count(fused, "Transpose"),
        "rotations": count(fused, "RotaryEmbedding"),
    }
    assert {name: found[name] for name in entry.fields} == entry.fields
    assert count(fused, "Softmax") == len(report.unfused)


@pytest.mark.parametrize("entry", FUSED, ids=str)
def test_outputs_stay_under_every_option(entry):
    model = entry.model
    for fused in distinct_fusions(model):
        onnx.checker.check_model(fused, full_check=True)
        assert (fused.graph.input, fused.graph.output) == (model.graph.input, model.graph.output)
        assert_same_outputs(model, fused, feeds_for(model), entry.tolerance)
        assert fuse_sdpa(fused) == fused


@pytest.mark.parametrize("entry", FORMS, ids=str)
def test_outputs_stay_in_float16(entry):
    """Rows without a visible key are noise in 16 bits, and need only stay finite."""
    model = support.to_float16(entry.model)
    if entry.name == "fused_matmul" or entry.name == "einsum":
        reference = support.session(entry.model, optimise=False)  # They have no 16-bit CPU kernel.
    else:
        reference = support.session(model, optimise=False)
    inputs = {each.name: "float16" in each.type for each in reference.get_inputs()}
    assert analyze(model).fused
    for fused in distinct_fusions(model):
        candidate = support.session(fused, support.PROVIDER)
        for sizes in SIZES:
            for style in support.MASK_STYLES:
                feed = feed_for(model, sizes, style)
                wide = {
                    n: a if inputs[n] or a.dtype.kind != "f" else a.astype("f")
                    for n, a in feed.items()
                }
                for want, got in zip(
                    reference.run(None, wide), candidate.run(None, feed), strict=True
                ):
                    assert np.isfinite(got[np.isfinite(want)]).all()
                    if style in ("open", "right") and entry.name != "mask_two_kinds":
                        support.assert_close(want.astype(got.dtype), got, 2e-2)


@pytest.mark.parametrize("entry", REWRITTEN, ids=str)
def test_rewrite_is_made_and_reported(entry):
    model = entry.model
    fused = fuse_sdpa(model, **entry.options)
    assert {each.kind for each in analyze(model, **entry.options).rewrites} == entry.kinds
    assert {name: tensor_work(fused).count(name) for name in entry.counts} == entry.counts
    assert fuse_sdpa(fused, **entry.options) == fused


@pytest.mark.parametrize("entry", REWRITTEN, ids=str)
def test_rewrite_keeps_the_outputs_in_each_runtime(entry):
    model = entry.model
    runtimes = RUNTIMES[: 2 if model.opset_import[0].version > 21 else None]
    for fused in distinct_fusions(model, runtimes, **entry.options):
        if not count(fused, "SimplifiedLayerNormalization"):  # Only onnxruntime knows it.
            onnx.checker.check_model(fused, full_check=True)
        assert (fused.graph.input, fused.graph.output) == (model.graph.input, model.graph.output)
        assert_same_outputs(model, fused, feeds_for(model), entry.tolerance)


@pytest.mark.parametrize("entry", REWRITTEN, ids=str)
def test_rewrite_keeps_the_outputs_in_float16(entry):
    model = support.to_float16(entry.model)
    if not (entry.replacements or entry.settings.get("float32_only")):
        assert entry.kinds <= {each.kind for each in analyze(model, **entry.options).rewrites}
    assert_same_outputs(model, fuse_sdpa(model, **entry.options), feeds_for(model), 2e-2)
