"""What a model's own rounding excuses: near ties, amplified digits, and integer activations."""

import copy

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from tests.passes.precision.models import WIDTH, build
from tests.support import feed_for, rule
from tests.test_quantised import saved_by

X = f"float[B,S,{WIDTH}] x"
SQUARE = (WIDTH, WIDTH)
CHOICES = {
    "bool": ["y = Greater(h, edge)", "y = LessOrEqual(edge, h)", "y = Less(h, g)"],
    "float": ["y = Sign(h)", "y = Floor(h)", "y = Ceil(h)", "y = Round(h)"],
    "int64": ["s = Mul(h, ten) y = Cast <to = 7> (s)"],
}


def choosing(dtype, tail):
    body = f"h = MatMul(x, w) g = MatMul(h, w) {tail}"
    return build(X, f"{dtype}[B,S,{WIDTH}] y", body, w=SQUARE, edge=0.3, ten=10.0, zero=0.0)


@pytest.mark.parametrize(("dtype", "tail"), [(k, e) for k, v in CHOICES.items() for e in v])
def test_a_near_tie_may_fall_either_way(dtype, tail):
    model = choosing(dtype, tail)
    found = verify(model, fuse_sdpa(model, float16=True), dims={"B": 8})
    assert found.passed
    assert found.pinned_choices == ("y",)


@pytest.mark.parametrize(
    ("dtype", "right", "wrong"),
    [
        ("bool", "y = Greater(h, edge)", "y = Greater(h, zero)"),
        ("bool", "y = Greater(h, edge)", "y = Greater(g, edge)"),
        ("bool", "r = Relu(h) y = Greater(r, zero)", "r = Relu(h) y = GreaterOrEqual(r, zero)"),
        ("float", "y = Round(h)", "y = Floor(h)"),
    ],
)
def test_another_rule_is_no_near_tie(dtype, right, wrong):
    assert not verify(
        choosing(dtype, right), fuse_sdpa(choosing(dtype, wrong), float16=True)
    ).passed


def vocoder(radians, epsilon=1e-5, wave="Sin"):
    """A norm that is written out, and then a wave whose pitch is summed over time."""
    body = f"""h = MatMul(x, w) mean = ReduceMean(h, last) centred = Sub(h, mean)
        square = Mul(centred, centred) variance = ReduceMean(square, last)
        floored = Add(variance, epsilon) spread = Sqrt(floored) normed = Div(centred, spread)
        scaled = Mul(normed, gain) pitch = MatMul(scaled, w) turns = CumSum(pitch, time)
        phase = Mul(turns, radians) y = {wave}(phase)"""
    constants = {"w": SQUARE, "gain": np.linspace(0.9, 1.1, WIDTH), "last": [-1], "time": 1}
    return build(X, f"float[B,S,{WIDTH}] y", body, radians=radians, epsilon=epsilon, **constants)


def test_the_limit_follows_what_the_last_digits_do_to_the_original():
    found = verify(vocoder(300.0), fuse_sdpa(vocoder(300.0), layers=True))
    assert found.passed
    assert 1e-3 < found.largest_error < found.tolerance < 0.1
    assert "own last digits" in str(found)
    assert not verify(vocoder(300.0), vocoder(300.0, epsilon=1e-4)).passed


def test_where_a_wave_is_all_noise_its_phase_is_compared():
    assert verify(vocoder(1e6), fuse_sdpa(vocoder(1e6), layers=True)).passed
    assert "the angle of 'y'" in verify(vocoder(1e6), vocoder(1e6, epsilon=1e-2)).problem
    assert "the output 'y'" in verify(vocoder(1e6), vocoder(1e6, wave="Cos")).problem


def test_amplified_rounding_of_float16_is_not_excused():
    assert "the output 'y'" in analyze(vocoder(300.0), fast=True).declined[0].reason


class Samples(quantization.CalibrationDataReader):
    def __init__(self, model):
        self._feeds = iter([feed_for(model, {"B": 2, "S": 11, "T": 11})])

    def get_next(self):
        return next(self._feeds, None)


def in_static_int8(form):
    dense = rule("textbook")
    settings = {"quant_format": form, "op_types_to_quantize": ["MatMul"]}
    return saved_by(lambda to: quantization.quantize_static(dense, to, Samples(dense), **settings))


@pytest.mark.parametrize("form", quantization.QuantFormat)
@pytest.mark.parametrize(("factor", "passes"), [(1.00001, True), (1.02, False)])
def test_a_static_int8_model_is_compared_without_its_rounding(form, factor, passes):
    model = in_static_int8(form)
    other = copy.deepcopy(model)
    scale = next(each for each in other.graph.initializer if each.name == "scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32(0.25 * factor), "scale"))
    found = verify(model, other)
    assert (found.passed, found.tolerance, found.unchecked) == (passes, 1e-3, ())
    assert found.quantisation_noise > 0.01


def test_other_weights_leave_the_noise_in_and_that_is_said():
    def quantised(gain):
        weights = np.random.default_rng(0).standard_normal(SQUARE) + gain
        dense = build(X, f"float[B,S,{WIDTH}] y", "y = MatMul(x, w)", w=weights)
        return saved_by(lambda path: quantization.quantize_dynamic(dense, path))

    assert verify(quantised(0.02), quantised(0.02)).unchecked == ()
    assert "different weights" in str(verify(quantised(0.02), quantised(0.021)))
