"""Generated decoders on a shared cache agree with their originals, or fail loudly.

`GENERATED_DECODERS` sets their number.
"""

import os

import numpy as np
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from tests.passes.cache.generator import Design, case_of, decoder_of, encoder_feed
from tests.passes.cache.models import Loop
from tests.support import assert_close, count, runnable, session

COUNT, QUICK = int(os.environ.get("GENERATED_DECODERS", 150)), 8
SEEDS = [pytest.param(e, marks=[pytest.mark.sweep] if e >= QUICK else []) for e in range(COUNT)]


def may_fail_loudly(case, call):
    """The cases that the report names: their runs raise an error, or give NaN."""
    design, (batch, length) = case.design, call.ids.shape
    is_fast, capacity = case.options.get("fast"), case.options["shared_cache"]
    seen = call.mask.cumsum(1)
    has_holes = ((call.mask == 0) & (seen > 0) & (seen < seen[:, -1:])).any()
    return any(
        (
            design.window and has_holes and call.mask.shape[1] > design.window,
            is_fast and batch > 1 and length > 1 and call.past > 0,
            is_fast and length > 1 and call.past > 0 and not call.real.all(),
            design.mask and length == capacity,
        )
    )


def is_ambiguous(case, call):
    """A filled-up mask cannot tell where a run ends if every row ends in padding."""
    capacity = case.options["shared_cache"]
    is_filled = call.width > call.mask.shape[1] or call.width == capacity
    return is_filled and not call.mask[:, -1].any()


@pytest.mark.parametrize("seed", SEEDS)
def test_each_call_gives_the_original_logits(seed):
    case = case_of(seed)
    model, batch = decoder_of(case.design), len(case.calls[0].ids)
    others = encoder_feed(case.design, batch) if case.design.has_encoder else {}
    growing = Loop(model, batch, others=others)
    fused = runnable(fuse_sdpa(model, **case.options))
    shared = Loop(fused, batch, case.options["shared_cache"], others)
    is_half = case.options.get("device") != "cpu" and {"fast", "float16"} & set(case.options)
    is_broken = False
    for call in case.calls:
        is_broken = (is_broken and call.past > 0) or is_ambiguous(case, call)
        if is_broken:
            continue
        want = growing.run(call.ids, call.mask)
        try:
            got = shared.run(call.ids, call.mask, width=call.width)
        except RuntimeError:
            got = np.full_like(want, np.nan)
        if is_broken := np.isnan(got[call.real]).all():
            assert may_fail_loudly(case, call)
        else:
            assert_close(want[call.real], got[call.real], 2e-2 if is_half else 1e-4)


LLAMA = Design(
    1, 1, 2, 16, None, False, "int64", False, "position_ids", "rotary", None, *[False] * 3
)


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
