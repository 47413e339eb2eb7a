"""Compare one result with its original: first the outputs, and if they differ, piece by piece."""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.device import Device
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.calibration.true_float16 import TrueFloat16
from onnx_sdpa_fuse.check.equivalents import missing_operators
from onnx_sdpa_fuse.check.judging import coverage
from onnx_sdpa_fuse.check.judging.blocks import Cuts, Pieces
from onnx_sdpa_fuse.check.judging.choices import find_choices
from onnx_sdpa_fuse.check.judging.comparison import NOTHING_COMPARED, Agreement, compare
from onnx_sdpa_fuse.check.judging.cuts import value_behind
from onnx_sdpa_fuse.check.judging.narrow_sums import NarrowSums
from onnx_sdpa_fuse.check.judging.noise import rounding_nodes
from onnx_sdpa_fuse.check.judging.reference import Reference
from onnx_sdpa_fuse.check.judging.rounding import coarsest, precisions_of
from onnx_sdpa_fuse.check.judging.verification import DOES_NOT_RUN, OutputAgreement, Verification
from onnx_sdpa_fuse.check.running.drivers import flash_fault
from onnx_sdpa_fuse.check.running.fallbacks import heavy_on_the_host
from onnx_sdpa_fuse.check.running.sessions import Feed, RunError, Session
from onnx_sdpa_fuse.check.running.shared_cache import layout_between
from onnx_sdpa_fuse.check.running.stand_ins import runnable_result
from onnx_sdpa_fuse.check.samples.inputs import Sample
from onnx_sdpa_fuse.check.samples.trials import (
    RARE,
    Request,
    Trial,
    requests_of_at_least,
    usual_requests,
)
from onnx_sdpa_fuse.errors import UnmeasurableError
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph.queries import all_nodes, kind, label
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.report import wrapping
from onnx_sdpa_fuse.routes import parts
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.tokens import order

logger = logging.getLogger(__name__)
# How many times its own noise a model may differ from itself.
_NOISE_MARGIN = 3
# A looser limit would pass an output that has nothing to do with the original's.
_LOOSEST_LIMIT = 0.3


