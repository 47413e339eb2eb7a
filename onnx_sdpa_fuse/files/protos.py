"""Between protobuf and onnx-ir, carrying over what onnx-ir would drop or fail on."""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError

# Where a model keeps the types, such as maps, of inputs and outputs that onnx-ir cannot hold.
_FOREIGN_TYPES = "onnx_sdpa_fuse.foreign_types"
_MOST_DENSE_ELEMENTS = 2**28


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """`proto` is left as it is."""
    if proto.training_info:
        raise FuseError("the model holds training information, which cannot be carried over")
    graphs = list(_graphs(proto.graph))
    _check_text(proto, graphs)
    interface = (*proto.graph.input, *proto.graph.output)
    foreign = {value.name: value.type for value in interface if _is_foreign(value.type)}
    if any(map(_needs_adapting, graphs)):
        proto = copy.deepcopy(proto)
        for graph in _graphs(proto.graph):
            _adapt(graph)
    with _as_fuse_error("is not a valid ONNX model"):
        model = ir.serde.deserialize_model(proto)
    model.meta[_FOREIGN_TYPES] = foreign
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    with _as_fuse_error("cannot be written"):
        proto = ir.serde.serialize_model(model)
    foreign = model.meta.get(_FOREIGN_TYPES, {})
    for value in (*proto.graph.input, *proto.graph.output):
        if value.name in foreign:
            value.type.CopyFrom(foreign[value.name])
    return proto


@contextlib.contextmanager
def _as_fuse_error(what: str) -> Iterator[None]:
    try:
        yield
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise FuseError(f"the model {what}: {cause}") from error


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    pending = [graph]
    for current in pending:
        yield current
        attributes = (each for node in current.node for each in node.attribute)
        pending += [each.g for each in attributes if each.type == onnx.AttributeProto.GRAPH]


def _check_text(proto: onnx.ModelProto, graphs: list[onnx.GraphProto]) -> None:
    """protobuf hands over bytes for a string that is not UTF-8, and will not take them back."""
    nodes = [node for graph in graphs for node in graph.node]
    values = [value for graph in graphs for value in (*graph.input, *graph.initializer)]
    texts: list[object] = [proto.doc_string, *(each.name for each in (*graphs, *nodes, *values))]
    for text in (*texts, *(name for node in nodes for name in node.output)):
        if isinstance(text, bytes):
            raise FuseError(f"the model holds text that is not UTF-8: {text[:40]!r}")


def _is_foreign(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _is_foreign(getattr(kind, field).elem_type)
    return bool(field == "map_type")


def _declarations(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    return itertools.chain(graph.input, graph.output, graph.value_info)


def _sparse_constants(graph: onnx.GraphProto) -> Iterator[onnx.AttributeProto]:
    constants = (node for node in graph.node if node.op_type == "Constant")
    return (each for node in constants for each in node.attribute if each.name == "sparse_value")


def _needs_adapting(graph: onnx.GraphProto) -> bool:
    has_sparse = graph.sparse_initializer or any(_sparse_constants(graph))
    return bool(has_sparse) or any(_is_foreign(value.type) for value in _declarations(graph))


def _adapt(graph: onnx.GraphProto) -> None:
    """onnxruntime makes sparse tensors dense too, as it loads them."""
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    del graph.sparse_initializer[:]
    for each in _sparse_constants(graph):
        each.CopyFrom(onnx.helper.make_attribute("value", _dense(each.sparse_tensor)))
    for value in _declarations(graph):
        if _is_foreign(value.type):
            value.ClearField("type")


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    is_external = any(each.external_data for each in (sparse.values, sparse.indices))
    if is_external or math.prod(shape) > _MOST_DENSE_ELEMENTS:
        raise FuseError(f"the sparse tensor '{name}' is external or too large to be carried over")
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(shape, values.dtype)
    try:
        dense[np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)] = values
    except (IndexError, ValueError) as error:
        raise FuseError(f"the sparse tensor '{name}' is invalid: {error}") from error
    return onnx.numpy_helper.from_array(dense, name)
