"""What only a GPU can show: the kernels that run, placement, and shapes that abort operators."""

import os

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.check.running.sessions import RunError, Session
from onnx_sdpa_fuse.check.timing.kernels import observe
from tests import support
from tests.backends.test_cuda_graphs import TAILS, with_tail
from tests.support import feed_for, rule, to_float16, with_static_sizes

pytestmark = pytest.mark.skipif(support.PROVIDER != CUDA, reason="needs onnxruntime with CUDA")
# Set it to the GPU's, such as 75 for a T4, unless that is Hopper or later.
CAPABILITY = int(os.environ.get("CUDA_CAPABILITY", 90))
IS_OLDER = CAPABILITY < 90
PREDICTION = "kernel_on_turing" if CAPABILITY < 80 else "kernel_without_cudnn"
FORMS = ["split_heads", "mask_padding", "mask_where", "causal", "window", "soft_cap", "sinks"]
FORMS += [
    "grouped_heads",
    "growing_cache",
    "fixed_cache",
    "rotary",
    "packed_projection",
    "odd_sizes",
]


def to_bfloat16(model):
    """Casts at both ends, as NumPy cannot feed the type."""
    inner = onnx.load_from_string(model.SerializeToString())
    graph, nodes = inner.graph, list(inner.graph.node)
    floats = [v.name for v in graph.input if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = np.maximum(onnx.numpy_helper.to_array(tensor), -3e38)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(dtype), tensor.name))
    outer = [*floats, *(value.name for value in graph.output)]
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [f"{name}_16" if name in outer else name for name in names]
        if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT:
            node.attribute[0].i = onnx.TensorProto.BFLOAT16
    down = [
        onnx.helper.make_node("Cast", [n], [f"{n}_16"], to=onnx.TensorProto.BFLOAT16)
        for n in floats
    ]
    up = [
        onnx.helper.make_node("Cast", [f"{v.name}_16"], [v.name], to=onnx.TensorProto.FLOAT)
        for v in graph.output
    ]
    return onnx.helper.make_model(
        onnx.helper.make_graph(
            down + nodes + up, "g", graph.input, graph.output, graph.initializer
        ),
        opset_imports=inner.opset_import,
        ir_version=inner.ir_version,
    )


@pytest.mark.parametrize("has_cudnn", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"lengths": "varying"}, {"lengths": "steady"}, {"target": "mha"}, {"device": "cuda-sm75"}],
    ids=str,
)
@pytest.mark.parametrize("convert", [lambda model: model, to_float16], ids=["float32", "float16"])
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("length", [256, 640])
def test_expected_kernels_run_and_nothing_falls_to_the_cpu(
    length, name, convert, options, has_cudnn, tmp_path, monkeypatch
):
    if has_cudnn and IS_OLDER:
        pytest.skip("cuDNN attention is the default only from Hopper on")
    monkeypatch.setenv("ORT_ENABLE_CUDNN_FLASH_ATTENTION", str(int(has_cudnn)))
    sizes = {"B": 2, "S": length, "T": 77, "P": 0}
    model = with_static_sizes(convert(rule(name)), {"S": length, "T": 77})
    report = analyze(model, **options)
    onnx.save(fuse_sdpa(model, **options), path := tmp_path / "fused.onnx")
    for block in report.fused:
        expected = [getattr(each, "kernel" if has_cudnn else PREDICTION) for each in block.routes]
        for style in ("open", "holes"):
            (run,), on_cpu = observe(path, feed_for(model, sizes, style), CUDA)
            assert run.kernel in expected, block.routes
            assert on_cpu == []


