"""Attention gets 16 bits, whatever its masks hold and however large the values around it."""

import numpy as np
import pytest

from onnx_sdpa_fuse import analyze, verify
from tests.passes.attention.test_embedders import NO_NORM, embedder
from tests.passes.precision.models import t5_with_outliers
from tests.passes.precision.support import cast_pairs, converted, kept, stored_types
from tests.support import PROVIDER, assert_close, count, feed_for, rule, session, to_float16


@pytest.mark.parametrize("layers", [False, True])
@pytest.mark.parametrize(("outlier", "dtype"), [(10, "float16"), (1e5, "float32")])
def test_outliers_keep_only_the_residual_stream_in_float32(outlier, dtype, layers):
    half, report = converted(t5_with_outliers(outlier), layers=layers, guards=False)
    assert [block.dtype for block in report.fused] == ["float16"] * 2
    assert (stored_types(half)["up1"], stored_types(half)["down1"]) == ("float16", dtype)
    assert ("for large values" in kept(report).values()) == (dtype == "float32")
    assert cast_pairs(half) == []


@pytest.mark.filterwarnings("ignore:overflow")
def test_converting_everything_overflows_on_those_outliers():
    model = t5_with_outliers(2e4)
    assert "overflows float16" in verify(model, to_float16(model)).problem


@pytest.mark.parametrize(
    "name",
    [
        *("mask_added", "mask_arithmetic", "mask_clamped", "mask_two_kinds"),
        *("mask_where", "nan_guard", "second_mask", "softmax_written_out", "inside_if"),
        *("inside_loop", "inside_function", "standard_attention"),
    ],
)
def test_blocks_fuse_as_they_do_in_float32(name):
    _, report = converted(rule(name), guards=False)
    expected = [("float16", block.mask) for block in analyze(rule(name)).fused]
    assert [(block.dtype, block.mask) for block in report.fused] == expected


@pytest.mark.parametrize("name", ["mask_added", "mask_padding"])
def test_fills_stay_hiding_and_finite(name):
    model = rule(name)
    half, _ = converted(model, guards=False)
    feed = feed_for(model, {"B": 3, "S": 6, "T": 6}, "holes")
    (expected,) = session(model).run(None, feed)
    feed |= {each: feed[each].astype(np.float16) for each in feed.keys() & {"k", "v"}}
    (actual,) = session(half, PROVIDER).run(None, feed)
    assert np.isfinite(actual).all()
    assert_close(expected[1:], actual[1:], 1e-2)  # The first row has no visible key.


def test_scores_beyond_float16_are_left_to_the_fused_kernel():
    model = rule("textbook", ("{0.25}", "{1e-4}"))
    feed = feed_for(model, {"B": 2, "S": 5, "T": 7})
    feed |= {each: feed[each] * 100 for each in ("q", "k")}
    _, report = converted(model, inputs=feed)
    assert [block.dtype for block in report.fused] == ["float16"]
    assert kept(report)["product"] == "for large values"


def test_an_input_that_layers_read_keeps_its_type_though_it_also_serves_as_keys():
    model = rule("first_token", ("k = MatMul(n, wk)", "k = Identity(x)"))
    half, report = converted(model)
    assert report.float16.caches == ()
    assert half.graph.input == model.graph.input


def test_rotations_convert_even_if_other_steps_must_stay_in_float32():
    drowning = ("x2 = Tanh(y1)", "u = Add(y1, large) d = Sub(u, large) x2 = Tanh(d)")
    model = embedder(drowning, ("<float zero", "<float large = {4000}, float zero"), norm=NO_NORM)
    half, report = converted(model, layers=True)
    assert "only layers" in kept(report)["y1"]
    assert not {"q1_c", "q1_d", "k2_e"} & set(kept(report))
    assert count(half, "Neg") == 0
    assert any("casts" in each for each in report.notes)
