"""Declare what is proven about shapes, before guards move values into branches.

onnxruntime infers few shapes within a branch, and a traced model declares none. Without them it
would skip fusions of its own that it makes in the original.
"""

import functools

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.edit import Edit


def declare_shapes(graph: ir.Graph, facts: Facts, edit: Edit) -> None:
    """Give every float value in rows of tokens its shape, with one name for each size."""
    name_of_size = functools.cache(
        lambda size: size if isinstance(size, int) else edit.names("size")
    )
    for value in (each for node in graph for each in node.outputs):
        dtype = facts.dtype(value)
        is_rows = facts.has_shape(value) and facts.rank(value) == 3
        if is_rows and dtype and dtype.is_floating_point() and not value.is_graph_output():
            edit.declare(value, dtype, ir.Shape(map(name_of_size, facts.shape(value))))
