"""Whole models: containers, hostile sizes, and what must stay as it was."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import FuseError, FuseSdpaPass, analyze, fuse_sdpa, verify
from tests.support import (
    OPTION_SETS,
    assert_same_outputs,
    count,
    example,
    feed_for,
    parse,
    rule,
    session,
)

SIZES = {"B": 2, "S": 3, "T": 5}


def test_a_proto_is_copied_and_an_ir_model_changed_in_place():
    proto = rule("textbook")
    assert count(fuse_sdpa(proto), "Softmax") == 0
    assert proto == rule("textbook")
    model = ir.from_proto(proto)
    assert fuse_sdpa(model) is model
    assert count(ir.to_proto(model), "Softmax") == 0
    with pytest.raises(TypeError, match="not str"):
        fuse_sdpa("model.onnx")


@pytest.mark.parametrize("name", ["textbook", "inside_function"])
def test_analyze_changes_nothing_and_agrees_with_the_pass(name):
    model = ir.from_proto(rule(name))
    before, report = ir.to_proto(model), analyze(model)
    assert ir.to_proto(model) == before
    first, second = FuseSdpaPass()(model), FuseSdpaPass()(model)
    assert (first.report, first.modified, second.modified) == (report, True, False)


def test_weights_metadata_and_other_nodes_stay():
    model = onnx.ModelProto()
    model.CopyFrom(example("encoder"))
    model.doc_string, model.model_version = "about", 7
    model.metadata_props.add(key="licence", value="open")
    model.graph.node.append(onnx.helper.make_node("Neg", ["output"], ["needless"]))
    fused = fuse_sdpa(model)
    for field in ("doc_string", "model_version", "producer_name"):
        assert getattr(fused, field) == getattr(model, field)
    foreign = [each for each in fused.metadata_props if not each.key.startswith("onnx_sdpa_fuse.")]
    assert foreign == list(model.metadata_props)
    weights = [
        {t.name: t.raw_data for t in each.graph.initializer if len(t.raw_data) > 64}
        for each in (model, fused)
    ]
    assert weights[0] == weights[1]
    assert count(fused, "Neg") == 1


@pytest.mark.parametrize("options", OPTION_SETS, ids=str)
def test_every_node_of_the_result_is_needed(options):
    model = fuse_sdpa(ir.from_proto(example("decoder")), **options)
    for node in model.graph.all_nodes():
        assert any(value.uses() or value.is_graph_output() for value in node.outputs), node


def test_an_overridable_initializer_is_no_constant():
    model = rule("textbook", ("float[B,4,S,16] q", "float scale, float[B,4,S,16] q"))
    assert analyze(model).fused[0].scale_on_query
    assert_same_outputs(model, fuse_sdpa(model), [feed_for(model, SIZES)])


def test_unknown_operator_before_the_block():
    model = rule(
        "split_heads",
        ('"": 18', '"": 18, "com.microsoft": 1'),
        (
            "q4 = Reshape(q,",
            "odd = com.microsoft.Inverse(square)\nmoved = MatMul(q, odd)\nq4 = Reshape(moved,",
        ),
        ("float[B,S,64] q", "float[64,64] square, float[B,S,64] q"),
    )
    fused = fuse_sdpa(model)
    assert count(fused, "Softmax") == 0
    assert_same_outputs(model, fused, [feed_for(model, SIZES)], 1e-3)


def test_nodes_in_any_order():
    model = rule("split_heads")
    backwards = list(model.graph.node)[::-1]
    del model.graph.node[:]
    model.graph.node.extend(backwards)
    assert count(fuse_sdpa(model), "Softmax") == 0
    unsorted = ir.from_proto(model)
    before = list(unsorted.graph)
    assert len(analyze(unsorted).fused) == 1
    assert list(unsorted.graph) == before


def test_functions_stay_where_nothing_is_fused():
    model = ir.from_proto(rule("inside_function"))
    before = ir.to_proto(model)
    assert not FuseSdpaPass(target="gqa")(model).modified
    assert ir.to_proto(model) == before


@pytest.mark.parametrize(("key_format", "scale"), [("BHSd", ""), ("BSHd", ", scale = 0.5")])
def test_onnxscript_sdpa_nodes_become_runnable(key_format, scale):
    key = "[B,4,T,16]" if key_format == "BHSd" else "[B,T,4,16]"
    model = parse(f"""<ir_version: 9, opset_import: ["": 18, "ai.onnxruntime._fusion": 1]>
        g (float[B,4,S,16] q, float{key} k, float[B,4,T,16] v, float[S,T] mask)
        => (float[B,4,S,16] y)
        {{ y = ai.onnxruntime._fusion.SDPA <key_format = "{key_format}"{scale}>
            (q, k, v, mask) }}""")
    fused, feed = fuse_sdpa(model), feed_for(model, SIZES, "left")
    keys = feed["k"].transpose((0, 1, 3, 2) if key_format == "BHSd" else (0, 2, 3, 1))
    weights = np.exp(feed["q"] @ keys * (0.5 if scale else 0.25) + feed["mask"])
    expected = weights / weights.sum(-1, keepdims=True) @ feed["v"]
    assert count(fused, "Attention") == 1
    np.testing.assert_allclose(session(fused).run(None, feed)[0], expected, atol=1e-4)


@pytest.mark.parametrize("mask_type", ["float", "bool"])
@pytest.mark.parametrize("target", ["auto", "mha"])
def test_an_attention_node_keeps_its_zeros_for_empty_rows(mask_type, target):
    model = rule(
        "standard_attention",
        ("Attention(q, k, v, bias)", "Attention <is_causal = 1> (q, k, v, mask)"),
        ("float[B,4,S,16] q", f"{mask_type}[B,1,S,S] mask, float[B,4,S,16] q"),
    )
    fused = fuse_sdpa(model, target=target)
    assert fused != model
    assert_same_outputs(
        model, fused, [feed_for(model, SIZES, style) for style in ("open", "holes", "left")]
    )


def test_large_scores_do_not_leak_through_a_selection():
    model = rule("mask_where", ("{-3.4028234e38}", "{-10000}"))
    feed = feed_for(model, SIZES, "right")
    feed["q"], feed["k"] = np.abs(feed["q"]) * 300, np.abs(feed["k"]) * 300
    assert_same_outputs(model, fuse_sdpa(model), [feed])


def test_a_padding_mask_of_other_numbers_is_not_taken_for_one():
    model = rule("mask_padding", ("{-3.4028234e38}", "{-10000}"))
    feed = feed_for(model, SIZES) | {"mask": np.array([[1, 2, 1], [1, 1, 0]])}
    assert_same_outputs(model, fuse_sdpa(model), [feed], 2e-3)


def chain(start, end, step, length):
    names = [start, *(f"{end}_{n}" for n in range(length)), end]
    return "\n".join(f"{new} = {step.format(old)}" for old, new in itertools.pairwise(names))


@pytest.mark.parametrize(
    ("old", "new", "is_fused"),
    [
        ("Softmax(scores)", chain("scores", "late", "Identity({})", 200), True),
        ("Softmax(scores)", chain("scores", "late", "Identity({})", 3000), False),
        (
            "Softmax(scores)",
            chain("mask", "deep", "Neg({})", 3000) + "\nlate = Add(scores, deep)",
            True,
        ),
        (
            "Softmax(scores)",
            chain("mask", "deep", "Max({0}, {0})", 200) + "\nlate = Add(scores, deep)",
            True,
        ),
        (
            "Softmax(scores)",
            "n = Shape(q)\n"
            + chain("n", "huge", "Mul({0}, {0})", 99)
            + "\nf = CastLike(huge, scale)\ng = ReduceMin(f)\nlate = Add(scores, g)",
            True,
        ),
        (
            "Softmax(scores)",
            chain("mask", "deep", "Concat <axis = 1> ({0}, {0})", 99)
            + "\nm = ReduceMax(deep)\nlate = Add(scores, m)",
            True,
        ),
    ],
    ids=range(6),
)
def test_long_chains_end_in_a_result_or_a_refusal(old, new, is_fused):
    model = rule(
        "textbook",
        (f"weights = {old}", f"{new}\nweights = Softmax(late)"),
        ("float[B,4,S,16] q", "float[S,T] mask, float[B,4,S,16] q"),
    )
    report = analyze(model)
    assert bool(report.fused) == is_fused
    assert is_fused or "steps lead up to" in report.unfused[0].reason


def nested(depth):
    model = ir.from_proto(rule("textbook"))
    graph, flag = model.graph, ir.val("flag", ir.DataType.BOOL, [])
    graph.inputs.append(flag)
    nodes, result = list(graph), graph.outputs.pop()
    graph.remove(nodes)
    for level in range(depth):
        other = ir.node(
            "Identity", [graph.inputs[0]], outputs=[ir.val(f"other{level}", ir.DataType.FLOAT)]
        )
        branches = {
            "then_branch": ir.Graph([], [result], nodes=nodes, name="then"),
            "else_branch": ir.Graph([], other.outputs, nodes=[other], name="else"),
        }
        result = ir.val(f"y{level}", ir.DataType.FLOAT)
        nodes = [ir.node("If", [flag], branches, outputs=[result])]
    graph.extend(nodes)
    graph.outputs.append(result)
    return model


def test_deep_nesting_ends_in_a_result_or_a_clear_error():
    assert verify(nested(20), fuse_sdpa(nested(20))).passed
    with pytest.raises(FuseError, match="nests graphs"):
        fuse_sdpa(nested(2000))
