"""Give a decoder that counts its positions from the length of its past an input for them.

onnxruntime-genai pads a batch on the right, and each row goes on from its own length. It tells
that only through such an input.
"""

from collections.abc import Container, Iterator, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.sources import operand_values
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import element_inputs, element_sources, kind, label, operand
from onnx_sdpa_fuse.graph.tensors import INT64
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.interface.buffers import POSITION_IDS
from onnx_sdpa_fuse.passes.cache.angles import emit_slot_tables, for_each_slot
from onnx_sdpa_fuse.passes.cache.proof import decoder_of
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens.layout import Tokens, TokenStrides
from onnx_sdpa_fuse.tokens.region import Use


def add_position_input(analyses: Analyses) -> Proposal:
    """Raises `UnprovenError` unless all that counts on from the past can read the new input."""
    decoder, _ = decoder_of(analyses)
    facts, tokens, readers = decoder.analyses.main_facts, decoder.tokens, decoder.past_readers
    assert decoder.mask is not None
    mask = base_value(decoder.mask.tensor.view)
    for value in readers.positions:
        if value not in readers.by_column and mask not in walk([value], element_sources):
            raise UnprovenError("its positions cannot be counted for each row")
    blocks = [plan.block for plan in decoder.plans]
    uses = list(_uses_beside_tokens(blocks, readers.by_column, facts))
    values = list(dict.fromkeys(operand(*use) for use in uses))
    start = {each: _strides(each, tokens, facts) for each in readers.by_column}
    assumed: dict[Size, Size] = {tokens.length: decoder.capacity, blocks[0].past: 0}
    one_row = Tokens(1, tokens.length)
    found = for_each_slot(values, start, {}, one_row, assumed, facts)[0] if values else None
    axes = {use: _token_axis(use, tokens, facts) for use in uses}

    def emit(edit: Edit) -> None:
        graph = analyses.model.graph
        positions = ir.val(
            POSITION_IDS, mask.dtype or INT64, ir.Shape([(mask.shape or [None])[0], None])
        )
        graph.inputs.append(positions)
        builder = edit.builder(graph)
        by_row = builder.op("Reshape", positions, builder.shape((tokens.batch, tokens.length)))
        tables = emit_slot_tables(builder, found, values, facts) if found else ()
        for (node, index), axis in axes.items():
            shape = facts.shape(value := operand(node, index))
            rest = shape[axis + 1 :]
            rows = builder.op("Reshape", tables[values.index(value)], builder.shape((-1, *rest)))
            between = (1,) * (facts.rank(node.outputs[0]) - len(rest) - 2)
            picked = View.of(
                builder.op("Gather", rows, by_row), (tokens.batch, tokens.length, *rest)
            )
            laid = picked.reshape((tokens.batch, *between, tokens.length, *rest))
            edit.replace_input(node, index, builder.view(laid))

    return Proposal(emit=emit)


def _strides(value: ir.Value, tokens: Tokens, facts: Facts) -> TokenStrides:
    shape = facts.shape(value)
    return TokenStrides(0, sizes.product(shape[shape.index(tokens.length) + 1 :]))


def _uses_beside_tokens(
    blocks: Sequence[Block], counted: Container[ir.Value], facts: Facts
) -> Iterator[Use]:
    """Yield where the layers read something that follows from the `counted` values alone."""
    made = {each.value: block for block in blocks for each in block.results}
    graph = blocks[0].node.graph
    assert graph is not None
    needed = set(
        walk(
            [*graph.outputs[:1], *made],
            lambda each: operand_values(made[each]) if each in made else element_sources(each),
        )
    )
    pure: set[ir.Value] = set()
    for node in (each for each in graph if not needed.isdisjoint(each.outputs)):
        inputs = (each for each in element_inputs(node) if each not in facts.constants)
        varying = {each for each in inputs if not facts.is_size(each)}
        if node.outputs[0] in counted or (varying and varying <= pure):
            pure.update(node.outputs)
        else:
            yield from ((node, at) for at, each in enumerate(node.inputs) if each in pure & varying)


def _token_axis(use: Use, tokens: Tokens, facts: Facts) -> int:
    """Return the axis of the tokens in a value that its reader broadcasts over the batch."""
    node, _ = use
    shape, result = facts.shape(operand(*use)), facts.shape(node.outputs[0])
    if kind(node) in operators.BROADCASTING and result[0] == tokens.batch:
        for axis, size in enumerate(shape):
            is_alone = set(shape[:axis]) <= {1} and len(shape) - axis < len(result)
            is_fixed = all(isinstance(each, int) for each in shape[axis + 1 :])
            if size == tokens.length and is_alone and is_fixed:
                return axis
    raise UnprovenError(f"{label(node)} cannot take positions for each row")
