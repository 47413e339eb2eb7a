"""Attention on tensors that may be larger than a device is sure to bind.

A large bias is served a few queries at a time. Any other tensor that is too large fails the run, as
do more keys than its kernel can sum.
"""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.device import Device
from onnx_sdpa_fuse.facts.bias import Add, Scale, Select, Tensor
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, INT64
from onnx_sdpa_fuse.routes.chunks import as_chunks
from onnx_sdpa_fuse.routes.flash_limits import TOO_MANY_KEYS, keys_fit
from onnx_sdpa_fuse.routes.plan import AtMost, Route
from onnx_sdpa_fuse.routes.targets.written_out import WrittenOut
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View

TOO_LARGE = "a tensor of attention is larger than the device is sure to bind"
# The doc string of a Loop's body, for reports.
WHEN = "if the bias is larger than the device is sure to bind"


def bias_fits(block: Block, device: Device) -> AtMost | None:
    """Return the condition under which the whole bias can be bound; None if it always can."""
    if device.largest_binding is None:
        return None
    size = _bytes_for_each_query(block) * block.queries
    return _unless_proven(size, device.largest_binding, "the bias")


def operands_fit(block: Block, route: Route, device: Device) -> AtMost | None:
    """Return the same for the queries, the keys and the values, which cannot come in parts."""
    if device.largest_binding is None:
        return None
    block, changes = as_chunks(block, route.form), route.changes
    keys = block.keys + (block.extra_keys if route.form.bias else 0)
    key_heads = block.heads if changes.repeats_heads else block.kv_heads
    rows = sizes.derive("max", block.heads * block.queries, key_heads * keys)
    width = (FLOAT if changes.widens else block.dtype).bitwidth // 8
    size = block.batch * rows * (changes.padded_head or block.head_size) * width
    return _unless_proven(size, device.largest_binding, "each of queries, keys and values")


def value_fits(value: ir.Value, facts: Facts, device: Device) -> AtMost | None:
    """Return the same for any one tensor whose shape is known."""
    dtype = facts.dtype(value)
    if device.largest_binding is None or dtype is None or not facts.has_shape(value):
        return None
    size = sizes.product(facts.shape(value)) * (dtype.bitwidth // 8)
    return _unless_proven(size, device.largest_binding, "its input")


def limits(block: Block, route: Route, device: Device) -> dict[AtMost, str]:
    """Return the conditions that no other route lifts, each with the error of a run without it."""
    found = {operands_fit(block, route, device): TOO_LARGE}
    if not route.changes.widens and route.operator != WrittenOut.operator:
        found[keys_fit(as_chunks(block, route.form), block.precision, device)] = TOO_MANY_KEYS
    return {fits: problem for fits, problem in found.items() if fits}


def _unless_proven(size: Size, limit: int, what: str) -> AtMost | None:
    meaning = f"{what} takes at most {limit // 2**20} MiB"
    return None if sizes.at_most(size, limit) else AtMost(size, limit, meaning)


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


def checked(builder: Builder, value: ir.Value, problems: Mapping[AtMost, str]) -> ir.Value:
    """Return `value`, through nodes that fail on the host unless each condition holds."""
    excesses = {
        problem: builder.shape((sizes.derive("floor", fits.small - 1, fits.large),))
        for fits, problem in problems.items()
    }
    return failing_on_excess(builder, value, excesses)


def failing_on_excess(
    builder: Builder, value: ir.Value, excesses: Mapping[str, ir.Value]
) -> ir.Value:
    """Return `value`, through nodes that fail on the host unless each problem's size is 0."""
    shape = builder.op("Shape", value)
    for problem, excess in excesses.items():
        shape = builder.op("Add", shape, builder.zero_or_failure(excess, problem))
    return builder.op("Reshape", value, shape)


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
