"""A mixture of experts becomes one MoE node, however it is spelled and routed."""

import os

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from tests.passes.cache.generator import LLAMA, decoder_of
from tests.passes.cache.models import Loop
from tests.passes.layers.experts import (
    BY_SIGMOIDS,
    GATE,
    ON_THE_CPU,
    SPELLINGS,
    SPLIT,
    SPREAD,
    assert_agree,
    model_of,
)
from tests.passes.layers.mutations import Mutant
from tests.passes.layers.test_promise import accepted_feeds
from tests.support import assert_close, assert_same_outputs, count, session

IN_TURNS = SPLIT, "g = Slice(both, a0, end, a1, a2) u = Slice(both, a1, end, a1, a2)"
CLAMPED = (
    GATE,
    'low = Clip(g, "", limit) steep = Mul(low, slope) opened = Sigmoid(steep)'
    " active = Mul(low, opened) near = Clip(u, minus_limit, limit) shifted = Add(near, unit)"
    " inner = Mul(shifted, active)",
)
BIASES = [
    (
        "both = Squeeze(p1, all)",
        "s1 = Squeeze(p1, all) b1 = Gather(first_bias, ids) both = Add(s1, b1)",
    ),
    (
        "results = Reshape(p2,",
        "s2 = Squeeze(p2, all) b2 = Gather(second_bias, ids)"
        " t2 = Add(b2, s2) results = Reshape(t2,",
    ),
]
ONE_CHOICE = "int64[1] k = {2}", "int64[1] k = {1}"
ON_THE_TOKENS = [
    ("Expand(nothing, table)", "Expand(lowest, table)"),
    ("(blank, chosen, weighing)", "(blank, chosen, best) squashed = Sigmoid(spread)"),
    (
        "inputs = Reshape(tiled,",
        "by_row = Transpose(squashed) each = Reshape(by_row, column) scaled = Mul(tiled, each)"
        " inputs = Reshape(scaled,",
    ),
    ("(weighed, a0)", "(results, a0)"),
]
SCATTER_ND = (
    "put# = ScatterElements(total0, targets#, term#) total@ = Add(total#, put#)",
    'total@ = ScatterND <reduction = "add"> (total#, places#, term#)',
)


FROM_A_TABLE = [
    ("flat = Reshape(weighing, column)", SPREAD),
    ("share# = Gather(flat, at#)", "c# = Slice(spread, b#, b@, a1) share# = Gather(c#, token#)"),
    ("int64[1] end", "".join(f"int64[1] b{n} = {{{n}}}, " for n in range(6)) + "int64[1] end"),
]


def plain(activation):
    return [("float[5,48,32] first", "float[5,24,32] first"), (f"{SPLIT} {GATE}", activation)]


