"""From which value down a fill hides its key.

-1e9 and a type's lowest number always do. A mild fill, such as -10,000, does only if the scores
cannot outweigh it: where they are capped, bounded by their weights, or were measured.
"""

import contextlib
import math
from collections.abc import Iterable

import onnx_ir as ir

from onnx_sdpa_fuse.attention.match.feeders import projection_behind
from onnx_sdpa_fuse.attention.match.scores import Scores
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bands import hides
from onnx_sdpa_fuse.facts.bias import HIDING, Add, Hiding, Scale, Select, hiding_level, outweighing
from onnx_sdpa_fuse.facts.bounds import longest_heads


def find_hiding(scores: Scores, softmax: ir.Node) -> Hiding:
    """Return the level for `scores`, which have been through all steps before the Softmax."""
    types = [each.dtype for each in scores.geometry.traced]
    types += [step.term.dtype for step in scores.bias if isinstance(step, Add)]
    level = hiding_level(softmax, types)
    fills = (fill for at in range(len(scores.bias)) for fill in fills_at(scores, at))
    mildest = max(fills, default=-math.inf)
    if mildest > level:
        with contextlib.suppress(UnprovenError):
            level = max(level, outweighing(_largest_score(scores)))
    unproven = mildest if mildest > level else None
    return Hiding(HIDING if scores.masks.assumes_fills_hide else level, unproven)


def fills_at(scores: Scores, position: int) -> list[float]:
    """Return the values by which one step means to hide keys, as the Softmax sees them."""
    values: Iterable[float | None] = ()
    match step := scores.bias[position]:
        case Select(fill=fill):
            values = [fill]
        case Add(is_position_bias=False):
            values = scores.masks.values(step, scores.geometry.shape)
    return [each * later_factor(scores, position) for each in values if each and hides(each)]


def later_factor(scores: Scores, position: int) -> float:
    """Return the constant by which the step at `position` is scaled afterwards."""
    later = [each.factor for each in scores.bias[position:] if isinstance(each, Scale)]
    return math.prod(each for each in later if isinstance(each, float))


def _largest_score(scores: Scores) -> float:
    """Return a bound on the magnitude of the scores at visible keys, for every input."""
    shape = scores.geometry.shape
    for step in (each for each in scores.bias if isinstance(each, Add)):
        if not all(each == 0 or hides(each) for each in scores.masks.values(step, shape)):
            raise UnprovenError("another bias may be as low as the fill")
    if scores.inner is not None:
        return abs(scores.outer)
    if scores.query_scales:
        raise UnprovenError("the run may scale the scores")
    query, key = (
        longest_heads(projection_behind(view, scores.facts), view.shape[1], scores.facts)
        for view in scores.geometry.operands[:2]
    )
    return float(abs(scores.outer) * (query.reshape(len(key), -1).max(1) * key).max())
