"""Linear layers: `source @ weights + bias`, however they are spelled."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.quantised import (
    Encoding,
    joined_encoding,
    quantised_product,
    side_by_side,
)
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    input_with_role,
    is_private,
    kind,
    label,
    operand,
    operands,
    optional_input,
    produced_by,
)
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import Copy, Part, View, base_value


@dataclass(frozen=True)
class Linear:
    source: View  # [..., inputs]
    weights: View  # [inputs, outputs]
    bias: View | None  # [outputs]
    # The original values from the product to the result, which have no other reader in between.
    values: tuple[ir.Value, ...] = field(compare=False)
    encoding: Encoding | None = (
        None  # If the weights are quantised. `weights` then gives only a shape.
    )

    @property
    def width(self) -> Size:
        return self.weights.shape[1]

    @property
    def shape(self) -> Shape:
        return *self.source.shape[:-1], self.width

    def with_columns(self, change: Callable[[View], View]) -> "Linear":
        """`change` rearranges the columns of the weights, and of the bias as a one-row matrix."""
        if self.encoding is not None:
            raise UnprovenError("its weights are quantised")
        weights = change(self.weights)
        bias = self.bias and change(self.bias.reshape((1, self.width))).reshape(weights.shape[1:])
        return Linear(self.source, weights, bias, self.values)

    def part(self, part: Part) -> "Linear":
        """The layer that gives only this part of the result, which may recur for each head."""
        run, kept = part.view.shape[-1], part.stop - part.start
        if (runs := sizes.divide_exactly(self.width, run)) is None:
            raise UnprovenError("it is tokens that are cut, not channels")

        def cut(view: View) -> View:
            rows = view.shape[0]
            whole = view.reshape((rows, runs, run))
            return View.of(Part(whole, part.start, part.stop), (rows, runs, kept)).reshape(
                (rows, runs * kept)
            )

        return self.with_columns(cut)

    def on_rows(self, rows: Shape) -> "Linear":
        return dataclasses.replace(self, source=self.source.reshape((*rows, self.weights.shape[0])))

    def emit(self, builder: Builder) -> ir.Value:
        """Nodes cut or join the weights, and the last pass stores what those give."""
        source = builder.view(self.source)
        if self.encoding is None:
            product = builder.op("MatMul", source, builder.view(self.weights))
        else:
            product = self.encoding.product(builder, source)
        return builder.op("Add", product, builder.view(self.bias)) if self.bias else product


class Biased(NamedTuple):
    """`after` is `before` plus `bias`, which has one stored number for each channel."""

    before: ir.Value
    after: ir.Value
    bias: View


def added_bias(value: ir.Value, facts: Facts) -> Biased | None:
    """Read `value` as a run-time tensor plus a stored vector along its last axis."""
    node = produced_by(value, "Add")
    if node is None or not all(map(facts.has_shape, operands(node))):
        return None
    before, bias = sorted(operands(node), key=facts.constants.__contains__)
    shape = facts.shape(value)
    if before in facts.constants or not shape or facts.shape(before) != shape:
        return None
    if not _is_vector(bias, shape[-1], facts):
        return None
    return Biased(before, value, vector_of(bias, shape[-1], facts))


def is_linear_result(value: ir.Value, facts: Facts) -> bool:
    """Whether a product with stored weights gives `value`, perhaps with a bias after it."""
    biased = added_bias(value, facts)
    node = (biased.before if biased else value).producer()
    weights = input_with_role(node, "weights") if node else None
    return kind(node) in operators.PRODUCTS and weights in facts.constants


def gathers_matrices(node: ir.Node, facts: Facts) -> bool:
    """Whether `node` picks from a stack of stored matrices as the model runs, as experts do."""
    if kind(node) not in ("Gather", "GatherND", operators.QUANTISED_GATHER):
        return False
    stack, indices = operand(node), operand(node, 1)
    is_stack = stack in facts.constants and facts.has_shape(stack) and facts.rank(stack) == 3
    return is_stack and indices not in facts.constants


def linear_behind(value: ir.Value, facts: Facts) -> Linear:
    """Return the layer with weights in floats whose result `value` is."""
    layer = any_linear_behind(value, facts)
    if layer.encoding is not None:
        raise UnprovenError("its weights are quantised")
    return layer


def any_linear_behind(value: ir.Value, facts: Facts) -> Linear:
    """Return the layer, quantised or not, whose result `value` is."""
    product, biases = value, []
    if addition := produced_by(value, "Add"):
        product, *biases = sorted(operands(addition), key=facts.constants.__contains__)
    if product is not value and not is_private(product):
        raise UnprovenError(f"'{value.name}' is not the result of a linear layer")
    source, matrix, own_bias, encoding = _product(product, facts)
    biases += [] if own_bias is None else [own_bias]
    if len(biases) > 1 or not facts.constants.issuperset(biases):
        raise UnprovenError(f"the layer of '{value.name}' has two biases, or none that is stored")
    bias = vector_of(biases[0], matrix.shape[1], facts) if biases else None
    if facts.shape(value) != facts.shape(product) or source in facts.constants:
        raise UnprovenError(f"the layer of '{value.name}' is broadcast, or has no run-time input")
    rows = trace(source, facts).view
    rows = rows if rows.is_plain else facts.view(source)
    if rows.base_shape[-1:] == rows.shape[-1:]:  # A Gemm's input is flattened only for its sake.
        rows = rows.reshape(rows.base_shape)
    return Linear(rows, matrix, bias, tuple(dict.fromkeys((product, value))), encoding)


class _Product(NamedTuple):
    source: ir.Value
    matrix: View
    bias: ir.Value | None
    encoding: Encoding | None = None


def _product(value: ir.Value, facts: Facts) -> _Product:
    if found := quantised_product(value, facts):
        return _Product(found.source, View.of(found.codes, found.shape), found.bias, found.encoding)
    node = produced_by(value, "MatMul", "Gemm")
    if node is None or attribute(node, "transA"):
        raise UnprovenError(f"'{value.name}' is not the result of a linear layer")
    source, weights, bias = operand(node), operand(node, 1), optional_input(node, 2)
    factors = ("alpha",) if bias is None else ("alpha", "beta")
    is_plain = all(attribute(node, name, 1) == 1 for name in factors)
    if not (is_plain and facts.rank(weights) == 2 and weights in facts.constants):
        raise UnprovenError(f"{label(node)} is scaled, or has no stored matrix")
    if any(produced_by(each, "DequantizeLinear") for each in (source, weights)):
        raise UnprovenError(f"{label(node)} is quantised")
    order = (1, 0) if attribute(node, "transB") else (0, 1)
    return _Product(source, facts.view(weights).transpose(order), bias)


def linear_of(view: View, facts: Facts) -> Linear:
    """The layer whose result, or a part of it, `view` merely reshapes."""
    if view.is_plain and isinstance(view.base, ir.Value):
        view = trace(view.base, facts, cuts="all").view
    if not view.is_plain or isinstance(view.base, Copy):
        raise UnprovenError("it is rearranged after its layer")
    layer = any_linear_behind(facts.original(base_value(view)), facts)
    return layer.part(view.base) if isinstance(view.base, Part) else layer


def can_be_joined(layers: Sequence[Linear]) -> bool:
    """Whether their weights are all floats, or all quantised in one way."""
    first, *others = (layer.encoding for layer in layers)
    return all(first.is_alike(each) if first and each else first is each for each in others)


def joined(builder: Builder, layers: Sequence[Linear], dtype: ir.DataType) -> Linear:
    """One layer that gives the results of `layers`, which read one tensor, side by side."""
    assert can_be_joined(layers)
    zero = View.of(builder.constant([0], dtype), (1,))
    biases = [each.bias or zero.expand((each.width,)) for each in layers]
    bias = side_by_side(builder, biases) if any(each.bias for each in layers) else None
    source, encodings = layers[0].source, [each.encoding for each in layers if each.encoding]
    if not encodings:
        return Linear(source, side_by_side(builder, [each.weights for each in layers]), bias, ())
    shape = (source.shape[-1], sum(each.width for each in layers))
    return Linear(source, View.of(None, shape), bias, (), joined_encoding(builder, encodings))


def _is_vector(value: ir.Value, width: Size, facts: Facts) -> bool:
    *leading, last = facts.shape(value) or (None,)
    return value in facts.constants and last == width and set(leading) <= {1}


def vector_of(value: ir.Value, width: Size, facts: Facts) -> View:
    """Return a stored tensor that has one element for each channel, as a vector."""
    if not _is_vector(value, width, facts):
        raise UnprovenError(f"'{value.name}' is not one stored number for each channel")
    return facts.view(value).reshape((width,))
