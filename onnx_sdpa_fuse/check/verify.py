"""Run the original and the fused model, and compare every output."""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.check import trials as trial_runs
from onnx_sdpa_fuse.check.blocks import BlockComparison, layout_between
from onnx_sdpa_fuse.check.comparison import NOTHING_COMPARED, TOLERANCES, Agreement, Comparison
from onnx_sdpa_fuse.check.dimensions import WantedSizes
from onnx_sdpa_fuse.check.equivalents import needs_cuda, replace_cuda_operators
from onnx_sdpa_fuse.check.inputs import InputMaker, Padding, Sample
from onnx_sdpa_fuse.check.sessions import (
    CUDA,
    Feed,
    ModelSource,
    RunError,
    Session,
    as_file,
    best_provider,
    scratch_folder,
)
from onnx_sdpa_fuse.check.trials import Trial
from onnx_sdpa_fuse.check.true_float16 import TrueFloat16
from onnx_sdpa_fuse.check.verification import OutputAgreement, Verification
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import PREFIX, all_nodes, attribute, kind, label, name_of
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.report import wrapping
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from onnx_sdpa_fuse.tokens import order

logger = logging.getLogger(__name__)


def verify(
    original: ModelSource,
    fused: ModelSource,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Mapping[str, Array] | None = None,
) -> Verification:
    """Compare two models, on CUDA if it works here and else on the CPU.

    `dims` fixes named dimensions, and `inputs` supplies some or all inputs; the rest are made up.
    Raises `FuseError` if the original cannot be run.
    """
    with scratch_folder() as scratch:
        paths = as_file(original, scratch, "original"), as_file(fused, scratch, "fused")
        return _Judge(paths, dims or {}, inputs or {}, scratch).judge()


def _precision(*models: ir.Model) -> str:
    """The coarsest type in which any of the models takes, stores or computes anything."""
    types: set[object] = set()
    for model in models:
        types |= {value.dtype for value in model.graph.inputs}
        types |= {tensor.dtype for tensor, _ in loading.slots(model)}
        types |= {attribute(node, "to") for node in all_nodes(model) if kind(node) == "Cast"}
    coarse = (each for each in (ir.DataType.BFLOAT16, ir.DataType.FLOAT16) if each in types)
    return next(coarse, ir.DataType.FLOAT).numpy().name


def _guarded_routes(model: ir.Model) -> dict[str, str]:
    """The attention nodes behind guards, and when each would run."""
    return {
        name_of(node): graph.doc_string or ""
        for graph, depth in queries.all_graphs(model.graph)
        if depth and str(graph.name).startswith(PREFIX)
        for node in graph
        if kind(node) in operators.ATTENTIONS
    }


