"""Run the rule book's forms for `--skip-padding`."""

import numpy as np
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from tests import support
from tests.rule_book import entries_of
from tests.support import assert_close, count, feed_for, runnable, session, with_equivalents

SKIPPED, DECLINED = entries_of("padding", "skipped", "declined")
# The longer ones cross a run of a window, and a page of a cache.
SIZES = [
    {"B": 23, "S": 12},
    {"B": 1, "S": 1},
    {"B": 2, "S": 7},
    {"B": 3, "S": 150},
    {"B": 3, "S": 300},
]


def assert_real_tokens_agree(reference, candidate, entry, tolerance):
    for sizes in SIZES:
        for style in entry.settings.get("styles", support.MASK_STYLES):
            feed = feed_for(entry.model, sizes, style, seed=sizes["S"])
            (want,), (got,) = reference.run(None, feed), candidate.run(None, feed)
            real = feed["mask"] != 0 if want.shape[:2] == feed["mask"].shape else slice(None)
            assert_close(want[real], got[real], tolerance)
            assert np.isfinite(got).all()


@pytest.mark.parametrize("entry", SKIPPED, ids=str)
def test_padding_is_skipped_in_the_expected_form(entry):
    fused = fuse_sdpa(entry.model, **entry.options)
    assert count(fused, "NonZero") == 1
    assert count(fused, "Softmax") == 0
    assert {name: count(fused, name) for name in entry.counts} == entry.counts
    if form := entry.settings.get("form"):
        (block,) = analyze(entry.model, **entry.options).fused
        assert ("window" in block.mask) == (form == "padded")
        assert all(route.kernel != "cudnn" for route in block.routes)  # It plans each new size.
    assert fuse_sdpa(fused, **entry.options) == fused


@pytest.mark.parametrize("more", [{}, {"device": "cpu"}, {"fast": True}], ids=str)
@pytest.mark.parametrize("entry", SKIPPED, ids=str)
def test_real_tokens_keep_their_outputs(entry, more):
    options = entry.options | more
    candidate = session(runnable(fuse_sdpa(entry.model, **options)), support.PROVIDER)
    tolerance = 1e-2 if options.get("fast") else 1e-4
    assert_real_tokens_agree(session(entry.model), candidate, entry, tolerance)


@pytest.mark.skipif(support.PROVIDER != CUDA, reason="needs onnxruntime with CUDA")
@pytest.mark.parametrize("entry", SKIPPED, ids=str)
def test_equivalents_agree_with_the_kernels(entry):
    fused = fuse_sdpa(entry.model, skip_padding=True, fast=True)
    assert_real_tokens_agree(session(with_equivalents(fused)), session(fused, CUDA), entry, 5e-3)


@pytest.mark.parametrize("entry", DECLINED, ids=str)
def test_near_miss_is_declined_with_its_reason(entry):
    (declined,) = analyze(entry.model, **entry.options).declined
    assert entry.refusal in declined.reason
    fused = fuse_sdpa(entry.model, **entry.options)
    assert count(fused, "NonZero") == count(entry.model, "NonZero")
