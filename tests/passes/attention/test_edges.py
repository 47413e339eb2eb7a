"""Models as they come: stale declarations, empty caches, shared names, and extreme numbers."""

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as backend_cases

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests import support
from tests.support import assert_same_outputs, count, feed_for, parse, rule, session, to_float16

SIZES = {"B": 2, "S": 7, "T": 5, "P": 0}
MASKED = ("weights = Softmax(scores)", "masked = Add(scores, mask) weights = Softmax(masked)")


def with_input(declaration):
    return "float[B,4,S,16] q", f"{declaration}, float[B,4,S,16] q"


@pytest.mark.parametrize("step", ["Tanh", "local.squash"])
def test_sizes_of_a_static_export_that_was_made_dynamic_are_not_believed(step):
    model = rule(
        "mask_padding",
        ("q4 = Reshape(q,", f"h = {step}(q) q4 = Reshape(h,"),
        ('"": 18', '"": 18, "local": 1'),
    )
    text = '<domain: "local", opset_import: ["": 18]> squash (a) => (b) {b = Tanh(a)}'
    model.functions.append(onnx.parser.parse_function(text))
    for name, shape in {"h": [1, 5, 64], "number": [1, 5]}.items():
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, shape))
    fused = fuse_sdpa(model)
    assert count(fused, "Softmax") == 0
    assert_same_outputs(model, fused, [feed_for(model, SIZES, s) for s in ("open", "holes")])


@pytest.mark.parametrize(
    "changes",
    [
        [("(past_k, k)", "(k, past_k)"), ("(past_v, v)", "(v, past_v)")],
        [
            (
                "present_k = Concat <axis = 2> (past_k,",
                "old = Mul(past_k, scale) present_k = Concat <axis = 2> (old,",
            )
        ],
        [("[B,2,P,16]", "[M,2,P,16]")],
    ],
    ids=["past last", "past scaled", "past of another batch"],
)
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_cache_may_be_empty(changes, device):
    only_prompts = (
        "keep = And(is_past,",
        "decodes = Greater(past, first) seen = Or(is_past, decodes) keep = And(seen,",
    )
    for model in (rule("growing_cache", *changes), rule("growing_cache", *changes, only_prompts)):
        feeds = [feed_for(model, SIZES | {"M": 1}), feed_for(model, SIZES | {"M": 2, "P": 3})]
        assert_same_outputs(model, fuse_sdpa(model, device=device), feeds)


def test_very_low_biases_keep_their_order():
    model = rule("textbook", MASKED, with_input("float[S,T] mask"))
    feeds = [feed_for(model, SIZES) for _ in range(3)]
    for feed, low in zip(feeds, (-2e20, -2e29, -3e38), strict=True):
        feed["mask"][:] = low
        feed["mask"][:, 1] = low * 0.999
    assert_same_outputs(model, fuse_sdpa(model), feeds)


@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        (with_input("float[4,1,1] scale"), "float32"),
        (("float scale = {0.25}", "float[4,1,1] scale = {100, 90, 80, 70}"), "float16"),
    ],
)
def test_a_factor_on_a_float16_query_does_not_overflow(change, dtype):
    model = rule("textbook", change)
    del model.graph.initializer[: dtype == "float32"]
    model = to_float16(model)
    feed = feed_for(model, SIZES)
    feed |= {"q": feed["q"] * 1e3, "k": feed["k"] / 1e4}
    feed |= {"scale": np.full((4, 1, 1), 100, np.float16)} if "scale" in feed else {}
    assert analyze(model).fused[0].dtype == dtype
    assert_same_outputs(model, fuse_sdpa(model), [feed], 5e-2)


def test_a_second_mask_of_other_numbers_scales_the_rows():
    model = rule("second_mask")
    feed = feed_for(model, SIZES) | {"mask": np.array([[1, 3, 3, 0, 2], [1, 0, 1, 1, 0]])}
    assert_same_outputs(model, fuse_sdpa(model), [feed])


def test_a_causal_node_with_a_bias_is_kept():
    model = parse("""<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
        g (float[B,S,16] x, float[B,1,S,S] mask) => (float[B,S,16] y) {
        y = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1>
            (x, x, x, "", "", mask) }""")
    assert fuse_sdpa(model) == model


def test_a_loop_input_may_have_the_name_of_a_model_input():
    model = parse("""<ir_version: 9, opset_import: ["": 18]>
        g (float[B,4,S,16] q, float[B,4,S,16] k, float[B,4,T,16] u) => (float[?,?,?,?] y)
        <int64 turns = {2}, int64 one = {1}, float low = {-1e30}> {
        y = Loop(turns, "", u) <body = b (int64 i, bool c, float[?,?,?,?] q)
          => (bool d, float[?,?,?,?] o) {
            d = Identity(c) kt = Transpose <perm = [0, 1, 3, 2]> (k) p = MatMul(q, kt)
            square = Shape <start = 2> (p) full = Expand(low, square) bias = Trilu(full, one)
            s = Add(p, bias) w = Softmax(s) o = MatMul(w, k) }> }""")
    fused = fuse_sdpa(model)
    assert count(fused, "Softmax") == 0
    assert_same_outputs(model, fused, [feed_for(model, SIZES)])


def test_a_branch_that_measures_the_present_makes_no_cycle():
    branches = ", ".join(
        f"{side}_branch = {side}_body () => (int64[4] {side}_n) {{{side}_n = Shape(present_k)}}"
        for side in ("then", "else")
    )
    measured = f"flag = Less(past, two) total_shape = If (flag) <{branches}>"
    model = rule("growing_cache", ("total_shape = Shape(present_k)", measured))
    assert_same_outputs(model, fuse_sdpa(model), [feed_for(model, SIZES | {"P": 3})])


def test_sizes_that_nest_or_grow_without_end_are_given_up():
    steps = [f'u{n} = Resize(x{n}, "", ones) x{n + 1} = Max(x{n}, u{n})' for n in range(300)]
    body = f"x0 = Identity(q) {' '.join(steps)} product = MatMul(x300, kt)"
    ones = ("{0.25}", "{0.25}, float[4] ones = {1, 1, 1, 1}")
    model = rule("textbook", ("product = MatMul(q, kt)", body), ones)
    assert_same_outputs(model, fuse_sdpa(model), [feed_for(model, SIZES)])


@pytest.mark.parametrize(
    "after",
    [
        "q8 = QuantizeLinear(weights, scale) w = DequantizeLinear(q8, scale) y = MatMul(w, v)",
        "a, b = Split <axis = 3, num_outputs = 2> (weights) y = MatMul(a, v)",
    ],
)
def test_attention_that_no_kernel_computes_is_still_called_attention(after):
    assert not analyze(rule("textbook", ("y = MatMul(weights, v)", after))).all_fused


@pytest.mark.filterwarnings("ignore")
def test_the_function_body_of_the_standard_attention_is_fused():
    cases = [
        each for each in backend_cases.collect_testcases("Attention") if "_expanded" in each.name
    ]
    checked = 0
    for case in cases:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        if any("qk" in value.name for value in graph.output) or outputs[0].dtype.kind != "f":
            continue
        fused = fuse_sdpa(case.model)
        assert count(fused, "Softmax") == 0, case.name
        feed = {value.name: array for value, array in zip(graph.input, inputs, strict=True)}
        for expected, actual in zip(
            outputs, session(fused, support.PROVIDER).run(None, feed), strict=True
        ):
            support.assert_close(expected, actual, 5e-3 if expected.itemsize == 2 else 1e-4)
        checked += 1
    assert checked >= 60
