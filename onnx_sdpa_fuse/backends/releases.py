"""The first release of onnxruntime that gets right each thing which a result may hold."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.graph import queries, traits
from onnx_sdpa_fuse.graph.queries import kind, opset_of


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @staticmethod
    def parse(version: str) -> "Release":
        major, minor, *_ = version.split(".")
        return Release(int(major), int(minor))


OLDEST = Release(1, 18)
WINDOW = "a window in GroupQueryAttention"
SHARED_CACHE = "a shared cache"
# Before, MultiHeadAttention misreads a bias that the heads share, from the second row of a batch
# on, and its causal flag and its past are missing on CUDA or wrong on the CPU.
FULL_MULTI_HEAD = "MultiHeadAttention with a broadcast bias, a causal flag or a past"
# Before, the CPU's kernels write past the end of their output.
HALF_EXTREMES = "Min and Max in float16"
# In 1.19 and 1.20, the CPU's kernel gives NaN.
INFINITE_ROOT = "the root of infinity"
# Before, the optimiser aborts the process on one that follows a sum.
UNSHIFTED_NORM = "LayerNormalization without a shift"
# By operator or feature. What is not listed runs wherever the model's opset does.
FIRST_RELEASE = {
    traits.STANDARD_ATTENTION: Release(1, 28),
    FULL_MULTI_HEAD: Release(1, 23),
    traits.PROJECTING_ATTENTION: Release(1, 23),
    traits.GROUP_QUERY: Release(1, 23),
    traits.PACKED_MULTI_HEAD: Release(1, 28),
    WINDOW: Release(1, 24),  # In 1.23, a window gives other results.
    SHARED_CACHE: Release(1, 32),
    UNSHIFTED_NORM: Release(1, 19),
    HALF_EXTREMES: Release(1, 20),
    INFINITE_ROOT: Release(1, 21),
    # Before, CUDA sums these in 16 bits, where they overflow.
    **dict.fromkeys(traits.SKIP_NORMS, Release(1, 27)),
    "RMSNormalization": Release(1, 23),
    "TensorScatter": Release(1, 25),
}
_BY_OPSET = {
    22: Release(1, 21),
    23: Release(1, 23),
    24: Release(1, 24),
    26: Release(1, 25),
    27: Release(1, 32),
}
_BY_IR_VERSION = {11: Release(1, 23), 12: Release(1, 24), 14: Release(1, 32)}


def newest_ir_version(release: Release) -> int:
    return min(
        (since - 1 for since, first in _BY_IR_VERSION.items() if first > release),
        default=onnx.IR_VERSION,
    )


def needs(model: ir.Model, features: Iterable[str] = ()) -> dict[str, Release]:
    """The first release for each thing in `model`, and for each of `features`."""
    names = dict.fromkeys((*map(kind, queries.all_nodes(model)), *features))
    found = {name: FIRST_RELEASE[name] for name in names if name in FIRST_RELEASE}
    for title, number, table in (
        ("opset", opset_of(model), _BY_OPSET),
        ("IR version", model.ir_version, _BY_IR_VERSION),
    ):
        found[f"{title} {number}"] = max(
            (first for since, first in table.items() if number >= since), default=OLDEST
        )
    return found
