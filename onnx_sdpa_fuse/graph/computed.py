"""Weights that nodes make from other weights. Each is computed only as it is read or written."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnx_sdpa_fuse.graph.tensors import Array, stored_tensor

LARGEST_SETTING = 16  # Elements of a constant that is no weight, such as a shape.
FIRST_FREE_INITIALIZERS = 4  # Before this IR version, each initializer is an input too.


def is_weight(value: ir.Value) -> bool:
    tensor = stored_tensor(value)
    if tensor is None:
        return False
    return tensor.size > LARGEST_SETTING or tensor.dtype.bitwidth < 8


def will_be_stored(weights: ir.Value, model: ir.Model) -> bool:
    """Whether a rearrangement of `weights` is sure to end as an initializer."""
    tensor = stored_tensor(weights)
    has_room = model.ir_version >= FIRST_FREE_INITIALIZERS
    return has_room and tensor is not None and is_weight(weights) and is_readable(tensor)


def is_readable(tensor: ir.TensorProtocol) -> bool:
    """Whether the elements are at hand. A proto loaded without its data lacks them."""
    return not isinstance(tensor, ir.ExternalTensor) or bool(tensor.base_dir)


def computed_tensor(
    result: ir.Value,
    inputs: Mapping[str, ir.TensorProtocol],
    dtype: ir.DataType,
    shape: Sequence[int],
    opset: int,
) -> ir.LazyTensor:
    """Return the tensor that the node of `result` gives for `inputs`, which go by their names."""
    node, index = result.producer(), result.index()
    assert node is not None and index is not None
    proto = ir.serde.serialize_node(node)

    def compute() -> ir.Tensor[Array]:
        feed = {name: _elements(tensor) for name, tensor in inputs.items()}
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(proto, opsets={"": opset}).run(None, feed)
        array = np.asarray(list(results)[index], dtype.numpy(), order="C")
        assert array.shape == tuple(shape), f"{proto.name} gives {array.shape}, not {shape}"
        return ir.Tensor(array, dtype)

    return ir.LazyTensor(compute, dtype, ir.Shape(shape))


def _elements(tensor: ir.TensorProtocol) -> Array:
    """A file is read rather than mapped, as mapped pages would stay in memory."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    content = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(content, tensor.dtype, shape=tensor.shape).numpy()
    return content.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
