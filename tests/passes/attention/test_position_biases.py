"""A position bias and a mask meet in one sum, with no other pass over all the scores."""

import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from onnx_sdpa_fuse.graph.queries import kind, operand
from tests.support import assert_same_outputs, count, feed_for, parse, with_weights

BY_DISTANCE = """r = Range(zero, length, one) i = Unsqueeze(r, last) signed = Sub(r, i)
    distances = Clip(signed, low, high)"""
BIASES = {
    "stored": "picked = Gather(buckets, distances) bias = Transpose<perm=[2,0,1]>(picked)",
    "from the query": """product = MatMul(q, table) indices = Expand(distances, shape)
        bias = GatherElements<axis=-1>(product, indices)""",
    "from query and key": """indices = Expand(distances, shape)
        of_q = MatMul(q, table) first = GatherElements<axis=-1>(of_q, indices)
        of_k = MatMul(k, table) second = GatherElements<axis=-1>(of_k, indices)
        mirrored = Transpose<perm=[0,1,3,2]>(second) bias = Add(first, mirrored)""",
}


def biased(bias, masking="biased = Add(scores, bias) masked = Add(biased, mask)"):
    text = f"""<ir_version: 9, opset_import: ["": 18]>
    g (float[B,4,S,16] q, float[B,4,S,16] k, float[B,4,S,16] v, float[B,1,1,S] mask)
        => (float[B,4,S,16] y)
    <float[4,16,6] table, float[6,4] buckets, int64 zero = {{0}}, int64 one = {{1}},
     int64 two = {{2}}, int64[1] last = {{1}}, int64 low = {{-3}}, int64 high = {{2}}>
    {{
        kt = Transpose<perm=[0,1,3,2]>(k) scores = MatMul(q, kt)
        shape = Shape(scores) length = Gather(shape, two) {BY_DISTANCE} {bias}
        {masking} weights = Softmax(masked) y = MatMul(weights, v)
    }}"""
    return with_weights(parse(text))


@pytest.mark.parametrize("bias", BIASES.values(), ids=BIASES)
def test_only_the_mask_is_padded(bias):
    model = biased(bias)
    fused = fuse_sdpa(model, target="attention")
    nodes = list(ir.from_proto(fused).graph.all_nodes())
    pads = [node for node in nodes if kind(node) == "Pad"]
    assert pads and all(kind(operand(each).producer()) != "Add" for each in pads)
    sizes = [{"B": 2, "S": length} for length in (1, 5, 8, 11)]
    feeds = [feed_for(model, each, style) for each in sizes for style in ("open", "left", "holes")]
    assert_same_outputs(model, fused, feeds)


@pytest.mark.parametrize(("device", "left"), [("cuda", 0), ("cpu", 2)])
def test_heads_share_their_indices_where_that_is_faster(device, left):
    fused = fuse_sdpa(biased(BIASES["from query and key"]), device=device)
    assert (count(fused, "Softmax"), count(fused, "GatherElements")) == (0, left)


@pytest.mark.parametrize(
    ("where", "is_apart"),
    [
        ("Where(visible, bias, lowest)", True),
        ("Where(hidden, lowest, bias)", True),
        ("Where(visible, bias, mild)", False),
    ],
)
def test_a_mask_that_is_written_into_a_position_bias_is_taken_out(where, is_apart):
    """A row without a visible key tells a mild fill from one that wipes out the bias."""
    masked = f"""{BIASES["stored"]} nought = Constant<value_float=0.0>()
        lowest = Constant<value_float=-3.4028235e38>() mild = Constant<value_float=-20.0>()
        hidden = Less(mask, nought) visible = Not(hidden) both = {where}"""
    model = biased(masked, "masked = Add(scores, both)")
    fused = fuse_sdpa(model, target="attention")
    nodes = ir.from_proto(fused).graph.all_nodes()
    chosen = {kind(e.producer()) for node in nodes if kind(node) == "Where" for e in node.inputs}
    assert ("Transpose" not in chosen) == is_apart
    feeds = [feed_for(model, {"B": 2, "S": 5}, style) for style in ("open", "left", "holes")]
    assert_same_outputs(model, fused, feeds)


def test_a_nan_that_the_mask_takes_out_of_a_bias_stays_out():
    masked = """flat = Transpose<perm=[0,1,3,2]>(v) root = Sqrt(mask) table_of_run = Add(flat, root)
        bias = MatMul(q, table_of_run) nought = Constant<value_float=0.0>()
        lowest = Constant<value_float=-3.4028235e38>() hidden = Less(mask, nought)
        both = Where(hidden, lowest, bias)"""
    model = biased(masked, "masked = Add(scores, both)")
    assert_same_outputs(model, fuse_sdpa(model), [feed_for(model, {"B": 3, "S": 5}, "left")])
