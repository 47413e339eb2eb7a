"""onnx's own inference for one node, for the operators that have no rule here."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.shape_rules import Partial
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import label
from onnx_sdpa_fuse.symbolic.sizes import Size

TypeAndShape = tuple[ir.DataType | None, Partial | None]


def infer_with_onnx(node: ir.Node, facts: Facts, opsets: Mapping[str, int]) -> list[TypeAndShape]:
    """Sizes travel as named dimensions; onnx keeps a name only where the size is the same."""
    names: dict[Size, str] = {}
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
        values = queries.operands(node)
        found = onnx.shape_inference.infer_node_outputs(
            schema,
            ir.serde.serialize_node(node),
            {str(value.name): _type_of(value, facts, names) for value in values},
            {str(value.name): data for value in values if (data := _data_of(value, facts))},
            opset_imports=[onnx.helper.make_opsetid(*each) for each in opsets.items()],
        )
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise UnprovenError(f"onnx cannot infer the result of {label(node)}") from error
    by_name = {name: size for size, name in names.items()}
    return [_read(found.get(str(value.name), onnx.TypeProto()), by_name) for value in node.outputs]


def _type_of(value: ir.Value, facts: Facts, names: dict[Size, str]) -> onnx.TypeProto:
    dtype = facts.dtype(value)
    if dtype is None:
        raise UnprovenError(f"the type of '{value.name}' is unknown")
    if not facts.has_shape(value):
        return onnx.helper.make_tensor_type_proto(dtype, None)
    shape = [
        size if isinstance(size, int) else names.setdefault(size, f"size{len(names)}")
        for size in facts.shape(value)
    ]
    return onnx.helper.make_tensor_type_proto(dtype, shape)


def _data_of(value: ir.Value, facts: Facts) -> onnx.TensorProto | None:
    data, dtype = facts.raw(value).data, facts.dtype(value)
    if data is None or dtype is None:
        return None
    if data.dtype == object and not all(isinstance(each, int) for each in data.flat):
        return None
    return onnx.numpy_helper.from_array(np.asarray(data, dtype.numpy()))


def _read(found: onnx.TypeProto, by_name: dict[str, Size]) -> TypeAndShape:
    tensor = found.tensor_type
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return dtype, None
    return dtype, [dim.dim_value or by_name.get(dim.dim_param) for dim in tensor.shape.dim]
