"""Single outputs: which differences count, and against what they are measured."""

import math

import numpy as np
import pytest

from onnx_sdpa_fuse.check.judging.comparison import compare

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([2, -INF], [2.2, -INF], 0.1),
        *(([2, -INF], [2, other], INF) for other in (0, -3e38, INF, NAN)),
        ([2, INF], [2, -INF], INF),
        ([2, 1], [2, NAN], INF),
        ([2, NAN], [2, 7], 0),
        ([2, -1e4], [2.2, -1e4], 0.1),
        ([500, -1e4, -1e4], [550, -1e4, -1e4], 0.1),  # The fill stands only 20 times as far.
        ([0, -1e4, -1e4], [0.1, -1e4, -1e4], 0.1),
        ([2, -1e4, -1e4], [2, -1e4, 2], 1),
        ([10, 200, 1000], [110, 200, 1000], 0.1),
        (4, 5, 0.25),
    ],
)
def test_the_error_of_floats(expected, actual, error):
    found = compare(np.array(expected, np.float32), np.array(actual, np.float32))
    assert found.error == pytest.approx(error, rel=1e-3)


def test_what_is_not_compared_is_counted():
    values = np.array([1, NAN, -INF], np.float32)
    assert compare(values, values)[2:] == (2, 1)
    assert compare(np.zeros(0, int), np.zeros(0, int)).elements == 0


def test_integers_keep_their_type():
    assert compare(np.ones(2, bool), np.ones(2, bool)).error == 0
    assert compare(np.ones(2, bool), np.ones(2, np.int64)).error == INF
