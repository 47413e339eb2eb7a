"""Build masks on a device that leaves int64, and some nodes on booleans, to the host.

Exporters spread a mask over all queries and keys first, and then compute with it. Here the work
comes first, so the host sees one number for each token:

    1 - Cast(Expand(mask))              becomes    Expand(1 - Cast(mask))
    LessOrEqual(keys, queries)          becomes    the same in int32
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Add, Select
from onnx_sdpa_fuse.facts.elements import Elements
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    data_sources,
    element_sources,
    graph_of,
    kind,
    operand,
    operands,
    readers,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT32, INT64
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal, fold_shape_readers
from onnx_sdpa_fuse.symbolic import cases, sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import base_value

_ELEMENTWISE = operators.BROADCASTING | {"Cast", "Not", "Neg", "Abs"}
_MOST_DEPTH = 64
# No block has 2²⁶ tokens, so int32 holds a sum of this many positions and lengths, and a number.
_MOST_SUMMANDS, _LARGEST_NUMBER = 16, 2**29


class _Term(NamedTuple):
    """A value, up to broadcasting."""

    shape: Shape
    emit: Callable[[Builder], ir.Value]
    is_new: bool  # Whether it is computed in another way than before.


def build_masks_on_device(analyses: Analyses) -> Proposal:
    if analyses.backend.device.provider.has_int64:
        return Proposal()
    planners = {graph: _Planner(facts) for graph, facts in analyses.facts.items()}
    masks = dict.fromkeys(each for each in _mask_values(analyses) if each.producer())

    def is_inner(reader: ir.Node) -> bool:
        return kind(reader) in _ELEMENTWISE and reader.outputs[0] in masks

    values = [
        e for e in masks if kind(e.producer()) == "Slice" or not all(map(is_inner, readers(e)))
    ]
    terms = {value: term for value in values if (term := planners[graph_of(value)].result(value))}

    def emit(edit: Edit) -> None:
        passed = (value for planner in planners.values() for value in planner.passed)
        fold_shape_readers(edit, analyses, [each for each in passed if each not in terms])
        for value, term in terms.items():
            shape = analyses.facts[graph_of(value)].shape(value)
            edit.replace(value, _expanded(edit.builder(graph_of(value)), term, shape))

    return Proposal(emit=emit if terms else None, only_prepares=True)


def _mask_values(analyses: Analyses) -> list[ir.Value]:
    """Return what the biases are computed from, back to the last product."""
    steps = [step for block in analyses.blocks for step in block.bias]
    tensors = [each.term for each in steps if isinstance(each, Add)]
    tensors += [each.condition for each in steps if isinstance(each, Select)]

    def earlier(value: ir.Value) -> list[ir.Value]:
        return [] if kind(value.producer()) in operators.MIXING else element_sources(value)

    return list(walk((base_value(each.view) for each in tensors), earlier))


def _expanded(builder: Builder, term: _Term, shape: Shape) -> ir.Value:
    if term.shape == shape:
        return term.emit(builder)
    own = (*[1] * (len(shape) - len(term.shape)), *term.shape)
    counts = tuple(1 if a == b else b for a, b in zip(own, shape, strict=True))
    return builder.op("Expand", term.emit(builder), builder.shape(counts))


class _Planner:
    """Finds the cheapest way to compute the values of one graph."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._elements = facts, Elements(facts)
        self._terms: dict[ir.Value, _Term] = {}
        self.passed: list[ir.Value] = []  # The values that new terms do without.

    def result(self, value: ir.Value) -> _Term | None:
        """Return a new term for `value`, if the nodes that lead up to it gain."""
        facts, node = self._facts, value.producer()
        assert node is not None
        if not self._has_own_shape(value) or value in facts.constants or facts.is_size(value):
            return None
        if kind(node) == "Slice" and facts.dtype(value) == BOOL:
            sources = walk([value], lambda each: data_sources(each, operators.CUTS))
            return self._sliced_as_floats(node) if facts.constants.isdisjoint(sources) else None
        if kind(node) not in _ELEMENTWISE or facts.dtype(value) == INT64:
            return None
        try:
            term = self._term(value, 0)
        except UnprovenError:
            return None
        return term if term.is_new else None

    def _has_own_shape(self, value: ir.Value) -> bool:
        """Whether its shape can be spelled out without asking the value itself."""
        if not self._facts.has_shape(value):
            return False
        symbols = (each for size in self._facts.shape(value) for each in sizes.symbols(size))
        return all(each.source is not value for each in symbols)

    def _sliced_as_floats(self, node: ir.Node) -> _Term:
        """The host would fetch a computed mask to cut it. A stored one is there already."""

        def emit(builder: Builder) -> ir.Value:
            numbers = builder.cast(operand(node), FLOAT)
            return builder.cast(builder.op("Slice", numbers, *node.inputs[1:]), BOOL)

        return _Term(self._facts.shape(node.outputs[0]), emit, True)

    def _term(self, value: ir.Value, depth: int) -> _Term:
        if value not in self._terms:
            term = self._terms[value] = self._new_term(value, depth)
            self.passed += [value] if term.is_new else []
        return self._terms[value]

    def _new_term(self, value: ir.Value, depth: int) -> _Term:
        facts, node = self._facts, value.producer()
        shape, dtype = facts.shape(value), facts.dtype(value)
        same = _Term(shape, lambda builder: value, False)
        if node is None or dtype is None or value in facts.constants or depth > _MOST_DEPTH:
            return same
        number = self._elements.uniform(value)
        if number is not None and (dtype != INT64 or abs(number) < _LARGEST_NUMBER):
            return _Term((), lambda builder: builder.constant(number, dtype), True)
        if kind(node) == "Expand":
            term = self._term(operand(node), depth + 1)._replace(is_new=True)
        elif kind(node) in _ELEMENTWISE:
            term = self._combined(node, [self._term(each, depth + 1) for each in operands(node)])
        else:
            return same
        # A size that only the run may spread would cost the proofs about the mask.
        is_spread = all(a in (1, b) for a, b in zip(term.shape[::-1], shape[::-1], strict=False))
        return term if term.is_new and is_spread else same

    def _combined(self, node: ir.Node, parts: list[_Term]) -> _Term:
        shape = sizes.broadcast_shapes(*(each.shape for each in parts))
        count = sizes.product(shape)
        grows = all(sizes.product(each.shape) != count for each in parts)
        is_narrowed = (
            kind(node) in operators.COMPARISONS
            and grows
            and all(map(self._is_position, operands(node)))
        )
        is_or = kind(node) == "Or"

        def emit(builder: Builder) -> ir.Value:
            inputs = [each.emit(builder) for each in parts]
            if is_or:
                return builder.op("Not", builder.op("And", *(builder.op("Not", e) for e in inputs)))
            if is_narrowed:
                inputs = [builder.cast(each, INT32) for each in inputs]
            return builder.op(node.op_type, *inputs, **settings_of(node))

        is_new = is_narrowed or is_or or any(each.is_new for each in parts)
        return _Term(shape, functools.cache(emit), is_new)

    def _is_position(self, value: ir.Value) -> bool:
        """Whether each element is an int64 that is proven to be a short sum of places and sizes."""
        if self._facts.dtype(value) != INT64:
            return False
        found = self._elements.at(value, self._elements.anywhere(value))
        return all(_is_short_sum(cases.exact(each.leaf)) for each in found)


def _is_short_sum(size: sizes.Size | None) -> bool:
    if size is None or any(each.is_element for each in sizes.symbols(size)):
        return False
    terms = dict(sizes.terms(size))
    is_small = abs(terms.pop((), 0)) < _LARGEST_NUMBER
    is_linear = all(len(monomial) == 1 for monomial in terms)
    return is_small and is_linear and sum(map(abs, terms.values())) <= _MOST_SUMMANDS