FORMS = {
    **{(spelling, "as it is"): [] for spelling in SPELLINGS},
    ("gathered", "clamped ids"): [
        ("ids = Reshape(chosen, all)", "i = Reshape(chosen, all) ids = Clip(i, i0, i4)")
    ],
    ("gathered", "one expert twice"): [
        ("ids = Reshape(chosen, all)", "i = Reshape(chosen, all) ids = Clip(i, i0, i3)")
    ],
    ("gathered", "gate second"): [("g, u = Split", "u, g = Split")],
    ("gathered", "in turns, with limits"): [IN_TURNS, CLAMPED],
    ("gathered", "three"): [
        ("k = {2}", "k = {3}"),
        ("{1, 2, 1}", "{1, 3, 1}"),
        ("{-1, 2, 32}", "{-1, 3, 32}"),
    ],
    ("gathered", "biases"): BIASES,
    ("gathered", "transposed"): [
        ("Gather(first, ids)", "Gather(turned, ids)"),
        ("Unsqueeze(inputs, all)", "Unsqueeze(inputs, a1)"),
        (
            "MatMul(w1, upright) both = Squeeze(p1, all)",
            "MatMul(upright, w1) both = Squeeze(p1, a1)",
        ),
    ],
    ("gathered", "two matrices"): [
        ("float[5,48,32] first", "float[5,24,32] first"),
        (
            SPLIT,
            "g = Identity(both) w3 = Gather(other, ids)"
            " p3 = MatMul(w3, upright) u = Squeeze(p3, all)",
        ),
    ],
    ("gathered", "ReLU"): plain("inner = Relu(both)"),
    ("gathered", "SiLU"): plain("opened = Sigmoid(both) inner = Mul(both, opened)"),
    ("gathered", "GELU"): plain("inner = com.microsoft.FastGelu(both)"),
    ("grouped", "gpt-oss"): [
        ("both = Concat", "products = Concat"),
        (SPLIT, f"b = Gather(first_bias, rising) both = Add(products, b) {IN_TURNS[1]}"),
        CLAMPED,
    ],
    ("dense", "broadcast, with a bias"): [
        ("both = MatMul(inputs, turned)", "p = MatMul(tokens, turned) both = Add(p, flat_bias)")
    ],
    ("dense", "Llama 4"): [ONE_CHOICE, *ON_THE_TOKENS],
    ("looped", "weights from a table"): FROM_A_TABLE,
    ("looped", "one choice"): [ONE_CHOICE],
    ("looped", "adding scatters"): [SCATTER_ND],
    ("looped", "after a shared expert"): [("Add(total0, put0)", "Add(tokens, put0)")],
    ("looped", "a bias in one"): [
        ("out3 = MatMul(inner3, down3)", "p = MatMul(inner3, down3) out3 = Add(p, shift3)")
    ],
    ("looped", "by comparisons"): [
        ("own# = Gather(marks, i#)", "own# = Equal(chosen, i#)"),
        ("slots#, places# =", "places#, slots# ="),
        (
            "share# = Gather(flat, at#)",
            "s# = GatherND(weighing, both#) share# = Unsqueeze(s#, all)",
        ),
        ("start# = Mul(token#, k)", "both# = Concat <axis = 1> (places#, slots#) start# = Neg(k)"),
    ],
}
NEAR_MISSES = {
    ("gathered", "not those of the chosen"): [
        ("w2 = Gather(second, ids)", "n = Neg(ids) w2 = Gather(second, n)")
    ],
    ("gathered", "each token once"): [
        ("Unsqueeze(tokens, a1)", "Unsqueeze(tokens, a0)"),
        ("{1, 2, 1}", "{2, 1, 1}"),
    ],
    ("gathered", "not cut off alike"): [CLAMPED, ("Clip(u, minus_limit, limit)", "Identity(u)")],
    ("gathered", "cut off alike"): [CLAMPED, ("minus_limit, limit)", "minus_limit, unit)")],
    ("gathered", "not gated by a SiLU"): [("Sigmoid(g)", "Tanh(g)")],
    ("gathered", "approximated by a tanh"): plain("inner = com.microsoft.Gelu(both)"),
    ("gathered", "negative weight"): [("TopK(shares", "TopK(routed")],
    ("gathered", "not understood"): [
        ("weighed = Mul(results,", "t = Tanh(results) weighed = Mul(t,")
    ],
    ("grouped", "does not sort"): [("TopK <largest = 0> (ids", "TopK (ids")],
    ("grouped", "other rows than those"): [("bin = {0.8}", "bin = {0.7}")],
    ("grouped", "reads other rows"): [
        ("Gather(inner, run2)", "Gather(inner, again)"),
        ("run2 = Range", "again = Range(i0, n, i1) run2 = Range"),
        ("stop3 = Squeeze(last2, a0)", "stop3 = Squeeze(last2, a0) n = Sub(stop3, stop2)"),
    ],
    ("grouped", "each token once"): [("Div(order, i2)", "Div(order, i3)")],
    ("grouped", "each token once for"): [("Less(order, i0)", "Less(order, i1)")],
    ("grouped", "not put back"): [("Unsqueeze(order, all)", "Unsqueeze(rising, all)")],
    ("dense", "have weights too"): [("Expand(nothing, table)", "Expand(limit, table)")],
    ("dense", "the same tokens"): [
        ("Tile(tokens, five_times)", "Tile(tokens, wide)"),
        ("int64[1] end", "int64[2] wide = {1, 5}, int64[1] end"),
    ],
    ("dense", "no weight for each"): [
        (
            "upright = Transpose(spread)",
            "five = Concat <axis = 0> (a5, all) upright = Reshape(spread, five)",
        )
    ],
    ("dense", "for several experts"): ON_THE_TOKENS,
    ("looped", "each expert once"): [("Gather(marks, i3)", "Gather(marks, i2)")],
    ("looped", "reads other rows"): [("Gather(tokens, token1)", "Gather(tokens, slot1)")],
    ("looped", "writes other rows"): [("Expand(places1,", "Expand(slots1,")],
    ("looped", "not those of the chosen"): [("Mul(token1, k)", "Mul(token1, a1)")],
    ("looped", "those of the chosen"): [*FROM_A_TABLE, ("(spread, b1, b2,", "(spread, b2, b3,")],
    ("looped", "not added"): [("put1 = ScatterElements(total0,", "put1 = ScatterElements(total1,")],
    ("looped", "or activations"): [
        ("active2 = Mul(g2, opened2)", "active2 = com.microsoft.QuickGelu(g2)")
    ],
    ("looped", "with ones"): [("off_on = {0, 1}", "off_on = {1, 0}")],
    ("looped", "one expert twice"): [
        ("best, chosen = TopK(shares, k)", "best, i = TopK(shares, k) chosen = Div(i, i2)")
    ],
    ("looped over all tokens", "each expert once"): [("(spread, i3)", "(spread, i2)")],
}


