"""The nodes whose small results matter, because a logarithm, a division or a root follows.

float16 loses digits below 6e-5 and holds nothing below 6e-8. A sample seldom shows how small a
power spectrum or a normaliser gets, so these nodes are found by what they compute.
"""

import functools
from collections.abc import Container, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, operand, operands, produced_by, producers, record_of
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.operators.records import UNKNOWN

# A constant of this size that is added, or taken as a floor, keeps a value away from 0.
_SAFE_FLOOR = 0.01
# The results of these are not negative, and may be far smaller than their inputs.
_MAGNITUDES = frozenset(
    {"Abs", "Exp", "Softmax", "Sigmoid", "Relu", "Softplus"}
    | {"ReduceL1", "ReduceL2", "ReduceSumSquare"}
)
_LINEAR = (
    operators.COPYING
    | operators.CASTS
    | {"Add", "Sub", "Sum", "Neg", "Pad", "ReduceSum", "ReduceMean"}
    | {"AveragePool", "GlobalAveragePool", "CumSum"}
)
_COMBINING = (_LINEAR - {"Neg"}) | operators.REDUCTIONS
_COMBINING |= {"Mul", "Div", "Max", "Min", "Clip", "Where", "Sqrt", "Pow"}
# A front end has any number of linear filters, and of layers that pool a spectrum into bands.
# More other layers than this make a network.
_MOST_FRONT_END_LAYERS = 4


def around_small_values(nodes: Sequence[ir.Node], facts: Facts) -> Iterator[ir.Node]:
    learned = functools.cache(lambda: _after_nonlinear_layers(nodes, facts))
    for node in nodes:
        value = _magnified_input(node, facts)
        if value is None or facts.dtype(value) != FLOAT or value in facts.constants:
            continue
        if not _has_safe_floor(value, facts):
            yield node
            yield from walk(_sources([value], facts), lambda each: _earlier(each, facts))
            if kind(node) in ("Log", "Pow"):
                yield from _front_end(value, learned(), facts)


def _magnified_input(node: ir.Node, facts: Facts) -> ir.Value | None:
    """Return the input of `node` in which a small error near 0 makes a large one in the result."""
    if kind(node) == "Div":
        return operand(node, 1)
    is_root = kind(node) == "Pow" and (facts.number(operand(node, 1)) or 0) < 1
    return operand(node) if is_root or kind(node) in ("Log", "Sqrt", "Reciprocal") else None


def _has_safe_floor(value: ir.Value, facts: Facts) -> bool:
    if abs(facts.number(value) or 0) >= _SAFE_FLOOR:  # Such as a scale that is read off a shape.
        return True
    while root := produced_by(value, "Sqrt"):
        value = operand(root)
    node = produced_by(value, "Add", "Max", "Clip")
    floors = operands(node)[:2] if node else []
    return any((facts.number(each) or 0) >= _SAFE_FLOOR for each in floors)


def _is_magnitude(node: ir.Node, facts: Facts) -> bool:
    if kind(node) == "Mul":
        return facts.original(operand(node)) is facts.original(operand(node, 1))
    return kind(node) in _MAGNITUDES or (
        kind(node) == "Pow" and facts.number(operand(node, 1)) == 2
    )


def _varying(values: Iterable[ir.Value], facts: Facts) -> list[ir.Value]:
    return [each for each in values if facts.dtype(each) == FLOAT and each not in facts.constants]


def _sources(values: Iterable[ir.Value], facts: Facts) -> list[ir.Node]:
    return [
        node
        for node in producers(_varying(values, facts))
        if kind(node) in _COMBINING | _MAGNITUDES or _pools_magnitudes(node, facts)
    ]


def _earlier(node: ir.Node, facts: Facts) -> list[ir.Node]:
    return [] if _is_magnitude(node, facts) else _sources(operands(node), facts)


def _pools_magnitudes(node: ir.Node, facts: Facts) -> bool:
    """Whether `node` is a layer on magnitudes alone, as a mel filter bank is."""
    return kind(node) in operators.MIXING and _reads_magnitudes(node, facts)


def _reads_magnitudes(node: ir.Node, facts: Facts) -> bool:
    def combined(value: ir.Value) -> list[ir.Value]:
        source = value.producer()
        is_passed = source and kind(source) in _COMBINING and not _is_magnitude(source, facts)
        return _varying(operands(source), facts) if source and is_passed else []

    leaves = (v for v in walk(_varying(operands(node), facts), combined) if not combined(v))
    return all((source := each.producer()) and _is_magnitude(source, facts) for each in leaves)


def _after_nonlinear_layers(nodes: Sequence[ir.Node], facts: Facts) -> set[ir.Node]:
    """Return the nodes that read a layer's result through a step that is not linear, or are one."""
    filtered: set[ir.Node] = set()
    bent: set[ir.Node] = set()
    for node in nodes:
        varying = _varying(operands(node), facts)
        earlier = producers(varying)
        is_filtered = not filtered.isdisjoint(earlier)
        if is_filtered or kind(node) in operators.MIXING:
            filtered.add(node)
        is_scaling = kind(node) in ("Mul", "Div", *operators.MIXING) and len(varying) == 1
        is_linear = kind(node) in _LINEAR or is_scaling
        if (is_filtered and not is_linear) or not bent.isdisjoint(earlier):
            bent.add(node)
    return bent


def _front_end(value: ir.Value, bent: Container[ir.Node], facts: Facts) -> list[ir.Node]:
    """Return all the nodes before `value`, if they only filter an input and take its spectrum."""

    def earlier(node: ir.Node) -> list[ir.Node]:
        return producers(_varying(operands(node), facts))

    found, layers = [], 0
    for node in walk(producers([value]), earlier):
        is_layer = kind(node) in operators.MIXING and node in bent
        layers += is_layer and not _pools_magnitudes(node, facts)
        is_known = record_of(node) is not UNKNOWN
        is_filter = kind(node) in _COMBINING | operators.MIXING | {"Abs"} or _rectifies(node, facts)
        if layers > _MOST_FRONT_END_LAYERS or (node in bent and is_known and not is_filter):
            return []
        found.append(node)
    return found if any(_is_magnitude(node, facts) for node in found) else []


def _rectifies(node: ir.Node, facts: Facts) -> bool:
    """Whether `node` only keeps magnitudes from falling below a floor, or changes their sign."""
    return kind(node) == "Neg" or (kind(node) == "Relu" and _reads_magnitudes(node, facts))
