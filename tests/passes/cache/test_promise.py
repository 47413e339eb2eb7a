"""Generated decoders on a shared cache agree with their originals, or fail loudly.

`GENERATED_DECODERS` sets their number.
"""

import os

import numpy as np
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from onnx_sdpa_fuse.backends.devices.providers import HOST, WEBGPU
from tests.passes.cache.generator import case_of, decoder_of, encoder_feed
from tests.passes.cache.models import Loop
from tests.support import PROVIDER, assert_close, needs_webgpu, runnable

COUNT, QUICK = int(os.environ.get("GENERATED_DECODERS", 150)), 8
SEEDS = [pytest.param(e, marks=[pytest.mark.sweep] if e >= QUICK else []) for e in range(COUNT)]


def may_be_loud(case, call, *, is_half, is_fresh):
    """The runs that the manual names: they raise an error, or give NaN."""
    design, length = case.design, call.ids.shape[1]
    capacity, total = case.options["shared_cache"], call.mask.shape[1]
    seen = call.mask.cumsum(1)
    has_holes = ((call.mask == 0) & (seen > 0) & (seen < seen[:, -1:])).any()
    is_placed = design.positions == "position_ids" and design.embedding != "none"
    has_padded_end = not call.mask[:, -1].any() or (call.past and not call.real[:, 0].any())
    is_in_doubt = call.width == capacity and length > 1 and (has_padded_end or not is_fresh)
    closes_up = is_half and case.options.get("device") != "webgpu"
    return any(
        (
            closes_up and design.window and has_holes and total > design.window,
            design.mask and design.batch == 1 and length == capacity,
            design.mask and is_in_doubt and not is_placed,
        )
    )


def is_out_of_bounds(case, call):
    """Under a filled mask, a later run may end in padding only where something shows that."""
    is_filled = call.width > call.mask.shape[1]
    return is_filled and call.past > 0 and not call.mask[:, -1].any()


@pytest.mark.parametrize("seed", SEEDS)
def test_each_call_gives_the_original_logits(seed):
    case = case_of(seed)
    is_half = case.options.get("device") != "cpu" and {"fast", "float16"} & set(case.options)
    converse(case, PROVIDER if is_half else HOST, is_half=is_half)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "provider",
    [HOST, pytest.param(WEBGPU, marks=[needs_webgpu(), pytest.mark.webgpu])],
    ids=["cpu", "webgpu"],
)
def test_so_does_a_result_for_webgpu(seed, provider):
    case = case_of(seed)
    options = case.options | {"device": "webgpu"}
    case = case._replace(design=case.design._replace(has_cap=False), options=options)
    converse(case, provider, is_half={"fast", "float16"} & set(options))


def converse(case, provider, *, is_half):
    model, batch = decoder_of(case.design), len(case.calls[0].ids)
    others = encoder_feed(case.design, batch) if case.design.has_encoder else {}
    growing = Loop(model, batch, others=others)
    fused = runnable(fuse_sdpa(model, **case.options))
    shared = Loop(fused, batch, case.options["shared_cache"], others, provider)
    was_loud, written = False, 0
    for call in case.calls:
        if was_loud and call.past == 0:
            shared.caches = {name: np.zeros_like(each) for name, each in shared.caches.items()}
            was_loud, written = False, 0
        is_fresh, written = call.past == written, max(written, call.mask.shape[1])
        if is_out_of_bounds(case, call) and not (is_fresh and call.mask[:, : call.past].all()):
            return
        want = growing.run(call.ids, call.mask, positions=call.positions)
        try:
            got = shared.run(call.ids, call.mask, width=call.width, positions=call.positions)
        except RuntimeError:
            assert was_loud or may_be_loud(case, call, is_half=is_half, is_fresh=is_fresh)
            return
        is_finite = np.isfinite(got).all(-1)
        if not is_finite[call.real].all():
            was_loud = was_loud or may_be_loud(case, call, is_half=is_half, is_fresh=is_fresh)
            assert was_loud
        served = call.real & is_finite
        assert_close(want[served], got[served], 2e-2 if is_half else 1e-4)
