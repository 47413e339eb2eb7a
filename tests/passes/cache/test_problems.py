"""A run that a shared cache cannot serve fails on the CPU, and gives NaN that lasts on a GPU."""

import functools
from contextlib import nullcontext

import numpy as np
import pytest

from onnx_sdpa_fuse import FuseError, analyze, fuse_sdpa, verify
from tests.passes.cache.generator import LLAMA, decoder_of
from tests.passes.cache.models import POSITIONS, Loop
from tests.support import PROVIDER, assert_close, runnable

BARE = LLAMA._replace(positions="past", embedding="none", layers=2)
IDS = np.random.default_rng(0).integers(0, 32, (2, 16))
ONES = np.ones_like(IDS)


@functools.cache
def converted(design, *changes, device):
    model = decoder_of(design, *changes)
    return model, runnable(fuse_sdpa(model, fast=True, device=device, shared_cache=16))


def loops(design, *changes, device="cuda"):
    model, fused = converted(design, *changes, device=device)
    provider = {"provider": PROVIDER} if device == "cuda" else {}
    batch = design.batch or 2
    return Loop(model, batch), Loop(fused, batch, 16, **provider)


def turn(loop, mask, start, end, **settings):
    return loop.run(IDS[: len(mask), start:end], mask[:, :end], **settings)


@pytest.mark.parametrize("design", [BARE, BARE._replace(batch=1), LLAMA._replace(window=2)])
def test_a_token_that_is_counted_but_never_fed(design):
    ones = ONES[: design.batch]
    _, shared = loops(design, device="cpu")
    turn(shared, ones, 0, 3)
    with pytest.raises(RuntimeError, match="counts a token that is not in the shared cache"):
        turn(shared, ones, 4, 6)
    _, shared = loops(design)
    assert np.isfinite(turn(shared, ones, 0, 3)).all()
    for start, end in ((4, 6), (6, 7), (7, 12), (12, 13)):
        assert np.isnan(turn(shared, ones, start, end)).all()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_token_of_zeros_is_no_empty_slot(device):
    growing, shared = loops(
        BARE, ("x0 = Identity(embedded)", "x0 = Mul(embedded, zero)"), device=device
    )
    for start, end in ((0, 3), (3, 4)):
        assert_close(turn(growing, ONES, start, end), turn(shared, ONES, start, end), 1e-3)


@pytest.mark.parametrize("past", [2, 4, 12])
def test_a_run_that_ends_in_padding_under_a_mask_of_the_whole_capacity(past):
    mask = np.arange(16) < np.full((2, 1), past + 2)
    for design in (BARE, BARE._replace(batch=1)):
        _, shared = loops(design, device="cpu")
        turn(shared, mask[: design.batch], 0, past)
        with pytest.raises(RuntimeError, match="may end in padding or overwrite"):
            turn(shared, mask[: design.batch], past, past + 4, width=16)
    for positions in ("counted", "1 at padding", "columns"):
        pair = loops(LLAMA, device="cpu")
        for loop in pair:
            turn(loop, mask, 0, past, positions=positions)
        want = turn(pair[0], mask, past, past + 4, positions=positions)
        got = turn(pair[1], mask, past, past + 4, positions=positions, width=16)
        assert_close(want[:, :2], got[:, :2], 1e-4)


@pytest.mark.parametrize("design", [BARE, LLAMA])
def test_a_run_of_nothing_but_padding(design):
    mask = np.tile([1, 1, 1, 0, 0, 0, 1], (2, 1))
    pair = loops(design, device="cpu")
    for start, end in ((0, 3), (3, 6), (6, 7)):
        want, got = (turn(loop, mask, start, end) for loop in pair)
    assert_close(want, got, 1e-4)


def test_only_a_row_whose_full_window_holds_padding_is_nan_on_a_gpu():
    design, mask = LLAMA._replace(window=4), np.array([[1] * 16, [1, 1, 0] + [1] * 13])
    growing, shared = loops(design)
    for start, end in ((0, 3), (3, 4), (4, 5), (5, 12), (12, 13)):
        want, got = (turn(loop, mask, start, end)[:, -1] for loop in (growing, shared))
        served = 2 if 3 < end <= 4 else 1
        assert_close(want[:served], got[:served], 2e-2)
        assert np.isnan(got[1]).all() == (end > 4)
    assert "NaN" in " ".join(analyze(decoder_of(design), fast=True, shared_cache=16).notes)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_positions_may_start_anywhere_within_the_capacity(device, monkeypatch):
    monkeypatch.setitem(POSITIONS, "late", lambda mask: 12 + np.indices(mask.shape)[1])
    pair = loops(LLAMA, device=device)
    assert_close(*(turn(loop, ONES, 0, 4, positions="late") for loop in pair), 2e-2)
    want, got = (turn(loop, ONES, 4, 5, positions="late") for loop in pair)
    if device == "cpu":
        assert_close(want, got, 1e-4)
    else:
        assert np.isnan(got).all()


