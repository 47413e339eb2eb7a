"""Rotary embeddings whose frequencies follow three positions, in the spellings of exporters."""

import numpy as np
import pytest

from onnx_sdpa_fuse import fuse_sdpa, verify
from tests.support import assert_same_outputs, count, feed_for, parse

GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
g (float[B,2,S,{size}] q, float[B,2,S,{size}] k, float[B,2,S,{size}] v, {given} given)
  => (float[B,2,S,{size}] y)
<float[8] frequencies = {{1, 0.6, 0.3, 0.1, 0.05, 0.02, 0.01, 0.003}}, int64 time = {{0}},
 int64 height = {{1}}, int64 width = {{2}}, int64[1] first = {{0}}, int64[1] second = {{1}},
 int64[1] last = {{-1}}, int64[1] end = {{99}}, int64[1] two = {{2}}, int64[1] three = {{3}},
 int64[3] sections = {{2, 3, 3}}, int64[3] copies = {{4, 1, 1}},
 int64[6] twice = {{2, 3, 3, 2, 3, 3}},
 int64[3,1] heights = {{1, 4, 7}}, int64[2,1] widths = {{2, 5}}, int64[2] parts = {{16, 8}},
 int64[16] doubled = {{0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7}},
 int64[4] whole = {{0, 0, 0, 16}}>
{{
  {positions}
  column = Unsqueeze(positions, last)
  real = Cast <to = 1> (column)
  angles = Mul(real, frequencies)
  {tables}
  cos = Unsqueeze(Cos_table, second)
  sin = Unsqueeze(Sin_table, second)
  {rotations}
  kt = Transpose <perm = [0, 1, 3, 2]> (k_turned)
  scores = MatMul(q_turned, kt)
  weights = Softmax(scores)
  y = MatMul(weights, v)
}}"""
THREE = "int64[3,B,S]", "positions = Identity(given)"
SHARED = "int64[3,1,S]", "positions = Identity(given)"
COPIED = (
    "int64[B,S]",
    "four = Expand(given, copies)  positions = Slice(four, second, end, first)",
)
# Each $ stands for Cos, and then for Sin.
RUNS = """
  $_all = $(angles)
  $_a, $_b, $_c = Split <axis = 3> ($_all, sections)
  $_t = Gather($_a, time)  $_h = Gather($_b, height)  $_w = Gather($_c, width)
  $_half = Concat <axis = -1> ($_t, $_h, $_w)
  $_table = Concat <axis = -1> ($_half, $_half)
"""
DOUBLED_RUNS = """
  $_both = Concat <axis = -1> (angles, angles)
  $_all = $($_both)
  $_a, $_b, $_c, $_d, $_e, $_f = Split <axis = 3> ($_all, twice)
  $_t = Gather($_a, time)  $_h = Gather($_b, height)  $_w = Gather($_c, width)
  $_T = Gather($_d, time)  $_H = Gather($_e, height)  $_W = Gather($_f, width)
  $_table = Concat <axis = -1> ($_t, $_h, $_w, $_T, $_H, $_W)
"""
ALTERNATING = """
  $_turned = Transpose <perm = [0, 3, 2, 1]> (angles)
  $_t = Gather($_turned, time)  $_h = Gather($_turned, height)  $_w = Gather($_turned, width)
  $_some = Slice($_h, second, end, first, three)  $_more = Slice($_w, two, end, first, three)
  $_once = ScatterND($_t, heights, $_some)
  $_again = ScatterND($_once, widths, $_more)
  $_half = Transpose($_again)
  $_both = Concat <axis = -1> ($_half, $_half)
  $_table = $($_both)
"""
# As torch.onnx writes an assignment to a slice of a slice.
IN_PLACE = """
  $_all = $(angles)
  $_t = Gather($_all, time)  $_h = Gather($_all, height)  $_w = Gather($_all, width)
  $_eight = Constant <value = int64 {8}> ()  $_range = Range(time, $_eight, height)
  $_list = Slice($_range, second, end, first, three)  $_at = Unsqueeze($_list, last)
  $_some = Slice($_h, second, end, last, three)  $_more = Slice($_w, two, end, last, three)
  $_T = Transpose($_t)  $_H = Transpose($_some)  $_W = Transpose($_more)
  $_once = ScatterND($_T, $_at, $_H)
  $_again = ScatterND($_once, widths, $_W)
  $_back = Transpose($_again)  $_plane = Unsqueeze($_back, first)
  $_shape = Shape($_plane)  $_zeros = Expand(time, $_shape)
  $_written = ScatterElements($_all, $_zeros, $_plane)
  $_half = Gather($_written, time)
  $_table = Concat <axis = -1> ($_half, $_half)
