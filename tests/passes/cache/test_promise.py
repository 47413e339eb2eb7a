"""Generated decoders on a shared cache agree with their originals, or fail loudly.

`GENERATED_DECODERS` sets their number.
"""

import os

import numpy as np
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from onnx_sdpa_fuse.backends.devices.providers import HOST
from tests.passes.cache.generator import case_of, decoder_of, encoder_feed
from tests.passes.cache.models import Loop
from tests.support import PROVIDER, assert_close, runnable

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
    if call.mask.shape[1] < call.width < capacity and "rotary" not in case.design.embedding:
        return True
    is_filled = call.width > call.mask.shape[1] or call.width == capacity
    return is_filled and not call.mask[:, -1].any()


@pytest.mark.parametrize("seed", SEEDS)
def test_each_call_gives_the_original_logits(seed):
    case = case_of(seed)
    model, batch = decoder_of(case.design), len(case.calls[0].ids)
    others = encoder_feed(case.design, batch) if case.design.has_encoder else {}
    growing = Loop(model, batch, others=others)
    fused = runnable(fuse_sdpa(model, **case.options))
    is_half = case.options.get("device") != "cpu" and {"fast", "float16"} & set(case.options)
    shared = Loop(fused, batch, case.options["shared_cache"], others, PROVIDER if is_half else HOST)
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
