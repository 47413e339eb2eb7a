"""The standard Attention operator: never builds a cuDNN plan, but needs opset 23 or 24."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import (
    FASTEST_TILED_HEAD,
    KEY_ALIGNMENT,
    LARGEST_EFFICIENT_HEAD,
    LONGEST_UNTILED,
    Kernel,
)
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.routes.plan import Context, MaskForm, OperandChanges
from onnx_sdpa_fuse.routes.targets import base
from onnx_sdpa_fuse.routes.targets.base import Emitted, Operands, Target
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import View


class Attention(Target):
    name = "attention"
    operator = operators.STANDARD_ATTENTION

    def opset(self, form: MaskForm) -> int:
        return 24 if form.lengths else 23

    def objections(self, block: Block, form: MaskForm, context: Context) -> list[str]:
        found = []
        if objection := context.opset_objection(self.opset(form)):
            found.append(objection)
        if form.window is not None:
            found.append("it has no sliding window")
        if block.sink and not form.bias:
            found.append("it takes a sink only as one more key of a bias")
        if form.causal and not context.backend.is_onnxruntime and block.queries != block.keys:
            found.append("runtimes differ on a causal flag with more keys than queries")
        offsets = (0, block.past) if base.can_fold_cache(block) else (0,)
        if form.causal and not form.lengths and form.offset not in offsets:
            found.append("without a past, its causal flag starts at the first key")
        return found

    def drawbacks(self, block: Block, form: MaskForm, context: Context) -> list[str]:
        is_masked = block.bias and (form.bias or form.causal)
        is_plain = not (is_masked or block.sink or block.cache or block.cap or block.is_grouped)
        if not (context.device.tiles_attention and is_plain) or sizes.at_most(
            block.queries, LONGEST_UNTILED
        ):
            return []
        if not sizes.at_most(2, block.batch * block.heads):
            return ["on the CPU, it gives each head of each row only one thread"]
        # Cross attention of an open length may be a decoder's, with one query.
        has_many_queries = block.queries == block.keys or isinstance(block.queries, int)
        if has_many_queries and sizes.at_most(block.head_size, FASTEST_TILED_HEAD):
            return ["on the CPU, it is slower on long inputs than working in tiles"]
        return []

    def changes(self, block: Block, form: MaskForm, context: Context) -> OperandChanges:
        folds = base.can_fold_cache(block) and not (form.lengths or form.square or block.sink)
        folds = folds and form.offset in (None, block.past) and not (form.bias and block.twins)
        if base.overflows_the_grid(block) or not context.backend.is_onnxruntime:
            return OperandChanges(repeats_heads=block.is_grouped)
        if not context.device.chooses_kernels:
            return OperandChanges(folds_cache=folds)
        one_query = form.one_query or block.queries == 1
        # Many queries with a bias need padded keys to leave the slow kernel, which a past forbids.
        folds = folds and (one_query or not form.bias or not context.guards)
        is_ragged = not _has_aligned_keys(block)
        return OperandChanges(
            folds_cache=folds,
            repeats_heads=block.is_grouped
            and not (block.precision.is_narrow or folds or one_query or block.has_fixed_cache),
            stacks_groups=block.is_grouped and form.bias and one_query,
            pads_keys=form.bias and is_ragged and not (folds or one_query or context.is_decoding),
            pads_heads=base.has_odd_heads(block) and not (folds or one_query),
        )

    def kernel(
        self, block: Block, form: MaskForm, changes: OperandChanges, context: Context
    ) -> Kernel:
        limit = base.flash_limit(block, form, changes)
        if (
            not limit
            and form.offset == 0
            and not (form.square or form.lengths)
            and block.queries != block.keys
            and not changes.folds_cache
        ):
            limit = "flash attention aligns its causal flag with the last key"
        if not limit:
            return Kernel.of("cudnn" if form.lengths and block.queries == 1 else "flash", "flash")
        is_grouped = block.is_grouped and not (changes.repeats_heads or changes.stacks_groups)
        slow = base.head_limit(block, changes, LARGEST_EFFICIENT_HEAD)
        if is_grouped and not block.precision.is_narrow:
            slow = base.FLOAT32_HINT
        if block.head_size != block.value_size and (is_grouped or changes.folds_cache):
            slow = limit
        if form.bias and not (changes.pads_keys or _has_aligned_keys(block)):
            slow = (
                slow or f"with a bias, only multiples of {KEY_ALIGNMENT} keys run memory-efficient"
            )
        if slow:
            return Kernel.of("math", "math", slow)
        return Kernel.of("memory-efficient", "memory-efficient", limit)

    def emit(
        self, builder: Builder, block: Block, form: MaskForm, operands: Operands, context: Context
    ) -> Emitted:
        views = operands.query, operands.key, operands.value
        is_sized = all(isinstance(view.shape[3], int) for view in views)
        by_head = base.is_stored_by_head(operands.key, operands.value) or not is_sized
        by_head = by_head or not context.backend.is_onnxruntime
        dtype = ir.DataType.FLOAT if operands.changes.widens else block.dtype
        inputs = [builder.view(v) if by_head else _rows(builder, v, dtype) for v in views]
        past = operands.past or (None, None)
        output, *present = builder.node(
            "Attention",
            *inputs,
            operands.bias,
            *past,
            operands.counts.keys if form.lengths and operands.counts else None,
            outputs=1 + len(operands.past),
            q_num_heads=None if by_head else operands.query.shape[1],
            kv_num_heads=None if by_head else operands.key.shape[1],
            scale=operands.scale,
            softcap=block.cap,
            is_causal=1 if form.causal else None,
        )
        if by_head:
            shape = (*operands.query.shape[:3], operands.value.shape[3])
            return Emitted(View.of(output, shape), tuple(present))
        return Emitted(base.from_rows(output, operands), tuple(present))


def _has_aligned_keys(block: Block) -> bool:
    return sizes.is_multiple(block.keys + block.extra_keys, KEY_ALIGNMENT)


def _rows(builder: Builder, view: View, dtype: ir.DataType) -> ir.Value:
    """onnx infers a width of 0 from an input whose width it cannot see, so spell it out."""
    value, width = builder.rows(view), view.shape[1] * view.shape[3]
    if value.shape is not None and len(value.shape) == 3 and value.shape[2] == width:
        return value
    rows = builder.op("Reshape", value, builder.shape((0, 0, width)))
    if isinstance(width, int):  # Within a branch, onnx does not see the outer constant either.
        rows.dtype, rows.shape = dtype, ir.Shape([None, None, width])
    return rows
