"""Bring hidden attention into the open: inline functions, and spell out onnxscript's SDPA nodes."""

import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.functions import SDPA_DOMAIN, inline
from onnx_sdpa_fuse.graph.queries import attribute, graph_of, kind, operand, optional_input
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal


def inline_functions(analyses: Analyses) -> Proposal:
    """Parts of a block may lie in other functions, and shapes must be followed through them."""
    functions, options = analyses.model.functions.values(), analyses.options
    always = options.float16 or options.fuses_layers or options.skip_padding or options.shared_cache
    if not any(always or _holds_attention(each) or _splits_as_told(each) for each in functions):
        return Proposal()

    return Proposal(emit=lambda edit: edit.afterwards(inline), only_prepares=True)


def spell_out_sdpa(analyses: Analyses) -> Proposal:
    """No runtime runs these nodes, so they are replaced even where nothing is fused."""
    nodes = [node for node in analyses.nodes if _is_sdpa(node)]

    def emit(edit: Edit) -> None:
        for node in nodes:
            edit.replace(node.outputs[0], _spelled_out(edit.builder(graph_of(node)), node))
        edit.afterwards(_forget_sdpa_domain)

    return Proposal(emit=emit if nodes else None)


def _forget_sdpa_domain(model: ir.Model) -> None:
    if not any(node.domain == SDPA_DOMAIN for node in queries.all_nodes(model)):
        model.opset_imports.pop(SDPA_DOMAIN, None)
        for identifier in [each for each in model.functions if each[0] == SDPA_DOMAIN]:
            del model.functions[identifier]


def _is_sdpa(node: ir.Node) -> bool:
    return kind(node) == f"{SDPA_DOMAIN}.SDPA"


def _holds_attention(function: ir.Function) -> bool:
    nodes = function.graph.all_nodes()
    return any(kind(node) in ("Softmax", "Attention") or _is_sdpa(node) for node in nodes)


def _splits_as_told(function: ir.Function) -> bool:
    """A caller may leave out the lengths of a Split, which then needs others at a higher opset."""
    splits = (node for node in function.graph.all_nodes() if kind(node) == "Split")
    return any(optional_input(node, 1) in function.inputs for node in splits)


def _spelled_out(builder: Builder, node: ir.Node) -> ir.Value:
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
    return builder.op("MatMul", weights, value)


def _like(builder: Builder, number: ir.Value, other: ir.Value, node: ir.Node) -> ir.Value:
    if builder.opset >= 15:
        return builder.op("CastLike", number, other)
    if other.dtype is None:
        raise FuseError(f"the type of the query of {queries.label(node)} is not declared")
    return builder.cast(number, other.dtype)
