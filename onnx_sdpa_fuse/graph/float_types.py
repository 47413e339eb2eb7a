"""Which types a whole model holds, and float32 in the place of some."""

from collections.abc import Collection, Container

import onnx_ir as ir

from onnx_sdpa_fuse.graph.queries import all_graphs, all_nodes, attribute, kind
from onnx_sdpa_fuse.graph.tensors import FLOAT, ConvertedTensor, slots

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision", "softmax_precision", "stash_type")


def holds_any(model: ir.Model, types: Collection[ir.DataType]) -> bool:
    """Whether `model` is given, stores or casts to one of `types`."""
    found: set[object] = {value.dtype for value in model.graph.inputs}
    found |= {tensor.dtype for tensor, _ in slots(model)}
    found |= {attribute(node, "to") for node in all_nodes(model) if kind(node) == "Cast"}
    return not found.isdisjoint(types)


def widen(
    model: ir.Model,
    types: Collection[ir.DataType],
    spared_inputs: Collection[ir.Value] = (),
    spared_nodes: Container[ir.Node] = (),
) -> None:
    """Put float32 in the place of `types`, wherever that is not spared."""
    nodes = [node for node in all_nodes(model) if node not in spared_nodes]
    defaults = {id(value.const_value) for value in spared_inputs}
    for tensor, put in slots(model):
        if tensor.dtype in types and id(tensor) not in defaults:
            put(ConvertedTensor(tensor, FLOAT))
    for node in nodes:
        for name in (each for each in _TYPE_ATTRIBUTES if attribute(node, each) in types):
            node.attributes.add(ir.AttrInt64(name, FLOAT))
    values = {value for node in nodes for value in node.outputs}
    for graph, _ in all_graphs(model.graph):
        values.update(graph.inputs, graph.initializers.values())
    for value in values.difference(spared_inputs):
        if value.type is not None and value.dtype in types:
            value.type = _of_floats(value.type)


def _of_floats(given: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(given, ir.SequenceType | ir.OptionalType):
        return type(given)(_of_floats(given.elem_type))
    return ir.TensorType(FLOAT)
