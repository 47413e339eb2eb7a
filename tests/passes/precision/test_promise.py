"""Generated models hold in true float16 on longer inputs than the conversion has measured.

`GENERATED_CONVERSIONS` sets their number.
"""

import os

import numpy as np
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from tests.passes.precision.generator import LONGEST, model_of
from tests.passes.precision.models import WIDTH
from tests.passes.precision.support import error_in_true_float16

COUNT, QUICK = int(os.environ.get("GENERATED_CONVERSIONS", 100)), 3
SEEDS = [pytest.param(e, marks=[pytest.mark.sweep] if e >= QUICK else []) for e in range(COUNT)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_long_input_stays_close(seed, tmp_path):
    model, parts = model_of(seed)
    half = fuse_sdpa(model, float16=True, layers=seed % 2 == 1)
    x = np.random.default_rng(seed).standard_normal((1, LONGEST, WIDTH), np.float32)
    assert error_in_true_float16(model, half, {"x": x}, tmp_path) < 0.04, parts
