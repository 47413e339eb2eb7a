"""The first release of onnxruntime that gets right each thing which a result may hold."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import kind, opset_of, record_of
from onnx_sdpa_fuse.operators.records import OLDEST, Release

WINDOW = "a window in GroupQueryAttention"
SHARED_CACHE = "a shared cache"
GIVEN_POSITIONS = "positions in GroupQueryAttention"
COUNTED_QUERIES = "a number of new tokens for each row in GroupQueryAttention"
HEAD_NORMS = "norms of query and key in GroupQueryAttention"
# Before, MultiHeadAttention misreads a bias that the heads share, from the second row of a batch
# on, and its causal flag and its past are missing on CUDA or wrong on the CPU.
FULL_MULTI_HEAD = "MultiHeadAttention with a broadcast bias, a causal flag or a past"
# Before, the CPU's kernels write past the end of their output.
HALF_EXTREMES = "Min and Max in float16"
# In 1.19 and 1.20, the CPU's kernel gives NaN.
INFINITE_ROOT = "the root of infinity"
# Before, the optimiser aborts the process on one that follows a sum.
UNSHIFTED_NORM = "LayerNormalization without a shift"
GAIN_BY_ROW = "LayerNormalization with a gain for each row"
SOFT_CAP = "a soft cap in fused attention"
# A kernel that rounds the inverse deviation to float16 then turns a constant row into NaN.
TINY_EPSILON = "a float16 norm whose epsilon is tiny"
# Before opset 13, it covers all the axes from its own on.
FLATTENING_SOFTMAX = "a Softmax over several axes"
EMPTY_REDUCTION = "ReduceMax of an empty tensor"
# Operators have their first release in their records.
FIRST_RELEASE = {
    FULL_MULTI_HEAD: Release(1, 23),
    WINDOW: Release(1, 24),  # In 1.23, a window gives other results.
    SHARED_CACHE: Release(1, 32),
    GIVEN_POSITIONS: Release(1, 32),
    COUNTED_QUERIES: Release(1, 32),
    HEAD_NORMS: Release(1, 32),
    UNSHIFTED_NORM: Release(1, 19),
    HALF_EXTREMES: Release(1, 20),
    INFINITE_ROOT: Release(1, 21),
    GAIN_BY_ROW: Release(1, 32),
    SOFT_CAP: OLDEST,
    EMPTY_REDUCTION: OLDEST,
    FLATTENING_SOFTMAX: OLDEST,
    TINY_EPSILON: OLDEST,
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
    found = {kind(node): record_of(node).first_release for node in queries.all_nodes(model)}
    found |= {feature: FIRST_RELEASE[feature] for feature in features}
    for title, number, table in (
        ("opset", opset_of(model), _BY_OPSET),
        ("IR version", model.ir_version, _BY_IR_VERSION),
    ):
        found[f"{title} {number}"] = max(
            (first for since, first in table.items() if number >= since), default=OLDEST
        )
    return found
