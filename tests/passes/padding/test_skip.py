"""Real tokens keep their outputs under any padding, or the report names what prevents skipping."""

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from tests.passes.attention.test_sorting import ROTARY, encoder, feeds_for
from tests.support import (
    PROVIDER,
    assert_close,
    assert_same_outputs,
    count,
    example,
    feed_for,
    rule,
    runnable,
    session,
    to_float16,
)

TOKEN_FLAGS = (
    "number = Cast <to = 1> (flags) last = Constant <value_ints = [2]> ()"
    " real = Unsqueeze(number, last)"
)
ALONG_TOKENS = "tokens = Constant <value_ints = [1]> ()"


def skipping(model, **options):
    return runnable(fuse_sdpa(model, skip_padding=True, **options))


def is_skipped(model):
    report = analyze(model, skip_padding=True)
    return "skipped padding" in [each.kind for each in report.rewrites]


def with_head(head):
    """The encoder, with `pooled` for its only output."""
    model = encoder(f"x_2 = Tanh(y_1) {TOKEN_FLAGS} {ALONG_TOKENS}")
    tail = onnx.parser.parse_graph(f"head () => (float[?,?,?] pooled) {{ {head} }}")
    model.graph.node.extend(tail.node)
    model.graph.output[0].CopyFrom(tail.output[0])
    return model


@pytest.mark.parametrize("layers", [False, True])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(
    "between",
    ["x_2 = Tanh(y_1)", "x_2 = Add(y_1, places)", f"{TOKEN_FLAGS} x_2 = Mul(y_1, real)"],
    ids=["pointwise", "positions", "padding zeroed"],
)
def test_real_tokens_are_right_and_padding_is_finite(between, device, layers):
    model = encoder(between, outputs=", float[B,S,32] y_1")
    assert_real_tokens_are_right(model, skipping(model, device=device, layers=layers))


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"runtime": "standard"}], ids=str)
def test_a_rotary_encoder_takes_more_real_tokens_than_its_tables_have_rows(options):
    model = encoder(layer=ROTARY)
    fused = skipping(model, **options)
    assert count(fused, "RotaryEmbedding") >= 4
    assert_real_tokens_are_right(model, fused)


def assert_real_tokens_are_right(model, fused):
    assert count(fused, "NonZero") == 1
    reference, candidate = session(model), session(fused, PROVIDER)
    for feed in feeds_for(model):
        real = feed["mask"] != 0
        for want, got in zip(reference.run(None, feed), candidate.run(None, feed), strict=True):
            assert_close(want[real], got[real], 1e-4)
            assert np.isfinite(got).all()


@pytest.mark.parametrize(("device", "packed"), [("cuda", 2), ("cpu", 0)])
def test_only_cuda_gets_its_packed_operator(device, packed):
    options = {"skip_padding": True, "device": device}
    assert count(fuse_sdpa(example("encoder"), **options), "PackedMultiHeadAttention") == packed
    assert ("only on CUDA" in str(analyze(example("encoder"), **options))) == bool(packed)


def test_layers_see_only_the_real_tokens():
    model = encoder()
    fused = skipping(model, device="cpu")
    fused.graph.output.add(name="x_2")
    feed = feeds_for(model)[0]
    assert session(fused).run(["x_2"], feed)[0].shape == (1, feed["mask"].sum(), 32)


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"float16": True, "layers": True}])
def test_an_export_verifies(options):
    model = example("encoder")
    assert verify(model, fuse_sdpa(model, skip_padding=True, **options)).passed


def test_a_mean_over_real_tokens_is_unchanged():
    model = with_head("kept = Mul(y_2, real) pooled = ReduceSum(kept, tokens)")
    assert is_skipped(model)
    reference, candidate = session(model), session(skipping(model), PROVIDER)
    for feed in feeds_for(model):
        assert_close(reference.run(None, feed)[0], candidate.run(None, feed)[0], 1e-4)


