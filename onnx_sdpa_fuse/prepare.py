"""Bring hidden attention into the open: inline functions, and spell out onnxscript's SDPA nodes."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from . import graphs
from .emit.builder import Builder
from .errors import FuseError
from .graphs import attribute, kind, operand, optional_input

_SDPA_DOMAIN = "ai.onnxruntime._fusion"
# Protobuf cannot store graphs nested deeper than this.
_DEEPEST_NESTING = 32


def check(model: ir.Model) -> None:
    if any(depth > _DEEPEST_NESTING for _, depth in graphs.all_graphs(model.graph)):
        raise FuseError(f"the model nests graphs more than {_DEEPEST_NESTING} deep")
    try:
        model.graph.sort()  # onnxruntime takes nodes in any order; this moves only misplaced ones.
    except ValueError as error:
        raise FuseError("the model's graph has a cycle") from error


def has_unrunnable_nodes(model: ir.Model) -> bool:
    return any(map(_is_sdpa, graphs.all_nodes(model)))


def hides_attention(model: ir.Model) -> bool:
    return has_unrunnable_nodes(model) or bool(_functions_with_softmax(model))


def expose(model: ir.Model) -> None:
    """Changes `model` in place, but not what it computes."""
    if _functions_with_softmax(model):
        # Parts of a block may lie in other functions, and shapes must be followed through them.
        InlinePass(lambda function: function.domain not in (graphs.MICROSOFT, _SDPA_DOMAIN))(model)
    for count, node in enumerate([node for node in graphs.all_nodes(model) if _is_sdpa(node)]):
        _spell_out(node, model, count)
    if not any(node.domain == _SDPA_DOMAIN for node in graphs.all_nodes(model)):
        model.opset_imports.pop(_SDPA_DOMAIN, None)
        for identifier in [each for each in model.functions if each[0] == _SDPA_DOMAIN]:
            del model.functions[identifier]


def _is_sdpa(node: ir.Node) -> bool:
    return kind(node) == f"{_SDPA_DOMAIN}.SDPA"


def _functions_with_softmax(model: ir.Model) -> list[ir.Function]:
    return [
        function
        for function in model.functions.values()
        for graph, _ in graphs.all_graphs(function.graph)
        if any(kind(node) in ("Softmax", "Attention") or _is_sdpa(node) for node in graph)
    ]


def _spell_out(node: ir.Node, model: ir.Model, count: int) -> None:
    serial = iter(range(100))
    builder = Builder(
        model.opset_imports[""], lambda role: f"spelled_sdpa_{count}_{next(serial)}_{role}"
    )
    query, key, value = (operand(node, at) for at in range(3))
    order = (0, 2, 3, 1) if attribute(node, "key_format") == "BSHd" else (0, 1, 3, 2)
    if attribute(node, "scale") is None:
        size = builder.op("Gather", builder.op("Shape", query), builder.shape((3,)))
        scale = builder.op("Reciprocal", builder.op("Sqrt", builder.cast(size, ir.DataType.FLOAT)))
    else:
        scale = builder.constant(attribute(node, "scale"))
    scaled = builder.op("Mul", query, _like(builder, scale, query, node))
    scores = builder.op("MatMul", scaled, builder.op("Transpose", key, perm=order))
    if (mask := optional_input(node, 3)) is not None:
        scores = builder.op("Add", scores, mask)
    weights = builder.op("Softmax", scores, axis=-1)
    if mask is not None:
        # onnxscript also makes this node from blocks with a NaN guard.
        zero = _like(builder, builder.constant(0), query, node)
        weights = builder.op("Where", builder.op("IsNaN", weights), zero, weights)
    output = builder.op("MatMul", weights, value)
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], builder.nodes, node.outputs, [output]
    )


def _like(builder: Builder, number: ir.Value, other: ir.Value, node: ir.Node) -> ir.Value:
    if builder.opset >= 15:
        return builder.op("CastLike", number, other)
    if other.dtype is None:
        raise FuseError(f"the type of the query of {graphs.label(node)} is not declared")
    return builder.cast(number, other.dtype)
