"""PagedAttention: causal attention on real tokens, through a cache that is only scratch space."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import LARGEST_FLASH_HEAD, Kernel
from onnx_sdpa_fuse.facts.bias import Band
from onnx_sdpa_fuse.graph.tensors import INT32
from onnx_sdpa_fuse.passes.padding.real_tokens import RealTokens
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens.region import TokenRegion

OPERATOR = operators.PAGED_ATTENTION
# Tokens. Flash attention takes long pages only, and the other kernels these short ones too.
_LONG_PAGE, _SHORT_PAGE = 256, 16
_MOST_WASTED = 2**28  # Elements of a cache. Each row of the batch wastes less than one page.
_MOST_ELEMENTS = 2**31  # The kernels count them in 32 bits.


def serves(block: Block, region: TokenRegion, analyses: Analyses) -> bool:
    is_slow = analyses.backend.drawback(OPERATOR, block.dtype)
    if is_slow or not (analyses.options.fast and block.mask.band == Band(0)):
        return False
    return block.mask.padding is not None and sizes.at_most(block.head_size, LARGEST_FLASH_HEAD)


def kernel(block: Block) -> Kernel:
    return Kernel.of("flash", "flash")


def emit(real: RealTokens, block: Block, tensors: Sequence[View]) -> ir.Value:
    builder, padded = real.builder, real.padded
    width = block.kv_heads * block.head_size
    page = _page_size(padded.batch * width)
    # As this count is never a constant, onnxruntime cannot store the caches with the weights,
    # where runs on several threads would share them.
    pages = sizes.derive("floor", real.count, page) + padded.batch
    excess = builder.shape((sizes.derive("floor", pages * page * width, _MOST_ELEMENTS),))
    zero = builder.zero_or_failure(excess, "the batch is too large for PagedAttention")
    shape = builder.op("Add", builder.shape((pages, page, block.kv_heads, block.head_size)), zero)
    rows = (
        builder.view(each.reshape((real.count, each.shape[1] * each.shape[2]))) for each in tensors
    )
    inputs = {
        **dict(zip(("query", "key", "value"), rows, strict=True)),
        # Their contents differ only so that they stay two tensors.
        "key_pages": builder.op("Expand", builder.constant(0, block.dtype), shape),
        "value_pages": builder.op("Expand", builder.constant(1, block.dtype), shape),
        "starts": real.bounds,
        "lengths": builder.filled((padded.batch,), 0, INT32),
        "indices": _page_table(real, page),
        "size": builder.cast(builder.shape((padded.length, padded.length)), INT32),
    }
    return builder.call(
        OPERATOR,
        *map(inputs.get, operators.record(OPERATOR).inputs),
        num_heads=block.heads,
        kv_num_heads=block.kv_heads,
        scale=block.scale,
    )


def _page_size(elements_of_a_column: Size) -> Size:
    """Return the long page, unless the batch has so many rows that it would waste gigabytes."""
    waste = sizes.derive("floor", elements_of_a_column * _LONG_PAGE, _MOST_WASTED)
    return _LONG_PAGE - (_LONG_PAGE - _SHORT_PAGE) * sizes.derive("min", waste, 1)


def _page_table(real: RealTokens, page: Size) -> ir.Value:
    """Return [batch, most pages]. Past its own pages, a row names its last one again."""
    builder = real.builder
    last = builder.op(
        "Div", builder.op("Sub", real.lengths, real.number(1)), builder.on_device(page)
    )
    counts = builder.op("Add", last, real.number(1))
    first = builder.op("CumSum", counts, real.number(0), exclusive=1)
    places = builder.range(sizes.derive("floor", real.padded.length + page - 1, page))
    own = builder.op("Where", builder.op("Less", places, last), places, last)
    return builder.cast(builder.op("Add", first, own), INT32)
