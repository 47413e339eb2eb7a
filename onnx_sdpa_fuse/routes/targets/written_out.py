"""Two products and a Softmax, for the one batch size at which a device's flash kernel idles."""

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import Kernel
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.routes.plan import Context, MaskForm, OperandChanges
from onnx_sdpa_fuse.routes.targets.base import Emitted, Operands, Target
from onnx_sdpa_fuse.symbolic.views import View


class WrittenOut(Target):
    name = "written out"
    operator = "Softmax"

    def objections(self, block: Block, form: MaskForm, context: Context) -> list[str]:
        has_extras = block.bias or block.cache or block.sink or block.cap or block.is_grouped
        is_plain = not has_extras and not block.has_wide_scores and block.precision.is_narrow
        return [] if is_plain else ["it is measured to gain only on plain attention in 16 bits"]

    def changes(self, block: Block, form: MaskForm, context: Context) -> OperandChanges:
        return OperandChanges()

    def kernel(
        self, block: Block, form: MaskForm, changes: OperandChanges, context: Context
    ) -> Kernel:
        return Kernel("math", "math", "math")

    def emit(
        self, builder: Builder, block: Block, form: MaskForm, operands: Operands, context: Context
    ) -> Emitted:
        def one_row(view: View) -> ir.Value:
            """A later run sees from these sizes that the block must stay."""
            return builder.op("Reshape", builder.view(view), builder.shape((1, *view.shape[1:])))

        scale = block.scale if operands.scale is None else operands.scale
        query = builder.op("Mul", one_row(operands.query), builder.constant(scale, block.dtype))
        scores = builder.op("MatMul", query, one_row(operands.key.transpose((0, 1, 3, 2))))
        weights = builder.op("Softmax", scores, axis=3)
        output = builder.op("MatMul", weights, one_row(operands.value))
        return Emitted(View.of(output, (*block.shape[:3], block.value_size)))
