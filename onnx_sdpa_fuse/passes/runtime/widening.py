"""Compute in float32 where a device has no kernels for a model's 16-bit type, such as bfloat16.

A device without any arithmetic in that type gets the whole model in float32, before other passes
look at it. After those, each node that still has no kernel gets Casts around it.
"""

import onnx_ir as ir

from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.backends.host import SCARCE_TYPES, lacks_type
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.computed import is_readable
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.float_types import holds_any, widen
from onnx_sdpa_fuse.graph.queries import graph_of, is_used, kind, record_of, settings_of
from onnx_sdpa_fuse.graph.tensors import FLOAT, slots
from onnx_sdpa_fuse.operators.records import UNKNOWN
from onnx_sdpa_fuse.precisions import NARROW_TYPES, PRECISIONS
from onnx_sdpa_fuse.report.data import Rewrite
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal


def widen_model(analyses: Analyses) -> Proposal:
    model, types = analyses.model, _without_arithmetic(analyses)
    if analyses.must_stay_on_the_host or not (types and holds_any(model, types)):
        return Proposal()
    if not _can_be_retyped(model, types):
        return Proposal()

    # Attention writes into the caller's buffers itself, so no Cast may stand between them.
    ends = {*model.graph.inputs, *model.graph.outputs}
    buffers = ends & analyses.interface.keys_and_values if analyses.options.shared_cache else set()
    inputs = [each for each in model.graph.inputs if each not in buffers]

    def emit(edit: Edit) -> None:
        builder = edit.builder(model.graph)
        for value in (each for each in inputs if each.dtype in types):
            for node, index in value.uses():
                edit.replace_input(node, index, builder.cast(value, FLOAT))
        for value in dict.fromkeys(model.graph.outputs):
            if value.dtype in types and not value.is_graph_input() and value not in buffers:
                edit.insert_after(value, builder.cast(value, value.dtype), users=())
        edit.afterwards(lambda _: widen(model, types, inputs, set(builder.nodes)))

    names = " or ".join(PRECISIONS[each].name for each in types)
    note = (
        f"There is no {names} arithmetic on {analyses.backend.device.title}, so the result computes"
        " in float32. Its inputs and outputs keep their types"
        + (", but for its keys and values, which are float32." if buffers else ".")
    )
    return Proposal([note], emit)


def _without_arithmetic(analyses: Analyses) -> set[ir.DataType]:
    return {each for each in SCARCE_TYPES if analyses.backend.objection("MatMul", each)}


def _can_be_retyped(model: ir.Model, types: set[ir.DataType]) -> bool:
    """Whether nothing may depend on the bits of a value, and each tensor is at hand."""
    for node in queries.all_nodes(model):
        if kind(node) == "BitCast" or (node.domain and record_of(node) is UNKNOWN):
            return False
    ends = (each for each in (*model.graph.inputs, *model.graph.outputs) if each.dtype in types)
    stored = (tensor for tensor, _ in slots(model) if tensor.dtype in types)
    return all(isinstance(e.type, ir.TensorType) for e in ends) and all(map(is_readable, stored))


def widen_nodes(analyses: Analyses) -> Proposal:
    model, backend = analyses.model, analyses.backend
    if not (backend.is_onnxruntime and holds_any(model, SCARCE_TYPES)):
        return Proposal()
    # A model that ran on the host still does. Any other may need its device.
    is_like_the_host = analyses.must_stay_on_the_host or _without_arithmetic(analyses)
    providers = {HOST} if is_like_the_host else {HOST, backend.device.provider}
    facts = analyses.main_facts
    nodes = [
        node
        for node in model.graph.all_nodes()
        if record_of(node) is not UNKNOWN and facts.is_live(node)
        if all(lacks_type(each, node, facts) for each in providers)
        if is_like_the_host or backend.device.provider.runs(kind(node), FLOAT, facts.opset)
    ]

    def emit(edit: Edit) -> None:
        for node in nodes:
            _widen(node, facts, edit)

    own = (node for node in nodes if not queries.is_new(node))
    findings = [Rewrite("node in float32", queries.name_of(node), kind(node)) for node in own]
    return Proposal(findings, emit if nodes else None)


def _widen(node: ir.Node, facts: Facts, edit: Edit) -> None:
    builder = edit.builder(graph_of(node))
    inputs = [
        builder.cast(value, FLOAT) if value and facts.dtype(value) in NARROW_TYPES else value
        for value in node.inputs
    ]
    wanted = tuple(bool(value.name) for value in node.outputs)
    results = builder.results(kind(node), *inputs, outputs=wanted, **settings_of(node))
    for old, new in zip(node.outputs, results, strict=True):
        dtype = facts.dtype(old)
        if is_used(old):
            edit.replace(old, builder.cast(new, dtype) if dtype and dtype in NARROW_TYPES else new)
