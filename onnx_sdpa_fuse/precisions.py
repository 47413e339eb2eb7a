"""The float types in which models are rewritten, each with what follows from its bits."""

from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class Precision:
    dtype: ir.DataType
    # Kernels mistake a mask below this for minus infinity. It leaves room to add the scores.
    mask_floor: float
    # How far the rounding of a few factors can move a scale, in units of the type's epsilon.
    scale_tolerance: float
    # How far a rounded constant of a formula may be off, as a share of its value.
    formula_tolerance: float
    # The largest error that a check accepts, as a share of an output's largest value.
    check_tolerance: float

    @property
    def name(self) -> str:
        return self.dtype.numpy().name

    @property
    def largest(self) -> float:
        return float(self.dtype.max)

    @property
    def is_narrow(self) -> bool:
        """Whether it has fewer digits than float32."""
        return self.dtype.bitwidth < 32

    @property
    def has_short_range(self) -> bool:
        """Whether ordinary values can overflow it, and no mask is low enough to wipe out scores."""
        return self.largest < 1e30


SINGLE = Precision(ir.DataType.FLOAT, -2e29, 4.0, 1e-5, 1e-3)
HALF = Precision(ir.DataType.FLOAT16, -6e4, 1.5, 2e-3, 2e-2)
BRAIN = Precision(ir.DataType.BFLOAT16, -2e29, 1.0, 1.6e-2, 1e-1)

# By type, the finest first.
PRECISIONS: dict[ir.DataType | None, Precision] = {e.dtype: e for e in (SINGLE, HALF, BRAIN)}
NARROW_TYPES = frozenset(each.dtype for each in PRECISIONS.values() if each.is_narrow)
SHORT_TYPES = frozenset(each.dtype for each in PRECISIONS.values() if each.has_short_range)
