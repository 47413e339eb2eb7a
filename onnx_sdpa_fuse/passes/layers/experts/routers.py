"""Routers that give each token its best few experts, and weigh those by a Softmax."""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import reduced_axes
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, operand, operands
from onnx_sdpa_fuse.passes.layers.experts.rows import maker, origin
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size


class Router(NamedTuple):
    logits: ir.Value
    choices: ir.Value
    weights: ir.Value  # Of the chosen experts.
    tokens: Size
    experts: int
    chosen: int  # By each token.
    normalises: bool  # Whether the weights of those add up to 1.


def router_of(weights: ir.Value, facts: Facts) -> Router:
    """`weights` holds, token by token, one number for each chosen expert."""
    step = maker(weights, facts, "Div", "Softmax")
    best = maker(operand(step) if step else weights, facts, "TopK")
    if best is None or origin(operand(step) if step else weights, facts) is not best.outputs[0]:
        raise UnprovenError("its weights are not those of the best experts, or their Softmax")
    scores = operand(best)
    *rows, experts = facts.shape(scores)
    chosen = facts.shape(best.outputs[0])[-1]
    if not (isinstance(experts, int) and isinstance(chosen, int) and attribute(best, "largest", 1)):
        raise UnprovenError("it does not choose a fixed number of the best")
    _check_works_on_rows(best, experts, facts)
    if step is not None and step.op_type == "Softmax":
        _check_works_on_rows(step, chosen, facts)
        return Router(scores, best.outputs[1], weights, sizes.product(rows), experts, chosen, True)
    if (softmax := maker(scores, facts, "Softmax")) is None:
        raise UnprovenError("its scores are no Softmax over all experts")
    _check_works_on_rows(softmax, experts, facts)
    if step is not None:
        _check_divides_by_the_sum(step, chosen, facts)
    logits = operand(softmax)
    return Router(
        logits, best.outputs[1], weights, sizes.product(rows), experts, chosen, step is not None
    )


def _check_works_on_rows(node: ir.Node, width: int, facts: Facts) -> None:
    shape = facts.shape(operand(node))
    default = 1 if node.op_type == "Softmax" and facts.opset < 13 else -1
    if facts.axis(node, default) != len(shape) - 1 or shape[-1] != width:
        raise UnprovenError("its router does not work along the experts")


def _check_divides_by_the_sum(division: ir.Node, width: int, facts: Facts) -> None:
    weights, divisor = operands(division)
    total, shape = maker(divisor, facts, "ReduceSum"), facts.shape(weights)
    if (
        total is None
        or origin(operand(total), facts) is not origin(weights, facts)
        or reduced_axes(total, facts) != [facts.rank(operand(total)) - 1]
        or {facts.shape(operand(total))[-1], shape[-1]} != {width}
        or facts.shape(divisor) != (*shape[:-1], 1)
    ):
        raise UnprovenError("its weights are not divided by their sum")
