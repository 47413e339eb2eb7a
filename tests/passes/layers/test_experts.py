"""Experts whose weights are gathered for each token become one MoE node."""

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.judging.cuts import Cut
from onnx_sdpa_fuse.check.judging.routers import Router
from onnx_sdpa_fuse.precisions import HALF
from tests import support
from tests.passes.cache.generator import LLAMA, decoder_of
from tests.passes.cache.models import Loop
from tests.support import assert_close, count, session

ON_THE_CPU = {"layers": True, "device": "cpu"}
STORED = """float[32,5] router, float[5,48,32] first, float[5,32,24] second, float[5,48] first_bias,
    float[5,32] second_bias, float[5,32,48] turned, float[5,24,32] other, float limit = {0.5},
    float minus_limit = {-0.5}, float slope = {1.702}, float unit = {1}, int64[1] k = {2},
    int64[2] by_token = {-1, 32}, int64[3] copies = {1, 2, 1}, int64[3] by_choice = {-1, 2, 32},
    int64[1] all = {-1}, int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] a2 = {2},
    int64[1] end = {48}, int64 i0 = {0}, int64 i3 = {3}, int64 i4 = {4}"""
BODY = """tokens = Reshape(x, by_token) routed = MatMul(tokens, router) shares = Softmax(routed)
    best, chosen = TopK(shares, k) sum = ReduceSum(best, all) weighing = Div(best, sum)
    single = Unsqueeze(tokens, a1) copied = Expand(single, copies)
    inputs = Reshape(copied, by_token)
    ids = Reshape(chosen, all) w1 = Gather(first, ids) upright = Unsqueeze(inputs, all)
    p1 = MatMul(w1, upright) both = Squeeze(p1, all) g, u = Split <axis = 1, num_outputs = 2> (both)
    opened = Sigmoid(g) active = Mul(g, opened) inner = Mul(active, u)
    w2 = Gather(second, ids) standing = Unsqueeze(inner, all) p2 = MatMul(w2, standing)
    results = Reshape(p2, by_choice) factors = Unsqueeze(weighing, all)
    weighed = Mul(results, factors) mixed = ReduceSum <keepdims = 0> (weighed, a1)
    whole = Shape(x) back = Reshape(mixed, whole) y = Add(back, x)"""
SPLIT = "g, u = Split <axis = 1, num_outputs = 2> (both)"
IN_TURNS = "g = Slice(both, a0, end, a1, a2) u = Slice(both, a1, end, a1, a2)"
CLAMPED = (
    "opened = Sigmoid(g) active = Mul(g, opened) inner = Mul(active, u)",
    'low = Clip(g, "", limit) steep = Mul(low, slope) opened = Sigmoid(steep)'
    " active = Mul(low, opened) near = Clip(u, minus_limit, limit) shifted = Add(near, unit)"
    " inner = Mul(shifted, active)",
)
FORMS = {
    "renormalised": [],
    "as they are": [("Div(best, sum)", "Identity(best)")],
    "softmax of the best": [("TopK(shares", "TopK(routed"), ("Div(best, sum)", "Softmax(best)")],
    "clamped ids": [
        ("ids = Reshape(chosen, all)", "i = Reshape(chosen, all) ids = Clip(i, i0, i4)")
    ],
    "gate second": [("g, u = Split", "u, g = Split")],
    "in turns, with limits": [(SPLIT, IN_TURNS), CLAMPED],
    "three": [("{2},\n", "{3},\n"), ("{1, 2, 1}", "{1, 3, 1}"), ("{-1, 2, 32}", "{-1, 3, 32}")],
    "biases": [
        (
            "both = Squeeze(p1, all)",
            "s1 = Squeeze(p1, all) b1 = Gather(first_bias, ids) both = Add(s1, b1)",
        ),
        (
            "results = Reshape(p2,",
            "s2 = Squeeze(p2, all) b2 = Gather(second_bias, ids)"
            " t2 = Add(b2, s2) results = Reshape(t2,",
        ),
    ],
    "transposed": [
        (
            "Gather(first, ids) upright = Unsqueeze(inputs, all)",
            "Gather(turned, ids) upright = Unsqueeze(inputs, a1)",
        ),
        (
            "MatMul(w1, upright) both = Squeeze(p1, all)",
            "MatMul(upright, w1) both = Squeeze(p1, a1)",
        ),
    ],
    "two matrices": [
        ("float[5,48,32] first", "float[5,24,32] first"),
        (
            SPLIT,
            "g = Identity(both) w3 = Gather(other, ids)"
            " p3 = MatMul(w3, upright) u = Squeeze(p3, all)",
        ),
    ],
}
NEAR_MISSES = {
    "the worst": [("TopK(shares", "TopK <largest = 0> (shares")],
    "fewer ids": [("ids = Reshape(chosen, all)", "i = Reshape(chosen, all) ids = Clip(i, i0, i3)")],
    "sigmoid": [("shares = Softmax", "shares = Sigmoid")],
    "across tokens": [("shares = Softmax", "shares = Softmax <axis = 0> ")],
    "softmax twice": [
        ("Div(best, sum)", "Softmax(best) w0 = Identity(best)"),
        ("Unsqueeze(weighing, all)", "Unsqueeze(twice, all)"),
        ("w0 = Identity(best)", "twice = Softmax(weighing)"),
    ],
    "sum of all": [("ReduceSum(best, all)", "ReduceSum(shares, all)")],
    "sum over tokens": [("ReduceSum(best, all)", "ReduceSum(best, a0)")],
    "other experts": [
        ("Gather(second, ids)", "Gather(second, ids2)"),
        ("w2 =", "ids2 = Neg(ids) w2 ="),
    ],
    "tokens in blocks": [
        ("Unsqueeze(tokens, a1)", "Unsqueeze(tokens, a0)"),
        ("{1, 2, 1}", "{2, 1, 1}"),
    ],
    "one limit": [CLAMPED, ("Clip(u, minus_limit, limit)", "Identity(u)")],
    "two limits": [CLAMPED, ("Clip(u, minus_limit, limit)", "Clip(u, minus_limit, unit)")],
    "tanh": [("Sigmoid(g)", "Tanh(g)")],
}


