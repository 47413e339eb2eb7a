"""Cut a model at a value: make that an output, and let its readers read a new input instead.

Feeding the result the original's value at a cut keeps whatever differs there from spreading.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.check.running.sessions import Feed
from onnx_sdpa_fuse.facts.store import fresh
from onnx_sdpa_fuse.graph import queries, validation
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.earlier_runs import is_guard
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import COPY_MARK, graph_of, kind, operand, opset_of, producers
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from onnx_sdpa_fuse.tokens import order

_EXPOSED = f"{queries.PREFIX}cut_"


class Cut(NamedTuple):
    node: str  # For messages.
    value: str
    dtype: ir.DataType

    @property
    def input(self) -> str:
        return f"{queries.PREFIX}original_{self.value}"

    @property
    def output(self) -> str:
        return _EXPOSED + self.value


def value_behind(output: str) -> str:
    """Return the name in the original of an output, which may be that of a cut."""
    return output.removeprefix(_EXPOSED)


def value_names(model: ir.Model) -> set[str | None]:
    return {value.name for node in model.graph.all_nodes() for value in node.outputs}


def values_to_cut(model: ir.Model) -> dict[str, ir.Value]:
    """Return, by name, the values that every run computes: none within the model's own branches."""

    def branches(graph: ir.Graph) -> list[ir.Graph]:
        return [body for node in graph if is_guard(node) for body in queries.subgraphs(node)]

    nodes = (node for graph in walk([model.graph], branches) for node in graph)
    return {str(value.name): value for node in nodes for value in node.outputs}


def apply_cuts(model: ir.Model, cuts: Sequence[Cut], *, is_fed: bool) -> None:
    """Expose each cut of `model`. If it `is_fed`, also give it an input for each."""
    if cuts:
        cutter = _Cutter(model, is_fed=is_fed)
        for cut in {each.value: each for each in reversed(cuts)}.values():
            cutter.cut(cut)
        validation.sort(model.graph)


def fed_from(expected: Feed, cuts: Iterable[Cut]) -> Feed:
    return {cut.input: expected[cut.output] for cut in cuts}


class _Cutter:
    """Exposes a value from whichever branch runs, and feeds in the original's."""

    def __init__(self, model: ir.Model, *, is_fed: bool) -> None:
        self._model, self._is_fed = model, is_fed
        self._edit, self._facts = Edit(model, opset_of(model)), analyses_of(model).main_facts

    def cut(self, cut: Cut) -> None:
        graph = self._model.graph
        fed = ir.val(cut.input, cut.dtype) if self._is_fed else None
        graph.inputs.extend([fed] if fed else [])
        exposed = self._within(graph, cut, fed)
        assert exposed is not None
        exposed.name = cut.output
        graph.outputs.append(exposed)

    def _within(self, graph: ir.Graph, cut: Cut, fed: ir.Value | None) -> ir.Value | None:
        results = (value for node in graph for value in node.outputs)
        for value in itertools.chain(results, graph.inputs, graph.initializers.values()):
            if str(value.name).partition(COPY_MARK)[0] == cut.value:
                return self._exposed(value, cut, fed)
        for node in (each for each in graph if is_guard(each)):
            bodies = queries.subgraphs(node)
            found = [inner for body in bodies if (inner := self._within(body, cut, fed))]
            if found:
                for body, value in zip(bodies, found, strict=True):
                    body.outputs.append(value)
                node.resize_outputs(len(node.outputs) + 1)
                node.outputs[-1].name, node.outputs[-1].dtype = self._edit.names("cut"), cut.dtype
                return node.outputs[-1]
        return None

    def _exposed(self, value: ir.Value, cut: Cut, fed: ir.Value | None) -> ir.Value:
        builder, uses = self._edit.new_builder(), list(value.uses())
        exposed = builder.cast(value, cut.dtype)
        if fed is not None and (move := _last_move(value)):
            exposed, fed = _in_the_original_order(builder, exposed, fed, move)
        for node, index in uses if fed else ():
            # A reader that only changes the type gets every digit, as a router's choices need.
            dtype = cut.dtype if kind(node) == "Cast" else self._facts.dtype(value)
            node.replace_input_with(index, builder.cast(fed or value, dtype or cut.dtype))
        graph_of(value).extend(builder.nodes)
        exposed.dtype = cut.dtype
        return exposed


def _last_move(value: ir.Value) -> ir.Node | None:
    """Return the Gather that has reordered or dropped the tokens of `value`, if one has."""

    def earlier(node: ir.Node) -> list[ir.Node]:
        is_end = order.move_of(node) or kind(node) == "Shape"
        return [] if is_end else producers(queries.reads(node))

    nodes = walk(producers([value]), earlier)
    return next((node for node in nodes if order.move_of(node) in (order.SORTS, order.DROPS)), None)


def _in_the_original_order(
    builder: Builder, value: ir.Value, fed: ir.Value, move: ir.Node
) -> tuple[ir.Value, ir.Value]:
    """`value` with its tokens where `fed` has them, and the other way round."""
    indices, every, moved = operand(move, 1), fresh(operand(move), 0), fresh(operand(move, 1), 0)
    rows = builder.op("Reshape", fed, builder.shape((every, -1)))
    own = builder.op("Reshape", value, builder.shape((moved, -1)))
    restored = builder.op("ScatterND", rows, builder.reshape(indices, (moved,), (moved, 1)), own)
    return (
        builder.op("Reshape", restored, builder.op("Shape", fed)),
        builder.op("Reshape", builder.op("Gather", rows, indices), builder.op("Shape", value)),
    )
