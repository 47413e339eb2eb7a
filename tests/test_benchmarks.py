"""The benchmarks' exports travel without their weights, and the one for WebGPU runs."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from benchmarks import seeded
from tests.support import ROOT, needs_webgpu


def test_weights_come_back_however_an_exporter_has_stored_them(tmp_path):
    checkpoint = seeded.Checkpoint({}, {"q": ((8, 4), 0, 1), "k": ((2, 4), 0, 1)})
    query, key = checkpoint["q"], checkpoint["k"]
    packed = np.concatenate([key, query]).T.astype(np.float16)
    arrays = {"plain": query, "turned": key.T, "packed": packed, "own": np.vstack([key, 2 * key])}
    tensors = [onnx.numpy_helper.from_array(each, name) for name, each in arrays.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "weights", [], [], tensors))
    seeded.save_emptied(model, checkpoint, path := tmp_path / "model.onnx.xz")
    assert [e.name for e in seeded.load_emptied(path).graph.initializer if e.raw_data] == ["own"]
    for tensor in seeded.load_filled(path).graph.initializer:
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), arrays[tensor.name])


@pytest.mark.torch
@pytest.mark.webgpu
@needs_webgpu()
def test_each_variant_on_webgpu_is_timed_and_right(tmp_path):
    exports, results = tmp_path / "exports", tmp_path / "results.json"
    for command in (
        ["benchmarks.webgpu_models", exports, "whisper", "--small"],
        ["benchmarks.webgpu", exports, "--out", results],
    ):
        subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=True)
    rows = json.loads(results.read_text())["rows"]
    assert len(rows) == 5
    assert [row for row in rows if not (row["milliseconds"] and row["error"] < 0.03)] == []


@pytest.mark.torch
def test_a_family_is_timed_and_right(tmp_path):
    results = tmp_path / "results.json"
    command = ["benchmarks", "families", "--only", "^clip-text (float32|fast)$", "--out", results]
    subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=True)
    rows = json.loads(results.read_text())["rows"]
    assert [row["variant"] for row in rows] == ["float32", "fast"]
    assert all(row["milliseconds"] and row["error"] < 0.03 for row in rows)