class _Failure(Exception):
    def __init__(self, problem: str, block: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.block = problem, block


class _Judge:
    def __init__(
        self,
        paths: tuple[Path, Path],
        dims: Mapping[str, int],
        inputs: Mapping[str, Array],
        scratch: Path,
    ) -> None:
        self._scratch, self._provider = scratch, best_provider()
        original, self._fused = map(loading.load, paths)
        self._maker = InputMaker(analyses_of(original), dims, inputs)
        self._precision = _precision(original, self._fused)
        # A conversion rounds every layer, and fusing then rounds attention in another way.
        self._is_converted = _precision(original) != _precision(self._fused)
        self._tolerance = TOLERANCES[self._precision] * (1 + self._is_converted)
        self._trials: list[Trial] = []
        self._differing: list[Trial] = []
        self._outputs: dict[str, Agreement] = defaultdict(lambda: NOTHING_COMPARED)
        self._largest = 0.0
        self._layout = layout_between(original, self._fused)
        self._missed = _guarded_routes(self._fused)
        moves = set(map(order.move_of, all_nodes(self._fused)))
        self._skips_padding = order.DROPS in moves or self._layout.capacity is not None
        self._uses_equivalents = self._provider != CUDA and needs_cuda(self._fused)
        self._paths = (
            self._runnable(original, paths[0], "original-stand-in"),
            self._runnable(self._fused, paths[1], "fused-stand-in"),
        )

    def _runnable(self, model: ir.Model, path: Path, name: str) -> Path:
        if self._provider == CUDA or not needs_cuda(model):
            return path
        replace_cuda_operators(model)
        return as_file(model, self._scratch, name)

    def judge(self) -> Verification:
        failure = None
        usual = self._reference_runs(trial_runs.USUAL)
        try:
            self._compare(usual)
            if self._missed:
                self._compare(self._reference_runs(trial_runs.RARE))
            self._check_overflow(usual)
            self._check_something_was_compared()
            if self._differing:
                self._compare_blocks()
        except RunError as error:
            failure = _Failure(f"the fused model does not run: {error}")
        except _Failure as raised:
            failure = raised
        return self._verdict(failure)

    def _verdict(self, failure: _Failure | None) -> Verification:
        missed = wrapping.grouped(self._missed.items(), lambda item: item[1])
        return Verification(
            passed=failure is None,
            provider=self._provider,
            inputs=tuple(trial.sample.label for trial in self._trials),
            largest_error=self._largest,
            tolerance=self._tolerance,
            judged_by_blocks=failure is None and bool(self._differing),
            problem=failure.problem if failure else None,
            first_wrong_block=failure.block if failure else None,
            outputs=tuple(OutputAgreement(n, a.error, a.cosine) for n, a in self._outputs.items()),
            rejected_inputs=tuple(self._maker.rejected),
            missed_routes=tuple(
                f"the route '{each[0][1]}' of {wrapping.count(len(each), 'block')}"
                for each in missed
            )
            + ("PackedMultiHeadAttention, which needs CUDA; an equivalent stood in",)
            * self._uses_equivalents,
        )

    def _reference_runs(self, requests: Sequence[tuple[WantedSizes, Padding]]) -> list[Trial]:
        """One session at a time, so that a model that fills the device can be verified."""
        session = trial_runs.reference_session(self._paths[0], self._provider)
        if self._is_converted and not self._trials:
            trial_runs.steady_the_noise(session, self._maker)
        trials = trial_runs.run_trials(session, self._maker, requests, earlier=self._trials)
        fitting = [each for each in trials if self._layout.fits(each.sample.feed)]
        if not (fitting or self._trials):
            raise FuseError(
                f"no input fits into the shared cache of {self._layout.capacity:,} tokens."
                " Pass shorter ones with --inputs or --dim"
            )
        return fitting

    def _agreements(self, sample: Sample, expected: Feed, actual: Feed) -> dict[str, Agreement]:
        is_exact = self._precision == "float32" and not self._skips_padding
        tokens = None if is_exact else sample.real_tokens
        return Comparison(tokens, doubts_pooling=self._skips_padding).of_outputs(expected, actual)

    def _compare(self, trials: list[Trial]) -> None:
        self._trials += trials
        profile = self._scratch / "profile" if self._missed else None
        session = Session(
            self._paths[1], self._provider, exact=True, packs_weights=False, profile=profile
        )
        run = self._layout.around(functools.partial(session.run, aliases=self._layout.aliases))
        for trial in trials:
            logger.info("Running the fused model: %s", trial.sample.label)
            found = self._agreements(trial.sample, trial.expected, run(trial.sample.feed))
            for name, agreement in found.items():
                self._outputs[name] = self._outputs[name].worse(agreement)
            largest = max(each.error for each in found.values())
            if largest > self._tolerance:
                self._differing.append(trial)
            else:
                self._largest = max(self._largest, largest)
        for name, *_ in session.profile() if profile else ():
            self._missed.pop(name, None)

    def _check_overflow(self, trials: list[Trial]) -> None:
        if _precision(self._fused) != "float16":
            return
        logger.info("Looking for overflow")
        model = TrueFloat16.of(self._fused, self._provider, self._scratch)
        for sample, expected in trials:
            actual = self._layout.around(model.run)(sample.feed)
            # With a shared cache, attention leaves the rows of padding undefined.
            is_padded = sample.real_tokens is not None and not sample.real_tokens.all()
            if (node := model.overflowing()) is not None and not (
                is_padded and self._layout.capacity
            ):
                raise _Failure(f"{label(node)} overflows float16, on {sample.label}.")
            for name, agreement in self._agreements(sample, expected, actual).items():
                if agreement.error == math.inf > self._outputs[name].error:
                    raise _Failure(
                        f"the output '{name}' is not finite in float16, on {sample.label}."
                    )

    def _check_something_was_compared(self) -> None:
        if not any(each.elements for each in self._outputs.values()):
            raise _Failure("the original gives nothing finite to compare with. Pass --inputs.")

    def _compare_blocks(self) -> None:
        logger.info("Outputs differ; comparing block by block")
        comparison = BlockComparison(*self._paths, self._provider, self._scratch)
        blocks = {cut.output: cut.block for cut in comparison.cuts}
        for sample, _ in self._differing:
            found = self._agreements(sample, *comparison.run(sample.feed))
            for name in (*blocks, *found):
                self._largest = max(self._largest, found[name].error)
                if found[name].error > self._tolerance:
                    raise self._mismatch(name, blocks.get(name), found[name].error, sample)
        if not blocks and not comparison.is_random:
            first = self._differing[0].sample.label
            raise _Failure(f"outputs differ once onnxruntime optimises them, on {first}.")

    def _mismatch(self, name: str, block: str | None, error: float, sample: Sample) -> _Failure:
        what = f"the block '{block}' is the first that" if block else f"the output '{name}'"
        limit = f"(limit {self._tolerance:.0e})"
        return _Failure(f"{what} differs, by {error:.1e} {limit}, on {sample.label}.", block)
