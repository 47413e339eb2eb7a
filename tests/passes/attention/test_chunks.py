"""Two-sided windows: long inputs attend in chunks, and give what the whole bias gives."""

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests import support
from tests.support import assert_same_outputs, feed_for, rule, to_float16

PADDED = (
    ("float[B,2,S,16] v)", "float[B,2,S,16] v, bool[B,S] mask)"),
    ("int64 two", "int64[2] middle = {1, 2}, int64 two"),
    (
        "keep = And(is_near, is_recent)",
        "real = Unsqueeze(mask, middle) near = And(is_near, is_recent) keep = And(near, real)",
    ),
)
SHORTEST = 544  # Four times the 136 keys of a chunk.


def window(*changes, before=2, after=3):
    return rule("window_two_sided", ("{-2}", f"{{{-before}}}"), ("{3}", f"{{{after}}}"), *changes)


def routes(model, **options):
    return [each.when for each in analyze(model, **options).fused[0].routes]


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"layers": True}], ids=str)
@pytest.mark.parametrize(("before", "after"), [(2, 3), (0, 1), (64, 64), (150, 7)])
def test_each_query_sees_its_window_at_any_length(before, after, options):
    model = window(before=before, after=after)
    shortest = int(routes(model, **options)[0].split()[3].replace(",", ""))
    lengths = (1, shortest - 1, shortest, shortest + 97)
    feeds = [feed_for(model, {"B": 2, "S": length}) for length in lengths]
    assert_same_outputs(model, fuse_sdpa(model, **options), feeds)


@pytest.mark.parametrize("style", support.MASK_STYLES)
def test_padding_in_float32(style):
    model = window(*PADDED)
    assert routes(model) == [f"if at least {SHORTEST} tokens and unpadded", "otherwise"]
    assert_same_outputs(model, fuse_sdpa(model), [feed_for(model, {"B": 3, "S": 601}, style)])


@pytest.mark.parametrize("style", support.MASK_STYLES)
def test_padding_in_float16_where_a_row_sees_a_key(style):
    model = to_float16(window(*PADDED))
    assert "right-padded" in routes(model)[0]
    feed = feed_for(model, {"B": 3, "S": 601}, style)
    (expected,) = support.session(model, optimise=False).run(None, feed)
    (actual,) = support.session(fuse_sdpa(model), support.PROVIDER).run(None, feed)
    distance = np.arange(601) - np.arange(601)[:, None]
    sees = (feed["mask"][:, None] & (distance >= -2) & (distance <= 3)).any(-1)
    support.assert_close(*(each.swapaxes(1, 2)[sees] for each in (expected, actual)), 1e-2)
    assert np.isfinite(actual).all()


@pytest.mark.parametrize(("length", "is_chunked"), [(SHORTEST - 1, False), (SHORTEST, True)])
def test_a_fixed_length_needs_no_guard(length, is_chunked):
    model = window((",S,", f",{length},"), ("[B,", "[2,"))
    fused = fuse_sdpa(model)
    assert (support.count(fused, "If"), support.count(fused, "GreaterOrEqual")) == (
        0,
        not is_chunked,
    )
    assert_same_outputs(model, fused, [feed_for(model, {})])


def test_a_long_input_makes_no_square_of_its_length():
    """The original's scores would take 80 GB."""
    model = window()
    feed = feed_for(model, {"B": 1, "S": 100_000})
    (whole,) = support.session(fuse_sdpa(model), support.PROVIDER).run(None, feed)
    (end,) = support.session(model).run(None, {k: v[:, :, -300:] for k, v in feed.items()})
    support.assert_close(end[:, :, 2:], whole[:, :, -298:], 1e-4)


def test_a_window_that_is_cut_from_a_stored_table_and_then_scaled():
    distance = np.abs(np.subtract.outer(*[np.arange(300)] * 2))
    model = rule(
        "window_two_sided",
        ("int64 two = {2},", "int64 two = {2}, int64[2] corner = {0, 0}, float hundred = {100},"),
        (
            "masked = Where(keep, scores, lowest)",
            "side = Shape <start = 2, end = 3> (k) ends = Concat <axis = 0> (side, side)"
            " cut = Slice(table, corner, ends) bias = Mul(cut, hundred) masked = Add(scores, bias)",
        ),
    )
    table = np.where(distance < 4, 0, -9000).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    assert_same_outputs(model, fuse_sdpa(model), [feed_for(model, {"B": 2, "S": 20})])
