"""Padded positions are left out of a comparison wherever an output has them, and no others."""

import copy

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import fuse_sdpa, verify
from tests.passes.precision.models import WIDTH, build
from tests.support import count, example

# The layout of `z`, which is [batch, tokens, channels], in the output.
LAYOUTS = {
    "plain": "y = Identity(z)",
    "tokens first": "y = Transpose <perm = [1, 0, 2]> (z)",
    "channels first": "y = Transpose <perm = [0, 2, 1]> (z)",
    "by head": "y = Reshape(z, heads)",
    "rows": "y = Reshape(z, rows)",
    "rows, tokens first": "t = Transpose <perm = [1, 0, 2]> (z) y = Reshape(t, rows)",
    "flat": "y = Flatten(z)",
    "pairs": "t = Transpose <perm = [0, 2, 1]> (z) y = MatMul(z, t)",
    "integers": "y = Cast <to = 9> (z)",
}


def tokens(layout, change="z = Identity(h)", sizes="B,S"):
    """In float16, where padding is not compared. `padded` and `in_padded_row` are flags."""
    body = f"""half = Cast <to = 10> (x) wide = Cast <to = 1> (half) h = Relu(wide)
        mask = Cast <to = 1> (attention_mask) column = Unsqueeze(mask, last)
        padded = Sub(one, column) in_padded_row = ReduceMax(padded, second) {change} {layout}"""
    constants = {"heads": [0, 0, 2, 16], "rows": [-1, WIDTH], "last": [-1], "second": [1]}
    inputs = f"float[{sizes},{WIDTH}] x, int64[{sizes}] attention_mask"
    model = build(inputs, "float y", body, one=1.0, **constants)
    model.graph.output[0].ClearField("type")
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize("sizes", ["B,S", f"2,{WIDTH}"])
@pytest.mark.parametrize("name", ["tokens first", "channels first", "by head"])
def test_also_where_an_axis_is_as_long_as_the_tokens(name, sizes):
    original = tokens(LAYOUTS[name], sizes=sizes)
    assert verify(original, tokens(LAYOUTS[name], "z = Add(h, padded)", sizes)).passed
    assert not verify(original, tokens(LAYOUTS[name], "z = Add(h, in_padded_row)", sizes)).passed


@pytest.mark.parametrize(
    "name", ["plain", "rows", "rows, tokens first", "flat", "pairs", "integers"]
)
def test_only_padded_positions_may_differ(name):
    original = tokens(LAYOUTS[name])
    assert verify(original, tokens(LAYOUTS[name], "z = Add(h, padded)")).passed
    assert not verify(original, tokens(LAYOUTS[name], "z = Add(h, in_padded_row)")).passed


def test_channels_are_never_taken_for_tokens():
    """The given mask is as long as the channels, and only those behind its end are wrong."""
    mask = (np.arange(WIDTH) < [[WIDTH], [20]]).astype(np.int64)
    change = "late = Transpose <perm = [0, 2, 1]> (padded) z = Add(h, late)"
    models = tokens(LAYOUTS["plain"]), tokens(LAYOUTS["plain"], change)
    assert not verify(*models, inputs={"attention_mask": mask}).passed


def test_a_gap_in_the_mask_is_tried():
    """The fault shows only in a row that has padding, and real tokens at both ends."""
    change = """ends = Constant <value_ints = [0, -1]> () both = Gather <axis = 1> (column, ends)
        is_closed = ReduceMin(both, second) gap = Mul(is_closed, in_padded_row) z = Add(h, gap)"""
    found = verify(tokens(LAYOUTS["plain"]), tokens(LAYOUTS["plain"], change))
    assert "with a gap" in found.problem


def with_tail(model, tail):
    """Return `model` with the output `y`, which `tail` computes from its first output `h`."""
    model = copy.deepcopy(model)
    graph = onnx.parser.parse_graph(f"g (float h) => (float[B,?] y) {{ {tail} }}")
    name = model.graph.output[0].name
    model.graph.node.extend([onnx.helper.make_node("Identity", [name], ["h"]), *graph.node])
    del model.graph.output[:]
    model.graph.output.extend(graph.output)
    return model


FIRST = "at = Constant <value_int = 0> () y = Gather <axis = 1> (h, at)"


def test_a_head_on_a_skipped_position_may_be_loud_but_not_wrong():
    original = with_tail(example("encoder"), FIRST)
    loud = fuse_sdpa(original, skip_padding=True, device="cpu")
    assert count(loud, "NonZero")
    found = verify(original, loud)
    assert found.passed
    assert "pooled from padding" in found.unchecked[0]
    silent = with_tail(fuse_sdpa(example("encoder"), skip_padding=True, device="cpu"), FIRST)
    left = np.array([[0, 0, 1, 1, 1], [1] * 5])
    ids = np.arange(10).reshape(2, 5)
    assert not verify(original, silent, inputs={"input_ids": ids, "attention_mask": left}).passed


def test_a_head_that_is_loud_on_any_padding_fails():
    spoil = """at = Constant <value_int = 0> () first = Gather <axis = 1> (h, at)
        flags = Cast <to = 1> (attention_mask) least = ReduceMin <keepdims = 0> (flags)
        nan = Constant <value_float = nan> () is_whole = Cast <to = 9> (least)
        is_padded = Not(is_whole) y = Where(is_padded, nan, first)"""
    skipping = fuse_sdpa(example("encoder"), skip_padding=True, device="cpu")
    assert not verify(with_tail(example("encoder"), FIRST), with_tail(skipping, spoil)).passed
