"""Whether two sets of outputs are equal within rounding."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnx_sdpa_fuse.graph.tensors import Array

# Values from this size on, which stand this far above all others, are a mask's fill.
_SMALLEST_FILL, _FILL_GAP = 100, 30


class Agreement(NamedTuple):
    error: float
    cosine: float
    elements: int  # How many were compared.

    def worse(self, other: "Agreement") -> "Agreement":
        error, cosine = max(self.error, other.error), min(self.cosine, other.cosine)
        return Agreement(error, cosine, self.elements + other.elements)


NOTHING_COMPARED = Agreement(0.0, 1.0, 0)
_EQUAL, _DIFFERENT = Agreement(0.0, 1.0, 1), Agreement(math.inf, 0.0, 1)


@dataclass(frozen=True)
class Comparison:
    # [batch, keys], False at padding. Given where the promise does not cover padded positions.
    real_tokens: Array | None = None
    # Whether an output without a token axis may come from a padded first token.
    doubts_pooling: bool = False

    def of_outputs(
        self, expected: Mapping[str, Any], actual: Mapping[str, Any]
    ) -> dict[str, Agreement]:
        return {name: self.of(want, actual.get(name)) for name, want in expected.items()}

    def of(self, expected: Any, actual: Any) -> Agreement:
        if (
            isinstance(expected, dict)
            and isinstance(actual, dict)
            and list(expected) == list(actual)
        ):
            return self.of(*(np.array(list(each.values())) for each in (expected, actual)))
        if isinstance(expected, list):
            if not isinstance(actual, list) or len(actual) != len(expected):
                return _DIFFERENT
            return functools.reduce(Agreement.worse, map(self.of, expected, actual), _EQUAL)
        if not isinstance(expected, np.ndarray) or expected.dtype.kind != "f":
            return _EQUAL if np.array_equal(expected, actual) else _DIFFERENT
        is_alike = isinstance(actual, np.ndarray) and actual.dtype.kind == "f"
        return self._of_floats(expected, actual) if is_alike else _DIFFERENT

    def _of_floats(self, expected: Array, actual: Array) -> Agreement:
        defined = np.isfinite(expected)
        if actual.shape != expected.shape or not np.isfinite(actual[defined]).all():
            return _DIFFERENT
        compared = defined & self._counts(expected.shape)
        want, got = (each[compared].astype(np.float64) for each in (expected, actual))
        if not want.size:
            return NOTHING_COMPARED
        magnitudes = np.abs(want)
        scale = _largest_below_fills(magnitudes)
        error = (np.abs(want - got) / np.maximum(magnitudes, scale or 1)).max()
        return Agreement(
            float(error), _cosine(*(x[magnitudes <= scale] for x in (want, got))), want.size
        )

    def _counts(self, shape: tuple[int, ...]) -> Array:
        """Which elements of an output of `shape` belong to real tokens."""
        tokens = self.real_tokens
        if tokens is None or not shape:
            return np.array(True)
        batch, keys = tokens.shape
        if len(shape) == 2 and shape[0] > batch and shape[0] % batch == 0:
            by_token = (batch, shape[0] // batch, 1)
            return np.broadcast_to(self._counts(by_token), by_token).reshape(-1, 1)
        axis = 2 if len(shape) == 4 else 1
        if shape[0] != batch:
            return np.array(True)
        if shape == tokens.shape or (len(shape) > 2 and shape[axis] <= keys):
            others = [each for each in range(1, len(shape)) if each != axis]
            return np.expand_dims(tokens[:, keys - shape[axis] :], others)
        rows = tokens[:, 0] if self.doubts_pooling else tokens.any(axis=1)
        return rows.reshape(batch, *[1] * (len(shape) - 1))


def _largest_below_fills(magnitudes: Array) -> float:
    """Logits masked by -10,000 must not make the errors of the others look small."""
    if magnitudes.max() < _SMALLEST_FILL:
        return float(magnitudes.max())
    levels = np.unique(magnitudes[magnitudes > 0])
    is_gap = (levels[1:] >= _SMALLEST_FILL) & (levels[1:] > _FILL_GAP * levels[:-1])
    return float(levels[np.argmax(is_gap)] if is_gap.any() else levels[-1])


def _cosine(first: Array, second: Array) -> float:
    lengths = float(np.linalg.norm(first) * np.linalg.norm(second))
    return min(1.0, float(first @ second) / lengths) if lengths else float((first == second).all())
