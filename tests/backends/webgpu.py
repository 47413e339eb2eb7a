"""Small models and settings for the tests of `--device webgpu`."""

import dataclasses

import numpy as np
import onnx

from onnx_sdpa_fuse.backends.devices.registry import DEVICES
from tests.support import parse


def model_of(inputs, body, opset=18, **weights):
    model = parse(
        f'<ir_version: 9, opset_import: ["": {opset}]> g ({inputs}) => (float[?,?,?] y) {{{body}}}'
    )
    for name, array in weights.items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def layers(width, sign=lambda weights: weights):
    """Two layers, of which the second sums `width` terms."""
    random = np.random.default_rng(0)
    return model_of(
        "float[B,S,8] x",
        "h = MatMul(x, up) a = Sigmoid(h) y = MatMul(a, down)",
        up=random.standard_normal((8, width)),
        down=sign(random.standard_normal((width, 8))) / 50,
    )


def layer_norm(source, result):
    """The nodes of one that is written out, as before opset 17."""
    nodes = """@m = ReduceMean<axes=[-1]>(SOURCE) @c = Sub(SOURCE, @m) @s = Mul(@c, @c)
        @v = ReduceMean<axes=[-1]>(@s) @e = Add(@v, epsilon) @d = Sqrt(@e) @n = Div(@c, @d)
        @g = Mul(@n, gain) @ = Add(@g, shift)"""
    return nodes.replace("SOURCE", source).replace("@", result)


def normed(body):
    """`body` makes `h`, which a LayerNorm then reads."""
    random = np.random.default_rng(0)
    return model_of(
        "float[B,S,64] x",
        f"{body} {layer_norm('h', 'y')}",
        opset=14,
        small=random.standard_normal((64, 64)) / 1e4,
        level=np.full(64, 1000.0),
        gain=random.standard_normal(64),
        shift=random.standard_normal(64),
        epsilon=1e-12,
    )


def change_device(monkeypatch, **fields):
    monkeypatch.setitem(DEVICES, "webgpu", dataclasses.replace(DEVICES["webgpu"], **fields))


def bound_to(size, monkeypatch):
    """Let small inputs exceed what the device is sure to bind."""
    change_device(monkeypatch, largest_binding=size)
