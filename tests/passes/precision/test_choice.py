"""What stays in float32, each beside a near miss that converts."""

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import FuseError
from onnx_sdpa_fuse.report.text import render
from tests.passes.precision.models import WIDTH, between_layers, build
from tests.passes.precision.support import cast_pairs, converted, kept, stored_types

SQUARE, X, Y = (WIDTH, WIDTH), f"float[B,S,{WIDTH}] x", f"float[B,S,{WIDTH}] y"
INTEGERS = np.random.default_rng(0).integers(-100, 100, SQUARE).astype(np.int8)
SCALED = "u = Mul(h, k) v = MatMul(u, w) z = Div(v, k)"
GUARDED = "r = Relu(h) d = Add(r, k) s = Mul(r, h) z = Div(s, d)"
INDEXED = "a = Mul(h, k) i = Cast <to = 7> (a) z = GatherElements <axis = 2> (h, i)"
FROM_SHAPE = "n = Shape <start = 2> (h) f = CastLike(n, k) r = Sqrt(f) z = Div(h, r)"
NORM = "s = Mul(h, h) m = {} d = Add(m, k) r = Sqrt(d) z = Div(h, r)"


@pytest.mark.parametrize(
    ("body", "k", "reason", "names"),
    [
        (SCALED, 1e5, "large values", "uv"),
        (SCALED, 5000.0, "large values", "uv"),  # It fits, but with no room to grow.
        (SCALED, 100.0, "", ""),
        (SCALED, 1e-7, "tiny values", "uv"),
        (SCALED, 1e-2, "", ""),
        (GUARDED, 1e-12, "small values before", "rdz"),
        (GUARDED, 1.0, "", ""),
        (FROM_SHAPE, 3.0, "", ""),
        (NORM.format("ReduceMean(s, last)"), 1.0, "norms", "smdrz"),
        (NORM.format("ReduceMax(s, last)"), 1.0, "", ""),
        ("a = Mul(h, k) z = Sin(a)", 3.0, "angles", "az"),
        ("a = Mul(h, k) z = Tanh(a)", 3.0, "", ""),
        ("z = Add(h, k)", 1e-6, "", ""),  # A tiny bias only loses its own digits.
        (INDEXED, 0.01, "sizes", "a"),
        ("a = Mul(h, k) z = Mish(a)", 3.0, "float16 kernel", "z"),
        ("a = Mul(h, k) z = Sign(a)", 3.0, "can lose too much", "z"),
        ("u = Add(h, k) z = Sub(u, k)", 4000.0, "only layers", "u"),  # The sum drowns `h`.
        ("u = Add(h, k) z = Sub(u, k)", 1.0, "", ""),
    ],
)
def test_nodes_stay_in_float32_for_a_reason(body, k, reason, names):
    half, report = converted(between_layers(body, k=k, w=SQUARE, last=[-1]))
    assert set(kept(report)) >= set(names)
    assert bool(kept(report)) == bool(names)
    assert all(reason in kept(report)[name] for name in names)
    assert [stored_types(half)[name] for name in ("w_in", "w_out")] == ["float16"] * 2
    assert cast_pairs(half) == []


def test_angles_from_a_time_step_are_not_rounded():
    body = "a = Mul(t, rates) s = Sin(a) h = MatMul(x, w) z = Add(h, s) y = MatMul(z, w)"
    half, report = converted(build(f"{X}, float[1] t", Y, body, w=SQUARE, rates=(WIDTH,)))
    assert stored_types(half) == {"w": "float16", "rates": "float32"}
    assert set(kept(report)) == {"a", "s"}


def test_a_product_of_few_coordinates_and_frequencies_is_no_learned_layer():
    body = "a = MatMul(t, rates) s = Sin(a) h = MatMul(x, w) z = Add(h, s) y = MatMul(z, w)"
    half, _ = converted(build(f"{X}, float[1,2] t", Y, body, w=SQUARE, rates=(2, WIDTH)))
    assert stored_types(half) == {"w": "float16", "rates": "float32"}


def test_scales_of_a_resize_keep_their_bits():
    """37 * (16 / 37) in float16 is less than 16."""
    body = 'c = Conv(x, w) y = Resize <mode = "cubic"> (c, , scales)'
    scales = [1, 1, 16.001 / 37, 16.001 / 37]
    model = build("float[B,3,37,37] x", "float[B,4,16,16] y", body, w=(4, 3, 1, 1), scales=scales)
    assert stored_types(converted(model)[0]) == {"w": "float16", "scales": "float32"}


