"""The command, from its arguments to its exit status."""

import argparse
import contextlib
import functools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnx_sdpa_fuse.backends.devices.registry import device_named
from onnx_sdpa_fuse.check.running.sessions import is_installed, provider_problem
from onnx_sdpa_fuse.cli import arguments as flags
from onnx_sdpa_fuse.cli import native_logs, terminal
from onnx_sdpa_fuse.cli.jobs import Job
from onnx_sdpa_fuse.cli.printout import printout
from onnx_sdpa_fuse.cli.supervisor import supervised
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files.staging import is_stream, real, staging
from onnx_sdpa_fuse.report import wrapping
from onnx_sdpa_fuse.report.report import REPORT_VERSION

DONE, CHECK_FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
_STANDARD_OUTPUT = Path("-")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. Given no `arguments`, it is a program, and survives a crash of its work."""
    try:
        given = flags.parse(arguments)
    except FuseError as error:
        _complain(f"error: {error}")
        return BAD_INPUT
    if arguments is not None:
        return _guarded_run(given, is_program=False)
    written = [path.absolute() for path in (given.output, given.report) if path]
    folders = [*written, *(path.parent for path in written)]
    status = supervised(functools.partial(_guarded_run, given, is_program=True), folders)
    if status is None:
        _complain(
            "the process died, most likely as onnxruntime crashed or memory ran out while it"
            " loaded or ran a model; nothing was written"
        )
    return CHECK_FAILED if status is None else status


def _guarded_run(given: argparse.Namespace, *, is_program: bool) -> int:
    try:
        with terminal.cleaning_up_on_termination(), terminal.without_foreign_logs():
            return _run(given, is_program=is_program)
    except (FuseError, OSError) as error:
        _complain(f"error: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED


def _complain(message: str) -> None:
    terminal.show(wrapping.printable(f"{flags.PROGRAM}: {message}"), sys.stderr)


@contextlib.contextmanager
def _with_few_native_logs(given: argparse.Namespace, job: Job) -> Iterator[None]:
    """Show them afterwards, and only if they may explain a failure or were asked for."""
    log = native_logs.NativeLog()
    try:
        with log.recording():
            yield
    except Exception:
        native_logs.show(log.errors)
        raise
    if log.messages and not given.quiet and (given.explain or _lacks_its_provider(given)):
        native_logs.show(log.messages)
    elif job.failures:
        native_logs.show(log.errors)


def _lacks_its_provider(given: argparse.Namespace) -> bool:
    """Only onnxruntime's log tells which library of a provider has failed to load."""
    runs_models = given.verify or given.benchmark or given.float16 or given.fast or given.against
    if not (runs_models and is_installed()):
        return False
    return provider_problem(device_named(given.device).provider) is not None


def _run(given: argparse.Namespace, *, is_program: bool) -> int:
    job, path = Job(given.input, flags.checks_of(given)), _report_path(given)
    with contextlib.ExitStack() as stack:
        # Staged first, so that a report that cannot be written stops the run before the model is.
        report = stack.enter_context(staging(path)) if path else None
        with (
            _with_few_native_logs(given, job) if is_program else contextlib.nullcontext(),
            contextlib.nullcontext() if given.quiet else terminal.progress(),
        ):
            if given.against:
                job.compare(given.against, path)
            else:
                job.fuse(given.output, flags.options_of(given), path)
        if report and path:
            report.add_text(_as_json(job) + "\n", path)
            report.commit()
    if given.report == _STANDARD_OUTPUT:
        terminal.show(_as_json(job), sys.stdout)
    if not given.quiet:
        written = None if job.failures else given.output
        stream = sys.stderr if given.report == _STANDARD_OUTPUT else sys.stdout
        terminal.show(printout(job, written, explain=given.explain), stream)
    for failure in job.failures:
        _complain(f"{failure}; nothing was written" if given.output else failure)
    return CHECK_FAILED if job.failures else DONE


def _report_path(given: argparse.Namespace) -> Path | None:
    path: Path | None = given.report
    if path is None or path == _STANDARD_OUTPUT:
        return None
    others = {
        real(each) for each in (given.input, given.output, given.inputs, given.against) if each
    }
    is_taken = real(path) in others and not is_stream(path)
    if is_taken or path.is_dir() or path.name.lower().endswith((".onnx", ".data", "_data")):
        raise FuseError(
            f"cannot write the report to {path}: that names a model, its data or a folder"
        )
    return path


def _as_json(job: Job) -> str:
    models = {outcome.name: outcome.to_dict() for outcome in job.outcomes}
    whole = {"version": REPORT_VERSION, "models": models}
    return json.dumps(whole if job.is_folder else job.outcomes[0].to_dict(), indent=2)
