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


def bound_to(size, monkeypatch):
    """Let small inputs exceed what the device is sure to bind."""
    device = dataclasses.replace(DEVICES["webgpu"], largest_binding=size)
    monkeypatch.setitem(DEVICES, "webgpu", device)
