"""Wrong results that a careless check would pass, and right ones that it would fail."""

import numpy as np

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from tests.passes.precision.models import build

_ATTENTION = """frames = Transpose <perm = [0, 2, 1]> (c) product = MatMul(frames, c)
    scores = Mul(product, scale) weights = Softmax(scores) y = MatMul(weights, frames)"""


def speech_model(scale, samples="samples"):
    """As in wav2vec2, 400 samples make the first frame and 320 each further one."""
    body = f"wave = Unsqueeze(input_values, axis) c = Conv <strides = [320]> (wave, w) {_ATTENTION}"
    interface = f"float[batch,{samples}] input_values", "float[batch,?,16] y"
    filters = np.random.default_rng(0).standard_normal((16, 1, 400)) / 20
    return build(*interface, body, w=filters, axis=[1], scale=scale)


def test_audio_is_long_enough_to_show_wrong_attention():
    assert verify(speech_model(0.25), fuse_sdpa(speech_model(0.25))).passed
    assert not verify(speech_model(0.25), speech_model(-0.5)).passed


def test_a_block_that_sees_one_key_is_named():
    model = speech_model(0.25)
    one_frame = {"input_values": np.ones((1, 400), np.float32)}
    assert verify(model, fuse_sdpa(model), inputs=one_frame).unexercised_blocks
    assert not verify(model, fuse_sdpa(model)).unexercised_blocks


def test_rounding_that_the_cpu_would_optimise_away_is_seen():
    interface = "float[B,32] x, float[B,32] t", "float[B,32] y"
    exact = build(*interface, "a = Add(x, t) y = Sin(a)")
    rounded = build(
        *interface,
        "u = Cast <to = 10> (x) v = Cast <to = 10> (t) w = Add(u, v) a = Cast <to = 1> (w)"
        " y = Sin(a)",
    )
    x = np.random.default_rng(0).standard_normal((2, 32), np.float32)
    assert verify(exact, rounded, inputs={"x": x, "t": x}).passed
    assert not verify(exact, rounded, inputs={"x": x, "t": x + 3000}).passed


def test_near_ties_in_top_k_are_no_failure_and_are_reported():
    body = """h = MatMul(x, w) logits = MatMul(h, classes)
        best = ReduceMax <keepdims = 0> (logits, last) top, at = TopK(best, k)
        picked = Gather(h, at) y = MatMul(picked, box)"""
    constants = {"w": (16, 16), "classes": (16, 5), "box": (16, 4), "k": [100], "last": [-1]}
    model = build("float[2000,16] x", "float[100,4] y", body, **constants)
    verification = verify(model, fuse_sdpa(model, float16=True))
    assert verification.passed
    assert verification.pinned_choices == analyze(model, float16=True).float16.pinned_choices != ()
    other = build("float[2000,16] x", "float[100,4] y", body.replace("Max", "Min"), **constants)
    assert not verify(model, other).passed
