"""Small questions about onnx-ir graphs that several passes ask."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.operators.records import Operator

MICROSOFT = "com.microsoft"
# The names that this tool gives start with this. They are for people, and prove nothing.
PREFIX = "sdpa_fuse_"
# Marks the name of a value or node that is copied into a further branch of a guard.
COPY_MARK = "/variant_"


def kind(node: ir.Node | None) -> str:
    """The operator's name, qualified outside the standard domain so that no namesake matches."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def record_of(node: ir.Node | None) -> Operator:
    return operators.record(kind(node))


def role_of(node: ir.Node, index: int) -> str:
    """Return the role of one input of `node`; empty if its operator has no record."""
    return record_of(node).input_role(index)


def inputs_with_role(node: ir.Node, *roles: str) -> list[ir.Value]:
    record = record_of(node)
    return [
        value
        for index, value in enumerate(node.inputs)
        if value is not None and record.input_role(index) in roles
    ]


def input_with_role(node: ir.Node, role: str) -> ir.Value | None:
    return next(iter(inputs_with_role(node, role)), None)


def outputs_with_role(node: ir.Node, *roles: str) -> list[ir.Value]:
    record = record_of(node)
    return [value for index, value in enumerate(node.outputs) if record.output_role(index) in roles]


def opset_of(model: ir.Model) -> int:
    """Return the version of the standard domain, under either of its two names."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 1))


def is_new(node: ir.Node | None) -> bool:
    """Whether the current run added `node`. For those of earlier runs, see `earlier_runs.py`."""
    return node is not None and PREFIX in node.meta


def mark_new(node: ir.Node, *, is_new: bool = True) -> ir.Node:
    if is_new:
        node.meta[PREFIX] = True
    else:
        node.meta.pop(PREFIX, None)
    return node


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def settings_of(node: ir.Node) -> dict[str, Any]:
    """Return the attributes of `node`, as a builder takes them."""
    return {name: each.value for name, each in node.attributes.items()}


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


def reader_results(value: ir.Value) -> list[ir.Value]:
    """The outputs of the readers of `value`: one step of a walk towards the model's outputs."""
    return [result for node in readers(value) for result in node.outputs]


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
    if not node.domain and node.op_type not in operators.CONTROL_FLOW:
        return []
    found: list[ir.Graph] = []
    for each in node.attributes.values():
        if each.type == ir.AttributeType.GRAPH and not each.is_ref():
            found.append(each.as_graph())
        elif each.type == ir.AttributeType.GRAPHS and not each.is_ref():
            found += each.as_graphs()
    return found


def all_graphs(graph: ir.Graph) -> Iterator[tuple[ir.Graph, int]]:
    """Yield `graph` and every graph within it, outer ones first, each with its depth."""

    def inner_graphs(item: tuple[ir.Graph, int]) -> list[tuple[ir.Graph, int]]:
        outer, depth = item
        return [(inner, depth + 1) for node in outer for inner in subgraphs(node)]

    return walk([(graph, 0)], inner_graphs)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        pending = [root]
        for graph in pending:
            for node in graph:
                yield node
                pending += subgraphs(node)


def in_running_order(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes of `graph`, each after the nodes of its own subgraphs."""
    for node in graph:
        for body in subgraphs(node):
            yield from in_running_order(body)
        yield node


def needs(node: ir.Node) -> list[ir.Value]:
    """What `node` cannot run without: its inputs and the results of its subgraphs."""
    return operands(node) + [value for graph in subgraphs(node) for value in graph.outputs]


def producers(values: Iterable[ir.Value]) -> list[ir.Node]:
    return [node for value in values if (node := value.producer()) is not None]


def ancestors(values: Iterable[ir.Value]) -> set[ir.Node]:
    """Return the nodes that `values` are computed from, also across subgraphs."""
    return set(walk(producers(values), lambda node: producers(needs(node))))


def data_sources(value: ir.Value, through: Container[str]) -> list[ir.Value]:
    """Return the data inputs of the node that gives `value`, if that is one of `through`."""
    node = value.producer()
    return inputs_with_role(node, "data") if node and kind(node) in through else []


def data_results(value: ir.Value, through: Container[str]) -> list[ir.Value]:
    """Return the results of the nodes of the kinds `through` that read `value` as their data."""
    nodes = (node for node, index in value.uses() if role_of(node, index) == "data")
    return [result for node in nodes if kind(node) in through for result in node.outputs]


def reads(node: ir.Node) -> list[ir.Value]:
    """The inputs of `node`, and what the nodes of its subgraphs read from outside."""
    inner = [graph for body in subgraphs(node) for graph, _ in all_graphs(body)]
    if not inner:
        return operands(node)
    values = [value for graph in inner for each in graph for value in operands(each)]
    values += [value for graph in inner for value in graph.outputs]
    return operands(node) + [value for value in values if value.graph not in inner]


def element_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the values whose elements `node` reads, also from within its subgraphs."""
    return [value for value in reads(node) if not only_describes(node, value)]


def element_sources(value: ir.Value) -> list[ir.Value]:
    """Return the values whose elements the node that gives `value` reads."""
    node = value.producer()
    return element_inputs(node) if node else []
