"""What the conversion needs measured, and the limits that it holds the measurements against."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.queries import kind, operand, produced_by
from onnx_sdpa_fuse.graph.tensors import chunks_of, stored_tensor
from onnx_sdpa_fuse.precisions import HALF

LARGEST = HALF.largest
# A value gets 16 bits only if it could grow this many times without overflow.
MARGIN = 8
# Below this, float16 has too few digits left even for a tensor's largest element.
SMALLEST = 2.0**-12
# Hides a key, and leaves room to add scores and a second mask.
FILL = -30000.0


class Extremes(NamedTuple):
    """How far a value reaches above 0, and below."""

    above: float
    below: float

    @property
    def magnitude(self) -> float:
        return max(self)


class TrialResult(NamedTuple):
    """The verdict on a converted model, after all the passes."""

    provider: str
    problem: str | None  # None if it has passed.
    error: float = 0.0  # The largest, as a share of an output's largest value.
    cosine: float = 1.0  # The lowest.
    pinned_choices: tuple[str, ...] = ()


class Calibration(Protocol):
    """Runs of the float32 model."""

    inputs: tuple[str, ...]

    def of(self, model: ir.Model) -> Mapping[ir.Value, Extremes]:
        """Return the extremes of the values that a run has reached."""

    def inside(self, model: ir.Model) -> Mapping[ir.Value, Sequence[Extremes]]:
        """Return, for the result of each MoE node, the extremes of the values within that."""


class Magnitudes:
    """The extremes of computed values as measured, and of stored ones as read."""

    def __init__(
        self,
        measured: Mapping[ir.Value, Extremes],
        inside: Mapping[ir.Value, Sequence[Extremes]],
    ) -> None:
        self._known, self._inside = dict(measured), inside

    def inside(self, node: ir.Node) -> list[float] | None:
        """Return those of the values that a fused node stores on its way; None if not known."""
        if kind(node) not in (operators.MOE, operators.QUANTISED_MOE):
            return []
        return [each.magnitude for each in self._inside.get(node.outputs[0], ())] or None

    def extremes(self, value: ir.Value) -> Extremes | None:
        while value not in self._known and (node := produced_by(value, *operators.REARRANGING)):
            value = operand(node)
        if value not in self._known and (tensor := stored_tensor(value)) is not None:
            pairs = [(x.max(initial=0), -x.min(initial=0)) for x in chunks_of(tensor)]
            self._known[value] = Extremes(*np.max([(0, 0), *pairs], axis=0).tolist())
        return self._known.get(value)

    def of(self, value: ir.Value) -> float | None:
        found = self.extremes(value)
        return None if found is None else found.magnitude

    def is_too_large(self, value: ir.Value) -> bool:
        return not (self.of(value) or 0) <= LARGEST / MARGIN

    def is_too_small(self, value: ir.Value) -> bool:
        return 0 < (self.of(value) or 0) < SMALLEST
