"""What each operator between the Softmax and the second product may do to the weights."""

import math

from onnx_sdpa_fuse.facts.bands import hides
from onnx_sdpa_fuse.facts.bias import Select
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.graph.queries import kind, operand
from onnx_sdpa_fuse.passes.attention.match.fills import other_hiding_step
from onnx_sdpa_fuse.passes.attention.match.paths import Link, helper_of
from onnx_sdpa_fuse.passes.attention.match.score_rules import PASSING, Rule
from onnx_sdpa_fuse.passes.attention.match.scores import Scores, refuse
from onnx_sdpa_fuse.symbolic.cases import combinations


def _where(scores: Scores, link: Link) -> None:
    condition, filler = link.others
    keeps_on = operand(link.node, 1) is link.source
    if scores.constant(filler) != 0:
        raise refuse(link, "replaces weights by something other than zero")
    if helper_of(link, "IsNaN"):
        scores.zeroes_empty_rows = True
    else:
        _mask_again(scores, link, Select(scores.tensor(condition, link), keeps_on, -math.inf))


def _multiply(scores: Scores, link: Link) -> None:
    (other,) = link.others
    if scores.constant(other) == 1:
        return
    factor = scores.tensor(other, link)
    if kind(link.node) == "Div" or not {case.leaf for case in scores.cases(factor)} <= {0, 1}:
        raise refuse(link, "rescales the weights after the Softmax")
    _mask_again(scores, link, Select(factor, True, -math.inf))


def _mask_again(scores: Scores, link: Link, step: Select) -> None:
    """Zeroing weights that are zero already changes only the rows without a visible key."""
    bias = scores.masks.cases(scores.bias, scores.geometry.shape)
    for position, earlier in enumerate(scores.bias):
        own = scores.masks.cases([earlier], scores.geometry.shape)
        triples = [leaves for _, leaves in combinations(scores.cases(step.condition), own, bias)]
        is_same = all((bool(keep) != step.keeps_on) == hides(added) for keep, added, _ in triples)
        is_total = all(total == -math.inf for _, added, total in triples if hides(added))
        if is_same and (is_total or other_hiding_step(scores, position) is None):
            scores.push(step, link)
            scores.zeroes_empty_rows = True
            return
    raise refuse(link, "zeroes weights that the Softmax counted, so rows no longer sum to one")


def _detach_sink(scores: Scores, link: Link) -> None:
    ranges, shape = slice_ranges(link.node, scores.facts), scores.facts.shape(link.source)
    cut = [(axis, kept) for axis, kept in ranges.items() if kept != (0, shape[axis], 1)]
    wanted = (int(scores.is_sink_first), scores.geometry.shape[3], 1)
    is_sink = len(cut) == 1 and cut[0][1] == wanted and scores.is_sink_attached
    if cut and not (is_sink and scores.geometry.axes.is_key_axis(link.source, cut[0][0])):
        raise refuse(link, "drops weights that are not a sink's")
    scores.is_sink_attached = scores.is_sink_attached and not cut


RULES: dict[str, Rule] = {
    **PASSING,
    **dict.fromkeys(("Mul", "Div"), _multiply),
    "Slice": _detach_sink,
    "Where": _where,
}


def apply(scores: Scores, link: Link) -> None:
    name = kind(link.node)
    if name not in RULES or (scores.is_sink_attached and name not in ("Slice", "Cast", "Identity")):
        raise refuse(link, "changes the weights in a way no kernel offers")
    RULES[name](scores, link)
