"""The command `onnx-fuse-sdpa`."""

import argparse
import contextlib
import json
import logging
import shutil
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onnx_sdpa_fuse.cli import jobs
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import saving
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.options import CHOICES, Options
from onnx_sdpa_fuse.report import layout, text
from onnx_sdpa_fuse.report.report import REPORT_VERSION
from onnx_sdpa_fuse.version import __version__

DONE, CHECK_FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
_PROGRAM = "onnx-fuse-sdpa"
_CLEAR_LINE = "\r\x1b[K"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    if (given.dim or given.inputs) and not (given.verify or given.benchmark):
        parser.error("--dim and --inputs need --verify or --benchmark")
    try:
        return _run(given)
    except FuseError as error:
        print(f"{_PROGRAM}: error: {layout.printable(str(error))}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Fuse the attention in an ONNX model onto onnxruntime's fastest kernels.",
        epilog="Exit status: 0 done, 1 a requested check failed, 2 bad usage or input.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("input", type=Path, help="a model, or a folder of models")
    add("output", type=Path, nargs="?", help="where to write; without it, only report")
    add("--version", action="version", version=f"{_PROGRAM} {__version__}")
    add("--explain", action="store_true", help="also print routes, kernels and objections")
    add("--quiet", action="store_true", help="print only errors and failed checks")
    add("--report", type=Path, metavar="FILE.json", help="also write the report as JSON")

    add = parser.add_argument_group("fusing").add_argument
    for name, meaning in (
        ("device", "what to tune for; the result is right on both"),
        ("target", "force one operator"),
        ("lengths", "whether sequence lengths repeat; auto: steady if they are static"),
    ):
        add(
            f"--{name}",
            choices=CHOICES[name],
            default=getattr(Options, name),
            help=f"{meaning} (default: %(default)s)",
        )
    add("--no-guards", action="store_true", help="no If nodes, for CUDA graphs and other runtimes")
    add("--strict-scale", action="store_true", help="fuse only where the scale is 1/sqrt(d)")

    add = parser.add_argument_group("checking").add_argument
    add("--verify", action="store_true", help="run both models and compare their outputs")
    add("--benchmark", action="store_true", help="time both models, and show the kernels that ran")
    add("--require-all", action="store_true", help="fail if any attention is left unfused")
    add("--inputs", type=Path, metavar="FEEDS.npz", help="inputs to run on, by name")
    add(
        "--dim",
        type=_dimension,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="the size of a dynamic dimension; may be repeated",
    )
    return parser


def _dimension(argument: str) -> tuple[str, int]:
    name, _, size = argument.rpartition("=")
    if not (name and size.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, not {argument!r}")
    return name, int(size)


def _read_inputs(path: Path | None) -> dict[str, Array]:
    if path is None:
        return {}
    try:
        with path.open("rb") as file:
            return dict(np.lib.npyio.NpzFile(file))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise FuseError(f"cannot read {path} as an .npz file of inputs: {error}") from error


def _run(given: argparse.Namespace) -> int:
    options = Options(
        given.device, given.target, given.lengths, not given.no_guards, given.strict_scale
    )
    checks = jobs.Checks(
        given.verify,
        given.benchmark,
        given.require_all,
        dict(given.dim),
        _read_inputs(given.inputs),
    )
    with contextlib.ExitStack() as stack:
        # Staged first, so that a report that cannot be written stops the run before the model is.
        report = given.report and stack.enter_context(saving.staging(_checked_report_path(given)))
        with _progress(sys.stderr.isatty() and not given.quiet):
            outcomes = jobs.run(given.input, given.output, options, checks)
        if report:
            report.add_text(_as_json(outcomes, given.input.is_dir()), given.report)
            report.commit()
    return _print(outcomes, given)


def _checked_report_path(given: argparse.Namespace) -> Path:
    path: Path = given.report
    others = {each.resolve() for each in (given.input, given.output, given.inputs) if each}
    if path.resolve() in others or path.is_dir() or path.name.endswith((".onnx", ".data", "_data")):
        raise FuseError(
            f"cannot write the report to {path}: that names a model, its data or a folder"
        )
    return path


def _as_json(outcomes: list[jobs.Outcome], is_folder: bool) -> str:
    models = {outcome.name: outcome.to_dict() for outcome in outcomes}
    content = {"version": REPORT_VERSION, "models": models} if is_folder else outcomes[0].to_dict()
    return json.dumps(content, indent=2) + "\n"


def _print(outcomes: list[jobs.Outcome], given: argparse.Namespace) -> int:
    sections: list[object] = []
    shown: set[str] = set()
    for outcome in outcomes:
        sections += [f"== {layout.printable(outcome.name)}"] if given.input.is_dir() else []
        sections.append(text.render(outcome.report, explain=given.explain, shown=shown))
        sections += [outcome.verification, outcome.benchmark]
        shown.update(outcome.report.notes)
    failures = [(outcome, failure) for outcome in outcomes for failure in outcome.failures]
    if given.output and not failures:
        sections.append(f"Wrote {layout.printable(str(given.output))}.")
    if not given.quiet:
        whole = "\n\n".join(str(section) for section in sections if section)
        print(whole.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    for outcome, failure in failures:
        ending = "; nothing was written" if given.output else ""
        print(layout.printable(f"{_PROGRAM}: {outcome.name}: {failure}{ending}"), file=sys.stderr)
    return CHECK_FAILED if failures else DONE


class _StatusLine(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        status = layout.printable(record.getMessage())[: shutil.get_terminal_size().columns - 1]
        print(_CLEAR_LINE + status, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _progress(is_shown: bool) -> Iterator[None]:
    """Show the library's log as one line that rewrites itself."""
    logger, handler = logging.getLogger("onnx_sdpa_fuse"), _StatusLine()
    level = logger.level
    if is_shown:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        if is_shown:
            logger.removeHandler(handler)
            logger.setLevel(level)
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
