"""The elements of values that no input changes: masks, indices, fills and small weights."""

import math

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.facts.value_rules import fill_of
from onnx_sdpa_fuse.graph.computed import Step, computed_tensor
from onnx_sdpa_fuse.graph.queries import kind, operand, operands
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES, Array, stored_array
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.region import LARGEST_TENSOR

_KEEPING_A_FILL = operators.REARRANGING | operators.CUTS | operators.CASTS
_COMPUTED = (
    operators.REARRANGING
    | operators.COMPARISONS
    | {"Cast", "Slice", "Concat", "Range", "Trilu", "EyeLike", "Where", "Not", "And", "Or"}
    | {"Add", "Sub", "Mul", "Neg", "Exp"}
)


class Constants:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._arrays: dict[ir.Value, Array] = {}

    def of(self, value: ir.Value) -> Array:
        """Return an array that broadcasts to `value`, whose own shape may be open."""
        if value not in self._arrays:
            self._arrays[value] = self._computed(value)
        return self._arrays[value]

    def whole(self, value: ir.Value) -> Array:
        return np.broadcast_to(self.of(value), self._shape(value))

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        shape = self._facts.shape(value)
        static = tuple(size for size in shape if isinstance(size, int))
        if static != shape or math.prod(static) > LARGEST_TENSOR:
            raise UnprovenError(f"'{value.name}' has no fixed and modest size")
        return static

    def _computed(self, value: ir.Value) -> Array:
        facts, node, dtype = self._facts, value.producer(), self._facts.dtype(value)
        if facts.is_size(value) and dtype in INDEX_TYPES:
            return np.array(facts.integers(value), dtype.numpy()).reshape(self._shape(value))
        if facts.is_size(value):
            return facts.data(value)
        if (stored := stored_array(value, LARGEST_TENSOR)) is not None:
            return stored
        if node is None or dtype is None:
            raise UnprovenError(f"'{value.name}' is known only at run time")
        if kind(node) == "ConstantOfShape":
            return fill_of(node)
        if kind(node) == "Expand":
            return self.of(operand(node))
        if kind(node) in _KEEPING_A_FILL and self.of(operand(node)).size == 1:
            return self.of(operand(node)).reshape(()).astype(dtype.numpy())
        if kind(node) not in _COMPUTED:
            raise UnprovenError(f"'{value.name}' is known only at run time")
        inputs = {str(each.name): ir.Tensor(self.whole(each)) for each in operands(node)}
        step = Step(ir.serde.serialize_node(node), str(value.name), dtype, self._shape(value))
        return computed_tensor([step], inputs, facts.opset).numpy()
