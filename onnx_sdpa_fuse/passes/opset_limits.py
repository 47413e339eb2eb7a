"""Whether a model can take the opset that the standard Attention needs."""

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import opsets, queries
from onnx_sdpa_fuse.graph.queries import is_used, label, optional_input
from onnx_sdpa_fuse.passes.base import Survey


def opset_objections(survey: Survey) -> dict[int, str]:
    """For each opset with an Attention kernel that the model cannot take, why not."""
    opsets_wanted, current = survey.backend.attention_opsets, survey.opset
    if current > max(opsets_wanted):
        return dict.fromkeys(opsets_wanted, f"it has no kernel at the model's opset {current}")
    for node in queries.all_nodes(survey.model):
        if not node.domain and (problem := _problem(node, survey)):
            reason = f"it needs opset 23 or 24, where {label(node)} {problem}"
            return {opset: reason for opset in opsets_wanted if opset > current}
    return {}


def _problem(node: ir.Node, survey: Survey) -> str:
    facts = survey.facts.get(node.graph) if isinstance(node.graph, ir.Graph) else None
    lost = survey.backend.kernel_lost(node.op_type, survey.opset)
    if lost and not _is_idle_dropout(node, facts):
        return f"has no {lost} kernel"
    if survey.opset < survey.backend.signed_int8_breaks_at and _may_be_signed_int8(node, facts):
        return "has signed 8-bit values, on which onnxruntime's optimiser then fails"
    return opsets.conversion_problem(
        node,
        survey.opset,
        max(survey.backend.attention_opsets),
        lambda value: facts.raw(value).shape if facts else None,
    )


def _may_be_signed_int8(node: ir.Node, facts: Facts | None) -> bool:
    quantised = {"DequantizeLinear": node.inputs, "QuantizeLinear": node.outputs}.get(node.op_type)
    if not quantised or not quantised[0]:
        return False
    return facts is None or facts.dtype(quantised[0]) in (None, ir.DataType.INT8)


def _is_idle_dropout(node: ir.Node, facts: Facts | None) -> bool:
    """Such a node becomes an Identity."""
    if node.op_type != "Dropout" or any(map(is_used, node.outputs[1:])):
        return False
    training = optional_input(node, 2)
    return training is None or (facts is not None and facts.number(training) == 0)
