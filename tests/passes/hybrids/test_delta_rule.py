"""The gated delta rule: what is proven, what is refused, and what the result computes."""

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from tests import support
from tests.passes.hybrids.models import CHUNK, delta_rule, expected_outputs
from tests.support import assert_close, assert_same_outputs, count, feed_for

FORMS = {
    "one step": {"steps": 1},
    "three steps": {"steps": 3},
    "as many steps as heads": {"steps": 4, "key": 4, "value": 4},
    "a decay for each key channel": {"steps": 2, "by_key": True},
    "steps from zeros": {"steps": 2, "has_past": False},
    "one chunk": {"chunks": 1},
    "two chunks": {"chunks": 2},
    "a square state": {"chunks": 1, "key": 4, "value": 4},
    "chunks from zeros": {"chunks": 2, "has_past": False},
    "heads too large for shared memory": {"steps": 1, "key": 96, "value": 192},
}


def feeds(model, form):
    last = form.get("chunks", 1) * CHUNK
    sizes = [{"B": 1, "S": last}, {"B": 3, "S": last - CHUNK + 1}]
    return [feed_for(model, each) for each in sizes]


@pytest.mark.parametrize("name", FORMS)
def test_rule_is_fused_with_its_gates_and_norms(name):
    model = delta_rule(**FORMS[name])
    fused = fuse_sdpa(model)
    counts = {each: count(fused, each) for each in ("GatedDeltaNet", "GatedRMSNorm")}
    assert counts == {"GatedDeltaNet": 1, "GatedRMSNorm": 1}
    assert not any(count(fused, each) for each in ("Exp", "Softplus", "Sigmoid", "Sqrt", "Pad"))
    assert count(fused, "Transpose") == 1 + FORMS[name].get("has_past", True)
    onnx.checker.check_model(fused, full_check=True)
    assert (fused.graph.input, fused.graph.output) == (model.graph.input, model.graph.output)
    assert_same_outputs(model, fused, feeds(model, FORMS[name]))
    assert fuse_sdpa(fused) == fused


def test_report_counts_the_block():
    report = analyze(delta_rule(chunks=2))
    (block,) = report.fused
    assert (block.heads, block.kv_heads, block.head_size, block.value_head_size) == (4, 2, 3, 5)
    assert (block.operator, block.scale) == ("GatedDeltaNet", 0.5)
    assert "Fused 1 of 1 attention block." in str(report)
    assert "unrolled its delta rule for 5 to 8 new tokens" in str(report)


def test_large_heads_are_divided_only_where_shared_memory_is_scarce():
    model = delta_rule(steps=1, key=96, value=192)
    blocks = (analyze(model, device=each).fused[0] for each in ("cuda", "cpu"))
    assert [(each.heads, each.value_head_size) for each in blocks] == [(8, 96), (4, 192)]


@pytest.mark.parametrize("length", [1, 4, 9, 70])
def test_result_follows_the_rule_at_lengths_that_were_not_unrolled(length):
    model = delta_rule(chunks=2)
    feed = feed_for(model, {"B": 2, "S": length})
    actual = support.session(fuse_sdpa(model), support.PROVIDER).run(None, feed)
    for pair in zip(expected_outputs(model, feed), actual, strict=True):
        assert_close(*pair, 1e-4)


def test_short_vectors_keep_the_epsilon_of_the_model():
    model = delta_rule(steps=2)
    feed = feed_for(model, {"B": 2})
    feed |= {name: feed[name] * np.float32(1e-4) for name in ("q", "k")}
    assert_same_outputs(model, fuse_sdpa(model), [feed])


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (("twenty = {20}", "twenty = {1}"), "Softplus"),
        (("-0.02, -0.3", "0.02, -0.3"), "Softplus"),
        (("Sigmoid(b)", "Tanh(b)"), "Tanh"),
        (("Mul(k_raw, k_raw)", "Abs(k_raw)"), "Sqrt"),
        (("ReduceSum(q_squares, last)", "ReduceSum(q_squares, two)"), "Sqrt"),
        (("ReduceMean(squares, last)", "ReduceMean(squares, two)"), "ReduceMean"),
        (("Mul(z, opening)", "Mul(v, opening)"), "ReduceMean"),
    ],
    ids=str,
)
def test_other_gates_and_norms_stay_around_the_node(change, left):
    model = delta_rule(change, steps=2)
    fused = fuse_sdpa(model)
    assert (count(fused, "GatedDeltaNet"), count(fused, left)) == (1, 1)
    assert_same_outputs(model, fused, feeds(model, {}))


