"""Dimensions of one name are equal only where the graph forces it, or the result checks it."""

import numpy as np
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from onnx_sdpa_fuse.rewriting import assumptions
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from tests.support import assert_same_outputs, parse, session

DIFFER = "inputs differ in a dimension that they all call"
CONSTANTS = """<int64 i0={0}, int64 i1={1}, int64 i2={2}, int64 window={4}, int64[1] a0={0},
    int64[1] a1={1}, int64[1] a2={2}, int64[1] rest={-1}, int64[1] end={1000000000},
    int64[1] last_three={-3}, float low={-3.4028234e38}>"""
SCORES = "keys = Transpose<perm=[0,1,3,2]>(k) scores = MatMul(q, keys)"
OUTPUT = "weights = Softmax<axis=-1>(masked) y = MatMul(weights, v)"
ATTENTION = f"{SCORES} masked = Add(scores, bias) {OUTPUT}"
QKV = "float[batch,2,n,8] q, float[batch,2,n,8] k, float[batch,2,n,8] v"


def model_of(inputs, body, outputs="float[?,?,?,?] y"):
    header = '<ir_version: 10, opset_import: ["": 18]>'
    return parse(f"{header} g ({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}")


def assumed(model):
    equalities = analyses_of(ir.from_proto(model)).main_facts.equalities
    return {frozenset((e.source.name, e.position) for e in pair) for pair in equalities.assumed}


def feed_of(**shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(each, np.float32) for name, each in shapes.items()}


@pytest.mark.parametrize(
    ("inputs", "body", "pairs"),
    [
        ("float[n] a, float[n] b", "y = Add(a, b)", [(("a", 0), ("b", 0))]),
        ("float[n] a, float[m] b", "y = Add(a, b)", []),
        ("float[?] a, float[?] b", "y = Add(a, b)", []),
        ("float[n,4] a, float[n,4] b", "y = Concat<axis=0>(a, b)", []),
        # The graph forces these, so there is nothing to assume.
        ("float[4,n] a, float[n,4] b", "y = MatMul(a, b)", []),
        ("float[n,4] a, float[n,4] b", "y = Concat<axis=1>(a, b)", []),
        (
            "float[n,4] a, float[n] b",
            "rows = Shape(b) shape = Concat<axis=0>(rows, rest) y = Reshape(a, shape)",
            [(("a", 0), ("b", 0))],
        ),
        (
            "float[4,n] a, float[n] b",
            "row = Shape(b) shape = Concat<axis=0>(rest, row) y = Reshape(a, shape)",
            [(("a", 1), ("b", 0))],
        ),
        # Once a Reshape has regrouped an axis, those after it no longer correspond.
        (
            "float[6,n] a, float[n] b",
            "rows = Shape(b) shape = Concat<axis=0>(a2, rows, rest) y = Reshape(a, shape)",
            [],
        ),
    ],
)
def test_namesakes_are_assumed_equal_only_where_they_meet(inputs, body, pairs):
    assert assumed(model_of(inputs, body, "float y")) == set(map(frozenset, pairs))


@pytest.mark.parametrize("options", [{}, {"layers": True}, {"runtime": "standard"}], ids=str)
def test_an_assumption_is_reported_and_a_run_that_breaks_it_names_it(options):
    model = model_of(f"{QKV}, float[batch,1,1,keys] bias", ATTENTION)
    assert any("'batch'" in each for each in analyze(model, **options).assumptions)

    fused = fuse_sdpa(model, **options)
    feed = feed_of(q=(3, 2, 5, 8), k=(3, 2, 7, 8), v=(3, 2, 7, 8), bias=(3, 1, 1, 7))
    assert_same_outputs(model, fused, [feed])
    feed["bias"] = feed["bias"][:1]
    session(model).run(None, feed)
    with pytest.raises(Exception, match=f"{DIFFER} 'batch'"):
        session(fused).run(None, feed)


def test_a_model_that_stays_as_it_is_gets_no_check():
    model = model_of("float[n] a, float[n] b", "y = Add(a, b)", "float[?] y")
    assert fuse_sdpa(model, layers=True) == model
    assert analyze(model, layers=True).assumptions == ()


def test_what_a_branch_assumes_is_checked_only_in_that_branch():
    body = f"""y = If(flag) <then_branch = yes () => (float[?,?,?,?] inner)
        {{ {ATTENTION.replace("y =", "inner =")} }},
        else_branch = no () => (float[?,?,?,?] same) {{ same = Identity(q) }}>"""
    model = model_of(f"{QKV}, float[batch,1,1,keys] bias, bool flag", body)
    fused = fuse_sdpa(model)
    feed = feed_of(q=(3, 2, 5, 8), k=(3, 2, 7, 8), v=(3, 2, 7, 8), bias=(1, 1, 1, 7))
    assert_same_outputs(model, fused, [feed | {"flag": np.array(False)}])
    with pytest.raises(Exception, match=DIFFER):
        session(fused).run(None, feed | {"flag": np.array(True)})


