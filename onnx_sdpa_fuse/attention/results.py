"""The values after a block that are only another layout of its result."""

import itertools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Result
from onnx_sdpa_fuse.facts.bias import Tensor
from onnx_sdpa_fuse.facts.layouts import MOST_STEPS, rearranged
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import kind, operand, readers
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.operators import REARRANGING
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.symbolic.views import View


def find_results(value: ir.Value, tensor: Tensor, facts: Facts) -> tuple[Result, ...]:
    """Return `value` and all that follows from it by layout and casts, the nearest first."""

    def following(result: Result) -> Iterator[Result]:
        for node in readers(result.value):
            output = node.outputs[0]
            if operand(node) is not result.value or node.graph is not value.graph:
                continue
            if not facts.has_shape(output):
                continue
            view, dtype = result.tensor.view, facts.dtype(output) or result.tensor.dtype
            # One cast down from float32 can be redone from the fused result; a second cannot.
            is_cast = kind(node) == "Cast" and result.tensor.dtype in (dtype, ir.DataType.FLOAT)
            if kind(node) in REARRANGING and (moved := rearranged(view, node, facts)):
                yield Result(output, Tensor(moved, dtype))
            elif is_cast and dtype in PRECISIONS:
                yield Result(output, Tensor(view, dtype))

    return tuple(itertools.islice(walk([Result(value, tensor)], following), MOST_STEPS))


def replacements_for(
    builder: Builder, results: Sequence[Result], base: View, dtype: ir.DataType
) -> dict[ir.Value, ir.Value]:
    """Each of `results`, made from `base`. The last of a chain comes first, to keep its name."""
    return {
        each.value: builder.converted(each.tensor.view.apply(base), dtype, each.tensor.dtype)
        for each in reversed(results)
    }
