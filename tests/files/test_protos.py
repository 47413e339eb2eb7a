"""What onnx-ir cannot hold is carried over or refused, never dropped."""

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import FuseError, fuse_sdpa, verify
from tests.support import assert_same_outputs, count, feed_for, rule

SIZES = {"B": 2, "S": 3, "T": 5}


def with_tail(tail, *changes):
    return rule("textbook", ("y = MatMul(weights, v)", f"x = MatMul(weights, v) {tail}"), *changes)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("indices", [[3, 20], [[0, 3], [1, 4]]])
def test_sparse_tensors(indices, is_constant):
    model = with_tail(
        "row = ReduceSum(b, first) y = Add(x, row)", ("{0.25}", "{0.25}, int64[1] first = {0}")
    )
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "b")
    sparse = onnx.helper.make_sparse_tensor(
        values, onnx.numpy_helper.from_array(np.array(indices)), [2, 16]
    )
    if is_constant:
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], ["b"], sparse_value=sparse)
        )
    else:
        model.graph.sparse_initializer.append(sparse)
    fused = fuse_sdpa(model)
    assert count(fused, "Softmax") == 0
    assert_same_outputs(model, fused, [feed_for(model, SIZES)])


def test_an_output_of_maps():
    labels = list(range(16))
    model = with_tail(
        "y = Neg(x) f = Flatten <axis = 3> (x)"
        f" z = ai.onnx.ml.ZipMap <classlabels_int64s = {labels}> (f)",
        ("float[B,4,S,16] y", "float[B,4,S,16] y, seq(map(int64, float[])) z"),
        ('"": 18', '"": 18, "ai.onnx.ml": 1'),
    )
    fused = fuse_sdpa(model)
    assert (count(fused, "Softmax"), fused.graph.output) == (0, model.graph.output)
    assert verify(model, fused).passed


def test_what_cannot_be_carried_over_is_refused():
    model = rule("textbook")
    with pytest.raises(FuseError, match="not UTF-8"):
        fuse_sdpa(
            onnx.load_from_string(model.SerializeToString().replace(b"scores", b"\xd2\xe2ores"))
        )
    model.training_info.add()
    with pytest.raises(FuseError, match="training"):
        fuse_sdpa(model)
