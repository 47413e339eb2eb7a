"""Compare two models piece by piece, each piece on the inputs that it had in the original.

The result is cut after every block, or at every choice, and fed the original's value there. So
neither rounding nor a fault spreads, and whatever differs is the culprit.
"""

import tempfile
from collections.abc import Container
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.check.calibration.true_float16 import TrueFloat16
from onnx_sdpa_fuse.check.judging.choices import by_their_scores, cuts_of_original, find_choices
from onnx_sdpa_fuse.check.judging.cuts import Cut, apply_cuts, fed_from, value_names
from onnx_sdpa_fuse.check.judging.noise import add_dither
from onnx_sdpa_fuse.check.running.sessions import Feed, Runner, Session, as_file, seed_random_nodes
from onnx_sdpa_fuse.check.running.shared_cache import Run
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import functions
from onnx_sdpa_fuse.graph.queries import name_of
from onnx_sdpa_fuse.rewriting.analyses import Analyses, analyses_of


class Pieces:
    """Runs the original, and other models on its values at the cuts."""

    def __init__(
        self, original: Path, result: Path, provider: Provider, scratch: Path, *, at_blocks: bool
    ) -> None:
        self._provider, self._scratch = provider, scratch
        self._original, self._result = original, result
        before, names = self._load(original), value_names(self._load(result))
        analyses = analyses_of(before)
        choices = find_choices(before, analyses.main_facts)
        self.choices = [each for each in choices if each.indices.value in names]
        self.blocks = _block_cuts(analyses, names) if at_blocks else []
        self._fed = [*self.blocks, *(each.indices for each in self.choices)]
        apply_cuts(before, [*self.blocks, *cuts_of_original(self.choices)], is_fed=False)
        self._reference = self._session(before)

    def _load(self, path: Path) -> ir.Model:
        model = loading.load(path)
        functions.inline(model)
        self.is_random = seed_random_nodes(model)
        return model

    def _session(self, model: ir.Model) -> Session:
        path = as_file(model, Path(tempfile.mkdtemp(dir=self._scratch)), "cut")
        return Session(path, self._provider, exact=True, packs_weights=False)

    def result_runner(self, *, in_true_float16: bool) -> Runner:
        model = self._load(self._result)
        apply_cuts(model, self._fed, is_fed=True)
        if in_true_float16:
            return TrueFloat16.of(model, self._provider, self._scratch)
        return self._session(model)

    def dithered_runner(self) -> Runner:
        """Return a runner of the original, cut like the result, whose roundings fall otherwise."""
        model = self._load(self._original)
        apply_cuts(model, self._fed, is_fed=True)
        add_dither(model)
        return self._session(model)

    def run(self, feed: Feed, *others: Run) -> list[Feed]:
        """Return the outputs of the original and of `others`, with those of the cuts."""
        expected = self._reference.run(feed)
        found = [expected, *(run(feed | fed_from(expected, self._fed)) for run in others)]
        return [by_their_scores(self.choices, each, expected) for each in found]


def _block_cuts(analyses: Analyses, names: Container[str | None]) -> list[Cut]:
    """Return, for each block of the main graph, the last of its results that both models have."""
    cuts = []
    for node, match in analyses.matches:
        if isinstance(match, list) and node.graph is analyses.model.graph:
            shared = [each for each in match[0].results if each.value.name in names]
            cuts += [Cut(name_of(node), str(e.value.name), e.tensor.dtype) for e in shared[-1:]]
    return cuts
