"""DeepSeek-V3's router: sigmoids, chosen with a bias, and only from the best groups of experts."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import reduced_axes
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import FLOAT, Array, stored_array
from onnx_sdpa_fuse.passes.layers.experts.choices import routing_behind
from onnx_sdpa_fuse.passes.layers.experts.mixtures import Routing
from onnx_sdpa_fuse.passes.layers.experts.rows import (
    either_way,
    is_filled_with,
    maker,
    origin,
    uncast,
)
from onnx_sdpa_fuse.symbolic.views import View

_MOST_EXPERTS = 512  # For CUDA's kernel.


class GroupRouter(NamedTuple):
    logits: ir.Value
    bias: Array
    groups: int = 1
    chosen_groups: int = 1
    summed: int = 1  # A group's score is the sum of its best so many.


def group_router_of(
    routing: Routing, picking: ir.Node, ranking: ir.Node, facts: Facts
) -> GroupRouter:
    """`ranking` chooses the experts, and `picking` takes their sigmoids."""
    every, choices = operands(picking)
    sigmoid, shape = maker(every, facts, "Sigmoid"), (routing.tokens, routing.experts)
    is_by_token = facts.shape(every) == shape and facts.axis(picking) == 1
    is_own = origin(choices, facts) is routing.choices and facts.shape(choices)[1:] == (
        routing.chosen,
    )
    if sigmoid is None or not (is_by_token and is_own):
        raise UnprovenError("its weights are not the sigmoids of the chosen experts")
    if {facts.dtype(each) for each in (sigmoid.outputs[0], operand(ranking))} != {FLOAT}:
        raise UnprovenError("it chooses by rounded scores")
    if routing.experts > _MOST_EXPERTS:
        raise UnprovenError(f"it has more than {_MOST_EXPERTS} experts")
    if (masking := maker(operand(ranking), facts, "Where")) is None:
        return GroupRouter(operand(sigmoid), _bias(operand(ranking), every, facts))
    condition, fill, biased = operands(masking)
    if negation := produced_by(condition, "Not"):
        condition = operand(negation)
    else:
        fill, biased = biased, fill
    router = GroupRouter(operand(sigmoid), _bias(biased, every, facts))
    if {facts.shape(each) for each in (condition, biased, masking.outputs[0])} != {shape}:
        raise UnprovenError("its router does not work along the experts")
    router = _with_groups(router, condition, biased, routing, facts)
    # Older code gives the other groups' experts 0, which may beat or tie with an open one.
    lowest, hides_none = facts.number(fill), router.chosen_groups == router.groups
    if not (
        hides_none or lowest == -math.inf or (lowest is not None and lowest < min(router.bias))
    ):
        raise UnprovenError("it may choose experts outside the best groups")
    return router


def _bias(biased: ir.Value, sigmoids: ir.Value, facts: Facts) -> Array:
    *_, experts = shape = facts.shape(sigmoids)
    assert isinstance(experts, int)
    if origin(biased, facts) is origin(sigmoids, facts):
        return np.zeros(experts)
    for scores, term in either_way(maker(biased, facts, "Add")):
        stored = stored_array(origin(term, facts), experts)
        is_of_scores = origin(scores, facts) is origin(sigmoids, facts)
        is_by_expert = facts.shape(scores) == shape and facts.shape(term)[-1:] == (experts,)
        if stored is not None and is_of_scores and is_by_expert:
            return stored.ravel()
    raise UnprovenError("it does not choose by its sigmoids and a stored bias")


def _with_groups(
    router: GroupRouter, is_open: ir.Value, biased: ir.Value, routing: Routing, facts: Facts
) -> GroupRouter:
    """`is_open` must mark the experts of each token's best groups."""
    view = trace(uncast(is_open), facts).view
    if not isinstance(view.base, ir.Value):
        raise UnprovenError("it does not choose whole groups of experts")
    marks = routing_behind(uncast(view.base), facts)
    size, rest = divmod(routing.experts, marks.experts)
    grouped = routing.tokens, marks.experts, size
    if rest or view.factors != View.of(None, (*grouped[:2], 1)).expand(grouped).factors:
        raise UnprovenError("it does not choose whole groups of experts")
    if not is_filled_with(1, marks.weights, facts) or routing.chosen > marks.chosen * size:
        raise UnprovenError("it may choose experts outside the best groups")
    ranking = maker(marks.choices, facts, "TopK")
    assert ranking is not None
    total = maker(operand(ranking), facts, "ReduceSum")
    best = maker(operand(total), facts, "TopK") if total else None
    if total is None or best is None or origin(operand(total), facts) is not best.outputs[0]:
        raise UnprovenError("its groups are not scored by their best experts")
    *_, summed = kept = facts.shape(best.outputs[0])
    if not (
        isinstance(summed, int)
        and all(attribute(each, "largest", 1) for each in (ranking, best))
        and origin(operand(best), facts) is origin(biased, facts)
        and (facts.shape(operand(best)), facts.axis(best, -1)) == (grouped, 2)
        and (facts.shape(operand(total)), reduced_axes(total, facts)) == (kept, [2])
    ):
        raise UnprovenError("its groups are not scored by their best experts")
    return router._replace(groups=marks.experts, chosen_groups=marks.chosen, summed=summed)
