"""The stored weights of experts, in floats or quantised, read as stacks of matrices."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.linear import Linear, any_linear_behind
from onnx_sdpa_fuse.facts.quantised import Encoding
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph.queries import ancestors, attribute, kind, operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import stored_array
from onnx_sdpa_fuse.passes.layers.experts.mixtures import Coding, Layer, Stack
from onnx_sdpa_fuse.passes.layers.experts.rows import maker, origin
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View, base_value

_LARGEST_INT8_BLOCK = 256  # With larger blocks, MatMulNBits leaves its inputs in floats.
INT8_INPUTS = 4  # As an `accuracy_level`.
_DEQUANTISE = "DequantizeLinear"
_BYTE = ir.DataType.UINT8
_CODES = (ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.INT8, _BYTE)
_SMALLEST_BLOCK = 16


def layer_of_one_expert(value: ir.Value, facts: Facts) -> Layer:
    """Read `value` as the result of an ordinary linear layer."""
    result = origin(value, facts)
    linear = any_linear_behind(result, facts)
    inputs, outputs = map(_fixed, linear.weights.shape)
    if linear.encoding is None:
        stack = _of_floats(linear.weights.transpose((1, 0)).with_rank(3))
    elif linear.encoding.operator == operators.QUANTISED_MATMUL:
        stack = _of_packed_product(linear.encoding, inputs, outputs)
    else:
        stack = _of_dequantised_product(linear, facts)
    biases = [linear.bias.reshape((1, outputs, 1))] if linear.bias else []
    return Layer(base_value(linear.source), result, [stack], biases, range(outputs))


def stack_behind(table: ir.Value, inputs_axis: int, facts: Facts) -> Stack:
    """Read a stored tensor with a matrix for each expert, whose inputs lie along axis 1 or 2."""
    if table not in facts.constants or facts.rank(table) != 3:
        raise UnprovenError("its experts have no stored matrix each")
    node = maker(table, facts, _DEQUANTISE)
    if node is None or facts.shape(operand(node)) != facts.shape(table):
        return _of_floats(_inputs_last(facts.view(table), inputs_axis))
    return _of_codes(operands(node), _block_of(node, inputs_axis, facts), inputs_axis, facts)


def stack_of_quantised_gather(node: ir.Node, inputs_axis: int, facts: Facts) -> Stack:
    codes, _, *others = operands(node)
    if not facts.constants.issuperset((codes, *others)) or facts.rank(codes) != 3:
        raise UnprovenError("its experts have no stored matrix each")
    if attribute(node, "quantize_axis", 1) % 3 != inputs_axis:
        raise UnprovenError("its blocks of weights do not run along the inputs of a layer")
    block, bits = attribute(node, "block_size", 128), attribute(node, "bits", 4)
    if facts.dtype(codes) != _BYTE:
        return _of_codes([codes, *others], block, inputs_axis, facts)
    if inputs_axis != 2:
        raise UnprovenError("its bytes do not run along the inputs of a layer")
    _, outputs, size = map(_fixed, facts.shape(codes))
    tensors = tuple(map(facts.view, (codes, *others)))
    coding = Coding(bits, block, None, len(others) == 2)
    return _checked(Stack(tensors, size * 8 // bits, outputs, coding))


def _fixed(size: Size) -> int:
    if not isinstance(size, int):
        raise UnprovenError("its weights have no fixed shape")
    return size


def _inputs_last(view: View, inputs_axis: int) -> View:
    return view if inputs_axis == 2 else view.transpose((0, 2, 1))


def _of_floats(matrices: View) -> Stack:
    if any(kind(node) == _DEQUANTISE for node in ancestors([base_value(matrices)])):
        raise UnprovenError("its quantised weights are rearranged as the model runs")
    _, outputs, inputs = map(_fixed, matrices.shape)
    return Stack((matrices,), inputs, outputs)


def _of_packed_product(encoding: Encoding, inputs: int, outputs: int) -> Stack:
    """MatMulNBits packs each output's codes and zero points as QMoE does."""
    settings = dict(encoding.settings)
    _, _, *zero_points = encoding.types
    if zero_points not in ([], [_BYTE]):
        raise UnprovenError("its zero points are no integers")
    tensors = tuple(
        each.reshape((1, outputs, sizes.product(each.shape[1:]))) for each in encoding.tensors
    )
    bits, block = settings.get("bits", 4), settings["block_size"]
    rounds_inputs = settings.get("accuracy_level") == INT8_INPUTS and block <= _LARGEST_INT8_BLOCK
    coding = Coding(bits, block, None, bool(zero_points), rounds_inputs)
    return _checked(Stack(tensors, inputs, outputs, coding))


def _of_dequantised_product(linear: Linear, facts: Facts) -> Stack:
    product = produced_by(linear.values[0], "MatMul")
    node = produced_by(operand(product, 1), _DEQUANTISE) if product else None
    if node is None:
        raise UnprovenError("QMoE has no layers that quantise their inputs as a whole")
    return _of_codes(operands(node), attribute(node, "block_size") or None, 1, facts)


def _block_of(node: ir.Node, inputs_axis: int, facts: Facts) -> int | None:
    """Return how many inputs share a scale. Without blocks, all experts would share theirs."""
    block: int | None = attribute(node, "block_size")
    if not block or facts.axis(node, 1) != inputs_axis:
        raise UnprovenError("its blocks of weights do not run along the inputs of a layer")
    return block


def _of_codes(
    values: Sequence[ir.Value], block: int | None, inputs_axis: int, facts: Facts
) -> Stack:
    """`values` are codes with one element for each weight, scales and perhaps zero points."""
    dtype = facts.dtype(values[0])
    if dtype is None or dtype not in _CODES:
        raise UnprovenError("its weights are no integers of 4 or 8 bits")
    points = stored_array(values[2], READING_LIMIT) if len(values) == 3 else None
    if dtype.is_signed() and points is not None and not points.astype(int).any():
        values = values[:2]
    has_zero_points = len(values) == 3
    if not (dtype.is_signed() or has_zero_points):
        raise UnprovenError("its unsigned weights have no zero points")
    tensors = tuple(_inputs_last(facts.view(each).with_rank(3), inputs_axis) for each in values)
    _, outputs, inputs = map(_fixed, tensors[0].shape)
    coding = Coding(dtype.bitwidth, block, dtype, has_zero_points)
    return _checked(Stack(tensors, inputs, outputs, coding))


def _checked(stack: Stack) -> Stack:
    """Return a quantised `stack` if QMoE computes the same from it."""
    assert stack.coding is not None
    bits, block = stack.coding.bits, stack.coding.block
    if bits not in (4, 8):
        raise UnprovenError("its weights are no integers of 4 or 8 bits")
    is_power_of_two = block is None or (block >= _SMALLEST_BLOCK and block.bit_count() == 1)
    if not is_power_of_two or stack.inputs % (block or 2):
        raise UnprovenError(f"its layers are no whole blocks of {_SMALLEST_BLOCK}, 32, 64 or more")
    codes, scales, *_ = stack.tensors
    if scales.shape != (*codes.shape[:2], stack.inputs // (block or stack.inputs)):
        raise UnprovenError("its outputs share their scales")
    if bits == 8 and block and not stack.coding.rounds_inputs:
        raise UnprovenError("on the CPU, QMoE would round the inputs of 8-bit blocks to int8")
    return stack
