"""com.microsoft GroupQueryAttention: flash attention with sliding windows and sinks."""

import onnx_ir as ir

from onnx_sdpa_fuse.backends.kernels import LARGEST_FLASH_HEAD, LARGEST_GRID, Kernel
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import MICROSOFT
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.routes import AtMost, Context, MaskForm, OperandChanges
from onnx_sdpa_fuse.passes.attention.targets import base
from onnx_sdpa_fuse.passes.attention.targets.base import Emitted, Operands, Target
from onnx_sdpa_fuse.symbolic import sizes

# A window that hides nothing. Any window keeps the operator off cuDNN and its plans.
_ENDLESS_WINDOW = 2**30


class GroupQueryAttention(Target):
    name = "gqa"
    operator = traits.GROUP_QUERY

    def objections(self, block: Block, form: MaskForm, context: Context) -> list[str]:
        found = []
        if form.bias:
            found.append("with a bias it runs unfused")
        elif form.lengths or not (form.causal and base.appends_in_step(block, form)):
            found.append("it needs causal attention with one new key for each query")
        if block.head_size != block.value_size:
            found.append("it needs equal key and value head sizes")
        if limit := base.head_limit(block, OperandChanges(), LARGEST_FLASH_HEAD):
            found.append(limit)
        if block.sink and any(block.sink.view.varies_along(axis) for axis in (0, 2)):
            found.append("it takes one sink for each head")
        if block.sink and block.is_half:  # In float32 it runs on the CPU, which keeps them.
            found.append("without flash attention, as on a T4, it drops sinks")
        if base.overflows_the_grid(block):
            found.append(f"its kernels take at most {LARGEST_GRID:,} keys of so many channels")
        return found

    def conditions(self, block: Block, form: MaskForm) -> tuple[AtMost, ...]:
        several = (block.batch - 1) * (block.queries - 1) * block.past
        if sizes.at_most(several, 0):
            return ()
        return (AtMost(several, 0, "not several tokens onto a batch's past"),)

    def changes(self, block: Block, form: MaskForm, context: Context) -> OperandChanges:
        return OperandChanges(folds_cache=block.cache is not None)

    def kernel(
        self, block: Block, form: MaskForm, changes: OperandChanges, context: Context
    ) -> Kernel:
        is_plain = _window(block, form, context) is None and block.cap is None and not block.sink
        return Kernel.of("cudnn" if is_plain else "flash", "flash")

    def emit(
        self, builder: Builder, block: Block, form: MaskForm, operands: Operands, context: Context
    ) -> Emitted:
        shared = builder.shared
        last_key = shared.cast(shared.shape((block.keys - 1,)), ir.DataType.INT32)
        total = shared.reshape(shared.shape((block.keys,)), (1,), ())
        sink = None
        if block.sink is not None:
            by_head = block.sink.view.with_axes(block.sink.view.axes[1:2])
            sink = shared.converted(by_head, block.sink.dtype, block.dtype)
        inputs = [
            *map(builder.rows, (operands.query, operands.key, operands.value)),
            *(operands.past or (None, None)),
            shared.op("Expand", last_key, shared.shape((block.batch,))),
            shared.cast(total, ir.DataType.INT32),
            *(None, None, None, None, sink),
        ]
        if builder is not shared and not block.is_half:  # It then runs on the CPU, even with CUDA.
            inputs = [each and builder.fenced(each) for each in inputs]
        output, *present = builder.node(
            "GroupQueryAttention",
            *inputs,
            domain=MICROSOFT,
            outputs=3,  # CUDA needs the present even without a past.
            num_heads=block.heads,
            kv_num_heads=block.kv_heads,
            scale=operands.scale,
            softcap=block.cap,
            local_window_size=_window(block, form, context),
        )
        return Emitted(base.from_rows(output, operands), tuple(present[: len(operands.past)]))


def _window(block: Block, form: MaskForm, context: Context) -> int | None:
    avoids_cudnn = block.is_half and not context.is_steady
    return form.window or (_ENDLESS_WINDOW if avoids_cudnn else None)
