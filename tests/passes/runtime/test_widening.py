"""A bfloat16 model computes in float32 on a device that has no kernels for it."""

import re

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from onnx_sdpa_fuse.cli import main
from onnx_sdpa_fuse.graph.tensors import ConvertedTensor, slots
from tests.rule_book import SIZES
from tests.support import assert_close, feed_for, nodes, parse, rule, session

FLOAT, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.BFLOAT16
FORMS = ["packed_projection", "mask_padding", "growing_cache", "rotary", "inside_loop"]
OPTIONS = [{"device": "cpu"}, {"device": "cpu", "fast": True}, {"device": "cuda-sm75"}]


def to_bfloat16(proto):
    model = ir.from_proto(
        parse(re.sub(r"to(: int)? = 1\b", "to = 16", onnx.printer.to_text(proto)))
    )
    for tensor, put in slots(model):
        if tensor.dtype == FLOAT:
            finite = ir.tensor(np.maximum(tensor.numpy(), np.float32(-3e38)))
            put(ConvertedTensor(finite, BFLOAT16))
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs if value.type)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            value.dtype = BFLOAT16 if value.dtype == FLOAT else value.dtype
    return ir.to_proto(model)


def run(model, feed):
    """NumPy's side of onnxruntime knows no bfloat16, so its bits travel as integers."""

    def given(array):
        if array.dtype != np.float32:
            return ort.OrtValue.ortvalue_from_numpy(array)
        bits = array.astype(ml_dtypes.bfloat16).view(np.uint16)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(BFLOAT16))

    widened = onnx.load_from_string(model.SerializeToString())
    widened.graph.node.add(op_type="Cast", input=[model.graph.output[0].name], output=["wide"])
    widened.graph.node[-1].attribute.append(onnx.helper.make_attribute("to", int(FLOAT)))
    widened.graph.output.add(name="wide")
    values = {name: given(array) for name, array in feed.items()}
    return session(widened).run_with_ort_values(["wide"], values)[0].numpy()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_the_whole_model_is_widened_and_fused(name, options):
    wide = rule(name)
    model, feed = to_bfloat16(wide), feed_for(wide, SIZES[1], "right", fill=-1e9)
    fused = fuse_sdpa(model, **options)
    assert analyze(model, **options).fused
    assert "no bfloat16 arithmetic" in str(analyze(model, **options))
    assert (fused.graph.input, fused.graph.output) == (model.graph.input, model.graph.output)
    assert_close(session(wide).run(None, feed)[0], run(fused, feed), 3e-2)
    assert fuse_sdpa(fused, **options) == fused


def model_of(body, opset=18):
    return parse(
        f"""<ir_version: 10, opset_import: ["": {opset}]>
        g (bfloat16[B,4] x) => (bfloat16[B,4] y) {{ {body} }}"""
    )


def test_cuda_keeps_the_type_wherever_it_has_a_kernel():
    model = model_of('a = Relu(x) y = Einsum <equation = "ij,ij->ij"> (a, a)')
    fused = fuse_sdpa(model)
    assert [node.op_type for node in nodes(fused.graph)] == ["Relu", "Cast", "Einsum", "Cast"]
    assert fuse_sdpa(model, runtime="standard") == model


@pytest.mark.skipif(not onnx.defs.has("BitCast"), reason="needs a later onnx")
def test_a_model_that_reads_bits_keeps_its_values_narrow():
    body = "a = Neg(x) bits = BitCast <to = 4> (a) b = BitCast <to = 16> (bits) y = Mul(b, x)"
    fused, x = fuse_sdpa(model_of(body, 26), device="cpu"), np.full((1, 4), 3, np.float32)
    np.testing.assert_array_equal(run(fused, {"x": x}), -x * x)


def test_the_command_writes_what_the_cpu_loads(tmp_path):
    source, result = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(to_bfloat16(rule("joined_layers")), source, save_as_external_data=True)
    assert main([str(source), str(result), "--fast", "--device", "cpu", "--quiet"]) == 0
    assert session(result).get_outputs()[0].type == "tensor(bfloat16)"
    assert BFLOAT16 not in {each.data_type for each in onnx.load(result).graph.initializer}


def test_a_shared_cache_is_widened_with_its_model():
    model = to_bfloat16(rule("decoder"))
    fused = fuse_sdpa(model, device="cpu", shared_cache=32)
    logits, *presents = (each.type.tensor_type.elem_type for each in fused.graph.output)
    assert (logits, set(presents)) == (BFLOAT16, {FLOAT})
    assert verify(model, fused).passed
