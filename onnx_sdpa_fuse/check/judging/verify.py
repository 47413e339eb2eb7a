"""Run the original and the fused model, and compare every output."""

import contextlib
import dataclasses
import functools
import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.check.calibration.true_float16 import TrueFloat16
from onnx_sdpa_fuse.check.equivalents import missing_operators, replace_missing_operators
from onnx_sdpa_fuse.check.judging import coverage
from onnx_sdpa_fuse.check.judging.blocks import Pieces
from onnx_sdpa_fuse.check.judging.choices import find_choices
from onnx_sdpa_fuse.check.judging.comparison import NOTHING_COMPARED, Agreement, Comparison
from onnx_sdpa_fuse.check.judging.noise import rounding_nodes
from onnx_sdpa_fuse.check.judging.unrounded import count_codes, remove_rounding
from onnx_sdpa_fuse.check.judging.verification import OutputAgreement, Verification
from onnx_sdpa_fuse.check.running.sessions import (
    Feed,
    ModelSource,
    RunError,
    Session,
    as_file,
    provider_for,
    scratch_folder,
)
from onnx_sdpa_fuse.check.running.shared_cache import layout_between
from onnx_sdpa_fuse.check.samples.inputs import InputMaker, Sample
from onnx_sdpa_fuse.check.samples.trials import (
    RARE,
    Request,
    Trial,
    reference_session,
    run_trials,
    steady_the_noise,
    usual_requests,
)
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import functions
from onnx_sdpa_fuse.graph.queries import all_nodes, attribute, kind, label
from onnx_sdpa_fuse.graph.tensors import Array, slots
from onnx_sdpa_fuse.precisions import PRECISIONS, SINGLE, Precision
from onnx_sdpa_fuse.report import wrapping
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from onnx_sdpa_fuse.tokens import order

logger = logging.getLogger(__name__)
# How many times its own quantisation noise a model may differ from itself.
_NOISE_MARGIN = 3


def verify(
    original: ModelSource,
    fused: ModelSource,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Mapping[str, Array] | None = None,
    device: str | None = None,
) -> Verification:
    """Compare two models on `device` if it works here, and else on the CPU.

    By default, that is the device for which `fused` was made.
    `dims` fixes named dimensions, and `inputs` supplies some or all inputs; the rest are made up.
    Raises `FuseError` if the original cannot be run.
    """
    with scratch_folder() as scratch:
        paths = as_file(original, scratch, "original"), as_file(fused, scratch, "fused")

        def judged(first: Path, second: Path) -> Verification:
            return _Judge(
                first, second, dims or {}, inputs or {}, scratch, paths[0].parent, device
            ).judge()

        found = judged(*paths)
        if not (found.passed and found.quantisation_noise):
            return found
        if not (unrounded := _without_rounding(*paths, scratch)):
            return found
        logger.info("Comparing again, with activations in floats")
        return dataclasses.replace(judged(*unrounded), quantisation_noise=found.quantisation_noise)


def _without_rounding(original: Path, fused: Path, scratch: Path) -> tuple[Path, Path] | None:
    """Return None unless both models have the same quantised weights."""
    first, second = loading.load(original), loading.load(fused)
    if not (codes := count_codes(first)) or codes != count_codes(second):
        return None
    remove_rounding(first)
    remove_rounding(second)
    return as_file(first, scratch, "unrounded_original"), as_file(second, scratch, "unrounded")


def _precision(*models: ir.Model) -> Precision:
    """Return the coarsest type in which any of the models takes, stores or computes anything."""
    types: set[object] = set()
    for model in models:
        types |= {value.dtype for value in model.graph.inputs}
        types |= {tensor.dtype for tensor, _ in slots(model)}
        types |= {attribute(node, "to") for node in all_nodes(model) if kind(node) == "Cast"}
    return next((each for each in reversed(PRECISIONS.values()) if each.dtype in types), SINGLE)


