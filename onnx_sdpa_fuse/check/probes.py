"""Compare blocks one by one, each on the inputs that it had in the original model.

The fused model is cut after every block and fed the original's result there, so that neither
rounding nor a fault spreads, and whatever differs is the culprit.
"""

from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.check.sessions import Feed, Session
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.files import loading, saving
from onnx_sdpa_fuse.graph import queries, traits
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.search import search
from onnx_sdpa_fuse.passes.base import Survey, commit
from onnx_sdpa_fuse.passes.expose import inline_functions


class _Cut(NamedTuple):
    block: str
    value: str
    dtype: ir.DataType


class Probes:
    def __init__(self, original: Path, fused: Path, provider: str, scratch: Path) -> None:
        before, after = loading.load(original), loading.load(fused)
        for model in (before, after):
            survey = Survey(model, Options())
            commit(survey, inline_functions(survey))
            self.is_random = _seed(model)
        self.cuts = _find_cuts(before, after)
        for model in (before, after):
            values = ir.convenience.create_value_mapping(model.graph)
            for cut in self.cuts:
                _expose(model.graph, values[cut.value], cut, is_fed=model is after)
        self._sessions = []
        for model, name in ((before, "original"), (after, "fused")):
            path = scratch / f"probed_{name}.onnx"
            saving.write(model, path, f"{path.name}.data")
            self._sessions.append(Session(path, provider, exact=True, optimise=False))

    def run(self, feed: Feed) -> tuple[Feed, Feed]:
        """The outputs of both models, with those of the cuts under the names of their values."""
        expected = self._sessions[0].run(feed)
        results = {_fed_name(cut): expected[cut.value] for cut in self.cuts}
        return expected, self._sessions[1].run(feed | results)


def _fed_name(cut: _Cut) -> str:
    return f"{queries.PREFIX}original_{cut.value}"


def _seed(model: ir.Model) -> bool:
    """Make both models draw the same random numbers. Returns whether there are any."""
    nodes = [n for n in queries.all_nodes(model) if queries.kind(n) in traits.RANDOM]
    for serial, node in enumerate(nodes, 1):
        node.attributes.add(ir.AttrFloat32("seed", serial))
    return bool(nodes)


def _find_cuts(before: ir.Model, after: ir.Model) -> list[_Cut]:
    """For each block of the main graph, the last of its results that both models have."""
    names = {value.name for node in after.graph for value in node.outputs}
    cuts = []
    for node, block in search(before, {before.graph: infer(before)[before.graph]}):
        results = block.results if isinstance(block, Block) else ()
        for result in [each for each in results if each.value.name in names][-1:]:
            cuts.append(_Cut(queries.name_of(node), str(result.value.name), result.tensor.dtype))
    return cuts


def _expose(graph: ir.Graph, value: ir.Value, cut: _Cut, *, is_fed: bool) -> None:
    if is_fed:
        fed = ir.val(_fed_name(cut), cut.dtype)
        graph.inputs.append(fed)
        for node, index in list(value.uses()):
            node.replace_input_with(index, fed)
    if not value.is_graph_output():
        value.dtype = cut.dtype
        graph.outputs.append(value)
