"""The nodes that need float32 for what they compute, whatever their range."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.ranges import Magnitudes
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    MICROSOFT,
    inputs_with_role,
    kind,
    operand,
    operands,
    produced_by,
    producers,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk

_ANGLES = "for positions and angles"
_SIZES = "for sizes and indices"
NORMS_REASON = "inside norms and sums"
_EPSILON = "for a tiny constant"
_QUANTISED = "beside quantised values"

_SUMS = (operators.REDUCTIONS | {"CumSum"}) - {"ReduceMax", "ReduceMin"}
# The operators that gain most from 16 bits, from which float16 spreads.
HEAVY = (
    operators.CONTRACTIONS
    | operators.ATTENTIONS
    | {"Conv", "ConvTranspose", f"{MICROSOFT}.MatMulNBits"}
)


def is_lookup(node: ir.Node, facts: Facts) -> bool:
    """An embedding."""
    table = operand(node) if kind(node) == "Gather" else None
    return table is not None and table in facts.constants and len(facts.raw(table).shape or ()) > 1


def needing_float32(
    nodes: list[ir.Node], facts: Facts, magnitudes: Magnitudes
) -> dict[ir.Node, str]:
    """`nodes` are in running order. Returns why, for each node that does."""
    found = dict.fromkeys(_beside_quantised(nodes), _QUANTISED)
    found |= _around_statistics(nodes, facts, magnitudes)
    angles = [node.outputs[0] for node in nodes if kind(node) in ("Sin", "Cos")]
    found |= dict.fromkeys(_leading_up_to(angles, facts), _ANGLES)
    return found | dict.fromkeys(_leading_up_to(_places(nodes, facts), facts), _SIZES)


def _places(nodes: list[ir.Node], facts: Facts) -> Iterator[ir.Value]:
    for node in nodes:
        yield from inputs_with_role(node, "coordinates", "size")
        dtype = facts.dtype(node.outputs[0])
        if kind(node) in operators.CASTS and dtype is not None and dtype.is_integer():
            yield operand(node)


def _leading_up_to(values: Iterable[ir.Value], facts: Facts) -> Iterator[ir.Node]:
    """Yield the float32 nodes before `values`, as far back as a learned layer."""

    def sources(wanted: Iterable[ir.Value]) -> list[ir.Node]:
        nodes = producers(value for value in wanted if facts.dtype(value) == FLOAT)
        return [node for node in nodes if not _is_learned(node, facts)]

    return walk(sources(values), lambda node: sources(operands(node)))


def _is_learned(node: ir.Node, facts: Facts) -> bool:
    """Unlike the product of positions and frequencies, it has a whole matrix of weights."""
    if kind(node) not in HEAVY and not is_lookup(node, facts):
        return False
    shapes = (facts.raw(value).shape or () for value in operands(node) if value in facts.constants)
    return any(sum(size != 1 for size in shape) > 1 for shape in shapes)


def _around_statistics(
    nodes: list[ir.Node], facts: Facts, magnitudes: Magnitudes
) -> dict[ir.Node, str]:
    """From the squares before a sum, or from an epsilon, to the node that applies the result."""
    found: dict[ir.Node, str] = {}
    statistics: dict[ir.Value, str] = {}
    for node in nodes:
        floats = [value for value in operands(node) if facts.dtype(value) == FLOAT]
        varying = [value for value in floats if value not in facts.constants]
        reasons = [statistics[value] for value in varying if value in statistics]
        has_epsilon = any(map(magnitudes.is_too_small, set(floats) - set(varying)))
        if kind(node) in _SUMS and floats:
            found[node] = statistics[node.outputs[0]] = NORMS_REASON
            found |= dict.fromkeys(
                filter(None, [produced_by(floats[0], "Pow", "Mul")]), NORMS_REASON
            )
        elif reasons and kind(node) not in HEAVY:
            found[node] = reasons[0]
            statistics |= dict.fromkeys(
                node.outputs if len(reasons) == len(varying) else (), reasons[0]
            )
        elif has_epsilon and kind(node) in ("Add", "Max", "Clip"):
            found[node] = statistics[node.outputs[0]] = _EPSILON
    return found


def _beside_quantised(nodes: list[ir.Node]) -> Iterator[ir.Node]:
    """A Cast between such a layer and its weights would keep it off the integer kernels."""
    for node in nodes:
        if kind(node) in HEAVY and any(produced_by(v, "DequantizeLinear") for v in operands(node)):
            yield node
