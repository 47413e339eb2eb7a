"""Generated encoders keep their results under `--skip-padding`, whether it declines or not.

`GENERATED_ENCODERS` sets their number.
"""

import os

import numpy as np
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from tests import support
from tests.passes.padding.generator import case_of, right_elements
from tests.support import assert_close, count, feed_for, runnable, session

COUNT, QUICK = int(os.environ.get("GENERATED_ENCODERS", 150)), 8
SEEDS = [pytest.param(e, marks=[pytest.mark.sweep] if e >= QUICK else []) for e in range(COUNT)]


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_defined_equals_the_original(seed):
    case = case_of(seed)
    fused = fuse_sdpa(case.model, skip_padding=True, **case.options)
    reference = session(case.model, optimise=False)
    candidate = session(runnable(fused), support.PROVIDER)
    for sizes in case.sizes:
        for style in support.MASK_STYLES:
            feed = feed_for(case.model, sizes, style, seed=seed)
            (want,), (got,) = reference.run(None, feed), candidate.run(None, feed)
            right = right_elements(case, feed["mask"] != 0)
            assert_close(want[right], got[right], 2e-3)
            if case.defined == "real tokens":
                assert np.isfinite(got).all()
            else:
                assert_close(want, np.where(np.isnan(got), want, got), 2e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mask_of_other_numbers_is_right_or_an_error(seed):
    case = case_of(seed)
    fused = fuse_sdpa(case.model, skip_padding=True, **case.options)
    feed = feed_for(case.model, {"B": 2, "S": 5}, "right")
    feed["mask"][:] = [[2, -1, 1, 1, 0], [-1, 2, 1, 0, 0]]
    (want,) = session(case.model, optimise=False).run(None, feed)
    try:
        (got,) = session(runnable(fused), support.PROVIDER).run(None, feed)
    except Exception as error:
        assert "only 0 and 1" in str(error)
        return
    right = feed["mask"] != 0 if case.defined == "real tokens" else ~np.isnan(got)
    assert_close(want[right], got[right], 2e-3)


def test_the_generator_reaches_both_outcomes():
    results = [fuse_sdpa(case_of(seed).model, skip_padding=True) for seed in range(10)]
    assert {count(each, "NonZero") > 0 for each in results} == {True, False}
