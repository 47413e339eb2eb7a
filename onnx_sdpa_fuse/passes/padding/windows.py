"""A window on real tokens: runs of queries, cut from the one row, with the keys in their reach.

Dropping padding only brings tokens closer, so no key in reach is missed. The runs are written out
as ordinary attention, for which the attention pass then chooses an operator.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.facts.bias import TwoSidedWindow
from onnx_sdpa_fuse.graph.queries import name_of
from onnx_sdpa_fuse.passes.padding.real_tokens import RealTokens
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes.chunks import chunking
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens.region import TokenRegion

# Each query meets twice as many keys as it can reach. With a wider window, that would be more
# than the whole of a usual row.
_WIDEST = 256


def serves(block: Block, region: TokenRegion, analyses: Analyses) -> bool:
    reach = block.mask.reach
    is_padded = block.mask.padding is not None and not block.is_grouped
    if not analyses.backend.device.chooses_kernels:  # Elsewhere, a bias costs no faster kernel.
        return False
    return is_padded and reach is not None and reach.before + reach.after <= _WIDEST


def emit(real: RealTokens, block: Block, tensors: Sequence[View]) -> ir.Value:
    builder, reach, (_, queries, keys) = real.builder, block.mask.reach, chunking(block)
    assert reach is not None
    runs = sizes.derive("floor", real.count + queries - 1, queries)
    of_queries, _ = _picks(real, runs, queries, 0, queries)
    of_keys, exists = _picks(real, runs, queries, -reach.before, keys)

    def cut(view: View, picks: ir.Value, order: tuple[int, ...]) -> ir.Value:
        return builder.op("Transpose", builder.op("Gather", builder.view(view), picks), perm=order)

    query, key, value = tensors
    scores = builder.op(
        "MatMul", cut(query, of_queries, (0, 2, 1, 3)), cut(key, of_keys, (0, 2, 3, 1))
    )
    scores = builder.op("Mul", scores, builder.constant(block.scale, block.dtype))
    is_visible = builder.op(
        "And",
        _in_reach(real, reach, of_queries, of_keys),
        builder.op("Reshape", exists, builder.shape((0, 1, 1, -1))),
    )
    scores = builder.op("Where", is_visible, scores, builder.constant(-math.inf, block.dtype))
    weights = builder.op("Softmax", scores, axis=3)
    if node := weights.producer():
        node.name = name_of(block.node)
    output = builder.op("MatMul", weights, cut(value, of_keys, (0, 2, 1, 3)))
    by_token = builder.op("Transpose", output, perm=(0, 2, 1, 3))
    rows = builder.op("Reshape", by_token, builder.shape((-1, block.heads * block.value_size)))
    return builder.slice(rows, 0, 0, real.count)


def _picks(
    real: RealTokens, runs: Size, step: int, start: int, length: int
) -> tuple[ir.Value, ir.Value]:
    """Return [runs, length] twice: a token for each place, and whether the place has its own."""
    builder = real.builder
    firsts = builder.op("Mul", builder.range(runs), real.number(step))
    within = builder.op("Add", builder.range(length), real.number(start))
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
