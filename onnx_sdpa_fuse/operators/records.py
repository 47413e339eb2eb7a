"""The fields of an operator's record."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir


class Release(NamedTuple):
    """A version of onnxruntime."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @staticmethod
    def parse(version: str) -> "Release":
        major, minor, *_ = version.split(".")
        return Release(int(major), int(minor))


OLDEST = Release(1, 18)


class Family(enum.Enum):
    """What kind of thing an operator does."""

    IDENTITY = enum.auto()
    CAST = enum.auto()
    RESHAPE = enum.auto()  # Keeps the elements in their order.
    TRANSPOSE = enum.auto()
    CUT = enum.auto()  # Keeps a part of its data.
    COPY = enum.auto()  # Copies elements in any other way.
    POINTWISE = enum.auto()
    BROADCASTING = enum.auto()
    COMPARISON = enum.auto()
    REDUCTION = enum.auto()
    CONTRACTION = enum.auto()  # A matrix product of floats.
    QUANTISED_PRODUCT = enum.auto()
    CONVOLUTION = enum.auto()
    SOFTMAX = enum.auto()
    NORM = enum.auto()
    SKIP_NORM = enum.auto()  # A norm of the sum of two inputs.
    ROTARY = enum.auto()
    ATTENTION = enum.auto()
    RECURRENCE = enum.auto()  # Mixes earlier tokens into later ones, through a state of fixed size.
    RANDOM = enum.auto()
    CONTROL_FLOW = enum.auto()
    OTHER = enum.auto()


class Axes(enum.Enum):
    """The axes along which an operator keeps elements apart. `facts/axes.py` applies this."""

    UNKNOWN = enum.auto()
    BROADCAST = enum.auto()  # All axes of all inputs, aligned at the last one.
    ALL = enum.auto()  # All axes of its data.
    ALL_BUT_LAST = enum.auto()
    ALL_BUT_AXIS = enum.auto()  # All but the one that its attribute `axis` names.
    BEFORE_AXIS = enum.auto()
    PERMUTED = enum.auto()
    NOT_REDUCED = enum.auto()
    NOT_SLICED = enum.auto()
    NOT_TILED = enum.auto()
    NOT_PADDED = enum.auto()
    BESIDE_NEW_AXIS = enum.auto()  # All of its first input, around the `axis` that it adds.
    GATHERED = enum.auto()
    GATHERED_ND = enum.auto()
    MATRIX_PRODUCT = enum.auto()
    QUANTISED = enum.auto()  # All, or all but `axis` if there are several scales.
    BY_POSITION = enum.auto()  # The batch and the tokens, which each have a position.


@dataclass(frozen=True)
class Operator:
    """What this tool knows about one operator.

    `inputs` and `outputs` name the role of each, and a role that ends in "..." repeats. The roles
    that several parts ask for are:

    data     what the operator works on        size      read on the host, as a shape is
    weights  a matrix, kernel or table         setting   a number that all elements share
    bias     added to the result               indices   integers that pick elements
    coordinates  floats that stand for places or counts
    """

    family: Family
    inputs: tuple[str, ...] = ("data",)
    outputs: tuple[str, ...] = ("data...",)
    axes: Axes = Axes.UNKNOWN
    default_axis: int = 0
    # The type of its first result, where that is not the type of its data.
    result_type: ir.DataType | None = None
    first_release: Release = OLDEST
    # Whether GPUs have a kernel for it in every release, for every type that exporters give it.
    has_lasting_kernel: bool = False
    # Whether its result loses too much in float16, or is never worth converting.
    needs_float32: bool = False
    # The roles of the inputs and results that are float32, whatever type the others have.
    float32_roles: tuple[str, ...] = ()
    # Whether exporters use it to compute shapes.
    computes_sizes: bool = False
    # Whether it may keep nothing of a tensor that is not empty.
    may_keep_nothing: bool = False
    # Whether its shape depends on its data, so that the host must wait for the device.
    waits_for_data: bool = False

    def input_role(self, index: int) -> str:
        return _role(self.inputs, index)

    def output_role(self, index: int) -> str:
        return _role(self.outputs, index)


def _role(roles: tuple[str, ...], index: int) -> str:
    if index < len(roles):
        return roles[index].removesuffix("...")
    return roles[-1].removesuffix("...") if roles and roles[-1].endswith("...") else ""


# An operator without a record may do anything.
UNKNOWN = Operator(Family.OTHER, inputs=(), needs_float32=True)
