"""com.microsoft Attention: MultiHeadAttention's kernels behind one packed projection."""

import dataclasses

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import SHORTEST_PACKED_FLASH, Kernel, is_aligned
from onnx_sdpa_fuse.facts.linear import joined
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import MICROSOFT
from onnx_sdpa_fuse.routes.plan import Context, MaskForm, OperandChanges
from onnx_sdpa_fuse.routes.targets import base
from onnx_sdpa_fuse.routes.targets.base import Emitted, Operands
from onnx_sdpa_fuse.routes.targets.mha import MultiHeadAttention, has_tensorrt_kernel
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import View


class ProjectingAttention(MultiHeadAttention):
    name = "packed"
    operator = operators.PROJECTING_ATTENTION
    projects = True

    def objections(self, block: Block, form: MaskForm, context: Context) -> list[str]:
        found = []
        is_straight = not (block.sink or block.rotary or block.cache or block.query_scales)
        is_straight = is_straight and len({layer.width for layer in block.projections}) == 1
        if not is_straight or not any(layer.bias for layer in block.projections):
            found.append("it needs query, key and value straight from linear layers on one tensor")
        if form.bias and block.twins:
            found.append("it takes no more keys than queries")
        if base.has_blind_queries(block, form, context):
            found.append("it cannot zero the queries that see no key")
        if any(layer.encoding for layer in block.projections):
            found.append("it takes no quantised weights")
        if drawback := context.backend.drawback(self.operator, block.dtype):
            found.append(drawback)
        elif block.has_wide_scores:
            found.append("it cannot run in float32, as the scores need")
        if base.has_odd_heads(block) or base.flash_head(block, context):
            found.append("it cannot pad an odd head size")
        return found + super().objections(block, form, context)

    def changes(self, block: Block, form: MaskForm, context: Context) -> OperandChanges:
        # Without cuDNN, a bias on any other length would run on the math kernel.
        is_ragged = not (is_aligned(block.queries) or context.device.takes_any_bias)
        return OperandChanges(pads_tokens=form.bias and is_ragged)

    def kernel(
        self, block: Block, form: MaskForm, changes: OperandChanges, context: Context
    ) -> Kernel:
        kernel = super().kernel(block, form, changes, context)
        if kernel.ampere == "flash" and sizes.at_most(block.queries, SHORTEST_PACKED_FLASH - 1):
            return kernel._replace(ampere=kernel.turing)
        return kernel

    def _suits_tensorrt(self, block: Block, form: MaskForm, changes: OperandChanges) -> bool:
        return not (form.bias or form.causal) and has_tensorrt_kernel(block)

    def emit(
        self, builder: Builder, block: Block, form: MaskForm, operands: Operands, context: Context
    ) -> Emitted:
        layer, extra = joined(builder, block.projections, block.dtype), operands.extra_tokens
        assert layer.bias is not None
        if form.in_parts:  # It takes all the queries at once, but its weights serve the parts too.
            rows = builder.split(layer.emit(builder), -1, [e.width for e in block.projections])
            query, key, value = (View.by_head(each, operands.query.shape) for each in rows)
            apart = dataclasses.replace(operands, query=query, key=key, value=value)
            return super().emit(builder, block, form, apart, context)
        output = builder.op(
            "Attention",
            *map(
                builder.view,
                (builder.padded(layer.source, 1, extra, block.dtype), layer.weights, layer.bias),
            ),
            *(None, None, operands.bias),
            domain=MICROSOFT,
            num_heads=block.heads,
            scale=operands.scale,
            unidirectional=1 if form.causal else None,
        )
        output = output if extra == 0 else builder.slice(output, 1, 0, block.queries)
        return Emitted(base.from_rows(output, operands))
