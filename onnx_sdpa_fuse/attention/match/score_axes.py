"""The axes of the scores, followed from the first product through every reshape."""

from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import NotAttention
from onnx_sdpa_fuse.attention.match.paths import Link
from onnx_sdpa_fuse.facts.contraction import Contraction
from onnx_sdpa_fuse.facts.layouts import rearranged
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, label
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.operators import RESHAPES
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import Axis, View, merged

# Labels for axes that a mask of higher rank adds to the scores.
_ADDED_LABELS = "0123456789"
_MOVING = (*RESHAPES, "Transpose")
# A sink is no key, so these leave the view as it is. Their rules check that it is a sink.
_SINK_STEPS = ("Concat", "Slice")


@dataclass(frozen=True)
class ScoreAxes:
    query_side: int  # Which operand of the first product is the query.
    # The first product's labels by role, and their sizes.
    batch: str
    rows: str
    columns: str
    extent: dict[str, Size]
    # Each value on the path, as a view of the scores stored as [batch, rows, columns].
    views: dict[ir.Value, View]

    @property
    def keys(self) -> Size:
        return sizes.product(self.extent[each] for each in self.columns)

    @property
    def key_axis(self) -> Axis:
        return View.of(None, (self.keys,)).axes[0]

    def is_key_axis(self, value: ir.Value, axis: int) -> bool:
        axes = self.views[value].axes
        return -len(axes) <= axis < len(axes) and merged(axes[axis]) == self.key_axis


def find_score_axes(
    first: Contraction, second: Contraction, links: list[Link], softmax: Link, facts: Facts
) -> ScoreAxes:
    """The Softmax runs over the keys, which may be either operand of the first product."""
    widest = _widest_shape(links, second, facts)
    labels = _ADDED_LABELS[: len(widest) - len(first.result)] + first.result
    extent = dict(zip(labels, widest, strict=True))
    for side in (0, 1):
        roles = _roles(first, labels, side)
        order = "".join(roles)
        stored = View.of(None, tuple(extent[each] for each in order))
        views = _follow(stored.transpose([order.index(each) for each in labels]), links, facts)
        axes = ScoreAxes(side, *roles, extent, views)
        if _normalised(views[softmax.source], softmax.node, facts) == axes.key_axis:
            return axes
    raise NotAttention(softmax.node, "It normalises over more than the keys.")


def _widest_shape(links: list[Link], second: Contraction, facts: Facts) -> Shape:
    """The scores' shape once masks and values have broadcast it, before any reshape."""
    shape = facts.shape(links[0].source)
    for link in links[:-1]:
        if kind(link.node) in _MOVING + _SINK_STEPS:
            return shape
        shape = facts.shape(link.result)
    result = dict(zip(second.result, facts.shape(links[-1].result), strict=True))
    labels = second.labels[second.operands.index(links[-1].source)]
    return tuple(result.get(each, size) for each, size in zip(labels, shape, strict=True))


def _roles(product: Contraction, result: str, side: int) -> tuple[str, str, str]:
    """The labels of `result` that are batch axes, rows of operand `side`, and columns."""
    own, other = (set(product.labels[at]) for at in (side, 1 - side))
    free = set(result if kind(product.node) == "Einsum" else result[-2:])
    rows = "".join(each for each in result if each in free & own - other)
    columns = "".join(each for each in result if each in free & other - own)
    return "".join(each for each in result if each not in rows + columns), rows, columns


def _follow(view: View, links: list[Link], facts: Facts) -> dict[ir.Value, View]:
    views = {links[0].source: view}
    can_widen = True
    for link in links[:-1]:
        node, name = link.node, kind(link.node)
        keeps_shape = name not in _MOVING and facts.shape(link.result) == facts.shape(link.source)
        if name in _MOVING:
            following = rearranged(view, node, facts)
            if following is None:
                raise Refusal(node, f"{label(node)} cannot be shown to keep the scores' axes.")
            view = following
        elif not (can_widen or name in _SINK_STEPS or keeps_shape):
            raise Refusal(node, f"{label(node)} may broadcast the scores after a reshape.")
        can_widen = can_widen and name not in _MOVING + _SINK_STEPS
        views[link.result] = view
    return views


def _normalised(view: View, softmax: ir.Node, facts: Facts) -> Axis:
    if facts.opset >= 13:
        return merged(view.axes[facts.axis(softmax, -1)])
    return merged(factor for axis in view.axes[facts.axis(softmax, 1) :] for factor in axis)
