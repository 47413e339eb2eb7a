"""Run the rule book's forms for `--float16`, on longer inputs than the conversion has measured."""

import pytest

from onnx_sdpa_fuse import FuseError, fuse_sdpa
from tests.passes.precision.support import converted, error_in_true_float16, kept
from tests.rule_book import entries_of
from tests.support import feed_for

CONVERTED, REFUSED = entries_of("float16", "converted", "refused")


@pytest.mark.parametrize("entry", CONVERTED, ids=str)
def test_what_must_stay_in_float32_does_so_for_its_reason(entry, tmp_path):
    half, report = converted(entry.model)
    reasons = set(kept(report).values())
    assert bool(reasons) == bool(entry.kinds)
    assert all(words in " ".join(reasons) for words in entry.kinds), reasons
    feed = feed_for(entry.model, {"B": 1, "S": 2600, "P": 0}, "right")
    feed["x"] *= entry.settings.get("loudness", 1)
    error = error_in_true_float16(entry.model, half, feed, tmp_path)
    assert error < entry.settings.get("tolerance", 0.02)


@pytest.mark.parametrize("entry", REFUSED, ids=str)
def test_near_miss_is_refused_with_its_reason(entry):
    with pytest.raises(FuseError, match=entry.refusal):
        fuse_sdpa(entry.model, float16=True)
