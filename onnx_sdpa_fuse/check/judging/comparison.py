"""Whether two outputs are equal within rounding."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnx_sdpa_fuse.graph.tensors import Array

# Values from this size on, which stand this far above all others, are a mask's fill.
_SMALLEST_FILL, _FILL_GAP = 100, 30
# Gives, for the shape of an output, which of its elements may be those of real tokens.
Readings: TypeAlias = Callable[[tuple[int, ...]], Sequence[Array]]


class Agreement(NamedTuple):
    error: float
    cosine: float
    elements: int  # How many were compared.
    undefined: int = 0  # How many were not, as the original gives NaN there.

    def worse(self, other: "Agreement") -> "Agreement":
        return Agreement(
            max(self.error, other.error),
            min(self.cosine, other.cosine),
            self.elements + other.elements,
            self.undefined + other.undefined,
        )


NOTHING_COMPARED = Agreement(0.0, 1.0, 0)
_DIFFERENT = Agreement(math.inf, 0.0, 1)


def compare(expected: Any, actual: Any, readings: Readings = lambda shape: ()) -> Agreement:
    """Compare every element, or with `readings` those of real tokens."""
    if isinstance(expected, dict) and isinstance(actual, dict) and list(expected) == list(actual):
        return compare(np.array(list(expected.values())), np.array(list(actual.values())))
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        parts = (compare(want, got, readings) for want, got in zip(expected, actual, strict=True))
        return functools.reduce(Agreement.worse, parts, NOTHING_COMPARED)
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        return NOTHING_COMPARED if expected is None and actual is None else _DIFFERENT
    if actual.shape != expected.shape:
        return _DIFFERENT
    if expected.dtype.kind == actual.dtype.kind == "f":
        return _of_floats(expected, actual, readings(expected.shape))
    differs = np.asarray(expected != actual)
    real = _best(readings(expected.shape), differs)
    if actual.dtype != expected.dtype or differs[real].any():
        return _DIFFERENT
    return Agreement(0.0, 1.0, int(real.sum()))


def _best(readings: Sequence[Array], distances: Array) -> Array:
    """Return the reading under which the outputs are closest."""
    if len(readings) < 2:
        return readings[0] if readings else np.ones(distances.shape, bool)
    return min(readings, key=lambda each: distances.max(where=each, initial=0))


def _of_floats(expected: Array, actual: Array, readings: Sequence[Array]) -> Agreement:
    wide = np.promote_types(expected.dtype, np.float32)
    expected, actual = (each.astype(wide, copy=False) for each in (expected, actual))
    if len(readings) < 2 and (plain := _of_moderate_floats(expected, actual, readings)):
        return plain
    finite = np.isfinite(expected)
    if (finite & ~np.isfinite(actual)).any():  # Also at padding.
        return _DIFFERENT
    with np.errstate(invalid="ignore", over="ignore"):
        distances = np.asarray(np.abs(expected - actual))
    undefined = np.isnan(expected)
    distances[undefined | (expected == actual)] = 0
    real = _best(readings, distances)
    if distances[real & ~finite].any():  # An infinity, such as a masked logit, must stay.
        return _DIFFERENT
    skipped = int(np.count_nonzero(real & undefined))
    want, got, distances = _where(real & finite, expected, actual, distances)
    magnitudes = np.abs(want)
    scale = _largest_below_fills(want, magnitudes)
    error = (distances / np.maximum(magnitudes, scale or 1)).max(initial=0)
    cosine = _cosine(*_where(magnitudes <= scale, want, got))
    return Agreement(float(error), cosine, int(np.count_nonzero(real)) - skipped, skipped)


def _of_moderate_floats(
    expected: Array, actual: Array, readings: Sequence[Array]
) -> Agreement | None:
    """The usual case takes far fewer passes: every number is finite, and too small for a fill."""
    for each in (expected, actual):
        if not -_SMALLEST_FILL < each.min(initial=0) <= each.max(initial=0) < _SMALLEST_FILL:
            return None
    want, got = _where(readings[0] if readings else np.ones((), bool), expected, actual)
    scale = max(want.max(initial=0), -want.min(initial=0))
    distances = want - got
    error = np.abs(distances, out=distances).max(initial=0) / (scale or 1)
    return Agreement(float(error), _cosine(want, got), want.size)


def _where(is_kept: Array, *arrays: Array) -> list[Array]:
    """Return the kept elements as vectors. Logits are large, so nothing is copied without need."""
    return [each.ravel() for each in arrays] if is_kept.all() else [e[is_kept] for e in arrays]


def _largest_below_fills(values: Array, magnitudes: Array) -> float:
    """Logits masked by -10,000 must not make the errors of the others look small."""
    lowest = values.min(initial=0)
    if lowest <= -_SMALLEST_FILL and np.count_nonzero(values == lowest) > 1:
        magnitudes = magnitudes[values != lowest]
    if (largest := float(magnitudes.max(initial=0))) < _SMALLEST_FILL:
        return largest
    small = float((magnitudes * (magnitudes < _SMALLEST_FILL)).max())
    if largest <= _FILL_GAP * small:
        return largest
    levels = np.unique(magnitudes[(magnitudes >= small) & (magnitudes > 0)]).astype(np.float64)
    is_gap = levels[1:] > _FILL_GAP * levels[:-1]
    return float(levels[np.argmax(is_gap)]) if is_gap.any() else largest


def _cosine(first: Array, second: Array) -> float:
    pairs = (first, second), (first, first), (second, second)
    both, *squares = (float(np.einsum("i,i", *each, dtype=np.float64)) for each in pairs)
    lengths = math.sqrt(math.prod(squares))
    return min(1.0, both / lengths) if lengths else float((first == second).all())
