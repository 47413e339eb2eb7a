"""An expert that picks its tokens at run time, as optimum exports Qwen3-MoE."""

import numpy as np
import pytest

from onnx_sdpa_fuse import FuseError, fuse_sdpa
from tests.passes.cache.models import decoder
from tests.passes.cache.test_share import CAPACITY, PROMPT_MASKS, both
from tests.support import assert_close

CONSTANTS = """int64[2] by_row = {-1, 32}, int64[1] at0 = {0}, int64[1] at2 = {2},
    int64[2] off_on = {0, 1}, int64[2] column = {-1, 1}, float[32,4] router, int64 four"""
EXPERT = """
    tokens = Reshape(y1, by_row) scores = MatMul(tokens, router) shares = Softmax(scores)
    best, chosen = TopK(shares, at2) hot = OneHot(chosen, four, off_on)
    by_expert = Transpose <perm = [2, 1, 0]> (hot) own = Gather(by_expert, one)
    found = NonZero(own) pairs = Transpose <perm = [1, 0]> (found)
    slot1, token1 = Split <axis = 1, num_outputs = 2> (pairs)
    slot = Squeeze(slot1, at1) token = Squeeze(token1, at1)
    picked = Gather(tokens, token) wide = MatMul(picked, wq) result = Tanh(wide)
    flat_best = Reshape(best, column) start = Mul(token, two) place = Add(slot, start)
    share = Gather(flat_best, place) weighted = Mul(result, share)
    size = Shape(weighted) targets = Expand(token1, size)
    whole = Shape(tokens) zeros = ConstantOfShape(whole)
    spread = ScatterElements <reduction = "add"> (zeros, targets, weighted)
    shape = Shape(y1) mixed = Reshape(spread, shape) x2 = Add(y1, mixed)
"""


def with_expert(*replacements):
    return decoder(("int64 four", CONSTANTS), ("x2 = Tanh(y1)", EXPERT), *replacements)


@pytest.mark.parametrize("padding", PROMPT_MASKS)
def test_it_shares_its_cache(padding):
    for pair in both(with_expert(), PROMPT_MASKS[padding]):
        assert_close(*pair, 1e-4)


def test_so_does_one_after_the_last_block():
    last = EXPERT.replace("y1", "y2").replace("x2 =", "logits =")
    model = decoder(("int64 four", CONSTANTS), ("@2", f"@2 {last}"), ("S,32] y2", "S,32] logits"))
    for want, got in both(model, PROMPT_MASKS["left"]):
        assert np.isfinite(got).all()
        assert_close(want, got, 1e-4)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("Gather(tokens, token)", "Gather(tokens, slot)", "Gather 'picked' mixes"),
        ("Gather(tokens, token)", "Gather(by_time, token)", "Gather 'picked' mixes"),
        ("MatMul(tokens, router)", "MatMul(by_time, router)", "NonZero 'found' mixes"),
        (
            "wide = MatMul(picked, wq)",
            "all = Transpose(tokens) alike = MatMul(picked, all) wide = MatMul(alike, tokens)",
            "MatMul 'alike' mixes",
        ),
        (
            'spread = ScatterElements <reduction = "add"> (zeros, targets, weighted)',
            "none = Cast <to = 7> (zeros) numbers = ScatterElements(none, targets, targets)"
            " spread = Cast <to = 1> (numbers)",
            "ScatterElements 'numbers' mixes",
        ),
        ("Mul(token, two)", "Mul(token, one)", "Gather 'share' mixes"),
        ("Add(slot, start)", "Add(slot, start2) ", "Gather 'share' mixes"),
        ("Expand(token1, size)", "Expand(slot1, size)", "ScatterElements 'spread' mixes"),
        ("Tanh(wide)", "CumSum(wide, first)", "CumSum 'result' mixes"),
        ("result = Tanh(wide)", "at = Gather(places, token) result = Add(wide, at)", "'at' mixes"),
        ("ConstantOfShape(whole)", "Reshape(x1, by_row)", "ScatterElements 'spread' mixes"),
        (
            "x2 = Add(y1, mixed)",
            "count = Shape(token) load = Cast <to = 1> (count) x2 = Add(mixed, load)",
            "Cast 'load' sees which tokens",
        ),
        ("=> (", "=> (float[?,32] wide, ", "sees which tokens"),
    ],
)
def test_one_that_may_mix_tokens_is_refused(old, new, words):
    beyond = "start = Mul(token, two)", "start = Mul(token, two) start2 = Add(start, slot)"
    by_time = (
        "tokens = Reshape",
        "turned = Transpose <perm = [1, 0, 2]> (y1) by_time = Reshape(turned, by_row)"
        " tokens = Reshape",
    )
    with pytest.raises(FuseError, match=words):
        fuse_sdpa(with_expert(beyond, by_time, (old, new)), shared_cache=CAPACITY)
