"""Running models, making their inputs, and comparing results."""

import copy
import functools
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_sdpa_fuse.backends.devices.providers import CUDA, HOST, WEBGPU
from onnx_sdpa_fuse.check.equivalents import replace_missing_operators
from onnx_sdpa_fuse.check.running import plugins
from onnx_sdpa_fuse.check.running.sessions import provider_here, provider_problem
from onnx_sdpa_fuse.symbolic import sizes

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "models"
# Fused models run on CUDA where there is one; the reference is always the CPU's.
PROVIDER = provider_here(CUDA)
OPTION_SETS = [
    {},
    {"lengths": "steady"},
    {"guards": False},
    {"device": "cpu"},
    {"target": "mha"},
    {"target": "attention"},
    {"target": "gqa"},
]
MASK_STYLES = ("open", "right", "left", "holes")
ort.set_default_logger_severity(4)


def needs_webgpu():
    """For the tests that run on the WebGPU provider. docs/webgpu.md says how to set it up."""
    problem = provider_problem(WEBGPU)
    return pytest.mark.skipif(problem is not None, reason=f"needs WebGPU, and {problem}")


def parse(text):
    return onnx.parser.parse_model(text)


def rule(name, *replacements):
    """A model of the rule book, with pairs of text replaced."""
    lines = next(ROOT.glob(f"rules/*/{name}.onnxtxt")).read_text().splitlines()
    text = "\n".join(line for line in lines if not line.startswith("#"))
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    return with_weights(parse(text))


def with_weights(model):
    """Store random numbers for each tensor that is only declared."""
    graph, random = model.graph, np.random.default_rng(0)
    known = {name for node in graph.node for name in node.output}
    known |= {each.name for each in (*graph.input, *graph.initializer)}
    for value in [each for each in graph.value_info if each.name not in known]:
        tensor = value.type.tensor_type
        array = random.uniform(-0.6, 0.6, [dim.dim_value for dim in tensor.shape.dim])
        array = array.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        graph.value_info.remove(value)
    return model


def with_static_sizes(model, sizes):
    model = copy.deepcopy(model)
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]
    return model


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def count(model, op_type):
    return sum(node.op_type == op_type for node in nodes(model.graph))


def session(model, provider=HOST, *, optimise=True):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    if provider.plugin:  # A device with the guaranteed limit, which keeps its shaders.
        settings = {"maxStorageBufferBindingSize": str(2**27), "preserveDevice": "1"}
        options.add_provider_for_devices([plugins.device_of(provider, ort)], settings)
        return ort.InferenceSession(source, options, enable_fallback=0)
    return ort.InferenceSession(source, options, [(provider.name, dict(provider.exact_options))])


def with_equivalents(model):
    """A copy in which the operators of CUDA alone are written out."""
    copy = ir.from_proto(model)
    replace_missing_operators(copy, HOST)
    return ir.to_proto(copy)


def runnable(model):
    return model if PROVIDER == CUDA else with_equivalents(model)


def visible_keys(shape, style, random):
    keys = shape[-1] if shape else 1
    kept = random.integers(1, keys + 1, (*shape[:-1], 1))
    visible = {
        "open": np.ones(shape, bool),
        "right": np.arange(keys) < kept,
        "left": np.arange(keys) >= keys - kept,
        "holes": random.random(shape) < 0.6,
    }[style].reshape(shape)
    if style == "holes" and shape:
        visible[(0,) * (len(shape) - 1)] = False  # A row without a visible key.
    return visible


def feed_for(model, sizes, style="open", fill=None, seed=0):
    """Random inputs; `fill` is what a float mask holds at hidden keys, by default the lowest."""
    random, feed = np.random.default_rng(seed), {}
    sizes = sizes | {"PS": sizes.get("P", 0) + sizes.get("S", 0)}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = tuple(dim.dim_value or sizes[dim.dim_param] for dim in tensor.shape.dim)
        if "mask" in value.name:
            content = visible_keys(shape, style, random)
            if dtype.kind == "f":
                content = np.where(content, 0, np.finfo(dtype).min if fill is None else fill)
        elif value.name == "positions":
            content = sizes["P"] + np.arange(shape[0])
        else:
            content = (
                random.standard_normal(shape) if dtype.kind == "f" else np.full(shape, seed % 2)
            )
        feed[value.name] = np.asarray(content).astype(dtype)
    return feed


def assert_close(expected, actual, tolerance):
    """Where the original is not a number, anything goes."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    defined = np.isfinite(expected)
    want, got = expected[defined].astype(float), actual[defined].astype(float)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(initial=1))


def assert_same_outputs(original, fused, feeds, tolerance=1e-4):
    reference, candidate = session(original, optimise=False), session(fused, PROVIDER)
    for feed in feeds:
        for pair in zip(reference.run(None, feed), candidate.run(None, feed), strict=True):
            assert_close(*pair, tolerance)


def to_float16(model):
    """A copy with float16 wherever `model` has float32, and the lowest value for the lowest."""
    half = onnx.ModelProto()
    half.CopyFrom(model)
    graphs = [half.graph, *(a.g for node in nodes(half.graph) for a in node.attribute if a.g.node)]
    for value in (
        value for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info)
    ):
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for tensor in half.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = onnx.numpy_helper.to_array(tensor)
            array = np.where(np.isfinite(array), np.maximum(array, -65504), array)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float16), tensor.name))
    for node in nodes(half.graph):
        if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT:
            node.attribute[0].i = onnx.TensorProto.FLOAT16
    return half


@functools.cache
def example(name):
    return onnx.load(MODELS / f"{name}.onnx")


OPERATIONS = {
    "min": min,
    "max": max,
    "broadcast": max,
    "floor": int.__floordiv__,
    "quotient": int.__floordiv__,
}


def evaluate(size, value_of):
    def atom(each):
        if isinstance(each, sizes.Symbol):
            return value_of(each)
        return OPERATIONS[each.operation](*(evaluate(part, value_of) for part in each.arguments))

    return sizes.substitute(size, atom)
