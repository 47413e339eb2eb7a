"""Models in bfloat16, which numpy lacks and the CPU hardly runs."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import benchmark, fuse_sdpa, verify
from onnx_sdpa_fuse.check.running.sessions import Session
from tests.support import PROVIDER, parse, rule


def in_bfloat16(model):
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.BFLOAT16
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = onnx.numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return model


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_it_is_verified_with_its_own_limit(device):
    model = in_bfloat16(rule("textbook"))
    found = verify(model, fuse_sdpa(model, device=device))
    assert (found.passed, found.tolerance) == (True, 0.1)
    assert ("in float32" in str(found)) == (found.provider == "CPUExecutionProvider")
    wrong = in_bfloat16(rule("textbook", ("{0.25}", "{0.4}")))
    assert "differs" in verify(model, fuse_sdpa(wrong, device=device)).problem


def test_it_is_timed():
    model = in_bfloat16(rule("textbook"))
    found = benchmark(model, fuse_sdpa(model), dims={"B": 1, "S": 8})
    assert min(found.before.repeated, found.after.repeated) > 0
    assert ("float32 for bfloat16" in found.inputs) == (found.provider == "CPUExecutionProvider")


@pytest.mark.parametrize("values", [[1.5, -2, 1e30, -3.4028235e38], []])
def test_a_session_takes_and_gives_it_as_float32(values):
    model = parse("""<ir_version: 10, opset_import: ["": 18]> g (bfloat16[N] x) => (bfloat16[N] y)
        { wide = Cast <to = 1> (x) turned = Neg(wide) y = Cast <to = 16> (turned) }""")
    x = np.array(values, np.float32)
    found = Session(model.SerializeToString(), PROVIDER).run({"x": x})["y"]
    np.testing.assert_allclose(found, -x, rtol=1e-2)
