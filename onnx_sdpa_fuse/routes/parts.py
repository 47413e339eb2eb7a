"""Attention whose bias may be larger than a device is sure to bind: a few queries at a time."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.device import Device
from onnx_sdpa_fuse.facts.bias import Add, Scale, Select, Tensor
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.routes.plan import AtMost
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View

TOO_LARGE = "the attention bias is larger than the device is sure to bind"
WHEN = f"if {TOO_LARGE}"  # The doc string of a Loop's body, for reports.


def bias_fits(block: Block, device: Device) -> AtMost | None:
    """Return the condition under which the whole bias can be bound; None if it always can."""
    if device.largest_binding is None:
        return None
    size = _bytes_for_each_query(block) * block.queries
    meaning = f"the bias takes at most {device.largest_binding // 2**20} MiB"
    is_proven = sizes.at_most(size, device.largest_binding)
    return None if is_proven else AtMost(size, device.largest_binding, meaning)


def _bytes_for_each_query(block: Block) -> Size:
    tensors = [block.sink]
    for step in (*block.bias, *(block.twins.masks if block.twins else ())):
        match step:
            case Add(tensor) | Select(tensor) | Scale(Tensor() as tensor):
                tensors.append(tensor)
    views = [each.view for each in tensors if each is not None]
    rows = (block.shape[axis] for axis in (0, 1) if any(e.varies_along(axis) for e in views))
    dtype = FLOAT if block.has_wide_scores else block.dtype
    return sizes.product(rows) * (block.keys + block.extra_keys) * (dtype.bitwidth // 8)


def checked(builder: Builder, bias: ir.Value, fits: AtMost) -> ir.Value:
    """Return `bias`, through a node that fails on the host unless it fits."""
    excess = builder.shape((sizes.derive("floor", fits.small - 1, fits.large),))
    return failing_on_excess(builder, bias, excess)


def failing_on_excess(builder: Builder, value: ir.Value, excess: ir.Value) -> ir.Value:
    """Return `value`, through a node that fails on the host unless the size `excess` is 0."""
    zero = builder.zero_or_failure(excess, TOO_LARGE)
    return builder.op("Reshape", value, builder.op("Add", builder.op("Shape", value), zero))


def in_parts(
    outer: Builder,
    block: Block,
    device: Device,
    query: View,
    bias: View,
    dtype: ir.DataType,
    attend: Callable[[Builder, ir.Value, ir.Value], Sequence[ir.Value]],
) -> ir.Value:
    """Return the rows that `attend` gives for each run of queries and its bias, from a Loop.

    A bias that all queries share is spread over one run at a time.
    """
    assert device.largest_binding is not None
    fitting = sizes.derive("floor", device.largest_binding, _bytes_for_each_query(block))
    step, queries = sizes.derive("max", fitting, 1), query.shape[2]
    inner, names = Builder(outer.opset, outer.names), outer.names
    turn, goes_on = ir.val(names("turn"), INT64, []), ir.val(names("goes_on"), BOOL, [])
    done = ir.val(names("done"), dtype, [None] * 3)
    start = inner.op("Mul", turn, outer.shape((step,)))
    stop = inner.op("Add", start, outer.shape((step,)))
    rows = inner.op("Slice", outer.rows(query), start, stop, inner.shape((1,)))
    own = outer.view(bias.narrowed((0, 1, 2)))
    if bias.varies_along(2):
        own = inner.op("Slice", own, start, stop, inner.shape((2,)))
    else:
        count = inner.op("Gather", inner.op("Shape", rows), inner.shape((1,)))
        own = inner.op("Expand", own, inner.op("Concat", count, inner.shape((1,)), axis=0))
    results = [
        inner.op("Identity", goes_on),
        inner.op("Concat", done, attend(inner, rows, own)[0], axis=1),
    ]
    results[0].dtype, results[1].dtype = BOOL, dtype
    body = ir.Graph([turn, goes_on, done], results, nodes=inner.nodes, name=names("parts"))
    body.doc_string = WHEN
    turns = outer.scalar(sizes.derive("floor", queries + step - 1, step))
    nothing = outer.filled((query.shape[0], 0, query.shape[1] * query.shape[3]), 0, dtype)
    return outer.op("Loop", turns, None, nothing, body=body)
