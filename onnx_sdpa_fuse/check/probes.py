"""Compare blocks one by one, each on the inputs that it had in the original model.

The fused model is cut after every block and fed the original's result there, so that neither
rounding nor a fault spreads, and whatever differs is the culprit.
"""

from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.check.sessions import Feed, Session, seed_random_nodes
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.files import loading, saving
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import graph_of
from onnx_sdpa_fuse.options import Options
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
            self.is_random = seed_random_nodes(model)
        self.cuts = _find_cuts(before, after)
        for model in (before, after):
            values = {value.name: value for node in model.graph for value in node.outputs}
            facts = infer(model)[model.graph]
            for cut in self.cuts:
                value = values[cut.value]
                _expose(value, cut, facts.dtype(value) or cut.dtype, is_fed=model is after)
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


def _find_cuts(before: ir.Model, after: ir.Model) -> list[_Cut]:
    """For each block of the main graph, the last of its results that both models have."""
    names = {value.name for node in after.graph for value in node.outputs}
    cuts = []
    for node, match in search({before.graph: infer(before)[before.graph]}):
        results = match[0].results if isinstance(match, list) else ()
        for result in [each for each in results if each.value.name in names][-1:]:
            cuts.append(_Cut(queries.name_of(node), str(result.value.name), result.tensor.dtype))
    return cuts


def _expose(value: ir.Value, cut: _Cut, dtype: ir.DataType, *, is_fed: bool) -> None:
    graph = graph_of(value)
    if is_fed:
        fed = ir.val(_fed_name(cut), dtype)
        graph.inputs.append(fed)
        for node, index in list(value.uses()):
            node.replace_input_with(index, fed)
    if not value.is_graph_output():
        value.dtype = dtype
        graph.outputs.append(value)
