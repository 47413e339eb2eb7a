"""Linear layers: `source @ weights + bias`, however they are spelled."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    input_with_role,
    is_private,
    kind,
    label,
    operands,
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

    @property
    def width(self) -> Size:
        return self.weights.shape[1]

    @property
    def shape(self) -> Shape:
        return *self.source.shape[:-1], self.width

    def with_columns(self, change: Callable[[View], View]) -> "Linear":
        """`change` rearranges the columns of the weights, and of the bias as a one-row matrix."""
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
        product = builder.op("MatMul", builder.view(self.source), builder.view(self.weights))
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


def linear_behind(value: ir.Value, facts: Facts) -> Linear:
    """The layer whose result `value` is."""
    product, biases = value, []
    if addition := produced_by(value, "Add"):
        product, *biases = sorted(operands(addition), key=facts.constants.__contains__)
    node = produced_by(product, "MatMul", "Gemm")
    if (
        node is None
        or attribute(node, "transA")
        or (product is not value and not is_private(product))
    ):
        raise UnprovenError(f"'{value.name}' is not the result of a linear layer")
    source, weights, *own_biases = operands(node)
    biases += own_biases
    factors = ("alpha", "beta") if own_biases else ("alpha",)
    is_plain = len(biases) < 2 and all(attribute(node, name, 1) == 1 for name in factors)
    if not (
        is_plain and facts.rank(weights) == 2 and facts.constants.issuperset((weights, *biases))
    ):
        raise UnprovenError(f"{label(node)} is scaled, or has no stored matrix and bias")
    if any(produced_by(each, "DequantizeLinear") for each in (source, weights)):
        raise UnprovenError(f"{label(node)} is quantised")
    matrix = facts.view(weights).transpose((1, 0) if attribute(node, "transB") else (0, 1))
    bias = vector_of(biases[0], matrix.shape[1], facts) if biases else None
    if facts.shape(value) != facts.shape(product) or source in facts.constants:
        raise UnprovenError(f"{label(node)} is broadcast, or has no run-time input")
    rows = trace(source, facts).view
    rows = rows if rows.is_plain else facts.view(source)
    if rows.base_shape[-1:] == rows.shape[-1:]:  # A Gemm's input is flattened only for its sake.
        rows = rows.reshape(rows.base_shape)
    return Linear(rows, matrix, bias, tuple(dict.fromkeys((product, value))))


def linear_of(view: View, facts: Facts) -> Linear:
    """The layer whose result, or a part of it, `view` merely reshapes."""
    if view.is_plain and isinstance(view.base, ir.Value):
        view = trace(view.base, facts, cuts="all").view
    if not view.is_plain or isinstance(view.base, Copy):
        raise UnprovenError("it is rearranged after its layer")
    layer = linear_behind(facts.original(base_value(view)), facts)
    return layer.part(view.base) if isinstance(view.base, Part) else layer


def joined(builder: Builder, layers: Sequence[Linear], dtype: ir.DataType) -> Linear:
    """One layer that gives the results of `layers`, which read one tensor, side by side."""

    def side_by_side(views: list[View]) -> View:
        value = builder.op("Concat", *map(builder.view, views), axis=-1)
        return View.of(value, (*views[0].shape[:-1], sum(each.shape[-1] for each in views)))

    zero = View.of(builder.constant([0], dtype), (1,))
    biases = [each.bias or zero.expand((each.width,)) for each in layers]
    bias = side_by_side(biases) if any(each.bias for each in layers) else None
    return Linear(layers[0].source, side_by_side([each.weights for each in layers]), bias, ())


def _is_vector(value: ir.Value, width: Size, facts: Facts) -> bool:
    *leading, last = facts.shape(value) or (None,)
    return value in facts.constants and last == width and set(leading) <= {1}


def vector_of(value: ir.Value, width: Size, facts: Facts) -> View:
    """Return a stored tensor that has one element for each channel, as a vector."""
    if not _is_vector(value, width, facts):
        raise UnprovenError(f"'{value.name}' is not one stored number for each channel")
    return facts.view(value).reshape((width,))
