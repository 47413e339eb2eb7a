"""Prove that nothing after a region lets its padded positions into a result that is not theirs."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Select, Tensor, TokenMask
from onnx_sdpa_fuse.facts.masks import Masks
from onnx_sdpa_fuse.graph.queries import is_private, is_used, kind, label, operand, readers
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.passes.padding.unpadding import Unpadding
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.tokens.layout import TokenStrides
from onnx_sdpa_fuse.tokens.region import TokenRegion, operand_values

_PICKS = ("GatherND", "GatherElements")


def check_padding_is_unread(unpadding: Unpadding, blocks: Sequence[Block]) -> None:
    region, facts = unpadding.region, unpadding.region.facts
    strides_of = {value: region.strides_of[value] for value in region.exits}
    hiding = _blocks_that_hide(unpadding, blocks)
    pending = [(node, value) for value, users in region.exits.items() for node in users]
    for node, value in pending:
        is_chosen = kind(node) in _PICKS or _picks_one_token(node, value, strides_of[value], region)
        if is_chosen or value in hiding or not facts.is_live(node):
            continue
        try:
            index = node.inputs.index(value)
            after = {
                each: region.tokens.after(node, index, strides_of[value], each, facts)
                for each in node.outputs
                if is_used(each)
            }
            is_masked = _is_masked(node, index, after, unpadding)
        except UnprovenError as error:
            raise Refusal(
                node, f"{label(node)} reads padded positions, which would change."
            ) from error
        for each in () if is_masked else after.keys() - strides_of.keys():
            strides_of[each] = after[each]
            pending += [(reader, each) for reader in readers(each)]


def _blocks_that_hide(unpadding: Unpadding, blocks: Sequence[Block]) -> set[ir.Value]:
    """The keys and values of cross attention under the same mask."""
    alike = (block for block in blocks if _is_same(block.bare_mask.padding, unpadding.padding))
    return {value for block in alike for value in operand_values(block)[1:] if is_private(value)}


def _is_same(one: TokenMask | None, other: TokenMask) -> bool:
    return one is not None and (one.tensor.view.base, one.visible) == (
        other.tensor.view.base,
        other.visible,
    )


def _picks_one_token(
    node: ir.Node, value: ir.Value, strides: TokenStrides, region: TokenRegion
) -> bool:
    """As a classifier takes the first."""
    facts, shape = region.facts, region.facts.shape(value)
    if (
        kind(node) not in ("Gather", "Slice")
        or operand(node) is not value
        or not facts.has_shape(node.outputs[0])
    ):
        return False
    axis, result = region.tokens.axes(strides, shape)[-1][0], facts.shape(node.outputs[0])
    return sizes.product(result) * shape[axis] == sizes.product(shape) or (
        kind(node) == "Gather" and facts.axis(node) == axis and shape[axis] == region.tokens.count
    )


def _is_masked(
    node: ir.Node, index: int, after: dict[ir.Value, TokenStrides], unpadding: Unpadding
) -> bool:
    """Whether `node` overwrites the padded positions of its input, as mean pooling does."""
    if kind(node) not in ("Mul", "Where") or (kind(node), index) == ("Where", 0):
        return False
    facts, tokens = unpadding.region.facts, unpadding.region.tokens
    position = 1 - index if kind(node) == "Mul" else 0
    factor = tokens.before(node, position, after[node.outputs[0]], facts)
    if factor is None:
        return False
    view = tokens.first(factor).apply(factor.view).transpose((0, 2, 1))
    view = view.with_axes((view.axes[0], (), *view.axes[1:]))
    step = Select(
        Tensor(view, facts.dtype(operand(node, position)) or FLOAT), index != 2, -math.inf
    )
    return _is_same(Masks(facts).meaning((step,), view.shape, False).padding, unpadding.padding)
