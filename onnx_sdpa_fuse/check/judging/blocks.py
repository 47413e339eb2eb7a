"""Compare two models piece by piece, each piece on the inputs that it had in the original.

The result is cut at every choice, and if asked after every block, and fed the original's value
there. So neither rounding nor a fault spreads, and whatever differs is the culprit.
"""

import enum
from collections.abc import Container
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.check.calibration.true_float16 import TrueFloat16
from onnx_sdpa_fuse.check.judging.choices import by_their_scores, cuts_of_original, find_choices
from onnx_sdpa_fuse.check.judging.cuts import Cut, apply_cuts, fed_from, value_names
from onnx_sdpa_fuse.check.judging.noise import add_dither, inexact_values
from onnx_sdpa_fuse.check.judging.routers import find_routers
from onnx_sdpa_fuse.check.running.sessions import Feed, Runner, Session, as_file, seed_random_nodes
from onnx_sdpa_fuse.check.running.shared_cache import Run
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import functions
from onnx_sdpa_fuse.graph.queries import kind, name_of, operand
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.rewriting.analyses import Analyses, analyses_of


class Cuts(enum.IntEnum):
    """Where the models are cut. Each includes those before it."""

    AT_CHOICES = enum.auto()
    AT_BLOCKS = enum.auto()
    AT_ANGLES = enum.auto()  # The sine of a large angle is noise, but the angle can be compared.


class Pieces:
    """Runs the original, and other models on its values at the cuts."""

    def __init__(
        self, original: Path, result: Path, provider: Provider, scratch: Path, cuts: Cuts
    ) -> None:
        self._provider, self._scratch = provider, scratch
        self._original, self._result = original, result
        before, after = self._load(original), self._load(result)
        names, self.routers = value_names(after), find_routers(after, before)
        analyses = analyses_of(before)
        choices = find_choices(before, analyses.main_facts)
        self.choices = [each for each in choices if each.result.value in names]
        self.blocks = _block_cuts(analyses, names) if cuts >= Cuts.AT_BLOCKS else []
        self.angles = _angle_cuts(analyses, names) if cuts >= Cuts.AT_ANGLES else []
        self.fed = [*self.blocks, *self.angles, *(each.result for each in self.choices)]
        self.fed += [each.logits for each in self.routers]
        self._compared = {each.name for each in before.graph.outputs}
        self._compared |= {each.output for each in self.fed}
        routed = [each.choices for each in self.routers if each.choices]
        apply_cuts(before, [*self.fed, *cuts_of_original(self.choices), *routed], is_fed=False)
        self._reference = self._session(before)

    def _load(self, path: Path) -> ir.Model:
        model = loading.load(path)
        functions.inline(model)
        seed_random_nodes(model)
        return model

    def _session(self, model: ir.Model) -> Session:
        path = as_file(model, self._scratch, "cut")
        return Session(path, self._provider, exact=True, packs_weights=False)

    def result_runner(self, *, in_true_float16: bool) -> Runner:
        model = self._load(self._result)
        apply_cuts(model, self.fed, is_fed=True)
        if in_true_float16:
            return TrueFloat16(model, self._provider, self._scratch)
        return self._session(model)

    def dithered_runner(self) -> Runner:
        """Return a runner of the original, cut like the result, whose roundings fall otherwise."""
        model = self._load(self._original)
        apply_cuts(model, self.fed, is_fed=True)
        add_dither(model)
        return self._session(model)

    def run(self, feed: Feed, *others: Run) -> list[Feed]:
        """Return the outputs of the original and of `others`, with those of the cuts."""
        exposed = self._reference.run(feed)
        expected = {name: each for name, each in exposed.items() if name in self._compared}
        fed = feed | fed_from(exposed, self.fed)
        fed |= {e.logits.input: e.decisive(exposed) for e in self.routers}
        found = [expected, *(run(fed) for run in others)]
        return [by_their_scores(self.choices, each, exposed) for each in found]


def _block_cuts(analyses: Analyses, names: Container[str | None]) -> list[Cut]:
    """Return, for each block of the main graph, the last of its results that both models have."""
    cuts = []
    for node, match in analyses.matches:
        if isinstance(match, list) and node.graph is analyses.model.graph:
            shared = [each for each in match[0].results if each.value.name in names]
            cuts += [Cut(name_of(node), str(e.value.name), e.tensor.dtype) for e in shared[-1:]]
    return cuts


def _angle_cuts(analyses: Analyses, names: Container[str | None]) -> list[Cut]:
    inexact = inexact_values(analyses.model, analyses.main_facts)
    waves = (node for node in analyses.model.graph if kind(node) in ("Sin", "Cos"))
    return [
        Cut(name_of(node), str(angle.name), FLOAT)
        for node in waves
        if (angle := operand(node)) in inexact and angle.name in names
    ]
