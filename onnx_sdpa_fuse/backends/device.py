"""The fields of a device's record. Each trait is named for its cause, and is off by default."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.backends.kernel_table import KernelTable
from onnx_sdpa_fuse.operators.records import Release
from onnx_sdpa_fuse.precisions import PRECISIONS, Precision

# A sentence for each pair of an operator and a precision.
Reasons: TypeAlias = Mapping[tuple[str, Precision], str]


def reasons(sentence: str, operators: Iterable[str], *precisions: Precision) -> Reasons:
    """Return `sentence` for each of `operators`, in the given precisions or else in all."""
    pairs = itertools.product(operators, precisions or PRECISIONS.values())
    return dict.fromkeys(pairs, sentence)


def _declines_nothing(node: ir.Node) -> bool:
    """Not a lambda, which could not be sent to another process."""
    return False


@dataclass(frozen=True, eq=False)
class Provider:
    """An execution provider of onnxruntime: its kernels, and how the checks run on it."""

    name: str
    title: str  # As it stands in a sentence.
    kernels: KernelTable
    extra: str  # Of this package, which installs it.
    memory: str  # What onnxruntime calls the place of its tensors.
    plugin: str | None = None  # The module that brings its library, if it is not built in.
    # If set, results are only for onnxruntime from this release on: older kernels are other ones.
    first_release: Release | None = None
    # From this many queries on, attention takes a kernel that some drivers compile wrongly.
    fragile_queries: int | None = None
    # Whether it keeps the three shaders of a broadcasting And under one key, and reuses the first.
    mixes_up_ands: bool = False
    # A program whose presence shows that this machine has such a device.
    telltale: str | None = None
    # It computes these in float32, between casts of its own, wherever it has no kernel for them.
    widened: frozenset[ir.DataType] = frozenset()
    # Whether it leaves a node to the host for its settings, though the table has its kernel.
    declines: Callable[[ir.Node], bool] = _declines_nothing
    # Its options: to compute without shortcuts, to measure memory, and to replay captured runs.
    exact_options: Mapping[str, object] = field(default_factory=dict)
    timing_options: Mapping[str, object] = field(default_factory=dict)
    capture_options: Mapping[str, object] = field(default_factory=dict)
    # Returns the MiB of its memory that are in use.
    used_mib: Callable[[], int] | None = None
    timed_batch: tuple[int, int] = (1, 128)  # The rows and tokens that keep it busy.

    def __eq__(self, other: object) -> bool:
        """By name, so that it stays the same in another process."""
        return isinstance(other, Provider) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def has_int64(self) -> bool:
        """Whether it computes in the type of positions, token ids and their masks."""
        return self.runs("Less", ir.DataType.INT64)

    def runs(
        self, operator: str, dtype: ir.DataType | None = None, opset: int | None = None
    ) -> bool:
        is_widened = dtype in self.widened and self.kernels.has(operator, ir.DataType.FLOAT, opset)
        return is_widened or self.kernels.has(operator, dtype, opset)


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    title: str  # As it stands in a sentence.
    provider: Provider
    attention: tuple[str, ...]  # Its attention operators, the fastest first.
    # Other providers from which no node of a result may lose its kernel to a higher opset.
    also_runs_on: tuple[Provider, ...] = ()
    # What the kernel table cannot tell: kernels that fail or are wrong, and slow ones.
    faults: Reasons = field(default_factory=dict)
    slow: Reasons = field(default_factory=dict)
    # Operators that only its newer models run, and which those are. Only `--fast` uses them.
    needs_newer: Mapping[str, str] = field(default_factory=dict)
    # The features of `releases.py` that it lacks in every release.
    lacks: frozenset[str] = frozenset()
    newest_opset: int = 24  # That a model may be raised to.
    fast_precision: Precision | None = None  # What `--fast` converts to.

    # Whether an attention operator with a drawback is still better than no fusion.
    always_gains: bool = True
    # Whether the host must wait for the device before an `If` or a `Loop` can read a tensor.
    guard_waits: bool = False
    # Whether its copies wait for all earlier work, so that no branch needs a fence.
    has_one_queue: bool = False
    # Whether a step takes as long as it has nodes, and an `If` on sizes does not bar its capture.
    pays_for_each_node: bool = False
    # Whether each bias is a kernel of its own, which reads and writes the whole tensor.
    bias_costs_a_pass: bool = False
    # Whether `bias + x` is slower than `x + bias`.
    minds_operand_order: bool = False
    # Whether Gather makes a call for each slice, which is slow where those are single numbers.
    gathers_by_slice: bool = False
    # Whether its models are often quantised to int8 later, which uneven weights would spoil.
    favours_int8: bool = False

    # Whether attention runs on the kernels of `kernels.py`, which sizes and masks choose between.
    chooses_kernels: bool = False
    # Whether MultiHeadAttention works in tiles where it has no mask, and the others never do.
    tiles_attention: bool = False
    # The precisions in which cuDNN runs attention, after building a plan for each new shape.
    planned: frozenset[Precision] = frozenset()
    # The precisions in which RotaryEmbedding is faster on fewer, wider heads.
    rotates_by_head: frozenset[Precision] = frozenset()
    # The precisions in which GroupQueryAttention steps on a slower kernel if it must count tokens.
    counts_slowly: frozenset[Precision] = frozenset()
    # The precisions in which MoE takes the first of equal experts, and needs no TopK before it.
    breaks_ties_as_top_k: frozenset[Precision] = frozenset()
    # Whether GroupQueryAttention copies all of a shared cache for each head of a group.
    repeats_whole_cache: bool = False
    # Whether CausalConvWithState takes a state that is longer than it needs, in either layout.
    convolves_any_state: bool = False
    # The bytes of shared memory that GatedDeltaNet may count on for the state of one head.
    shared_memory: int | None = None
    # If set, attention has one flash kernel, for keys and values of one head size that is a
    # multiple of this. On any others it builds all the scores, in the type of its operands.
    flash_head_multiple: int | None = None
    # Whether attention stays on its kernel with a bias, on any number of queries and keys.
    takes_any_bias: bool = False
    # Whether attention adds a 16-bit bias in float32, where no fill wipes out the scores.
    adds_bias_widely: bool = False
    # The most bytes of one tensor that a kernel is sure to see. Attention misreads a larger bias.
    largest_binding: int | None = None
    # The precisions in which products and Softmax keep their running sums, in place of float32.
    sums_narrowly: frozenset[Precision] = frozenset()
    # In those, the most keys over which flash attention stays within the limit of `verify`.
    most_narrow_keys: int | None = None
    # Whether LayerNormalization takes the variance as `mean(x * x) - mean(x) ** 2`.
    variance_cancels: bool = False
