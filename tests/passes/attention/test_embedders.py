"""Causal embedders under `fast`: left padding without a bias, and norms within attention."""

import numpy as np
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from tests import support
from tests.support import assert_close, count, runnable, session, with_equivalents

LEFT = "if left-padded"
STEADY = {"fast": True, "lengths": "steady"}
_NORM = """@4 = Reshape(@p, by_head) @sq = Mul(@4, @4) @ms = ReduceMean(@sq, last)
    @ep = Add(@ms, PART_epsilon) @rt = Sqrt(@ep) @un = Div(@4, @rt) @m = Mul(@un, PART_gain)
    @t = Transpose <perm = [0, 2, 1, 3]> (@m)"""
_NORM_AFTER_TRANSPOSE = """@3 = Reshape(@p, by_head) @4 = Transpose <perm = [0, 2, 1, 3]> (@3)
    @sq = Mul(@4, @4) @ms = ReduceMean(@sq, last) @ep = Add(@ms, PART_epsilon) @rt = Sqrt(@ep)
    @un = Div(@4, @rt) @t = Mul(@un, PART_gain)"""
NO_NORM = "@4 = Reshape(@p, by_head) @t = Transpose <perm = [0, 2, 1, 3]> (@4)"
_ROTATION = """@a = Slice(@t, at0, turned, last) @l = Slice(@a, at0, half, last)
    @h = Slice(@a, half, far, last) @n = Neg(@h) @s = Concat <axis = -1> (@n, @l)
    @c = Mul(@a, cos) @e = Mul(@s, sin) @d = Add(@c, @e)"""
_WHOLE = "@ = Identity(@d)"
_PARTIAL = "@b = Slice(@t, turned, far, last) @ = Concat <axis = -1> (@d, @b)"
_ATTENTION = """vp# = MatMul(x#, wv) v4# = Reshape(vp#, by_head)
    v# = Transpose <perm = [0, 2, 1, 3]> (v4#)
    k5# = Unsqueeze(k#, at2) k6# = Expand(k5#, twice) k7# = Reshape(k6#, every_head)
    v5# = Unsqueeze(v#, at2) v6# = Expand(v5#, twice) v7# = Reshape(v6#, every_head)
    keys# = Transpose <perm = [0, 1, 3, 2]> (k7#) product# = MatMul(q#, keys#)
    scaled# = Mul(product#, scale) scores# = Add(scaled#, bias) weights# = Softmax(scores#)
    heads# = MatMul(weights#, v7#) merged# = Transpose <perm = [0, 2, 1, 3]> (heads#)
    a# = Reshape(merged#, flat) o# = MatMul(a#, wo) y# = Add(o#, x#)"""
MASKS = {
    "unpadded": [[1] * 7] * 2,
    "left": [[0, 0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 1]],
    "one full row": [[1] * 7, [0, 0, 0, 1, 1, 1, 1]],
    "right": [[1, 1, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0]],
    "both sides": [[0, 0, 1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 0, 0]],
    "holes": [[0, 1, 0, 0, 1, 1, 1], [1, 1, 0, 1, 0, 1, 1]],
}
# Evenly spaced positions would give the same scores whether or not they moved with their tokens.
SHARED_POSITIONS = (
    "given = Identity(positions)",
    "squares = Mul(places, places) given = Unsqueeze(squares, at0)",
)
WINDOW = ("And(is_past, keep)", "And(is_near, keep)")


def embedder(*replacements, norm=_NORM, size=16, turned=None):
    """Two layers whose four query heads share two key heads. Its positions may be any numbers."""
    turned = turned or size
    operand = f"@p = MatMul(x#, wPART) {norm} {_ROTATION} {_WHOLE if turned == size else _PARTIAL}"
    layer = " ".join(operand.replace("PART", each).replace("@", f"{each}#_") for each in "qk")
    layer = f"{layer} {_ATTENTION}".replace("#_ ", "# ")
    text = f"""<ir_version: 9, opset_import: ["": 18]>
        embedder (float[B,S,8] x1, int64[B,S] mask, int64[B,S] positions) => (float[B,S,8] y)
        <float zero = {{0}}, float lowest = {{-3.4028234e38}}, float scale = {{0.8}},
         float q_epsilon = {{1e-6}}, float k_epsilon = {{0.5}}, int64 first = {{0}},
         int64 one = {{1}}, int64 reach = {{-3}}, int64[1] at0 = {{0}}, int64[1] at1 = {{1}},
         int64[1] at2 = {{2}}, int64[1] last = {{-1}}, int64[1] far = {{1000}},
         int64[1] half = {{{turned // 2}}}, int64[1] turned = {{{turned}}},
         int64[2] middle = {{1, 2}}, int64[3] flat = {{0, 0, -1}}, int64[3] twice = {{2, 1, 1}},
         int64[4] by_head = {{0, 0, -1, {size}}}, int64[4] every_head = {{0, 4, -1, {size}}},
         float[{turned // 2}] frequencies, float[{size}] q_gain, float[{size}] k_gain,
         float[8,{4 * size}] wq, float[8,{2 * size}] wk, float[8,{2 * size}] wv,
         float[{4 * size},8] wo>
        {{ flags = Cast <to = 9> (mask) keep = Unsqueeze(flags, middle)
           shape = Shape(mask) length = Gather(shape, one) places = Range(first, length, one)
           rows = Unsqueeze(places, at1) distance = Sub(places, rows)
           is_past = LessOrEqual(distance, first) is_recent = Greater(distance, reach)
           is_near = And(is_past, is_recent) visible = And(is_past, keep)
           bias = Where(visible, zero, lowest)
           given = Identity(positions) numbers = Cast <to = 1> (given)
           column = Unsqueeze(numbers, last) halves = Mul(column, frequencies)
           angles = Concat <axis = -1> (halves, halves) cos3 = Cos(angles) sin3 = Sin(angles)
           cos = Unsqueeze(cos3, at1) sin = Unsqueeze(sin3, at1)
           {layer.replace("#", "1")} x2 = Tanh(y1) {layer.replace("#", "2")} y = Tanh(y2) }}"""
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    return support.with_weights(support.parse(text))


