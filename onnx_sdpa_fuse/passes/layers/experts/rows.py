"""Values read as rows of numbers, whatever their rank and their type of float."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, label, operand, operands
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.precisions import PRECISIONS


def spellings(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """Return `value`, and the earlier ones that hold the same numbers in the same order."""

    def earlier(each: ir.Value) -> list[ir.Value]:
        node = each.producer()
        if node is None or kind(node) not in operators.RESHAPES | operators.CASTS | {"Identity"}:
            return []
        types = {facts.dtype(each), facts.dtype(operand(node))}
        return [operand(node)] if len(types) == 1 or types <= PRECISIONS.keys() else []

    return list(walk([value], earlier))


def origin(value: ir.Value, facts: Facts) -> ir.Value:
    return spellings(value, facts)[-1]


def maker(value: ir.Value, facts: Facts, *kinds: str) -> ir.Node | None:
    """Return the node that computes the numbers of `value`, if it is of one of the `kinds`."""
    node = origin(value, facts).producer()
    return node if kind(node) in kinds else None


def paired(node: ir.Node, facts: Facts) -> list[ir.Value]:
    """Return the operands of a node that must join them element by element."""
    if any(facts.shape(each) != facts.shape(node.outputs[0]) for each in operands(node)):
        raise UnprovenError(f"{label(node)} broadcasts")
    return operands(node)
