"""The promise as a property: whatever is fused gives the same outputs.

GENERATED_GRAPHS=10000 runs more than the default.
"""

import os

import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa

from .generator import Graph
from .support import MASK_STYLES, OPTION_SETS, assert_same_outputs, count


@pytest.mark.parametrize("seed", range(int(os.environ.get("GENERATED_GRAPHS", 300))))
def test_generated_graph_keeps_its_outputs(seed):
    graph = Graph(seed)
    model, options = graph.model(), graph.pick(OPTION_SETS[:-1])
    fused = fuse_sdpa(model, **options)
    if graph.must_fuse and not (graph.has_cap and options == {"target": "mha"}):
        assert count(fused, "Softmax") == 0, analyze(model, **options)
    assert_same_outputs(model, fused, [graph.feed(style) for style in MASK_STYLES * 2])
