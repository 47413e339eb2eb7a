"""Nodes that change nothing."""

from collections.abc import Callable

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, operand, produced_by
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.precisions import NARROW_TYPES


def cast_source(
    value: ir.Value, wanted: ir.DataType | None, dtype_of: Callable[[ir.Value], ir.DataType | None]
) -> ir.Value | None:
    """Return an existing value that equals `value` cast to `wanted`.

    That is `value` itself if it has the type, or the 16-bit value that it was widened from.
    """
    if wanted is None:
        return None
    if dtype_of(value) == wanted:
        return value
    widening = produced_by(value, *operators.CASTS)
    is_widened = widening is not None and dtype_of(value) == FLOAT and wanted in NARROW_TYPES
    return (
        operand(widening)
        if widening and is_widened and dtype_of(operand(widening)) == wanted
        else None
    )


def idle_source(node: ir.Node, facts: Facts) -> ir.Value | None:
    """Return the earlier value that the result of a Cast, Identity or Pad equals, if any."""
    if kind(node) in (*operators.CASTS, "Identity"):
        return cast_source(operand(node), facts.dtype(node.outputs[0]), facts.dtype)
    if kind(node) == "Pad" and facts.is_size(amounts := operand(node, 1)):
        return None if any(facts.sizes(amounts)) else operand(node)
    return None
