"""Flat images are ordinary. GENERATED_NETWORKS=1000 runs more than the default."""

import os

import numpy as np
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests import support
from tests.passes.layers.images import IMAGES, Network
from tests.support import assert_close, count, rule, runnable, session, to_float16

COUNT, QUICK = int(os.environ.get("GENERATED_NETWORKS", 150)), 20
SEEDS = [pytest.param(e, marks=[pytest.mark.sweep] if e >= QUICK else []) for e in range(COUNT)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_network_keeps_its_outputs(seed):
    network = Network(seed)
    model = network.model()
    reference = session(model, optimise=False)
    candidate = session(runnable(fuse_sdpa(model, fast=True)), support.PROVIDER)
    for feed in map(network.feed, IMAGES):
        assert_close(reference.run(None, feed)[0], candidate.run(None, feed)[0], 2e-2)


def norm_of(sides):
    return to_float16(
        support.parse(f"""<ir_version: 9, opset_import: ["": 18]>
            norm (float[B,8,{sides}] x) => (float[B,8,{sides}] y)
            <int64[3] groups = {{0, 2, -1}}, float[2] gain = {{1, 2}}, float[2] shift = {{0, 3}}>
            {{ grouped = Reshape(x, groups) normed = InstanceNormalization(grouped, gain, shift)
               shape = Shape(x) y = Reshape(normed, shape) }}""")
    )


@pytest.mark.parametrize("level", [0, 3, -700, 60000])
def test_a_constant_group_gives_its_shift(level):
    fused = fuse_sdpa(norm_of("H,W"), fast=True)
    assert count(fused, "InstanceNormalization") == 0
    feed = {"x": np.full((1, 8, 32, 32), level, np.float16)}
    (result,) = session(runnable(fused), support.PROVIDER).run(None, feed)
    np.testing.assert_allclose(result.reshape(2, -1) - [[0], [3]], 0, atol=1e-2)


def test_centring_does_not_overflow():
    model, image = norm_of("H,W"), np.full((1, 8, 4, 4), 60000, np.float16)
    image[:, :, 0] *= -1
    support.assert_same_outputs(model, runnable(fuse_sdpa(model, fast=True)), [{"x": image}], 1e-2)


@pytest.mark.parametrize(
    ("sides", "is_fused"),
    [("L", False), ("1,L", False), ("16001", False), ("16000", True), ("7", True), ("H,W", True)],
)
def test_a_length_that_may_be_prime_keeps_its_norm(sides, is_fused):
    assert bool(analyze(norm_of(sides), fast=True).cuda_operators) == is_fused


def test_a_flattened_image_is_no_prime_length():
    model = rule(
        "group_norm",
        (
            "grouped = Reshape(total, groups)",
            "line = Reshape(total, flat) grouped = Reshape(line, groups)",
        ),
        (
            "back = Reshape(normed, shape)",
            "along = Shape(line) long = Reshape(normed, along) back = Reshape(long, shape)",
        ),
        ("int64[3] groups", "int64[3] flat = {0, 0, -1}, int64[3] groups"),
        ("float[B,12,S,6] x", "float[B,12,S,T] x"),
    )
    assert count(fuse_sdpa(model, fast=True), "InstanceNormalization") == 0


@pytest.mark.parametrize(
    ("name", "content", "norms"),
    [
        ("bias", 0.01, 1),
        ("bias", 5, 2),
        ("other_weights", 0.25, 2),
        ("other_weights", 0, 1),
        ("other_weights", np.eye(12)[..., None, None], 2),
        ("other_weights", np.resize([1, -1], (12, 1, 1)), 2),
    ],
)
def test_only_layers_that_tell_the_channels_apart_spare_the_centring(name, content, norms):
    model = rule("group_norm")
    (tensor,) = (each for each in model.graph.initializer if each.name == name)
    tensor.raw_data = np.full(tensor.dims, content, np.float32).tobytes()
    fused = fuse_sdpa(to_float16(model), fast=True)
    assert count(fused, "GroupNorm") + count(fused, "SkipGroupNorm") == norms
