"""The flags of the command."""

import argparse
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from onnx_sdpa_fuse.cli.jobs import Checks
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.options import CHOICES, Options
from onnx_sdpa_fuse.version import __version__

PROGRAM = "onnx-fuse-sdpa"
_Add: TypeAlias = Callable[..., object]  # The `add_argument` of a group of flags.


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    given = parser.parse_args(arguments)
    is_checked = given.verify or given.benchmark
    if (given.dim or given.inputs) and not (is_checked or given.float16 or given.fast):
        parser.error("--dim and --inputs need --verify, --benchmark, --fast or --float16")
    if given.against and not is_checked:
        parser.error("--against needs --verify or --benchmark")
    options = options_of(given)  # Refuses at once those that cannot combine.
    if given.against and (given.output or options != Options(device=given.device)):
        parser.error("--against fuses nothing, so it takes no output and no flag for fusing")
    return given


def options_of(given: argparse.Namespace) -> Options:
    return Options(**{name: getattr(given, name) for name in Options().chosen()})


def checks_of(given: argparse.Namespace) -> Checks:
    inputs = _read_inputs(given.inputs)
    return Checks(
        given.verify,
        given.benchmark,
        given.require_all,
        given.expect,
        given.device,
        dict(given.dim),
        inputs,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        usage="%(prog)s INPUT [OUTPUT] --fast --verify --benchmark [more options]",
        description="Make an ONNX model fast on onnxruntime. With no flag, only its attention is"
        " fused.",
        epilog="Exit status: 0 done, 1 a check failed or a conversion is not safe, 2 bad usage or"
        " input, 130 interrupted.",
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument("input", type=Path, help="a model, or a folder of models")
    parser.add_argument("output", type=Path, nargs="?", help="where to write; else only report")
    _add_usual(parser.add_argument_group("what most people need").add_argument)
    _add_for_callers(parser.add_argument_group("faster still, but callers see it").add_argument)
    _add_for_fusing(parser.add_argument_group("finer control").add_argument)
    _add_for_checks(parser.add_argument_group("more checks").add_argument)
    _add_for_output(parser.add_argument_group("output").add_argument)
    return parser


def _add_choice(add: _Add, name: str, meaning: str) -> None:
    default = getattr(Options, name)
    add(f"--{name}", choices=CHOICES[name], default=default, help=f"{meaning} (default: {default})")


def _add_usual(add: _Add) -> None:
    add("--fast", action="store_true", help="do all that pays on the device, float16 included")
    _add_choice(add, "device", "where the result will run")
    add("--verify", action="store_true", help="run both models and compare their outputs")
    add("--benchmark", action="store_true", help="time both models")


def _add_for_callers(add: _Add) -> None:
    add("--skip-padding", action="store_true", help="compute only an encoder's real tokens")
    meaning = "give a decoder one buffer of this many tokens as its past and its present"
    add("--shared-cache", type=_count, metavar="CAPACITY", help=meaning)


def _add_for_fusing(add: _Add) -> None:
    add("--layers", action="store_true", help="also fuse the rest of each layer")
    add("--float16", action="store_true", help="convert, keeping in float32 what needs it")
    meaning = "onnxruntime (the default), onnxruntime-1.NN or standard"
    add("--runtime", default=Options.runtime, metavar="NAME", help=meaning)
    _add_choice(add, "lengths", "whether sequence lengths repeat; auto: steady if they are static")
    _add_choice(add, "target", "force one attention operator")
    add("--no-guards", dest="guards", action="store_false", help="no If nodes, for CUDA graphs")
    add("--strict-scale", action="store_true", help="fuse only where the scale is 1/sqrt(d)")


def _add_for_checks(add: _Add) -> None:
    add("--inputs", type=Path, metavar="FEEDS.npz", help="inputs to run on, by name")
    meaning = "the size of a dynamic dimension; may be repeated"
    add("--dim", type=_dimension, action="append", default=[], metavar="NAME=SIZE", help=meaning)
    add("--require-all", action="store_true", help="fail if any attention is left unfused")
    add("--expect", type=_count, default=0, metavar="N", help="fail below N fused blocks")
    add("--against", type=Path, metavar="OTHER.onnx", help="compare with this model; fuse nothing")


def _add_for_output(add: _Add) -> None:
    add("--explain", action="store_true", help="print every rewrite, kernel, input and reason")
    add("--quiet", action="store_true", help="print only errors and failed checks")
    meaning = "also write the report as JSON; - for standard output"
    add("--report", type=Path, metavar="FILE.json", help=meaning)
    add("--version", action="version", version=f"{PROGRAM} {__version__}")
    add("-h", "--help", action="help", help="show this text")


def _count(argument: str) -> int:
    if not argument.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {argument!r}")
    return int(argument)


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
