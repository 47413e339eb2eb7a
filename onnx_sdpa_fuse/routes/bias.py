"""The bias of a block as one tensor that every kernel reads as the original graph did."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block, Twins
from onnx_sdpa_fuse.facts.bias import Add, BiasStep, Floor, HideFuture, Scale, Select, Tensor
from onnx_sdpa_fuse.facts.ranges import FILL
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.precisions import PRECISIONS, SHORT_TYPES
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import View, merged

# Kernels give zeros or NaN for a row of values near the lowest float, where the original gives the
# mean of V, and search each row for its first higher value at a cost several times the attention's.
# So such values are raised, in their order, to `-_GAIN * sqrt(-x)`, and -inf to a floor.
_GAIN = 2.0**33


class Bias(NamedTuple):
    value: ir.Value
    shape: Shape  # Of rank 4, with 1 on each axis along which it does not vary.
    dtype: ir.DataType


def combined(builder: Builder, block: Block, steps: Sequence[BiasStep] | None = None) -> Bias:
    """The steps of the bias, carried out on tensors no larger than they need to be."""
    dtype = _working_type(block)
    bias: Bias | None = None
    for step in block.bias if steps is None else steps:
        bias = _after(builder, block, step, bias, dtype)
    return bias or Bias(builder.constant([[[[0]]]], dtype), (1, 1, 1, 1), dtype)


def without_repeats(block: Block) -> tuple[Size, Block]:
    """How often the bias recurs along the batch, as it does for each image, and one round of it."""
    terms = [step for step in block.bias if isinstance(step, Add)]
    axes = [merged(each.term.view.axes[0]) for each in terms if each.term.view.varies_along(0)]
    firsts = {axis[0] for axis in axes}
    if (
        len(terms) < len(block.bias)
        or block.extra_keys != 0
        or len(firsts) != 1
        or axes[0][0].stride != 0
    ):
        return 1, block

    def once(step: Add) -> Add:
        view = step.term.view
        batch = merged(view.axes[0])[1:] if view.varies_along(0) else ()
        return dataclasses.replace(
            step, term=Tensor(view.with_axes((batch, *view.axes[1:])), step.term.dtype)
        )

    return axes[0][0].size, dataclasses.replace(block, bias=tuple(map(once, terms)))


def _bounded(builder: Builder, block: Block, dtype: ir.DataType) -> Bias:
    """The mask is raised first, and once for all layers. Soft terms then add their own."""
    soft = combined(builder, block, block.position_bias)
    if block.position_bias and not block.mask_bias:
        return soft
    hard = _raised_above_lowest(builder, combined(builder, block, block.mask_bias), block, dtype)
    if not block.position_bias:
        return hard
    shape = sizes.broadcast_shapes(soft.shape, hard.shape)
    return Bias(builder.op("Add", soft.value, hard.value), shape, hard.dtype)


def prepared(builder: Builder, block: Block, dtype: ir.DataType, extra_keys: Size) -> Bias:
    """The bias for an operator of `dtype`, with twins, the sink and hidden keys appended."""
    bias = with_all_keys(builder, _bounded(builder, block, dtype), block.keys)
    if block.twins is not None:
        bias = _with_twins(builder, as_view(builder, bias, dtype), block.twins, dtype)
    if block.sink is not None:
        bias = _with_sink(builder, bias, block.sink)
    extra_keys -= block.extra_keys
    if extra_keys != 0:
        amounts = builder.shape((*[0] * 7, extra_keys))
        value = builder.op("Pad", bias.value, amounts, builder.constant(-math.inf, bias.dtype))
        bias = Bias(value, (*bias.shape[:3], bias.shape[3] + extra_keys), bias.dtype)
    return bias


def with_all_keys(builder: Builder, bias: Bias, keys: Size) -> Bias:
    return _widened(builder, bias, (*bias.shape[:3], keys))


def with_more_queries(builder: Builder, bias: Bias, count: Size) -> Bias:
    batch, heads, queries, keys = bias.shape
    if count == 0 or queries == 1:
        return bias
    value = builder.op("Pad", bias.value, builder.shape((*[0] * 6, count, 0)))
    return Bias(value, (batch, heads, queries + count, keys), bias.dtype)


def _has_visible_key(builder: Builder, block: Block) -> Bias:
    """For each row of the bias, whether any of it is above -inf."""
    bias = combined(builder, block)
    # Compare first: a maximum over -inf differs between the CPU and CUDA.
    is_finite = builder.op("Greater", bias.value, builder.constant(-math.inf, bias.dtype))
    count = builder.sum(builder.cast(is_finite, FLOAT), 3)
    flags = builder.op("Greater", count, builder.constant(0))
    return Bias(flags, (*bias.shape[:3], 1), ir.DataType.BOOL)


def sees_a_key(builder: Builder, block: Block) -> Bias:
    """For each row of the mask, whether any of it is above the fills that wipe out a score."""
    mask = combined(builder, block, block.mask_bias)
    highest = builder.along("ReduceMax", mask.value, 3)
    flags = builder.op("Greater", highest, builder.constant(FILL, mask.dtype))
    return Bias(flags, (*mask.shape[:3], 1), ir.DataType.BOOL)


def row_factor(builder: Builder, block: Block) -> Bias | None:
    """What each row of the output must be multiplied by, where that may not be 1."""
    if (again := block.second_mask) is not None:
        mask = _read(builder, again.condition, FLOAT)
        value = mask.value if again.keeps_on else builder.op("Sub", builder.constant(1), mask.value)
        return Bias(builder.along("ReduceMax", value, 3), (*mask.shape[:3], 1), FLOAT)
    if block.zeroes_empty_rows and block.mask.may_be_infinite and not block.sink:
        return _has_visible_key(builder, block)
    return None


def as_view(builder: Builder, bias: Bias, dtype: ir.DataType) -> View:
    return View.of(
        bias.value if bias.dtype == dtype else builder.cast(bias.value, dtype), bias.shape
    )


def _working_type(block: Block) -> ir.DataType:
    def needs_more(step: BiasStep) -> bool:
        if isinstance(step, Select):
            return -math.inf < step.fill < -block.precision.largest
        return isinstance(step, Add) and step.term.dtype != block.dtype

    fits = block.precision.has_short_range and not any(map(needs_more, block.bias))
    return block.dtype if fits else FLOAT


def _read(builder: Builder, tensor: Tensor, dtype: ir.DataType) -> Bias:
    view = tensor.view.narrowed()
    return Bias(builder.converted(view, tensor.dtype, dtype), view.shape, dtype)


def _after(
    builder: Builder, block: Block, step: BiasStep, bias: Bias | None, dtype: ir.DataType
) -> Bias:
    def number(content: float) -> Bias:
        return Bias(builder.constant(content, dtype), (1, 1, 1, 1), dtype)

    def op(op_type: str, *parts: Bias) -> Bias:
        shape = sizes.broadcast_shapes(*(part.shape for part in parts))
        return Bias(builder.op(op_type, *(part.value for part in parts)), shape, dtype)

    if bias is None and isinstance(step, Add) and step.sign > 0:
        return _read(builder, step.term, dtype)
    bias = bias or number(0)
    match step:
        case Add(term, sign):
            return op("Add" if sign > 0 else "Sub", bias, _read(builder, term, dtype))
        case Select(condition, keeps_on, fill):
            branches = (bias, number(fill)) if keeps_on else (number(fill), bias)
            return op("Where", _read(builder, condition, ir.DataType.BOOL), *branches)
        case Scale(factor, divides):
            by = _read(builder, factor, dtype) if isinstance(factor, Tensor) else number(factor)
            return op("Div" if divides else "Mul", bias, by)
        case Floor(lowest):
            return op("Max", bias, number(max(lowest, float(dtype.min))))
        case HideFuture(offset):
            last = builder.op(
                "Add", positions(builder, block.queries, 2), builder.on_device(offset)
            )
            is_future = builder.op("Greater", positions(builder, block.keys, 3), last)
            future = Bias(is_future, (1, 1, block.queries, block.keys), ir.DataType.BOOL)
            return op("Where", future, number(-math.inf), bias)
        case _:
            return op("Where", op("Greater", bias, number(step.lowest)), bias, number(-math.inf))


def positions(builder: Builder, size: Size, axis: int) -> ir.Value:
    """0, 1, 2, ... along one of four axes."""
    shape = tuple(size if each == axis else 1 for each in range(4))
    return builder.reshape(builder.range(size), (size,), shape)


def _raised_above_lowest(builder: Builder, bias: Bias, block: Block, dtype: ir.DataType) -> Bias:
    value, levels = bias.value, block.bare_mask.levels
    floor = PRECISIONS[dtype].mask_floor
    if dtype not in SHORT_TYPES and (levels is None or sum(each <= floor for each in levels) > 1):
        root = builder.op("Sqrt", builder.op("Abs", value))
        value = builder.op("Max", value, builder.op("Mul", root, builder.constant(-_GAIN)))
    if levels is None or min(levels) < floor:
        value = builder.op("Max", value, builder.constant(floor, bias.dtype))
    return bias._replace(value=value)


def _widened(builder: Builder, bias: Bias, shape: Shape) -> Bias:
    return Bias(builder.view(View.of(bias.value, bias.shape).expand(shape)), shape, bias.dtype)


def _with_twins(builder: Builder, bias: View, twins: Twins, dtype: ir.DataType) -> Bias:
    """Each key keeps its bias where all masks are open. Elsewhere its twin gets it."""
    whole, shape = builder.view(bias), bias.shape
    own = whole
    twin = floor = builder.constant(PRECISIONS[dtype].mask_floor, dtype)
    for mask in twins.masks:
        flags = _read(builder, mask.condition, ir.DataType.BOOL)
        is_open = flags.value if mask.keeps_on else builder.op("Not", flags.value)
        own = builder.op("Where", is_open, own, floor)
        twin = builder.op("Where", is_open, twin, whole)
        shape = sizes.broadcast_shapes(shape, flags.shape)
    return Bias(builder.op("Concat", own, twin, axis=3), (*shape[:3], 2 * shape[3]), dtype)


def _with_sink(builder: Builder, bias: Bias, sink: Tensor) -> Bias:
    column = _read(builder, sink, bias.dtype)
    rows = sizes.broadcast_shapes(bias.shape[:3], column.shape[:3])
    parts = (_widened(builder, each, (*rows, each.shape[3])).value for each in (bias, column))
    return Bias(builder.op("Concat", *parts, axis=3), (*rows, bias.shape[3] + 1), bias.dtype)
