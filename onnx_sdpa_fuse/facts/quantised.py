"""Products with quantised weights, in each of the forms that onnxruntime's quantisers write."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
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
    produced_by,
    settings_of,
)
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import View

_DEQUANTISE = "DequantizeLinear"
_DYNAMIC, _TO_FLOAT = "com.microsoft.DynamicQuantizeMatMul", "com.microsoft.MatMulIntegerToFloat"


@dataclass(frozen=True)
class Encoding:
    """A quantised matrix. Each of its tensors has one slice for each column, along `axis`."""

    operator: str
    tensors: tuple[View, ...]  # Codes, scales and perhaps zero points.
    axis: int
    types: tuple[ir.DataType | None, ...]
    settings: tuple[tuple[str, Any], ...]

    def product(self, builder: Builder, source: ir.Value) -> ir.Value:
        tensors, settings = map(builder.view, self.tensors), dict(self.settings)
        if self.operator == _DEQUANTISE:
            return builder.op("MatMul", source, builder.op(_DEQUANTISE, *tensors, **settings))
        if self.operator == operators.QUANTISED_MATMUL:
            settings["N"] = self.tensors[0].shape[0]
        return builder.call(self.operator, source, *tensors, **settings)

    def is_alike(self, other: "Encoding") -> bool:
        """Whether the two can stand side by side in one matrix."""
        own = (self.operator, self.types, self.settings)
        return own == (other.operator, other.types, other.settings)


class QuantisedProduct(NamedTuple):
    source: ir.Value  # In floats.
    codes: ir.Value
    shape: Shape  # Of the matrix that they stand for.
    encoding: Encoding
    bias: ir.Value | None = None


def quantised_product(value: ir.Value, facts: Facts) -> QuantisedProduct | None:
    """Return the product that gives `value`; None if that is none with quantised weights."""
    node = value.producer()
    if node is None:
        return None
    if kind(node) == operators.QUANTISED_MATMUL:
        return _packed(node, facts)
    if kind(node) == "MatMul" and produced_by(operand(node, 1), _DEQUANTISE):
        return _dequantised(node, facts)
    if kind(node) == _DYNAMIC:
        return _dynamic(operand(node), node, _role(node, "scales"), facts)
    if kind(node) == _TO_FLOAT:
        source = _dynamically_quantised(node, _role(node, "data_scale"))
        return _dynamic(source, node, _role(node, "scales"), facts)
    return _written_out_dynamic(node, facts) if kind(node) == "Mul" else None


def _role(node: ir.Node, role: str) -> ir.Value:
    if (value := input_with_role(node, role)) is None:
        raise UnprovenError(f"{label(node)} lacks its {role}")
    return value


def _stored(node: ir.Node, codes: ir.Value, scales: ir.Value, facts: Facts) -> list[ir.Value]:
    values = [codes, scales, *filter(None, [input_with_role(node, "zero_points")])]
    if not facts.constants.issuperset(values):
        raise UnprovenError(f"the weights of {label(node)} are not stored")
    return values


def _packed(node: ir.Node, facts: Facts) -> QuantisedProduct:
    """MatMulNBits keeps each column's bytes together. Its scales may be one long vector."""
    settings = settings_of(node)
    if input_with_role(node, "groups") or settings.get("weight_prepacked"):
        raise UnprovenError(f"the weights of {label(node)} are reordered")
    width = settings.pop("N")
    codes, *others = values = _stored(node, operand(node, 1), operand(node, 2), facts)
    if facts.shape(codes)[:1] != (width,):
        raise UnprovenError(f"the weights of {label(node)} have another width than it says")

    def by_column(view: View) -> View:
        return view.reshape((width, sizes.derive("quotient", sizes.product(view.shape), width)))

    tensors = (facts.view(codes), *(by_column(facts.view(each)) for each in others))
    types = tuple(map(facts.dtype, values))
    encoding = Encoding(kind(node), tensors, 0, types, tuple(sorted(settings.items())))
    shape = (settings["K"], width)
    return QuantisedProduct(operand(node), codes, shape, encoding, input_with_role(node, "bias"))


