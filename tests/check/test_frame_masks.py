"""A speech encoder masks its frames by how many samples are real, wherever those stand."""

import onnx
import pytest

from onnx_sdpa_fuse import fuse_sdpa, verify
from tests.passes.attention.test_sorting import _LAYER
from tests.support import count, parse, with_weights

ENDINGS = {
    "by frame": "y = Identity(y_1)",
    "each frame twice": "wide = Concat <axis = 2> (y_1, y_1) y = Reshape(wide, twice)",
}


def speech_encoder(ending):
    text = f"""<ir_version: 9, opset_import: ["": 18]>
    g (float[B,S,32] x, int64[B,S] attention_mask) => (float[B,?,32] y)
    <float zero = {{0}}, float lowest = {{-3.4028234e38}}, int64[2] middle = {{1, 2}},
     int64[4] by_head = {{0, 0, -1, 16}}, int64[3] flat = {{0, 0, -1}},
     int64[3] twice = {{0, -1, 32}}, int64 nought = {{0}}, int64 one = {{1}}, int64 two = {{2}},
     int64[1] from = {{0}},
     int64[1] end = {{2000000000}}, int64[1] time = {{1}}, int64[1] stride = {{2}},
     float[32] gain, float[32,32] wq, float[32,32] wk>
    {{ x_1 = Slice(x, from, end, time, stride) shape = Shape(x_1) frames = Gather(shape, one)
       places = Range(nought, frames, one) starts = Mul(places, two)
       samples = ReduceSum(attention_mask, time) flags = Less(starts, samples)
       keep = Unsqueeze(flags, middle) padding = Where(keep, zero, lowest)
       {_LAYER.replace("#", "_1")} {ending} }}"""
    return with_weights(parse(text))


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_only_its_real_frames_are_compared(ending):
    model = speech_encoder(ending)
    fused = fuse_sdpa(model, skip_padding=True, device="cpu")
    assert count(fused, "NonZero") == 1
    assert verify(model, fused).passed


def test_a_fault_at_the_real_frames_of_padded_rows_is_found():
    model = speech_encoder(ENDINGS["by frame"])
    fused = fuse_sdpa(model, skip_padding=True, device="cpu")
    fault = """fault () => (float[?,?,?] off) {
        least = ReduceMin(attention_mask, time) column = Unsqueeze(least, time)
        factor = Cast <to = 1> (column) off = Mul(y, factor) }"""
    fused.graph.node.extend(onnx.parser.parse_graph(fault).node)
    for node in fused.graph.node:
        for names in (node.input, node.output):
            names[:] = [{"y": "right", "off": "y"}.get(each, each) for each in names]
    assert "differs" in verify(model, fused).problem