@pytest.mark.parametrize("form", FORMS, ids="-".join)
def test_a_form_becomes_one_node(form):
    fused = fuse_sdpa(model := model_of(FORMS[form], form[0]), **ON_THE_CPU)
    (node,) = (each for each in fused.graph.node if each.op_type == "MoE")
    assert {node.input[2], node.input[4]} <= {each.name for each in fused.graph.initializer}
    assert count(fused, "MatMul") == 1
    assert_agree(model, fused)
    assert fuse_sdpa(fused, **ON_THE_CPU) == fused


@pytest.mark.parametrize("form", NEAR_MISSES, ids="-".join)
def test_a_near_miss_stays_and_the_report_says_why(form):
    report = analyze(model_of(NEAR_MISSES[form], form[0]), **ON_THE_CPU)
    assert "mixture of experts" not in [each.kind for each in report.rewrites]
    (left,) = report.left_layers
    assert form[1] in left.reason


@pytest.mark.parametrize("seed", range(int(os.environ.get("GENERATED_LAYERS", 120)) // 4))
def test_a_mutant_keeps_its_outputs(seed):
    random = np.random.default_rng(seed)
    form = list(FORMS)[seed % len(FORMS)]
    model, feeds = model_of(FORMS[form], form[0]), []
    while not feeds:
        feeds = accepted_feeds(mutant := Mutant(model, random).model)
    assert_same_outputs(mutant, fuse_sdpa(mutant, **ON_THE_CPU), feeds, 2e-4)


@pytest.mark.parametrize("options", [ON_THE_CPU, {"fast": True}], ids=str)
def test_without_a_residual_a_token_that_is_not_a_number_stays_so(options):
    fused = fuse_sdpa(model_of([("Add(back, x)", "Identity(back)")]), **options)
    assert count(fused, "MoE") == 1
    x = np.ones((1, 3, 32), "f")
    x[0, 1, 0] = np.nan
    assert np.isnan(session(fused).run(None, {"x": x})[0]).all(-1).tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(
    "options", [{}, {"layers": True}, {"fast": True, "device": "cuda-sm75"}], ids=str
)
def test_a_result_that_must_run_on_a_t4_has_no_such_node(options):
    assert count(fuse_sdpa(model_of(), **options), "MoE") == 0
    assert len(analyze(model_of(), **options).left_layers) == bool(options)


@pytest.mark.parametrize("router", [[], [BY_SIGMOIDS]], ids=["softmax", "sigmoid"])
@pytest.mark.parametrize("options", [ON_THE_CPU, {"fast": True}], ids=str)
def test_experts_between_the_layers_of_a_shared_cache(options, router):
    experts = onnx.compose.add_prefix(model_of(router), "e_").graph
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
