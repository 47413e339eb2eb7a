"""Which axes of a block are its batch, heads, queries and keys."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import NotAttention
from onnx_sdpa_fuse.attention.match.paths import Link
from onnx_sdpa_fuse.attention.match.score_axes import ScoreAxes, find_score_axes
from onnx_sdpa_fuse.backends.kernels import MOST_HEADS
from onnx_sdpa_fuse.facts.contraction import Contraction, contraction
from onnx_sdpa_fuse.facts.layouts import Traced, trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, label
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import Factor, View, merged


@dataclass(frozen=True)
class Geometry:
    shape: Shape  # [batch, heads, queries, keys]
    axes: ScoreAxes
    # Query, key and value: how each was traced, and its view as [batch, heads, length, size].
    traced: tuple[Traced, ...]
    operands: tuple[View, ...]
    output: View  # The second product, as a view of [batch, queries, heads * size].
    factor: float

    def aligned(self, view: View, link: Link) -> View:
        """An operand that `link` broadcasts against the scores, brought to `shape`."""
        scores = self.axes.views[link.result]
        return scores.undo(view.expand(scores.shape), self.shape)


def find_geometry(links: list[Link], softmax: Link, facts: Facts) -> Geometry:
    """`links` run from the first product's result into the second product."""
    first_node = links[0].source.producer()
    assert first_node is not None
    first, second = contraction(first_node, facts), contraction(links[-1].node, facts)
    axes = find_score_axes(first, second, links, softmax, facts)
    weights_side = second.operands.index(links[-1].source)
    values = (first.operands[axes.query_side], first.operands[1 - axes.query_side])
    traced = tuple(
        trace(value, facts, scales=role < 2, casts=True, cuts="useful")
        for role, value in enumerate((*values, second.operands[1 - weights_side]))
    )
    query, key = _query_and_key(first, axes, traced[0].view, traced[1].view)
    product = _SecondProduct(second, weights_side, axes, facts)
    value = product.rows.undo(product.value(traced[2].view), query.shape[:2], trailing=2)

    shapes = [view.shape for view in axes.views.values()]
    queries = _query_count(query.shape[1], [axes.views[softmax.source].shape, product.rows.shape])
    query, key, value = _per_query_group(query, key, value, queries, second.node)
    heads = _head_count(shapes, query, key, value)
    batch = sizes.derive("quotient", query.shape[0], heads)
    query, key, value = (x.reshape((batch, heads, *x.shape[1:])) for x in (query, key, value))
    return Geometry(
        shape=(batch, heads, queries, key.shape[2]),
        axes=axes,
        traced=traced,
        operands=(query, *without_repeats(key, value)),
        output=product.result(View.by_head(None, (batch, heads, queries, value.shape[3]))),
        factor=first.factor * traced[0].factor * traced[1].factor,
    )


def without_repeats(key: View, value: View) -> tuple[View, View]:
    """Drop adjacent repeats of heads: operators share those. Tiled repeats stay, to be copied."""

    def repeats(view: View) -> int:
        size, stride = (merged(view.axes[1]) or (Factor(1, 1),))[-1]
        return size if stride == 0 and isinstance(size, int) else 1

    def without(view: View) -> View:
        batch, heads, *rest = view.shape
        split = view.reshape((batch, sizes.derive("quotient", heads, group), group, *rest))
        return split.with_axes(split.axes[:2] + split.axes[3:])

    group = math.gcd(repeats(key), repeats(value))
    return (key, value) if group == 1 else (without(key), without(value))


def _arranged(view: View, labels: str, groups: list[str], extent: dict[str, Size]) -> View:
    """`view` broadcast to `extent`, with one axis for each group of labels."""
    order = "".join(groups)
    full = view.with_axes(view.axes[labels.index(each)] if each in labels else () for each in order)
    axes = dict(
        zip(order, (full := full.expand(tuple(extent[each] for each in order))).axes, strict=True)
    )
    return full.with_axes(tuple(f for each in group for f in axes[each]) for group in groups)


def _query_and_key(
    first: Contraction, axes: ScoreAxes, query: View, key: View
) -> tuple[View, View]:
    """As [batch, rows, size] and [batch, rows, keys, size]."""
    query_labels, key_labels = first.labels[axes.query_side], first.labels[1 - axes.query_side]
    extent = dict(axes.extent)
    for each in first.summed:
        pair = query.shape[query_labels.index(each)], key.shape[key_labels.index(each)]
        extent[each] = sizes.derive("broadcast", *pair)
    return (
        _arranged(query, query_labels, [axes.batch, axes.rows, first.summed], extent),
        _arranged(key, key_labels, [axes.batch, axes.rows, axes.columns, first.summed], extent),
    )