class _Failure(Exception):
    def __init__(self, problem: str, block: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.block = problem, block


class _Judge:
    """Compares the outputs first. If they differ, it looks for an excuse piece by piece."""

    def __init__(
        self,
        original_path: Path,
        fused_path: Path,
        dims: Mapping[str, int],
        inputs: Mapping[str, Array],
        scratch: Path,
        folder: Path,
        device: str | None,
    ) -> None:
        original, self._fused = loading.load(original_path), loading.load(fused_path)
        self._scratch, self._provider = scratch, provider_for(self._fused, device)
        functions.inline(original)
        self._analyses = analyses_of(original)
        self._maker = InputMaker(self._analyses, dims, inputs, folder)
        self._layout = layout_between(original, self._fused)
        self._maker.most_tokens = self._layout.capacity
        self._precision = _precision(original, self._fused)
        self._is_converted = _precision(original) != _precision(self._fused)
        self._is_quantised = bool(rounding_nodes(original) or rounding_nodes(self._fused))
        self._rounds_on_cpu = _precision(self._fused).dtype in self._provider.widened
        self._tolerance = self._precision.check_tolerance
        if self._is_converted:  # It rounds every layer, and fusing then rounds attention anew.
            self._tolerance *= 2
        moves = set(map(order.move_of, all_nodes(self._fused)))
        self._skips_padding = order.DROPS in moves or self._layout.capacity is not None
        self._missed = coverage.nodes_in_branches(self._fused)
        self._replaced = missing_operators(self._fused, self._provider)
        self._original_path = self._runnable(loading.load(original_path), original_path)
        self._fused_path = self._runnable(self._fused, fused_path)
        self._trials: list[Trial] = []
        self._differing: dict[str, Trial] = {}
        self._outputs: dict[str, Agreement] = defaultdict(lambda: NOTHING_COMPARED)
        self._largest = self._noise = 0.0
        self._pinned: tuple[str, ...] = ()
        self._is_judged_by_blocks = False

    def _runnable(self, model: ir.Model, path: Path) -> Path:
        if not missing_operators(model, self._provider):
            return path
        replace_missing_operators(model, self._provider)
        return as_file(model, Path(tempfile.mkdtemp(dir=self._scratch)), "equivalent")

    def judge(self) -> Verification:
        failure = None
        usual = self._reference_runs(usual_requests(self._maker))
        try:
            self._compare(usual)
            if self._missed:
                self._compare(self._reference_runs(self._rare_requests()))
            if _precision(self._fused).has_short_range:
                self._compare_in_true_float16(usual)
            if not any(each.elements for each in self._outputs.values()):
                raise _Failure("the original gives nothing finite to compare with. Pass --inputs.")
            if self._is_quantised:
                self._compare_within_noise(usual)
            elif self._differing:
                self._find_an_excuse()
        except RunError as error:
            failure = _Failure(f"the fused model does not run: {error}")
        except _Failure as raised:
            failure = raised
        return self._verdict(failure, usual)

    @property
    def _is_exact(self) -> bool:
        """Whether the promise covers padding too, and queries that see no key."""
        return not self._precision.is_narrow and not self._skips_padding

    def _rare_requests(self) -> list[Request]:
        """An empty row of an encoder's mask spoils real tokens, which are always compared."""
        interface = self._maker.interface
        may_be_empty = self._is_exact or interface.masks.keys() <= {interface.token_mask}
        return [each for each in RARE if may_be_empty or each[1] != "with an empty row"]

    def _verdict(self, failure: _Failure | None, usual: list[Trial]) -> Verification:
        missed = [
            f"the route '{group[0][1]}' of {wrapping.count(len(group), 'block')}"
            for group in wrapping.grouped(self._missed.items(), lambda item: item[1])
        ]
        missed += [
            f"{name}, which {self._provider.title} lacks; an equivalent ran"
            for name in self._replaced
        ]
        samples = [trial.sample for trial in usual]
        return Verification(
            passed=failure is None,
            provider=self._provider.name,
            inputs=tuple(trial.sample.label for trial in self._trials),
            largest_error=self._largest,
            tolerance=self._tolerance + _NOISE_MARGIN * self._noise,
            judged_by_blocks=failure is None and self._is_judged_by_blocks,
            problem=failure.problem if failure else None,
            first_wrong_block=failure.block if failure else None,
            outputs=tuple(OutputAgreement(n, a.error, a.cosine) for n, a in self._outputs.items()),
            rejected_inputs=tuple(self._maker.rejected),
            missed_routes=tuple(missed),
            unexercised_blocks=tuple(coverage.blocks_with_one_key(self._analyses, samples)),
            pinned_choices=self._pinned,
            quantisation_noise=self._noise,
        )

    def _reference_runs(self, requests: Sequence[Request]) -> list[Trial]:
        """One session lives at a time, so that a model that fills the device can be verified."""
        session = reference_session(self._original_path, self._provider)
        if self._is_converted and not self._trials:
            steady_the_noise(session, self._maker)
        trials = run_trials(session, self._maker, requests, earlier=self._trials)
        fitting = [each for each in trials if self._layout.fits(each.sample.feed)]
        if not (fitting or self._trials):
            raise FuseError(
                f"no input fits into the shared cache of {self._layout.capacity:,} tokens."
                " Pass shorter ones with --inputs or --dim"
            )
        return fitting

    def _agreements(self, sample: Sample, expected: Feed, actual: Feed) -> dict[str, Agreement]:
        tokens = None if self._is_exact else sample.real_tokens
        actual = self._layout.trimmed(actual, expected)
        return Comparison(tokens, doubts_pooling=self._skips_padding).of_outputs(expected, actual)

    def _record(self, trial: Trial, actual: Feed, tolerance: float) -> None:
        found = self._agreements(trial.sample, trial.expected, actual)
        for name, agreement in found.items():
            self._outputs[name] = self._outputs[name].worse(agreement)
        largest = max(each.error for each in found.values())
        if largest > tolerance:
            self._differing[trial.sample.label] = trial
        else:
            self._largest = max(self._largest, largest)

    def _compare(self, trials: list[Trial]) -> None:
        self._trials += trials
        profile = self._scratch / "profile" if self._missed else None
        session = Session(
            self._fused_path, self._provider, exact=True, packs_weights=False, profile=profile
        )
        run = self._layout.around(functools.partial(session.run, aliases=self._layout.aliases))
        for trial in trials:
            logger.info("Running the fused model: %s", trial.sample.label)
            self._record(trial, run(trial.sample.feed), self._tolerance)
        for name, *_ in session.profile() if profile else ():
            self._missed.pop(name, None)

    def _compare_in_true_float16(self, trials: list[Trial]) -> None:
        """Compute what a GPU would. On a GPU itself, this serves to name a node that overflows."""
        logger.info("Running the fused model in true float16")
        model = TrueFloat16.of(self._fused, self._provider, self._scratch)
        if self._rounds_on_cpu:  # The reference ran in float32, whatever its own type.
            self._tolerance = 2 * self._precision.check_tolerance
        for trial in trials:
            sample = trial.sample
            actual = self._layout.around(model.run)(sample.feed)
            # With a shared cache, attention leaves the rows of padding undefined.
            is_padded = sample.real_tokens is not None and not sample.real_tokens.all()
            node = None if is_padded and self._layout.capacity else model.overflowing()
            if node is not None:
                raise _Failure(f"{label(node)} overflows float16, on {sample.label}.")
            self._record(trial, actual, self._tolerance)

    def _pieces(self, *, at_blocks: bool) -> Pieces:
        paths = self._original_path, self._fused_path
        return Pieces(*paths, self._provider, self._scratch, at_blocks=at_blocks)

    def _find_an_excuse(self) -> None:
        """Outputs may differ by a near tie, or as the model is random or amplifies rounding."""
        logger.info("Outputs differ; comparing piece by piece")
        trials = list(self._differing.values())
        if find_choices(self._analyses.model, self._analyses.main_facts):
            with contextlib.suppress(_Failure):
                self._compare_pieces(self._pieces(at_blocks=False), trials)
                return
        pieces = self._pieces(at_blocks=True)
        self._compare_pieces(pieces, trials)
        if not pieces.blocks and not pieces.is_random:
            raise _Failure(f"outputs differ, on {trials[0].sample.label}.")
        self._is_judged_by_blocks = True

    def _compare_within_noise(self, trials: list[Trial]) -> None:
        """A wrong block can drown in the noise of later layers, so blocks are always compared."""
        logger.info("Measuring the model's own quantisation noise")
        trials = list(({each.sample.label: each for each in trials} | self._differing).values())
        self._compare_pieces(self._pieces(at_blocks=True), trials)
        largest = max(each.error for each in self._outputs.values())
        self._is_judged_by_blocks = largest > self._tolerance + _NOISE_MARGIN * self._noise

    def _compare_pieces(self, pieces: Pieces, trials: list[Trial]) -> None:
        runners = [pieces.result_runner(in_true_float16=False)]
        if self._rounds_on_cpu:
            runners.append(pieces.result_runner(in_true_float16=True))
        runs = [self._layout.around(each.run) for each in runners]
        dithered = [pieces.dithered_runner().run] if self._is_quantised else []
        errors: list[tuple[str, float, Sample]] = []
        noise: dict[str, float] = defaultdict(float)
        for sample, _ in trials:
            expected, *others = pieces.run(sample.feed, *runs, *dithered)
            found = [self._agreements(sample, expected, each) for each in others]
            for name, agreement in found.pop().items() if dithered else ():
                noise[name] = max(noise[name], min(agreement.error, 1))
            errors += [(name, a.error, sample) for each in found for name, a in each.items()]
        self._noise = max(noise.values(), default=0.0)
        self._judge_pieces(pieces, errors, noise)
        self._pinned = tuple(each.indices.node for each in pieces.choices)

    def _judge_pieces(
        self, pieces: Pieces, errors: list[tuple[str, float, Sample]], noise: Mapping[str, float]
    ) -> None:
        blocks = {cut.output: cut.node for cut in pieces.blocks}
        titles = {name: f"the block '{node}' is the first that" for name, node in blocks.items()}
        titles |= {e.indices.output: f"the choice of '{e.indices.node}'" for e in pieces.choices}
        rank = {name: position for position, name in enumerate(titles)}
        for name, error, sample in sorted(errors, key=lambda each: rank.get(each[0], len(rank))):
            limit = self._tolerance + _NOISE_MARGIN * noise[name]
            if error > limit:
                self._largest = max(self._largest, error)
                what = titles.get(name, f"the output '{name}'")
                problem = f"{what} differs, by {error:.1e} (limit {limit:.0e}), on {sample.label}."
                raise _Failure(problem, blocks.get(name))
        self._largest = max(self._largest, *(error for _, error, _ in errors))
