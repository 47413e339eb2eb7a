"""What each operator between the Softmax and the second product may do to the weights."""

import dataclasses
import itertools
import math
from collections.abc import Container, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Twins
from onnx_sdpa_fuse.attention.match.fills import other_hiding_step
from onnx_sdpa_fuse.attention.match.hiding import fills_at
from onnx_sdpa_fuse.attention.match.paths import Link, helper_of
from onnx_sdpa_fuse.attention.match.score_rules import PASSING, StepRule
from onnx_sdpa_fuse.attention.match.scores import Scores, refuse
from onnx_sdpa_fuse.facts.bands import hides
from onnx_sdpa_fuse.facts.bias import Add, BiasStep, Select
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, operands, produced_by, readers
from onnx_sdpa_fuse.symbolic.cases import OTHER, Cases, combinations

_AFFINE = operators.REARRANGING | operators.CASTS | {"Expand", "Add", "Sub", "Mul", "Neg"}
_TESTS = operators.COMPARISONS | {"Not"}


def _where(scores: Scores, link: Link) -> None:
    condition, filler = link.others
    keeps_on = operand(link.node, 1) is link.source
    if scores.constant(filler) != 0:
        raise refuse(link, "replaces weights by something other than zero")
    if helper_of(link, "IsNaN") or (not keeps_on and _finds_empty_rows(scores, link, condition)):
        scores.zeroes_empty_rows = True
    else:
        _mask_again(scores, link, Select(scores.tensor(condition, link), keeps_on, -math.inf))


def _finds_empty_rows(scores: Scores, link: Link, condition: ir.Value) -> bool:
    """`max(bias) == -inf`, as the function body of the standard Attention has it."""
    equal = produced_by(condition, "Equal")
    for top, low in itertools.permutations(operands(equal) if equal else (), 2):
        maximum = produced_by(top, "ReduceMax")
        if maximum is None or scores.constant(low) != -math.inf:
            continue
        bias, facts = operand(maximum), scores.facts
        is_by_row = facts.axes(maximum) in ([-1], [facts.rank(bias) - 1])
        is_by_row = is_by_row and scores.geometry.axes.is_key_axis(link.source, -1)
        spellings = [bias, *(each.outputs[0] for each in readers(bias) if kind(each) == "Cast")]
        is_whole = any(scores.bias == [Add(scores.tensor(each, link))] for each in spellings)
        is_whole = (
            is_whole or (not scores.bias and scores.constant(bias) == 0)
        ) and not scores.sink
        return is_by_row and is_whole and bool(attribute(maximum, "keepdims", 1))
    return False


def _multiply(scores: Scores, link: Link) -> None:
    (other,) = link.others
    if scores.constant(other) == 1:
        return
    factor = scores.tensor(other, link)
    step = Select(factor, True, -math.inf)
    is_binary = {case.leaf for case in scores.cases(factor)} <= {0, 1}
    if kind(link.node) == "Div" or not (is_binary or _follows_the_bias(scores, step)):
        raise refuse(link, "rescales the weights after the Softmax")
    if is_binary:
        _mask_again(scores, link, step)
    else:
        scores.second_mask = step


def _add(scores: Scores, link: Link) -> None:
    """tf2onnx writes `where(mask, weights, 0)` as `mask * weights + (1 - mask) * 0`."""
    if any(scores.constant(other) != 0 for other in link.others):
        raise refuse(link, "changes the weights in a way no kernel offers")


def _hides_the_same(scores: Scores, step: Select, *, reads_inputs: bool) -> int | None:
    """The step of the bias that hides just the keys which `step` zeroes, and decides alone."""

    def cases_of(steps: Sequence[BiasStep]) -> Cases:
        found = scores.masks.cases(steps, scores.geometry.shape, reads_inputs=reads_inputs)
        return [case for case in found if OTHER not in case.answers.values()]

    again, bias = cases_of([step]), cases_of(scores.bias)
    for position, earlier in enumerate(scores.bias):
        triples = [leaves for _, leaves in combinations(again, cases_of([earlier]), bias)]
        is_same = all(
            second is not None and hides(second) == hides(own) for second, own, _ in triples
        )
        is_total = all(total == -math.inf for _, own, total in triples if hides(own))
        if triples and is_same and (is_total or other_hiding_step(scores, position) is None):
            return position
    return None


