"""The values after a block that are only another layout of its result."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.facts.bias import Tensor
from onnx_sdpa_fuse.facts.layouts import MOST_STEPS, rearranged
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import kind, operand, readers
from onnx_sdpa_fuse.graph.traits import REARRANGING
from onnx_sdpa_fuse.passes.attention.block import Result
from onnx_sdpa_fuse.symbolic.views import View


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


def replacements_for(
    builder: Builder, results: Sequence[Result], base: View, dtype: ir.DataType
) -> dict[ir.Value, ir.Value]:
    """Each of `results`, made from `base`. The last of a chain comes first, to keep its name."""
    return {
        each.value: builder.converted(each.tensor.view.apply(base), dtype, each.tensor.dtype)
        for each in reversed(results)
    }
