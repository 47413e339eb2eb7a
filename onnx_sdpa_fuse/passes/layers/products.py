"""Linear layers in the form that runs fastest: a MatMul on tokens, with its bias apart."""

import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.linear import Linear, added_bias, is_linear_result, linear_behind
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
    """The Transpose goes after the layer, where the next one often cancels it.

    Before a float16 layer, it also crashes onnxruntime 1.32 as the model loads on the CPU.
    """
    facts, biased = site.facts, added_bias(site.result, site.facts)
    product = produced_by(biased.before if biased else site.result, "MatMul")
    transpose = produced_by(operand(product), "Transpose") if product else None
    if transpose is None or not is_linear_result(site.result, facts) or facts.rank(site.result) < 3:
        return None
    layer = linear_behind(site.result, facts)
    source = facts.view(operand(transpose))
    order = permutation(transpose, len(source.axes))
    if order[0] == 0:
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        if order[-1] != len(order) - 1:  # A Reshape then stands between the two.
            return [dataclasses.replace(layer, source=source.transpose(order)).emit(builder)]
        result = dataclasses.replace(layer, source=source).emit(builder)
        return [builder.op("Transpose", result, perm=tuple(order))]

    return Match("linear layer", "MatMul", [site.result], emit, layer.values)


def _patch_embedding(site: Site) -> Match | None:
    """A convolution whose patches do not overlap is a linear layer on them."""
    facts, tokens = site.facts, trace(site.result, site.facts)
    conv = produced_by(tokens.passed[0], "Conv")
    if (
        conv is None
        or not all(map(is_private, tokens.passed[:-1]))
        or facts.rank(operand(conv)) != 4
    ):
        return None
    (batch, channels, *sides), weights = facts.shape(operand(conv)), operand(conv, 1)
    (width, _, *kernel), (_, _, rows, columns) = facts.shape(weights), facts.shape(conv.outputs[0])
    is_plain = attribute(conv, "group", 1) == 1 and not any(attribute(conv, "pads", ()))
    is_tiled = (
        sides == [rows * kernel[0], columns * kernel[1]]
        and list(attribute(conv, "strides", (1, 1))) == kernel
    )
    is_dense = set(attribute(conv, "dilations", (1,))) == {1} and kernel != [1, 1]
    if not (is_plain and is_tiled and is_dense and weights in facts.constants):
        return None
    image = facts.view(operand(conv)).reshape(
        (batch, channels, rows, kernel[0], columns, kernel[1])
    )
    inputs, bias = channels * sizes.product(kernel), optional_input(conv, 2)
    layer = Linear(
        image.transpose((0, 2, 4, 1, 3, 5)).reshape((batch, rows * columns, inputs)),
        facts.view(weights).reshape((width, inputs)).transpose((1, 0)),
        facts.view(bias) if bias else None,
        (),
    )

    def emit(builder: Builder) -> list[ir.Value]:
        result = View.of(layer.emit(builder), (batch, rows * columns, width))
        return [builder.view(tokens.view.apply(result.transpose((0, 2, 1))))]

    is_a_layout = tokens.view.base is facts.original(conv.outputs[0]) and tokens.view.axes[-1:] == (
        (Factor(width, rows * columns),),
    )
    return (
        Match("patch embedding", "MatMul", [site.result], emit, tokens.passed[:-1])
        if is_a_layout
        else None
    )


TRANSPOSED_RULE = Rule("linear layer", ("MatMul", "Add"), _transposed_tokens)
RULES = [
    TRANSPOSED_RULE,
    Rule("linear layer", ("Reshape",), _gemm_on_tokens),
    Rule("patch embedding", ("Transpose",), _patch_embedding),
]