@pytest.mark.parametrize(
    ("model", "culprit"),
    [
        (with_head("pooled = ReduceMean(y_2, tokens)"), "pooled"),
        (with_head("kept = Add(y_2, real) pooled = ReduceSum(kept, tokens)"), "pooled"),
        (encoder("x_2 = CumSum(y_1, one)"), "x_2"),
    ],
    ids=["mean over all", "mask added", "running sum"],
)
def test_a_node_that_reads_padding_is_named_and_attention_still_fused(model, culprit):
    report = analyze(model, skip_padding=True)
    assert [(each.kind, each.stopped_at) for each in report.declined] == [
        ("skipped padding", culprit)
    ]
    assert len(report.fused) == 2
    assert count(fuse_sdpa(model, skip_padding=True), "NonZero") == 0


def test_without_a_mask_it_says_that_nothing_changes():
    assert "changes nothing" in " ".join(analyze(rule("textbook"), skip_padding=True).notes)


def test_the_loop_over_rows_raises_an_old_opset():
    model = rule(
        "first_token",
        ('"": 18', '"": 12'),
        ("Unsqueeze(flags, middle)", "Unsqueeze <axes = [1, 2]> (flags)"),
        ("LayerNormalization(x, gain)", "Tanh(x)"),
        ("Softmax(scores)", "Softmax <axis = 3> (scores)"),
    )
    fused = skipping(model, device="cpu")
    assert count(fused, "Loop") == 1
    assert_same_outputs(model, fused, [feed_for(model, {"B": 2, "S": 7}, "right")])


@pytest.mark.parametrize("rows", [1, 3])
def test_a_mask_with_a_batch_of_its_own_may_have_one_row(rows):
    model = rule(
        "first_token",
        ("int64[B,S] mask", "int64[M,S] mask"),
        ("Reshape(merged, flat)", "Reshape(merged, whole)"),
        ("flags = Cast", "whole = Shape(x) flags = Cast"),
    )
    assert is_skipped(model)
    feed = feed_for(model, {"B": 3, "M": rows, "S": 7}, "right")
    assert_same_outputs(model, skipping(model), [feed])


def test_attention_over_a_row_without_tokens_is_nan():
    model = rule("attention_pooling")
    feed = feed_for(model, {"B": 3, "S": 7}, "holes")
    (want,), (got,) = (session(e, PROVIDER).run(None, feed) for e in (model, skipping(model)))
    assert np.isnan(got[0]).all()
    assert_close(want[1:], got[1:], 1e-4)


def test_a_padded_pick_is_nan_only_in_its_row_after_dynamic_int8():
    head = """picks = Constant <value_ints = [0]> () first = Gather <axis = 1> (y_2, picks)
        codes, scale, offset = DynamicQuantizeLinear(first) wide = Cast <to = 1> (codes)
        pooled = Mul(wide, scale)"""
    model = with_head(head)
    feed = feeds_for(model)[0] | {"mask": np.array([[0, 1, 1, 1, 1], [1, 1, 1, 0, 0]])}
    (got,) = session(skipping(model), PROVIDER).run(None, feed)
    assert np.isnan(got[0]).all()
    assert np.isfinite(got[1]).all()


def test_a_scale_of_dynamic_int8_is_nan_as_an_output_after_a_padded_pick():
    head = """picks = Constant <value_ints = [0]> () first = Gather <axis = 1> (y_2, picks)
        codes, pooled, offset = DynamicQuantizeLinear(first)"""
    model = with_head(head)
    feed = feeds_for(model)[0] | {"mask": np.array([[0, 1, 1, 1, 1], [1, 1, 1, 0, 0]])}
    (got,) = session(skipping(model), PROVIDER).run(None, feed)
    assert np.isnan(got)


