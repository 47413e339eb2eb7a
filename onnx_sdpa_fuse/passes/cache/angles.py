"""Rotary tables with a row for each slot of the cache, in place of one for each new token.

The nodes that compute cosines and sines from the positions are copied, and given the positions
0, 1, 2, ... for the whole capacity. onnxruntime then folds them as it loads the model.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.copies import Copier
from onnx_sdpa_fuse.graph.queries import (
    ancestors,
    graph_of,
    inputs_with_role,
    kind,
    operand,
    operands,
    producers,
)
from onnx_sdpa_fuse.graph.tensors import INT64, Array
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Polynomial, Size
from onnx_sdpa_fuse.symbolic.views import base_value
from onnx_sdpa_fuse.tokens.layout import Tokens, TokenStrides
from onnx_sdpa_fuse.tokens.region import token_results

# The inputs through which a size only shapes a tensor, or ends a table.
_SHAPING = {("Reshape", 1), ("Expand", 1), ("Tile", 1), ("Slice", 2)}
_KEEPING = operators.CASTS | operators.RESHAPES


class SlotTables(NamedTuple):
    nodes: list[ir.Node]  # From the positions to the tables, in their order.
    constants: dict[ir.Value, Array]  # What the copies read in place of positions and sizes.


def slot_tables(
    block: Block, positions: ir.Value, facts: Facts, capacity: int
) -> SlotTables | None:
    """Return None unless each token's angles depend on its own position, and on nothing else."""
    assert block.rotary is not None
    tokens = Tokens(block.batch, block.queries)
    if facts.shape(positions) != (tokens.batch, tokens.length) or isinstance(tokens.length, int):
        return None
    rows = tokens.batch if isinstance(tokens.batch, int) else 1
    assumed: dict[Size, Size] = {tokens.length: capacity, tokens.batch: rows, block.past: 0}
    tables = [base_value(each) for each in block.rotary.tables]
    start = {positions: TokenStrides(0 if tokens.batch == 1 else tokens.length, 1)}
    given = {positions: np.tile(np.arange(capacity), (rows, 1))}
    try:
        found, strides = for_each_slot(tables, start, given, tokens, assumed, facts)
        _check_has_a_row_for_each_token(tables, strides, tokens, facts)
    except UnprovenError:
        return None
    return found


def for_each_slot(
    values: Sequence[ir.Value],
    start: Mapping[ir.Value, TokenStrides],
    given: Mapping[ir.Value, Array],
    tokens: Tokens,
    assumed: Mapping[Size, Size],
    facts: Facts,
) -> tuple[SlotTables, dict[ir.Value, TokenStrides]]:
    """Prove that `values` follow token by token from those in `start`, and from nothing else.

    Returns what computes them at the `assumed` sizes, and where their tokens lie. Those of `start`
    that are not `given` are computed at these sizes too.
    """

    def earlier(node: ir.Node) -> list[ir.Node]:
        inputs = (each for each in operands(node) if each not in facts.constants)
        return producers(each for each in inputs if not facts.is_size(each))

    needed = set(walk(producers(values), earlier))
    nodes = [node for node in graph_of(values[0]) if node in needed]
    strides, constants = dict(start), dict(given)
    before = ancestors(start)
    for node in (each for each in nodes if each not in before):
        for index, value in enumerate(node.inputs):
            for result in token_results(node) if value and value in strides else ():
                strides[result] = tokens.after(
                    node, index, strides[operand(node, index)], result, facts
                )
        _check_ignores_lengths(node, strides, facts)
        _check_stays_in_its_table(node, start, assumed[tokens.length], assumed, facts)
    for value in {each for node in nodes for each in operands(node)} - facts.constants:
        if value not in given and value.producer() not in needed:
            constants[value] = _assumed_elements(value, assumed, facts)
    return SlotTables(nodes, constants), strides


def _check_has_a_row_for_each_token(
    tables: list[ir.Value], strides: Mapping[ir.Value, TokenStrides], tokens: Tokens, facts: Facts
) -> None:
    widths = (facts.shape(each)[-1] for each in tables)
    by_token = [TokenStrides(0 if tokens.batch == 1 else tokens.length * w, w) for w in widths]
    if [strides.get(each) for each in tables] != by_token:
        raise UnprovenError("its tables do not have a row for each token")


def _check_ignores_lengths(node: ir.Node, by_token: Container[ir.Value], facts: Facts) -> None:
    """The copies see other sizes. So a size may shape a tensor or end a table, and no more."""
    for index, value in enumerate(node.inputs):
        if value is None or value in by_token or value in facts.constants:
            continue
        if facts.is_size(value):
            is_harmless = (kind(node), index) in _SHAPING or _are_fixed(facts.data(value).flat)
        else:  # Its first axis may be the batch, or the rows of a table that was cut short.
            first, *others = facts.shape(value) or (1,)
            is_read_by_row = (kind(node), index) == ("Gather", 0) or kind(node) in _KEEPING
            is_batch = first == facts.shape(node.outputs[0])[0] and kind(node) == "MatMul"
            is_harmless = is_read_by_row or _are_fixed(others if is_batch else (first, *others))
        if not is_harmless:
            raise UnprovenError("its angles depend on the length of the run, or of the past")


def _are_fixed(numbers: Iterable[object]) -> bool:
    return not any(isinstance(each, Polynomial) for each in numbers)


def _check_stays_in_its_table(
    node: ir.Node,
    positions: Container[ir.Value],
    capacity: Size,
    assumed: Mapping[Size, Size],
    facts: Facts,
) -> None:
    for indices in inputs_with_role(node, "indices"):
        if indices in facts.constants:
            continue
        rows = sizes.assuming(facts.shape(operand(node))[facts.axis(node)], assumed)
        is_direct = base_value(trace(indices, facts).view) in positions
        if not (is_direct and sizes.at_most(capacity, rows)):
            raise UnprovenError("its table may be shorter than the cache")


def _assumed_elements(value: ir.Value, assumed: Mapping[Size, Size], facts: Facts) -> Array:
    if not facts.is_size(value):
        raise UnprovenError("its angles depend on more than the positions")
    data = facts.data(value)
    if data.dtype != object:
        return data
    elements = [sizes.assuming(each, assumed) for each in data.flat]
    if not all(isinstance(each, int) for each in elements):
        raise UnprovenError("its angles depend on other sizes")
    return np.reshape(np.array(elements, np.int64), data.shape)


def emit_slot_tables(
    builder: Builder, found: SlotTables, values: Iterable[ir.Value], facts: Facts
) -> tuple[ir.Value, ...]:
    aliases = {
        value: builder.constant(content, facts.dtype(value) or INT64)
        for value, content in found.constants.items()
    }
    copier = Copier(lambda name: builder.names("by_slot"), aliases)
    copies = copier.nodes(found.nodes)
    for value in (each for node in copies for each in node.outputs):
        value.shape = None
    builder.nodes += copies
    return tuple(copier[each] for each in values)
