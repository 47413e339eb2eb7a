"""What each operator between the first product and the Softmax does to the scores.

A new spelling is one function and one entry in `RULES` (and in `paths.PATH_INPUTS`).
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from onnx_sdpa_fuse.attention.match.paths import Link, helper_of
from onnx_sdpa_fuse.attention.match.scores import Scores, refuse
from onnx_sdpa_fuse.facts.bias import ABSORBING, HIDING, Add, Floor, Scale, Select, Tensor
from onnx_sdpa_fuse.facts.layouts import is_inference_dropout, trace
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, optional_input
from onnx_sdpa_fuse.operators import REARRANGING
from onnx_sdpa_fuse.symbolic.cases import combinations

StepRule = Callable[[Scores, Link], None]


def unchanged(scores: Scores, link: Link) -> None:
    """Layout is the geometry's business, and casts are checked with the block's type."""


def dropout(scores: Scores, link: Link) -> None:
    if not is_inference_dropout(link.node, scores.facts):
        raise refuse(link, "may be in training mode. Export the model in evaluation mode")


def _scale_by(scores: Scores, link: Link, factor: float) -> None:
    if not math.isfinite(factor) or (factor <= 0 and scores.bias):
        raise refuse(link, f"multiplies masked scores by {factor:g}")
    scores.outer *= factor
    if scores.bias and factor != 1:
        scores.push(Scale(factor), link)


def _multiply(scores: Scores, link: Link) -> None:
    (other,), divides = link.others, kind(link.node) == "Div"
    if (number := scores.constant(other)) is not None:
        _scale_by(scores, link, (1 / number if number else math.inf) if divides else number)
        return
    factor = scores.tensor(other, link)
    if factor.view.varies_along(3):
        if divides or not {case.leaf for case in scores.cases(factor)} <= {0, 1}:
            raise refuse(link, "scales each key's score differently")
        scores.zeroing_mask = factor
    elif scores.inner is not None or not all(isinstance(s, Add | Scale) for s in scores.bias):
        raise refuse(link, "scales capped or masked scores by a run-time value")
    else:
        scores.query_scales.append(Scale(factor, divides))
        if scores.bias:
            scores.push(Scale(factor, divides), link)


def _add(scores: Scores, link: Link) -> None:
    sign = -1 if kind(link.node) == "Sub" else 1
    if sign < 0 and operand(link.node) is not link.source:
        _scale_by(scores, link, -1)
        sign = 1
    elif sign < 0 and (maximum := helper_of(link, "ReduceMax")):
        _subtract_maximum(scores, link, maximum)
        return
    if scores.is_sink_attached:
        raise refuse(link, "changes the scores after a sink has joined them")
    for other in link.others:
        if scores.zeroing_mask is not None:
            _complete_selection(scores, link, scores.tensor(other, link), sign)
        elif scores.constant(other) != 0:
            for term in scores.terms(other, link, sign):
                scores.push(term, link)


def _complete_selection(scores: Scores, link: Link, term: Tensor, sign: int) -> None:
    """`scores * keep + fill * (1 - keep)`."""
    assert scores.zeroing_mask is not None
    pairs = [
        leaves for _, leaves in combinations(scores.cases(scores.zeroing_mask), scores.cases(term))
    ]
    fills = {added for keep, added in pairs if not keep}
    fill = fills.pop() if len(fills) == 1 else None
    if not isinstance(fill, float) or any(added != 0 for keep, added in pairs if keep):
        raise refuse(link, "does not fill exactly the scores that were multiplied by zero")
    _select(scores, link, Select(scores.zeroing_mask, True, sign * fill))
    scores.zeroing_mask = None


def _subtract_maximum(scores: Scores, link: Link, maximum: ir.Node) -> None:
    """The Softmax does the same itself, so this changes nothing if the Softmax comes next."""
    axes = scores.facts.axes(maximum) or []
    is_per_row = len(axes) == 1 and scores.geometry.axes.is_key_axis(link.source, axes[0])
    later = [kind(each.node) for each in scores.links[scores.links.index(link) + 1 :]]
    is_last = set(later[: later.index("Softmax")]) <= {"Cast", "Identity"}
    if not (is_per_row and is_last and attribute(maximum, "keepdims", 1)):
        raise refuse(link, "subtracts a maximum, but not each row's just before the Softmax")


def _where(scores: Scores, link: Link) -> None:
    condition, filler = link.others
    if helper_of(link, "IsNaN"):
        raise refuse(link, "replaces scores that are not numbers")
    fill = scores.constant(filler)
    if fill is None:
        raise refuse(link, "replaces scores by something that is not one constant")
    keeps_on = operand(link.node, 1) is link.source
    _select(scores, link, Select(scores.tensor(condition, link), keeps_on, fill))


def _select(scores: Scores, link: Link, step: Select) -> None:
    if {bool(case.leaf) for case in scores.cases(step.condition)} == {step.keeps_on}:
        return
    if step.fill > HIDING:
        raise refuse(link, f"sets scores to {step.fill:g}, too high to hide a key. Use -inf")
    scores.push(step, link)


def _clamp(scores: Scores, link: Link) -> None:
    """A floor at the type's lowest value only turns -inf into that value."""
    dtype = scores.facts.dtype(link.source) or ir.DataType.FLOAT
    bounds = [scores.constant(other) for other in link.others]
    if kind(link.node) == "Clip":
        low, high = (optional_input(link.node, at) for at in (1, 2))
        if high is not None and (scores.constant(high) or 0) < float(dtype.max):
            raise refuse(link, "limits the scores from above")
        bounds = [scores.constant(low) if low else float(dtype.min)]
    for bound in bounds:
        if bound is None or bound > max(ABSORBING, float(dtype.min)):
            raise refuse(link, "limits the scores from below")
        if scores.bias:
            scores.push(Floor(bound), link)


