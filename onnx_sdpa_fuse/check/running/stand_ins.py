"""A model that runs on a provider which lacks some of its operators or types."""

from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.registry import device_named
from onnx_sdpa_fuse.check.equivalents import missing_operators, replace_missing_operators
from onnx_sdpa_fuse.check.running.loads import load_error
from onnx_sdpa_fuse.check.running.sessions import as_file
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import attribute
from onnx_sdpa_fuse.graph.tensors import FLOAT, ConvertedTensor, slots
from onnx_sdpa_fuse.precisions import BRAIN
from onnx_sdpa_fuse.report.stamp import stamped_device

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "softmax_precision", "stash_type")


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
    if not (may_widen and _holds(model, BRAIN.dtype) and load_error(path, provider)):
        return Runnable(path)
    copy = loading.load(path)
    _widen(copy, BRAIN.dtype)
    return Runnable(as_file(copy, scratch, "widened"), is_widened=True)


def runnable_result(
    path: Path, model: ir.Model, original: Runnable, provider: Provider, scratch: Path
) -> Path:
    """A result must load as it is where its original does, and on the device it was made for."""
    is_at_home = device_named(stamped_device(model)).provider == provider
    may_widen = original.is_widened and not is_at_home
    return runnable(path, model, provider, scratch, may_widen=may_widen).path


def _holds(model: ir.Model, dtype: ir.DataType) -> bool:
    types = {value.dtype for value in model.graph.inputs}
    types |= {tensor.dtype for tensor, _ in slots(model)}
    types |= {attribute(node, "to") for node in queries.all_nodes(model) if not node.domain}
    return dtype in types


def _widen(model: ir.Model, dtype: ir.DataType) -> None:
    """Put float32 in the place of `dtype` everywhere, also in the inputs and outputs."""
    for tensor, put in list(slots(model)):
        if tensor.dtype == dtype:
            put(ConvertedTensor(tensor, FLOAT))
    values = [value for node in queries.all_nodes(model) for value in node.outputs]
    for graph, _ in queries.all_graphs(model.graph):
        values += [*graph.inputs, *graph.initializers.values()]
    for value in values:
        if value.dtype == dtype:
            value.dtype = FLOAT
    for node in queries.all_nodes(model):
        for name in _TYPE_ATTRIBUTES:
            if attribute(node, name) == dtype:
                node.attributes.add(ir.AttrInt64(name, FLOAT))
