"""Prove that nothing after a stack lets its padded positions into a result that is not theirs."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Select, Tensor, TokenMask
from onnx_sdpa_fuse.facts.masks import Masks
from onnx_sdpa_fuse.facts.token_axes import Place
from onnx_sdpa_fuse.graph.queries import is_private, is_used, kind, label, operand, readers
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.tokens.stack import TokenStack, operand_values
from onnx_sdpa_fuse.passes.base import Refusal
from onnx_sdpa_fuse.passes.padding.packing import Packing
from onnx_sdpa_fuse.symbolic import sizes

_PICKS = ("GatherND", "GatherElements")


def check_padding_is_unread(packing: Packing, blocks: Sequence[Block]) -> None:
    stack, facts = packing.stack, packing.stack.facts
    places = {value: stack.places[value] for value in stack.exits}
    hiding = _blocks_that_hide(packing, blocks)
    pending = [(node, value) for value, users in stack.exits.items() for node in users]
    for node, value in pending:
        is_chosen = kind(node) in _PICKS or _picks_one_token(node, value, places[value], stack)
        if is_chosen or value in hiding or not facts.is_live(node):
            continue
        try:
            index = node.inputs.index(value)
            after = {
                each: stack.tokens.after(node, index, places[value], each, facts)
                for each in node.outputs
                if is_used(each)
            }
            is_masked = _is_masked(node, index, after, packing)
        except UnprovenError as error:
            raise Refusal(
                node, f"{label(node)} reads padded positions, which would change."
            ) from error
        for each in () if is_masked else after.keys() - places.keys():
            places[each] = after[each]
            pending += [(reader, each) for reader in readers(each)]


def _blocks_that_hide(packing: Packing, blocks: Sequence[Block]) -> set[ir.Value]:
    """The keys and values of cross attention under the same mask."""
    alike = (block for block in blocks if _is_same(block.hard_mask.padding, packing.padding))
    return {value for block in alike for value in operand_values(block)[1:] if is_private(value)}


def _is_same(one: TokenMask | None, other: TokenMask) -> bool:
    return one is not None and (one.tensor.view.base, one.visible) == (
        other.tensor.view.base,
        other.visible,
    )


def _picks_one_token(node: ir.Node, value: ir.Value, place: Place, stack: TokenStack) -> bool:
    """As a classifier takes the first."""
    facts, shape = stack.facts, stack.facts.shape(value)
    if (
        kind(node) not in ("Gather", "Slice")
        or operand(node) is not value
        or not facts.has_shape(node.outputs[0])
    ):
        return False
    axis, result = stack.tokens.axes(place, shape)[-1][0], facts.shape(node.outputs[0])
    return sizes.product(result) * shape[axis] == sizes.product(shape) or (
        kind(node) == "Gather" and facts.axis(node) == axis and shape[axis] == stack.tokens.count
    )


def _is_masked(node: ir.Node, index: int, after: dict[ir.Value, Place], packing: Packing) -> bool:
    """Whether `node` overwrites the padded positions of its input, as mean pooling does."""
    if kind(node) not in ("Mul", "Where") or (kind(node), index) == ("Where", 0):
        return False
    facts, tokens = packing.stack.facts, packing.stack.tokens
    position = 1 - index if kind(node) == "Mul" else 0
    factor = tokens.before(node, position, after[node.outputs[0]], facts)
    if factor is None:
        return False
    view = tokens.first(factor).apply(factor.view).transpose((0, 2, 1))
    view = view.with_axes((view.axes[0], (), *view.axes[1:]))
    step = Select(
        Tensor(view, facts.dtype(operand(node, position)) or FLOAT), index != 2, -math.inf
    )
    return _is_same(Masks(facts).meaning((step,), view.shape, False).padding, packing.padding)
