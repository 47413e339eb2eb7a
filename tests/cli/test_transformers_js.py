"""Folders as hubs lay them out for transformers.js."""

import json

import onnx
import pytest

from onnx_sdpa_fuse import verify
from onnx_sdpa_fuse.cli import main
from onnx_sdpa_fuse.files import loading
from onnx_sdpa_fuse.files.saving import write
from tests.support import MODELS, rule

ENCODER, SECTION = MODELS / "encoder.onnx", "transformers.js_config"
CHUNKS = ["model.onnx_data", "model.onnx_data_1", "model.onnx_data_2"]


def in_chunks(folder):
    folder.mkdir(parents=True)
    write(loading.load(ENCODER), folder / "model.onnx", CHUNKS[0], wants_data=True, chunks=3)
    return folder


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


@pytest.mark.parametrize("flags", [[], ["--layers"]])
def test_data_keeps_its_chunks_also_over_an_earlier_result(flags, tmp_path):
    source, result = in_chunks(tmp_path / "in" / "onnx"), tmp_path / "out" / "onnx"
    for _ in range(2):
        assert main([str(source.parent), str(result.parent), "--device", "cpu", *flags]) == 0
        assert names_in(result) == ["model.onnx", *CHUNKS]
    assert loading.data_names(loading.load(result / "model.onnx")) == set(CHUNKS)
    sizes = [(result / each).stat().st_size for each in CHUNKS]
    assert max(sizes) < 2 * min(sizes)
    assert verify(ENCODER, result / "model.onnx", dims={"batch": 2}).passed


def test_a_chunk_never_replaces_another_file(tmp_path):
    source = in_chunks(tmp_path / "in") / "model.onnx"
    (other := tmp_path / CHUNKS[2]).write_text("mine")
    assert main([str(source), str(tmp_path / "model.onnx")]) == 0
    assert other.read_text() == "mine"
    assert (tmp_path / "model.onnx.1_data_2").exists()


def converted_settings(tmp_path, text, *flags, folder="onnx"):
    step = onnx.printer.to_text(rule("growing_cache"))
    step = step.replace("past_k", '"past_key_values.0.key"').replace("present_k", '"present.0.key"')
    (models := tmp_path / "in" / folder).mkdir(parents=True)
    for name in ("model.onnx", "model_q4.onnx"):
        onnx.save(onnx.parser.parse_model(step), models / name)
    (tmp_path / "in" / "config.json").write_text(text)
    assert main([str(tmp_path / "in"), str(tmp_path / "out"), "--no-guards", *flags]) == 0
    return (tmp_path / "out" / "config.json").read_text()


def settings(types):
    by_device = {"webgpu": {"kv_cache_dtype": types}, "wasm": {"dtype": "q4"}}
    return {"model_type": "llama", SECTION: {"kv_cache_dtype": types, "device_config": by_device}}


def test_the_settings_follow_a_cache_into_float16(tmp_path):
    after = converted_settings(tmp_path, json.dumps(settings("float32")), "--float16")
    assert json.loads(after) == settings({"fp32": "float16", "q4": "float16"})


@pytest.mark.parametrize(
    ("text", "flag", "folder"),
    [
        (json.dumps(settings("float32")), "--layers", "onnx"),
        (json.dumps(settings("float32")), "--float16", "decoder"),
        ("[1, 2]", "--float16", "onnx"),
    ],
)
def test_other_settings_are_copied(text, flag, folder, tmp_path):
    assert converted_settings(tmp_path, text, flag, folder=folder) == text
