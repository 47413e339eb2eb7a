"""Positions on a shared cache: where they come from, and inputs that cannot be served."""

import numpy as np
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from tests.passes.cache.generator import LLAMA, decoder_of
from tests.passes.cache.models import Loop
from tests.support import assert_close, count, session


@pytest.mark.parametrize("embedding", ["rotary", "stored rotary"])
def test_under_fast_the_operator_rotates_and_other_positions_give_nan(embedding):
    model = decoder_of(LLAMA._replace(embedding=embedding))
    fused = fuse_sdpa(model, fast=True, device="cpu", shared_cache=16)
    assert count(fused, "RotaryEmbedding") == 0
    ids, running = np.ones((1, 3), np.int64), session(fused)
    feed = {f"past_0_{part}": np.zeros((1, 1, 16, 16), "f") for part in ("key", "value")}
    feed |= {"input_ids": ids, "attention_mask": ids}
    for first in (0, 1):
        logits = running.run(None, feed | {"position_ids": first + np.arange(3)[None]})[0]
        assert np.isnan(logits).all() == bool(first)


def test_under_fast_a_later_run_that_ends_in_padding_gives_nan():
    loop = Loop(fuse_sdpa(decoder_of(LLAMA), fast=True, device="cpu", shared_cache=16), 1, 16)
    ids, mask = np.ones((1, 2), np.int64), np.array([[1, 0, 1, 0]])
    assert np.isfinite(loop.run(ids, mask[:, :2])).all()
    assert np.isnan(loop.run(ids, mask)[0, 1]).all()


def test_a_left_padded_prompt_is_not_taken_for_a_run_after_nothing_but_padding():
    model = decoder_of(LLAMA)
    ids, mask = np.array([[1, 2, 3]]), np.array([[0, 0, 1]])
    shared = Loop(fuse_sdpa(model, shared_cache=16), 1, 16)
    assert_close(Loop(model, 1).run(ids, mask)[:, -1], shared.run(ids, mask, width=4)[:, -1], 1e-4)


def assert_prompt_and_step_agree(model, fused, capacity):
    growing, shared = Loop(model, 1), Loop(fused, 1, capacity)
    ids = np.arange(1, 6)[None]
    for start, end in ((0, 4), (4, 5)):
        arguments = ids[:, start:end], np.ones((1, end), np.int64)
        assert_close(growing.run(*arguments), shared.run(*arguments), 1e-4)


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
    fused = fuse_sdpa(model, fast=True, device="cpu", shared_cache=16)
    assert_prompt_and_step_agree(model, fused, 16)


def test_under_fast_so_do_angles_from_a_table_that_is_cut_to_the_run():
    by_run = (
        "angles = Concat <axis = -1> (halves, halves)",
        "end = Unsqueeze(length, at0) narrow = Slice(cosines, at0, half, last)"
        " some = Slice(narrow, at0, end)"
        " moved = Add(halves, some) angles = Concat <axis = -1> (moved, moved)",
    )
    model = decoder_of(LLAMA, by_run)
    fused = fuse_sdpa(model, fast=True, device="cpu", shared_cache=16)
    assert_prompt_and_step_agree(model, fused, 16)


@pytest.mark.parametrize(
    ("places", "capacity"), [("Add(position_ids, two)", 64), ("Identity(position_ids)", 65)]
)
def test_under_fast_a_table_is_not_read_past_its_end(places, capacity):
    design = LLAMA._replace(embedding="stored rotary")
    model = decoder_of(design, ("Identity(position_ids)", places))
    fused = fuse_sdpa(model, fast=True, device="cpu", shared_cache=capacity)
    assert_prompt_and_step_agree(model, fused, capacity)


def test_under_fast_a_layer_that_reads_the_positions_gets_those_of_a_prompt_with_holes():
    own_angles = """x0 = Identity(embedded) top = ReduceMax <keepdims = 0> (numbers)
        nil = Mul(top, zero) moved = Add(halves, nil) both = Concat <axis = -1> (moved, moved)
        c3 = Cos(both) s3 = Sin(both) own_cos = Unsqueeze(c3, at1) own_sin = Unsqueeze(s3, at1)"""
    changes = [(f"{part}1a, cos)", f"{part}1a, own_cos)") for part in "qk"]
    changes += [(f"{part}1s, sin)", f"{part}1s, own_sin)") for part in "qk"]
    design = LLAMA._replace(layers=2, batch=1)
    model = decoder_of(design, ("x0 = Identity(embedded)", own_angles), *changes)
    shared = Loop(fuse_sdpa(model, fast=True, device="cpu", shared_cache=16), 1, 16)
    call = np.arange(3, 8)[None], np.array([[1, 0, 1, 0, 1]])
    assert_close(Loop(model, 1).run(*call)[:, ::2], shared.run(*call)[:, ::2], 1e-4)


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


GREEDY = (
    ("logits = MatMul(x1, head)", "scores = MatMul(x1, head) logits = ArgMax <axis = 2> (scores)"),
    ("float[B,S,32] logits", "int64[B,S,1] logits"),
)


def test_token_ids_become_minus_one_where_logits_would_be_nan():
    model = decoder_of(LLAMA._replace(mask=None, positions="past", embedding="none"), *GREEDY)
    loop = Loop(fuse_sdpa(model, shared_cache=4), 1, 4)
    ids = np.ones((1, 1), np.int64)
    assert loop.run(ids, np.ones((1, 4), np.int64)).item() >= 0
    assert loop.run(ids, np.ones((1, 5), np.int64)).item() == -1


def test_under_fast_token_ids_become_minus_one_beside_a_mask_too():
    model = decoder_of(LLAMA, *GREEDY)
    loop = Loop(fuse_sdpa(model, fast=True, device="cpu", shared_cache=16), 2, 16)
    ids = np.ones((2, 2), np.int64)
    assert (loop.run(ids, ids) >= 0).all()
    assert (loop.run(ids, np.ones((2, 4), np.int64)) == -1).all()


@pytest.mark.parametrize(
    ("ending", "output", "mark"),
    [
        ("logits = Cast <to = 5> (ids)", "int16[B,S,1]", -1),
        ("logits = Cast <to = 1> (ids)", "float[B,S,1]", np.nan),
        ("logits = Gather(words, ids)", "float[B,S,1,32]", np.nan),
        ("logits = Greater(ids, first)", "bool[B,S,1]", None),
    ],
)
def test_so_is_whatever_is_made_from_token_ids(ending, output, mark):
    choice = f"scores = MatMul(x1, head) ids = ArgMax <axis = 2> (scores) {ending}"
    changes = ("logits = MatMul(x1, head)", choice), ("float[B,S,32] logits", f"{output} logits")
    model = decoder_of(LLAMA, *changes)
    loop = Loop(fuse_sdpa(model, fast=True, device="cpu", shared_cache=16), 2, 16)
    ids = np.ones((2, 2), np.int64)
    np.testing.assert_array_equal(loop.run(ids, ids), Loop(model, 2).run(ids, ids))
    if mark is not None:
        np.testing.assert_array_equal(loop.run(ids, np.ones((2, 4), np.int64)), mark)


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


def test_under_fast_a_real_token_that_is_taken_for_padding_gives_nan_too():
    loop = Loop(fuse_sdpa(decoder_of(LLAMA), fast=True, device="cpu", shared_cache=16), 1, 16)
    ids, mask = np.ones((1, 3), np.int64), np.array([[1, 1, 1, 0, 1, 0]])
    assert np.isfinite(loop.run(ids, mask[:, :3])).all()
    assert np.isnan(loop.run(ids, mask)[0, 1]).all()