def feed_of(mask):
    random = np.random.default_rng(0)
    inputs = random.standard_normal((2, 7, 8), np.float32) / 2
    return {"x1": inputs, "mask": np.array(mask), "positions": random.integers(0, 30, (2, 7))}


def assert_agree(reference, candidate, tolerance=2e-2):
    """Only positions before a row's first real token see no key, and are free."""
    for mask in MASKS.values():
        (expected,), (actual,) = (each.run(None, feed_of(mask)) for each in (reference, candidate))
        kept = np.cumsum(mask, 1) > 0
        assert np.isfinite(actual).all()
        assert_close(expected[kept], actual[kept], tolerance)


def converted(model, **options):
    """Return the first block's routes, and the result once it has given the same outputs."""
    fused = fuse_sdpa(model, fast=True, **options)
    assert_agree(session(model, optimise=False), session(runnable(fused), support.PROVIDER))
    return [each.when for each in analyze(model, fast=True, **options).fused[0].routes], fused


def count_with_norms(model):
    return sum(any(node.input[14:15]) for node in support.nodes(model.graph))


FORMS = {
    "plain": lambda: embedder(),
    "shared positions": lambda: embedder(SHARED_POSITIONS),
    "norm after the transpose": lambda: embedder(norm=_NORM_AFTER_TRANSPOSE),
    "partial rotation": lambda: embedder(size=32, turned=16),
    "heads of 80": lambda: embedder(size=80),
    "heads of 256": lambda: embedder(size=256),
}


@pytest.mark.parametrize(("lengths", "takers"), [("varying", 0), ("steady", 4)])
@pytest.mark.parametrize("form", FORMS)
def test_left_padding_needs_no_bias_and_the_operator_takes_the_norms(form, lengths, takers):
    routes, fused = converted(FORMS[form](), lengths=lengths)
    assert routes == ["if unpadded", LEFT, "otherwise"]
    assert count_with_norms(fused) == count(fused, "GroupQueryAttention") == takers
    assert fuse_sdpa(fused, fast=True, lengths=lengths) == fused


@pytest.mark.skipif(support.PROVIDER != CUDA, reason="needs onnxruntime with CUDA")
@pytest.mark.parametrize("form", FORMS)
def test_the_equivalent_agrees_with_the_kernel(form):
    fused = fuse_sdpa(FORMS[form](), **STEADY)
    assert_agree(session(with_equivalents(fused)), session(fused, CUDA))


def test_a_window_moves_along_with_the_real_tokens():
    model = embedder(WINDOW)
    fused = fuse_sdpa(model, fast=True)
    assert LEFT in [each.when for each in analyze(model, fast=True).fused[0].routes]
    assert count_with_norms(fused) == 4
    reference, candidate = session(model), session(runnable(fused), support.PROVIDER)
    for mask in MASKS.values():
        real = np.array(mask) == 1
        outputs = (each.run(None, feed_of(mask))[0][real] for each in (reference, candidate))
        assert_close(*outputs, 2e-2)


def test_layers_that_would_move_their_tokens_in_different_runs_move_none():
    second = "near = And(is_near, keep) own = Where(near, zero, lowest) scores2 = Add(scaled2, own)"
    model = embedder(("scores2 = Add(scaled2, bias)", second), norm=NO_NORM)
    routes = analyze(model, fast=True).fused[0].routes
    assert [each.when for each in routes] == ["if unpadded", "otherwise"]


def test_the_presents_of_all_layers_but_the_last_are_read_so_that_they_are_freed():
    fused = fuse_sdpa(embedder(), **STEADY)
    read = {name for node in support.nodes(fused.graph) for name in node.input}
    nodes = (each for each in support.nodes(fused.graph) if each.op_type == "GroupQueryAttention")
    assert [set(node.output[1:]) <= read for node in nodes] == [True, False] * 2


def test_without_norms_the_rotation_stays_outside_and_moves_too():
    routes, fused = converted(embedder(norm=NO_NORM), lengths="steady")
    assert LEFT in routes
    assert count(fused, "GroupQueryAttention") == 0


