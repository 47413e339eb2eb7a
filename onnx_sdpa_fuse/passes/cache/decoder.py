"""The description of a decoder that gets a shared cache: all that proving and emitting share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.backend import Backend
from onnx_sdpa_fuse.facts.bias import Band, TokenMask
from onnx_sdpa_fuse.graph.tensors import BOOL
from onnx_sdpa_fuse.passes.cache.angles import SlotTables
from onnx_sdpa_fuse.passes.cache.columns import (
    Lookup,
)
from onnx_sdpa_fuse.passes.cache.positions import PastReaders
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes.plan import Plan
from onnx_sdpa_fuse.tokens.heads import Head
from onnx_sdpa_fuse.tokens.layout import Tokens
from onnx_sdpa_fuse.tokens.region import TokenRegion


@dataclass(frozen=True)
class Decoder:
    capacity: int
    plans: Sequence[Plan]
    analyses: Analyses  # With what a shared cache assumes.
    tokens: Tokens
    buffers: Mapping[ir.Value, ir.Value]  # Each past, and its present.
    past_readers: PastReaders
    mask: TokenMask | None  # The input that masks padding.
    region: TokenRegion | None  # The layers in which the new tokens move, if whole layers do.
    heads: Sequence[Head]  # What reads one position of each row, which may be padding.
    positions: ir.Value | None  # The input that holds them, if there is one.
    # How a batch adds several tokens to its past: the operator is told each row's number of them,
    # or gets the past again. None if the batch, or the run, always has one.
    chunks: Literal["counted", "replayed"] | None
    slot_tables: Mapping[Block, SlotTables]
    lookups: Mapping[Block, Lookup]  # The position biases.
    # Whether padded tokens go on into a state, so that they must come out as in the original.
    serves_padding: bool
    keeps_padding: bool  # Whether the buffers hold every column of the mask.
    row_plans: Sequence[Plan]  # For a batch of one row, if simple runs get branches of their own.
    has_a_known_end: bool = False  # Whether this is such a branch: no evidence is needed there.

    @property
    def is_one_row(self) -> bool:
        """Whether this is the branch for one row, whose new tokens are all real."""
        return self.has_a_known_end and self.tokens.batch == 1

    @property
    def computes_with_its_mask(self) -> bool:
        """A position bias may have, too. Else only the zeros of the mask count."""
        padding = self.plans[0].block.mask.padding
        return bool(self.lookups) or (padding is not None and padding.tensor.dtype != BOOL)

    @property
    def windows(self) -> list[int]:
        """Those that a cache of this capacity can outgrow."""
        windows = {plan.routes[0].form.window or self.capacity for plan in self.plans}
        return sorted(each for each in windows if each < self.capacity)

    @property
    def runs_on_the_host(self) -> bool:
        return runs_on_the_host(self.plans[0].block, self.plans[0].context.backend)

    @property
    def takes_one_token(self) -> bool:
        """Whether it was traced on one token, and so has no causal mask."""
        return self.plans[0].block.mask.band == Band() and self.tokens.length != 1


def runs_on_the_host(block: Block, backend: Backend) -> bool:
    """There, a bias costs little, and a node can fail on account of its data."""
    is_left = bool(backend.objection(operators.GROUP_QUERY, block.dtype))
    return is_left or not backend.device.guard_waits
