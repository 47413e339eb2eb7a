"""The checks that let every rule take a node's inputs and attributes for granted."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import MICROSOFT, label, opset_of

_DEEPEST_NESTING = 32  # Protobuf cannot store graphs nested deeper than this.
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
_INT, _INTS, _FLOAT = ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.FLOAT


class _Signature(NamedTuple):
    is_required: tuple[bool, ...]  # For each input. The last entry holds for any further ones.
    inputs: range
    outputs: range
    attribute_types: Mapping[str, ir.AttributeType]
    required_attributes: frozenset[str]


# onnx has no schemas for onnxruntime's own operators. These are the attributes that rules read.
_UNLISTED = _Signature(
    (False,),
    range(2**31),
    range(2**31),
    dict.fromkeys(("num_heads", "kv_num_heads", "unidirectional", "transA", "transB"), _INT)
    | {"alpha": _FLOAT, "scale": _FLOAT, "N": _INT, "axis": _INT, "qkv_hidden_sizes": _INTS},
    frozenset(),
)


def validate(model: ir.Model) -> None:
    """Raise `FuseError` for a malformed model. Its nodes may stand in any order."""
    graphs = list(queries.all_graphs(model.graph))
    if any(depth > _DEEPEST_NESTING for _, depth in graphs):
        raise FuseError(f"the model nests graphs more than {_DEEPEST_NESTING} deep")
    _check_scopes(model.graph, ())
    opset = opset_of(model)
    for node in queries.all_nodes(model):
        if problem := _problem(node, opset):
            raise FuseError(f"the model is invalid: {label(node)} {problem}")


def _check_scopes(graph: ir.Graph, outer: tuple[set[ir.Value], ...]) -> None:
    own = {*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)}
    names = Counter(value.name for value in own if value.name)
    for name in (name for name, count in names.items() if count > 1):
        raise FuseError(f"the model is invalid: two values are named '{name}'")
    scopes = (own, *outer)
    for value in (*(v for node in graph for v in queries.operands(node)), *graph.outputs):
        if value not in own and not any(value in scope for scope in outer):
            raise FuseError(f"the model is invalid: nothing in scope defines '{value.name}'")
    for inner in (each for node in graph for each in queries.subgraphs(node)):
        _check_scopes(inner, scopes)


def sort(graph: ir.Graph) -> None:
    """onnxruntime takes nodes in any order. This moves only misplaced ones."""
    if not _is_sorted(graph, set()):
        try:
            graph.sort()
        except ValueError as error:
            raise FuseError("the model's graph has a cycle") from error


def _is_sorted(graph: ir.Graph, earlier: set[ir.Node | None]) -> bool:
    earlier.add(None)
    for node in graph:
        if not all(value is None or value.producer() in earlier for value in node.inputs):
            return False
        if not all(_is_sorted(inner, earlier) for inner in queries.subgraphs(node)):
            return False
        earlier.add(node)
    return True


def _problem(node: ir.Node, opset: int) -> str:
    signature = _signature(node.domain, node.op_type, opset)
    if signature is None:
        return ""
    if len(node.inputs) not in signature.inputs or len(node.outputs) not in signature.outputs:
        return f"has {len(node.inputs)} inputs and {len(node.outputs)} outputs"
    for index, value in enumerate(node.inputs):
        if value is None and signature.is_required[min(index, len(signature.is_required) - 1)]:
            return f"lacks its input {index}"
    for name, each in node.attributes.items():
        if signature.attribute_types.get(name, each.type) != each.type:
            return f"has an attribute '{name}' of the wrong type"
    for name in signature.required_attributes.difference(node.attributes):
        return f"lacks its attribute '{name}'"
    return ""


@functools.cache
def _signature(domain: str, op_type: str, opset: int) -> _Signature | None:
    if domain or not onnx.defs.has(op_type, opset):
        return _UNLISTED if domain in ("", MICROSOFT) else None
    schema = onnx.defs.get_schema(op_type, opset)
    return _Signature(
        tuple(each.option != _OPTIONAL for each in schema.inputs),
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        {
            name: ir.AttributeType[str(each.type).rpartition(".")[2]]
            for name, each in schema.attributes.items()
        },
        frozenset(name for name, each in schema.attributes.items() if each.required),
    )
