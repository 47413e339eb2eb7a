"""Whether two sets of outputs are equal within rounding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_sdpa_fuse.graph.tensors import Array

# The largest error, as a share of an output's largest value (or of 1), by the model's precision.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


@dataclass(frozen=True)
class Comparison:
    tolerance: float
    # Set for 16-bit models: [batch, keys], False at padding, whose rows may have no visible key.
    real_tokens: Array | None = None

    def errors(self, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> dict[str, float]:
        return {name: self.error(want, actual.get(name)) for name, want in expected.items()}

    def error(self, expected: Any, actual: Any) -> float:
        if isinstance(expected, list):
            is_alike = isinstance(actual, list) and len(actual) == len(expected)
            return max(map(self.error, expected, actual), default=0.0) if is_alike else np.inf
        if not isinstance(expected, np.ndarray) or expected.dtype.kind not in "fiub":
            return 0.0 if np.array_equal(expected, actual) else np.inf
        if not isinstance(actual, np.ndarray) or (actual.shape, actual.dtype) != (
            expected.shape,
            expected.dtype,
        ):
            return np.inf
        if expected.dtype.kind != "f":
            return 0.0 if np.array_equal(expected, actual) else np.inf
        defined = np.isfinite(expected)
        if not np.isfinite(actual[defined]).all():
            return np.inf
        compared = defined & self._counts(expected.shape)
        want, got = (each[compared].astype(np.float32) for each in (expected, actual))
        return float(np.abs(want - got).max(initial=0) / np.abs(want).max(initial=1))

    def _counts(self, shape: tuple[int, ...]) -> Array:
        """Which elements of an output of `shape` belong to real tokens."""
        tokens = self.real_tokens
        if tokens is None or len(shape) < 2:
            return np.array(True)
        batch, keys = tokens.shape
        if len(shape) == 2 and shape[0] > batch and shape[0] % batch == 0:
            by_token = (batch, shape[0] // batch, 1)
            return np.broadcast_to(self._counts(by_token), by_token).reshape(-1, 1)
        axis = 2 if len(shape) == 4 else 1
        if len(shape) < 3 or shape[0] != batch or shape[axis] > keys:
            return np.array(True)
        others = [each for each in range(1, len(shape)) if each != axis]
        return np.expand_dims(tokens[:, keys - shape[axis] :], others)