def test_heads_that_repeat_in_another_order_stay_repeated():
    changes = ("Unsqueeze(k, three)", "Unsqueeze(k, two)"), ("(k_apart, twice)", "(k_apart, tiled)")
    tiled = "int64 within", "int64[5] tiled = {1, 1, 2, 1, 1}, int64 within"
    model = delta_rule(*changes, tiled, steps=2)
    assert analyze(model).fused[0].kv_heads == 4
    assert_same_outputs(model, fuse_sdpa(model), feeds(model, {}))


# TorchScript assigns to a slice with a grid of all rows and heads.
ON_A_GRID = [
    (
        "out = Concat<axis=1>(out0)",
        """
        whole = Shape(v)
        blank = ConstantOfShape(whole)
        batch = Gather(whole, at0)
        rows = Range(at0, batch, step)
        rows_apart = Unsqueeze(rows, last_three)
        leading = Shape<end=3>(v)
        grid_shape = Concat<axis=0>(leading, one)
        by_row = Expand(rows_apart, grid_shape)
        by_token = Expand(zero, grid_shape)
        by_head = Expand(heads, grid_shape)
        grid = Concat<axis=-1>(by_row, by_token, by_head)
        out = ScatterND(blank, grid, out0)
        """,
    ),
    (
        "int64 within",
        "int64 step = {1}, int64[3] last_three = {1, 2, 3}, int64[4,1] heads = {0, 1, 2, 3},"
        " int64 within",
    ),
]


def test_assignment_through_a_grid_is_followed_only_if_it_keeps_the_heads_in_place():
    model = delta_rule(*ON_A_GRID, steps=1)
    fused = fuse_sdpa(model)
    assert (count(fused, "GatedDeltaNet"), count(fused, "ScatterND")) == (1, 0)
    assert_same_outputs(model, fused, feeds(model, {}))
    for change in (("{0, 1, 2, 3}", "{0, 1, 3, 2}"), ("Expand(rows_apart", "Expand(zero")):
        (unfused,) = analyze(delta_rule(*ON_A_GRID, change, steps=1)).unfused
        assert "mixes heads" in unfused.reason


ANOTHER_FORMULA = "do not multiply out"
STEP, CHUNKS = {"steps": 2, "key": 4, "value": 4}, {"chunks": 2}
NEAR_MISSES = [
    (STEP, ANOTHER_FORMULA, ("Mul(faded1, column1)", "Mul(state1, column1)")),
    (STEP, ANOTHER_FORMULA, ("(state2, q1)", "(faded1, q1)")),
    (STEP, ANOTHER_FORMULA, ("(weighted0, two)", "(weighted0, three)")),
    (STEP, ANOTHER_FORMULA, ("(out0, out1)", "(out1, out0)")),
    (STEP, ANOTHER_FORMULA, ("Identity(state2)", "Identity(state1)")),
    (STEP, "alike", ("Mul(error0, rate0)", "Mul(some, rate0) some = Mul(error0, by_head_on)")),
    (STEP, "mixes heads", ("(weighted0, two)", "(weighted0, one)")),
    (STEP, "pair each head", ('"bhkv,bhk->bhv">(state1', '"bhkv,bhk->bvh">(state1')),
    (
        STEP,
        "rounds",
        (
            "Mul(error0, rate0)",
            "Mul(back, rate0) half = Cast<to=10>(error0) back = Cast<to=1>(half)",
        ),
    ),
    (CHUNKS, ANOTHER_FORMULA, ("below = {-1}", "below = {0}")),
    (CHUNKS, ANOTHER_FORMULA, ("{0,1,1,1, 0,0,1,1", "{0,1,1,0, 0,0,1,1")),
    # Only the term of the third order is missing, which is tiny.
    (CHUNKS, ANOTHER_FORMULA, ("MatMul(first, second)", "Add(first, square)")),
    (CHUNKS, "append zeros", ("Concat<axis=0>(zero, missing)", "Concat<axis=0>(missing, zero)")),
    (CHUNKS, "append zeros", ('Pad(g_heads, pads, ""', "Pad(g_heads, pads, scale")),
    (CHUNKS, "real tokens", ("(joined, zero, length,", "(joined, minus_length, end,")),
    (
        CHUNKS,
        "depends on the length",
        (
            "(sums, last, end, three)",
            "(sums, mark, next, three) mark = Sub(three, missing) next = Add(mark, one)",
        ),
    ),
    ({"chunks": 1}, "not unrolled", ("at0 = {0}", "at0 = {-1}")),
]


