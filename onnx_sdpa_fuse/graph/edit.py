"""The one commit step: put new nodes into a model, and take out what they make needless."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnx_sdpa_fuse.graph import opsets, queries, validation
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import MICROSOFT, graph_of, mark_new, operand


class Edit:
    """New nodes, and the values that they replace. The model stays as it is until `commit`."""

    def __init__(self, model: ir.Model, opset: int) -> None:
        self._model, self._opset = model, opset
        self.names = _namer(model)
        self._builders: dict[ir.Graph, Builder] = {}
        self._replacements: dict[ir.Value, ir.Value] = {}
        self._inputs: list[tuple[ir.Node, int, ir.Value]] = []
        self._steps: list[Callable[[ir.Model], object]] = []
        self._inserted: dict[ir.Value, ir.Value] = {}
        self._casts: dict[ir.Node, ir.DataType] = {}

    def builder(self, graph: ir.Graph) -> Builder:
        if graph not in self._builders:
            self._builders[graph] = self.new_builder()
        return self._builders[graph]

    def new_builder(self) -> Builder:
        """For a step that places its nodes itself."""
        return Builder(self._opset, self.names)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Where several values get one replacement, the first gives it its name."""
        self._replacements[old] = new

    def replace_input(self, node: ir.Node, index: int, new: ir.Value) -> None:
        self._inputs.append((node, index, new))

    def insert_after(self, old: ir.Value, new: ir.Value, users: Iterable[ir.Node]) -> None:
        """`new`, which is computed from `old`, takes its name and place for `users` and outputs."""
        for node in users:
            self._inputs += [(node, at, new) for at, each in enumerate(node.inputs) if each is old]
        self._inserted[old] = new

    def make_cast(self, node: ir.Node, dtype: ir.DataType) -> None:
        """Replace a CastLike by a Cast of whichever input this edit leaves it with."""
        self._casts[node] = dtype

    def declare(self, value: ir.Value, dtype: ir.DataType, shape: ir.Shape | None = None) -> None:
        """This holds at once, so that new nodes need not spell out what it tells."""
        value.dtype, value.shape = dtype, shape or value.shape

    def afterwards(self, step: Callable[[ir.Model], object]) -> None:
        """Run `step` once the new nodes are in place."""
        self._steps.append(step)

    def commit(self) -> None:
        model = self._model
        sources = {node: new for node, index, new in self._inputs if index == 0}
        for node, dtype in self._casts.items():
            cast = self.builder(graph_of(node)).cast(sources.get(node, operand(node)), dtype)
            self._replacements.setdefault(node.outputs[0], cast)
        opsets.raise_to(model, self._opset)
        added = [node for builder in self._builders.values() for node in builder.nodes]
        for graph, builder in self._builders.items():
            graph.extend(builder.nodes)
        released = [operand(node, index) for node, index, _ in self._inputs]
        for node, index, new in self._inputs:
            node.replace_input_with(index, new)
        for old, new in self._inserted.items():
            outputs = graph_of(old).outputs
            outputs[:] = [new if each is old else each for each in outputs]
            self._hand_over(old, new)
            old.shape = None
        self._redirect(set(added))
        remove_unused([*self._replacements, *released, *(node.outputs[0] for node in added)])
        validation.sort(model.graph)
        for step in self._steps:
            step(model)
            validation.sort(model.graph)
        self._unshadow(model.graph, ())
        domains = (node.domain for node in queries.all_nodes(model))
        if MICROSOFT not in model.opset_imports and MICROSOFT in domains:
            model.opset_imports[MICROSOFT] = 1

    def _unshadow(self, graph: ir.Graph, outer: tuple[set[str | None], ...]) -> None:
        """Rename inner values that hide outer ones: a new node may need the outer one."""
        inners = [each for node in graph for each in queries.subgraphs(node)]
        if not (inners or outer):
            return
        values = [*graph.inputs, *graph.initializers.values()]
        values += [value for node in graph for value in node.outputs]
        for value in values:
            if value.name and any(value.name in names for names in outer):
                value.name = self.names("inner")
        scopes = (*outer, {value.name for value in values})
        for inner in inners:
            self._unshadow(inner, scopes)

    def _redirect(self, added: set[ir.Node]) -> None:
        """Each new value takes over the uses, and if it can the name, of the one it replaces."""
        named: set[ir.Value] = set()
        for old, new in self._replacements.items():
            while new in self._replacements:
                new = self._replacements[new]
            is_free = new.producer() in added and new not in named and not _is_size(old)
            if old.is_graph_output() and not is_free:
                graph_of(old).append(
                    mark_new(ir.node("Identity", [new], name=self.names("Identity")))
                )
                new, is_free = graph_of(old)[-1].outputs[0], True
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            if is_free:
                self._hand_over(old, new)
                named.add(new)

    def _hand_over(self, old: ir.Value, new: ir.Value) -> None:
        new.name, old.name = old.name, self.names("replaced")
        new.type, new.shape = old.type or new.type, old.shape
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)


def _is_size(value: ir.Value) -> bool:
    return queries.produced_by(value, "Shape") is not None


def _namer(model: ir.Model) -> Callable[[str], str]:
    """Names that no earlier run of this tool has used."""
    nodes = list(queries.all_nodes(model))
    taken = [node.name for node in nodes] + [value.name for node in nodes for value in node.outputs]
    taken += [name for graph, _ in queries.all_graphs(model.graph) for name in graph.initializers]
    prefix, joined = queries.PREFIX, "/".join(["", *filter(None, taken)])
    while f"/{prefix}" in joined:
        prefix += "_"
    counter = itertools.count()
    return lambda role: f"{prefix}{next(counter)}_{role}"


def remove_unused(values: Iterable[ir.Value]) -> None:
    """Remove what computes `values`, and so on upwards, as far as nothing else needs it."""
    pending = list(values)  # A value comes up again whenever one of its readers goes.
    unused: dict[ir.Graph | ir.Function, set[ir.Node]] = defaultdict(set)
    while pending:
        value = pending.pop()
        node = value.producer()
        if value.is_initializer() and value.graph is not None and value.name is not None:
            if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
                del value.graph.initializers[value.name]
        elif node is not None and node.graph is not None and _is_unused(node):
            pending += queries.operands(node)
            node.resize_inputs(0)
            unused[node.graph].add(node)
    for graph, nodes in unused.items():  # At once, as each call looks at all the graph's outputs.
        graph.remove(nodes, safe=True)


def _is_unused(node: ir.Node) -> bool:
    is_read = any(each.uses() or each.is_graph_output() for each in node.outputs)
    return not (is_read or queries.subgraphs(node))
