"""com.microsoft GroupQueryAttention: flash attention with sliding windows and sinks."""

from collections.abc import Iterable

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import OPERANDS, Block, Rotary
from onnx_sdpa_fuse.backends.kernels import LARGEST_FLASH_HEAD, LARGEST_GRID, Kernel
from onnx_sdpa_fuse.backends.releases import WINDOW
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import attribute
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT32
from onnx_sdpa_fuse.routes.plan import AtMost, Context, MaskForm, OperandChanges
from onnx_sdpa_fuse.routes.targets import base
from onnx_sdpa_fuse.routes.targets.base import Counts, Emitted, Operands, Target
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

# A window that hides nothing keeps the operator off cuDNN and its plans, though flash attention
# then takes up to twice as long. A sink of minus infinity would cost nothing, but without flash
# attention any sink counts as 0.
_ENDLESS_WINDOW = 2**30
_ROTARY_ALIGNMENT = 16
_SHARES_ITS_CACHE = "past and present are one buffer"  # A doc string, for people.


class GroupQueryAttention(Target):
    name = "gqa"
    operator = operators.GROUP_QUERY

    def objections(self, block: Block, form: MaskForm, context: Context) -> list[str]:
        found = []
        if form.bias:
            found.append("with a bias it runs unfused")
        elif form.lengths or not (form.causal and base.appends_in_step(block, form)):
            found.append("it needs causal attention with one new key for each query")
        if not context.backend.has_feature(WINDOW) and form.window:
            found.append(f"its window is wrong in {context.backend.name}")
        if block.head_size != block.value_size:
            found.append("it needs equal key and value head sizes")
        if limit := base.head_limit(block, OperandChanges(), LARGEST_FLASH_HEAD):
            found.append(limit)
        if block.sink and any(block.sink.view.varies_along(axis) for axis in (0, 2)):
            found.append("it takes one sink for each head")
        # In float32 it runs on the CPU, which keeps them.
        has_flash = form.has_flash or context.device.flash_head_multiple is not None
        if block.sink and block.precision.is_narrow and not has_flash:
            found.append("without flash attention, as on a T4, it drops sinks")
        if base.overflows_the_grid(block):
            found.append(f"its kernels take at most {LARGEST_GRID:,} keys of so many channels")
        return found

    def gains_from_feeders(self, block: Block, form: MaskForm, context: Context) -> bool:
        """The kernel that rotates is no faster than RotaryEmbedding, but its norms cost nothing.

        An endless window would cost as much as they save.
        """
        has_norms = block.rotary is not None and bool(block.rotary.norms)
        is_free = _window(block, form, context) == form.window
        return has_norms and is_free and block.cache is None and _can_rotate(block)

    def conditions(self, block: Block, form: MaskForm) -> tuple[AtMost, ...]:
        several = (block.batch - 1) * (block.queries - 1) * block.past
        if form.one_query or sizes.at_most(several, 0):
            return ()
        return (AtMost(several, 0, "not several tokens onto a batch's past"),)

    def changes(self, block: Block, form: MaskForm, context: Context) -> OperandChanges:
        rotates = form.takes_feeders and _can_rotate(block)
        is_packed = (
            block.joined_qkv is not None
            and not block.query_scales
            and (rotates or not block.rotary)
        )
        return OperandChanges(
            folds_cache=block.cache is not None,
            folds_rotary=rotates,
            joins_operands=form.takes_feeders and is_packed,
        )

    def kernel(
        self, block: Block, form: MaskForm, changes: OperandChanges, context: Context
    ) -> Kernel:
        is_plain = _window(block, form, context) is None and block.cap is None and not block.sink
        return Kernel.of("cudnn" if is_plain else "flash", "flash")

    def emit(
        self, builder: Builder, block: Block, form: MaskForm, operands: Operands, context: Context
    ) -> Emitted:
        counts = operands.counts
        is_shared = counts is not None and counts.total is not None
        total = block.keys if counts is None or counts.total is None else counts.total
        inputs = {
            **dict(zip(OPERANDS, _tokens(builder, block, operands), strict=False)),
            **dict(zip(("past_key", "past_value"), operands.past, strict=False)),
            "lengths": _last_keys(builder, block, counts),
            "size": builder.cast(builder.scalar(total), INT32),
        }
        rotary = block.rotary if operands.changes.folds_rotary else None
        if rotary:
            inputs |= _angles(builder, block, rotary, total)
        if rotary and rotary.norms:
            inputs["query_gain"], inputs["key_gain"] = (each.gain for each in rotary.norms)
        if block.sink is not None:
            by_head = block.sink.view.with_axes(block.sink.view.axes[1:2])
            inputs["sinks"] = builder.converted(by_head, block.sink.dtype, block.dtype)
        window = _window(block, form, context)
        if counts and counts.queries:
            inputs["query_lengths"] = builder.cast(counts.queries, INT32)
            window = form.window  # These keep it off cuDNN too, and flash is faster without one.
        inputs = counts.adapt(inputs) if counts else inputs
        numbers = [each.epsilon for each in rotary.norms] if rotary and "key_gain" in inputs else []
        epsilons = dict(zip(operators.HEAD_NORM_EPSILONS, numbers, strict=False))
        output, *present = builder.results(
            self.operator,
            *map(inputs.get, operators.record(self.operator).inputs),
            outputs=3,  # CUDA needs the present even without a past.
            num_heads=block.heads,
            kv_num_heads=block.kv_heads,
            scale=operands.scale,
            softcap=block.cap,
            local_window_size=window,
            do_rotary=1 if rotary else None,
            rotary_interleaved=attribute(rotary.node, "interleaved") if rotary else None,
            **epsilons,
        )
        output.dtype = block.dtype
        if is_shared and (node := output.producer()):
            node.doc_string = _SHARES_ITS_CACHE
        return Emitted(base.from_rows(output, operands), tuple(present[: len(operands.past)]))


