"""The floats that a short sample cannot measure: integers, and sums over a dynamic length.

float16 holds integers only up to 2,048, and nothing above 65,504. A label, a position or a sum
over tokens may pass either limit on a longer input, and so may whatever is computed from it.
"""

from collections.abc import Container, Sequence

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.axes import reduced_axes
from onnx_sdpa_fuse.facts.bias import HIDING, counts_padding
from onnx_sdpa_fuse.facts.contraction import has_stored_operand, summed_size
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import (
    data_sources,
    inputs_with_role,
    kind,
    operand,
    operands,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import BOOL, FLOAT, stored_array
from onnx_sdpa_fuse.graph.walk import walk

_LARGEST_EXACT = 2048
_LARGEST_READ = 2**22  # Elements of a stored tensor.
# A stored bias above this is rounded by more than 0.03, as ALiBi's is far from its origin.
_LARGEST_ROUNDED_BIAS = 128
_GROWING_SUMS = ("ReduceSum", "ReduceL1", "ReduceSumSquare")
# The results of these stay in bounds, however large their input.
_BOUNDING = (
    operators.NORMS
    | operators.SKIP_NORMS
    | operators.SOFTMAXES
    | operators.ATTENTIONS
    | {"Sin", "Cos", "Tanh", "Sigmoid", "Erf", "Log", "Sqrt", "InstanceNormalization"}
)
_ON_FLAGS = (
    operators.COPYING | operators.CASTS | {"Sub", "Mul", "Neg", "Abs", "Where", "Min", "Max"}
)
_ON_WEIGHTS = operators.COPYING | operators.CASTS | {"Where", "Mul", "Dropout"}
_ON_BIASES = operators.COPYING | operators.CASTS | {"Add", "Sub", "Where", "Trilu", "Pad"}


def growing_values(
    nodes: Sequence[ir.Node], facts: Facts, masks: Container[ir.Value]
) -> set[ir.Value]:
    """Return the float32 values that hold integers or grow. `nodes` are in running order."""
    growing: set[ir.Value] = set()
    for node in nodes:
        results = [value for value in node.outputs if facts.dtype(value) == FLOAT]
        if results and (_starts(node, facts, masks) or _passes_on(node, growing, facts)):
            growing.update(results)

    return growing


def _starts(node: ir.Node, facts: Facts, masks: Container[ir.Value]) -> bool:
    name = kind(node)
    if facts.number(node.outputs[0]) is not None:
        return False
    if name in operators.CASTS:
        return _is_count(operand(node), facts, masks)
    if name in ("Range", "CumSum", "Floor", "Ceil", "Round"):
        return True
    if name in operators.CUTS:
        return _holds_large_integers(operand(node))
    if name in _GROWING_SUMS:
        return _sums_a_dynamic_axis(node, facts)
    if name in operators.CONTRACTIONS and not has_stored_operand(node, facts):
        is_average = any(_are_attention_weights(value) for value in operands(node))
        return not (is_average or isinstance(summed_size(node, facts), int))
    return False


def _passes_on(node: ir.Node, growing: set[ir.Value], facts: Facts) -> bool:
    if bodies := queries.subgraphs(node):
        return any(value in growing for body in bodies for value in body.outputs)
    if kind(node) in _BOUNDING or (kind(node) == "Div" and operand(node, 1) in growing):
        return False
    is_layer = kind(node) in operators.MIXING and has_stored_operand(node, facts)
    if is_layer and summed_size(node, facts) != 1:  # A product of one term only scales.
        return False
    steering = inputs_with_role(node, "size", "coordinates", "type", "shape")
    return any(value in growing and value not in steering for value in operands(node))


def _is_count(value: ir.Value, facts: Facts, masks: Container[ir.Value]) -> bool:
    """Whether `value` holds integers that are not known to be small, as those of a mask are."""
    dtype = facts.dtype(value)
    if dtype is None or not dtype.is_integer() or dtype.bitwidth <= 8:
        return False
    if kind(value.producer()) in operators.MIXING:
        return False  # The sums of a quantised layer, which its scale brings back.

    def earlier(each: ir.Value) -> list[ir.Value]:
        is_small = facts.dtype(each) == BOOL or facts.number(each) is not None
        return [] if is_small else data_sources(each, _ON_FLAGS)

    leaves = (each for each in walk([value], earlier) if not earlier(each))
    return not all(_is_small(each, facts, masks) for each in leaves)


def _is_small(value: ir.Value, facts: Facts, masks: Container[ir.Value]) -> bool:
    if (number := facts.number(value)) is not None:
        return abs(number) <= _LARGEST_EXACT or number <= HIDING
    return (
        facts.dtype(value) == BOOL or value in masks or bool(produced_by(value, "ConstantOfShape"))
    )


def _holds_large_integers(value: ir.Value) -> bool:
    table = stored_array(value, _LARGEST_READ)
    if table is None or not table.size or not _LARGEST_EXACT < table.max() < 2**31:
        return False
    return bool((table == np.round(table)).all())


def _sums_a_dynamic_axis(node: ir.Node, facts: Facts) -> bool:
    try:
        shape = facts.shape(operand(node))
        return not all(isinstance(shape[axis], int) for axis in reduced_axes(node, facts))
    except UnprovenError:
        return True


def _are_attention_weights(value: ir.Value) -> bool:
    sources = walk([value], lambda each: data_sources(each, _ON_WEIGHTS))
    return any(produced_by(each, "Softmax") for each in sources)


def is_cut_from_a_steep_table(bias: ir.Value) -> bool:
    """Whether a bias comes from a stored table that a longer input would read further into."""

    def sources(value: ir.Value) -> list[ir.Value]:
        """A table by distance is steep only where keys are far behind the query's own."""
        return data_sources(value, _ON_BIASES) if counts_padding(value) is None else []

    for value in walk([bias], sources):
        table = stored_array(value, READING_LIMIT)
        if table is not None and table.size > 1 and table.dtype == np.float32:
            visible = np.abs(table[(table > HIDING) & (table < -HIDING)])
            if visible.max(initial=0) > _LARGEST_ROUNDED_BIAS:
                return True
    return False
