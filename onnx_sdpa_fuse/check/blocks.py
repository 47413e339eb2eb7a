"""Compare blocks one by one, each on the inputs that it had in the original model.

The fused model is cut after every block and fed the original's result there, so that neither
rounding nor a fault spreads, and whatever differs is the culprit.
"""

from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.attention.search import search
from onnx_sdpa_fuse.check.sessions import Feed, Session, seed_random_nodes
from onnx_sdpa_fuse.check.shared_cache import CacheLayout
from onnx_sdpa_fuse.facts.store import fresh
from onnx_sdpa_fuse.files import loading, saving
from onnx_sdpa_fuse.graph import functions, queries, validation
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    COPY_MARK,
    graph_of,
    is_emitted,
    kind,
    operand,
    operands,
    opset_of,
    producers,
)
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from onnx_sdpa_fuse.tokens import order


class _Cut(NamedTuple):
    block: str
    value: str
    dtype: ir.DataType

    @property
    def input(self) -> str:
        return f"{queries.PREFIX}original_{self.value}"

    @property
    def output(self) -> str:
        return f"{queries.PREFIX}cut_{self.value}"


def layout_between(original: ir.Model, fused: ir.Model) -> CacheLayout:
    """A cache that the original shares already needs no translating."""
    layout = CacheLayout(fused)
    if CacheLayout(original).buffers:
        layout.buffers = []
    return layout


class BlockComparison:
    def __init__(self, original: Path, fused: Path, provider: str, scratch: Path) -> None:
        before, after = loading.load(original), loading.load(fused)
        self._layout = layout_between(before, after)
        for model in (before, after):
            functions.inline(model)
            self.is_random = seed_random_nodes(model)
        self.cuts = _find_cuts(before, after)
        for model in (before, after):
            cutter = _Cutter(model, is_fed=model is after)
            for cut in self.cuts:
                cutter.cut(cut)
            validation.sort(model.graph)
        self._sessions = []
        for model, name in ((before, "original"), (after, "fused")):
            path = scratch / f"probed_{name}.onnx"
            saving.write(model, path, f"{path.name}.data")
            self._sessions.append(Session(path, provider, exact=True, optimise=False))

    def run(self, feed: Feed) -> tuple[Feed, Feed]:
        """The outputs of both models, with those of the cuts under their own `output` names."""
        expected = self._sessions[0].run(feed)
        results = {cut.input: expected[cut.output] for cut in self.cuts}
        return expected, self._layout.around(self._sessions[1].run)(feed | results)


def _find_cuts(before: ir.Model, after: ir.Model) -> list[_Cut]:
    """For each block of the main graph, the last of its results that both models have."""
    names, cuts = {value.name for node in after.graph.all_nodes() for value in node.outputs}, []
    for node, match in search({before.graph: analyses_of(before).main_facts}):
        results = match[0].results if isinstance(match, list) else ()
        for result in [each for each in results if each.value.name in names][-1:]:
            cuts.append(_Cut(queries.name_of(node), str(result.value.name), result.tensor.dtype))
    return cuts


class _Cutter:
    """Exposes a block's result from whichever branch runs, and feeds in the original's."""

    def __init__(self, model: ir.Model, *, is_fed: bool) -> None:
        self._model, self._is_fed = model, is_fed
        self._edit, self._facts = Edit(model, opset_of(model)), analyses_of(model).main_facts

    def cut(self, cut: _Cut) -> None:
        graph = self._model.graph
        fed = ir.val(cut.input, cut.dtype) if self._is_fed else None
        graph.inputs.extend([fed] if fed else [])
        exposed = self._within(graph, cut, fed)
        assert exposed is not None
        exposed.name = cut.output
        graph.outputs.append(exposed)

    def _within(self, graph: ir.Graph, cut: _Cut, fed: ir.Value | None) -> ir.Value | None:
        for value in (value for node in graph for value in node.outputs):
            if str(value.name).partition(COPY_MARK)[0] == cut.value:
                return self._exposed(value, cut, fed)
        for node in (each for each in graph if kind(each) == "If" and is_emitted(each)):
            bodies = queries.subgraphs(node)
            found = [inner for body in bodies if (inner := self._within(body, cut, fed))]
            if found:
                for body, value in zip(bodies, found, strict=True):
                    body.outputs.append(value)
                node.resize_outputs(len(node.outputs) + 1)
                node.outputs[-1].name, node.outputs[-1].dtype = self._edit.names("cut"), cut.dtype
                return node.outputs[-1]
        return None

    def _exposed(self, value: ir.Value, cut: _Cut, fed: ir.Value | None) -> ir.Value:
        builder, uses = self._edit.new_builder(), list(value.uses())
        exposed = builder.cast(value, cut.dtype)
        if fed is not None and (move := _last_move(value)):
            exposed, fed = _in_the_original_order(builder, exposed, fed, move)
        for node, index in uses if fed else ():
            node.replace_input_with(
                index, builder.cast(fed or value, self._facts.dtype(value) or cut.dtype)
            )
        graph_of(value).extend(builder.nodes)
        exposed.dtype = cut.dtype
        return exposed


def _last_move(value: ir.Value) -> ir.Node | None:
    """Return the Gather that has reordered or dropped the tokens of `value`, if one has."""

    def earlier(node: ir.Node) -> list[ir.Node]:
        return [] if order.move_of(node) or kind(node) == "Shape" else producers(operands(node))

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
