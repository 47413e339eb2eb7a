"""The nodes that may be a gated delta rule, found from the Exp of its decay. It is a guess."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.facts.zero_padding import zero_padding
from onnx_sdpa_fuse.graph.queries import (
    data_results,
    data_sources,
    element_inputs,
    inputs_with_role,
    kind,
    operand,
    produced_by,
    producers,
    readers,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, INDEX_TYPES, stored_array
from onnx_sdpa_fuse.graph.walk import walk

LARGEST_TENSOR = 2**22  # Elements of one head, or of a constant.
_COPIES = operators.REARRANGING | operators.CASTS | {"Gather", "Slice"}
_PRODUCTS = frozenset({"Mul", "MatMul", "Einsum"})
_CONTRACTIONS = frozenset({"MatMul", "Einsum", "ReduceSum"})
_ASSEMBLING = frozenset({"Concat", "ScatterND", "ScatterElements"})
_ENDS = _CONTRACTIONS | _ASSEMBLING | {"Add", "Sub"}
_MASKING = frozenset({"Where", "Trilu"})
_STEPS = _COPIES | _PRODUCTS | _ENDS | _MASKING | {"Split", "Expand", "CumSum", "Neg", "Exp"}
_SPREADING = _COPIES | {"Expand", "Trilu"}


@dataclass(frozen=True)
class Region:
    nodes: Sequence[ir.Node]  # In running order.
    decay: ir.Value  # Its logarithm.
    others: Sequence[ir.Value]  # The other inputs, whose roles the proof finds.
    results: Sequence[ir.Value]  # Those that anything else reads.
    subtracts: bool  # Whether it subtracts a sum of products, as the delta rule's correction does.

    @property
    def inputs(self) -> list[ir.Value]:
        return [self.decay, *self.others]


def varying_inputs(node: ir.Node, facts: Facts) -> list[ir.Value]:
    """Return the float operands of `node` that are neither constants nor made from those."""
    values = inputs_with_role(node, "data", "weights", "updates")
    floats = (each for each in values if (facts.dtype(each) or FLOAT).is_floating_point())
    return [each for each in floats if not _is_fixed(each, facts)]


def _origin(value: ir.Value, through: Container[str] = _COPIES) -> ir.Value:
    while sources := data_sources(value, through):
        value = sources[0]
    return value


def _is_fixed(value: ir.Value, facts: Facts) -> bool:
    origin = _origin(value, _SPREADING)
    return origin in facts.constants or bool(produced_by(origin, "ConstantOfShape", "EyeLike"))


def _is_learned(value: ir.Value, facts: Facts) -> bool:
    """The rule has no constants but masks, zeros and the identity matrix."""
    origin = _origin(value, _SPREADING)
    if origin not in facts.constants or facts.dtype(origin) in INDEX_TYPES:
        return False
    if kind(origin.producer()) not in ("", "Constant"):
        return kind(origin.producer()) == "DequantizeLinear"
    array = stored_array(origin, LARGEST_TENSOR)
    return array is None or not np.isin(array.astype(np.float32), (0, 1, -1, -np.inf)).all()


def pad_behind(value: ir.Value, facts: Facts) -> tuple[ir.Node, float] | None:
    """Return the Pad that gives `value`, and the number by which it is multiplied since."""
    source, factor = value, 1.0
    if produced_by(value, "Mul", "Div"):
        traced = trace(value, facts, scales=True)
        if len(traced.passed) == 2 and traced.view == facts.view(traced.passed[0]):
            source, factor = traced.passed[0], traced.factor
    pad = produced_by(source, "Pad")
    return (pad, factor) if pad and zero_padding(pad, facts) != {} else None


def decay_behind(value: ir.Value, facts: Facts) -> ir.Value:
    """Return the value of which `value` holds running sums, or differences of those."""
    while (node := value.producer()) is not None:
        inputs = varying_inputs(node, facts)
        if kind(node) in _COPIES | _MASKING | {"CumSum"} and len(inputs) == 1:
            value = inputs[0]
        elif kind(node) == "Sub" and len(inputs) == 2 and len(set(map(_origin, inputs))) == 1:
            value = _origin(inputs[0])
        else:
            break
    return value


def region_after(decay: ir.Value, order: Sequence[ir.Node], facts: Facts) -> Region | None:
    """Return None unless `decay` enters a sum of products. `order` holds the graph's nodes.

    Raises `UnprovenError` where shapes are unknown.
    """
    following = set(_following(decay, order, facts))

    def earlier(node: ir.Node) -> list[ir.Node]:
        return [each for each in producers(varying_inputs(node, facts)) if each in following]

    nodes = set(walk((node for node in following if kind(node) in _ENDS), earlier))
    sums = [node for node in nodes if kind(node) in _CONTRACTIONS]
    if not sums:
        return None
    later = walk(sums, lambda node: [each for each in node.successors() if each in nodes])
    subtracts = any(kind(node) in ("Sub", "Neg") for node in later)
    _take_in_measured(nodes, [node for node in order if node in following], facts)
    others = _take_in_operands(nodes, decay, facts)
    decay, *others = (_last_shared_copy(each, nodes, facts) for each in (decay, *others))
    ordered = [node for node in order if node in nodes]
    if pad_behind(decay, facts):
        ordered += _cuts_after(nodes)
        nodes.update(ordered)
    results = [each for node in ordered for each in node.outputs if _leaves(each, nodes, facts)]
    return Region(ordered, decay, others, results, subtracts)


def _following(decay: ir.Value, order: Sequence[ir.Node], facts: Facts) -> Iterator[ir.Node]:
    """Yield the sums, products and copies that `decay` enters, up to any other kind of step."""
    inside, beyond, waiting = {decay}, set[ir.Value](), set(readers(decay))
    for node in order:
        if not waiting:
            return
        is_beyond = bool(beyond) and not beyond.isdisjoint(element_inputs(node))
        if node in waiting and not is_beyond and _is_step(node, inside, facts):
            yield node
            inside.update(node.outputs)
            waiting.update(reader for each in node.outputs for reader in readers(each))
        elif is_beyond or node in waiting:
            beyond.update(node.outputs)
        waiting.discard(node)


def _is_step(node: ir.Node, inside: Container[ir.Value], facts: Facts) -> bool:
    if kind(node) not in _STEPS or not facts.is_live(node):
        return False
    inputs = varying_inputs(node, facts)
    is_square = kind(node) == "Mul" and node.inputs[0] is node.inputs[1]  # A norm begins.
    is_mixed = kind(node) in _ASSEMBLING and not all(each in inside for each in inputs)
    fixed = (each for each in inputs_with_role(node, "data", "weights") if each not in inputs)
    return not (is_square or is_mixed or any(_is_learned(each, facts) for each in fixed))


def _take_in_measured(nodes: set[ir.Node], following: Sequence[ir.Node], facts: Facts) -> None:
    """Add to `nodes` the copies of their results of which nothing reads more than the shape."""
    measured: set[ir.Node] = set()
    for node in reversed(following):
        if kind(node) in _COPIES and not _leaves(node.outputs[0], measured, facts):
            measured.add(node)
    for node in following:
        if node in measured and operand(node).producer() in nodes:
            nodes.add(node)


def _take_in_operands(nodes: set[ir.Node], decay: ir.Value, facts: Facts) -> list[ir.Value]:
    """Add to `nodes` the copies and the products of their inputs, and return the inputs left.

    A product belongs to the rule if one of its factors enters the rule elsewhere, as in `k * beta`.
    """

    def take_in_copies(value: ir.Value) -> ir.Value:
        while sources := data_sources(value, _COPIES):
            nodes.update(producers([value]))
            value = sources[0]
        return value

    read = {each for node in nodes for each in varying_inputs(node, facts)}
    outer = [each for each in read if each.producer() not in nodes]
    inputs = set(map(take_in_copies, outer)) - {decay}
    while product := next((e for e in inputs if _shares_a_factor(e, inputs, facts)), None):
        (node,) = producers([product])
        nodes.add(node)
        inputs |= set(map(take_in_copies, varying_inputs(node, facts)))
        inputs -= {product, decay}
    return sorted(inputs, key=lambda each: str(each.name))


def _shares_a_factor(value: ir.Value, inputs: set[ir.Value], facts: Facts) -> bool:
    node = produced_by(value, *_PRODUCTS)
    factors = [_origin(each) for each in varying_inputs(node, facts)] if node else []
    is_norm = any(produced_by(each, "Reciprocal", "Pow") for each in factors)
    return len(factors) == 2 and not is_norm and not inputs.isdisjoint(factors)


def _last_shared_copy(value: ir.Value, nodes: set[ir.Node], facts: Facts) -> ir.Value:
    """Take from `nodes` the copies that all uses of an input share, and return the last one."""
    while not pad_behind(value, facts):
        users = [node for node in readers(value) if node in nodes]
        if len(users) != 1 or kind(users[0]) not in _COPIES:
            break
        copy = users[0].outputs[0]
        is_known = facts.has_shape(value) and facts.has_shape(copy)
        if not is_known or facts.shape(copy)[:1] != facts.shape(value)[:1]:
            break  # The batch should keep an axis of its own.
        nodes.remove(users[0])
        value = copy
    return value


def _cuts_after(nodes: set[ir.Node]) -> list[ir.Node]:
    """Return, in order, the nodes up to the Slice that takes the padded tokens off again."""

    def outer(value: ir.Value, kinds: Container[str]) -> list[ir.Value]:
        return [each for each in data_results(value, kinds) if each.producer() not in nodes]

    results = [each for node in nodes for each in node.outputs]
    laid_out = walk(results, lambda each: outer(each, operators.REARRANGING))
    cuts = producers(cut for each in laid_out for cut in outer(each, ["Slice"]))
    if len(cuts) != 1:
        return []
    way = walk(cuts, lambda node: [] if node in nodes else producers([operand(node)]))
    return [node for node in way if node not in nodes][::-1]


def _leaves(value: ir.Value, nodes: Container[ir.Node], facts: Facts) -> bool:
    is_read = any(node not in nodes and facts.is_live(node) for node in readers(value))
    return is_read or value.is_graph_output()
