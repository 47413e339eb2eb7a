"""The nodes that need float32 for what they compute, whatever range a sample gave them."""

from collections.abc import Container, Iterable, Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.contraction import has_stored_operand, summed_size
from onnx_sdpa_fuse.facts.ranges import Magnitudes
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import (
    element_inputs,
    inputs_with_role,
    kind,
    operand,
    operands,
    produced_by,
    producers,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.precision.small_values import around_small_values

NORMS_REASON = "inside norms and sums"
GROWTH_REASON = "for integers, and values that grow with the length"
_ANGLES = "for positions and angles"
_SIZES = "for sizes and indices"
_SMALL = "for small values before a logarithm, a division or a root"
_ROUTERS = "in the routers of experts"
_QUANTISED = "beside quantised values"

_SUMS = (operators.REDUCTIONS | {"CumSum"}) - {"ReduceMax", "ReduceMin"}
# The operators that gain most from 16 bits, from which float16 spreads.
HEAVY = frozenset(
    name
    for name in operators.MIXING | operators.ATTENTIONS | {operators.MOE}
    if not operators.record(name).needs_float32
)
# A product that sums fewer terms than this weighs coordinates, as Fourier features do.
_FEWEST_LEARNED_TERMS = 5
# Above this, float16 rounds an angle by more than 0.03.
_LARGEST_ROUNDED_ANGLE = 64
_FLOAT16_SCALES = 19  # The opset from which DequantizeLinear takes them.


def is_lookup(node: ir.Node, facts: Facts) -> bool:
    """Whether `node` is an embedding."""
    if kind(node) not in ("Gather", operators.QUANTISED_GATHER):
        return False
    table = operand(node)
    return table in facts.constants and len(facts.raw(table).shape or ()) > 1


def needing_float32(
    nodes: list[ir.Node], growing: Container[ir.Value], facts: Facts, magnitudes: Magnitudes
) -> dict[ir.Node, str]:
    """Say why, for each node that does. `nodes` are in running order, and later reasons win."""
    found = dict.fromkeys(_beside_quantised(nodes, facts, magnitudes), _QUANTISED)
    reading = (n for n in nodes if any(value in growing for value in element_inputs(n)))
    making = (n for n in nodes if any(value in growing for value in n.outputs))
    found |= {n: GROWTH_REASON for n in (*making, *reading) if not queries.subgraphs(n)}
    found |= dict.fromkeys(around_small_values(nodes, facts), _SMALL)
    found |= dict.fromkeys(_around_statistics(nodes, facts), NORMS_REASON)
    found |= dict.fromkeys(_in_routers(nodes, facts), _ROUTERS)
    angles = [node.outputs[0] for node in nodes if kind(node) in ("Sin", "Cos")]
    found |= dict.fromkeys(_leading_up_to(angles, facts, magnitudes), _ANGLES)
    found |= dict.fromkeys(_leading_up_to(_places(nodes, facts), facts, magnitudes), _SIZES)
    return {node: reason for node, reason in found.items() if kind(node) not in operators.CASTS}


def _in_routers(nodes: list[ir.Node], facts: Facts) -> Iterator[ir.Node]:
    """Yield the nodes between a router's layer and its MoE. Small differences there choose."""

    def earlier(values: Iterable[ir.Value]) -> list[ir.Node]:
        varying = (each for each in values if not facts.is_size(each))
        return [node for node in producers(varying) if kind(node) not in HEAVY | operators.NORMS]

    mixtures = [node for node in nodes if kind(node) == operators.MOE]
    scalings = [each for node in mixtures for each in node.successors() if kind(each) == "Mul"]
    sums = [operand(each, 1) for each in scalings if produced_by(operand(each, 1), "ReduceSum")]
    return walk(
        earlier([*(operand(node, 1) for node in mixtures), *sums]),
        lambda node: earlier(element_inputs(node)),
    )


def _places(nodes: list[ir.Node], facts: Facts) -> Iterator[ir.Value]:
    for node in nodes:
        yield from inputs_with_role(node, "coordinates", "size")
        dtype = facts.dtype(node.outputs[0])
        if kind(node) in operators.CASTS and dtype is not None and dtype.is_integer():
            yield operand(node)


def _leading_up_to(
    values: Iterable[ir.Value], facts: Facts, magnitudes: Magnitudes
) -> Iterator[ir.Node]:
    """Yield the float32 nodes before `values`, as far back as a learned layer."""

    def sources(wanted: Iterable[ir.Value]) -> list[ir.Node]:
        nodes = producers(value for value in wanted if facts.dtype(value) == FLOAT)
        return [node for node in nodes if not _is_learned(node, facts)]

    def earlier(node: ir.Node) -> list[ir.Node]:
        return [] if kind(node) in operators.ATTENTIONS else sources(queries.needs(node))

    def is_large(node: ir.Node) -> bool:
        return (magnitudes.of(node.outputs[0]) or 0) > _LARGEST_ROUNDED_ANGLE

    for node in walk(sources(values), earlier):
        yield node
        yield from (each for each in node.predecessors() if kind(each) in HEAVY and is_large(each))


def _is_learned(node: ir.Node, facts: Facts) -> bool:
    """Unlike a product of positions and frequencies, a learned layer sums over many channels."""
    if kind(node) not in operators.MIXING or not has_stored_operand(node, facts):
        return False
    terms = summed_size(node, facts) if kind(node) in operators.CONTRACTIONS else None
    return not isinstance(terms, int) or terms >= _FEWEST_LEARNED_TERMS


def _around_statistics(nodes: list[ir.Node], facts: Facts) -> Iterator[ir.Node]:
    """Yield the nodes from the squares before a sum to the one that applies the result."""
    statistics: set[ir.Value] = set()
    for node in nodes:
        floats = [value for value in operands(node) if facts.dtype(value) == FLOAT]
        varying = [value for value in floats if value not in facts.constants]
        if kind(node) in _SUMS and floats:
            yield node
            yield from filter(None, [produced_by(floats[0], "Pow", "Mul")])
            statistics.add(node.outputs[0])
        elif any(produced_by(each, operators.MOE) for each in varying):
            continue  # The sum of a router's weights only scales this.
        elif not statistics.isdisjoint(varying) and kind(node) not in HEAVY:
            yield node
            if statistics.issuperset(varying):
                statistics.update(node.outputs)


def _beside_quantised(
    nodes: list[ir.Node], facts: Facts, magnitudes: Magnitudes
) -> Iterator[ir.Node]:
    """A Cast between such a layer and its weights would keep it off the integer kernels."""
    for node in (each for each in nodes if kind(each) in HEAVY):
        earlier = [each for each in node.predecessors() if kind(each) == "DequantizeLinear"]
        if not all(takes_float16_scales(each, facts, magnitudes) for each in earlier):
            yield node


def takes_float16_scales(node: ir.Node, facts: Facts, magnitudes: Magnitudes) -> bool:
    """Whether a DequantizeLinear gives the weights of layers whose inputs are not quantised."""
    weights, scales = node.outputs[0], operand(node, 1)
    is_typed_by_scales = facts.opset >= _FLOAT16_SCALES and "output_dtype" not in node.attributes
    if not (is_typed_by_scales and weights in facts.constants) or magnitudes.is_too_small(scales):
        return False
    return not weights.is_graph_output() and all(
        kind(layer) == "MatMul" and not produced_by(operand(layer), "DequantizeLinear")
        for layer in weights.consumers()
    )
