"""Masks that a model keeps as buffers are read to the diagonal."""

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests.support import assert_same_outputs, feed_for, rule


@pytest.mark.parametrize(
    ("queries", "keys", "oldest", "newest", "meaning"),
    [
        (9, 9, None, 0, "causal"),
        (9, 9, None, 1, "two-sided window 10"),
        (9, 9, -2, 2, "two-sided window 5"),
        (9, 9, None, -1, "bias"),
        (9, 12, None, 3, "causal"),
        (9, 12, None, 2, "bias"),
        (9, 9, -3, 0, "window 4"),
    ],
)
def test_a_stored_triangle_is_causal_only_on_the_right_diagonal(
    queries, keys, oldest, newest, meaning
):
    distance = np.arange(keys) - np.arange(queries)[:, None]
    visible = (distance <= newest) & (distance >= (-keys if oldest is None else oldest))
    masked = ("weights = Softmax(scores)", "masked = Add(scores, buffer) weights = Softmax(masked)")
    model = rule("textbook", masked, (",S,", f",{queries},"), (",T,", f",{keys},"))
    buffer = np.where(visible, 0, np.finfo("f").min).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(buffer, "buffer"))
    assert analyze(model).fused[0].mask.replace("like causal", "bias") == meaning
    assert_same_outputs(model, fuse_sdpa(model), [feed_for(model, {"B": 2})])
