"""com.microsoft MultiHeadAttention: any opset, and the fastest kernel for shapes that repeat."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import (
    ALIGNMENT,
    LARGEST_EFFICIENT_HEAD,
    LARGEST_FLASH_HEAD,
    LARGEST_TILED_HEAD,
    LONG_TENSORRT_HEADS,
    LONGEST_SHORT_TENSORRT,
    LONGEST_WITHOUT_SCALE,
    MULTI_HEAD_FLASH,
    SHORT_TENSORRT_HEADS,
    SHORTEST_EFFICIENT,
    Kernel,
    KernelName,
    is_aligned,
)
from onnx_sdpa_fuse.backends.releases import FULL_MULTI_HEAD
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import MICROSOFT
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.routes import parts
from onnx_sdpa_fuse.routes.flash_limits import has_too_many_keys
from onnx_sdpa_fuse.routes.plan import Context, MaskForm, OperandChanges
from onnx_sdpa_fuse.routes.targets import base
from onnx_sdpa_fuse.routes.targets.base import Emitted, Operands, Target
from onnx_sdpa_fuse.symbolic import sizes

# Repeating grouped heads for cuDNN pays from about this many queries.
_MANY_QUERIES = 1024
_SMALL_WINDOW = 64
_REPEATS = "it needs grouped heads repeated"


class MultiHeadAttention(Target):
    name = "mha"
    operator = operators.MULTI_HEAD

    def objections(self, block: Block, form: MaskForm, context: Context) -> list[str]:
        found = []
        if block.cap is not None:
            found.append("it has no soft cap")
        if form.window is not None:
            found.append("it has no sliding window")
        if block.sink and not form.bias:
            found.append("it takes a sink only as one more key of a bias")
        if form.lengths:
            found.append("without cuDNN, key lengths put it on the unfused kernel")
        if form.causal and not context.backend.has_feature(FULL_MULTI_HEAD):
            found.append(f"its causal flag is unsafe in {context.backend.name}")
        is_square = form.square or (form.offset == 0 and block.queries == block.keys)
        if form.causal and not (
            is_square or (_can_fold(block) and base.appends_in_step(block, form))
        ):
            found.append("its causal alignment differs between the CPU and CUDA here")
        return found

    def drawbacks(self, block: Block, form: MaskForm, context: Context) -> list[str]:
        if context.device.tiles_attention:
            return [] if block.precision.is_narrow else _float32_drawbacks_on_the_cpu(block, form)
        if context.device.takes_any_bias:
            return [_REPEATS] if block.is_grouped else []
        found = []
        if context.builds_plans(block) and not context.is_steady:
            found.append(base.PLAN_COST)
        is_short = isinstance(block.queries, int) and block.queries < _MANY_QUERIES
        if block.is_grouped and (is_short or block.cache or block.has_fixed_cache):
            found.append(_REPEATS)
        needs_alignment = isinstance(block.queries, int) or not context.device.planned
        if form.bias and needs_alignment and not is_aligned(block.queries):
            found.append(f"without cuDNN, a bias needs a multiple of {ALIGNMENT} queries")
        if form.bias and sizes.at_most(block.keys, _SMALL_WINDOW):
            found.append("with a bias on so few keys, it takes three times as long")
        if form.bias and context.is_decoding:
            found.append("with a bias, each step would copy the keys to align them")
        if form.bias and block.cache:
            found.append("a past with a bias can abort its run")
        if form.bias and block.has_wide_scores:
            found.append("its unfused kernel keeps scores in 16 bits")
        return found

    def changes(self, block: Block, form: MaskForm, context: Context) -> OperandChanges:
        # The operator picks its kernel by the queries, and aborts if the keys do not suit that.
        keys = block.keys + (block.extra_keys if form.bias else 0)
        pads_keys = form.bias and keys != block.queries and not is_aligned(keys)
        pads_keys = pads_keys and not context.device.takes_any_bias
        folds = _can_fold(block) and not (pads_keys or form.square or keys != block.keys)
        folds = folds and not form.in_parts
        is_full = context.backend.has_feature(FULL_MULTI_HEAD)
        has_odd_heads = context.device.chooses_kernels and base.has_odd_heads(block)
        is_long = has_too_many_keys(block, block.precision, context.device) and not block.cache
        return OperandChanges(
            folds_cache=folds and is_full,
            expands_bias=not is_full,
            repeats_heads=block.is_grouped,
            pads_keys=pads_keys,
            pads_heads=has_odd_heads and not (folds and is_full),
            padded_head=base.flash_head(block, context),
            zeroes_blind_queries=base.has_blind_queries(block, form, context),
            widens=block.has_wide_scores if form.bias else is_long,
        )

    def kernel(
        self, block: Block, form: MaskForm, changes: OperandChanges, context: Context
    ) -> Kernel:
        older, limit = _without_cudnn(block, form, changes)
        kernel = Kernel.of(older, older, limit)
        is_half = block.precision.is_narrow and not changes.widens
        if is_half and not base.head_limit(block, changes, LARGEST_FLASH_HEAD):
            kernel = Kernel.of("cudnn", older, limit if older == "math" else "")
        is_tensorrt = self._suits_tensorrt(block, form, changes)
        return kernel._replace(turing="tensorrt") if is_tensorrt else kernel

    def _suits_tensorrt(self, block: Block, form: MaskForm, changes: OperandChanges) -> bool:
        has_scale = changes.pads_heads or not block.has_default_scale
        is_by_head = (
            base.is_stored_by_head(block.key.view, block.value.view) and not changes.repeats_heads
        )
        if is_by_head or block.cache or (has_scale and _may_ignore_scale(block, form)):
            return False
        is_short = sizes.at_most(block.keys, LONGEST_WITHOUT_SCALE) and sizes.at_most(
            block.head_size, 64
        )
        return _is_plain_float16(block, form) and (is_short or has_tensorrt_kernel(block))

    def emit(
        self, builder: Builder, block: Block, form: MaskForm, operands: Operands, context: Context
    ) -> Emitted:
        by_head = base.is_stored_by_head(operands.key, operands.value)
        # Keys that lie by head keep a T4 from the kernel that ignores the scale.
        has_scale = operands.scale is not None and not context.device.flash_head_multiple
        by_head = by_head or (has_scale and _may_ignore_scale(block, form))
        by_head = by_head and operands.key.shape == operands.value.shape and not operands.past
        key, value = map(builder.view if by_head else builder.rows, (operands.key, operands.value))

        def attend(builder: Builder, query: ir.Value, bias: ir.Value | None) -> Sequence[ir.Value]:
            return builder.node(
                "MultiHeadAttention",
                *(query, key, value, None, None, bias, *operands.past),
                domain=MICROSOFT,
                outputs=1 + len(operands.past),
                num_heads=operands.query.shape[1],
                scale=operands.scale,
                unidirectional=1 if form.causal else None,
            )

        if operands.bias_in_parts:
            dtype = FLOAT if operands.changes.widens else block.dtype
            views = operands.query, operands.bias_in_parts
            output = parts.in_parts(builder, block, context.device, *views, dtype, attend)
            return Emitted(base.from_rows(output, operands))
        output, *present = attend(builder, builder.rows(operands.query), operands.bias)
        return Emitted(base.from_rows(output, operands), tuple(present))


def _float32_drawbacks_on_the_cpu(block: Block, form: MaskForm) -> list[str]:
    if form.bias or form.causal or block.cache:
        return ["on the CPU, a float32 mask or past makes it no faster"]
    if sizes.at_most(LARGEST_TILED_HEAD + 1, block.head_size):
        return ["on the CPU, so large a head makes it slower than no fusion"]
    return []


def _is_plain_float16(block: Block, form: MaskForm) -> bool:
    return block.precision in MULTI_HEAD_FLASH and not (form.bias or form.causal)


def _may_ignore_scale(block: Block, form: MaskForm) -> bool:
    is_long = sizes.at_most(LONGEST_WITHOUT_SCALE + 1, block.keys)
    return _is_plain_float16(block, form) and not is_long


def has_tensorrt_kernel(block: Block) -> bool:
    """For self-attention. Lengths that only the run knows count as long."""
    is_short = sizes.at_most(block.queries, LONGEST_SHORT_TENSORRT)
    sizes_taken = SHORT_TENSORRT_HEADS if is_short else LONG_TENSORRT_HEADS
    return block.queries == block.keys and block.head_size == block.value_size in sizes_taken


def _can_fold(block: Block) -> bool:
    return (
        base.can_fold_cache(block) and not block.is_grouped and block.head_size == block.value_size
    )


def _without_cudnn(block: Block, form: MaskForm, changes: OperandChanges) -> tuple[KernelName, str]:
    is_float16 = block.precision in MULTI_HEAD_FLASH and not changes.widens
    limit = base.flash_limit(block, form, changes)
    if is_float16 and not limit:
        return "flash", ""
    if slow := base.head_limit(block, changes, LARGEST_EFFICIENT_HEAD):
        return "math", slow
    lengths = block.queries, block.keys
    if not is_float16 and not any(sizes.at_most(SHORTEST_EFFICIENT, each) for each in lengths):
        return "math", f"only float16 runs fused below {SHORTEST_EFFICIENT} tokens"
    unit = ALIGNMENT * (1 if block.precision.is_narrow and not changes.widens else 2)
    if form.bias and not (changes.pads_tokens or sizes.is_multiple(block.queries, unit)):
        return "math", f"with a bias, only multiples of {unit} queries run memory-efficient"
    return "memory-efficient", limit
