"""Where the positions on a shared cache come from."""

import itertools

import numpy as np
import pytest

from onnx_sdpa_fuse import FuseError, analyze, fuse_sdpa, verify
from tests.passes.cache.generator import LLAMA, decoder_of
from tests.passes.cache.models import Loop
from tests.support import assert_close, runnable, session


def test_a_left_padded_prompt_is_not_taken_for_a_run_after_nothing_but_padding():
    model = decoder_of(LLAMA)
    ids, mask = np.array([[1, 2, 3]]), np.array([[0, 0, 1]])
    shared = Loop(fuse_sdpa(model, shared_cache=16), 1, 16)
    assert_close(Loop(model, 1).run(ids, mask)[:, -1], shared.run(ids, mask, width=4)[:, -1], 1e-4)


def assert_prompt_and_step_agree(model, fused, capacity):
    growing, shared = Loop(model, 1), Loop(runnable(fused), 1, capacity)
    ids = np.arange(1, 6)[None]
    for start, end in ((0, 4), (4, 5)):
        arguments = ids[:, start:end], np.ones((1, end), np.int64)
        assert_close(growing.run(*arguments), shared.run(*arguments), 1e-2)


@pytest.mark.parametrize(
    "places",
    [
        "places = Add(position_ids, past)",
        "places = Mul(position_ids, length)",
        "steps2 = Range(first, length, one) places = Add(position_ids, steps2)",
    ],
)
def test_under_fast_angles_that_depend_on_a_length_stay_outside_the_operator(places):
    model = decoder_of(LLAMA, ("places = Identity(position_ids)", places))
    fused = fuse_sdpa(model, fast=True, shared_cache=16)
    assert_prompt_and_step_agree(model, fused, 16)


def test_under_fast_so_do_angles_from_a_table_that_is_cut_to_the_run():
    by_run = (
        "angles = Concat <axis = -1> (halves, halves)",
        "end = Unsqueeze(length, at0) narrow = Slice(cosines, at0, half, last)"
        " some = Slice(narrow, at0, end)"
        " moved = Add(halves, some) angles = Concat <axis = -1> (moved, moved)",
    )
    model = decoder_of(LLAMA, by_run)
    fused = fuse_sdpa(model, fast=True, shared_cache=16)
    assert_prompt_and_step_agree(model, fused, 16)


@pytest.mark.parametrize(
    ("places", "capacity"), [("Add(position_ids, two)", 64), ("Identity(position_ids)", 65)]
)
def test_under_fast_a_table_is_not_read_past_its_end(places, capacity):
    design = LLAMA._replace(embedding="stored rotary")
    model = decoder_of(design, ("Identity(position_ids)", places))
    fused = fuse_sdpa(model, fast=True, shared_cache=capacity)
    assert_prompt_and_step_agree(model, fused, capacity)


def test_under_fast_a_layer_that_reads_the_positions_gets_those_of_a_prompt_with_holes():
    own_angles = """x0 = Identity(embedded) top = ReduceMax <keepdims = 0> (numbers)
        nil = Mul(top, zero) moved = Add(halves, nil) both = Concat <axis = -1> (moved, moved)
        c3 = Cos(both) s3 = Sin(both) own_cos = Unsqueeze(c3, at1) own_sin = Unsqueeze(s3, at1)"""
    changes = [(f"{part}1a, cos)", f"{part}1a, own_cos)") for part in "qk"]
    changes += [(f"{part}1s, sin)", f"{part}1s, own_sin)") for part in "qk"]
    design = LLAMA._replace(layers=2, batch=1)
    model = decoder_of(design, ("x0 = Identity(embedded)", own_angles), *changes)
    shared = Loop(fuse_sdpa(model, fast=True, shared_cache=16), 1, 16)
    call = np.arange(3, 8)[None], np.array([[1, 0, 1, 0, 1]])
    assert_close(Loop(model, 1).run(*call)[:, ::2], shared.run(*call)[:, ::2], 1e-2)


@pytest.mark.parametrize("options", [{}, {"fast": True, "device": "cpu"}], ids=str)
@pytest.mark.parametrize("capacity", [8, 16, 256])
def test_one_row_is_verified_only_on_inputs_that_it_serves(capacity, options):
    model = decoder_of(LLAMA._replace(batch=1))
    assert verify(model, fuse_sdpa(model, shared_cache=capacity, **options)).passed


def test_each_past_may_have_a_dimension_of_its_own():
    model = decoder_of(LLAMA._replace(layers=2))
    for value in (*model.graph.input[3:], *model.graph.output[1:]):
        value.type.tensor_type.shape.dim[2].dim_param = f"{value.name}_length"
    assert_prompt_and_step_agree(model, fuse_sdpa(model, shared_cache=16), 16)


def test_of_two_inputs_for_positions_neither_is_taken_for_the_length():
    model = decoder_of(
        LLAMA._replace(mask=None),
        ("int64[B,S] position_ids", "int64[B,S] block_positions, int64[B,S] position_ids"),
        ("x0 = Identity(embedded)", "b = Gather(learned, block_positions) x0 = Add(embedded, b)"),
    )
    assert fuse_sdpa(model, shared_cache=16).graph.input[-1].name == "past_sequence_length"


