"""Whether onnxruntime will accept `enable_cuda_graph`, which allows no copy to or from the host."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.placement import Placement, is_computed_at_load, reads_on_host
from onnx_sdpa_fuse.graph.queries import inputs_with_role, kind, label, operand, operands, record_of
from onnx_sdpa_fuse.graph.tensors import stored_tensor
from onnx_sdpa_fuse.precisions import NARROW_TYPES

_SMALL = 100  # Elements of a stored tensor that onnxruntime lets the host read.


def capture_blocker(model: ir.Model, provider: Provider, facts: Callable[[], Facts]) -> str | None:
    """Name the first node that is expected to prevent a capture, and say why."""
    if not provider.capture_options:
        return f"{provider.title} replays no captured runs"
    for node in (each for each in model.graph if queries.subgraphs(each)):
        return f"{label(node)} is control flow"
    placement = Placement(model.graph)
    on_host: set[ir.Node | None] = set()
    for node in (each for each in model.graph if each not in placement.constants):
        varying = {
            index: value
            for index, value in enumerate(node.inputs)
            if value is not None and not placement.is_constant(value)
        }
        if _is_known_size(node, on_host) or is_computed_at_load(node, placement.is_constant):
            placement.constants.add(node)
        elif _stays_on_host(node, varying, on_host):
            on_host.add(node)
        elif problem := _problem(node, varying, on_host) or _left_to_the_host(
            node, provider, facts()
        ):
            return f"{label(node)} {problem}"
    return None


def _is_known_size(node: ir.Node, on_host: set[ir.Node | None]) -> bool:
    """onnxruntime folds the shape of a vector of sizes, and one that is declared in full."""
    if kind(node) not in ("Shape", "Size"):
        return False
    value = operand(node)
    return value.producer() in on_host or (value.shape is not None and value.shape.is_static())


def _stays_on_host(
    node: ir.Node, varying: Mapping[int, ir.Value], on_host: set[ir.Node | None]
) -> bool:
    """Whether `node` gives a size, or reads nothing but sizes and small constants as its data."""
    if kind(node) in ("Shape", "Size"):
        return True
    stored = filter(None, map(stored_tensor, operands(node)))
    is_small = all(each.size <= _SMALL and each.dtype not in NARROW_TYPES for each in stored)
    return is_small and all(
        value.producer() in on_host and not reads_on_host(node, index)
        for index, value in varying.items()
    )


def _problem(
    node: ir.Node, varying: Mapping[int, ir.Value], on_host: set[ir.Node | None]
) -> str | None:
    if record_of(node).waits_for_data:
        return "has a shape that depends on its data"
    for index, value in varying.items():
        is_there = value.producer() in on_host
        if is_there and not reads_on_host(node, index):
            return "reads a size as data, which must be copied to the device"
        if reads_on_host(node, index) and not (is_there or value.is_graph_input()):
            return "reads a size that the device computes"
    return None


def _left_to_the_host(node: ir.Node, provider: Provider, facts: Facts) -> str | None:
    operator = "Cast" if kind(node) == "CastLike" else kind(node)
    data = [*inputs_with_role(node, "data"), *operands(node)]
    dtype = facts.dtype(data[0]) if data else None
    is_there = provider.runs(operator, dtype, facts.opset) and not provider.declines(node)
    return None if is_there else f"has no kernel on {provider.title}"
