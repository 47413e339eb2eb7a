"""Copies of nodes and models. Stored tensors are shared, and nodes may stand in any order."""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir


class Copier:
    """`copies` holds what stands for each value; any other value is read where it is."""

    def __init__(
        self,
        rename: Callable[[str], str] = str,
        aliases: Mapping[ir.Value, ir.Value] | None = None,
    ) -> None:
        """Whatever reads one of the `aliases` reads, in the copy, what it maps to."""
        self._aliases = aliases or {}
        self.copies: dict[ir.Value, ir.Value] = {}
        self._rename = rename

    def _define(self, value: ir.Value) -> ir.Value:
        self.copies[value] = ir.Value(
            name=value.name and self._rename(value.name),
            type=value.type,
            shape=value.shape and value.shape.copy(),
            doc_string=value.doc_string,
            const_value=value.const_value,
            metadata_props=dict(value.metadata_props),
        )
        return self.copies[value]

    def __getitem__(self, value: ir.Value) -> ir.Value:
        value = self._aliases.get(value, value)
        return self.copies.get(value, value)

    def nodes(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        outputs = [[self._define(value) for value in node.outputs] for node in nodes]
        copies = [
            ir.Node(
                node.domain,
                node.op_type,
                [value and self[value] for value in node.inputs],
                [self._attribute(each) for each in node.attributes.values()],
                overload=node.overload,
                outputs=results,
                name=node.name and self._rename(node.name),
                doc_string=node.doc_string,
                metadata_props=dict(node.metadata_props),
            )
            for node, results in zip(nodes, outputs, strict=True)
        ]
        for node, copy in zip(nodes, copies, strict=True):
            copy.meta.update(node.meta)
        return copies

    def _attribute(self, attribute: ir.Attr) -> ir.Attr:
        if attribute.is_ref():
            return attribute
        if attribute.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(attribute.name, self.graph(attribute.as_graph()))
        if attribute.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(attribute.name, list(map(self.graph, attribute.as_graphs())))
        return attribute

    def graph(self, graph: ir.Graph) -> ir.Graph:
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
            self._define(value)
        nodes = self.nodes(list(graph))
        copy = ir.Graph(
            [self[value] for value in graph.inputs],
            [self[value] for value in graph.outputs],
            nodes=nodes,
            initializers=[self[value] for value in graph.initializers.values()],
            doc_string=graph.doc_string,
            opset_imports=dict(graph.opset_imports),
            name=graph.name,
            metadata_props=dict(graph.metadata_props),
        )
        copy.meta.update(graph.meta)
        return copy


def copy_of(model: ir.Model, copier: Copier | None = None) -> ir.Model:
    functions = [
        ir.Function(
            *each.identifier(),
            graph=Copier().graph(each.graph),
            attributes=list(each.attributes.values()),
        )
        for each in model.functions.values()
    ]
    result = ir.Model(
        (copier or Copier()).graph(model.graph),
        ir_version=model.ir_version,
        functions=functions,
        metadata_props=dict(model.metadata_props),
    )
    result.meta.update(model.meta)
    return result


def restore(model: ir.Model, backup: ir.Model) -> None:
    """Give `model` back the contents of its copy `backup`."""
    model.graph, model.ir_version = backup.graph, backup.ir_version
    model.functions.clear()
    model.functions.update(backup.functions)
    model.metadata_props.clear()
    model.metadata_props.update(backup.metadata_props)
