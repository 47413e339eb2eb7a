"""Recognise a rotary embedding by what it does to each channel, however it is spelled."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Tensor
from onnx_sdpa_fuse.facts.lanes import Lane, Lanes
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.idioms import Drawing, Idiom
from onnx_sdpa_fuse.graph.queries import produced_by
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.passes.rules import Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import Axis, Factor, View, merged

_ENDS = ("Add", "Sub", "Concat", *traits.CASTS)


@Idiom
def _sum(op: Drawing, x: Drawing, cos: Drawing, y: Drawing, sin: Drawing) -> Drawing:
    return x * cos + y * sin


@Idiom
def _difference(op: Drawing, x: Drawing, cos: Drawing, y: Drawing, sin: Drawing) -> Drawing:
    return x * cos - y * sin


class Table(NamedTuple):
    view: View  # [batch, length, channels]
    dtype: ir.DataType
    channels: tuple[int, ...]  # One for each pair that is turned.


@dataclass(frozen=True)
class Rotation:
    """The operand `view` is `source` with its first channels turned."""

    view: View  # [batch, heads, length, size], as is the source.
    source: View
    dtype: ir.DataType  # Of the source.
    is_interleaved: bool  # Whether the pairs are neighbours, rather than half the channels apart.
    tables: tuple[Table, ...]  # Cosine and sine.
    passed: tuple[ir.Value, ...] = field(compare=False)


class _Term(NamedTuple):
    """A channel of the input, times one of a table."""

    source: Lane
    table: Tensor  # With its channels on one axis.
    channel: int
    factor: Lane  # With the sign of the whole term.
    is_plain: bool  # Whether that is the sign of the table's own channel.


def rotation_behind(view: View, site: Site) -> Rotation:
    facts, result, size = site.facts, view.base, view.shape[3]
    is_whole = all(each.stride != 0 for each in view.factors) and merged(view.axes[3]) == (
        (size, 1),
    )
    if not (isinstance(result, ir.Value) and is_whole and produced_by(result, *_ENDS)):
        raise UnprovenError("no rotation ends there")
    shape = view.base_shape
    rows = next((at for at in range(len(shape))[::-1] if sizes.product(shape[at:]) == size), None)
    if rows is None:
        raise UnprovenError("the heads are cut out after it")
    lanes = list(Lanes(facts, whole=size).of(result, len(shape) - rows).flat)
    sums = dict.fromkeys(lane.base for lane in lanes)
    readings = ([*_readings(each, rows, size, site), None] for each in itertools.islice(sums, 3))
    for reading in itertools.product(*readings):
        terms = dict(zip(sums, reading, strict=False))
        with contextlib.suppress(UnprovenError):
            return _as_rotation(view, rows, lanes, terms, facts)
    raise UnprovenError("it is no rotation of pairs of channels")


def _readings(total: ir.Value, rows: int, size: Size, site: Site) -> Iterator[list[list[_Term]]]:
    """Each way to read `total` as two products: the terms of each of its channels."""
    facts, axes = site.facts, site.facts.rank(total) - rows
    for idiom, sign in ((_sum, 1), (_difference, -1)):
        for parts in idiom.matches(site.survey.model, total):
            with contextlib.suppress(UnprovenError):
                first = _terms(parts["x"], parts["cos"], 1, axes, size, facts)
                second = _terms(parts["y"], parts["sin"], sign, axes, size, facts)
                is_whole = len(first) == len(second) == sizes.product(facts.shape(total)[rows:])
                if is_whole and first[0].source.base is second[0].source.base:
                    yield [list(pair) for pair in zip(first, second, strict=True)]


def _terms(
    x: ir.Value, table: ir.Value, sign: int, axes: int, size: Size, facts: Facts
) -> list[_Term]:
    sources = Lanes(facts, whole=size).of(x, axes)
    factors = Lanes(facts, is_table=True).of(table, axes)
    if sources.shape != factors.shape or facts.rank(x) < max(axes, facts.rank(table)):
        raise UnprovenError("a factor is broadcast over the channels")
    rows = facts.shape(table)[: max(0, facts.rank(table) - axes)]
    flat = Tensor(facts.view(table).reshape((*rows, factors.size)), facts.dtype(table) or FLOAT)
    return [
        _Term(Lane(lane.base, lane.channel), flat, at, factor if is_plain else -factor, is_plain)
        for at, (lane, factor) in enumerate(zip(sources.flat, factors.flat, strict=True))
        for is_plain in [lane.sign == sign]
    ]


def _as_rotation(
    view: View,
    rows: int,
    lanes: list[Lane],
    terms: dict[ir.Value, list[list[_Term]] | None],
    facts: Facts,
) -> Rotation:
    turned = [
        {term.source: term for term in found[lane.channel]}
        for lane in itertools.takewhile(lambda lane: terms.get(lane.base) and lane.sign > 0, lanes)
        if (found := terms[lane.base])
    ]
    if not turned or len(turned) % 2:
        raise UnprovenError("no pairs are turned")
    source, half = next(iter(turned[0])).base, len(turned) // 2
    shape, own = facts.shape(source), [Lane(source, at) for at in range(len(lanes))]
    if sizes.product(shape[rows:]) != len(lanes) or lanes[len(turned) :] != own[len(turned) :]:
        raise UnprovenError("the other channels do not pass through")
    is_interleaved = own[half] not in turned[0]
    pairs = [(2 * at, 2 * at + 1) if is_interleaved else (at, at + half) for at in range(half)]
    angles = [_angle(turned[low], turned[high], own[low], own[high]) for low, high in pairs]
    whole = (*view.base_shape[:rows], len(lanes))
    traced = trace(source, facts, cuts="useful")
    return Rotation(
        view,
        view.apply(traced.view.reshape((*shape[:rows], len(lanes))).expand(whole)),
        traced.dtype,
        is_interleaved,
        tuple(_table(each, view, rows) for each in zip(*angles, strict=True)),
        traced.passed,
    )


def _angle(
    low: dict[Lane, _Term], high: dict[Lane, _Term], x: Lane, y: Lane
) -> tuple[_Term, _Term]:
    """Cosine and sine, if the two channels are `x cos - y sin` and `y cos + x sin`."""
    if not low.keys() == high.keys() == {x, y}:
        raise UnprovenError("other channels are paired")
    cos, sin = high[y], high[x]
    if (low[x].factor, -low[y].factor) != (cos.factor, sin.factor):
        raise UnprovenError("the two channels of a pair have different angles")
    if not (cos.is_plain and sin.is_plain):
        raise UnprovenError("the pair is turned backwards")
    return cos, sin


def _table(terms: Sequence[_Term], view: View, rows: int) -> Table:
    table = terms[0].table
    if any(term.table != table for term in terms):
        raise UnprovenError("the angles come from several tables")
    tokens = dataclasses.replace(
        view, axes=tuple(_per_row(axis, view.shape[3]) for axis in view.axes[:3])
    )
    whole = tokens.apply(
        table.view.expand((*view.base_shape[:rows], table.view.shape[-1])), trailing=1
    )
    if whole.varies_along(1):
        raise UnprovenError("its angles differ from head to head")
    by_token = whole.with_axes(whole.axes[:1] + whole.axes[2:])
    return Table(by_token, table.dtype, tuple(each.channel for each in terms))


def _per_row(axis: Axis, size: Size) -> Axis:
    return tuple(Factor(each.size, sizes.derive("quotient", each.stride, size)) for each in axis)
