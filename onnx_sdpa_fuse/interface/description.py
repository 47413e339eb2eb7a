"""The one description of a model's inputs and outputs.

It is read from the graph. Where the graph cannot tell, as between two inputs that each pick rows
of a table, the name decides. That serves to make up inputs and to talk to other tools, and no
rewrite rests on it.
"""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.facts.empty_axes import dimension
from onnx_sdpa_fuse.facts.infer import ModelFacts
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, data_results, kind, operand, readers, role_of
from onnx_sdpa_fuse.graph.tensors import BOOL, INDEX_TYPES
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.interface.buffers import PAST_LENGTH, SharedCache, find_shared_cache
from onnx_sdpa_fuse.interface.caches import Past, find_pasts, keys_and_values
from onnx_sdpa_fuse.interface.masks import MaskValues, find_masks
from onnx_sdpa_fuse.symbolic.sizes import Size

_LAYOUT = operators.REARRANGING | operators.CASTS

_MOST_STEPS_TO_CONVOLUTION = 64
# The names that exporters give to the tokens that a model is fed, the likeliest first.
_TOKEN_NAMES = ("decoder_input_ids", "input_ids", "embeds")


@dataclass(frozen=True)
class Interface:
    inputs: list[ir.Value]  # All that a caller must give. That of the model's own tokens is first.
    table_rows: dict[ir.Value, int]  # For ids: the rows of the smallest table that they index.
    slots: int | None  # Of the smallest cache of fixed size into which the model writes.
    masks: dict[ir.Value, MaskValues]
    positions: list[ir.Value]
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

    @property
    def token_mask(self) -> ir.Value | None:
        """The mask of the model's own tokens, as opposed to an encoder's."""
        return next((each for each in self.masks if "encoder" not in str(each.name)), None)

    @property
    def tokens(self) -> ir.Value:
        """The input that holds the model's own tokens, as ids or as vectors."""
        others = (*self.masks, *self.positions, *self.keys_and_values)
        return next((each for each in self.inputs if each not in others), self.inputs[0])

    @property
    def cache_mask(self) -> ir.Value | None:
        """The mask that tells how full a shared cache is; None if something else does."""
        inputs = self.shared_cache.fill_inputs if self.shared_cache else []
        masks = (each for each in inputs if each not in self.positions and each.name != PAST_LENGTH)
        return next(masks, None)


def describe(model: ir.Model, facts: ModelFacts, blocks: Sequence[Block]) -> Interface:
    graph, known = model.graph, facts[model.graph]
    nodes = [node for node in graph.all_nodes() if known.is_live(node)]
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    inputs.sort(key=lambda value: [name not in str(value.name) for name in _TOKEN_NAMES])
    masks = find_masks(graph, facts, blocks)
    slots = (block.keys for block in blocks if block.has_fixed_cache)
    return Interface(
        inputs=inputs,
        table_rows={value: rows for value in inputs if (rows := _table_rows(value, known))},
        slots=min((each for each in slots if isinstance(each, int)), default=None),
        masks=masks,
        positions=[each for each in inputs if each not in masks and _is_positions(each, known)],
        signals=list(filter(_is_convolved, inputs)),
        switches=[value for value in inputs if _is_switch(value, known)],
        # Unpadded attention appends to a vector of the batch's size, but that is no cache.
        pasts=[past for past in find_pasts(graph, nodes, known) if not _is_batch(past, inputs)],
        keys_and_values=keys_and_values(blocks, nodes),
        shared_cache=find_shared_cache(model),
    )


def _is_batch(past: Past, inputs: Sequence[ir.Value]) -> bool:
    has_batch = bool(inputs and inputs[0].shape)
    return has_batch and dimension(past.value, past.axis) == dimension(inputs[0], 0)


def _uses_through(value: ir.Value, passed: Container[str]) -> list[tuple[ir.Node, int]]:
    copies = walk([value], lambda each: data_results(each, passed))
    return [use for each in copies for use in each.uses()]


def _table_rows(value: ir.Value, facts: Facts) -> int | None:
    lengths: list[Size] = []
    for node, index in _uses_through(value, _LAYOUT):
        if "Gather" in node.op_type and role_of(node, index) == "indices":
            shape = facts.shape(operand(node)) if facts.has_shape(operand(node)) else ()
            axis = attribute(node, "axis", attribute(node, "gather_axis", 0))
            lengths += shape[axis:][:1]
    return min((each for each in lengths if isinstance(each, int)), default=None)


def _is_positions(value: ir.Value, facts: Facts) -> bool:
    if facts.dtype(value) not in INDEX_TYPES or not value.shape:
        return False
    is_rotating = any(role_of(*use) == "positions" for use in _uses_through(value, _LAYOUT))
    return is_rotating or "position" in str(value.name).lower()


def _is_switch(value: ir.Value, facts: Facts) -> bool:
    is_tested = any(kind(node) == "If" for node, _ in _uses_through(value, _LAYOUT))
    return is_tested and facts.dtype(value) == BOOL


def _is_convolved(value: ir.Value) -> bool:
    def following(node: ir.Node) -> list[ir.Node]:
        is_end = kind(node) in operators.PRODUCTS | operators.ATTENTIONS or "Gather" in node.op_type
        return [] if is_end else readers(node.outputs[0])

    nodes = itertools.islice(walk(readers(value), following), _MOST_STEPS_TO_CONVOLUTION)
    return value.dtype not in INDEX_TYPES and any(
        kind(node) in operators.CONVOLUTIONS for node in nodes
    )