def test_positions_for_all_rows_tell_the_length_before_those_of_each_row():
    model = decoder_of(
        LLAMA._replace(mask=None, positions="cache_position"),
        ("int64[S] cache_position", "int64[B,S] word_positions, int64[S] cache_position"),
        ("x0 = Identity(embedded)", "b = Gather(learned, word_positions) x0 = Add(embedded, b)"),
    )
    assert "first element of 'cache_position'" in " ".join(analyze(model, shared_cache=16).notes)


def test_a_first_step_as_long_as_its_encoder_fills_up_only_its_own_keys():
    model = decoder_of(
        LLAMA._replace(mask=None, positions="past", embedding="none", has_encoder=True),
        ("past_shape = Shape(past_0_key) past = Gather(past_shape, two)", "past = Identity(first)"),
        (", float[B,1,P,16] past_0_key, float[B,1,P,16] past_0_value", ""),
        ("Concat <axis = 2> (past_0_key, k0)", "Identity(k0)"),
        ("Concat <axis = 2> (past_0_value, v0)", "Identity(v0)"),
        (",E,", ",S,"),
    )
    outputs = session(fuse_sdpa(model, shared_cache=12)).get_outputs()
    assert [each.shape[2] for each in outputs[1:]] == [12, 12]


def converse(model, shared, mask, ends, tolerance=1e-4):
    growing, ids = Loop(model, len(mask)), np.arange(mask.size).reshape(mask.shape) % 7
    for start, end in itertools.pairwise(ends):
        call, real = (ids[:, start:end], mask[:, :end]), mask[:, start:end] == 1
        assert_close(growing.run(*call)[real], shared.run(*call)[real], tolerance)


LEFT_PADDED = np.array([[1] * 7, [0, 0, 1, 1, 1, 0, 1]])
CUT = "stop = Unsqueeze(total, at0) cut = Slice(learned, at0, stop)"


@pytest.mark.parametrize(
    "placed",
    [
        f"{CUT} i = Range(first, length, one) j = Sub(i, length) placed = Gather(cut, j)",
        f"{CUT} back = Sub(position_ids, two) placed = Gather(cut, back)",
        f"{CUT} placed = Gather(cut, last)",
        "signs = Sign(input_ids) counts = Add(signs, past) placed = Gather(learned, counts)",
    ],
    ids=["from the end", "negative inputs", "the last", "added to the tokens"],
)
def test_indices_that_depend_on_the_length_of_the_past(placed):
    design = LLAMA._replace(embedding="learned")
    model = decoder_of(design, ("placed = Gather(learned, places)", placed))
    converse(model, Loop(fuse_sdpa(model, shared_cache=16), 2, 16), LEFT_PADDED, (0, 4, 5, 7))


@pytest.mark.parametrize(
    "term",
    [
        "t = Cast <to = 1> (t4) cs0 = Mul(cp0, t)",
        "t = Greater(t4, first) cs0 = Where(t, cp0, lowest)",
    ],
)
def test_cross_attention_with_a_term_for_each_query_stays_right(term):
    by_query = "t3 = Unsqueeze(terms, at1) t4 = Unsqueeze(t3, last)"
    model = decoder_of(
        LLAMA._replace(has_encoder=True),
        ("int64[B,S] position_ids", "int64[B,S] position_ids, int64[B,S] terms"),
        ("cs0 = MatMul(cqt0, ckt0)", f"cp0 = MatMul(cqt0, ckt0) {by_query} {term}"),
    )
    assert verify(model, fuse_sdpa(model, shared_cache=64)).passed


def zeroing(counted="keep", limit="unit"):
    return (
        "merged0 = Transpose <perm = [0, 2, 1, 3]> (heads0)",
        f"unit = Cast <to = 1> (one) visible = Cast <to = 1> ({counted})"
        f" seen = ReduceSum(visible, last) is_empty = Less(seen, {limit})"
        " kept = Where(is_empty, zero, heads0) merged0 = Transpose <perm = [0, 2, 1, 3]> (kept)",
    )


def test_the_forms_of_the_exporter_of_transformers():
    """It zeroes the rows without a key, and gives fixed sizes as names."""
    model = decoder_of(LLAMA, zeroing())
    for value in model.graph.input[3:]:
        for dim in value.type.tensor_type.shape.dim[1::2]:
            dim.dim_param = str(dim.dim_value)
    assert verify(model, fuse_sdpa(model, shared_cache=64)).passed
    growing = decoder_of(LLAMA, zeroing())
    converse(growing, Loop(fuse_sdpa(model, shared_cache=16), 2, 16), LEFT_PADDED, (0, 4, 5, 7))


@pytest.mark.parametrize(
    "changes",
    [[zeroing(limit="cap")], [zeroing("hidden"), ("unit = ", "hidden = Not(keep) unit = ")]],
    ids=["fewer than two", "other keys"],
)
def test_other_rows_than_the_empty_ones_stay_zeroed(changes):
    with pytest.raises(FuseError, match=r"length of the past|mixes tokens"):
        fuse_sdpa(decoder_of(LLAMA, *changes), shared_cache=16)


@pytest.mark.parametrize(
    "places",
    ["places = Unsqueeze(queries, at0)", "later = Add(at1, past) places = Unsqueeze(later, at0)"],
)
def test_a_step_of_exactly_one_token_counts_on_from_its_past(places):
    design = LLAMA._replace(positions="past", embedding="learned")
    model = decoder_of(design, ("places = Unsqueeze(queries, at0)", places), (",S", ",1"))
    converse(model, Loop(fuse_sdpa(model, shared_cache=16), 2, 16), LEFT_PADDED[:, 2:], range(5))