def test_a_pooled_label_could_not_be_nan_and_so_keeps_its_padding():
    model = rule(
        "first_token",
        ("float[B,?,?] pooled", "int64[B,?,?] label"),
        ("(y, picks)", "(y, picks) label = ArgMax <axis = 2> (pooled)"),
    )
    (declined,) = analyze(model, skip_padding=True).declined
    assert "'label' has no NaN" in declined.reason


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"runtime": "standard"}], ids=str)
@pytest.mark.parametrize(("kind", "number"), [("float", 0.5), ("int64", 2), ("float", np.nan)])
def test_a_mask_of_other_numbers_is_an_error(kind, number, options):
    graded = """one = Constant <value_float = 1.0> () open = Cast <to = 1> (mask)
        shut = Sub(one, open) wide = Unsqueeze(shut, middle) bias = Mul(wide, lowest)"""
    changes = ("bias = Where(keep, zero, lowest)", graded), ("int64[B,S] mask", f"{kind}[B,S] mask")
    model = rule("first_token", *changes)
    feed = feed_for(model, {"B": 1, "S": 4})
    feed["mask"][:] = [1, 1, number, 0]
    with pytest.raises(Exception, match="only 0 and 1"):
        session(skipping(model, **options), PROVIDER).run(None, feed)


@pytest.mark.parametrize(("rows", "page"), [(3, 256), (2**15, 16)])
def test_many_rows_get_short_pages(rows, page):
    """Only the sizes are computed, as the scratch caches are large."""
    model = rule("causal_embedder")
    fused = fuse_sdpa(model, skip_padding=True, fast=True)
    makers = {name: node for node in fused.graph.node for name in node.output}
    (paged,) = (node for node in fused.graph.node if node.op_type == "PagedAttention")
    wanted = [makers[paged.input[3]].input[1], paged.input[7]]
    graph = (analysed := ir.from_proto(fused)).graph
    values = {value.name: value for node in graph for value in node.outputs}
    graph.outputs[:] = [values[name] for name in wanted]
    ir.passes.common.RemoveUnusedNodesPass()(analysed)
    feed = feed_for(model, {"B": rows, "S": 17})
    shape, table = session(ir.to_proto(analysed)).run(None, feed)
    assert shape[1] == page and table.max() < shape[0]
    assert len(np.unique(table)) == table.size == rows * -(-17 // page)


def test_the_kernel_of_a_t4_is_named():
    (block,) = analyze(to_float16(rule("first_token")), skip_padding=True).fused
    assert block.routes[0].kernel_on_turing == "tensorrt"


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"fast": True}], ids=str)
def test_a_classifier_verifies_but_for_its_left_padded_rows(options):
    model = rule("first_token")
    result = verify(model, fuse_sdpa(model, skip_padding=True, **options))
    assert result.passed
    assert any("pooled from padding" in each for each in result.unchecked)
    assert (analyze(model, skip_padding=True, **options).float16 is None) != ("fast" in options)


def test_nodes_that_no_output_needs_do_not_get_the_unpadded_tokens():
    model = rule("mean_pooling", ("(float[B,?,64] pooled)", "(float[B,S,64] y)"))
    fused = fuse_sdpa(model, skip_padding=True, device="cpu")
    feed = {"x": np.ones((2, 4, 64), "f"), "mask": np.array([[1, 1, 1, 0], [1, 1, 0, 0]])}
    assert_close(*(session(each).run(None, feed)[0][:, :2] for each in (model, fused)), 1e-4)


def test_a_shape_that_follows_from_a_picked_token_keeps_the_padding():
    counting = "first = Slice(y, zeros, tokens, tokens) at = NonZero(first) many = Shape(at)"
    model = rule(
        "mean_pooling",
        ("pooled = ReduceSum(kept, tokens)", f"{counting} pooled = Cast <to = 1> (many)"),
        ("float[B,?,64] pooled", "float[2] pooled"),
        ("<float zero", "<int64[1] zeros = {0}, float zero"),
    )
    (declined,) = analyze(model, skip_padding=True).declined
    assert "the shape of NonZero" in declined.reason
