"""The float types in which two models round, which decide how closely they must agree."""

import onnx_ir as ir

from onnx_sdpa_fuse.graph.queries import all_nodes, attribute, kind, operands
from onnx_sdpa_fuse.graph.tensors import slots, stored_tensor
from onnx_sdpa_fuse.precisions import PRECISIONS, SINGLE, Precision


def precisions_of(original: ir.Model, result: ir.Model) -> tuple[Precision, Precision]:
    """Return the coarsest type of each. Weights that both store alike, and widen, round nothing."""
    stored = [{tensor.dtype for tensor, _ in slots(each)} for each in (original, result)]
    return (
        coarsest(_computed_types(original) | (stored[0] - stored[1])),
        coarsest(_computed_types(result) | (stored[1] - stored[0])),
    )


def _computed_types(model: ir.Model) -> set[ir.DataType | None]:
    types = {value.dtype for value in model.graph.inputs}
    for node in all_nodes(model):
        if kind(node) == "Cast":
            types.add(attribute(node, "to"))
        else:
            types.update(each.dtype for each in map(stored_tensor, operands(node)) if each)
    return types


def coarsest(types: set[ir.DataType | None]) -> Precision:
    return next((each for each in reversed(PRECISIONS.values()) if each.dtype in types), SINGLE)
