"""The last step of most spellings: `ReduceSum(results * weights)` over a token's experts."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import reduced_axes
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import operand, operands
from onnx_sdpa_fuse.passes.layers.experts.rows import either_way, maker
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size


class WeightedSum(NamedTuple):
    node: ir.Node
    product: ir.Value
    results: ir.Value
    weights: ir.Value

    def by_choice(self, facts: Facts) -> tuple[Size, int, Size]:
        """Return tokens, choices and channels, where each row of results is that of one choice."""
        *rows, width = facts.shape(self.product)
        if facts.shape(self.weights) != (*rows, 1) or facts.shape(self.results)[-1] != width:
            raise UnprovenError("it does not weigh each expert's result as a whole")
        summed = facts.shape(operand(self.node))
        is_by_token = reduced_axes(self.node, facts) == [len(summed) - 2] and summed[-1] == width
        if not (is_by_token and isinstance(chosen := summed[-2], int)):
            raise UnprovenError("it does not sum over each token's experts")
        return sizes.product(summed[:-2]), chosen, width


def weighted_sum(
    node: ir.Node, are_results: Callable[[ir.Value, Facts], object], facts: Facts
) -> WeightedSum | None:
    """Read a ReduceSum, if one factor of what it sums looks like the results of experts."""
    if product := maker(operand(node), facts, "Mul"):
        for results, weights in either_way(product):
            if are_results(results, facts):
                return WeightedSum(node, product.outputs[0], results, weights)
    return None


def makers_before_bias(value: ir.Value, facts: Facts, *kinds: str) -> list[ir.Node]:
    """Return the nodes of `kinds` that give `value`, or a term of it."""
    total = maker(value, facts, "Add")
    terms = operands(total) if total else [value]
    return [node for term in terms if (node := maker(term, facts, *kinds))]
