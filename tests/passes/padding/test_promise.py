"""Generated encoders keep their results under `--skip-padding`, whether it declines or not.

`GENERATED_ENCODERS` sets their number.
"""

import os

import numpy as np
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from tests import support
from tests.passes.padding.generator import case_of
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
            real = feed["mask"] != 0
            defined = {"real tokens": real, "first token": real[:, 0], "everywhere": ...}
            assert_close(want[defined[case.defined]], got[defined[case.defined]], 2e-3)
            assert np.isfinite(got).all()


def test_the_generator_reaches_both_outcomes():
    results = [fuse_sdpa(case_of(seed).model, skip_padding=True) for seed in range(10)]
    assert {count(each, "NonZero") > 0 for each in results} == {True, False}
