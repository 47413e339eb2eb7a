"""Respell a decoder's position bias as a lookup by distance, which a shared cache can serve.

    Softmax(scores + where(visible, buckets, lowest))
    -> Softmax(scores + where(visible, 0, lowest) + table[head, query - key])

That leaves a plain mask, and ALiBi no longer grows with the position, so it fits float16.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bands import hides
from onnx_sdpa_fuse.facts.bias import Add, Scale, note_lookup_by_distance
from onnx_sdpa_fuse.facts.elements import Elements
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind, label, only_describes, operand, operands, readers
from onnx_sdpa_fuse.graph.refusals import Refusal, blaming
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT64
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.cache.columns import lookup_of
from onnx_sdpa_fuse.passes.cache.distances import ByDistance, Distances
from onnx_sdpa_fuse.passes.cache.premises import mask_input, refusing_the_model, with_premises
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.symbolic.cases import OTHER
from onnx_sdpa_fuse.symbolic.indices import base_index, broadcast_index
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import Copy, View
from onnx_sdpa_fuse.tokens.region import Use

# A key this far below the query's own has no weight. Lower numbers would be taken for a mask.
_LARGEST_BIAS = 8192
_MOST_DEPTH = 24
_PASSING = operators.REARRANGING | {"Expand", "Slice"}


class _Term(NamedTuple):
    value: ir.Value
    by_distance: ByDistance


def respell_position_biases(analyses: Analyses) -> Proposal:
    if not any(map(_may_have_one, analyses.blocks)):
        return Proposal()
    with refusing_the_model():
        analyses, assumed = with_premises(analyses)
        finder = _Finder(analyses)
        found = {block: finder.terms(block) for block in filter(_may_have_one, analyses.blocks)}
        found = {block: terms for block, terms in found.items() if terms}
        uses = _uses_to_zero(found, analyses)

    def emit(edit: Edit) -> None:
        builder, facts = edit.builder(analyses.model.graph), analyses.main_facts
        for node, index in uses:
            term = operand(node, index)
            zeros = builder.filled(facts.shape(term), 0, facts.dtype(term) or FLOAT)
            edit.replace_input(node, index, zeros)
        for block, terms in found.items():
            scores = operand(block.node)
            bias = _looked_up(builder, block, _total(terms), facts.dtype(scores) or FLOAT)
            edit.replace_input(block.node, 0, builder.op("Add", scores, bias))

    return Proposal(assumed, emit) if found else Proposal()


def _may_have_one(block: Block) -> bool:
    is_written_out = block.cache is not None and bool(block.path) and not lookup_of(block)
    return is_written_out and (block.mask.band is None or bool(block.position_bias))


class _Finder:
    """Splits what is added to the scores into masks, and terms by distance."""

    def __init__(self, analyses: Analyses) -> None:
        self._analyses, self._facts = analyses, analyses.main_facts
        self._elements = Elements(self._facts, reads_inputs=True)
        self._readers: dict[Shape, Distances] = {}

    def terms(self, block: Block) -> list[_Term]:
        found: list[_Term] = []
        with blaming(block.node):
            for position, step in enumerate(block.bias):
                if not isinstance(step, Add):
                    continue
                reader = self._reader(block)
                for value, index in self._summands(
                    reader, *self._start(step.term.view, reader.index)
                ):
                    table, mask = reader.by_distance(value, index)
                    factor = step.sign * _later_factor(block, position)
                    found.append(_Term(value, ByDistance(table * factor, mask)))
            if found:
                _check_takes_a_term(block, found, self._analyses)
        return found

    def _reader(self, block: Block) -> Distances:
        if block.shape not in self._readers:
            mask, capacity = mask_input(self._analyses, block), self._analyses.options.shared_cache
            marks_real_tokens = mask is not None and self._analyses.interface.masks[mask].real == 1
            mask = mask if marks_real_tokens else None
            self._readers[block.shape] = Distances(block, self._facts, mask, capacity or 0)
        return self._readers[block.shape]

    def _start(self, view: View, index: Shape) -> tuple[ir.Value, Shape]:
        index = base_index(view, index)
        if isinstance(view.base, Copy):
            return self._start(view.base.view, broadcast_index(index, view.base.view.shape))
        if not isinstance(view.base, ir.Value):
            raise UnprovenError("its bias is cut from another tensor")
        return view.base, index

    def _summands(
        self, reader: Distances, value: ir.Value, index: Shape, depth: int = 0
    ) -> Iterator[tuple[ir.Value, Shape]]:
        """Yield the elements that one of `value` is the sum of at a visible key, besides masks."""
        facts, node = self._facts, value.producer()
        if depth > _MOST_DEPTH:
            raise UnprovenError("its bias is a sum of too many terms")
        if self._is_a_mask(value, index):
            return
        if node is not None and kind(node) in _PASSING and operand(node) not in facts.constants:
            yield from self._summands(reader, *reader.source_of(node, index), depth + 1)
        elif node is not None and (parts := _summed_inputs(node, self._elements)):
            for part in parts:
                inner = broadcast_index(index, facts.shape(part))
                yield from self._summands(reader, part, inner, depth + 1)
        else:
            yield value, index

    def _is_a_mask(self, value: ir.Value, index: Shape) -> bool:
        cases = (e for e in self._elements.at(value, index) if OTHER not in e.answers.values())
        return all(each.leaf == 0 or hides(each.leaf) for each in cases)


def _summed_inputs(node: ir.Node, elements: Elements) -> list[ir.Value]:
    """Return the inputs that `node` is the sum of, wherever it hides no key."""
    if kind(node) == "Where":
        shown = [each for each in operands(node)[1:] if not hides(elements.uniform(each))]
        return shown if len(shown) == 1 else []
    return operands(node) if kind(node) == "Add" else []


def _later_factor(block: Block, position: int) -> float:
    factor = 1.0
    for step in (each for each in block.bias[position:] if isinstance(each, Scale)):
        if not isinstance(step.factor, float):
            raise UnprovenError("its position bias is scaled by what only the run knows")
        factor *= 1 / step.factor if step.divides else step.factor
    return factor


def _check_takes_a_term(block: Block, terms: list[_Term], analyses: Analyses) -> None:
    facts, first = analyses.main_facts, block.path[0]
    query = trace(operand(first), facts, scales=True, casts=True, cuts="useful").view
    keeps_the_axes = query == block.query.view and "Transpose" not in map(kind, block.path)
    is_unmistakable = block.batch != block.heads or keeps_the_axes
    if facts.shape(operand(block.node)) != block.shape or not is_unmistakable:
        raise UnprovenError("it has a position bias, and its scores do not lie by batch and head")
    if len({each.by_distance.counted_mask for each in terms}) > 1:
        raise UnprovenError("its position biases count padding in different ways")
    if max(abs(_total(terms).table[:, 0]).max(), _total(terms).table.max()) > _LARGEST_BIAS / 2:
        raise UnprovenError("its position bias is as large as a mask")


def _uses_to_zero(found: Mapping[Block, list[_Term]], analyses: Analyses) -> list[Use]:
    """Return where the terms are read. Only these blocks may notice that they are gone."""
    facts, elements = analyses.main_facts, Elements(analyses.main_facts)
    terms = {facts.original(each.value) for terms in found.values() for each in terms}
    sums = {node for block in found for node in block.path if kind(node) in ("Add", "Sub")}
    uses = [
        (node, index)
        for node in analyses.model.graph
        for index, value in enumerate(node.inputs)
        if value and facts.original(value) in terms and not only_describes(node, value)
    ]

    def is_an_end(node: ir.Node) -> bool:
        is_comparison = kind(node) in operators.COMPARISONS
        return node in sums or (
            is_comparison and any(hides(elements.uniform(e)) for e in operands(node))
        )

    def changed(value: ir.Value) -> Iterator[ir.Value]:
        for node in itertools.filterfalse(is_an_end, filter(facts.is_live, readers(value))):
            passes_on = kind(node) in _PASSING or value in _summed_inputs(node, elements)
            if not passes_on or node.outputs[0].is_graph_output():
                raise Refusal(node, f"{label(node)} reads the position bias too.")
            yield node.outputs[0]

    list(walk((operand(*use) for use in uses), changed))
    return uses


def _total(terms: list[_Term]) -> ByDistance:
    table = functools.reduce(np.add, (each.by_distance.table for each in terms))
    return ByDistance(np.maximum(table, -_LARGEST_BIAS), terms[0].by_distance.counted_mask)


def _looked_up(builder: Builder, block: Block, bias: ByDistance, dtype: ir.DataType) -> ir.Value:
    """Return [batch or 1, heads, queries, keys]."""
    if bias.counted_mask is None:
        places = builder.op("Reshape", builder.range(block.keys), builder.shape((1, -1)))
    else:
        real = builder.cast(bias.counted_mask, INT64)
        places = builder.op("CumSum", real, builder.scalar(1), exclusive=1)
    own = builder.slice(places, 1, block.past, block.keys)
    distances = builder.op(
        "Sub",
        builder.op("Reshape", own, builder.shape((0, -1, 1))),
        builder.op("Reshape", places, builder.shape((0, 1, -1))),
    )
    # Keys that the mask hides, and runs that the cache will not take, stay within the table.
    limits = (builder.constant(each, INT64) for each in (0, bias.table.shape[1] - 1))
    distances = builder.op("Min", builder.op("Max", distances, next(limits)), next(limits))
    lookup = builder.op("Gather", builder.constant(bias.table, dtype), distances, axis=1)
    note_lookup_by_distance(lookup, counts_padding=bias.counted_mask is None)
    rows = 1 if bias.counted_mask is None else block.batch
    by_head = View.of(lookup, (block.heads, rows, block.queries, block.keys))
    return builder.view(by_head.transpose((1, 0, 2, 3)))
