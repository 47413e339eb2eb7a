"""What the command prints: a few lines for a model, a table for a folder, or all with --explain."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from onnx_sdpa_fuse.check.judging import verification
from onnx_sdpa_fuse.check.timing import benchmark
from onnx_sdpa_fuse.cli.jobs import Job
from onnx_sdpa_fuse.cli.outcome import Outcome
from onnx_sdpa_fuse.operators.records import Release
from onnx_sdpa_fuse.report import text
from onnx_sdpa_fuse.report.data import NoEffect
from onnx_sdpa_fuse.report.wrapping import grouped, paragraph, printable, table


def printout(job: Job, written: Path | None, *, explain: bool) -> str:
    sections: list[list[str]] = []
    if explain or not job.is_folder:
        for outcome in job.outcomes:
            sections += [[f"== {printable(outcome.name)}"]] if job.is_folder else []
            sections += _in_full(outcome) if explain else _in_brief(outcome)
    else:
        sections.append(_warnings_of_folder(job.outcomes))
    sections.append([line for notice in dict.fromkeys(job.notices) for line in paragraph(notice)])
    if job.is_folder:
        sections.append(table([_HEADER, *map(_row, job.outcomes)]))
    ending = [] if written is None else [f"Wrote {printable(str(written))}."]
    sections.append(ending + ([] if job.failures else _next_step(job.outcomes)))
    return "\n\n".join("\n".join(section) for section in sections if section)


def _in_full(outcome: Outcome) -> list[list[str]]:
    report = outcome.report and text.render(outcome.report, explain=True)
    return [[str(each)] for each in (report, outcome.verification, outcome.benchmark) if each]


def _in_brief(outcome: Outcome) -> list[list[str]]:
    checks = []
    if outcome.verification is not None:
        checks += [verification.verdict(outcome.verification)]
        checks += verification.caveats(outcome.verification)
    if outcome.benchmark is not None:
        checks += benchmark.verdicts(outcome.benchmark)
    report = [text.render(outcome.report)] if outcome.report else []
    return [report, [line for each in checks for line in paragraph(each)]]


def _warnings(outcome: Outcome) -> Iterator[str]:
    if outcome.report is not None:
        yield from text.warnings(outcome.report)
    if outcome.verification is not None:
        yield from verification.caveats(outcome.verification)


def _warnings_of_folder(outcomes: Sequence[Outcome]) -> list[str]:
    """Say each once, with the name of its model unless several have it."""
    found = [(each.name, warning) for each in outcomes for warning in _warnings(each)]
    lines = []
    for (name, warning), *others in grouped(found, lambda pair: pair[1]):
        if isinstance(warning, NoEffect) and 1 + len(others) < len(outcomes):
            continue
        lines += paragraph(warning if others or len(outcomes) == 1 else f"{name}: {warning}")
    reports = [each.report for each in outcomes if each.report]
    if releases := [Release.parse(e.oldest_onnxruntime) for e in reports if e.oldest_onnxruntime]:
        needs_cuda = any(each.cuda_operators for each in reports)
        lines += paragraph(text.needs(str(max(releases)), needs_cuda=needs_cuda))
    return lines


_HEADER = ("file", "blocks fused", "size", "check", "speed-up")


def _row(outcome: Outcome) -> tuple[str, ...]:
    report, checked, timed = outcome.report, outcome.verification, outcome.benchmark
    blocks = "refused" if report is None else f"{len(report.fused)} of {text.blocks_in(report)}"
    size = "-" if outcome.size is None else f"{outcome.size / 2**20:,.1f} MiB"
    check = "-" if checked is None else "passed" if checked.passed else "failed"
    speed_up = "-" if timed is None else f"{benchmark.speed_up(timed):.2f}x"
    return outcome.name, blocks, size, check, speed_up


def _next_step(outcomes: Sequence[Outcome]) -> list[str]:
    steps = [each.report.next_step for each in outcomes if each.report and each.report.next_step]
    # In a folder, the decoders stand before the encoder.
    return paragraph(f"Next: {steps[0]}") if steps else []
