"""Rotary tables with a row for each slot of the cache, in place of one for each new token.

The nodes that compute cosines and sines from the positions are copied, and given the positions
0, 1, 2, ... for the whole capacity. onnxruntime then folds them as it loads the model.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block, Rotary
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.copies import Copier
from onnx_sdpa_fuse.graph.queries import graph_of, operand, operands, producers, role_of
from onnx_sdpa_fuse.graph.tensors import INT64, Array
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import base_value
from onnx_sdpa_fuse.tokens.layout import Tokens, TokenStrides
from onnx_sdpa_fuse.tokens.region import token_results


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

    def earlier(node: ir.Node) -> list[ir.Node]:
        inputs = (each for each in operands(node) if each not in facts.constants)
        return producers(each for each in inputs if not facts.is_size(each))

    tables = [base_value(each) for each in block.rotary.tables]
    needed = set(walk(producers(tables), earlier))
    nodes = [node for node in graph_of(block.node) if node in needed]
    constants: dict[ir.Value, Array] = {positions: np.tile(np.arange(capacity), (rows, 1))}
    try:
        _check_is_by_token(nodes, positions, tables, tokens, facts, assumed)
        for value in {each for node in nodes for each in operands(node)} - facts.constants:
            if value is not positions and value.producer() not in needed:
                constants[value] = _assumed_elements(value, assumed, facts)
    except UnprovenError:
        return None
    return SlotTables(nodes, constants)


def _check_is_by_token(
    nodes: list[ir.Node],
    positions: ir.Value,
    tables: list[ir.Value],
    tokens: Tokens,
    facts: Facts,
    assumed: Mapping[Size, Size],
) -> None:
    strides = {positions: TokenStrides(0 if tokens.batch == 1 else tokens.length, 1)}
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is None or value not in strides:
                continue
            for result in token_results(node):
                strides[result] = tokens.after(node, index, strides[value], result, facts)
            if role_of(node, index) == "indices":
                rows = sizes.assuming(facts.shape(operand(node))[facts.axis(node)], assumed)
                if not sizes.at_most(assumed[tokens.length], rows):
                    raise UnprovenError("its table is shorter than the cache")
    widths = (facts.shape(each)[-1] for each in tables)
    by_token = [TokenStrides(0 if tokens.batch == 1 else tokens.length * w, w) for w in widths]
    if [strides.get(each) for each in tables] != by_token:
        raise UnprovenError("its tables do not have a row for each token")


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
    builder: Builder, found: SlotTables, rotary: Rotary, facts: Facts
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
    return tuple(copier[base_value(each)] for each in rotary.tables)
