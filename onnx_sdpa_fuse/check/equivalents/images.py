"""Convolutions and group norms with their channels last."""

import onnx_ir as ir

from onnx_sdpa_fuse.backends.kernels import GROUP_NORM_PARTS
from onnx_sdpa_fuse.facts.store import fresh
from onnx_sdpa_fuse.graph import images
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    operands,
    settings_of,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.precisions import HALF
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

# The kernel adds its partial sums one after the other, in float32.
_ERROR_OF_A_PART = 2.0**-25


def convolution(builder: Builder, node: ir.Node) -> list[ir.Value]:
    image, weights = (images.to_first(builder, each) for each in operands(node))
    return [images.to_last(builder, builder.op("Conv", image, weights, **settings_of(node)))]


def group_norm(builder: Builder, node: ir.Node) -> list[ir.Value]:
    """Also gives the sum that a SkipGroupNorm normalises."""
    total, gain, shift, *summands = operands(node)
    for each in reversed(summands):
        total = builder.op("Add", total, each)
    first = images.to_first(builder, builder.cast(total, FLOAT))
    groups = builder.op("Reshape", first, builder.shape((0, attribute(node, "groups"), -1)))
    positions = fresh(first, 2) * fresh(first, 3)
    normed = _normalised(builder, groups, positions, attribute(node, "epsilon"))
    normed = images.to_last(builder, builder.op("Reshape", normed, builder.op("Shape", first)))
    result = builder.op("Add", builder.op("Mul", normed, gain), shift)
    if attribute(node, "activation"):
        result = builder.op("Mul", result, builder.op("Sigmoid", result))
    return [builder.cast(result, HALF.dtype), total]


def _normalised(builder: Builder, groups: ir.Value, positions: Size, epsilon: float) -> ir.Value:
    """The kernel's variance is `mean(x * x) - mean(x) ** 2`, which cancels on a flat group.

    Its rounding differs from run to run. This takes the worst, which makes the variance too small.
    """
    mean = builder.along("ReduceMean", groups, 2)
    centred = builder.op("Sub", groups, mean)
    variance = builder.along("ReduceMean", builder.op("Mul", centred, centred), 2)
    parts = builder.cast(builder.shape((sizes.derive("min", positions, GROUP_NORM_PARTS),)), FLOAT)
    share = builder.op("Mul", parts, builder.constant(_ERROR_OF_A_PART))
    variance = builder.op("Sub", variance, builder.op("Mul", builder.op("Mul", mean, mean), share))
    spread = builder.op("Sqrt", builder.op("Add", variance, builder.constant(epsilon)))
    return builder.op("Div", centred, spread)
