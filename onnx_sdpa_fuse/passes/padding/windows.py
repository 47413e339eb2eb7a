"""A window on real tokens: runs of queries, cut from the one row, with the keys in their reach.

Dropping padding only brings tokens closer, so no key in reach is missed. The runs are written out
as ordinary attention, for which the attention pass then chooses an operator.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import ALIGNMENT
from onnx_sdpa_fuse.facts.bias import TwoSidedWindow
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import name_of
from onnx_sdpa_fuse.passes.padding.real_tokens import RealTokens
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes.chunks import chunking
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens.region import TokenRegion

# A wider window spans most rows, and a run would meet twice the keys of a padded row.
_WIDEST = 1024
_LONGEST_RUN = 256
_HEADS_FIRST = (0, 2, 1, 3, 4)  # And back again.


def serves(block: Block, region: TokenRegion, analyses: Analyses) -> bool:
    reach = block.mask.reach
    if not analyses.backend.device.chooses_kernels:  # Elsewhere, a bias costs no faster kernel.
        return False
    is_padded = block.mask.padding is not None
    return is_padded and reach is not None and reach.before + reach.after <= _WIDEST


def emit(real: RealTokens, block: Block, tensors: Sequence[View]) -> ir.Value:
    builder, reach, (queries, before, keys) = real.builder, block.mask.reach, _run_sizes(block)
    assert reach is not None
    runs = sizes.derive("floor", real.count + queries - 1, queries)
    of_queries, _ = _picks(real, runs, queries, 0, queries)
    of_keys, exists = _picks(real, runs, queries, -before, keys)
    # The heads of a group count as more queries, so that no key is copied for them.
    group = sizes.derive("quotient", block.heads, block.kv_heads)
    grouped = runs, queries, block.kv_heads, group, block.head_size
    folded = runs, block.kv_heads, queries * group, block.head_size

    def cut(view: View, picks: ir.Value, length: Size) -> View:
        picked = builder.op("Gather", builder.view(view), picks)
        return View.of(picked, (runs, length, *view.shape[1:]))

    query = cut(tensors[0], of_queries, queries).reshape(grouped).transpose(_HEADS_FIRST)
    key = cut(tensors[1], of_keys, keys).transpose((0, 2, 3, 1))
    value = cut(tensors[2], of_keys, keys).transpose((0, 2, 1, 3))
    is_visible = builder.op(
        "And",
        _in_reach(real, reach, of_queries, of_keys),
        builder.op("Reshape", exists, builder.shape((0, 1, 1, -1))),
    )
    by_head = View.of(is_visible, (runs, 1, queries, keys)).reshape((runs, 1, queries, 1, keys))
    mask = by_head.expand((runs, 1, queries, group, keys)).reshape((runs, 1, folded[2], keys))
    output = _attention(builder, block, [query.reshape(folded), key, value, mask])
    by_token = View.of(output, folded).reshape(query.shape).transpose(_HEADS_FIRST)
    rows = by_token.reshape((runs * queries, block.heads * block.value_size))
    return builder.slice(builder.view(rows), 0, 0, real.count)


def _run_sizes(block: Block) -> tuple[int, Size, Size]:
    """Return the queries of a run, the keys before its first query, and all its keys."""
    reach, chunks = block.mask.reach, chunking(block)
    assert reach is not None
    if chunks.queries <= _LONGEST_RUN:
        return chunks.queries, reach.before, chunks.keys
    # A wide window reaches no further than a short row.
    before, after = (sizes.derive("min", e, block.queries) for e in (reach.before, reach.after))
    span = ALIGNMENT * sizes.derive("floor", before + after + ALIGNMENT - 1, ALIGNMENT)
    return _LONGEST_RUN, before, _LONGEST_RUN + span


def _attention(builder: Builder, block: Block, tensors: Sequence[View]) -> ir.Value:
    query, key, value, is_visible = map(builder.view, tensors)
    scores = builder.op("MatMul", query, key)
    scores = builder.op("Mul", scores, builder.constant(block.scale, block.dtype))
    scores = builder.op("Where", is_visible, scores, builder.constant(-math.inf, block.dtype))
    weights = builder.op("Softmax", scores, axis=3)
    if node := weights.producer():
        node.name = name_of(block.node)
    return builder.op("MatMul", weights, value)


def _picks(
    real: RealTokens, runs: Size, step: int, start: Size, length: Size
) -> tuple[ir.Value, ir.Value]:
    """Return [runs, length] twice: a token for each place, and whether the place has its own."""
    builder = real.builder
    firsts = builder.op("Mul", builder.range(runs), real.number(step))
    within = builder.op("Add", builder.range(length), builder.on_device(start))
    places = builder.op("Add", builder.reshape(firsts, (runs,), (runs, 1)), within)
    last = builder.on_device(real.count - 1)
    is_early, is_late = builder.op("Less", places, real.number(0)), builder.op("Less", last, places)
    exists = builder.op("Not", builder.op("Or", is_early, is_late))
    return builder.op("Where", exists, places, last), exists


def _in_reach(
    real: RealTokens, reach: TwoSidedWindow, of_queries: ir.Value, of_keys: ir.Value
) -> ir.Value:
    """Return [runs, 1, queries, keys], judged by where the tokens stood in the padded batch."""
    builder = real.builder
    # A gap between the rows keeps each out of the others' reach.
    gaps = builder.op("Mul", real.rows, real.number(_WIDEST + 1))
    places = builder.op("Add", real.order.forth, gaps)

    def spread(picks: ir.Value, shape: tuple[int, ...]) -> ir.Value:
        return builder.op("Reshape", builder.op("Gather", places, picks), builder.shape(shape))

    ahead = builder.op("Sub", spread(of_keys, (0, 1, 1, -1)), spread(of_queries, (0, 1, -1, 1)))
    return builder.op(
        "And",
        builder.op("Greater", ahead, real.number(-reach.before - 1)),
        builder.op("Less", ahead, real.number(reach.after + 1)),
    )
