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


def test_weights_that_are_only_stored_in_float16_do_not_loosen_the_limit():
    def scaled(gain):
        body = "wide = Cast <to = 1> (w) h = MatMul(x, wide) y = Mul(h, gain)"
        return build("float[B,4] x", "float[B,4] y", body, w=np.eye(4, dtype=np.float16), gain=gain)

    assert verify(scaled(1.0), scaled(1.0001)).passed
    assert not verify(scaled(1.0), scaled(1.01)).passed


def test_outputs_that_could_not_be_compared_are_named():
    body = "y = Relu(x) root = Sqrt(x) none = Slice(x, zero, zero)"
    outputs = "float[B,4] y, float[B,4] root, float[0,4] none"
    model = build("float[B,4] x", outputs, body, zero=[0])
    assert verify(model, model, dims={"B": 9}).unchecked == (
        "the output 'root' where the original gives NaN",
        "the output 'none', which was always empty",
    )


def test_blocks_that_agree_do_not_excuse_a_conversion():
    """The sine amplifies the rounding of float16, and the original has no such noise."""

    def waved(dtype):
        body = f"""narrow = Cast <to = {dtype}> (x) c = Cast <to = 1> (narrow)
            {_ATTENTION.replace("y =", "heads =")} angle = Mul(heads, gain) y = Sin(angle)"""
        return build("float[B,16,S] x", "float[B,S,16] y", body, scale=0.25, gain=500.0)

    assert "the output 'y' differs" in verify(waved(1), waved(10)).problem


def masked(step):
    inputs = "float[B,16,S] c, float[B,S,S] mask"
    body = _ATTENTION.replace("y = MatMul(weights,", f"{step} y = MatMul(kept,")
    return build(inputs, "float[B,S,16] y", body, scale=0.25, zero=[0], one=[1])


def test_a_mask_that_multiplies_holds_ones_and_zeros():
    """With the 0 and the lowest number of an added mask, unpadded rows would all be 0."""
    squared = "twice = Mul(weights, mask) kept = Mul(twice, mask)"
    assert verify(masked("kept = Mul(weights, mask)"), masked(squared)).passed


def test_a_mask_with_a_row_for_each_query_has_rows_that_differ():
    first_row = "row = Slice(mask, zero, one, one) kept = Mul(weights, row)"
    assert not verify(masked("kept = Mul(weights, mask)"), masked(first_row)).passed
