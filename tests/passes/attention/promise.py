"""What every generated graph is held to."""

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests.support import MASK_STYLES, OPTION_SETS, assert_same_outputs, count


def assert_keeps_its_outputs(graph, **limits):
    model, options = graph.model(), graph.pick(OPTION_SETS[:-1])
    fused = fuse_sdpa(model, **options)
    if graph.must_fuse and not (graph.has_cap and options == {"target": "mha"}):
        assert count(fused, "Softmax") == 0, analyze(model, **options)
    assert_same_outputs(model, fused, [graph.feed(style) for style in MASK_STYLES * 2], **limits)
