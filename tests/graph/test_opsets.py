"""Raising the opset must leave every other node its meaning and its kernels."""

import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests.support import assert_same_outputs, feed_for, rule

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


@pytest.mark.parametrize(
    ("opset", "tail"),
    [
        (11, "a = Unsqueeze <axes = [0]> (x) y = Squeeze <axes = [0]> (a)"),
        (11, "a, y = Split <axis = 3, split = [5, 11]> (x)"),
        (13, "a, y = Split <axis = 3> (x)"),
        (11, "y = ReduceSum <axes = [1]> (x)"),
        (17, "y = ReduceMean <axes = [-1]> (x)"),
        (11, "y = LogSoftmax <axis = 3> (x)"),
        (11, "y = Dropout <ratio = 0.5> (x)"),
        (11, 'y = Resize <mode = "linear"> (x, none, four)'),
        (11, "e = Cast <to = 1> (none) size = Shape(x) y = Resize(x, e, e, size)"),
        (14, "y = LayerNormalization(x, gain)"),
        (14, "y = SimplifiedLayerNormalization(x, gain)"),
        (
            16,
            "g = ReduceMax <axes = [3]> (x) h = Concat <axis = 3> (g, g)"
            ' y = GridSample <mode = "bilinear"> (x, h)',
        ),
    ],
)
def test_converted_nodes_keep_their_meaning(opset, tail):
    model = with_tail(tail, opset)
    fused = fuse_sdpa(model)
    assert fused.opset_import[0].version == 23
    assert_same_outputs(model, fused, [feed_for(model, SIZES)])


@pytest.mark.parametrize(
    ("opset", "tail", "words"),
    [
        (11, "y = Softmax <axis = 2> (x)", "other axes"),
        (18, "y = Elu(x)", "no kernel on CUDA"),
        (18, "y = RandomNormalLike <seed = 1.0> (x)", "no kernel on the CPU"),
        (18, "y = GroupNormalization <num_groups = 4> (x, four, four)", "means something else"),
        (18, "y = AveragePool <kernel_shape = [2, 2], ceil_mode = 1> (x)", "means something else"),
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
