"""The shared cache of a converted model, as its graph shows it."""

from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import kind, operand, operands
from onnx_sdpa_fuse.graph.tensors import FLOAT


class Buffer(NamedTuple):
    past: str
    present: str
    heads: int
    capacity: int
    size: int
    dtype: ir.DataType


SHARES_ITS_CACHE = "past and present are one buffer"  # The doc string of such a node.


def sharing_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.doc_string == SHARES_ITS_CACHE]


def shared_buffers(model: ir.Model) -> list[Buffer]:
    """The key and the value of each layer in turn; empty for any other model."""
    found = []
    for node in sharing_nodes(model):
        for at in (1, 2):
            past, present = operand(node, at + 2), node.outputs[at]
            heads, capacity, size = (
                each for each in (past.shape or ())[1:] if isinstance(each, int)
            )
            found.append(
                Buffer(
                    str(past.name), str(present.name), heads, capacity, size, past.dtype or FLOAT
                )
            )
    return found


def mask_input(model: ir.Model) -> str:
    """The input that tells how full the shared cache is."""
    counting = queries.ancestors([operand(sharing_nodes(model)[0], 5)])
    values = (v for node in counting if kind(node) != "Shape" for v in operands(node))
    return next(str(value.name) for value in values if value.is_graph_input())
