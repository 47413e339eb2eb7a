"""When a block gets a guard, and that a guard lets through only what its route gets right."""

import numpy as np
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests.support import assert_same_outputs, feed_for, rule


@pytest.mark.parametrize(("length", "routes"), [(127, 1), (128, 2)])
def test_a_short_static_block_gets_no_guard(length, routes):
    model = rule("mask_padding", (",S", f",{length}"))
    assert len(analyze(model).fused[0].routes) == routes


def test_a_bias_that_only_lowers_a_key_does_not_hide_it():
    bias = """far = Mul(fill, lowest) unseen = Sub(far, scale) bias = Where(keep, zero, unseen)
        masked = Add(scores, bias)"""
    model = rule(
        "fixed_cache",
        ("masked = Where(keep, scores, lowest)", bias),
        ("int64[S] positions", "int64[S] positions, float fill"),
        ("{0.25},", "{0.25}, float zero = {0},"),
    )
    assert analyze(model).fused[0].routes[0].mask == "causal flag and key lengths"
    feed = feed_for(model, {"B": 2, "S": 3, "P": 4})
    feeds = [feed | {"fill": np.array(fill, "f")} for fill in (1, 0)]
    assert_same_outputs(model, fuse_sdpa(model), feeds)
