"""Raising a model's opset for the standard Attention, only where every other node survives it."""

import functools
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from . import graphs
from .facts.store import Facts
from .graphs import attribute, label, operand, optional_input

ATTENTION_OPSETS = (23, 24)
_IR_VERSIONS = {23: 11, 24: 12}
# onnxruntime 1.32 has no kernel for these from opset 22 on.
KERNELS_LOST = {
    **dict.fromkeys(("MaxPool", "InstanceNormalization", "Dropout", "Elu", "Selu"), "CUDA"),
    **dict.fromkeys(("ThresholdedRelu", "EyeLike"), "CUDA"),
    **dict.fromkeys(graphs.RANDOM_OPERATORS, "CPU"),
    **dict.fromkeys(("RoiAlign", "MaxRoiPool", "GlobalLpPool"), "CPU"),
}
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# Operators whose attribute became their second input, and the opset in which it did.
_MOVED_ATTRIBUTES = {
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), ("axes", 13)),
    **{f"Reduce{name}": ("axes", 18) for name in _REDUCTIONS},
    "Split": ("split", 13),
}
_SOFTMAX_FAMILY = ("Softmax", "LogSoftmax", "Hardmax")
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}
# For operators that changed in other ways: when, and which nodes that affects.
_CHANGED: dict[str, tuple[int, Callable[[ir.Node], bool]]] = {
    "BatchNormalization": (14, lambda node: len(node.outputs) > 1),
    "DFT": (20, lambda node: True),
    "GroupNormalization": (21, lambda node: True),
    "Resize": (13, lambda node: "tf_half" in attribute(node, "coordinate_transformation_mode", "")),
}


def objections(model: ir.Model, facts: dict[ir.Graph, Facts]) -> dict[int, str]:
    """For each opset with an Attention kernel that the model cannot take, why not."""
    current = model.opset_imports.get("", 1)
    if current > max(ATTENTION_OPSETS):
        return dict.fromkeys(ATTENTION_OPSETS, f"it has no kernel at the model's opset {current}")
    for node in graphs.all_nodes(model):
        known = facts.get(node.graph) if isinstance(node.graph, ir.Graph) else None
        if not node.domain and (problem := _problem(node, current, known)):
            reason = f"it needs opset 23 or 24, where {label(node)} {problem}"
            return {opset: reason for opset in ATTENTION_OPSETS if opset > current}
    return {}


def _problem(node: ir.Node, current: int, facts: Facts | None) -> str:
    name = node.op_type
    if current < 22 and name in KERNELS_LOST and not _is_idle_dropout(node, facts):
        return f"has no {KERNELS_LOST[name]} kernel"
    has_references = any(each.is_ref() for each in node.attributes.values())
    if (
        has_references
        and current < 20
        and name in (*_MOVED_ATTRIBUTES, *_SOFTMAX_FAMILY, *_CHANGED, "GridSample")
    ):
        return "cannot take its attribute from a function's caller"
    if name in _CHANGED and current < _CHANGED[name][0] and _CHANGED[name][1](node):
        return "means something else"
    if name in _SOFTMAX_FAMILY and current < 13 and not _is_over_last_axis(node, facts):
        return "normalises over other axes"
    return _schema_problem(name, current)


@functools.cache
def _schema_problem(name: str, current: int) -> str:
    if onnx.defs.has(name) and not onnx.defs.has(name, current):
        return "" if name == "LayerNormalization" else "means something else"
    if onnx.defs.has(name) and onnx.defs.get_schema(name, max(ATTENTION_OPSETS)).deprecated:
        return "no longer exists"
    return ""


def _is_idle_dropout(node: ir.Node, facts: Facts | None) -> bool:
    if node.op_type != "Dropout" or any(v.uses() or v.is_graph_output() for v in node.outputs[1:]):
        return False
    training = optional_input(node, 2)
    return training is None or (facts is not None and facts.number(training) == 0)


def _is_over_last_axis(node: ir.Node, facts: Facts | None) -> bool:
    axis = attribute(node, "axis", 1)
    if facts is None or not facts.has_shape(operand(node)):
        return bool(axis == -1)
    return axis in (-1, len(facts.shape(operand(node))) - 1)


def raise_to(model: ir.Model, opset: int) -> None:
    """Convert in place. The caller has seen that there is no objection."""
    current = model.opset_imports[""]
    if opset <= current:
        return
    for node in list(graphs.all_nodes(model)):
        if not node.domain:
            _convert(node, current)
            node.version = None
    model.opset_imports[""] = opset
    for function in model.functions.values():
        function.opset_imports[""] = opset
    if model.ir_version > 3:  # From version 4 on, listed initializers would be overridable.
        model.ir_version = max(model.ir_version, _IR_VERSIONS[opset])


def _convert(node: ir.Node, current: int) -> None:
    name = node.op_type
    moved, since = _MOVED_ATTRIBUTES.get(name, ("", 0))
    if current < since and moved in node.attributes:
        _append_input(node, np.array(node.attributes.pop(moved).value, np.int64))
    if name == "Split" and current < 18 and optional_input(node, 1) is None:
        node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))
    elif name in _SOFTMAX_FAMILY and current < 13:
        node.attributes.add(ir.AttrInt64("axis", -1))
    elif name == "GridSample" and current < 20 and attribute(node, "mode") in _GRID_MODES:
        node.attributes.add(ir.AttrString("mode", _GRID_MODES[attribute(node, "mode")]))
    elif name == "Dropout" and current < 22:
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.resize_outputs(1)


def _append_input(node: ir.Node, content: np.typing.NDArray[np.int64]) -> None:
    value = ir.Value(name=f"{node.outputs[0].name}_{graphs.PREFIX}argument")
    node.prepend(ir.node("Constant", [], {"value": ir.tensor(content)}, outputs=[value]))
    node.resize_inputs(2)
    node.replace_input_with(1, value)
