"""Small questions about onnx-ir graphs that several passes ask."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError

MICROSOFT = "com.microsoft"
# Every node and value that this tool adds is named with this prefix.
PREFIX = "sdpa_fuse_"
# The standard operators that hold graphs.
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})


def kind(node: ir.Node | None) -> str:
    """The operator's name, qualified outside the standard domain so that no namesake matches."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def opset_of(model: ir.Model) -> int:
    """The standard domain has two names."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 1))


def is_ours(node: ir.Node) -> bool:
    return PREFIX in (node.name or "")


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def axis_in(rank: int, axis: int, node: ir.Node) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise UnprovenError(f"{label(node)} names axis {axis} of a tensor of rank {rank}")
    return axis % rank


def permutation(node: ir.Node, rank: int) -> list[int]:
    order = list(attribute(node, "perm", reversed(range(rank))))
    if sorted(order) != list(range(rank)):
        raise UnprovenError(f"{label(node)} does not permute a tensor of rank {rank}")
    return order


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = optional_input(node, index)
    if value is None:
        raise UnprovenError(f"{label(node)} lacks its input {index}")
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def produced_by(value: ir.Value, *kinds: str) -> ir.Node | None:
    node = value.producer()
    return node if kind(node) in kinds else None


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read the elements of `value`, not merely its shape or its type."""
    return [node for node in value.consumers() if not only_describes(node, value)]


def only_describes(node: ir.Node, value: ir.Value) -> bool:
    return kind(node) == "Shape" or (kind(node) == "CastLike" and node.inputs[0] is not value)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def is_private(value: ir.Value) -> bool:
    """Whether just one node needs the elements of `value`."""
    return len(readers(value)) == 1 and not value.is_graph_output()


def graph_of(item: ir.Node | ir.Value) -> ir.Graph:
    assert isinstance(item.graph, ir.Graph)
    return item.graph


def name_of(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), "")


def label(node: ir.Node) -> str:
    return f"{node.op_type} '{name_of(node)}'"


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for each in node.attributes.values() if node.op_type in _CONTROL_FLOW or node.domain else ():
        if each.type == ir.AttributeType.GRAPH and not each.is_ref():
            found.append(each.as_graph())
        elif each.type == ir.AttributeType.GRAPHS and not each.is_ref():
            found += each.as_graphs()
    return found


def all_graphs(graph: ir.Graph) -> Iterator[tuple[ir.Graph, int]]:
    """`graph` and every graph within it, outer ones first, each with its depth."""
    pending = [(graph, 0)]
    for current, depth in pending:
        yield current, depth
        pending += [(inner, depth + 1) for node in current for inner in subgraphs(node)]


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph, _ in all_graphs(root):
            yield from graph


def needs(node: ir.Node) -> list[ir.Value]:
    """What `node` cannot run without: its inputs and the results of its subgraphs."""
    return operands(node) + [value for graph in subgraphs(node) for value in graph.outputs]


def ancestors(values: Iterable[ir.Value]) -> set[ir.Node]:
    """The nodes that `values` are computed from, also across subgraphs."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            pending += needs(node)
    return found


def reads(node: ir.Node) -> list[ir.Value]:
    """The inputs of `node`, and what the nodes of its subgraphs read from outside."""
    inner = {graph for body in subgraphs(node) for graph, _ in all_graphs(body)}
    values = (value for graph in inner for each in graph for value in operands(each))
    return operands(node) + [value for value in values if value.graph not in inner]
