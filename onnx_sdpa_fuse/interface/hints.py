"""What the names of a model's inputs suggest, where its graph cannot tell.

That serves to make up inputs and to talk to other tools. No pass may import this.
"""

import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, operand, role_of
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES
from onnx_sdpa_fuse.interface.buffers import PAST_LENGTH
from onnx_sdpa_fuse.interface.description import Interface, uses_through_layout
from onnx_sdpa_fuse.interface.masks import MaskValues

# The names that exporters give to the tokens that a model is fed, the likeliest first.
_TOKEN_NAMES = ("decoder_input_ids", "input_ids", "embeds")


@dataclass(frozen=True)
class LikelyInterface(Interface):
    """An interface whose masks include the guessed ones, and whose tokens come first."""

    positions: list[ir.Value]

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
        return min(masks, key=lambda each: each not in self.masks, default=None)


def with_hints(proven: Interface, facts: Facts) -> LikelyInterface:
    inputs = sorted(proven.inputs, key=lambda v: [name not in str(v.name) for name in _TOKEN_NAMES])
    masks = {value: each for value in inputs if (each := _as_mask(value, facts))} | proven.masks
    positions = [each for each in inputs if each not in masks and _is_positions(each, facts)]
    likely = LikelyInterface(**vars(proven), positions=positions)
    return dataclasses.replace(likely, inputs=inputs, masks=masks)


def _as_mask(value: ir.Value, facts: Facts) -> MaskValues | None:
    name, dtype = str(value.name).lower(), facts.dtype(value)
    if "mask" not in name or dtype is None or not facts.raw(value).shape:
        return None
    may_be_added = dtype.is_floating_point() and facts.rank(value) > 2 and "pixel" not in name
    if may_be_added and not _is_a_factor(value, facts):
        return MaskValues(0, float(dtype.min))
    marks_padding = "pad" in name and dtype == ir.DataType.BOOL
    return MaskValues(0, 1) if marks_padding else MaskValues(1, 0)


def _is_a_factor(mask: ir.Value, facts: Facts) -> bool:
    """Whether `mask` multiplies what the model computes, and so holds 1 and 0."""
    return any(
        kind(node) == "Mul" and operand(node, 1 - index) not in facts.constants
        for node, index in uses_through_layout(mask)
    )


def _is_positions(value: ir.Value, facts: Facts) -> bool:
    if facts.dtype(value) not in INDEX_TYPES or not value.shape:
        return False
    is_rotating = any(role_of(*use) == "positions" for use in uses_through_layout(value))
    return is_rotating or "position" in str(value.name).lower()