@pytest.mark.parametrize(
    ("ending", "output", "mark"),
    [
        ("logits = Identity(ids)", "int64[B,S,1]", -1),
        ("logits = Cast <to = 5> (ids)", "int16[B,S,1]", -1),
        ("logits = Cast <to = 1> (ids)", "float[B,S,1]", np.nan),
        ("logits = Gather(words, ids)", "float[B,S,1,32]", np.nan),
        ("logits = Relu(scores)", "float[B,S,32]", np.nan),
    ],
)
@pytest.mark.parametrize("design", [LLAMA, BARE._replace(mask=None)], ids=["mask", "length"])
def test_outputs_that_no_nan_reaches_are_marked_too(design, ending, output, mark):
    last = f"x{design.layers}"
    choice = f"scores = MatMul({last}, head) ids = ArgMax <axis = 2> (scores) {ending}"
    changes = (
        (f"logits = MatMul({last}, head)", choice),
        ("float[B,S,32] logits", f"{output} logits"),
    )
    model = fuse_sdpa(decoder_of(design, *changes), float16=True, shared_cache=4)
    loop = Loop(model, 2, 4, provider=PROVIDER)
    assert not np.array_equal(turn(loop, ONES, 0, 2).flat[0], mark, equal_nan=True)
    np.testing.assert_array_equal(turn(loop, ONES, 3, 4 if design.mask else 5), mark)


def test_a_full_mask_whose_last_real_token_has_padding_on_both_sides():
    mask = np.tile([1] * 8 + [0] * 5 + [1, 0, 0], (2, 1))
    _, shared = loops(BARE, device="cpu")
    turn(shared, mask, 0, 11)
    with pytest.raises(RuntimeError, match="may end in padding"):
        turn(shared, mask, 11, 16)


@pytest.mark.parametrize(
    ("ending", "output", "mark"),
    [("Identity", "float[B,1,32]", np.nan), ("ArgMax <axis = 2>", "int64[B,1,1]", -1)],
)
def test_the_last_token_of_a_right_padded_row_is_marked(ending, output, mark):
    head = f"z = Slice(x1, last, far, at1) scores = MatMul(z, head) logits = {ending}(scores)"
    changes = ("logits = MatMul(x1, head)", head), ("float[B,S,32] logits", f"{output} logits")
    mask = np.array([[1, 1, 0], [0, 1, 1]])
    want, got = (turn(loop, mask, 0, 3) for loop in loops(LLAMA, *changes, device="cpu"))
    np.testing.assert_array_equal(got[0], mark)
    np.testing.assert_allclose(got[1], want[1], atol=1e-4)


def test_a_mask_of_other_numbers_is_right_or_an_error():
    mask = np.array([[1, 2, 1], [0, 1, 1]])
    assert_close(*(turn(loop, mask, 0, 3)[:, 1:] for loop in loops(LLAMA, device="cpu")), 1e-4)
    weighing = (
        "keep = And(is_past, is_real) bias = Where(keep, zero, lowest)",
        "m4 = Unsqueeze(attention_mask, middle) gaps = Sub(one, m4) gap = Cast <to = 1> (gaps)"
        " hidden = Mul(gap, lowest) bias = Where(is_past, hidden, lowest)",
    )
    comparing = ("Cast <to = 9> (attention_mask)", "Equal(attention_mask, one)")
    for change in (weighing, comparing):
        with pytest.raises((RuntimeError, FuseError), match=r"other numbers|no input of batch"):
            turn(loops(LLAMA, change, device="cpu")[1], mask, 0, 3)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_steps_of_nothing_but_padding_do_not_pass_for_the_last_token(device):
    mask = np.tile([1, 1, 1, 0, 0, 1], (2, 1))
    _, shared = loops(LLAMA, device=device)
    turn(shared, mask, 0, 3)
    with (
        pytest.raises(RuntimeError, match="nothing but padding")
        if device == "cpu"
        else nullcontext()
    ):
        assert all(np.isnan(turn(shared, mask, at, at + 1)).all() for at in (3, 4, 5))


def test_positions_that_fit_two_readings():
    mask = np.tile([0] + [1] * 6, (2, 1))
    _, shared = loops(LLAMA, device="cpu")
    turn(shared, mask, 0, 6, positions="columns")
    with pytest.raises(RuntimeError, match="two readings"):
        turn(shared, mask, 4, 7, positions="columns", width=8)


def test_a_doubtful_mask_spoils_every_row():
    mask = np.array([[1] * 14 + [0] * 2, [1] * 10 + [0] * 3 + [1, 0, 0]])
    _, shared = loops(BARE)
    turn(shared, mask, 0, 12)
    assert np.isnan(turn(shared, mask, 12, 16)).all()


@pytest.mark.parametrize("positions", POSITIONS)
def test_learned_positions_confirm_a_narrow_filled_mask_on_used_buffers(positions):
    types = [
        ("int64[B,S] position_ids", "int64[B,S] position_ids, int64[B,S] types"),
        (
            "x0 = Add(embedded, placed)",
            "t = Gather(words, types) s = Add(t, placed) x0 = Add(embedded, s)",
        ),
    ]
    model, fused = converted(LLAMA._replace(embedding="learned"), *types, device="cpu")
    mask = np.tile([1, 1, 1, 1, 1, 0], (2, 1))
    growing, shared = Loop(model, 2), Loop(fused, 2, 16)
    for loop in (growing, shared):
        loop.caches = {name: each + 1 for name, each in loop.caches.items()}
    for start, end in ((0, 2), (2, 3), (3, 6)):
        growing.others = shared.others = {"types": np.zeros((2, end - start))}
        want = turn(growing, mask, start, end, positions=positions)
        got = turn(shared, mask, start, end, positions=positions, width=9)
        assert_close(want[:, :2], got[:, :2], 1e-4)
    assert verify(model, fused).passed