def _can_rotate(block: Block) -> bool:
    widths = (block.head_size, 2 * block.rotary.tables[0].shape[1]) if block.rotary else (1,)
    return all(sizes.is_multiple(width, _ROTARY_ALIGNMENT) for width in widths)


def _tokens(builder: Builder, block: Block, operands: Operands) -> Iterable[ir.Value]:
    if operands.changes.joins_operands and block.joined_qkv is not None:
        return [builder.view(block.joined_qkv)]
    query, key, value = map(builder.rows, (operands.query, operands.key, operands.value))
    if not operands.changes.folds_rotary:
        # On CUDA, onnxruntime would fold a RotaryEmbedding before the query into this node as it
        # loads, and then crash or read the wrong angles. It does not look through a Reshape.
        query = builder.op("Reshape", query, builder.shape((0, 0, -1)))
    return query, key, value


def _last_keys(builder: Builder, block: Block, counts: Counts | None) -> ir.Value:
    if counts is None:
        last = builder.on_device(block.keys - 1, INT32)
        return builder.op("Expand", last, builder.shape((block.batch,)))
    last = builder.op("Sub", counts.keys, builder.constant(1, counts.keys.dtype or FLOAT))
    if counts.queries:  # Only then can a row be empty.
        last = builder.op("Relu", last)
    return builder.cast(last, INT32)


def _angles(builder: Builder, block: Block, rotary: Rotary, total: Size) -> dict[str, ir.Value]:
    cos, sin = (builder.long_table(table, total, block.dtype) for table in rotary.tables)
    # Only CUDA gives each token of a prompt its own position. The CPU counts on from the first.
    return {"cos": cos, "sin": sin, "positions": rotary.positions}


def _window(block: Block, form: MaskForm, context: Context) -> int | None:
    avoids_cudnn = context.builds_plans(block) and not context.is_steady
    avoids_cudnn = avoids_cudnn and context.backend.has_feature(WINDOW)
    return form.window or (_ENDLESS_WINDOW if avoids_cudnn else None)