"""
# As the TorchScript exporter writes it: with the indices of every element.
BY_GRID = """
  $_t = Gather(angles, time)  $_h = Gather(angles, height)  $_w = Gather(angles, width)
  $_sizes = Shape($_t)  $_B = Gather($_sizes, time)  $_S = Gather($_sizes, height)
  $_rows = Range(time, $_B, height)  $_tokens = Range(time, $_S, height)
  $_axes = Constant <value = int64[3] {1, 2, 3}> ()  $_inner = Constant <value = int64[2] {1, 2}> ()
  $_row = Unsqueeze($_rows, $_axes)  $_token = Unsqueeze($_tokens, $_inner)
  $_some = Slice($_h, second, end, last, three)  $_more = Slice($_w, two, end, last, three)
  $_shape = Shape($_some)  $_grid = Concat <axis = 0> ($_shape, second)
  $_i = Expand($_row, $_grid)  $_j = Expand($_token, $_grid)  $_k = Expand(heights, $_grid)
  $_at = Concat <axis = -1> ($_i, $_j, $_k)
  $_once = ScatterND($_t, $_at, $_some)
  $_T = Transpose($_once)  $_W = Transpose($_more)
  $_again = ScatterND($_T, widths, $_W)
  $_half = Transpose($_again)
  $_both = Concat <axis = -1> ($_half, $_half)
  $_table = $($_both)
"""
RUNS_IN_PAIRS = RUNS.replace(
    "Concat <axis = -1> ($_half, $_half)", "Gather <axis = 2> ($_half, doubled)"
)
# Each $ stands for q, and then for k.
HALVES = """
  $_low, $_high = Split <axis = 3, num_outputs = 2> ($)
  $_minus = Neg($_high)
  $_swapped = Concat <axis = -1> ($_minus, $_low)
  $_straight = Mul($, cos)  $_crossed = Mul($_swapped, sin)
  $_turned = Add($_straight, $_crossed)
"""
PARTIAL = (
    "$_front, $_rest = Split <axis = 3> ($, parts)"
    + HALVES.replace("($)", "($_front)").replace("($,", "($_front,").replace("$_turned", "$_sum")
    + "$_turned = Concat <axis = -1> ($_sum, $_rest)"
)
NEIGHBOURS = """
  $_even = Slice($, first, end, last, two)  $_odd = Slice($, second, end, last, two)
  $_minus = Neg($_odd)
  $_left = Unsqueeze($_minus, last)  $_right = Unsqueeze($_even, last)
  $_pairs = Concat <axis = -1> ($_left, $_right)
  $_swapped = Reshape($_pairs, whole)
  $_straight = Mul($, cos)  $_crossed = Mul($_swapped, sin)
  $_turned = Add($_straight, $_crossed)
