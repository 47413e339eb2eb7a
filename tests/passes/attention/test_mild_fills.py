"""A fill of -10,000 hides its key only where the scores cannot outweigh it."""

import os

import numpy as np
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from onnx_sdpa_fuse.attention.match.feeders import projection_behind
from onnx_sdpa_fuse.facts.bounds import longest_heads
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from tests import support
from tests.passes.attention.generator import MildGraph
from tests.passes.attention.promise import assert_keeps_its_outputs
from tests.support import assert_same_outputs, feed_for, rule

COUNT, QUICK = int(os.environ.get("GENERATED_GRAPHS", 300)), 40
SEEDS = [pytest.param(e, marks=[pytest.mark.sweep] if e >= QUICK else []) for e in range(COUNT)]
MILD = ("lowest = {-3.4028234e38}", "lowest = {-10000}")
NORM = "normed = LayerNormalization(x, gain)"
NO_NORM = (NORM, "normed = Identity(x)")
WRITTEN_OUT = """last = Constant <value_ints = [-1]> () two = Constant <value_float = 2.0> ()
    mean = ReduceMean(x, last) centred = Sub(x, mean) squares = Pow(centred, two)
    variance = ReduceMean(squares, last) total = Add(variance, small) root = Sqrt(total)
    unit = Div(centred, root) wide = Mul(gain, unit) normed = Add(wide, gain)"""
REPLACED = ("Add(scaled, bias)", "Where(visible, scaled, lowest)")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_graph_keeps_its_outputs_under_large_scores(seed):
    assert_keeps_its_outputs(MildGraph(seed), tolerance=1e-2)


def decoder(*changes):
    return rule(
        "causal_embedder", MILD, ("n = Mul(normed, small)", "n = Identity(normed)"), *changes
    )


def mask_of(model, **options):
    (block,) = analyze(model, **options).fused
    return block.mask


@pytest.mark.parametrize("masking", [(), (REPLACED,)], ids=["added", "replaced"])
@pytest.mark.parametrize(
    ("change", "hides"),
    [
        ((NORM, NORM), True),
        ((NORM, WRITTEN_OUT), True),
        (NO_NORM, False),
        (("scale = {0.25}", "scale = {250}"), False),
        ((NORM, WRITTEN_OUT.replace("Pow(centred,", "Pow(mean,")), False),
        ((NORM, WRITTEN_OUT.replace("Add(wide, gain)", "Add(wide, x)")), False),
        ((NORM, "normed = LayerNormalization <axis = 1> (x, gain)"), False),
    ],
    ids=["norm", "written out", "none", "large scale", "other squares", "residual", "all tokens"],
)
def test_a_norm_and_small_weights_prove_that_it_hides(change, hides, masking):
    model = decoder(change, *masking)
    assert mask_of(model) == ("causal + padding" if hides else "bias")
    assert any("stays a bias" in each for each in analyze(model).notes) != hides
    feeds = [feed_for(model, {"B": 2, "S": 9}, style) for style in ("open", "right")]
    feeds = [each | {"x": each["x"] * 100} for each in feeds]
    assert_same_outputs(model, fuse_sdpa(model), feeds, 1e-2)


def test_the_bound_on_a_head_is_reached():
    """An RMS norm can give any direction, so the longest head is known."""
    model = decoder((NORM, "normed = SimplifiedLayerNormalization(x, gain)"))
    analyses = analyses_of(ir.from_proto(model))
    layer = projection_behind(analyses.blocks[0].query.view, analyses.main_facts)
    stored = analyses.model.graph.initializers
    weights = stored["gain"].const_value.numpy()[:, None] * stored["wq"].const_value.numpy()
    expected = [8 * np.linalg.norm(each, 2) for each in np.split(weights, 4, axis=1)]
    np.testing.assert_allclose(longest_heads(layer, 4, analyses.main_facts), expected, rtol=1e-5)


