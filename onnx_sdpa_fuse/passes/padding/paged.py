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
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens.region import TokenRegion

OPERATOR = operators.PAGED_ATTENTION
_PAGE = 256  # Tokens. Flash attention takes no shorter pages.


def serves(block: Block, region: TokenRegion, analyses: Analyses) -> bool:
    is_slow = analyses.backend.drawback(OPERATOR, block.dtype)
    if is_slow or not (analyses.options.fast and block.mask.band == Band(0)):
        return False
    return block.mask.padding is not None and sizes.at_most(block.head_size, LARGEST_FLASH_HEAD)


def kernel(block: Block) -> Kernel:
    return Kernel.of("flash", "flash")


def emit(real: RealTokens, block: Block, tensors: Sequence[View]) -> ir.Value:
    builder, padded = real.builder, real.padded
    # Each row wastes less than one page. As this count is never a constant, onnxruntime cannot
    # store the caches with the weights, where runs on several threads would share them.
    pages = sizes.derive("floor", real.count, _PAGE) + padded.batch
    shape = (pages, _PAGE, block.kv_heads, block.head_size)
    rows = (
        builder.view(each.reshape((real.count, each.shape[1] * each.shape[2]))) for each in tensors
    )
    inputs = {
        **dict(zip(("query", "key", "value"), rows, strict=True)),
        # Their contents differ only so that they stay two tensors.
        "key_pages": builder.filled(shape, 0, block.dtype),
        "value_pages": builder.filled(shape, 1, block.dtype),
        "starts": real.bounds,
        "lengths": builder.filled((padded.batch,), 0, INT32),
        "indices": _page_table(real),
        "size": builder.cast(builder.shape((padded.length, padded.length)), INT32),
    }
    return builder.call(
        OPERATOR,
        *map(inputs.get, operators.record(OPERATOR).inputs),
        num_heads=block.heads,
        kv_num_heads=block.kv_heads,
        scale=block.scale,
    )


def _page_table(real: RealTokens) -> ir.Value:
    """Return [batch, most pages]. Past its own pages, a row names its last one again."""
    builder = real.builder
    last = builder.op("Div", builder.op("Sub", real.lengths, real.number(1)), real.number(_PAGE))
    counts = builder.op("Add", last, real.number(1))
    first = builder.op("CumSum", counts, real.number(0), exclusive=1)
    places = builder.range(sizes.derive("floor", real.padded.length + _PAGE - 1, _PAGE))
    own = builder.op("Where", builder.op("Less", places, last), places, last)
    return builder.cast(builder.op("Add", first, own), INT32)
