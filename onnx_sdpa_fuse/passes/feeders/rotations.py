"""Recognise a rotary embedding by what it does to each channel, however it is spelled."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Tensor
from onnx_sdpa_fuse.facts.channels import ChannelOrigin, ChannelTracer
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.idioms import Idiom, Pattern
from onnx_sdpa_fuse.graph.queries import data_sources, kind, operands, produced_by, producers
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.rewriting.rules import Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import Axis, Factor, View, merged

_ENDS = ("Add", "Sub", "Concat", *operators.CASTS)


@Idiom
def _sum(op: Pattern, x: Pattern, cos: Pattern, y: Pattern, sin: Pattern) -> Pattern:
    return x * cos + y * sin


@Idiom
def _difference(op: Pattern, x: Pattern, cos: Pattern, y: Pattern, sin: Pattern) -> Pattern:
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
    # How many tokens stand before and after those that the tables turn.
    unturned: tuple[Size, Size] = (0, 0)


class _Term(NamedTuple):
    """A channel of the input, times one of a table."""

    source: ChannelOrigin
    table: Tensor  # With its channels on one axis.
    channel: int
    factor: ChannelOrigin  # With the sign of the whole term.
    is_plain: bool  # Whether that is the sign of the table's own channel.


def rotation_behind(view: View, site: Site) -> Rotation | None:
    """Return None if nothing like a rotation gives `view`, and raise if one nearly does."""
    facts, result, size = site.facts, view.base, view.shape[3]
    has_repeats = any(each.stride == 0 for each in view.factors)
    if has_repeats or merged(view.axes[3]) != (Factor(size, 1),):
        return None
    if not (isinstance(result, ir.Value) and _has_sum_of_products(result)):
        return None
    shape = view.base_shape
    rows = next((at for at in range(len(shape))[::-1] if sizes.product(shape[at:]) == size), None)
    if rows is None:
        raise UnprovenError("the heads are cut out after it")
    origins = list(ChannelTracer(facts, whole=size).of(result, len(shape) - rows).flat)
    sums = dict.fromkeys(origin.base for origin in origins)
    readings = ([*_readings(each, rows, size, site), None] for each in itertools.islice(sums, 3))
    errors = []
    for reading in itertools.product(*readings):
        try:
            return _as_rotation(view, rows, origins, dict(zip(sums, reading, strict=False)), facts)
        except UnprovenError as error:
            errors.append(error)
    raise errors[0]


def _has_sum_of_products(value: ir.Value) -> bool:
    if not produced_by(value, *_ENDS):
        return False
    passed = operators.COPYING | operators.CASTS
    sums = producers(walk([value], lambda each: data_sources(each, passed)))
    return any(
        kind(node) in ("Add", "Sub") and all(produced_by(each, "Mul") for each in operands(node))
        for node in sums
    )


def _readings(total: ir.Value, rows: int, size: Size, site: Site) -> Iterator[list[list[_Term]]]:
    """Yield each way to read `total` as two products: the terms of each of its channels."""
    facts, axes = site.facts, site.facts.rank(total) - rows
    sources = ChannelTracer(facts, whole=size)
    for idiom, sign in ((_sum, 1), (_difference, -1)):
        for parts in idiom.matches(site.analyses.model, total):
            with contextlib.suppress(UnprovenError):  # Most orders of the factors are wrong.
                x, y = (sources.of(parts[name], axes).flat[0] for name in ("x", "y"))
                if x.base is not y.base:
                    continue
                first = _terms(parts["x"], parts["cos"], 1, axes, size, facts)
                second = _terms(parts["y"], parts["sin"], sign, axes, size, facts)
                if len(first) == len(second) == sizes.product(facts.shape(total)[rows:]):
                    yield [list(pair) for pair in zip(first, second, strict=True)]


def _terms(
    x: ir.Value, table: ir.Value, sign: int, axes: int, size: Size, facts: Facts
) -> list[_Term]:
    sources = ChannelTracer(facts, whole=size).of(x, axes)
    factors = ChannelTracer(facts, is_table=True).of(table, axes)
    if sources.shape != factors.shape or facts.rank(x) < max(axes, facts.rank(table)):
        raise UnprovenError("a factor is broadcast over the channels")
    rows = facts.shape(table)[: max(0, facts.rank(table) - axes)]
    flat = Tensor(facts.view(table).reshape((*rows, factors.size)), facts.dtype(table) or FLOAT)
    terms = []
    for channel, (origin, factor) in enumerate(zip(sources.flat, factors.flat, strict=True)):
        is_plain = origin.sign == sign
        source = ChannelOrigin(origin.base, origin.channel)
        terms.append(_Term(source, flat, channel, factor if is_plain else -factor, is_plain))
    return terms


def _as_rotation(
    view: View,
    rows: int,
    origins: list[ChannelOrigin],
    terms: dict[ir.Value, list[list[_Term]] | None],
    facts: Facts,
) -> Rotation:
    turned = [
        {term.source: term for term in found[origin.channel]}
        for origin in itertools.takewhile(
            lambda origin: terms.get(origin.base) and origin.sign > 0, origins
        )
        if (found := terms[origin.base])
    ]
    if not turned or len(turned) % 2:
        raise UnprovenError("no pairs are turned")
    source, half = next(iter(turned[0])).base, len(turned) // 2
    shape, own = facts.shape(source), [ChannelOrigin(source, at) for at in range(len(origins))]
    if sizes.product(shape[rows:]) != len(origins) or origins[len(turned) :] != own[len(turned) :]:
        raise UnprovenError("the other channels do not pass through")
    is_interleaved = own[half] not in turned[0]
    pairs = [(2 * at, 2 * at + 1) if is_interleaved else (at, at + half) for at in range(half)]
    angles = [_angle(turned[low], turned[high], own[low], own[high]) for low, high in pairs]
    whole = (*view.base_shape[:rows], len(origins))
    traced = trace(source, facts, cuts="useful")
    return Rotation(
        view,
        view.apply(traced.view.reshape((*shape[:rows], len(origins))).expand(whole)),
        traced.dtype,
        is_interleaved,
        tuple(_table(each, view, rows) for each in zip(*angles, strict=True)),
        traced.passed,
    )


def _angle(
    low: dict[ChannelOrigin, _Term],
    high: dict[ChannelOrigin, _Term],
    x: ChannelOrigin,
    y: ChannelOrigin,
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
