"""Query, key and value projections as one product, alone and beside routes that cannot pack."""

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.timing.kernels import observe
from onnx_sdpa_fuse.routes import dispatch
from tests import support

PACKED, MHA = "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"
BY_LENGTH = ["Attention"] * 2  # For right padding, and for any other once it is sorted.
PROJECTIONS = {
    "three": """q0# = MatMul(x#, wq) q# = Add(q0#, bq) k0# = MatMul(x#, wk) k# = Add(bk, k0#)
        v0# = MatMul(x#, wv) v# = Add(v0#, bv)""",
    "no key bias": """q0# = MatMul(x#, wq) q# = Add(q0#, bq) k# = MatMul(x#, wk)
        v0# = MatMul(x#, wv) v# = Add(v0#, bv)""",
    "transposed": """r# = Reshape(x#, by_token) q1# = Gemm <transB = 1> (r#, wq, bq)
        k1# = Gemm <transB = 1> (r#, wk, bk) v1# = Gemm(r#, wv, bv) s# = Shape(x#)
        q# = Reshape(q1#, s#) k# = Reshape(k1#, s#) v# = Reshape(v1#, s#)""",
    "one": """p0# = MatMul(x#, w) p# = Add(p0#, b)
        q#, k#, v# = Split <axis = 2, num_outputs = 3> (p#)""",
}
UNPACKABLE = {
    "no bias": "q# = MatMul(x#, wq) k# = MatMul(x#, wk) v# = MatMul(x#, wv)",
    "residual": PROJECTIONS["no key bias"].replace("Add(v0#, bv)", "Add(v0#, x#)"),
    "other source": "z# = Neg(x#)" + PROJECTIONS["no key bias"].replace("x#, wk", "z#, wk"),
    "scaled": PROJECTIONS["transposed"].replace("Gemm(", "Gemm <alpha = 0.5> ("),
}
_ATTENTION = """
    q4# = Reshape(q#, by_head) k4# = Reshape(k#, by_head) v4# = Reshape(v#, by_head)
    qt# = Transpose <perm = [0, 2, 1, 3]> (q4#) kt# = Transpose <perm = [0, 2, 3, 1]> (k4#)
    vt# = Transpose <perm = [0, 2, 1, 3]> (v4#) product# = MatMul(qt#, kt#)
    scores# = Add(product#, bias) weights# = Softmax(scores#) heads# = MatMul(weights#, vt#)
    merged# = Transpose <perm = [0, 2, 1, 3]> (heads#) y# = Reshape(merged#, flat)
"""


def encoder(projection, width=32, length="S", bias="bias = Identity(padding)"):
    """Two float16 layers that share a padding mask."""
    first, second = ((projection + _ATTENTION).replace("#", f"_{at}") for at in (1, 2))
    model = support.parse(f"""<ir_version: 9, opset_import: ["": 18]>
        encoder (float[B,{length},{width}] x_1, int64[B,{length}] mask)
          => (float[B,{length},{width}] y_2)
        <float zero = {{0}}, float lowest = {{-65504}}, int64[2] middle = {{1, 2}},
         int64[4] by_head = {{0, 0, -1, 16}}, int64[3] flat = {{0, 0, -1}},
         int64[2] by_token = {{-1, {width}}}>
        {{ flags = Cast <to = 9> (mask) keep = Unsqueeze(flags, middle)
           padding = Where(keep, zero, lowest) {bias}
           {first} x_2 = Add(y_1, x_1) {second} }}""")
    random = np.random.default_rng(0)
    for part, columns in {"q": width, "k": width, "v": width, "": 3 * width}.items():
        for name, shape in {f"w{part}": (width, columns), f"b{part}": (columns,)}.items():
            if any(name in node.input for node in model.graph.node):
                array = random.standard_normal(shape, np.float32) / (2 * shape[0] ** 0.5)
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return support.to_float16(model)


def operators(model):
    return [route.operator for route in analyze(model, lengths="steady").fused[0].routes]


def assert_fuses_exactly(model, length, **options):
    fused = fuse_sdpa(model, lengths="steady", **options)
    onnx.checker.check_model(fused, full_check=True)
    feeds = [support.feed_for(model, {"B": 3, "S": length}, s) for s in ("open", "right", "left")]
    support.assert_same_outputs(model, fused, feeds, 5e-3)
    assert fuse_sdpa(fused, lengths="steady", **options) == fused
    return fused


@pytest.mark.parametrize("has_cudnn", [True, False])
@pytest.mark.parametrize("guards", [True, False])
@pytest.mark.parametrize("length", [1, 13, 16])
@pytest.mark.parametrize("name", PROJECTIONS)
def test_outputs_stay_and_no_projection_runs_twice(name, length, guards, has_cudnn, monkeypatch):
    monkeypatch.setenv("ORT_ENABLE_CUDNN_FLASH_ATTENTION", str(int(has_cudnn)))
    fused = assert_fuses_exactly(encoder(PROJECTIONS[name]), length, guards=guards)
    assert "MatMul" not in {node.op_type for node in fused.graph.node}


@pytest.mark.parametrize("name", PROJECTIONS)
def test_only_the_routes_with_key_lengths_are_not_packed(name):
    assert operators(encoder(PROJECTIONS[name])) == [PACKED, *BY_LENGTH, PACKED]


@pytest.mark.parametrize("name", UNPACKABLE)
def test_other_projections_stay_outside(name):
    model = encoder(UNPACKABLE[name])
    assert operators(model) == [MHA, *BY_LENGTH, MHA]
    assert_fuses_exactly(model, 13)


def test_large_weights_are_not_held_twice(monkeypatch):
    monkeypatch.setattr(dispatch, "_MOST_WEIGHTS_HELD_TWICE", 2 * 3 * 32 * 32)
    assert operators(encoder(PROJECTIONS["three"])) == [PACKED, *BY_LENGTH, PACKED]
    assert operators(encoder(PROJECTIONS["three"], width=48)) == [MHA, *BY_LENGTH, MHA]
    assert operators(encoder(PROJECTIONS["three"], width=48, length=128)) == [PACKED, PACKED]


def test_a_bias_that_differs_by_query_is_padded_both_ways():
    bias = """number = Cast <to = 1> (mask) ramp = Cos(number) columns = Unsqueeze(ramp, middle)
        rows = Transpose <perm = [0, 1, 3, 2]> (columns) shift = Mul(rows, columns)
        bias = Add(padding, shift)"""
    model = encoder(PROJECTIONS["three"], bias=bias)
    assert operators(model)[-1] == PACKED
    assert_fuses_exactly(model, 13)


def test_only_unaligned_lengths_are_padded():
    models = (encoder(PROJECTIONS["three"], length=length) for length in ("S", 128))
    padded = [support.count(fuse_sdpa(each, lengths="steady"), "Pad") > 0 for each in models]
    assert padded == [True, False]


@pytest.mark.skipif(support.PROVIDER != CUDA, reason="needs onnxruntime with CUDA")
@pytest.mark.parametrize("style", ["open", "right", "left"])
def test_no_route_falls_to_the_math_kernel_without_cudnn(style, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_ENABLE_CUDNN_FLASH_ATTENTION", "0")
    model = encoder(PROJECTIONS["three"])
    onnx.save(fuse_sdpa(model, lengths="steady"), path := tmp_path / "fused.onnx")
    runs, on_cpu = observe(path, support.feed_for(model, {"B": 3, "S": 301}, style), CUDA)
    assert [run.kernel in ("flash", "memory-efficient") for run in runs] == [True, True]
    assert on_cpu == []