class _Failure(Exception):
    def __init__(self, problem: str, block: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.block = problem, block


class _Chaos(_Failure):
    """The original's own noise is so large that it would excuse anything."""


class Judge:
    def __init__(
        self,
        reference: Reference,
        path: Path,
        scratch: Path,
        *,
        absent: Device | None,
        is_trial: bool,
    ) -> None:
        """`absent` is the device that the result is for, if the check cannot run on it."""
        original, fused = reference.model, loading.load(path)
        self._reference, self._provider = reference, reference.provider
        self._scratch, self._is_trial, self._absent = scratch, is_trial, absent
        self._is_fused = any(kind(node) in operators.ATTENTIONS for node in all_nodes(fused))
        self._layout = layout_between(original, fused)
        before, self._precision = precisions_of(original, fused)
        narrowest = coarsest({before.dtype, self._precision.dtype})
        self._is_narrowed = before != narrowest
        self._is_quantised = bool(rounding_nodes(original) or rounding_nodes(fused))
        self._rounds_on_cpu = self._precision.dtype in self._provider.widened
        self._tolerance = narrowest.check_tolerance
        # Against a reference in float32, every layer rounds, and fusing rounds attention anew.
        if before != self._precision or self._rounds_on_cpu:
            self._tolerance *= 2
        moves = set(map(order.move_of, all_nodes(fused)))
        self._drops_tokens = order.DROPS in moves
        skips_padding = self._drops_tokens or self._layout.capacity is not None
        # Whether the promise covers padding too, and queries that see no key.
        self._is_exact = not narrowest.is_narrow and not skips_padding
        pooled = filter(order.may_be_spoiled, fused.graph.outputs if self._drops_tokens else ())
        self._pooled = {str(value.name) for value in pooled}
        self._missed = coverage.nodes_in_branches(fused)
        self._replaced = missing_operators(fused, self._provider)
        self._path = runnable_result(path, fused, reference.runnable, self._provider, scratch)
        widened = f"the rounding of bfloat16, as {self._provider.title} ran the model in float32"
        self._unchecked = [widened] if reference.runnable.is_widened else []
        self._trials: list[Trial] = []
        self._differing: dict[str, Trial] = {}
        self._outputs: dict[str, Agreement] = defaultdict(lambda: NOTHING_COMPARED)
        # For each output that was NaN for want of a padded position, how those inputs were padded.
        self._withheld: dict[str, set[str]] = defaultdict(set)
        self._largest = self._noise = 0.0
        self._pinned: tuple[str, ...] = ()
        self._is_judged_by_blocks = False
        self._on_cpu: list[str] = []

    def judge(self) -> Verification:
        failure = None
        usual = self._reference_runs(usual_requests(self._reference.maker))
        try:
            self._compare(usual)
            if queries := self._provider.fragile_queries:
                requests = requests_of_at_least(queries, self._reference.maker)
                self._compare(self._reference_runs(requests))
            if self._is_trial and self._differing and not (self._is_quantised or self._may_branch):
                raise self._difference()
            if any(when != parts.WHEN for when in self._missed.values()):  # No input is that large.
                self._compare(self._reference_runs(self._rare_requests()))
            if self._precision.has_short_range:
                self._compare_in_true_float16(usual)
            if not any(each.elements for each in self._outputs.values()):
                raise _Failure("the original gives nothing finite to compare with. Pass --inputs.")
            if self._is_quantised:
                self._compare_within_noise(usual)
            elif self._differing:
                self._find_an_excuse()
        except RunError as error:
            failure = _Failure(f"{DOES_NOT_RUN}: {error}")
        except _Failure as raised:
            failure = raised
        return self._verdict(self._with_driver_fault(failure), usual)

    def _with_driver_fault(self, failure: _Failure | None) -> _Failure | None:
        """Inputs that were too short to show a faulty kernel do not make the result right."""
        fewest = self._provider.fragile_queries
        if fewest is None or not self._is_fused:
            return failure
        blocks = self._reference.analyses.blocks
        is_spared = blocks and all(sizes.at_most(each.queries, fewest - 1) for each in blocks)
        if is_spared or (fault := flash_fault(self._provider)) is None:
            return failure
        if failure is None:
            return _Failure(f"longer inputs than these would go wrong. {fault}")
        return _Failure(f"{failure.problem} {fault}", failure.block)

    @property
    def _is_random(self) -> bool:
        return any(kind(node) in operators.RANDOM for node in all_nodes(self._reference.model))

    @property
    def _may_branch(self) -> bool:
        """Whether chance or a near tie can send two right models different ways."""
        analyses = self._reference.analyses
        return self._is_random or bool(find_choices(analyses.model, analyses.main_facts))

    def _rare_requests(self) -> list[Request]:
        """An empty row of an encoder's mask spoils real tokens, which are always compared."""
        interface = self._reference.maker.interface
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
        samples, analyses = [trial.sample for trial in usual], self._reference.analyses
        return Verification(
            passed=failure is None,
            provider=self._provider.name,
            inputs=tuple(trial.sample.label for trial in self._trials),
            largest_error=self._largest,
            tolerance=self._limit(self._noise),
            judged_by_blocks=failure is None and self._is_judged_by_blocks,
            problem=failure.problem if failure else None,
            first_wrong_block=failure.block if failure else None,
            outputs=tuple(OutputAgreement(n, a.error, a.cosine) for n, a in self._outputs.items()),
            rejected_inputs=tuple(self._reference.maker.rejected),
            missed_routes=tuple(missed),
            unexercised_blocks=tuple(coverage.blocks_with_one_key(analyses, samples)),
            pinned_choices=self._pinned,
            quantisation_noise=self._noise if self._is_quantised else 0.0,
            sensitivity=0.0 if self._is_quantised else self._noise,
            unchecked=() if failure else (*self._unchecked, *self._uncompared_outputs()),
            on_cpu=tuple(dict.fromkeys(self._on_cpu)),
        )

    def _uncompared_outputs(self) -> Iterator[str]:
        for name in (str(value.name) for value in self._reference.model.graph.outputs):
            if name not in self._outputs:
                yield f"the output '{name}', a buffer of the original's shared cache"
            elif name in self._withheld:
                yield f"the output '{name}' where it is NaN, as it is pooled from padding"
            elif self._outputs[name].undefined:
                yield f"the output '{name}' where the original gives NaN"
            elif not self._outputs[name].elements:
                yield f"the output '{name}', which was always empty"

    def _reference_runs(self, requests: Sequence[Request]) -> list[Trial]:
        is_first = not self._trials
        steadies = is_first and self._precision.is_narrow
        trials = self._reference.trials(requests, self._layout.capacity, steadies=steadies)
        fitting = [each for each in trials if self._layout.fits(each.sample.feed)]
        if is_first and not fitting:
            raise UnmeasurableError(
                f"no input fits into the shared cache of {self._layout.capacity:,} tokens."
                " Pass shorter ones with --inputs or --dim"
            )
        if is_first and (left_out := len(trials) - len(fitting)):
            sets = wrapping.count(left_out, "set")
            self._unchecked.append(f"{sets} of inputs that the shared cache does not take")
        return fitting

    def _agreements(self, sample: Sample, expected: Feed, actual: Feed) -> dict[str, Agreement]:
        actual = self._layout.trimmed(actual, expected)
        if sample.real_tokens is not None and not sample.real_tokens.all():
            actual = actual | dict(self._without_padded_pools(sample.real_tokens, expected, actual))
        if self._is_exact:
            return {name: compare(want, actual.get(name)) for name, want in expected.items()}
        frames = self._reference.frame_masks.real(sample.feed) if self._drops_tokens else []
        readings = functools.partial(self._reference.token_axes.readings, sample, frames)
        return {
            name: compare(want, actual.get(name), functools.partial(readings, value_behind(name)))
            for name, want in expected.items()
        }

    def _without_padded_pools(
        self, real: Array, expected: Feed, actual: Feed
    ) -> Iterator[tuple[str, Array]]:
        """A head that pools a skipped position gives NaN. That is so on one side of a row only."""
        for name in sorted(self._pooled & expected.keys() & actual.keys()):
            is_marked = np.isnan(actual[name])
            if is_marked.any() and is_marked.shape == expected[name].shape:
                self._withheld[name] |= _padded_sides(real)
                if len(self._withheld[name]) < 2:
                    yield name, np.where(is_marked, expected[name], actual[name])

    def _record(self, trial: Trial, actual: Feed) -> None:
        found = self._agreements(trial.sample, trial.expected, actual)
        for name, agreement in found.items():
            self._outputs[name] = self._outputs[name].worse(agreement)
        largest = max(each.error for each in found.values())
        if largest > self._tolerance:
            self._differing[trial.sample.label] = trial
        else:
            self._largest = max(self._largest, largest)

    def _compare(self, trials: list[Trial]) -> None:
        self._trials += trials
        is_watched = self._missed or self._provider != HOST
        profile = self._scratch / "profile" if is_watched else None
        session = Session(
            self._path, self._provider, exact=True, packs_weights=False, profile=profile
        )
        run = self._layout.around(functools.partial(session.run, aliases=self._layout.aliases))
        for trial in trials:
            logger.info("Running the fused model: %s", trial.sample.label)
            self._record(trial, run(trial.sample.feed))
        ran = session.profile() if profile else []
        for name, *_ in ran:
            self._missed.pop(name, None)
        self._on_cpu += heavy_on_the_host(ran, self._provider, (e.sample.feed for e in trials))

    def _compare_in_true_float16(self, trials: list[Trial]) -> None:
        """Compute what a GPU would. On a GPU itself, this serves to name a node that overflows."""
        logger.info("Running the fused model in true float16")
        model = TrueFloat16(self._as_on_its_device(), self._provider, self._scratch)
        for trial in trials:
            sample = trial.sample
            actual = self._layout.around(model.run)(sample.feed)
            # With a shared cache, attention leaves the rows of padding undefined.
            is_padded = sample.real_tokens is not None and not sample.real_tokens.all()
            node = None if is_padded and self._layout.capacity else model.overflowing()
            if node is not None:
                raise _Failure(f"{label(node)} overflows float16, on {sample.label}.")
            self._record(trial, actual)

    def _as_on_its_device(self) -> ir.Model:
        """Return the result, with the rounding of the sums that only an absent device has."""
        model, device = loading.load(self._path), self._absent
        if device is None or not device.sums_narrowly:
            return model
        sums = NarrowSums(model, device.sums_narrowly)
        if sums.too_long:
            what = (
                f"the 16-bit sum of {label(sums.too_long[0])}, which only {device.title} can show"
            )
            if self._is_trial:
                raise _Failure(f"nothing here can try {what}.")
            self._unchecked.append(what)
        return sums.with_noise() if self._is_narrowed else model

    def _find_an_excuse(self) -> None:
        """Outputs may differ by a near tie, or as the model is random or amplifies rounding."""
        logger.info("Outputs differ; comparing piece by piece")
        trials = list(self._differing.values())
        if self._may_branch:
            try:
                self._compare_pieces(Cuts.AT_CHOICES, trials)
            except _Failure:
                if self._is_trial:
                    raise
            else:
                self._is_judged_by_blocks = self._is_random
                return
        if self._is_trial:
            raise self._difference()
        try:
            pieces = self._compare_pieces(Cuts.AT_BLOCKS, trials)
        except _Chaos:
            pieces = self._compare_pieces(Cuts.AT_ANGLES, trials)
        # A model that amplifies the rounding of a narrower type needs its own type.
        if self._is_narrowed or not (pieces.blocks or pieces.angles or self._noise):
            raise self._difference()
        self._is_judged_by_blocks = bool(pieces.fed)

    def _difference(self) -> _Failure:
        name, worst = max(self._outputs.items(), key=lambda item: item[1].error)
        self._largest = worst.error
        how = _how_far(worst.error, self._tolerance)
        how += f", with a cosine similarity of {worst.cosine:.4f}" if worst.error < math.inf else ""
        return _Failure(f"the output '{name}' differs, {how}, on {next(iter(self._differing))}.")

    def _compare_within_noise(self, trials: list[Trial]) -> None:
        """A wrong block can drown in the noise of later layers, so blocks are always compared."""
        logger.info("Measuring the model's own quantisation noise")
        trials = list(({each.sample.label: each for each in trials} | self._differing).values())
        self._compare_pieces(Cuts.AT_BLOCKS, trials)
        largest = max(each.error for each in self._outputs.values())
        self._is_judged_by_blocks = largest > self._limit(self._noise)

    def _compare_pieces(self, cuts: Cuts, trials: list[Trial]) -> Pieces:
        original = self._reference.runnable.path
        pieces = Pieces(original, self._path, self._provider, self._scratch, cuts)
        runners = [pieces.result_runner(in_true_float16=False)]
        if self._rounds_on_cpu:
            runners.append(pieces.result_runner(in_true_float16=True))
        runs = [self._layout.around(each.run) for each in runners]
        has_noise = self._is_quantised or (cuts >= Cuts.AT_BLOCKS and not self._is_narrowed)
        dithered = [pieces.dithered_runner().run] if has_noise else []
        errors: list[tuple[str, float, Sample]] = []
        noise: dict[str, float] = defaultdict(float)
        for sample, _ in trials:
            expected, *others = pieces.run(sample.feed, *runs, *dithered)
            found = [self._agreements(sample, expected, each) for each in others]
            for name, agreement in found.pop().items() if dithered else ():
                if math.isfinite(agreement.error):
                    noise[name] = max(noise[name], min(agreement.error, 1))
            errors += [(name, a.error, sample) for each in found for name, a in each.items()]
        self._judge_pieces(pieces, errors, noise)
        pinned = (*(e.result for e in pieces.choices), *(e.logits for e in pieces.routers))
        self._pinned = tuple(each.node for each in pinned)
        return pieces

    def _limit(self, noise: float) -> float:
        """A quantised model needs no loosest limit, as it is compared again without its noise."""
        limit = self._tolerance + _NOISE_MARGIN * noise
        return limit if self._is_quantised else min(limit, _LOOSEST_LIMIT)

    def _judge_pieces(
        self, pieces: Pieces, errors: list[tuple[str, float, Sample]], noise: Mapping[str, float]
    ) -> None:
        blocks = {cut.output: cut.node for cut in pieces.blocks}
        titles = {name: f"the block '{node}' is the first that" for name, node in blocks.items()}
        titles |= {cut.output: f"the angle of '{cut.node}'" for cut in pieces.angles}
        titles |= {e.result.output: f"the choice of '{e.result.node}'" for e in pieces.choices}
        titles |= {e.logits.output: f"the router of '{e.logits.node}'" for e in pieces.routers}
        rank = {name: position for position, name in enumerate(titles)}
        if self._is_quantised:
            self._noise = max(noise.values(), default=0.0)
        for name, error, sample in sorted(errors, key=lambda each: rank.get(each[0], len(rank))):
            if error <= (limit := self._limit(noise[name])):
                continue
            self._largest = max(self._largest, error)
            what = titles.get(name, f"the output '{name}'")
            problem = f"{what} differs, {_how_far(error, limit)}, on {sample.label}."
            if limit == _LOOSEST_LIMIT:
                moves = f"The original's own last digits move it by {noise[name]:.1e}."
                raise _Chaos(f"{problem} {moves}", blocks.get(name))
            raise _Failure(problem, blocks.get(name))
        self._largest = max(self._largest, *(error for _, error, _ in errors))
        excused = (noise[name] for name, error, _ in errors if error > self._tolerance)
        self._noise = max([self._noise, *excused])


def _padded_sides(real: Array) -> set[str]:
    rows = real[real.any(axis=1)]
    return {side for side, at in (("left", 0), ("right", -1)) if not rows[:, at].all()}


def _how_far(error: float, limit: float) -> str:
    if math.isinf(error):
        return "in its shape, its integers, or where it is finite"
    return f"by {error:.1e} (limit {limit:.0e})"
