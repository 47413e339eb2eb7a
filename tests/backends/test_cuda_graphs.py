"""What the report says of CUDA graphs. `test_cuda` holds it against onnxruntime's own answer."""

import pytest

from onnx_sdpa_fuse import analyze
from tests.support import example, rule

# After an attention block whose result is x: some nodes, and what the report must say of them.
TAILS = {
    "sizes = Shape(x) y = Reshape(x, sizes)": None,
    # As torch's older exporter writes `expand`.
    "sizes = Shape(x) rank = Shape(sizes) ones = ConstantOfShape <value = int64[1] {1}> (rank)"
    " same = Equal(sizes, ones) wanted = Where(same, ones, sizes) y = Expand(x, wanted)": None,
    "sizes = Size(x) count = Cast <to = 1> (sizes) y = Div(x, count)": "reads a size as data",
    "most = ReduceMax <keepdims = 0> (x) steps = Range(scale, most, scale)"
    " total = ReduceSum(steps) y = Add(x, total)": "reads a size that the device computes",
    "y = Hardmax(x)": "has no kernel on CUDA",
    "place = ArgMax <axis = 3> (x) y = Cast <to = 1> (place)": None,
    "place = ArgMax <axis = 3, select_last_index = 1> (x) y = Cast <to = 1> (place)": "no kernel",
    "y = ConvTranspose <pads = [1, 0, 0, 0]> (x, x)": "no kernel",
}


def with_tail(tail):
    return rule("textbook", ("y = MatMul(weights, v)", f"x = MatMul(weights, v) {tail}"))


@pytest.mark.parametrize(("tail", "words"), TAILS.items())
def test_the_node_that_prevents_a_capture_is_named(tail, words):
    report = analyze(with_tail(tail), guards=False)
    assert words in report.cuda_graph_blocker if words else report.cuda_graph_blocker is None
    assert ("will not accept" in " ".join(str(report).split())) == bool(words)


def test_a_guard_prevents_a_capture():
    assert analyze(example("encoder"), guards=False).cuda_graph_blocker is None
    assert "control flow" in analyze(example("encoder")).cuda_graph_blocker