"""
FORMS = {
    "runs": {},
    "runs of doubled tables": {"tables": DOUBLED_RUNS},
    "alternating": {"tables": ALTERNATING},
    "assigned in place": {"tables": IN_PLACE},
    "assigned by a grid": {"tables": BY_GRID},
    "partial": {"tables": ALTERNATING, "rotation": PARTIAL},
    "neighbours": {"tables": RUNS_IN_PAIRS, "rotation": NEIGHBOURS},
    "one row of positions": {"positions": SHARED},
}


def model_of(*changes, positions=THREE, tables=RUNS, rotation=HALVES):
    text = GRAPH.format(
        size=24 if rotation == PARTIAL else 16,
        given=positions[0],
        positions=positions[1],
        tables=tables.replace("$", "Cos") + tables.replace("$", "Sin"),
        rotations=rotation.replace("$", "q") + rotation.replace("$", "k"),
    )
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return parse(text)


def checked(model, tolerance=1e-4, **options):
    """Return the result, which agrees at positions that no stored table would hold."""
    fused = fuse_sdpa(model, **options)
    feeds = [
        feed_for(model, {"B": batch, "S": length}) for batch, length in ((3, 3), (2, 5), (1, 1))
    ]
    for feed in feeds:
        feed["given"] = np.random.default_rng(0).integers(-9000, 50000, feed["given"].shape)
    assert_same_outputs(model, fused, feeds, tolerance)
    return fused


@pytest.mark.parametrize("form", FORMS)
def test_query_and_key_become_one_node_each(form):
    fused = checked(model_of(**FORMS[form]), device="cpu")
    assert count(fused, "MRotaryEmbedding") == 2
    assert count(fused, "RotaryEmbedding") == count(fused, "ScatterND") == count(fused, "Neg") == 0
    assert fuse_sdpa(fused, device="cpu") == fused


@pytest.mark.parametrize("form", FORMS)
def test_one_node_makes_the_tables_of_all_layers_under_layers(form):
    fused = checked(model_of(**FORMS[form]), device="cpu", layers=True)
    assert (count(fused, "MRotaryEmbedding"), count(fused, "RotaryEmbedding")) == (1, 2)


@pytest.mark.parametrize("tables", [RUNS, IN_PLACE], ids=["runs", "alternating"])
def test_copies_of_one_position_give_a_plain_rotation(tables):
    fused = checked(model_of(positions=COPIED, tables=tables), device="cpu")
    assert (count(fused, "MRotaryEmbedding"), count(fused, "RotaryEmbedding")) == (0, 2)
    assert (
        count(fused, "ScatterND") == count(fused, "ScatterElements") == count(fused, "Split") == 0
    )


def test_copies_that_are_then_told_apart_are_three_positions():
    offsets = "steps = Constant <value = int64[3,1,1] {0, 5, 9}> ()  positions = Add(same, steps)"
    positions = COPIED[0], COPIED[1].replace("positions", "same") + offsets
    assert count(checked(model_of(positions=positions), device="cpu"), "MRotaryEmbedding") == 2


@pytest.mark.parametrize(
    ("tables", "changes"),
    [
        (RUNS, [("_h = Gather(Sin_b, height)", "_h = Gather(Sin_b, width)")]),
        (RUNS, [("_a, time)", "_a, width)"), ("_c, width)", "_c, time)")]),
        (DOUBLED_RUNS, [("_e, height)", "_e, width)")]),
        (ALTERNATING, [("{1, 4, 7}", "{1, 3, 7}")]),
        (ALTERNATING, [("= ScatterND(", '= ScatterND <reduction = "add"> (')]),
        (IN_PLACE, [("Expand(time,", "Expand(width,")]),
    ],
    ids=["sine apart", "another order", "halves apart", "another pattern", "summed", "elsewhere"],
)
def test_other_ways_to_pick_keep_their_nodes(tables, changes):
    assert count(checked(model_of(*changes, tables=tables), device="cpu"), "MRotaryEmbedding") == 0


def test_tokens_that_swap_places_keep_their_nodes():
    square = (("float[B,2,S", "float[S,2,S"), ("[3,B,S]", "[3,S,S]"))
    swap = (
        "$_h = Gather($_b, height)",
        "$_g = Gather($_b, height) $_h = Transpose <perm = [1, 0, 2]> ($_g)",
    )
    fused = checked(model_of(*square, tables=RUNS.replace(*swap)), device="cpu")
    assert count(fused, "MRotaryEmbedding") == 0


def test_a_grid_that_writes_to_other_tokens_keeps_its_nodes():
    square = (("float[B,2,S", "float[S,2,S"), ("[3,B,S]", "[3,S,S]"))
    tables = BY_GRID.replace("($_i, $_j, $_k)", "($_j, $_i, $_k)")
    assert count(checked(model_of(*square, tables=tables), device="cpu"), "MRotaryEmbedding") == 0


@pytest.mark.parametrize("runtime", ["standard", "onnxruntime-1.28"])
def test_a_runtime_without_the_operator_gets_a_plain_rotation(runtime):
    fused = checked(model_of(), runtime=runtime)
    assert (count(fused, "MRotaryEmbedding"), count(fused, "RotaryEmbedding")) == (0, 2)


def test_in_float16():
    narrowed = "cos = Unsqueeze(Cos_table,", "cos = Unsqueeze(Cos_narrow,"
    casts = "Cos_narrow = Cast <to = 10> (Cos_table)  Sin_narrow = Cast <to = 10> (Sin_table)\n"
    model = model_of(
        (narrowed[0], casts + narrowed[1]),
        ("Unsqueeze(Sin_table,", "Unsqueeze(Sin_narrow,"),
        ("float[B,2", "float16[B,2"),
    )
    assert count(checked(model, 2e-2), "MRotaryEmbedding")


def test_verify_sees_height_and_width_swapped():
    named = ("given", "position_ids")
    swapped = model_of(named, ("_b, height)", "_b, width)"), ("_c, width)", "_c, height)"))
    assert not verify(model_of(named), swapped).passed
