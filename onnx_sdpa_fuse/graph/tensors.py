"""The tensors that a model stores, and new ones that are computed only as they are written."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph import queries

Array: TypeAlias = NDArray[Any]
_CHUNK = 2**22
FLOAT, BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
INT64, INT32 = ir.DataType.INT64, ir.DataType.INT32
INDEX_TYPES = (INT64, INT32)


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor behind a Constant, or behind an initializer that no input overrides."""
    if value.is_graph_input() or not (value.is_initializer() or value.producer()):
        return None
    node = queries.produced_by(value, "Constant")
    if node is None:
        return value.const_value if value.is_initializer() else None
    if "value" in node.attributes:  # onnx-ir's getter takes longer than all else done for a node.
        tensor: ir.TensorProtocol = queries.attribute(node, "value")
        return tensor
    return None if "sparse_value" in node.attributes else ir.convenience.get_const_tensor(value)


def stored_array(value: ir.Value, limit: int) -> Array | None:
    tensor = stored_tensor(value)
    if tensor is None or tensor.size > limit or tensor.dtype == ir.DataType.STRING:
        return None
    return tensor_array(tensor)


def tensor_array(tensor: ir.TensorProtocol) -> Array | None:
    """Return the elements of `tensor`, or None if they are not at hand."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    if not tensor.base_dir:
        return None  # A proto loaded without its data does not say where that is.
    try:
        array = np.array(tensor.numpy())
    except (OSError, ValueError):
        return None  # onnx-ir declines some files that onnxruntime reads, such as hard links.
    tensor.release()
    return array


def slots(
    model: ir.Model,
) -> Iterator[tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], None]]]:
    """Each stored tensor, and a function that puts another in its place."""
    for graph, _ in queries.all_graphs(model.graph):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value.const_value, functools.partial(setattr, value, "const_value")
    for node in queries.all_nodes(model):
        for each in list(node.attributes.values()):
            if each.type == ir.AttributeType.TENSOR and not each.is_ref():
                yield each.value, functools.partial(_set_attribute, node, each.name)


def _set_attribute(node: ir.Node, name: str, tensor: ir.TensorProtocol) -> None:
    node.attributes.add(ir.AttrTensor(name, tensor))


def chunks_of(tensor: ir.TensorProtocol) -> Iterator[Array]:
    """The elements of a float tensor in order, without ever holding a large file's in memory."""
    if not isinstance(tensor, ir.ExternalTensor):
        yield tensor.numpy().reshape(-1)
        return
    if not tensor.base_dir:
        raise FuseError(f"the data of '{tensor.name}' was not loaded with the model")
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.size, _CHUNK):
            yield np.fromfile(file, tensor.dtype.numpy(), min(_CHUNK, tensor.size - start))


class ConvertedTensor(ir.LazyTensor):
    """A weight in another float type. It takes memory while it is read, but not to be saved."""

    def __init__(self, source: ir.TensorProtocol, dtype: ir.DataType) -> None:
        super().__init__(self._whole, dtype, ir.Shape(source.shape.numpy()), name=source.name)
        self.source = source

    def _chunks(self) -> Iterator[Array]:
        return (chunk.astype(self.dtype.numpy()) for chunk in chunks_of(self.source))

    def _whole(self) -> ir.Tensor[Array]:
        flat = np.concatenate([np.zeros(0, self.dtype.numpy()), *self._chunks()])
        return ir.Tensor(flat.reshape(self.shape.numpy()))

    def tofile(self, file: Any) -> None:
        for chunk in self._chunks():
            file.write(chunk.data)
