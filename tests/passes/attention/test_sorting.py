"""Any padding becomes right padding, in a stack that treats each token on its own."""

import copy

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests import support
from tests.support import assert_same_outputs, feed_for

SORTED = "if padded in any way"
_LAYER = """
    n# = LayerNormalization(x#, gain) q# = MatMul(n#, wq) k# = MatMul(n#, wk)
    q4# = Reshape(q#, by_head) k4# = Reshape(k#, by_head) v4# = Reshape(n#, by_head)
    qt# = Transpose <perm = [0, 2, 1, 3]> (q4#) kt# = Transpose <perm = [0, 2, 3, 1]> (k4#)
    vt# = Transpose <perm = [0, 2, 1, 3]> (v4#) product# = MatMul(qt#, kt#)
    scores# = Add(product#, padding) weights# = Softmax(scores#) heads# = MatMul(weights#, vt#)
    merged# = Transpose <perm = [0, 2, 1, 3]> (heads#) a# = Reshape(merged#, flat)
    y# = Add(a#, x#)
"""
# Turns the query and the key by angles that all rows share.
ROTARY = _LAYER.replace(
    "product# = MatMul(qt#, kt#)",
    """low#, high# = Split <axis = 1, num_outputs = 2> (places)
    few#, rest# = Split <axis = 1, num_outputs = 2> (low#) angles# = Concat <axis = 1> (few#, few#)
    cos# = Cos(angles#) sin# = Sin(angles#) ks# = Transpose <perm = [0, 2, 1, 3]> (k4#)"""
    + "".join(
        f""" {x}a#, {x}b# = Split <axis = 3, num_outputs = 2> ({x}#) {x}n# = Neg({x}b#)
        {x}w# = Concat <axis = 3> ({x}n#, {x}a#) {x}c# = Mul({x}#, cos#) {x}d# = Mul({x}w#, sin#)
        {x}r# = Add({x}c#, {x}d#)"""
        for x in ("qt", "ks")
    )
    + " kr# = Transpose <perm = [0, 1, 3, 2]> (ksr#) product# = MatMul(qtr#, kr#)",
).replace("kt# = Transpose <perm = [0, 2, 3, 1]> (k4#)", "")
MASKS = {
    "right": [[1, 1, 1, 0, 0], [1, 0, 0, 0, 0]],
    "left": [[0, 0, 1, 1, 1], [0, 0, 0, 0, 1]],
    "holes": [[1, 0, 1, 0, 1], [0, 1, 1, 0, 0]],
    "one full row": [[1, 1, 1, 1, 1], [0, 1, 0, 1, 0]],
    "an empty row": [[0, 1, 0, 1, 1], [0, 0, 0, 0, 0]],
    "only empty rows": [[0, 0, 0, 0, 0]] * 2,
    "other numbers": [[0, 2, 0, -1, 1], [0, 0, 7, 7, 0]],
}


def encoder(between="x_2 = Tanh(y_1)", mask="B,S", outputs="", layer=_LAYER, inputs="", last=""):
    first, second = (layer.replace("#", f"_{at}") for at in (1, 2))
    model = support.parse(f"""<ir_version: 9, opset_import: ["": 18]>
        encoder (float[B,S,32] x_1, int64[{mask}] mask, float[S,32] places{inputs})
          => (float[B,S,32] y_2{outputs})
        <float zero = {{0}}, float lowest = {{-3.4028234e38}}, int64[2] middle = {{1, 2}},
         int64[4] by_head = {{0, 0, -1, 16}}, int64[3] flat = {{0, 0, -1}}, int64 one = {{1}},
         float[32] gain, float[32,32] wq, float[32,32] wk>
        {{ flags = Cast <to = 9> (mask) keep = Unsqueeze(flags, middle)
           padding = Where(keep, zero, lowest) {first} {between} {last or second} }}""")
    return support.with_weights(model)


def sorts(model, **options):
    return SORTED in [route.when for route in analyze(model, **options).fused[0].routes]


def feeds_for(model):
    feed = feed_for(model, {"B": 2, "S": 5, "M": 2, "N": 5})
    return [feed | {"mask": np.array(each)} for each in MASKS.values()]


@pytest.mark.parametrize("options", [{}, {"layers": True}], ids=str)
@pytest.mark.parametrize(
    "between",
    [
        "x_2 = Tanh(y_1)",
        "x_2 = Add(y_1, places)",
        "number = Cast <to = 1> (keep) column = Transpose <perm = [0, 1, 3, 2]> (number)"
        " axes = Constant <value_ints = [1]> () real = Squeeze(column, axes) x_2 = Mul(y_1, real)",
    ],
    ids=["pointwise", "positions", "padding zeroed"],
)
def test_padded_tokens_and_hidden_states_also_keep_their_values(between, options):
    model = encoder(between, outputs=", float[B,S,32] y_1")
    assert sorts(model, **options)
    fused = fuse_sdpa(model, **options)
    onnx.checker.check_model(fused, full_check=True)
    assert_same_outputs(model, fused, feeds_for(model))
    assert fuse_sdpa(fused) == fused