@pytest.mark.parametrize("has_cudnn", [True, False])
@pytest.mark.parametrize("target", ["auto", "mha"])
@pytest.mark.parametrize("convert", [lambda model: model, to_float16], ids=["float32", "float16"])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mask_added", {"S": 4096, "T": 77}),
        ("mask_where", {"S": 256, "T": 301}),
        ("nan_guard", {"S": 512, "T": 512}),
        ("growing_cache", {"S": 256, "P": 5}),
        ("growing_cache", {"S": 1, "P": 299}),
        ("fixed_cache", {"S": 1, "P": 299}),
        ("fixed_cache", {"S": 40, "P": 299}),
        ("sinks", {"S": 256}),
        ("window", {"S": 300}),
    ],
    ids=str,
)
def test_long_and_unaligned_lengths_run(name, sizes, convert, target, has_cudnn, monkeypatch):
    monkeypatch.setenv("ORT_ENABLE_CUDNN_FLASH_ATTENTION", str(int(has_cudnn)))
    model, is_half = convert(rule(name)), convert is to_float16
    styles = ("open", "right") if is_half else support.MASK_STYLES
    feeds = [feed_for(model, {"B": 2} | sizes, style) for style in styles]
    support.assert_same_outputs(
        model, fuse_sdpa(model, target=target), feeds, 2e-2 if is_half else 1e-4
    )


@pytest.mark.parametrize("options", [{}, {"lengths": "steady"}], ids=str)
@pytest.mark.parametrize(
    "name", ["split_heads", "mask_padding", "mask_where", "growing_cache", "odd_sizes"]
)
def test_bfloat16_stays_on_cuda_and_close_to_float32(name, options, tmp_path):
    model = rule(name)
    fused = fuse_sdpa(to_bfloat16(model), **options)
    assert support.count(fused, "Softmax") == 0
    feeds = [
        feed_for(model, {"B": 2, "S": 37, "T": 21, "P": 3}, s, -np.inf)
        for s in ("open", "right", "left")
    ]
    support.assert_same_outputs(model, fused, feeds, 5e-2)
    onnx.save(fused, path := tmp_path / "fused.onnx")
    assert observe(path, feeds[-1], CUDA)[1] == []


def test_a_cpu_node_in_a_branch_waits_for_its_inputs():
    """In float32, GroupQueryAttention has no CUDA kernel. Its past is slow to arrive."""
    late_past = """wide = Constant <value_ints = [2048, 2048]> () seed = ReduceMax(v)
        faint = Mul(seed, zero) m0 = Expand(faint, wide) m1 = MatMul(m0, m0) m2 = MatMul(m1, m1)
        m3 = MatMul(m2, m2) late = ReduceMax(m3) late_v = Add(past_v, late)
        present_v = Concat <axis = 2> (late_v, v)"""
    model = rule("growing_cache", ("present_v = Concat <axis = 2> (past_v, v)", late_past))
    fused = fuse_sdpa(model, target="gqa", device="cpu")
    assert support.count(fused, "GroupQueryAttention") == 1
    feeds = [feed_for(model, {"B": 2, "S": 1, "P": 40}, seed=seed) for seed in range(4)]
    support.assert_same_outputs(model, fused, feeds)


def is_accepted_for_capture(model):
    try:
        Session(model.SerializeToString(), CUDA, settings={"enable_cuda_graph": 1})
    except RunError as error:
        assert "graph capture" in str(error)
        return False
    return True


@pytest.mark.parametrize("tail", TAILS)
def test_the_report_knows_whether_a_capture_is_accepted(tail):
    model = with_tail(tail)
    is_expected = analyze(model, guards=False).cuda_graph_blocker is None
    assert is_accepted_for_capture(fuse_sdpa(model, guards=False)) == is_expected


@pytest.mark.parametrize("convert", [lambda model: model, to_float16], ids=["float32", "float16"])
@pytest.mark.parametrize("name", FORMS)
def test_without_guards_a_capture_is_accepted_wherever_it_was(name, convert):
    model = convert(rule(name))
    fused = fuse_sdpa(model, guards=False)
    assert is_accepted_for_capture(fused) or not is_accepted_for_capture(model)
