"""What the passes did and left, as plain data. docs/usage.md describes each field."""

from dataclasses import dataclass, field
from typing import TypeAlias

from onnx_sdpa_fuse.version import __version__


@dataclass(frozen=True)
class RouteReport:
    when: str
    operator: str
    mask: str  # How the mask reaches the operator.
    kernel: str  # The CUDA kernel to expect on Hopper and later.
    kernel_without_cudnn: str  # On Ampere and Ada.
    limit: str  # What keeps it from a faster kernel; empty if nothing does.
    kernel_on_turing: str


@dataclass(frozen=True)
class FusedBlock:
    name: str
    output: str  # The value that holds its result, in the original and the fused model.
    dtype: str
    heads: int
    kv_heads: int
    head_size: int | None
    value_head_size: int | None
    scale: float
    default_scale: bool
    scale_on_query: bool
    mask: str
    features: tuple[str, ...]
    operator: str
    routes: tuple[RouteReport, ...]
    objections: dict[str, list[str]]


@dataclass(frozen=True)
class Unfused:
    name: str
    stopped_at: str
    reason: str
    is_attention: bool


@dataclass(frozen=True)
class Kept(Unfused):
    """Attention that was one node already, and stays as it is."""


@dataclass(frozen=True)
class Rewrite:
    """Anything but attention itself that was rewritten."""

    kind: str
    name: str  # The last of the original nodes.
    operator: str


@dataclass(frozen=True)
class Declined:
    """A rewrite that was recognised or asked for, and not made."""

    kind: str
    name: str
    stopped_at: str
    reason: str


@dataclass(frozen=True)
class NearMiss(Declined):
    """A rule that nearly matched. Only `--explain` prints these."""


@dataclass(frozen=True)
class LeftLayer(Declined):
    """A whole layer, such as a mixture of experts, that stays written out."""


@dataclass(frozen=True)
class KeptWide:
    name: str
    reason: str
    magnitude: float | None = None  # What was measured, where that is the reason.


@dataclass(frozen=True)
class Conversion:
    """What `float16` did."""

    kept_in_float32: tuple[KeptWide, ...]
    # How many times its measured magnitude fits into float16, for the value closest to the limit.
    smallest_headroom: float
    smallest_headroom_at: str
    caches: tuple[str, ...]  # The inputs and outputs that became float16.
    inputs: tuple[str, ...]  # A description of each set of inputs that ranges were measured on.
    has_given_inputs: bool
    # Of the trial, which judges the final graph as `verify` does.
    largest_error: float = 0.0
    lowest_cosine: float = 1.0
    accepted_on_cosine: bool = False  # Never true: a cosine is no pass. Stored reports have it.
    pinned_choices: tuple[str, ...] = ()
    provider: str | None = None  # Where it ran.


class Detail(str):
    """A note that only `--explain` prints."""


class NoEffect(str):
    """A note that a flag changes nothing. In a folder, the flag may be meant for another model."""


class Assumption(str):
    """What a result takes for granted about its inputs, and what happens if that fails."""


class NextStep(str):
    """A flag that was not given, and would pay on this model."""


# What a pass contributes to the report. A string is a note.
Finding: TypeAlias = FusedBlock | Unfused | Rewrite | Declined | Conversion | str


@dataclass(frozen=True)
class ReportData:
    fused: tuple[FusedBlock, ...]
    unfused: tuple[Unfused, ...]
    kept: tuple[Unfused, ...]
    opset_before: int
    opset_after: int
    oldest_onnxruntime: str | None
    notes: tuple[str, ...]
    rewrites: tuple[Rewrite, ...] = ()
    declined: tuple[Declined, ...] = ()
    domains: tuple[str, ...] = ()
    float16: Conversion | None = None
    cuda_graph_blocker: str | None = None  # None if a capture is expected to be accepted.
    tool_version: str = __version__
    options: dict[str, object] = field(default_factory=dict)
    near_misses: tuple[Declined, ...] = ()
    next_step: str | None = None
    cuda_operators: tuple[str, ...] = ()  # Those of the result that the CPU cannot run.
    assumptions: tuple[str, ...] = ()
    left_layers: tuple[Declined, ...] = ()
