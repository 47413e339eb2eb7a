"""No result has the Transpose, Cast and MatMul on which onnxruntime crashes as it loads them."""

import itertools
import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from tests.support import assert_same_outputs, count, parse, with_weights

STEPS = [
    "Identity(t)",
    "Mul(t, quarter)",
    "Div(t, quarter)",
    "Dropout(t)",
    "Transpose <perm = [0,2,1]> (t)",
]
LOAD = "import sys, onnxruntime; [onnxruntime.InferenceSession(each) for each in sys.argv[1:]]"
FEED = {"x": np.random.default_rng(0).standard_normal((32, 5, 32), "f")}


def model_of(source, step, factors="c, w", opset=18):
    return with_weights(
        parse(
            f"""<ir_version: 9, opset_import: ["": {opset}]>
            g (float[32,S,32] x) => (float[?,?,?] y) <float[32,32] w, float quarter = {{0.25}}>
            {{ r = {source} t = Transpose <perm = [1,0,2]> (r) c = {step}
               y = MatMul({factors}) }}"""
        )
    )


@pytest.mark.parametrize("flag", ["float16", "fast"])
def test_converted_products_load(flag, tmp_path):
    models = [model_of(*each) for each in itertools.product(["Relu(x)", "Squeeze(x)"], STEPS)]
    models.append(model_of("Relu(x)", "Dropout(t)", "w, c", opset=11))
    results = [fuse_sdpa(model, **{flag: True}) for model in models]
    paths = [tmp_path / f"{number}.onnx" for number in range(len(results))]
    list(map(onnx.save, results, paths))
    assert subprocess.run([sys.executable, "-c", LOAD, *paths]).returncode == 0
    for model, result in zip(models, results, strict=True):
        assert_same_outputs(model, result, [FEED], 1e-2)
        assert fuse_sdpa(result, **{flag: True}) == result


def test_a_product_of_equal_ranks_keeps_its_transpose():
    assert count(fuse_sdpa(model_of("Relu(x)", "Neg(t)", "c, c"), float16=True), "Squeeze") == 0
