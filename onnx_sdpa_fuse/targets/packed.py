"""com.microsoft Attention: MultiHeadAttention's kernels behind one packed projection."""

import onnx_ir as ir

from ..block import Block
from ..emit import projections
from ..emit.builder import Builder
from ..graphs import MICROSOFT
from ..routes import Form, Setting, Spelling
from . import base
from .base import Emitted, Kernel, Operands
from .mha import MultiHeadAttention

# For packed inputs, onnxruntime takes flash attention only from this length.
_SHORTEST_FLASH = 513


class PackedAttention(MultiHeadAttention):
    name = "packed"
    operator = "com.microsoft.Attention"

    def objections(self, block: Block, form: Form, setting: Setting) -> list[str]:
        found = []
        if block.projection is None or block.sink:
            found.append("it needs query, key and value straight from linear layers on one tensor")
        if block.dtype != ir.DataType.FLOAT16 or block.has_wide_scores or setting.device != "cuda":
            found.append("packing is measured to pay only in float16 on CUDA")
        if base.has_odd_heads(block):
            found.append("it cannot pad an odd head size")
        return found + super().objections(block, form, setting)

    def spelling(self, block: Block, form: Form, setting: Setting) -> Spelling:
        # Without cuDNN, a bias on any other length would run on the math kernel.
        return Spelling(pads_tokens=form.bias and not base.is_aligned(block.queries))

    def kernel(self, block: Block, form: Form, spelling: Spelling, setting: Setting) -> Kernel:
        kernel = super().kernel(block, form, spelling, setting)
        is_short = isinstance(block.queries, int) and block.queries < _SHORTEST_FLASH
        is_passed_over = is_short and kernel.older == "flash"
        return kernel._replace(older="memory-efficient") if is_passed_over else kernel

    def emit(
        self, builder: Builder, block: Block, form: Form, operands: Operands, setting: Setting
    ) -> Emitted:
        assert block.projection is not None
        source, extra = builder.view(block.projection.source), operands.extra_tokens
        output = builder.op(
            "Attention",
            source if extra == 0 else builder.pad(source, (0, extra, 0)),
            *projections.packed(builder.shared, block.projection, block.dtype),
            *(None, None, operands.bias),
            domain=MICROSOFT,
            num_heads=block.heads,
            scale=operands.scale,
            unidirectional=1 if form.causal else None,
        )
        output = output if extra == 0 else builder.slice(output, 1, 0, block.queries)
        return Emitted(base.from_rows(output, operands))
