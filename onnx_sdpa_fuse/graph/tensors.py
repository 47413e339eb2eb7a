"""The tensors that a model stores, and new ones that are computed only as they are written."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_sdpa_fuse.graph import queries

Array: TypeAlias = NDArray[Any]
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)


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


def lazy_tensor(
    dtype: ir.DataType, shape: Sequence[int], compute: Callable[[], Array]
) -> ir.LazyTensor:
    """A new weight that takes memory only while it is read or saved."""
    return ir.LazyTensor(lambda: ir.Tensor(compute(), dtype), dtype, ir.Shape(shape))