@pytest.mark.parametrize(
    "change",
    [
        ("float[16] q_gain", "float[4,16] q_gain"),
        ("k_epsilon = {0.5}", "k_epsilon = {0}"),
        ("ReduceMean(k1_sq, last)", "ReduceMean(k1_sq, at2)"),
        ("k1_m = Mul(k1_un, k_gain)", "k1_m = Identity(k1_4)"),
        ("y = Tanh(y2)", "top = ReduceMax <keepdims = 0> (q1_m) y = Mul(y2, top)"),
        ("Mul(product1, scale)", "Mul(product1, by_head_scale)"),
    ],
    ids=["gain by head", "no epsilon", "over the heads", "query alone", "read", "scale by head"],
)
def test_a_norm_that_the_operator_lacks_stays_outside(change):
    model = embedder(change, ("wo>", "wo, float[4,1,1] by_head_scale>"))
    fused = fuse_sdpa(model, **STEADY)
    assert count_with_norms(fused) <= 2  # Those of the second layer.
    feed = feed_of(MASKS["unpadded"])
    outputs = (session(each, support.PROVIDER).run(None, feed) for each in (model, runnable(fused)))
    assert_close(*(each[0] for each in outputs), 2e-2)


_NORM_NODE = """@4 = Reshape(@p, by_head) @m = SimplifiedLayerNormalization(@4, PART_gain)
    @t = Transpose <perm = [0, 2, 1, 3]> (@m)"""
NORM_NODES = {
    "as it is": ((), 4),
    "gain by head": ([("float[16] q_gain", "float[4,16] q_gain")], 0),
    "no epsilon": ([("Normalization(", "Normalization <epsilon = 0.0> (")], 0),
    "over the heads": ([("Normalization(", "Normalization <axis = 2> (")], 0),
    "one head, repeated after its norm": (
        [
            (
                "k1_t = Transpose <perm = [0, 2, 1, 3]> (k1_m)",
                "k1_o = Transpose <perm = [0, 2, 1, 3]> (k1_m) k1_t = Expand(k1_o, twice)",
            ),
            ("MatMul(x1, wk)", "MatMul(x1, one_head)"),
            ("wo>", "wo, float[8,16] one_head>"),
        ],
        2,
    ),
}


def test_so_does_a_norm_node_whose_input_is_wider_than_its_gain():
    wide = _NORM_NODE.replace("@m =", "@w = Cast <to = 11> (@4) @m =").replace("n(@4,", "n(@w,")
    assert count_with_norms(fuse_sdpa(support.to_float16(embedder(norm=_NORM_NODE)), **STEADY)) == 4
    assert count_with_norms(fuse_sdpa(support.to_float16(embedder(norm=wide)), **STEADY)) == 0


@pytest.mark.parametrize("case", NORM_NODES)
def test_so_does_such_a_norm_that_is_one_node_already(case):
    changes, takers = NORM_NODES[case]
    assert count_with_norms(fuse_sdpa(embedder(*changes, norm=_NORM_NODE), **STEADY)) == takers


@pytest.mark.parametrize(
    "change",
    [("x2 = Tanh(y1)", "x2 = CumSum(y1, one)"), ("y = Tanh(y2)", "y = CumSum(y2, one)")],
    ids=["between the layers", "after them"],
)
def test_a_step_that_reads_padding_keeps_the_bias(change):
    routes = analyze(embedder(change), fast=True).fused[0].routes
    assert [each.when for each in routes] == ["if unpadded", "otherwise"]


@pytest.mark.parametrize(
    "options", [{"float16": True, "layers": True}, {"fast": True, "device": "cpu"}], ids=str
)
def test_both_need_the_flag_and_the_device(options):
    report = analyze(embedder(), lengths="steady", **options)
    assert LEFT not in [each.when for each in report.fused[0].routes]
    assert report.cuda_operators == ()


@pytest.mark.parametrize(
    ("name", "route"),
    [("left", LEFT), ("one full row", LEFT), ("both sides", "otherwise"), ("holes", "otherwise")],
)
def test_each_padding_takes_its_route(name, route):
    """Only that branch is spoiled, so only its inputs give other outputs."""
    model = embedder()
    fused = fuse_sdpa(model, fast=True)
    graphs = (each.g for node in support.nodes(fused.graph) for each in node.attribute)
    (branch,) = (graph for graph in graphs if graph.doc_string == route)
    next(node for node in branch.node if node.op_type == "Tanh").op_type = "Cos"
    feed, spoiled = feed_of(MASKS[name]), session(runnable(fused), support.PROVIDER)
    (expected,), (actual,) = (each.run(None, feed) for each in (session(model), spoiled))
    assert np.abs(expected - actual)[feed["mask"] == 1].max() > 0.1


def test_the_result_verifies_and_says_that_it_needs_cuda():
    model = embedder()
    assert verify(model, fuse_sdpa(model, **STEADY)).passed
    report = analyze(model, **STEADY)
    assert (report.cuda_operators, report.oldest_onnxruntime) == (("GroupQueryAttention",), "1.32")
