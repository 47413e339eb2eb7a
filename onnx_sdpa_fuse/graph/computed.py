"""Weights that nodes make from other weights. Each is computed only as it is read or written."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnx_sdpa_fuse import operators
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


class Step(NamedTuple):
    """One result of a node, apart from the model, which later edits change."""

    node: onnx.NodeProto
    name: str
    dtype: ir.DataType
    shape: tuple[int, ...]


def computed_tensor(
    steps: Sequence[Step], stored: Mapping[str, ir.TensorProtocol], opset: int
) -> ir.LazyTensor:
    """Return the result of the last of `steps`. Each reads earlier ones or `stored`, by name."""
    last_readers = {name: step for step in steps for name in step.node.input}

    def compute() -> ir.Tensor[Array]:
        arrays: dict[str, Array] = {}
        for step in steps:
            names = set(filter(None, step.node.input))
            arrays |= {name: _elements(stored[name]) for name in names - arrays.keys()}
            arrays[step.name] = evaluate(step, {name: arrays[name] for name in names}, opset)
            for name in (each for each in names if last_readers[each] is step):
                del arrays[name]
        return ir.Tensor(arrays[steps[-1].name], steps[-1].dtype)

    return ir.LazyTensor(compute, steps[-1].dtype, ir.Shape(steps[-1].shape))


def evaluate(step: Step, feed: dict[str, Array], opset: int) -> Array:
    """Return the result of `step`, whose inputs `feed` holds by name."""
    node = step.node
    if node.op_type in operators.RESHAPES:  # onnx's evaluator misreads the axes of old opsets.
        return feed[node.input[0]].reshape(step.shape)
    # Given a bare node, the evaluator would take its newest version.
    imports = [onnx.helper.make_opsetid("", opset)]
    function = onnx.helper.make_function("", "step", list(feed), [step.name], [node], imports)
    with np.errstate(all="ignore"):
        (result,) = ReferenceEvaluator(function).run(None, feed, attributes={})
    array = np.asarray(result, step.dtype.numpy(), order="C")
    assert array.shape == step.shape, f"{node.name} gives {array.shape}, not {step.shape}"
    return array


def _elements(tensor: ir.TensorProtocol) -> Array:
    """A file is read rather than mapped, as mapped pages would stay in memory."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    content = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(content, tensor.dtype, shape=tensor.shape).numpy()
    return content.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
