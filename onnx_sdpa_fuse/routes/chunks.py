"""A two-sided window as many small blocks: a run of queries, and the keys in their reach."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import OPERANDS, Block
from onnx_sdpa_fuse.backends.kernels import ALIGNMENT, LARGEST_GRID
from onnx_sdpa_fuse.facts.bias import Mask, Select, Tensor
from onnx_sdpa_fuse.graph.tensors import BOOL
from onnx_sdpa_fuse.routes.plan import AtMost, MaskForm
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View

_SHORTEST_RUN = 128
# Copying the keys pays from about this many times the length of a chunk's keys.
_FEWEST_SPANS = 4


class Chunks(NamedTuple):
    per_row: Size
    queries: int
    keys: int


def chunking(block: Block) -> Chunks:
    assert block.mask.reach is not None
    reach = block.mask.reach.before + block.mask.reach.after
    reach += -reach % ALIGNMENT
    queries = max(_SHORTEST_RUN, reach)
    return Chunks(
        sizes.derive("floor", block.queries + queries - 1, queries), queries, queries + reach
    )


def conditions(block: Block) -> tuple[AtMost, ...] | None:
    """When chunks are faster than the whole bias; None if they never are, or are not exact."""
    has_extras = block.sink or block.second_mask or block.query_scales or block.cache
    if block.mask.reach is None or has_extras:
        return None
    chunks = chunking(block)
    shortest = _FEWEST_SPANS * chunks.keys
    found = (
        AtMost(shortest, block.queries, f"at least {shortest:,} tokens"),
        AtMost(block.batch * chunks.per_row, LARGEST_GRID, ""),
    )
    if any(each.never_holds for each in found):
        return None
    return tuple(each for each in found if not sizes.at_most(each.small, each.large))


def as_chunks(
    block: Block, form: MaskForm, values: Sequence[ir.Value | None] = (None,) * 4
) -> Block:
    """The block that the operator sees. `values` hold its query, key, value and visible keys."""
    if not form.chunks:
        return block
    chunks, batch = chunking(block), block.batch * chunking(block).per_row
    query, key, value = (
        Tensor(
            View.by_head(base, (batch, each.view.shape[1], length, each.view.shape[3])), each.dtype
        )
        for each, base, length in zip(
            map(block.operand, OPERANDS),
            values,
            (chunks.queries, chunks.keys, chunks.keys),
            strict=False,
        )
    )
    visible = View.of(values[3], (batch, 1, chunks.queries, chunks.keys))
    visible = visible.expand((batch, block.heads, chunks.queries, chunks.keys))
    mask = Mask(levels=frozenset({0, -math.inf}))
    return dataclasses.replace(
        block,
        query=query,
        key=key,
        value=value,
        bias=(Select(Tensor(visible, BOOL), True, -math.inf),),
        mask=mask,
        bare_mask=mask,
        twins=None,
        zeroes_empty_rows=False,
        rotary=None,
        projections=(),
        joined_qkv=None,
    )
