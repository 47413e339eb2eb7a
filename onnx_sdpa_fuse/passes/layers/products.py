"""Linear layers in the form that runs fastest: a MatMul on tokens, with its bias apart."""

import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.kernels import is_aligned
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.linear import Linear, added_bias, is_linear_result, linear_behind
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    is_private,
    operand,
    optional_input,
    permutation,
    produced_by,
)
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import Factor, View


def _gemm_on_tokens(site: Site) -> Match | None:
    """A Gemm first writes its bias into the whole result, which costs more than adding it."""
    facts, product = site.facts, operand(site.node)
    if not produced_by(product, "Gemm") or not is_private(product) or facts.rank(site.result) < 3:
        return None
    layer, shape = linear_behind(product, facts), facts.shape(site.result)
    if shape[-1] != layer.width:
        return None
    on_tokens = layer.on_rows(shape[:-1])
    return Match("linear layer", "MatMul", [site.result], lambda b: [on_tokens.emit(b)], [product])


def _transposed_tokens(site: Site) -> Match | None:
    """The Transpose goes after the layer, where the next one often cancels it."""
    facts, biased = site.facts, added_bias(site.result, site.facts)
    product = produced_by(biased.before if biased else site.result, "MatMul")
    transpose = produced_by(operand(product), "Transpose") if product else None
    if transpose is None or not is_linear_result(site.result, facts) or facts.rank(site.result) < 3:
        return None
    layer = linear_behind(site.result, facts)
    source = facts.view(operand(transpose))
    order = permutation(transpose, len(source.axes))
    if order[0] == 0 or order[-1] != len(order) - 1:
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        result = dataclasses.replace(layer, source=source).emit(builder)
        return [builder.op("Transpose", result, perm=tuple(order))]

    return Match("linear layer", "MatMul", [site.result], emit, layer.values)


def _patch_embedding(site: Site) -> Match | None:
    """A convolution whose patches do not overlap is a linear layer on them."""
    facts = site.facts
    if not facts.has_shape(site.result):
        return None
    tokens = trace(site.result, facts)
    conv = produced_by(tokens.passed[0], "Conv")
    if conv is None or not all(map(is_private, tokens.passed[:-1])) or not _has_patches(conv):
        return None
    if (
        site.analyses.options.fast
        and not site.objection(operators.NHWC_CONV)
        and _has_aligned_channels(conv, facts)
    ):
        return None  # With its channels last, the convolution needs no copy of its input.
    batch, width, *grid = facts.shape(conv.outputs[0])
    count = sizes.product(grid)
    has_channels_last = tokens.view.axes[-1:] == ((Factor(width, count),),)
    if not has_channels_last or tokens.view.base is not facts.original(conv.outputs[0]):
        return None
    layer = _on_patches(conv, facts)

    def emit(builder: Builder) -> list[ir.Value]:
        result = View.of(layer.emit(builder), layer.shape).reshape((batch, count, width))
        return [builder.view(tokens.view.apply(result.transpose((0, 2, 1))))]

    return Match("patch embedding", "MatMul", [site.result], emit, tokens.passed[:-1])


def _has_aligned_channels(conv: ir.Node, facts: Facts) -> bool:
    shape = facts.shape(operand(conv))
    return len(shape) == 4 and is_aligned(shape[1])


def _has_patches(conv: ir.Node) -> bool:
    """Whether each step of the convolution takes in new pixels only, and more than one."""
    kernel = list(attribute(conv, "kernel_shape") or (operand(conv, 1).shape or ())[2:])
    is_plain = attribute(conv, "group", 1) == 1 and not any(attribute(conv, "pads", ()))
    is_dense = set(attribute(conv, "dilations", (1,))) == {1}
    return (
        is_plain
        and is_dense
        and set(kernel) != {1}
        and list(attribute(conv, "strides", ())) == kernel
    )


def _on_patches(conv: ir.Node, facts: Facts) -> Linear:
    image, weights, bias = operand(conv), operand(conv, 1), optional_input(conv, 2)
    batch, channels, *sides = facts.shape(image)
    width, _, *kernel = facts.shape(weights)
    _, _, *grid = facts.shape(conv.outputs[0])
    if sides != [count * side for count, side in zip(grid, kernel, strict=True)]:
        raise UnprovenError("its patches are not proven to cover the whole image")
    if weights not in facts.constants:
        raise UnprovenError("its weights are not stored")
    pairs = [size for pair in zip(grid, kernel, strict=True) for size in pair]
    grid_axes = [2 + 2 * axis for axis in range(len(grid))]
    kernel_axes = [axis + 1 for axis in grid_axes]
    patches = trace(image, facts).view.reshape((batch, channels, *pairs))
    patches = patches.transpose((0, *grid_axes, 1, *kernel_axes))
    inputs = channels * sizes.product(kernel)
    # With one patch for each image, a product on rank 3 would be a batch of vector products.
    rows = (batch,) if sizes.product(grid) == 1 else (batch, sizes.product(grid))
    matrix = facts.view(weights).reshape((width, inputs)).transpose((1, 0))
    return Linear(patches.reshape((*rows, inputs)), matrix, facts.view(bias) if bias else None, ())


TRANSPOSED_RULE = Rule("linear layer", ("MatMul", "Add"), _transposed_tokens).tidying()
RULES = [
    TRANSPOSED_RULE,
    Rule("linear layer", ("Reshape",), _gemm_on_tokens),
    Rule("patch embedding", operators.REARRANGING, _patch_embedding),
]
