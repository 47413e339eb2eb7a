"""Put the plans' nodes into a model, and take out what they make needless."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable

import onnx_ir as ir

from .. import graphs, sizes
from ..facts.shape_rules import shape_slice
from ..facts.store import Facts
from ..routes import Plan
from .builder import Builder
from .deferral import defer
from .plans import PlanEmitter


def rewrite(model: ir.Model, plans: list[Plan], facts: dict[ir.Graph, Facts]) -> None:
    names = _namer(model)
    emitters = {graph: PlanEmitter(Builder(model.opset_imports[""], names)) for graph in facts}
    for plan in plans:
        for value in plan.block.bypassed:
            if value.producer() is not None and isinstance(value.graph, ir.Graph):
                _replace_shape_readers(value, facts[value.graph], emitters[value.graph])
    for plan in plans:
        assert isinstance(plan.block.anchor.graph, ir.Graph)
        emitters[plan.block.anchor.graph].emit(plan)

    # Only now, as the blocks describe the graph as it was.
    for graph, emitter in emitters.items():
        graph.extend(emitter.builder.nodes)
        _redirect(graph, emitter)
    conditions = {passes for emitter in emitters.values() for passes in emitter.spared}
    for emitter in emitters.values():
        added = (node.outputs[0] for node in emitter.builder.nodes)
        _remove_unused([*emitter.replacements, *added], keep=conditions)
    model.graph.sort()
    for graph, emitter in emitters.items():
        for passes, spared in emitter.spared.items():
            defer(graph, emitter.builder, passes, spared, facts[graph])
    _remove_unused(conditions)
    if conditions:
        model.graph.sort()
    if any(node.domain == graphs.MICROSOFT for node in graphs.all_nodes(model)):
        model.opset_imports.setdefault(graphs.MICROSOFT, 1)


def _namer(model: ir.Model) -> Callable[[str], str]:
    """Names that no earlier run of this tool has used."""
    taken = [value.name or "" for node in graphs.all_nodes(model) for value in node.outputs]
    prefix = graphs.PREFIX
    while any(name.startswith(prefix) for name in taken):
        prefix += "_"
    counter = itertools.count()
    return lambda role: f"{prefix}{next(counter)}_{role}"


def _replace_shape_readers(value: ir.Value, facts: Facts, emitter: PlanEmitter) -> None:
    """A Shape node would keep a bypassed value alive, or wait for the fused node."""
    for node in value.consumers():
        if graphs.kind(node) == "Shape" and node.graph is value.graph and not graphs.is_ours(node):
            shape = shape_slice(node, facts)
            if all(symbol.source is not value for size in shape for symbol in sizes.symbols(size)):
                emitter.replacements[node.outputs[0]] = emitter.builder.shape(shape)


def _redirect(graph: ir.Graph, emitter: PlanEmitter) -> None:
    """Each new value takes over the uses, and if it can the name, of the one that it replaces."""
    named: set[ir.Value] = set()
    for old, new in emitter.replacements.items():
        is_size = graphs.produced_by(old, "Shape") is not None
        if old.is_graph_output() and (new in named or is_size):
            names = emitter.builder.names
            graph.append(ir.node("Identity", [new], name=names("Identity")))
            new = graph[-1].outputs[0]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if new not in named and (new.is_graph_output() or not is_size):
            new.name, old.name = old.name, emitter.builder.names("replaced")
            new.type, new.shape, new.doc_string = old.type or new.type, old.shape, old.doc_string
            new.metadata_props.update(old.metadata_props)
            named.add(new)


def _remove_unused(values: Iterable[ir.Value], keep: Container[ir.Value] = ()) -> None:
    """Remove what computes `values`, and so on upwards, as far as nothing else needs it."""
    pending = list(values)
    unused: dict[ir.Graph | ir.Function, set[ir.Node]] = defaultdict(set)
    while pending:
        value = pending.pop()
        node = value.producer()
        if value.is_initializer() and value.graph is not None and value.name is not None:
            if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
                del value.graph.initializers[value.name]
        elif node is not None and node.graph is not None and _is_unused(node, keep):
            pending += graphs.operands(node)
            node.resize_inputs(0)
            unused[node.graph].add(node)
    for graph, nodes in unused.items():  # At once, as each call looks at all the graph's outputs.
        graph.remove(nodes, safe=True)


def _is_unused(node: ir.Node, keep: Container[ir.Value]) -> bool:
    is_read = any(each.uses() or each.is_graph_output() or each in keep for each in node.outputs)
    return not (is_read or graphs.subgraphs(node))
