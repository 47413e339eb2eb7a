"""Whether onnxruntime will accept `enable_cuda_graph`, which allows no copy to or from the host."""

import onnx_ir as ir

from onnx_sdpa_fuse.graph import queries, traits
from onnx_sdpa_fuse.graph.queries import kind, label, operand, operands
from onnx_sdpa_fuse.graph.tensors import FLOAT, HALF_TYPES, stored_tensor
from onnx_sdpa_fuse.graph.traits import reads_on_host

_SMALL = 100  # Elements of a stored tensor that onnxruntime lets the host read.
_WAITING = {"NonZero", "Compress", "Unique", "NonMaxSuppression"}
# Common operators that onnxruntime 1.32 runs only on the host.
_HOST_ONLY = {"SequenceAt", "SplitToSequence", "SequenceInsert", "ConcatFromSequence"}
_HOST_ONLY |= {"Hardmax", "DynamicQuantizeLinear"}


def capture_blocker(model: ir.Model) -> str | None:
    """The first node that is expected to prevent a capture, and why."""
    for node in (each for each in model.graph if queries.subgraphs(each)):
        return f"{label(node)} is control flow"
    fixed: set[ir.Node | None] = set()
    on_host: set[ir.Node | None] = set()
    for node in model.graph:
        varying = [
            (at, v)
            for at, v in enumerate(node.inputs)
            if v and not v.is_initializer() and v.producer() not in fixed
        ]
        if _is_known_size(node, on_host) or not (varying or kind(node) in traits.RANDOM):
            fixed.add(node)
        elif kind(node) in ("Shape", "Size") or _stays_on_host(node, varying, on_host):
            on_host.add(node)
        elif problem := _problem(node, varying, on_host):
            return f"{label(node)} {problem}"
    return None


def _is_known_size(node: ir.Node, on_host: set[ir.Node | None]) -> bool:
    """onnxruntime folds the shape of a vector of sizes, and one that is declared in full."""
    if kind(node) not in ("Shape", "Size"):
        return False
    value = operand(node)
    return value.producer() in on_host or (value.shape is not None and value.shape.is_static())


def _stays_on_host(
    node: ir.Node, varying: list[tuple[int, ir.Value]], on_host: set[ir.Node | None]
) -> bool:
    stored = filter(None, map(stored_tensor, operands(node)))
    is_small = all(each.size <= _SMALL and each.dtype not in HALF_TYPES for each in stored)
    is_sizes = all(
        value.producer() in on_host and not reads_on_host(node, at) for at, value in varying
    )
    return is_small and is_sizes


def _problem(
    node: ir.Node,
    varying: list[tuple[int, ir.Value]],
    on_host: set[ir.Node | None],
) -> str | None:
    if kind(node) in _WAITING:
        return "has a shape that depends on its data"
    if kind(node) in _HOST_ONLY or (
        kind(node) == traits.GROUP_QUERY and node.outputs[0].dtype == FLOAT
    ):
        return "has no CUDA kernel"
    for index, value in varying:
        is_there = value.producer() in on_host
        if is_there and not reads_on_host(node, index):
            return "reads a size as data, which must be copied to the device"
        if reads_on_host(node, index) and not (is_there or value.is_graph_input()):
            return "reads a size that the device computes"
    return None
