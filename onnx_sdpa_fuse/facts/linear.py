"""Linear layers: `source @ weights + bias`, however they are spelled."""

import dataclasses
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import attribute, is_private, label, operands, produced_by
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import Part, View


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

    def columns(self, start: int, stop: int) -> "Linear":
        """The layer that gives only these outputs."""

        def cut(view: View) -> View:
            return View.of(Part(view, start, stop), (*view.shape[:-1], stop - start))

        if (start, stop) == (0, self.width):
            return self
        return Linear(self.source, cut(self.weights), self.bias and cut(self.bias), self.values)

    def on_rows(self, rows: Shape) -> "Linear":
        return dataclasses.replace(self, source=self.source.reshape((*rows, self.weights.shape[0])))

    def emit(self, builder: Builder) -> ir.Value:
        """onnxruntime cuts or joins the weights as it loads them, so the file keeps its own."""
        product = builder.op("MatMul", builder.view(self.source), builder.view(self.weights))
        return builder.op("Add", product, builder.view(self.bias)) if self.bias else product


def linear_behind(value: ir.Value, facts: Facts) -> Linear:
    """The layer whose result `value` is."""
    product, biases = value, []
    if addition := produced_by(value, "Add"):
        product, *biases = sorted(operands(addition), key=facts.fixed.__contains__)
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
    if not (is_plain and facts.rank(weights) == 2 and facts.fixed.issuperset((weights, *biases))):
        raise UnprovenError(f"{label(node)} is scaled, or has no stored matrix and bias")
    if any(produced_by(each, "DequantizeLinear") for each in (source, weights)):
        raise UnprovenError(f"{label(node)} is quantised")
    matrix = facts.view(weights).transpose((1, 0) if attribute(node, "transB") else (0, 1))
    bias = vector_of(biases[0], matrix.shape[1], facts) if biases else None
    if facts.shape(value) != facts.shape(product) or source in facts.fixed:
        raise UnprovenError(f"{label(node)} is broadcast, or has no run-time input")
    rows = trace(source, facts).view
    passed = tuple(dict.fromkeys((product, value)))
    return Linear(rows if rows.is_plain else facts.view(source), matrix, bias, passed)


def vector_of(value: ir.Value, width: Size, facts: Facts) -> View:
    """A stored tensor that has one element for each channel."""
    *leading, last = facts.shape(value) or (None,)
    if value not in facts.fixed or last != width or set(leading) - {1}:
        raise UnprovenError(f"'{value.name}' is not one stored number for each channel")
    return facts.view(value).reshape((width,))
