"""A mixture of experts, free of any spelling."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View

OPERATORS = (operators.MOE, operators.QUANTISED_MOE)


class Routing(NamedTuple):
    """`choices` and `weights` hold, token by token, one number for each chosen expert."""

    choices: ir.Value
    weights: ir.Value
    tokens: Size
    chosen: int  # By each token.
    experts: int


class Coding(NamedTuple):
    """How weights are quantised."""

    bits: int
    block: int | None  # How many inputs share a scale; None for all.
    # The type of codes and zero points, or None if they are packed into bytes as QMoE wants them.
    unpacked: ir.DataType | None
    has_zero_points: bool
    rounds_inputs: bool = False  # To int8, on the CPU.


class Stack(NamedTuple):
    """The weights of one layer of one expert or several. Each view is [experts, outputs, any]."""

    tensors: tuple[View, ...]  # The matrices; or codes, scales and perhaps zero points.
    inputs: int
    outputs: int
    coding: Coding | None = None


class Layer(NamedTuple):
    """Some outputs of a linear layer, of one expert or of several in their order."""

    source: ir.Value
    result: ir.Value
    stacks: Sequence[Stack]
    biases: Sequence[View]  # Each is [experts, outputs, 1].
    outputs: range

    @property
    def inputs(self) -> int:
        return self.stacks[0].inputs


class Activation(NamedTuple):
    """A gated one is `g * sigmoid(slope * g) * (u + shift)`, after a limit has cut off both."""

    name: str  # As MoE has it.
    slope: float | None = None
    shift: float | None = None
    limit: float | None = None


class Network(NamedTuple):
    """The two layers of one expert, or of several."""

    first: tuple[Layer, ...]  # The gate and the other factor, or one layer without a gate.
    activation: Activation
    second: Layer

    @property
    def source(self) -> ir.Value:
        return self.first[0].source

    @property
    def width(self) -> int:
        return self.first[0].inputs

    @property
    def layers(self) -> tuple[Layer, ...]:
        return *self.first, self.second


class Mixture(NamedTuple):
    tokens: ir.Value
    routing: Routing
    networks: Sequence[Network]  # In the order of the experts.
    # Whether a token is weighed before its one expert reads it, and not afterwards.
    weighs_tokens: bool = False
    added: Sequence[ir.Value] = ()  # To the result, such as that of a shared expert.
    absorbed: Sequence[ir.Value] = ()  # The sums of only some experts.