def _dequantised(product: ir.Node, facts: Facts) -> QuantisedProduct:
    node = produced_by(operand(product, 1), _DEQUANTISE)
    assert node is not None
    if produced_by(operand(product), _DEQUANTISE):
        raise UnprovenError(f"the input of {label(product)} is quantised by a stored scale")
    codes, scales, *_ = values = _stored(node, operand(node), operand(node, 1), facts)
    is_blocked = bool(attribute(node, "block_size"))
    if facts.rank(codes) != 2 or facts.axis(node, 1) != (0 if is_blocked else 1):
        raise UnprovenError(f"the columns of {label(node)} share their scales")
    if facts.shape(scales)[-1:] != facts.shape(codes)[-1:]:
        raise UnprovenError(f"the columns of {label(node)} share their scales")
    tensors, types = tuple(map(facts.view, values)), tuple(map(facts.dtype, values))
    encoding = Encoding(_DEQUANTISE, tensors, -1, types, tuple(sorted(settings_of(node).items())))
    return QuantisedProduct(operand(product), codes, facts.shape(codes), encoding)


def _dynamically_quantised(product: ir.Node, scale: ir.Value) -> ir.Value:
    """Return the floats that DynamicQuantizeLinear has turned into the data of `product`."""
    node = produced_by(operand(product), "DynamicQuantizeLinear")
    used = [operand(product), scale, input_with_role(product, "data_zero_point")]
    if node is None or used != list(node.outputs):
        raise UnprovenError(f"the input of {label(product)} is not quantised as it runs")
    return operand(node)


def _written_out_dynamic(scaling: ir.Node, facts: Facts) -> QuantisedProduct | None:
    """`Cast(MatMulInteger(...)) * (the data's scale * the weights' scale)`"""
    sums, factor = sorted(operands(scaling), key=lambda each: not produced_by(each, "Cast"))
    cast, both = produced_by(sums, "Cast"), produced_by(factor, "Mul")
    product = produced_by(operand(cast), "MatMulInteger") if cast else None
    if product is None or both is None or not (is_private(sums) and is_private(product.outputs[0])):
        return None
    own, scales = sorted(operands(both), key=facts.constants.__contains__)
    return _dynamic(_dynamically_quantised(product, own), product, scales, facts)


def _dynamic(source: ir.Value, node: ir.Node, scales: ir.Value, facts: Facts) -> QuantisedProduct:
    """A scale for the whole matrix becomes one for each column, so that matrices can be joined."""
    codes, *others = values = _stored(node, operand(node, 1), scales, facts)
    shape = facts.shape(codes)
    if len(shape) != 2 or any(facts.shape(each) not in ((), (1,), shape[1:]) for each in others):
        raise UnprovenError(f"{label(node)} has no matrix with a scale for each column")
    tensors = (facts.view(codes), *(facts.view(each).expand(shape[1:]) for each in others))
    encoding = Encoding(_DYNAMIC, tensors, -1, tuple(map(facts.dtype, values)), ())
    return QuantisedProduct(source, codes, shape, encoding, input_with_role(node, "bias"))


def side_by_side(builder: Builder, views: Sequence[View], axis: int = -1) -> View:
    shape: list[Size] = list(views[0].shape)
    shape[axis] = sum(each.shape[axis] for each in views)
    return View.of(builder.op("Concat", *map(builder.view, views), axis=axis), tuple(shape))


def joined_encoding(builder: Builder, encodings: Sequence[Encoding]) -> Encoding:
    first = encodings[0]
    groups = zip(*(each.tensors for each in encodings), strict=True)
    tensors = tuple(side_by_side(builder, views, first.axis) for views in groups)
    return Encoding(first.operator, tensors, first.axis, first.types, first.settings)
