"""Whether a model can take a higher opset, without any other node losing its meaning or kernel."""

import onnx_ir as ir

from onnx_sdpa_fuse.backends.backend import Backend
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import opsets, queries
from onnx_sdpa_fuse.graph.queries import label, opset_of

# From this opset on, moving a Transpose past a signed DequantizeLinear spoils the model.
_BREAKS_SIGNED_INT8 = 21


def opset_objection(
    model: ir.Model, facts: dict[ir.Graph, Facts], backend: Backend, wanted: int
) -> str:
    """Why the model cannot have at least the opset `wanted`; empty if it can."""
    current = opset_of(model)
    if wanted <= current:
        return ""
    if current < opsets.OLDEST:
        return f"it needs opset {wanted}, and none before {opsets.OLDEST} is converted"
    if wanted > backend.device.newest_opset:
        return f"it needs opset {wanted}, which {backend.name} does not run well"
    for node in queries.all_nodes(model):
        known = facts.get(node.graph) if isinstance(node.graph, ir.Graph) else None
        if not node.domain and (problem := _problem(node, known, backend, current, wanted)):
            return f"it needs opset {wanted}, where {label(node)} {problem}"
    return ""


def _problem(
    node: ir.Node, facts: Facts | None, backend: Backend, current: int, wanted: int
) -> str:
    lost = backend.kernel_lost(node.op_type, current, wanted)
    if lost and not opsets.is_idle_dropout(node):
        return f"has no kernel on {lost.title}"
    if current < _BREAKS_SIGNED_INT8 <= wanted and _may_be_signed_int8(node, facts):
        return "has signed 8-bit values, on which onnxruntime's optimiser then fails"
    known = facts or Facts(current)
    return opsets.conversion_problem(
        node, current, wanted, lambda value: known.raw(value).shape, known.dtype
    )


def _may_be_signed_int8(node: ir.Node, facts: Facts | None) -> bool:
    quantised = {"DequantizeLinear": node.inputs, "QuantizeLinear": node.outputs}.get(node.op_type)
    if not quantised or not quantised[0]:
        return False
    return facts is None or facts.dtype(quantised[0]) in (None, ir.DataType.INT8)
