"""What is proven about a router's choices and their weights, whatever rule it follows."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph.queries import (
    inputs_with_role,
    kind,
    operand,
    operands,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import stored_array
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.layers.experts.mixtures import Routing
from onnx_sdpa_fuse.passes.layers.experts.networks import without_limits
from onnx_sdpa_fuse.passes.layers.experts.rows import is_filled_with, maker, origin, reduction_of
from onnx_sdpa_fuse.symbolic import sizes

_NEVER_NEGATIVE = ("Softmax", "Sigmoid", "Exp", "Relu", "Softplus", "Abs", "Sqrt")
# These give no negative number unless they read one.
_KEEPING_SIGNS = operators.COPYING | {"Add", "Mul", "Div", "Max", "Min", "Clip", "Where", "TopK"}
_KEEPING_SIGNS |= {"Reciprocal", "ReduceSum", "ReduceMax", "ReduceL1"}


def ranking_behind(choices: ir.Value, experts: int, facts: Facts) -> ir.Node | None:
    """Return the TopK that has taken `choices` from the scores of all experts, row by row."""
    node = maker(choices, facts, "TopK")
    if node is None or origin(choices, facts) is not node.outputs[1]:
        return None
    shape = facts.shape(operand(node))
    return node if facts.axis(node, -1) == len(shape) - 1 and shape[-1] == experts else None


def are_distinct(routing: Routing, facts: Facts) -> bool:
    """Whether each token is sure to choose different experts, all of which exist."""
    node = ranking_behind(routing.choices, routing.experts, facts)
    return node is not None and facts.shape(node.outputs[1])[-1] == routing.chosen


def check_are_distinct(routing: Routing, facts: Facts) -> None:
    if not are_distinct(routing, facts):
        raise UnprovenError("a token may choose one expert twice, or one that does not exist")


def unclamped(ids: ir.Value, experts: int, facts: Facts) -> ir.Value:
    """Some releases of transformers keep the chosen ids among the experts, where they are."""
    inner, (lowest, highest) = without_limits(ids, facts)
    is_idle = (lowest or 0) <= 0 and (highest is None or highest >= experts - 1)
    return origin(inner if is_idle and ranking_behind(inner, experts, facts) else ids, facts)


def routing_behind(spread: ir.Value, facts: Facts, fill: float = 0) -> Routing:
    """Read a table with a weight for each token and expert, and `fill` for those not chosen."""
    node = maker(spread, facts, "ScatterElements")
    if node is None or reduction_of(node) != "none":
        raise UnprovenError("its weights are not those of a few chosen experts")
    target, choices, weights = operands(node)
    (*rows, experts), (*chosen_rows, chosen) = facts.shape(target), facts.shape(choices)
    is_by_token = rows == chosen_rows and facts.axis(node) == len(rows)
    if not (is_by_token and isinstance(experts, int) and isinstance(chosen, int)):
        raise UnprovenError("its router does not work along the experts")
    if not is_filled_with(fill, target, facts):
        raise UnprovenError("the experts that were not chosen have weights too")
    routing = Routing(origin(choices, facts), weights, sizes.product(rows), chosen, experts)
    check_are_distinct(routing, facts)
    return routing


def is_never_negative(value: ir.Value, facts: Facts) -> bool:
    def sources(each: ir.Value) -> list[ir.Value]:
        node = each.producer()
        if node is None or kind(node) not in _KEEPING_SIGNS or facts.number(each) is not None:
            return []
        return [origin(source, facts) for source in inputs_with_role(node, "data", "setting")]

    def is_sure(each: ir.Value) -> bool:
        if (number := facts.number(each)) is not None:
            return number >= 0
        if (stored := stored_array(each, READING_LIMIT)) is not None:
            return bool((stored >= 0).all())
        return bool(sources(each) or produced_by(each, *_NEVER_NEGATIVE))

    return all(map(is_sure, walk([origin(value, facts)], sources)))
