"""Run the original and the fused model, and compare every output."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.check.comparison import TOLERANCES, Comparison
from onnx_sdpa_fuse.check.dimensions import Wish
from onnx_sdpa_fuse.check.inputs import InputMaker, Padding, Sample
from onnx_sdpa_fuse.check.probes import Probes
from onnx_sdpa_fuse.check.sessions import (
    Feed,
    ModelSource,
    RunError,
    Session,
    as_file,
    best_provider,
    provider_name,
)
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.report import layout

logger = logging.getLogger(__name__)
# A prompt, several tokens onto a past and one token, each on both sides of any guard.
_TRIALS: tuple[tuple[Wish, Padding], ...] = (
    (Wish(2, 11), "unpadded"),
    (Wish(3, 13), "right-padded"),
    (Wish(2, 37), "left-padded"),
    (Wish(2, 7, past=5), "unpadded"),
    (Wish(3, 4, past=9), "left-padded"),
    (Wish(1, 1, past=6), "unpadded"),
    (Wish(2, 1, past=7), "left-padded"),
)


@dataclass(frozen=True)
class Verification:
    passed: bool
    provider: str
    inputs: tuple[str, ...]  # A description of each set of inputs that was run.
    largest_error: float  # As a share of the output's largest value.
    tolerance: float
    judged_by_blocks: bool = False
    problem: str | None = None
    first_wrong_block: str | None = None

    def __str__(self) -> str:
        where = provider_name(self.provider)
        if not self.passed:
            return "\n".join(layout.paragraph(f"Verification failed on {where}: {self.problem}"))
        what = "every output agrees"
        if self.judged_by_blocks:
            what = "the model is random or amplifies rounding, but every block's output agrees"
        summary = (
            f"Verified on {where}: {what} on {layout.count(len(self.inputs), 'set')} of inputs"
            f" (largest error {self.largest_error:.1e}, limit {self.tolerance:.0e})."
        )
        details = (line for each in self.inputs for line in layout.paragraph(each, 2))
        return "\n".join([*layout.paragraph(summary), *details])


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
    provider = best_provider()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        paths = as_file(original, scratch, "original"), as_file(fused, scratch, "fused")
        model = loading.load(paths[0])
        maker, precision = InputMaker(model, dims or {}, inputs or {}), _precision(model)
        # One session at a time, so that a model that fills the device can be verified.
        trials = list(_reference_runs(paths[0], maker, provider))
        return _Judge(paths, provider, precision, scratch).judge(trials)


def _precision(model: ir.Model) -> str:
    """The coarsest type in which the model takes, stores or computes anything."""
    types = {value.dtype for value in (*model.graph.inputs, *model.graph.initializers.values())}
    types |= {queries.attribute(n, "to") for n in queries.all_nodes(model) if n.op_type == "Cast"}
    coarse = (each for each in (ir.DataType.BFLOAT16, ir.DataType.FLOAT16) if each in types)
    return next(coarse, ir.DataType.FLOAT).numpy().name


def _reference_runs(path: Path, maker: InputMaker, provider: str) -> Iterator[tuple[Sample, Feed]]:
    try:
        session = Session(path, provider, exact=True)
    except RunError as error:
        raise FuseError(f"onnxruntime cannot load the original model: {error}") from error
    labels: set[str] = set()
    for wish, padding in _TRIALS:
        logger.info("Running the original model (%d)", len(labels) + 1)
        try:
            sample, outputs = maker.accepted(session, wish, padding)
        except RunError:
            if not labels:
                raise
            continue  # Not every decoder takes every kind of step.
        if sample.label not in labels:
            labels.add(sample.label)
            yield sample, outputs


class _Judge:
    def __init__(
        self, paths: tuple[Path, Path], provider: str, precision: str, scratch: Path
    ) -> None:
        self._paths, self._provider, self._scratch = paths, provider, scratch
        self._precision, self._tolerance = precision, TOLERANCES[precision]
        self._labels: list[str] = []
        self._largest = 0.0

    def judge(self, trials: list[tuple[Sample, Feed]]) -> Verification:
        self._labels = [sample.label for sample, _ in trials]
        try:
            differing = list(self._differing(trials))
            return self._by_blocks(differing) if differing else self._verdict()
        except RunError as error:
            return self._verdict(problem=f"the fused model does not run: {error}")

    def _verdict(
        self, *, by_blocks: bool = False, problem: str | None = None, block: str | None = None
    ) -> Verification:
        labels = tuple(self._labels)
        return Verification(
            problem is None,
            self._provider,
            labels,
            self._largest,
            self._tolerance,
            by_blocks,
            problem,
            block,
        )

    def _errors(self, sample: Sample, expected: Feed, actual: Feed) -> dict[str, float]:
        tokens = None if self._precision == "float32" else sample.token_mask
        return Comparison(self._tolerance, tokens).errors(expected, actual)

    def _differing(self, trials: list[tuple[Sample, Feed]]) -> Iterator[Sample]:
        session = Session(self._paths[1], self._provider, exact=True)
        for sample, expected in trials:
            logger.info("Running the fused model: %s", sample.label)
            largest = max(self._errors(sample, expected, session.run(sample.feed)).values())
            if largest > self._tolerance:
                yield sample
            else:
                self._largest = max(self._largest, largest)

    def _by_blocks(self, samples: list[Sample]) -> Verification:
        logger.info("Outputs differ; comparing block by block")
        probes = Probes(*self._paths, self._provider, self._scratch)
        blocks = {cut.value: cut.block for cut in probes.cuts}
        for sample in samples:
            errors = self._errors(sample, *probes.run(sample.feed))
            for name in (*blocks, *errors):
                self._largest = max(self._largest, errors[name])
                if errors[name] > self._tolerance:
                    return self._mismatch(name, blocks.get(name), errors[name], sample)
        if not blocks and not probes.is_random:
            return self._verdict(
                problem=f"outputs differ once onnxruntime optimises them, on {samples[0].label}."
            )
        return self._verdict(by_blocks=True)

    def _mismatch(self, name: str, block: str | None, error: float, sample: Sample) -> Verification:
        what = f"the block '{block}' is the first that" if block else f"the output '{name}'"
        problem = f"{what} differs, by {error:.1e} (limit {self._tolerance:.0e})"
        return self._verdict(problem=f"{problem}, on {sample.label}.", block=block)
