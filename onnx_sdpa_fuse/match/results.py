"""The values after a block that are only another layout of its result."""

import onnx_ir as ir

from ..block import Result, Tensor
from ..facts.store import Facts
from ..graphs import kind, operand, readers
from .layouts import MOST_STEPS, REARRANGING, rearranged


def find_results(value: ir.Value, tensor: Tensor, facts: Facts) -> tuple[Result, ...]:
    """`value` and all that follows from it by layout and casts, in the order found."""
    results = [Result(value, tensor)]
    for result in results:
        for node in readers(result.value):
            output = node.outputs[0]
            if operand(node) is not result.value or node.graph is not value.graph:
                continue
            if not facts.has_shape(output) or len(results) >= MOST_STEPS:
                continue
            view, dtype = result.tensor.view, facts.dtype(output) or result.tensor.dtype
            # One cast down from float32 can be redone from the fused result; a second cannot.
            is_cast = kind(node) == "Cast" and result.tensor.dtype in (dtype, ir.DataType.FLOAT)
            if kind(node) in REARRANGING and (moved := rearranged(view, node, facts)):
                results.append(Result(output, Tensor(moved, dtype)))
            elif is_cast and dtype.is_floating_point() and dtype.bitwidth in (16, 32):
                results.append(Result(output, Tensor(view, dtype)))
    return tuple(results)