@pytest.mark.parametrize(
    "between",
    [
        "x_2 = CumSum(y_1, one)",
        "x_2 = MaxPool <kernel_shape = [1]> (y_1)",
        "t = Transpose <perm = [0, 2, 1]> (y_1) shape = Shape(y_1) x_2 = Reshape(t, shape)",
        "head = Gather <axis = 1> (y_1, middle) mean = ReduceMean(head) x_2 = Add(y_1, mean)",
    ],
    ids=["running sum", "pool", "scrambled", "some tokens"],
)
def test_a_step_that_may_mix_tokens_keeps_their_order(between):
    model = encoder(between)
    assert not sorts(model)
    assert_same_outputs(model, fuse_sdpa(model), feeds_for(model))


def test_layers_that_two_masks_would_both_move_follow_only_one():
    """The Softmax between the stacks gives each its own `If`, so both could move in one run."""
    other = _LAYER.replace("padding", "other")
    between = f"""x_3 = Tanh(y_1) {_LAYER.replace("#", "_3")} soft = Softmax(y_3) x_4 = Neg(soft)
        later = Cast <to = 9> (second_mask) shown = Unsqueeze(later, middle)
        other = Where(shown, zero, lowest) {other.replace("#", "_4")}
        x_5 = Tanh(y_4) {other.replace("#", "_5")} x_2 = Identity(y_5)"""
    model = encoder(between, inputs=", int64[B,S] second_mask", last="y_2 = Tanh(x_2)")
    holes = np.array(MASKS["holes"])
    feeds = [feed | {"second_mask": holes} for feed in feeds_for(model)]
    whens = [[route.when for route in block.routes] for block in analyze(model).fused]
    assert [SORTED in each for each in whens] == [True, True, False, False]
    assert_same_outputs(model, fuse_sdpa(model), feeds)


def test_tokens_stay_where_a_block_without_the_mask_reads_them_too():
    """Its fused node would read past the Transposes, where nothing moves the tokens back."""
    third = """plain = MatMul(qt_2, kt_2) soft = Softmax(plain) z = MatMul(soft, vt_2)"""
    last = f"{_LAYER.replace('#', '_2')} {third}"
    model = encoder(outputs=", float[B,2,S,16] z", last=last)
    assert len(analyze(model).fused) == 3
    assert not sorts(model)
    assert_same_outputs(model, fuse_sdpa(model), feeds_for(model))


def test_the_first_layer_is_found_behind_any_number_of_nodes_on_weights():
    """As when each layer of a deep model has its weights cut apart."""
    steps = " ".join(f"w{at + 1} = Neg(w{at})" for at in range(500))
    assert sorts(encoder(f"w0 = Neg(wq) {steps} x_2 = MatMul(y_1, w500)"))


@pytest.mark.parametrize("mask", ["M,S", "M,N", "?,?"])
def test_a_mask_with_sizes_of_its_own_may_be_broadcast(mask):
    model = encoder(mask=mask)
    feed = feed_for(encoder(), {"B": 2, "S": 5})
    masks = [np.array(each) for each in MASKS.values()]
    masks += [each[:1] for each in masks] + [each[:, 1:2] for each in masks if mask != "M,S"]
    feeds = [feed | {"mask": each} for each in masks]
    assert_same_outputs(model, fuse_sdpa(model), feeds)


@pytest.mark.parametrize("options", [{}, {"layers": True}], ids=str)
def test_an_export_whose_ids_and_mask_have_different_batches_is_sorted(options):
    model = copy.deepcopy(support.example("encoder"))
    del model.graph.value_info[:]
    for value, names in zip(model.graph.input, ("BS", "MS"), strict=True):
        for dim, name in zip(value.type.tensor_type.shape.dim, names, strict=True):
            dim.dim_param = name
    assert sorts(model, **options)
    ids, masks = np.arange(10).reshape(2, 5), [np.array(each) for each in MASKS.values()]
    masks += [np.vstack([each, each[:1] * 0]) for each in masks]  # A row that nothing reads.
    feeds = [{"input_ids": ids, "attention_mask": each} for each in masks]
    assert_same_outputs(model, fuse_sdpa(model, **options), feeds)


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("right", "if unpadded or right-padded"),
        ("left", SORTED),
        ("holes", SORTED),
        ("an empty row", "otherwise"),
    ],
)
def test_each_padding_takes_its_route(name, route):
    """Only that branch is spoiled, so only its inputs give other outputs."""
    model = encoder()
    fused = fuse_sdpa(model)
    graphs = (each.g for node in support.nodes(fused.graph) for each in node.attribute)
    (branch,) = (graph for graph in graphs if graph.doc_string == route)
    next(node for node in branch.node if node.op_type == "Tanh").op_type = "Cos"
    feed = feeds_for(model)[list(MASKS).index(name)]
    (expected,), (actual,) = (support.session(each).run(None, feed) for each in (model, fused))
    assert np.abs(expected - actual).max() > 0.1
