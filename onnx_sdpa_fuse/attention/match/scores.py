"""The running account of what the steps between the two products have done."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Twins
from onnx_sdpa_fuse.attention.match import position_terms
from onnx_sdpa_fuse.attention.match.geometry import Geometry
from onnx_sdpa_fuse.attention.match.paths import Link
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Add, BiasStep, Hiding, Scale, Select, Tensor
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.masks import Masks
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import label
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.symbolic.cases import Cases
from onnx_sdpa_fuse.symbolic.views import base_value


@dataclass
class Scores:
    """So far: `outer * tanh(inner * product) + bias`, or without a cap `outer * product + bias`."""

    facts: Facts
    masks: Masks
    geometry: Geometry
    links: list[Link]
    outer: float
    inner: float | None = None
    query_scales: list[Scale] = field(default_factory=list)
    bias: list[BiasStep] = field(default_factory=list)
    # The node behind each step of the bias, to name in a refusal.
    origins: list[ir.Node] = field(default_factory=list)
    # A Mul by zeros and ones, until the Add that makes it a selection.
    zeroing_mask: Tensor | None = None
    sink: Tensor | None = None
    is_sink_first: bool = False
    is_sink_attached: bool = False
    zeroes_empty_rows: bool = False
    second_mask: Select | None = None
    hiding: Hiding = field(default_factory=Hiding)  # Known once the Softmax is reached.
    twins: Twins | None = None

    def tensor(self, value: ir.Value, link: Link) -> Tensor:
        """Another operand of `link`, lined up with the scores."""
        traced = trace(value, self.facts)
        return Tensor(self.geometry.aligned(traced.view, link), traced.dtype)

    def terms(self, value: ir.Value, link: Link, sign: int) -> list[Add]:
        """An operand that `link` adds, with a position bias apart from a mask."""
        traced = trace(value, self.facts)
        tokens = [base_value(each.view) for each in self.geometry.traced[:2]]
        return [
            Add(Tensor(self.geometry.aligned(view, link), traced.dtype), sign, is_position_bias)
            for view, is_position_bias in position_terms.terms(traced.view, tokens, self.facts)
        ]

    def cases(self, tensor: Tensor) -> Cases:
        return self.masks.elements.of_view(tensor.view, self.masks.index(self.geometry.shape))

    def constant(self, value: ir.Value) -> float | None:
        try:
            return self.masks.elements.uniform(value)
        except UnprovenError:
            return None

    def push(self, step: BiasStep, link: Link) -> None:
        self.bias.append(step)
        self.origins.append(link.node)


def refuse(link: Link, clause: str) -> Refusal:
    return Refusal(link.node, f"{label(link.node)} {clause}.")
