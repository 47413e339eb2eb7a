"""The shared cache of a converted model, as the structure of its graph shows it."""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    input_with_role,
    inputs_with_role,
    kind,
    operand,
    operands,
    outputs_with_role,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_array
from onnx_sdpa_fuse.graph.walk import walk


class Buffer(NamedTuple):
    """One tensor that the caller binds both as an input and as an output."""

    past: str
    present: str
    heads: int
    capacity: int
    size: int
    dtype: ir.DataType


class SharedCache(NamedTuple):
    buffers: list[Buffer]  # The key and the value of each layer in turn.
    query_heads: int
    # The inputs whose elements tell how full the buffers are.
    fill_inputs: list[ir.Value]

    @property
    def capacity(self) -> int:
        return self.buffers[0].capacity


def find_shared_cache(model: ir.Model) -> SharedCache | None:
    nodes = list(filter(_shares_its_cache, model.graph))
    if not nodes:
        return None
    buffers = [_buffer(node, part) for node in nodes for part in ("key", "value")]

    def read_elements(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return [] if node is None or kind(node) == "Shape" else operands(node)

    sources = set(walk(inputs_with_role(nodes[0], "lengths"), read_elements))
    fill_inputs = [value for value in model.graph.inputs if value in sources]
    return (
        SharedCache(buffers, attribute(nodes[0], "num_heads"), fill_inputs) if fill_inputs else None
    )


def _shares_its_cache(node: ir.Node) -> bool:
    """Such a node is told that its total length is that of its past, so it does not grow."""
    if kind(node) != operators.GROUP_QUERY:
        return False
    past, total = input_with_role(node, "past_key"), input_with_role(node, "size")
    if past is None or total is None or not past.is_graph_input() or len(past.shape or ()) != 4:
        return False
    if cast := produced_by(total, "Cast"):
        total = operand(cast)
    length, dims = stored_array(total, 1), list(past.shape or ())
    is_static = all(isinstance(dim, int) for dim in dims[1:])
    return is_static and length is not None and length.item() == dims[2]


def _buffer(node: ir.Node, part: str) -> Buffer:
    (past,) = inputs_with_role(node, f"past_{part}")
    (present,) = outputs_with_role(node, f"present_{part}")
    heads, capacity, size = (dim for dim in (past.shape or ())[1:] if isinstance(dim, int))
    return Buffer(str(past.name), str(present.name), heads, capacity, size, past.dtype or FLOAT)