def replaced(text, changes):
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return text


def model_of(changes):
    header = (
        '<ir_version: 9, opset_import: ["": 18]> experts (float[B,S,32] x) => (float[B,S,32] y)'
    )
    return support.with_weights(
        support.parse(replaced(f"{header} <{STORED}> {{ {BODY} }}", changes))
    )


def assert_agree(model, fused):
    for shape in ((1, 1, 32), (3, 7, 32)):
        feed = {"x": np.random.default_rng(0).standard_normal(shape, "f")}
        assert_close(session(model).run(None, feed)[0], session(fused).run(None, feed)[0], 1e-5)


@pytest.mark.parametrize("name", FORMS)
def test_a_form_becomes_one_node(name):
    fused = fuse_sdpa(model := model_of(FORMS[name]), **ON_THE_CPU)
    (node,) = (each for each in fused.graph.node if each.op_type == "MoE")
    assert {*node.input[2:]} - {""} <= {each.name for each in fused.graph.initializer}
    assert count(fused, "Split") + count(fused, "Sigmoid") == 0
    assert_agree(model, fused)
    assert fuse_sdpa(fused, **ON_THE_CPU) == fused


@pytest.mark.parametrize("name", FORMS)
def test_a_form_verifies_in_float16(name):
    fused = fuse_sdpa(model := model_of(FORMS[name]), fast=True)
    (node,) = (each for each in fused.graph.node if each.op_type == "MoE")
    assert {e.data_type for e in fused.graph.initializer if e.name in node.input} == {HALF.dtype}
    assert verify(model, fused).passed


@pytest.mark.parametrize("weighing", ["renormalised", "as they are"])
@pytest.mark.parametrize("options", [ON_THE_CPU, {"fast": True}], ids=str)
def test_of_equal_experts_the_first_are_chosen(weighing, options):
    if "fast" in options and support.PROVIDER != CUDA:
        pytest.skip("needs CUDA")
    model, feed = model_of(FORMS["biases"] + FORMS[weighing]), {"x": np.zeros((2, 3, 32), "f")}
    got = session(fuse_sdpa(model, **options), support.PROVIDER).run(None, feed)[0]
    assert_close(session(model).run(None, feed)[0], got, 1e-2)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_and_says_why(name):
    report = analyze(model_of(NEAR_MISSES[name]), **ON_THE_CPU)
    assert "mixture of experts" not in [each.kind for each in report.rewrites]
    assert "mixture of experts" in [each.kind for each in report.near_misses]


@pytest.mark.parametrize(
    "options", [{}, {"layers": True}, {"fast": True, "device": "cuda-sm75"}], ids=str
)
def test_a_result_that_must_run_on_a_t4_has_no_such_node(options):
    assert count(fuse_sdpa(model_of([]), **options), "MoE") == 0


def test_the_report_names_the_gpus_that_run_it():
    assert "needs Ampere or later" in " ".join(analyze(model_of([]), fast=True).notes)


@pytest.mark.parametrize("setting", ["normalize_routing_weights", "k"])
def test_verify_finds_a_wrong_node_though_it_pins_the_router(setting):
    fused = fuse_sdpa(model := model_of([]), fast=True)
    (node,) = (each for each in fused.graph.node if each.op_type == "MoE")
    next(each for each in node.attribute if each.name == setting).i -= 1
    assert not verify(model, fused).passed


def test_a_pinned_router_keeps_its_winners_through_rounding():
    logits = np.array([[2.0001, 2.0003, 5, 2.0002], [0, 0, 0, 0]], "f")
    rounded = Router(Cut("", "", HALF.dtype), 2, HALF.dtype).decisive(logits).astype("e")
    assert (rounded >= np.sort(rounded)[:, -2:-1]).tolist() == [[0, 1, 1, 0], [1, 1, 0, 0]]
    np.testing.assert_allclose(rounded, logits, atol=5e-3)


@pytest.mark.parametrize("options", [ON_THE_CPU, {"fast": True}], ids=str)
def test_experts_between_the_layers_of_a_shared_cache(options):
    experts = onnx.compose.add_prefix(model_of([]), "e_").graph
    model = decoder_of(LLAMA._replace(layers=2), ("x1 = Tanh(f0)", "e_x = Tanh(f0) x1 = Tanh(e_y)"))
    model.graph.initializer.extend(experts.initializer)
    at = next(at for at, node in enumerate(model.graph.node) if node.output == ["x1"])
    for node in reversed(experts.node):
        model.graph.node.insert(at, node)
    fused = fuse_sdpa(model, shared_cache=16, **options)
    assert count(fused, "MoE") == 1
    assert verify(model, fused).passed
    if not options.get("fast"):
        ids, mask = np.arange(10).reshape(2, 5), np.array([[1] * 5, [0, 1, 1, 0, 1]])
        loops = Loop(model, 2), Loop(fused, 2, 16)
        for start, end in ((0, 3), (3, 5)):
            runs = (each.run(ids[:, start:end], mask[:, :end]) for each in loops)
            assert_close(*(each[mask[:, start:end] == 1] for each in runs), 1e-4)
