"""Converting a model's nodes to a higher opset, and the nodes that cannot be converted.

`tests/graph/schema_changes.txt` accounts for every change that onnx has made to an operator.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import attribute, is_used, operand, opset_of, optional_input
from onnx_sdpa_fuse.graph.tensors import stored_array
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape

# The shape and the type of a value, as far as they are known.
Shapes: TypeAlias = Callable[[ir.Value], Shape | None]
Types: TypeAlias = Callable[[ir.Value], ir.DataType | None]

# Before, Slice, Pad, Clip, Resize and others had forms that no rule reads and no builder writes.
OLDEST = 11
# Operators whose attribute became their second input, and the opset in which it did.
_MOVED_ATTRIBUTES = {
    **dict.fromkeys(operators.REDUCTIONS, ("axes", 18)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), ("axes", 13)),
    "Split": ("split", 13),
}
_SOFTMAX_FAMILY = ("Softmax", "LogSoftmax", "Hardmax")
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _rounds_up(node: ir.Node) -> bool:
    return bool(attribute(node, "ceil_mode"))


# For operators that changed in ways that are not converted: when, and which nodes that affects.
_CHANGED: dict[str, tuple[tuple[int, ...], Callable[[ir.Node], bool]]] = {
    "BatchNormalization": ((14,), lambda node: len(node.outputs) > 1),
    "AveragePool": ((19, 22), _rounds_up),
    "MaxPool": ((22,), _rounds_up),
    "DFT": ((20,), lambda node: True),
    "Dropout": ((12,), lambda node: not is_idle_dropout(node)),
    "GroupNormalization": ((21,), lambda node: True),
    "Resize": (
        (13,),
        lambda node: "tf_half" in attribute(node, "coordinate_transformation_mode", ""),
    ),
}


def takes_axes_as_input(op_type: str, opset: int) -> bool:
    return opset >= _MOVED_ATTRIBUTES[op_type][1]


def is_idle_dropout(node: ir.Node) -> bool:
    """Whether `node` is a Dropout that can become an Identity."""
    if node.op_type != "Dropout" or any(map(is_used, node.outputs[1:])):
        return False
    if (training := optional_input(node, 2)) is None:
        return True
    flag = stored_array(training, 1)
    return flag is not None and not flag.any()


def conversion_problem(
    node: ir.Node, current: int, wanted: int, shapes: Shapes, types: Types
) -> str:
    """What `node` would lose between two opsets, if anything."""
    name = node.op_type
    is_converted = name in (*_MOVED_ATTRIBUTES, *_SOFTMAX_FAMILY, *_CHANGED, "GridSample")
    if is_converted and any(each.is_ref() for each in node.attributes.values()):
        return "cannot take its attribute from a function's caller"
    if name in _CHANGED:
        versions, is_affected = _CHANGED[name]
        if any(current < each <= wanted for each in versions) and is_affected(node):
            return "means something else"
    if name in _SOFTMAX_FAMILY and current < 13:
        is_last = attribute(node, "axis", 1) in (-1, len(shapes(operand(node)) or ()) - 1)
        return "" if is_last else "normalises over other axes"
    if _has_scales_and_sizes(node) and not sizes.at_most(1, (shapes(operand(node, 3)) or (0,))[0]):
        return "cannot have both scales and sizes"
    return _schema_problem(name, current, wanted, tuple(v and types(v) for v in node.inputs))


def _has_scales_and_sizes(node: ir.Node) -> bool:
    """Before opset 13, a Resize by sizes needed empty scales. Later ones reject those."""
    return node.op_type == "Resize" and all(optional_input(node, at) for at in (2, 3))


@functools.cache
def _schema_problem(
    name: str, current: int, wanted: int, types: tuple[ir.DataType | None, ...]
) -> str:
    if not onnx.defs.has(name):
        return ""
    if not onnx.defs.has(name, current):
        return "" if name == "LayerNormalization" else "means something else"
    old, new = (onnx.defs.get_schema(name, each) for each in (current, wanted))
    if new.deprecated:
        return "no longer exists"
    return "no longer takes its types" if _takes(old, types) and not _takes(new, types) else ""


def _takes(schema: onnx.defs.OpSchema, types: tuple[ir.DataType | None, ...]) -> bool:
    """Whether each input may have its type, and those that must agree in it do."""
    bound: dict[str, ir.DataType] = {}
    for formal, dtype in zip(schema.inputs, types, strict=False):
        if dtype is None:
            continue
        if f"tensor({dtype.name.lower()})" not in formal.types:
            return False
        if bound.setdefault(formal.type_str, dtype) != dtype:
            return False
    return True


def raise_to(model: ir.Model, opset: int) -> None:
    """Convert in place. The caller has seen that there is no objection."""
    current = opset_of(model)
    for imports in (
        model.opset_imports,
        *(each.opset_imports for each in model.functions.values()),
    ):
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
    if opset <= current:
        return
    for node in list(queries.all_nodes(model)):
        if not node.domain:
            _convert(node, current, opset)
            node.version = None
    model.opset_imports[""] = opset
    for function in model.functions.values():
        function.opset_imports[""] = opset
    if model.ir_version > 3:  # From version 4 on, listed initializers would be overridable.
        needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
        model.ir_version = max(model.ir_version, needed)


def _convert(node: ir.Node, current: int, wanted: int) -> None:
    name = node.op_type
    moved, since = _MOVED_ATTRIBUTES.get(name, ("", 0))
    is_moved = current < since <= wanted and moved in node.attributes
    if is_moved and (numbers := node.attributes.pop(moved).value):  # An empty list meant none.
        _append_input(node, np.array(numbers, np.int64))
    if name == "Split" and current < 18 <= wanted and optional_input(node, 1) is None:
        node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))
    elif name in _SOFTMAX_FAMILY and current < 13:
        node.attributes.add(ir.AttrInt64("axis", -1))
    elif name == "GridSample" and current < 20 <= wanted and attribute(node, "mode") in _GRID_MODES:
        node.attributes.add(ir.AttrString("mode", _GRID_MODES[attribute(node, "mode")]))
    elif name == "RoiAlign" and current < 16 <= wanted:
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))
    elif _has_scales_and_sizes(node):
        node.replace_input_with(2, None)
    elif is_idle_dropout(node) and (current < 12 or current < 22 <= wanted):
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.resize_outputs(1)


def _append_input(node: ir.Node, content: np.typing.NDArray[np.int64]) -> None:
    value = ir.Value(name=f"{node.outputs[0].name}_{queries.PREFIX}argument")
    node.prepend(ir.node("Constant", [], {"value": ir.tensor(content)}, outputs=[value]))
    node.resize_inputs(2)
    node.replace_input_with(1, value)
