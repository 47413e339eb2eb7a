"""The promise as a property: whatever is fused gives the same outputs.

GENERATED_GRAPHS=10000 runs more than the default.
"""

import os

import numpy as np
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from tests.passes.attention.generator import Graph
from tests.passes.attention.promise import assert_keeps_its_outputs
from tests.support import OPTION_SETS, assert_same_outputs, to_float16

COUNT = int(os.environ.get("GENERATED_GRAPHS", 300))


@pytest.mark.parametrize("seed", range(COUNT))
def test_generated_graph_keeps_its_outputs(seed):
    assert_keeps_its_outputs(Graph(seed))


def _always_shows_a_key(graph):
    """Rows without a visible key are noise in 16 bits. Einsum has no 16-bit CPU kernel."""
    return graph.must_fuse and not graph.has_band and graph.layout != "einsum"


@pytest.mark.parametrize(
    "seed", [seed for seed in range(COUNT // 2) if _always_shows_a_key(Graph(seed))]
)
def test_generated_graph_keeps_its_outputs_in_float16(seed):
    graph = Graph(seed)
    model = to_float16(graph.model())
    with np.errstate(over="ignore"):
        feeds = [
            {
                name: a.astype(np.float16) if a.dtype.kind == "f" else a
                for name, a in graph.feed(style).items()
            }
            for style in ("open", "right", "right")
        ]
    assert_same_outputs(model, fuse_sdpa(model, **graph.pick(OPTION_SETS)), feeds, 2e-2)
