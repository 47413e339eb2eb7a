"""The flags of the command."""

import argparse
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnx_sdpa_fuse.backends.backend import backend_for
from onnx_sdpa_fuse.cli.jobs import Checks
from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.options import CHOICES, Options
from onnx_sdpa_fuse.version import __version__

PROGRAM = "onnx-fuse-sdpa"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    given = parser.parse_args(arguments)
    is_checked = given.verify or given.benchmark
    if (given.dim or given.inputs) and not (is_checked or given.float16 or given.fast):
        parser.error("--dim and --inputs need --verify, --benchmark, --fast or --float16")
    if given.against and not is_checked:
        parser.error("--against needs --verify or --benchmark")
    if given.against and (given.output or options_of(given) != Options()):
        parser.error("--against fuses nothing, so it takes no output and no flag for fusing")
    backend_for(options_of(given))  # Refuses at once the options that cannot combine.
    return given


def options_of(given: argparse.Namespace) -> Options:
    return Options(**{name: getattr(given, name) for name in Options().chosen()})


def checks_of(given: argparse.Namespace) -> Checks:
    inputs = _read_inputs(given.inputs)
    return Checks(
        given.verify, given.benchmark, given.require_all, given.expect, dict(given.dim), inputs
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description="Fuse the attention in an ONNX model onto onnxruntime's fastest kernels.",
        epilog="Exit status: 0 done, 1 a check failed or a conversion is not safe, 2 bad usage or"
        " input, 130 interrupted.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("input", type=Path, help="a model, or a folder of models")
    add("output", type=Path, nargs="?", help="where to write; without it, only report")
    add("--version", action="version", version=f"{PROGRAM} {__version__}")
    add("--explain", action="store_true", help="also print routes, kernels and objections")
    add("--quiet", action="store_true", help="print only errors and failed checks")
    add(
        "--report",
        type=Path,
        metavar="FILE.json",
        help="also write the report as JSON; - for standard output",
    )

    add = parser.add_argument_group("fusing").add_argument
    for name, meaning in (
        ("device", "what to tune for; without --skip-padding, the result runs on both"),
        ("target", "force one operator"),
        ("lengths", "whether sequence lengths repeat; auto: steady if they are static"),
    ):
        add(
            f"--{name}",
            choices=CHOICES[name],
            default=getattr(Options, name),
            help=f"{meaning} (default: %(default)s)",
        )
    add("--fast", action="store_true", help="all that pays on the device")
    add("--layers", action="store_true", help="also fuse the rest of each layer")
    add("--float16", action="store_true", help="convert, keeping in float32 what needs it")
    add("--skip-padding", action="store_true", help="compute only an encoder's real tokens")
    add(
        "--shared-cache",
        type=_count,
        metavar="CAPACITY",
        help="one buffer of this many tokens as a decoder's past and present",
    )
    add(
        "--runtime",
        default=Options.runtime,
        metavar="NAME",
        help="onnxruntime (the default), onnxruntime-1.NN or standard",
    )
    add(
        "--no-guards",
        dest="guards",
        action="store_false",
        help="no If nodes, for CUDA graphs and other runtimes",
    )
    add("--strict-scale", action="store_true", help="fuse only where the scale is 1/sqrt(d)")

    add = parser.add_argument_group("checking").add_argument
    add("--verify", action="store_true", help="run both models and compare their outputs")
    add("--benchmark", action="store_true", help="time both models, and show the kernels that ran")
    add("--require-all", action="store_true", help="fail if any attention is left unfused")
    add(
        "--expect",
        type=_count,
        default=0,
        metavar="N",
        help="fail unless N or more blocks are fused",
    )
    add("--against", type=Path, metavar="OTHER.onnx", help="compare with this model; fuse nothing")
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