class _SecondProduct:
    """Weights times values, checked to sum over the keys and over nothing else."""

    def __init__(self, product: Contraction, side: int, axes: ScoreAxes, facts: Facts) -> None:
        weights, own, node = axes.views[product.operands[side]], product.labels[side], product.node
        self._product = product
        self._value_labels = product.labels[1 - side]
        self._row_labels = "".join(each for each in own if each in product.result)
        self._summed = "".join(each for each in own if each not in product.result)
        self._columns = "".join(each for each in self._value_labels if each not in own)
        value_extent = dict(
            zip(self._value_labels, facts.shape(product.operands[1 - side]), strict=True)
        )
        self._extent = value_extent | dict(zip(own, weights.shape, strict=True))

        by_label = dict(zip(own, weights.axes, strict=True))
        if merged(f for each in self._summed for f in by_label[each]) != axes.key_axis:
            reason = f"{label(node)} sums over another axis than the Softmax normalises."
            raise NotAttention(node, reason)
        needed = dict(zip(product.result, facts.shape(node.outputs[0]), strict=True))
        if kind(node) == "Einsum":
            for each in self._summed:
                needed[each] = sizes.derive("broadcast", self._extent[each], value_extent[each])
        if product.factor != 1 or any(self._extent[each] != size for each, size in needed.items()):
            raise Refusal(node, f"{label(node)} may scale or broadcast the weights.")
        # The weights without their key axis, as a view of the scores' rows.
        rows = (
            tuple(
                Factor(size, sizes.derive("quotient", stride, axes.keys))
                for size, stride in by_label[each]
            )
            for each in self._row_labels
        )
        self.rows = View(None, (), tuple(rows))

    def value(self, view: View) -> View:
        """As [*rows, keys, size]."""
        groups = [*self._row_labels, self._summed, self._columns]
        return _arranged(view, self._value_labels, groups, self._extent)

    def result(self, output: View) -> View:
        labels = self._row_labels + self._columns
        view = self.rows.apply(output, trailing=1).reshape(
            tuple(map(self._extent.__getitem__, labels))
        )
        if view.base is not None:
            raise Refusal(self._product.node, "The layout of its result is unproven.")
        return view.transpose([labels.index(each) for each in self._product.result])


def _query_count(rows: Size, shapes: list[Shape]) -> Size:
    """Exporters may fold heads into the rows of a product; another shape then shows fewer."""
    softmax, weight_rows = shapes
    for count in (*softmax[-2:-1], *weight_rows[-1:]):
        if count != 1 and sizes.divide_exactly(rows, count) is not None:
            rows = count
    return rows


def _per_query_group(
    query: View, key: View, value: View, queries: Size, node: ir.Node
) -> tuple[View, View, View]:
    """Each as [groups, length, size], where a group is `queries` rows that share their keys."""
    groups = sizes.derive("quotient", sizes.product(query.shape[:2]), queries)

    def shared(view: View) -> View:
        view = view.reshape((groups, queries, *view.shape[2:]))
        if view.varies_along(1):
            raise NotAttention(node, "Its values differ from query to query.")
        return view.with_axes((view.axes[0], *view.axes[2:]))

    return query.reshape((groups, queries, query.shape[2])), shared(key), shared(value)


def _head_count(shapes: list[Shape], query: View, key: View, value: View) -> int:
    """Any divisor of the groups is right; the one that the model meant needs the fewest copies."""
    groups = query.shape[0]
    is_shared = bool(key.axes[0]) and key.axes[0][-1].stride == 0
    candidates: list[Size] = []
    for shape in sorted(shapes, key=len, reverse=True):
        if len(shape) > 3 and sizes.product(shape[:-2]) == groups:
            candidates += [shape[-4] * shape[-3]] if is_shared and len(shape) > 4 else []
            candidates.append(shape[-3])
    for view in (query, key, value):
        factors = merged(view.axes[0])
        if len(factors) > 1:
            candidates.append(factors[-1].size)
        elif factors and factors[0].stride == view.shape[2] and view.shape[1] != 1:
            candidates.append(math.gcd(*sizes.terms(groups).values()))  # The length comes first.
    static = (each for each in candidates if isinstance(each, int))
    heads = next((each for each in static if sizes.is_multiple(groups, each)), 1)
    return max(each for each in range(1, min(heads, MOST_HEADS) + 1) if heads % each == 0)
