"""PackedMultiHeadAttention: each real token sees its whole row, perhaps with a position bias."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import MULTI_HEAD_FLASH, Kernel
from onnx_sdpa_fuse.facts.bias import Add, Band
from onnx_sdpa_fuse.facts.store import fresh
from onnx_sdpa_fuse.graph.tensors import BOOL, INT64
from onnx_sdpa_fuse.passes.padding.real_tokens import RealTokens, with_every_head
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes import bias as biases
from onnx_sdpa_fuse.routes.targets.mha import has_tensorrt_kernel
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.region import TokenRegion

OPERATOR = operators.PACKED_MULTI_HEAD
# With a bias, the operator runs unfused unless the padded length is a multiple of this.
_LENGTH_ALIGNMENT = 16


def serves(block: Block, region: TokenRegion, analyses: Analyses) -> bool:
    if block.bare_mask.band != Band():
        return False
    terms = [step.term.view for step in block.position_bias if isinstance(step, Add)]
    if not terms:  # Without a bias, a T4 has a kernel that ignores any other scale.
        return block.has_default_scale and block.ignores_order
    return not any(each.varies_along(0) or base_value(each) in region.strides_of for each in terms)


def kernel(block: Block) -> Kernel:
    if block.precision.is_narrow and not block.position_bias:
        flash = Kernel.of("flash", "flash")
        has_tensorrt = block.precision in MULTI_HEAD_FLASH and has_tensorrt_kernel(block)
        return flash._replace(turing="tensorrt") if has_tensorrt else flash
    return Kernel.of("memory-efficient", "memory-efficient")


def emit(real: RealTokens, block: Block, tensors: Sequence[View]) -> ir.Value:
    builder, length, bias = real.builder, real.padded.length, None
    if block.position_bias:
        runs = sizes.derive("floor", length + _LENGTH_ALIGNMENT - 1, _LENGTH_ALIGNMENT)
        length = runs * _LENGTH_ALIGNMENT
        bias = _bias_of_real_tokens(real, block, length)
    return builder.call(
        OPERATOR,
        *(builder.view(with_every_head(each, block.heads)) for each in tensors),
        None,
        real.offsets(length),
        real.bounds,
        bias,
        num_heads=block.heads,
        scale=None if block.has_default_scale else block.scale,
    )


def _bias_of_real_tokens(real: RealTokens, block: Block, length: Size) -> ir.Value:
    """Return [1 or batch, 1 or heads, length, length], with each row's real tokens first."""
    builder, own = real.builder, real.padded.length
    bias = biases.as_view(
        builder, biases.combined(builder, block, block.position_bias), block.dtype
    )
    heads = bias.shape[1]
    table = builder.view(bias.expand((1, heads, own, own)).reshape((heads, own * own)))
    places = _original_places(real, length)
    rows = fresh(places, 0)
    queries = builder.reshape(places, (rows, length), (rows, length, 1))
    keys = builder.reshape(places, (rows, length), (rows, 1, length))
    pairs = builder.op("Add", builder.op("Mul", queries, builder.on_device(own)), keys)
    return builder.op("Transpose", builder.op("Gather", table, pairs, axis=1), perm=(1, 0, 2, 3))


def _original_places(real: RealTokens, length: Size) -> ir.Value:
    """Return [1 or batch, length]: where in its row each token stood, real ones first.

    In a batch that is padded on the right nothing moves, and one row serves for all.
    """
    builder, padded = real.builder, real.padded
    shape = (padded.batch, padded.length)
    moved = order.real_first(builder, real.flags, padded).forth
    places = builder.op(
        "Mod", builder.reshape(moved, (padded.count,), shape), builder.on_device(padded.length)
    )
    stays = builder.op("Equal", places, builder.range(padded.length))
    moves = builder.cast(builder.sum(builder.cast(builder.op("Not", stays), INT64)), BOOL)
    rows = builder.op("Where", moves, builder.on_device(padded.batch), real.number(1))
    needed = builder.op("Slice", places, builder.shape((0,)), rows, builder.shape((0,)))
    view = View.of(needed, (fresh(needed, 0), padded.length))
    return builder.view(builder.padded(view, 1, length - padded.length, INT64))
