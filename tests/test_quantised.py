"""Quantised models under each option, with onnxruntime's quantisers before this tool or after."""

import copy
import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from tests.passes.cache.models import Loop
from tests.support import assert_close, count, example, feed_for, nodes, rule

KERNELS = ("MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "GatherBlockQuantized")


def saved_by(write):
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "model.onnx"))
        return onnx.load(path)


def in_int8(model, **settings):
    quantise = functools.partial(quantization.quantize_dynamic, op_types_to_quantize=["MatMul"])
    return saved_by(lambda path: quantise(copy.deepcopy(model), path, **settings))


def in_4_bits(model, **settings):
    quantiser = MatMulNBitsQuantizer(copy.deepcopy(model), block_size=16, **settings)
    quantiser.process()
    return quantiser.model.model


def as_loaded(model):
    def write(path):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    return saved_by(write)


def at_opset_21(model):
    """The quantiser's 4-bit types need it."""
    return onnx.version_converter.convert_version(model, 21)


WAYS = {
    "int8": in_int8,
    "int8 by column": functools.partial(in_int8, per_channel=True),
    "4 bits": in_4_bits,
    "4 bits and embedding": lambda model: in_4_bits(
        at_opset_21(model), op_types_to_quantize=("MatMul", "Gather")
    ),
    "4 bits behind DequantizeLinear": lambda model: in_4_bits(
        at_opset_21(model), is_symmetric=True, quant_format=quantization.QuantFormat.QDQ
    ),
}


@functools.cache
def quantised(name, way):
    return WAYS[way](example(name))


def kinds(model, **options):
    return {each.kind for each in analyze(model, **options).rewrites}


def quantised_kernels(model):
    """The branches of a guard repeat a layer, which counts once."""
    found = (node for node in nodes(as_loaded(model).graph) if node.op_type in KERNELS)
    return len({node.input[0 if "Gather" in node.op_type else 1] for node in found})


def dense_weights(model):
    """How many weights of products are still floats, or are computed from floats at load."""
    loaded = as_loaded(model)
    stored = {each.name: each for each in loaded.graph.initializer}
    products = (node for node in nodes(loaded.graph) if node.op_type in ("MatMul", "FusedMatMul"))
    return sum(np.prod(stored[n.input[1]].dims) for n in products if n.input[1] in stored)


@pytest.mark.parametrize("name", ["encoder", "decoder"])
@pytest.mark.parametrize("way", WAYS)
def test_with_no_flag_every_layer_keeps_its_quantised_kernel(name, way):
    model = quantised(name, way)
    fused = fuse_sdpa(model)
    assert count(fused, "Softmax") == 0
    assert quantised_kernels(fused) == quantised_kernels(model) > 0
    assert verify(model, fused).passed


@pytest.mark.parametrize("way", WAYS)
def test_an_encoder_skips_its_padding(way):
    model, options = quantised("encoder", way), {"skip_padding": True, "device": "cpu"}
    assert "skipped padding" in kinds(model, **options)
    assert verify(model, fuse_sdpa(model, fast=True, **options)).passed


@pytest.mark.parametrize("way", WAYS)
def test_a_decoder_joins_its_layers_and_shares_its_cache(way):
    model, options = quantised("decoder", way), {"shared_cache": 32, "device": "cpu"}
    assert {"rotary embedding", "joined layers", "shared cache"} <= kinds(model, **options)
    fused = fuse_sdpa(model, **options)
    assert quantised_kernels(fused) == quantised_kernels(model) - 4  # Three became one, twice.
    assert verify(model, fused).passed


@pytest.mark.parametrize("way", [*WAYS, "int8, optimised"])
def test_joining_changes_no_value(way):
    """The first layer's keys and values come straight from the joined product."""
    is_optimised = way not in WAYS
    model = as_loaded(quantised("decoder", "int8")) if is_optimised else quantised("decoder", way)
    assert "joined layers" in kinds(model, shared_cache=8)
    ids, mask = np.arange(8).reshape(2, 4), np.ones((2, 4), np.int64)
    loops = Loop(model, 2), Loop(fuse_sdpa(model, shared_cache=8), 2, 8)
    for loop in loops:
        loop.run(ids, mask)
    for name in ("past_key_values.0.key", "past_key_values.0.value"):
        assert_close(loops[0].caches[name], loops[1].caches[name][:, :, :4], 1e-6)


def test_layers_that_are_quantised_unlike_each_other_stay_apart():
    dense = example("decoder")
    stored = {each.name for each in dense.graph.initializer}
    layers = [n.name for n in dense.graph.node if n.op_type == "MatMul" and n.input[1] in stored]
    model = in_4_bits(dense, nodes_to_exclude=layers[:1])
    report = analyze(model, shared_cache=8)
    assert "not quantised alike" in " ".join(each.reason for each in report.near_misses)
    assert verify(model, fuse_sdpa(model, shared_cache=32)).passed


@pytest.mark.parametrize("way", [way for way in WAYS if "4 bits" in way])
def test_under_float16_scales_and_activations_are_float16(way):
    model = quantised("decoder", way)
    half = fuse_sdpa(model, float16=True)
    types = {each.name: each.data_type for each in half.graph.initializer}
    places = {"MatMulNBits": 2, "GatherBlockQuantized": 2, "DequantizeLinear": 1}
    scales = [n.input[places[n.op_type]] for n in nodes(half.graph) if n.op_type in places]
    assert {types[name] for name in scales} == {onnx.TensorProto.FLOAT16}
    assert verify(model, half).passed


@pytest.mark.parametrize("quantise", [in_int8, in_4_bits])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("encoder", {}),
        ("encoder", {"fast": True, "skip_padding": True}),
        ("vision", {"fast": True}),
        ("decoder", {"layers": True}),
        ("decoder", {"fast": True, "shared_cache": 32}),
    ],
    ids=str,
)
def test_quantised_last_no_more_weights_stay_floats(name, options, quantise):
    last = quantise(fuse_sdpa(example(name), device="cpu", **options))
    first = quantise(example(name))
    assert dense_weights(last) <= dense_weights(first)
    assert name == "vision" or verify(first, last).passed  # Its patches are now a layer too.


def with_wrong_scale(model):
    """By 4%, which is less than rounding to 8 bits does."""
    node = next(node for node in model.graph.node if node.op_type == "Attention")
    node.attribute.add(name="scale", f=0.26, type=onnx.AttributeProto.FLOAT)


def with_wrong_mask(model):
    node = next(node for node in model.graph.node if node.op_type == "Attention")
    del node.input[3:]


@pytest.mark.parametrize(
    ("way", "spoil"), list(itertools.product(WAYS, (with_wrong_scale, with_wrong_mask)))
)
def test_quantisation_noise_hides_no_wrong_block(way, spoil):
    model = quantised("encoder", way)
    fused = fuse_sdpa(model, device="cpu")
    spoil(fused)
    assert not verify(model, fused).passed


class Samples(quantization.CalibrationDataReader):
    def __init__(self, model):
        self._feeds = iter([feed_for(model, {"B": 2, "S": 5, "T": 5})])

    def get_next(self):
        return next(self._feeds, None)


def test_attention_that_is_quantised_itself_stays_and_says_so():
    dense = rule("textbook")
    model = saved_by(lambda path: quantization.quantize_static(dense, path, Samples(dense)))
    (unfused,) = analyze(model).unfused
    assert "quantis" in unfused.reason
    assert fuse_sdpa(model) == model
