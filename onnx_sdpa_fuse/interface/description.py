"""The one description of a model's inputs and outputs, as far as its graph shows them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.facts.infer import ModelFacts
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, data_results, kind, operand, readers, role_of
from onnx_sdpa_fuse.graph.tensors import BOOL, INDEX_TYPES
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.interface.buffers import SharedCache, find_shared_cache
from onnx_sdpa_fuse.interface.caches import Past, find_pasts, keys_and_values
from onnx_sdpa_fuse.interface.masks import MaskValues, find_masks
from onnx_sdpa_fuse.symbolic.sizes import Size

_LAYOUT = operators.REARRANGING | operators.CASTS

_MOST_STEPS_TO_CONVOLUTION = 64


@dataclass(frozen=True)
class Interface:
    inputs: list[ir.Value]  # All that a caller must give.
    table_rows: dict[ir.Value, int]  # For ids: the rows of the smallest table that they index.
    slots: int | None  # Of the smallest cache of fixed size into which the model writes.
    masks: dict[ir.Value, MaskValues]
    signals: list[ir.Value]  # Images and audio, which a convolution reads.
    switches: list[ir.Value]  # Booleans that choose the branch of an `If`.
    pasts: list[Past]
    # Every value that holds keys or values, among them pasts, presents and the encoder's keys.
    keys_and_values: set[ir.Value]
    shared_cache: SharedCache | None

    @property
    def encoder_keys(self) -> list[ir.Value]:
        """The inputs that cross attention reads as its keys or values, and that never grow."""
        growing = {past.value for past in self.pasts}
        inputs = (each for each in self.inputs if each in self.keys_and_values)
        return [each for each in inputs if each not in growing and len(each.shape or ()) == 4]


def describe(model: ir.Model, facts: ModelFacts, blocks: Sequence[Block]) -> Interface:
    graph, known = model.graph, facts[model.graph]
    nodes = [node for node in graph.all_nodes() if known.is_live(node)]
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    masks = find_masks(graph, facts, blocks)
    slots = (block.keys for block in blocks if block.has_fixed_cache)
    shared = find_shared_cache(model)
    # A mask is appended to where a bias must span the capacity, but that is no cache.
    filling = shared.fill_inputs if shared else []
    pasts = [past for past in find_pasts(graph, nodes, known) if past.value not in filling]
    return Interface(
        inputs=inputs,
        table_rows={value: rows for value in inputs if (rows := _table_rows(value, known))},
        slots=min((each for each in slots if isinstance(each, int)), default=None),
        masks=masks,
        signals=list(filter(_is_convolved, inputs)),
        switches=[value for value in inputs if _is_switch(value, known)],
        # Unpadded attention appends to a vector of the batch's size, but that is no cache.
        pasts=[past for past in pasts if not _is_batch(past, inputs, known)],
        keys_and_values=keys_and_values(blocks, nodes),
        shared_cache=shared,
    )


def _is_batch(past: Past, inputs: Sequence[ir.Value], facts: Facts) -> bool:
    firsts = (facts.shape(each)[:1] for each in inputs if facts.has_shape(each))
    return past.axis == 0 and sum(each == facts.shape(past.value)[:1] for each in firsts) > 1


def uses_through_layout(value: ir.Value) -> list[tuple[ir.Node, int]]:
    copies = walk([value], lambda each: data_results(each, _LAYOUT))
    return [use for each in copies for use in each.uses()]


def _table_rows(value: ir.Value, facts: Facts) -> int | None:
    lengths: list[Size] = []
    for node, index in uses_through_layout(value):
        if "Gather" in node.op_type and role_of(node, index) == "indices":
            shape = facts.shape(operand(node)) if facts.has_shape(operand(node)) else ()
            axis = attribute(node, "axis", attribute(node, "gather_axis", 0))
            lengths += shape[axis:][:1]
    return min((each for each in lengths if isinstance(each, int)), default=None)


def _is_switch(value: ir.Value, facts: Facts) -> bool:
    is_tested = any(kind(node) == "If" for node, _ in uses_through_layout(value))
    return is_tested and facts.dtype(value) == BOOL


def _is_convolved(value: ir.Value) -> bool:
    def following(node: ir.Node) -> list[ir.Node]:
        is_end = kind(node) in operators.PRODUCTS | operators.ATTENTIONS or "Gather" in node.op_type
        return [] if is_end else readers(node.outputs[0])

    nodes = itertools.islice(walk(readers(value), following), _MOST_STEPS_TO_CONVOLUTION)
    return value.dtype not in INDEX_TYPES and any(
        kind(node) in operators.CONVOLUTIONS for node in nodes
    )