def test_a_graph_that_folds_to_constants_keeps_its_check():
    body = """sum = Add(a, b) wide = Shape(sum) own = Shape(a) growth = Sub(wide, own)
        y = Gather(table, growth)"""
    model = model_of("float[n] a, float[n] b", body, "float[1] y")
    model.graph.initializer.append(ir.to_proto(ir.tensor([0.0] * 99 + [1.0], name="table")))
    fused = fuse_sdpa(model, layers=True)
    assert fused != model
    with pytest.raises(Exception, match=DIFFER):
        session(fused).run(None, feed_of(a=(1,), b=(100,)))


def test_what_a_copy_of_the_analyses_assumes_is_noted_too():
    inputs = "float[n] a, float[m] b, float[n] c"
    body = """places = NonZero(b) rows = Cast<to=1>(places) column = Unsqueeze(b, a1)
        table = Mul(column, rows) other = Unsqueeze(c, a1) y = Add(table, other)"""
    analyses = analyses_of(ir.from_proto(model_of(inputs, body, "float[?,?] y")))
    a, b, c = analyses.model.graph.inputs
    shape = analyses.main_facts.shape
    analyses.assuming([(shape(b)[0], shape(a)[0])])
    analyses.note_assumptions()
    [pair] = assumptions.noted(analyses.model.graph, analyses.model)
    assert set(pair) == {(a, 0), (c, 0)}


DECODER = "float[batch,2,n,8] q, float[batch,2,n,8] past_k, float[batch,2,n,8] past_v"
APPEND = "k = Concat<axis=2>(past_k, q) v = Concat<axis=2>(past_v, q)"
PRESENTS = "float[?,?,?,?] y, float[?,?,?,?] k, float[?,?,?,?] v"
STEPS = [(5, 0), (1, 9), (3, 3), (4, 2)]


def step_of(new, past):
    return feed_of(q=(2, 2, new, 8), past_k=(2, 2, past, 8), past_v=(2, 2, past, 8))


def test_a_past_is_never_taken_for_the_new_tokens():
    body = f"""{APPEND} shape = Shape(past_k) past = Gather(shape, i2) joined = Shape(k)
        total = Gather(joined, i2) rows = Range(past, total, i1) column = Unsqueeze(rows, a1)
        places = Range(i0, total, i1) causal = LessOrEqual(places, column)
        edge = Sub(column, window) near = Greater(places, edge) keep = And(near, causal)
        {SCORES} masked = Where(keep, scores, low) {OUTPUT}"""
    model = model_of(DECODER, body, PRESENTS)
    assert analyze(model).fused
    fused = fuse_sdpa(model)
    assert_same_outputs(model, fused, [step_of(*each) for each in STEPS])
    assert any("n=1/" in each for each in verify(model, fused).inputs)  # One token onto a past.


def test_a_mask_over_past_and_new_tokens_is_never_taken_for_the_new_ones():
    """As in OPT, the end of the mask is added to the tokens."""
    body = f"""past = Shape<start=2, end=3>(past_k) own = Slice(mask, past, end, a2)
        x = Add(q, own) k = Concat<axis=2>(past_k, x) v = Concat<axis=2>(past_v, x)
        earlier = Concat<axis=2>(past_k, q) flat = ReduceMean(earlier, rest)
        bias = Transpose<perm=[0,1,3,2]>(flat) {ATTENTION}"""
    model = model_of(f"{DECODER}, float[batch,1,n,1] mask", body, PRESENTS)
    feeds = [step_of(new, past) | feed_of(mask=(2, 1, new + past, 1)) for new, past in STEPS]
    assert analyze(model).fused
    assert_same_outputs(model, fuse_sdpa(model), feeds)


@pytest.mark.parametrize(
    ("present", "are_alike"),
    [
        ("second = Identity(grown)", True),
        ("second = Slice(grown, last_three, end, a0)", False),
        ("cut = Slice(grown, last_three, end, a0) second = Cast<to=1>(cut)", False),
    ],
)
def test_pasts_are_alike_unless_one_is_cut_to_a_window(present, are_alike):
    body = f"first = Concat<axis=0>(a, new) grown = Concat<axis=0>(b, new) {present}"
    model = model_of("float[p] a, float[p] b, float[n] new", body, "float first, float second")
    assert bool(assumed(model)) == are_alike
