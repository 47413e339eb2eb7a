"""Raising the opset must leave every other node its meaning and its kernels."""

import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import FuseError, analyze, fuse_sdpa, operators
from onnx_sdpa_fuse.graph import opsets
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from tests.support import assert_same_outputs, count, feed_for, rule

SIZES = {"B": 2, "S": 4, "T": 5}


def with_tail(tail, opset):
    return rule(
        "textbook",
        ('"": 18', f'"": {opset}'),
        ("Softmax(scores)", "Softmax <axis = 3> (scores)"),
        ("y = MatMul(weights, v)", f"x = MatMul(weights, v)\n{tail}"),
        ("float[B,4,S,16] y", "float[?,?,?,?] y"),
        (
            "{0.25}",
            "{0.25}, float[4] four = {1, 1, 2, 2}, float[0] none = {}, float[16] gain = {"
            + ", ".join("1" * 16)
            + "}",
        ),
    )


GRID = "g = ReduceMax <axes = [3]> (x) h = Concat <axis = 3> (g, g)"
BOXES = "b = Constant <value = float[1,4] {1, 0.5, 9, 3}> () i = Constant <value = int64[1] {0}> ()"
POSITIVE = "p = Exp(x)"
CONVERTED = [
    (11, "a = Unsqueeze <axes = [0]> (x) y = Squeeze <axes = [0]> (a)"),
    (11, "a, y = Split <axis = 3, split = [5, 11]> (x)"),
    (13, "a, y = Split <axis = 3> (x)"),
    (11, "y = ReduceSum <axes = [1]> (x)"),
    *(
        (17, f"{POSITIVE} y = {name} <axes = [-1]> (p)")
        for name in sorted(operators.REDUCTIONS - {"ReduceSum"})
    ),
    (11, "y = Softmax <axis = 3> (x)"),
    (11, "y = LogSoftmax <axis = 3> (x)"),
    (11, "y = Hardmax <axis = -1> (x)"),
    (11, "y = Dropout <ratio = 0.5> (x)"),
    (13, "no = Constant <value = bool {0}> () y = Dropout(x, scale, no)"),
    (11, 'y = Resize <mode = "linear"> (x, none, four)'),
    (11, "e = Cast <to = 1> (none) size = Shape(x) y = Resize(x, e, e, size)"),
    (14, "y = LayerNormalization(x, gain)"),
    (14, "y = SimplifiedLayerNormalization(x, gain)"),
    (16, f'{GRID} y = GridSample <mode = "bilinear"> (x, h)'),
    (11, f"{BOXES} y = RoiAlign <output_height = 2, output_width = 2> (x, b, i)"),
]
REFUSED = [
    (11, "y = Softmax <axis = 2> (x)", "other axes"),
    (11, "y, kept = Dropout(x) z = Not(kept)", "means something else"),
    (13, "y, a, b, c, d = BatchNormalization(x, four, four, four, four)", "means something else"),
    (18, "y = GroupNormalization <num_groups = 4> (x, four, four)", "means something else"),
    (18, "y = AveragePool <kernel_shape = [2, 2], ceil_mode = 1> (x)", "means something else"),
    (19, "y = AveragePool <kernel_shape = [2, 2], ceil_mode = 1> (x)", "means something else"),
    (19, "y = MaxPool <kernel_shape = [2, 2], ceil_mode = 1> (x)", "means something else"),
    (17, "y = DFT(x)", "means something else"),
    (12, "i = Cast <to = 6> (x) y = Erf(i)", "no longer takes its types"),
    (
        13,
        "i = Cast <to = 6> (x) j = QuantizeLinear(i, scale) y = Cast <to = 1> (j)",
        "no longer takes its types",
    ),
]


def problem_of(model, wanted):
    """The first thing that a node of `model` would lose, whichever kernels there are."""
    analyses = analyses_of(ir.from_proto(model))
    facts = analyses.main_facts
    problems = (
        opsets.conversion_problem(
            node, analyses.opset, wanted, lambda value: facts.raw(value).shape, facts.dtype
        )
        for node in analyses.model.graph
    )
    return next(filter(None, problems), "")


@pytest.mark.parametrize(("opset", "tail"), CONVERTED)
def test_converted_nodes_keep_their_meaning(opset, tail):
    model = with_tail(tail, opset)
    wanted = 21 if "RoiAlign" in tail else 24  # Its last kernel.
    assert problem_of(model, wanted) == ""
    opsets.raise_to(raised := ir.from_proto(model), wanted)
    assert raised.opset_imports[""] == wanted
    assert_same_outputs(model, ir.to_proto(raised), [feed_for(model, SIZES)])


@pytest.mark.parametrize(("opset", "tail", "words"), REFUSED)
def test_other_nodes_are_not_converted(opset, tail, words):
    if "Erf" in tail and "tensor(int32)" in onnx.defs.get_schema("Erf", 13).inputs[0].types:
        pytest.skip("this release of onnx still allows it")
    assert words in problem_of(with_tail(tail, opset), 22)


def test_a_dropout_that_trains_stays_one():
    model = with_tail("yes = Constant <value = bool {1}> () y = Dropout(x, scale, yes)", 13)
    fused = fuse_sdpa(model, runtime="standard")
    assert (fused.opset_import[0].version, count(fused, "Dropout")) == (23, 1)


@pytest.mark.parametrize("opset", [9, 10])
def test_an_opset_before_the_oldest_is_refused(opset):
    model = with_tail(
        "y = Slice <starts = [0], ends = [1]> (x)" if opset < 10 else "y = Neg(x)", opset
    )
    assert fuse_sdpa(model) == model
    assert f"opset is {opset}. Export it at 11" in analyze(model).unfused[0].reason
    for flag in "layers", "float16", "fast", "skip_padding":
        with pytest.raises(FuseError, match=f"opset is {opset}.*Export it at 11"):
            fuse_sdpa(model, **{flag: True})


@pytest.mark.parametrize(
    ("opset", "tail", "words"),
    [
        (11, "y = Softmax <axis = 2> (x)", "other axes"),
        (18, "y = Elu(x)", "no kernel on CUDA"),
        (18, "y = RandomNormalLike <seed = 1.0> (x)", "no kernel on the CPU"),
        (17, "i = Cast <to = 3> (x) y = DequantizeLinear(i, scale)", "signed 8-bit"),
        (25, "y = Identity(x)", "no kernel at the model's opset 25"),
    ],
)
def test_otherwise_the_opset_stays_and_the_report_says_why(opset, tail, words):
    report = analyze(with_tail(tail, opset))
    assert report.opset_after == opset
    assert words in report.fused[0].objections["Attention"][0]


def test_the_standard_domain_may_be_spelled_out():
    model = with_tail("y = ReduceMean <axes = [-1]> (x)", 17)
    model.opset_import[0].domain = "ai.onnx"
    fused = fuse_sdpa(model)
    assert [(each.domain, each.version) for each in fused.opset_import] == [("", 23)]
    assert_same_outputs(model, fused, [feed_for(model, SIZES)])


def test_functions_that_stay_are_converted_too():
    model = with_tail("y = local.mean(x)", 14)
    model.opset_import.add(domain="local", version=1)
    text = """<domain: "local", opset_import: ["": 14]>
        mean (a) => (b) {b = ReduceMean <axes = [1]> (a)}"""
    model.functions.append(onnx.parser.parse_function(text))
    fused = fuse_sdpa(model)
    assert (len(fused.functions), fused.functions[0].opset_import[0].version) == (1, 23)
    assert_same_outputs(model, fused, [feed_for(model, SIZES)])
