"""The type in which a block can be fused without losing what the original kept."""

import math

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.attention.match.scores import Scores
from onnx_sdpa_fuse.facts.bands import hides
from onnx_sdpa_fuse.facts.bias import Add, BiasStep, Scale, Tensor
from onnx_sdpa_fuse.graph.queries import attribute, label, produced_by, readers
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.operators import REARRANGING
from onnx_sdpa_fuse.precisions import NARROW_TYPES, PRECISIONS, SHORT_TYPES
from onnx_sdpa_fuse.symbolic.sizes import Size


def check_supported(dtype: ir.DataType | None, node: ir.Node) -> None:
    if dtype not in PRECISIONS:
        name = dtype.numpy().name if dtype else "an unknown type"
        raise Refusal(node, f"{label(node)} works in {name}; fused kernels have 16 or 32 bits.")


def is_default_scale(scale: float, head_size: Size, dtype: ir.DataType) -> bool:
    tolerance = PRECISIONS[dtype].scale_tolerance * float(dtype.eps)
    return isinstance(head_size, int) and math.isclose(scale, head_size**-0.5, rel_tol=tolerance)


def fused_type(scores: Scores) -> ir.DataType:
    """Return 16 bits if the operands have no more, the original rounds too, and the bias fits."""
    facts, second = scores.facts, scores.links[-1]
    on_path = {link.source: facts.dtype(link.source) for link in scores.links}
    for link in scores.links:
        check_supported(on_path[link.source], link.source.producer() or link.node)
    types = {traced.dtype for traced in scores.geometry.traced}
    half = types.pop() if len(types) == 1 else FLOAT
    rounded_to = (
        on_path[scores.links[0].source],
        on_path[second.source],
        _cast_after(second.result),
    )
    if half in NARROW_TYPES and half in rounded_to:
        is_bounded = half not in SHORT_TYPES or query_scale_bound(scores) is not None
        return half if is_bounded and all(_fits(s, half, scores) for s in scores.bias) else FLOAT
    # A converter may leave one product in 16 bits. More bits than that do no harm.
    is_wide = on_path[scores.links[0].source] == on_path[second.source] == FLOAT
    for link in scores.links:
        if is_wide and on_path[link.source] != FLOAT:
            node = link.source.producer() or link.node
            raise Refusal(node, f"{label(node)} rounds the scores of a float32 block to 16 bits.")
    return FLOAT


def query_scale_bound(scores: Scores) -> float | None:
    """A power of two above the factors that go onto the query; None if only the run knows them."""
    bound = 1.0
    for step in scores.query_scales:
        base = step.factor.view.base if isinstance(step.factor, Tensor) else None
        if isinstance(step.factor, Tensor) and not (
            isinstance(base, ir.Value) and scores.facts.raw(base).data is not None
        ):
            return None
        numbers = scores.facts.data(base) if isinstance(base, ir.Value) else step.factor
        magnitudes = np.abs(np.asarray(numbers, np.float64))
        with np.errstate(divide="ignore"):
            bound *= float((1 / magnitudes if step.divides else magnitudes).max())
    return 2.0 ** math.ceil(math.log2(max(bound, 1))) if bound < 2**14 else None


def _cast_after(value: ir.Value) -> ir.DataType | None:
    """The type that `value` is cast to before anything computes with it."""
    while len(users := readers(value)) == 1 and not value.is_graph_output():
        value = users[0].outputs[0]
        if produced_by(value, "Cast"):
            return ir.DataType(attribute(users[0], "to"))
        if not produced_by(value, *REARRANGING):
            break
    return None


def _fits(step: BiasStep, half: ir.DataType, scores: Scores) -> bool:
    if isinstance(step, Scale):
        return not isinstance(step.factor, Tensor) or step.factor.dtype == half
    if not isinstance(step, Add) or step.term.dtype == half:
        return True
    source = step.term.view.base
    cast = produced_by(source, "Cast") if isinstance(source, ir.Value) else None
    if cast is not None and cast.inputs[0] and scores.facts.dtype(cast.inputs[0]) == half:
        return True
    values = scores.masks.values(step, scores.geometry.shape)
    return all(each == 0 or hides(each, scores.hiding.level) for each in values)
