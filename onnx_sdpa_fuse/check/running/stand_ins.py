"""A model that runs on a provider which lacks some of its operators or types."""

from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.registry import DEVICES, device_named
from onnx_sdpa_fuse.backends.releases import BROADCAST_AND
from onnx_sdpa_fuse.check.equivalents import missing_operators, replace_missing_operators
from onnx_sdpa_fuse.check.running.loads import load_error
from onnx_sdpa_fuse.check.running.sessions import as_file
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import functions
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.float_types import holds_any, widen
from onnx_sdpa_fuse.graph.queries import all_nodes, graph_of, kind, operands, opset_of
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
    is_faulty = any(e.provider == provider and BROADCAST_AND in e.lacks for e in DEVICES.values())
    if is_faulty and any(kind(node) == "And" for node in all_nodes(model)):
        model = loading.load(path)
        functions.inline(model)
        edit = Edit(model, opset_of(model))
        for node in (each for each in all_nodes(model) if kind(each) == "And"):
            both = edit.builder(graph_of(node)).and_by_comparison(*operands(node))
            edit.replace(node.outputs[0], both)
        edit.commit()
        path = as_file(model, scratch, "compared")
    return runnable(path, model, provider, scratch)


def runnable_result(
    path: Path, model: ir.Model, original: Runnable, provider: Provider, scratch: Path
) -> Path:
    """A result must load as it is where its original does, and on the device it was made for."""
    is_at_home = device_named(stamped_device(model)).provider == provider
    may_widen = original.is_widened and not is_at_home
    return runnable(path, model, provider, scratch, may_widen=may_widen).path