@pytest.mark.parametrize(("cap", "mask"), [(50, "causal + padding"), (6000, "bias")])
def test_so_does_a_soft_cap(cap, mask):
    capped = (
        f"cap = Constant <value_float = {cap}.0> () bent = Tanh(product) scaled = Mul(bent, cap)"
    )
    assert mask_of(decoder(NO_NORM, ("scaled = Mul(product, scale)", capped))) == mask


@pytest.mark.parametrize(("fill", "mask"), [("-1e9", "causal + padding"), ("-1e8", "bias")])
def test_a_steep_fill_needs_no_proof(fill, mask):
    assert mask_of(decoder(NO_NORM, ("-10000", fill))) == mask


def test_nor_does_the_lowest_float16():
    model = decoder(NO_NORM, ("-10000", "-65504"))
    assert (mask_of(model), mask_of(support.to_float16(model))) == ("bias", "causal + padding")


@pytest.mark.parametrize("masking", [(), (REPLACED,)], ids=["added", "replaced"])
def test_a_conversion_relies_on_the_scores_that_it_has_measured(masking):
    model = decoder(NO_NORM, *masking)
    assert mask_of(model, fast=True) == "causal + padding"
    assert mask_of(model, fast=True, device="cpu") == "bias"
    feed = feed_for(model, {"B": 2, "S": 9})
    assert mask_of(model, fast=True, inputs=feed | {"x": feed["x"] * 100}) == "bias"


@pytest.mark.parametrize(("change", "is_assumed"), [(NO_NORM, True), ((NORM, NORM), False)])
def test_skipping_padding_assumes_it_and_says_so(change, is_assumed):
    report = analyze(decoder(change), skip_padding=True, device="cpu")
    assert "skipped padding" in [each.kind for each in report.rewrites]
    assert sum("-10,000 hides its key" in each for each in report.assumptions) == is_assumed


def test_so_does_a_shared_cache():
    report = analyze(rule("decoder", MILD), shared_cache=16, device="cpu")
    assert sum("-10,000 hides its key" in each for each in report.assumptions) == 1


def test_a_guard_takes_no_mild_value_in_a_fed_mask_for_padding():
    fed = ("scores, bias)", "scores, fed)"), ("PS] mask", "PS] mask, float[B,1,S,PS] fed")
    model = rule("growing_cache", *fed)
    assert mask_of(model) == "like causal"
    feed = feed_for(model, {"B": 1, "S": 9, "P": 0})
    feed |= {"q": feed["q"] * 30000, "fed": np.triu(np.full((1, 1, 9, 9), -1e4, np.float32), 1)}
    assert_same_outputs(model, fuse_sdpa(model), [feed], 1e-2)


@pytest.mark.parametrize("options", [{}, {"device": "cuda-sm75"}, {"fast": True}], ids=str)
@pytest.mark.parametrize("name", ["first_token", "causal_embedder"])
def test_no_route_reads_lengths_from_a_mask_of_other_numbers(name, options):
    graded = """unit = Constant <value_float = 1.0> () shut = Sub(unit, mask)
        wide = Unsqueeze(shut, middle) padding = Mul(wide, lowest)"""
    changes = [("bias = Where(keep, zero, lowest)", f"{graded} bias = Identity(padding)")]
    if name == "causal_embedder":
        causal = "future = Where(is_past, zero, lowest) bias = Add(future, padding)"
        changes = [("bias = Where(visible, zero, lowest)", f"{graded} {causal}")]
    model = rule(name, MILD, ("int64[B,S] mask", "float[B,S] mask"), *changes)
    assert len(analyze(model, **options).fused[0].routes) > 1
    feed = feed_for(model, {"B": 1, "S": 4})
    masks = [[1, 0.9995, 1, 0], [1, 1, 1, 0.9995], [1, 2, 0, 0], [0.5, 0.5, 0.5, 0.5]]
    masks = masks[2:3] if options.get("fast") else masks  # Float16 cannot tell the others apart.
    feeds = [feed | {"mask": np.array([each], np.float32)} for each in masks]
    assert_same_outputs(model, support.runnable(fuse_sdpa(model, **options)), feeds, 1e-2)