@pytest.mark.parametrize(("form", "words", "change"), NEAR_MISSES, ids=str)
def test_near_miss_is_refused_with_its_reason(form, words, change):
    model = delta_rule(change, **form)
    report = analyze(model)
    (unfused,) = report.unfused
    assert words in unfused.reason
    assert "Fused 0 of 1 attention block." in str(report)
    assert fuse_sdpa(model) == model


def test_another_recurrence_is_reported_as_a_layer():
    report = analyze(delta_rule(("Sub(v0, recalled0)", "Identity(v0)"), steps=1))
    assert not (report.fused or report.unfused)
    assert [each["kind"] for each in report.to_dict()["left_layers"]] == ["decaying state"]
    assert "Left written out (decaying state)" in str(report)


@pytest.mark.parametrize("runtime", ["standard", "onnxruntime-1.28"])
def test_runtime_without_the_operator_keeps_the_rule(runtime):
    (unfused,) = analyze(delta_rule(steps=1), runtime=runtime).unfused
    assert "does not run it" in unfused.reason


def test_model_in_float16_keeps_its_types():
    model = support.to_float16(delta_rule(steps=1))
    fused = fuse_sdpa(model)
    assert count(fused, "GatedDeltaNet") == 1
    assert_same_outputs(model, fused, feeds(model, {}), 2e-2)


def test_sizes_that_are_only_named_are_declared():
    model = delta_rule(steps=1)
    for dim in model.graph.input[-1].type.tensor_type.shape.dim[1:]:
        dim.dim_param = str(dim.dim_value)
    fused = fuse_sdpa(model)
    assert count(fused, "GatedDeltaNet") == 1
    assert fused.graph.input[-1] == delta_rule(steps=1).graph.input[-1]


def test_verify_tries_the_unrolled_lengths_and_sees_a_state_that_is_transposed():
    model = delta_rule(chunks=2, key=4, value=4)
    fused = fuse_sdpa(model)
    found = verify(model, fused)
    assert found.passed
    assert all("S=8" in each for each in found.inputs)
    transpose = next(node for node in fused.graph.node if node.op_type == "Transpose")
    transpose.attribute[0].ints[:] = range(4)
    assert not verify(model, fused).passed


def test_a_write_to_one_head_is_not_taken_for_all():
    write = (
        "lower = Trilu<upper=0>(system, below)",
        "full = Trilu<upper=0>(system) lower = ScatterElements<axis=4>(full, diagonal, nil)",
    )
    stored = "int64[1,1,1,4,1] diagonal = {0, 1, 2, 3}, float[1,1,1,4,1] nil = {0, 0, 0, 0},"
    (unfused,) = analyze(
        delta_rule(write, ("int64 within", f"{stored} int64 within"), chunks=1)
    ).unfused
    assert "only some heads" in unfused.reason


def test_a_result_in_float32_stays_so_though_its_tokens_had_16_bits():
    changes = [(f"] {name},", f"] {name}16,") for name in "qkv"]
    changes += [
        ("float[B,1,2,3]", "float16[B,1,2,3]"),
        ("float[B,1,4,5] v16", "float16[B,1,4,5] v16"),
    ]
    casts = " ".join(f"{name} = Cast<to=1>({name}16)" for name in "qkv")
    model = delta_rule(*changes, ("q_squares =", f"{casts} q_squares ="), steps=1)
    assert analyze(model).fused[0].dtype == "float32"


def test_a_rule_whose_query_waits_for_the_shape_of_its_state_stays():
    product = 'read0 = Einsum<equation="bhkv,bhk->bhv">(state1, q0)'
    late = "size = Shape<end=3>(state1) again = Reshape(q0, size) late = Tanh(again) "
    model = delta_rule((product, late + product.replace("q0", "late")), steps=1)
    assert_same_outputs(model, fuse_sdpa(model), feeds(model, {}))
