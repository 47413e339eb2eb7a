"""Experts that are 4 or 8 bits already become one QMoE node, with the same codes."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from tests.passes.layers.experts import (
    ON_THE_CPU,
    assert_agree,
    model_of,
    store,
    stored,
    without_unused,
)
from tests.support import count

INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4
RANDOM = np.random.default_rng(0)


def wide_model(spelling):
    """Tokens have 64 channels, and experts 192: an odd number of blocks of 64."""
    sizes = [("24", "192"), ("48", "384"), ("32", "64")]
    return model_of(sizes, spelling, opset=21)


def weights_of(model):
    return {
        each.name: tuple(each.dims)
        for each in model.graph.initializer
        if len(each.dims) > 1 and each.name != "router"
    }


def scales_of(shape, bits):
    return (RANDOM.uniform(-0.3, 0.3, shape) / 2**bits).astype("f")


def packed(bits=4, block=64, zero_points=True, **settings):
    model = wide_model("looped")
    shapes = weights_of(model)
    for node in (each for each in model.graph.node if each.input[-1] in shapes):
        (inputs, outputs), name = shapes[node.input[1]], node.input[1]
        blocks = -(-inputs // block)
        store(
            model, name, RANDOM.integers(256, size=(outputs, blocks, block * bits // 8), dtype="B")
        )
        store(model, f"{name}_scales", scales_of(outputs * blocks, bits))
        store(
            model,
            f"{name}_zeros",
            RANDOM.integers(256, size=outputs * -(-blocks * bits // 8), dtype="B"),
        )
        names = [*node.input, f"{name}_scales", *([f"{name}_zeros"] if zero_points else [])]
        sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": block} | settings
        node.CopyFrom(
            helper.make_node("MatMulNBits", names, node.output, domain="com.microsoft", **sizes)
        )
    return without_unused(model)


def coded(spelling, dtype, block, axis, *, zero_points=True, in_gathers=False):
    """Blocks run along `axis`. Without blocks, each index along it has a scale."""
    model, limits = wide_model(spelling), ml_dtypes.iinfo(dtype)
    for name, shape in weights_of(model).items():
        blocks = (
            [n // block if at == axis else n for at, n in enumerate(shape)]
            if block
            else shape[axis]
        )
        names = [f"{name}_codes", f"{name}_scales", *([f"{name}_zeros"] if zero_points else [])]
        store(model, names[0], RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype))
        store(model, names[1], scales_of(blocks, limits.bits))
        store(
            model,
            f"{name}_zeros",
            RANDOM.integers(limits.min, limits.max + 1, blocks).astype(dtype),
        )
        model.graph.initializer.remove(next(e for e in model.graph.initializer if e.name == name))
        if in_gathers:
            (node,) = (each for each in model.graph.node if name in each.input)
            names.insert(1, node.input[1])
            settings = {"domain": "com.microsoft", "block_size": block, "quantize_axis": axis}
            node.CopyFrom(helper.make_node("GatherBlockQuantized", names, node.output, **settings))
        else:
            node = helper.make_node("DequantizeLinear", names, [name], axis=axis, block_size=block)
            model.graph.node.insert(0, node)
    return without_unused(model)


FORMS = {
    "packed": packed,
    "packed, symmetric": lambda: packed(block=32, zero_points=False),
    "blocks in a loop": lambda: coded("looped", INT4, 64, 0),
    "channels in a loop": lambda: coded("looped", np.int8, 0, 1),
    "channels of 4 bits": lambda: coded("looped", UINT4, 0, 1),
    "a dequantised stack": lambda: coded("gathered", UINT4, 32, 2),
    "a dense stack": lambda: coded("dense", INT4, 32, 1, zero_points=False),
    "quantised gathers": lambda: coded("gathered", INT4, 32, 2, in_gathers=True),
}
NEAR_MISSES = {
    "would round the inputs": lambda: packed(bits=8),
    "4 or 8 bits": lambda: packed(bits=2, zero_points=False),
    "no whole blocks": lambda: packed(block=128),
    "do not run along the inputs": lambda: coded("gathered", INT4, 32, 1),
    "blocks of weights do not run": lambda: coded("gathered", INT4, 32, 1, in_gathers=True),
    "have no zero points": lambda: coded("gathered", UINT4, 32, 2, zero_points=False),
    "rearranged as the model runs": lambda: coded("grouped", INT4, 32, 1),
}


def size_of(model):
    return sum(len(each.raw_data) for each in model.graph.initializer)


@pytest.mark.parametrize("name", FORMS)
def test_a_form_becomes_one_node_of_the_same_size(name):
    fused = fuse_sdpa(model := FORMS[name](), **ON_THE_CPU)
    (node,) = (each for each in fused.graph.node if each.op_type == "QMoE")
    assert helper.get_node_attr_value(node, "weights_prepacked") == 0
    assert {*node.input[2:7]} - {""} <= {each.name for each in fused.graph.initializer}
    assert size_of(fused) < 1.02 * size_of(model)
    assert_agree(model, fused)


@pytest.mark.parametrize("bits", [4, 8])
def test_layers_that_round_their_inputs_still_do(bits):
    fused = fuse_sdpa(model := packed(bits, accuracy_level=4), **ON_THE_CPU)
    assert count(fused, "QMoE") == 1
    assert verify(model, fused).passed


@pytest.mark.parametrize("words", NEAR_MISSES)
def test_a_near_miss_stays_and_the_report_says_why(words):
    (left,) = analyze(NEAR_MISSES[words](), **ON_THE_CPU).left_layers
    assert words in left.reason


def test_cuda_gets_the_node_in_float16():
    fused = fuse_sdpa(model := packed(block=32), fast=True)
    assert (count(fused, "QMoE"), count(fused, "TopK")) == (1, 0)
    assert verify(model, fused).passed


def test_zero_points_of_zero_are_no_obstacle():
    model = coded("looped", np.int8, 0, 1)
    for name in [each.name for each in model.graph.initializer if each.name.endswith("_zeros")]:
        store(model, name, stored(model, name) * 0)
    fused = fuse_sdpa(model, **ON_THE_CPU)
    assert [len(each.input) for each in fused.graph.node if each.op_type == "QMoE"] == [7]
    assert_agree(model, fused)


@pytest.mark.parametrize(("block", "words"), [(16, "blocks of 32"), (64, "bytes of zero points")])
def test_what_cuda_would_get_wrong_stays(block, words):
    (left,) = analyze(packed(block=block), fast=True).left_layers
    assert words in left.reason
