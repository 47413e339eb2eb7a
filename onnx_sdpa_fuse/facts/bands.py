"""Prove that the cases of a bias are a causal triangle, a window or nothing at all."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from onnx_sdpa_fuse.facts.bias import HIDING, Band, TwoSidedWindow
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.cases import Case, Cases, Leaf
from onnx_sdpa_fuse.symbolic.indices import mentions
from onnx_sdpa_fuse.symbolic.sizes import Polynomial, Shape, Size

_Bounds: TypeAlias = list[list[Size]]


class _Region(NamedTuple):
    """Bounds on key - query that all hold in one case. Other conditions only shrink it."""

    lower: list[Size]
    upper: list[Size]
    leaf: Leaf

    def is_at_most(self, limit: Size) -> bool:
        return any(sizes.at_most(bound, limit) for bound in self.upper)

    def is_at_least(self, limit: Size) -> bool:
        return any(sizes.at_most(limit, bound) for bound in self.lower)


def hides(leaf: Leaf, level: float = HIDING) -> bool:
    """Whether `leaf` is meant to hide its key, or does so at a block's own `level`."""
    return isinstance(leaf, int | float) and leaf <= level


def find_band(found: Cases, index: Shape, shape: Shape) -> Band | TwoSidedWindow | None:
    """The band that `found` equals. Each row has a visible key unless the offset is negative."""
    queries, keys = shape[2:]
    bounds = functools.cache(functools.partial(_bounds, index))  # Cases share their questions.
    regions = [_region(case, bounds, shape) for case in found]
    regions = [each for each in regions if not any(each.is_at_most(low - 1) for low in each.lower)]
    if all(region.leaf == 0 for region in regions):
        return Band()
    offset = keys - queries
    widths = {offset - low + 1 for each in regions if each.leaf == 0 for low in each.lower}
    windows = sorted(width for width in widths if isinstance(width, int) and width > 0)
    for band in (Band(offset), *(Band(offset, window) for window in windows), Band(0)):
        if all(_agrees(each, band) for each in regions):
            return band
    return _reach(regions) if queries == keys else None


def _reach(regions: list[_Region]) -> TwoSidedWindow | None:
    visible = [each for each in regions if each.leaf == 0]
    befores = {-low for each in visible for low in each.lower if isinstance(low, int) and low <= 0}
    afters = {high for each in visible for high in each.upper if isinstance(high, int) and high > 0}
    for before, after in itertools.product(sorted(befores), sorted(afters)):
        if all(_agrees(each, Band(after, before + after + 1)) for each in regions):
            return TwoSidedWindow(before, after)
    return None


def _region(case: Case, bounds: Callable[[Size], _Bounds], shape: Shape) -> _Region:
    region = _Region([1 - shape[2]], [shape[3] - 1], case.leaf)
    for question, answer in case.answers.items():
        if isinstance(question, Polynomial):
            lower, upper = bounds(question if answer else -question - 1)
            region.lower.extend(lower)
            region.upper.extend(upper)
    return region


def _bounds(index: Shape, not_negative: Size) -> _Bounds:
    """Return the lower and the upper bound on key - query that follow, if they are of any use.

    One that names the query may be: a key within the past is at most `past - 1 - query` ahead.
    """
    batch, head, query, key = index
    return [
        [] if any(mentions((bound,), position) for position in (batch, head, key)) else [bound]
        for bound in (key - query - not_negative, key - query + not_negative)
    ]


def _agrees(region: _Region, band: Band) -> bool:
    assert band.offset is not None
    oldest = None if band.window is None else band.offset - band.window + 1
    if region.leaf == 0:
        return region.is_at_most(band.offset) and (oldest is None or region.is_at_least(oldest))
    is_outside = region.is_at_least(band.offset + 1) or (
        oldest is not None and region.is_at_most(oldest - 1)
    )
    return hides(region.leaf) and is_outside