def _cap(scores: Scores, link: Link) -> None:
    if scores.bias or scores.inner is not None:
        raise refuse(link, "caps the scores after a mask or cap; kernels cap once, before the mask")
    scores.inner, scores.outer = scores.outer, 1.0


def _attach_sink(scores: Scores, link: Link) -> None:
    axis, sinks = attribute(link.node, "axis"), link.others
    is_one_key = len(sinks) == 1 and scores.facts.shape(sinks[0])[axis:][:1] == (1,)
    if not is_one_key or not scores.geometry.axes.is_key_axis(link.source, axis):
        raise refuse(link, "joins the scores with more than one sink")
    (sink,) = sinks
    traced = trace(sink, scores.facts)
    scores.sink = Tensor(scores.geometry.aligned(traced.view, link).narrowed([3]), traced.dtype)
    scores.is_sink_first = operand(link.node) is sink
    scores.is_sink_attached = True


PASSING: dict[str, StepRule] = {
    **dict.fromkeys((*REARRANGING, "Cast", "CastLike"), unchanged),
    "Dropout": dropout,
}
RULES: dict[str, StepRule] = {
    **PASSING,
    **dict.fromkeys(("Add", "Sub", "Sum"), _add),
    **dict.fromkeys(("Mul", "Div"), _multiply),
    **dict.fromkeys(("Max", "Clip"), _clamp),
    "Concat": _attach_sink,
    "Neg": lambda scores, link: _scale_by(scores, link, -1),
    "Tanh": _cap,
    "Where": _where,
}


def apply(scores: Scores, link: Link) -> None:
    name = kind(link.node)
    if scores.zeroing_mask is not None and name not in ("Add", "Sub", *PASSING):
        raise refuse(link, "follows scores that were set to zero, which does not hide a key")
    is_harmless = name in ("Softmax", "Sub", "Cast", "Identity")
    if (scores.is_sink_attached and not is_harmless) or name not in (*RULES, "Softmax"):
        raise refuse(link, "changes the scores in a way no kernel offers")
    RULES.get(name, unchanged)(scores, link)
