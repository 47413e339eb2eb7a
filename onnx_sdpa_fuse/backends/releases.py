"""The first release of onnxruntime that gets right each thing which a result may hold."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.graph import queries, traits
from onnx_sdpa_fuse.graph.queries import kind, opset_of


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


WINDOW = "a window in GroupQueryAttention"
# By operator or feature. What is not listed runs wherever the model's opset does.
FIRST_RELEASE = {
    traits.STANDARD_ATTENTION: Release(1, 28),
    traits.MULTI_HEAD: Release(1, 23),
    traits.PROJECTING_ATTENTION: Release(1, 23),
    traits.GROUP_QUERY: Release(1, 23),
    WINDOW: Release(1, 24),  # In 1.23, a window gives other results.
    # Before, CUDA sums these in 16 bits, where they overflow.
    **dict.fromkeys(traits.SKIP_NORMS, Release(1, 27)),
    "RMSNormalization": Release(1, 23),
    "TensorScatter": Release(1, 25),
}
_BY_OPSET = {24: Release(1, 24), 26: Release(1, 25), 27: Release(1, 32)}
_BY_IR_VERSION = {12: Release(1, 24), 14: Release(1, 32)}


def oldest_release(model: ir.Model, features: Iterable[str]) -> Release:
    """The first release that loads `model`, and has its operators and `features`."""
    operators = set(map(kind, queries.all_nodes(model)))
    needed = [FIRST_RELEASE[each] for each in operators.union(features) if each in FIRST_RELEASE]
    opset = opset_of(model)
    needed += [release for since, release in _BY_OPSET.items() if opset >= since]
    needed += [release for since, release in _BY_IR_VERSION.items() if model.ir_version >= since]
    return max(needed, default=Release(1, 18))