def _is_mild(scores: Scores, position: int) -> bool:
    return any(fill > scores.hiding.level for fill in fills_at(scores, position))


def _mask_again(scores: Scores, link: Link, step: Select) -> None:
    """Zeroing weights that are zero already changes only the rows without a visible key."""
    position = _hides_the_same(scores, step, reads_inputs=False)
    related = _hides_the_same(scores, step, reads_inputs=True) if position is None else position
    if related is not None and _is_mild(scores, related):
        # The keys that it lets through do take weight, which is then lost.
        if scores.twins is not None:
            raise refuse(link, "zeroes weights once more, after a fill that may not hide them")
        earlier = scores.bias[related]
        if isinstance(earlier, Select) and position is None:
            raise refuse(link, "zeroes other weights than were filled, if the mask is not 0 or 1")
        mask = earlier if isinstance(earlier, Select) else step
        scores.twins = Twins((mask,), copies_keys=mask is step, copies_values=False)
    elif position is not None:
        if isinstance(earlier := scores.bias[position], Select):
            scores.bias[position] = dataclasses.replace(earlier, fill=-math.inf)
        else:
            scores.push(step, link)
        scores.zeroes_empty_rows = True
    elif _follows_the_bias(scores, step):
        scores.second_mask = step
    else:
        raise refuse(link, "zeroes weights that the Softmax counted, so rows no longer sum to one")


def _follows_the_bias(scores: Scores, again: Select) -> bool:
    """Keras adds `(1 - mask) * -1e9` and multiplies the weights by `mask`, whatever it holds.

    Under so steep a bias, only the keys with a row's largest entry get weight. So the whole row
    is multiplied by that entry.
    """
    position = _hides_the_same(scores, again, reads_inputs=True)
    step = None if position is None or _is_mild(scores, position) else scores.bias[position]
    if not isinstance(step, Add) or scores.second_mask or scores.sink:
        return False
    keeps_whole = scores.masks.values(Add(again.condition), scores.geometry.shape) <= {0, 1}
    source = _affine_source(step.term.view.base, scores)
    is_alike = source is _affine_source(again.condition.view.base, scores, _TESTS)
    return keeps_whole and source is not None and is_alike


def _affine_source(value: object, scores: Scores, also: Container[str] = ()) -> ir.Value | None:
    """The input of which each element of `value` is a multiple plus a constant."""
    while isinstance(value, ir.Value) and (node := value.producer()):
        inputs = operands(node)[: 2 if kind(node) in operators.BROADCASTING else 1]
        varying = [each for each in inputs if scores.facts.number(each) is None]
        is_flag = scores.facts.dtype(value) == ir.DataType.BOOL and not also
        if len(varying) != 1 or is_flag or not (kind(node) in _AFFINE or kind(node) in also):
            return None
        value = varying[0]
    return value if isinstance(value, ir.Value) else None


def _detach_sink(scores: Scores, link: Link) -> None:
    ranges, shape = slice_ranges(link.node, scores.facts), scores.facts.shape(link.source)
    cut = [(axis, kept) for axis, kept in ranges.items() if kept != (0, shape[axis], 1)]
    wanted = (int(scores.is_sink_first), scores.geometry.shape[3], 1)
    is_sink = len(cut) == 1 and cut[0][1] == wanted and scores.is_sink_attached
    if cut and not (is_sink and scores.geometry.axes.is_key_axis(link.source, cut[0][0])):
        raise refuse(link, "drops weights that are not a sink's")
    scores.is_sink_attached = scores.is_sink_attached and not cut


RULES: dict[str, StepRule] = {
    **PASSING,
    **dict.fromkeys(("Mul", "Div"), _multiply),
    "Add": _add,
    "Slice": _detach_sink,
    "Where": _where,
}


def apply(scores: Scores, link: Link) -> None:
    name = kind(link.node)
    if name not in RULES or (scores.is_sink_attached and name not in ("Slice", "Cast", "Identity")):
        raise refuse(link, "changes the weights in a way no kernel offers")
    RULES[name](scores, link)
