"""A model that runs on a provider which lacks some of its operators or types."""

from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.registry import device_named
from onnx_sdpa_fuse.check.equivalents import (
    faulty_ands,
    missing_operators,
    replace_faulty_ands,
    replace_missing_operators,
)
from onnx_sdpa_fuse.check.running.loads import load_error
from onnx_sdpa_fuse.check.running.sessions import as_file
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import functions
from onnx_sdpa_fuse.graph.float_types import holds_any, widen
from onnx_sdpa_fuse.precisions import BRAIN
from onnx_sdpa_fuse.report.stamp import stamped_device


class Runnable(NamedTuple):
    path: Path
    is_widened: bool = False  # Whether float32 stands in for bfloat16.


def runnable(
    path: Path, model: ir.Model, provider: Provider, scratch: Path, *, may_widen: bool = True
) -> Runnable:
    """Return `path`, which holds `model`, or else a copy that `provider` can run."""
    if missing_operators(model, provider):
        copy = loading.load(path)
        replace_missing_operators(copy, provider)
        path = as_file(copy, scratch, "equivalent")
    if not (may_widen and holds_any(model, [BRAIN.dtype]) and load_error(path, provider)):
        return Runnable(path)
    copy = loading.load(path)
    widen(copy, [BRAIN.dtype])
    return Runnable(as_file(copy, scratch, "widened"), is_widened=True)


def runnable_original(path: Path, model: ir.Model, provider: Provider, scratch: Path) -> Runnable:
    """An original is the truth, so it must not meet the And that its results are spared."""
    if faulty_ands(model, provider):
        model = loading.load(path)
        functions.inline(model)
        replace_faulty_ands(model, provider)
        path = as_file(model, scratch, "compared")
    return runnable(path, model, provider, scratch)


def runnable_result(
    path: Path, model: ir.Model, original: Runnable, provider: Provider, scratch: Path
) -> Path:
    """A result must load as it is where its original does, and on the device it was made for."""
    is_at_home = device_named(stamped_device(model)).provider == provider
    may_widen = original.is_widened and not is_at_home
    return runnable(path, model, provider, scratch, may_widen=may_widen).path
