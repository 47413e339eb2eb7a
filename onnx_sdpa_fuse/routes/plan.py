"""The outcome of dispatch: which operator serves a block, in what form, and under which guard."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.backend import Backend
from onnx_sdpa_fuse.backends.device import Device
from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.symbolic.sizes import Size, at_most


@dataclass(frozen=True)
class Unpadded:
    """The token mask is visible throughout."""

    token_mask: TokenMask


@dataclass(frozen=True)
class RightPadded:
    """Each row of the token mask is at least one visible key and then only padding."""

    token_mask: TokenMask


@dataclass(frozen=True)
class Sortable:
    """Each row of the token mask has a visible key. The region moves real tokens to the front."""

    token_mask: TokenMask


@dataclass(frozen=True)
class LeftPadded:
    """Each row of the token mask ends in all its visible keys. The region moves them forward."""

    token_mask: TokenMask


@dataclass(frozen=True)
class NoEmptyRow:
    """Each row of the token mask has a visible key."""

    token_mask: TokenMask


@dataclass(frozen=True)
class BiasMatches:
    """The whole bias hides the future if `causal`, each row's tail if `lengths`, and no more."""

    causal: bool
    lengths: bool


@dataclass(frozen=True)
class AtMost:
    """A comparison of sizes, which needs nothing from the device. `meaning` is for the report."""

    small: Size
    large: Size
    meaning: str

    @property
    def never_holds(self) -> bool:
        return at_most(self.large + 1, self.small)


# What a guard can test at run time.
Condition: TypeAlias = (
    Unpadded | RightPadded | Sortable | LeftPadded | NoEmptyRow | BiasMatches | AtMost
)


@dataclass(frozen=True)
class MaskForm:
    """How the mask reaches the operator, and the conditions under which that is exact.

    BERT's mask has the form `lengths` while `RightPadded` holds, and the form `bias` always.
    """

    conditions: tuple[Condition, ...] = ()
    bias: bool = False
    offset: Size | None = None  # Causal: query i sees the keys up to i + offset.
    window: int | None = None
    lengths: bool = False  # With an offset, the triangle ends at each row's length.
    one_query: bool = False
    square: bool = False  # As many keys as queries.
    chunks: bool = False  # Each run of queries gets only the keys in its reach, and their bias.
    in_parts: bool = False  # The queries, and their rows of the bias, come a few at a time.
    # The operator also normalises and rotates, or takes query, key and value in one tensor.
    takes_feeders: bool = False
    has_flash: bool = False  # The run fails on a GPU without flash attention.

    @property
    def causal(self) -> bool:
        return self.offset is not None


@dataclass(frozen=True)
class Context:
    """What holds for a block besides its own graph."""

    backend: Backend
    is_steady: bool  # Whether the same lengths come again and again.
    guards: bool
    mask_readers: int  # How many blocks share the cost of this block's guards, counting itself.
    sorts_tokens: bool  # Whether they stand in a region whose tokens may be reordered.
    is_decoding: bool  # Whether it stands beside a shared cache, and so mostly has one query.
    needs_gain: bool  # Whether an operator with a drawback is no better than no fusion.
    opset: int
    opset_objection: Callable[[int], str]  # Why the model cannot be raised to an opset.

    @property
    def device(self) -> Device:
        return self.backend.device

    def builds_plans(self, block: Block) -> bool:
        """Whether cuDNN would build a plan for each new shape of `block`."""
        return block.precision in self.device.planned

    def takes_plans(self, block: Block) -> bool:
        """Whether cuDNN can run `block`, and its plans pay."""
        return self.is_steady and self.builds_plans(block)

    @property
    def shares_mask(self) -> bool:
        return self.mask_readers > 1


@dataclass(frozen=True)
class OperandChanges:
    """What is done to the operands on their way to the operator."""

    folds_cache: bool = False
    repeats_heads: bool = False
    stacks_groups: bool = False  # The query heads of one key head become more queries.
    pads_keys: bool = False
    pads_heads: bool = False
    padded_head: Size | None = None  # If set, the heads of all three are padded to this size.
    pads_tokens: bool = False  # Before a packed projection, and so queries and keys alike.
    expands_bias: bool = False  # Over the batch and the heads.
    folds_rotary: bool = False
    joins_operands: bool = False
    zeroes_blind_queries: bool = False  # Those that see no key, which then weigh all keys alike.
    widens: bool = False  # A 16-bit block runs in float32.


@dataclass(frozen=True)
class Route:
    """One operator call that computes the block whenever the conditions of `form` hold."""

    operator: str
    form: MaskForm
    changes: OperandChanges

    @property
    def sorts_tokens(self) -> bool:
        return any(isinstance(each, Sortable | LeftPadded) for each in self.form.conditions)


@dataclass(frozen=True)
class Plan:
    """The first route whose conditions hold runs. The last has none."""

    block: Block
    context: Context
    routes: tuple[Route, ...]
    # Why each operator that was not chosen for the first route was passed over.
    objections: dict[str, list[str]] = field(default_factory=dict)


def when(plan: Plan, route: Route) -> str:
    """When `route` runs, in words."""
    conditions = " and ".join(dict.fromkeys(filter(None, map(in_words, route.form.conditions))))
    return f"if {conditions}" if conditions else "otherwise" if len(plan.routes) > 1 else "always"


def in_words(condition: Condition) -> str:
    match condition:
        case AtMost(meaning=meaning):
            return meaning
        case BiasMatches(causal=True, lengths=True):
            return "the cache is filled from its start"
        case NoEmptyRow():
            return "no row is all padding"
        case Sortable():
            return "padded in any way"
        case LeftPadded():
            return "left-padded"
        case RightPadded() | BiasMatches(lengths=True):
            return "unpadded or right-padded"
    return "unpadded"
