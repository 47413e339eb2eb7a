"""The nodes that need float32 for what they compute, whatever their range."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.queries import MICROSOFT, kind, operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.passes.float16.ranges import Magnitudes

_ANGLES = "for positions and angles"
_SIZES = "for sizes and indices"
NORMS_REASON = "inside norms and sums"
_EPSILON = "for a tiny constant"
_QUANTISED = "beside quantised values"

_SUMS = (traits.REDUCTIONS | {"CumSum"}) - {"ReduceMax", "ReduceMin"}
# For operators that turn numbers into sizes or places: the inputs that hold those.
_PLACES = {
    **dict.fromkeys(("Floor", "Ceil", "Round", "Range", "OneHot", "NonZero"), slice(None)),
    "Resize": slice(1, None),
    "GridSample": slice(1, 2),
    "RoiAlign": slice(1, 2),
}
LAYERS = (
    traits.CONTRACTIONS | traits.ATTENTIONS | {"Conv", "ConvTranspose", f"{MICROSOFT}.MatMulNBits"}
)


def is_lookup(node: ir.Node, facts: Facts) -> bool:
    """An embedding."""
    table = operand(node) if kind(node) == "Gather" else None
    return table is not None and table in facts.fixed and len(facts.raw(table).shape or ()) > 1


def needing_float32(
    nodes: list[ir.Node], facts: Facts, magnitudes: Magnitudes
) -> dict[ir.Node, str]:
    """`nodes` are in running order. Returns why, for each node that does."""
    found = dict.fromkeys(_beside_quantised(nodes), _QUANTISED)
    found |= _around_statistics(nodes, facts, magnitudes)
    angles = [node.outputs[0] for node in nodes if kind(node) in ("Sin", "Cos")]
    found |= dict.fromkeys(_leading_up_to(angles, facts), _ANGLES)
    return found | dict.fromkeys(_leading_up_to(_places(nodes, facts), facts), _SIZES)


def _places(nodes: list[ir.Node], facts: Facts) -> Iterator[ir.Value]:
    for node in nodes:
        yield from filter(None, node.inputs[_PLACES.get(kind(node), slice(0))])
        dtype = facts.dtype(node.outputs[0])
        if kind(node) in traits.CASTS and dtype is not None and dtype.is_integer():
            yield operand(node)


def _leading_up_to(values: Iterable[ir.Value], facts: Facts) -> dict[ir.Node, None]:
    """The float32 nodes before `values`, as far back as a learned layer."""
    found: dict[ir.Node, None] = {}
    pending = list(values)
    while pending:
        node = (value := pending.pop()).producer()
        if (
            node
            and node not in found
            and facts.dtype(value) == FLOAT
            and not _is_learned(node, facts)
        ):
            found[node] = None
            pending += operands(node)
    return found


def _is_learned(node: ir.Node, facts: Facts) -> bool:
    """Unlike the product of positions and frequencies, it has a whole matrix of weights."""
    if kind(node) not in LAYERS and not is_lookup(node, facts):
        return False
    shapes = (facts.raw(value).shape or () for value in operands(node) if value in facts.fixed)
    return any(sum(size != 1 for size in shape) > 1 for shape in shapes)


def _around_statistics(
    nodes: list[ir.Node], facts: Facts, magnitudes: Magnitudes
) -> dict[ir.Node, str]:
    """From the squares before a sum, or from an epsilon, to the node that applies the result."""
    found: dict[ir.Node, str] = {}
    statistics: dict[ir.Value, str] = {}
    for node in nodes:
        floats = [value for value in operands(node) if facts.dtype(value) == FLOAT]
        varying = [value for value in floats if value not in facts.fixed]
        reasons = [statistics[value] for value in varying if value in statistics]
        has_epsilon = any(map(magnitudes.is_too_small, set(floats) - set(varying)))
        if kind(node) in _SUMS and floats:
            found[node] = statistics[node.outputs[0]] = NORMS_REASON
            found |= dict.fromkeys(
                filter(None, [produced_by(floats[0], "Pow", "Mul")]), NORMS_REASON
            )
        elif reasons and kind(node) not in LAYERS:
            found[node] = reasons[0]
            statistics |= dict.fromkeys(
                node.outputs if len(reasons) == len(varying) else (), reasons[0]
            )
        elif has_epsilon and kind(node) in ("Add", "Max", "Clip"):
            found[node] = statistics[node.outputs[0]] = _EPSILON
    return found


def _beside_quantised(nodes: list[ir.Node]) -> Iterator[ir.Node]:
    """A Cast between such a layer and its weights would keep it off the integer kernels."""
    for node in nodes:
        if kind(node) in LAYERS and any(produced_by(v, "DequantizeLinear") for v in operands(node)):
            yield node