def test_a_weight_that_both_types_read_is_stored_once():
    half, _ = converted(between_layers("u = Mul(h, k) v = MatMul(u, w_in) z = Div(v, k)", k=1e6))
    assert stored_types(half) == {"w_in": "float32", "w_out": "float16", "k": "float32"}


def test_tied_embeddings_become_one_float16_table():
    body = "e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t)"
    half, _ = converted(build("int64[B,S] ids", "float[B,S,50] y", body, table=(50, WIDTH)))
    assert stored_types(half) == {"table": "float16"}


@pytest.mark.parametrize(
    "body",
    [
        "w = DequantizeLinear(q, step) z = MatMul(h, w)",
        "a, s, zero = DynamicQuantizeLinear(h) i = MatMulInteger(a, q, zero)"
        " f = Cast <to = 1> (i) both = Mul(s, step) z = Mul(f, both)",
    ],
)
def test_quantised_weights_are_left_as_they_are(body):
    half, _ = converted(between_layers(body, q=INTEGERS, step=0.002))
    assert stored_types(half) == {
        **{"w_in": "float16", "w_out": "float16"},
        **{"q": "int8", "step": "float32"},
    }


@pytest.mark.parametrize(
    "body",
    [
        "parts = SplitToSequence(h) z = ConcatFromSequence <axis = 0> (parts)",
        "z = Scan <num_scan_inputs = 1, body = row (float[S,32] s) => (float[S,32] t)"
        " { t = Relu(s) }> (h)",
        "d = Cast <to = 10> (h) e = Mul(d, d) z = Cast <to = 1> (e)",
        "d = Cast <to = 11> (h) e = Mul(d, d) z = Cast <to = 1> (e)",
        "n, mean, inverse = LayerNormalization(h, gain) z = Mul(n, inverse)",
    ],
    ids=["sequence", "scan", "own float16", "double", "statistics"],
)
def test_other_types_nearby_do_not_get_mixed(body):
    half, _ = converted(between_layers(body, gain=np.ones(WIDTH)))
    onnx.checker.check_model(half, full_check=True)
    assert stored_types(half)["w_in"] == "float16"


def test_a_written_out_layer_norm_becomes_one_node():
    """onnxruntime would fuse it across the Casts, to a node that does not load."""
    body = """mean = ReduceMean(h, last) c = Sub(h, mean) s = Pow(c, two) v = ReduceMean(s, last)
        d = Add(v, tiny) r = Sqrt(d) n = Div(c, r) g = Mul(n, gain) z = Add(g, gain)"""
    half, report = converted(between_layers(body, last=[-1], two=2.0, tiny=1e-12, gain=(WIDTH,)))
    operators = [node.op_type for node in half.graph.node]
    assert operators == ["Cast", "MatMul", "LayerNormalization", "MatMul", "Cast"]
    assert kept(report) == {}


def test_given_inputs_decide_the_range():
    model = between_layers(SCALED, k=100.0, w=SQUARE)
    loud = np.random.default_rng(0).standard_normal((2, 5, WIDTH), np.float32) * 300
    _, report = converted(model, inputs={"x": loud})
    assert set(kept(report)) == {"u", "v"}
    assert "given inputs" in render(report, explain=True)
    assert "pass --inputs" not in str(report)


def test_the_report_gives_the_smallest_headroom_and_its_source():
    model = between_layers("z = Mul(h, k)", k=1000.0, w_in=np.eye(WIDTH), w_out=np.eye(WIDTH) / 9)
    _, report = converted(model, inputs={"x": np.full((1, 1, WIDTH), -4, np.float32)})
    assert report.float16.smallest_headroom == pytest.approx(65504 / 4000)
    assert "headroom is 16.4x, at 'z'" in " ".join(render(report, explain=True).split())
    assert "Real ones are safer" in " ".join(str(converted(model)[1]).split())


def test_a_model_whose_layers_all_overflow_is_refused():
    with pytest.raises(FuseError, match=r"no safe conversion .* for large values"):
        converted(build(X, Y, "y = MatMul(x, w)", w=np.eye(WIDTH) * 1e6))


def test_a_conversion_that_ruins_an_output_is_refused():
    body = "h = MatMul(x, w) a = Mul(h, k) y = Sin(a)"
    with pytest.raises(FuseError, match=r"no safe conversion .* cosine similarity"):
        converted(build(X, Y, body, w=SQUARE, k=1e5))
