"""Folders as transformers' own exporter writes them."""

import json
import re

import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse.cli import main
from onnx_sdpa_fuse.interface.buffers import find_shared_cache
from tests.cli.test_float16 import ROWS, saved
from tests.passes.cache.models import decoder
from tests.passes.precision.models import WIDTH, build
from tests.support import rule, with_static_sizes

MASKLESS = "keep = And(is_past, is_real)", "keep = Identity(is_past)"
TRACED = {"x": {"rank": 3, "shape": [2, 7, 32], "dtype": "float32"}}


def converted_manifest(tmp_path, text, *flags):
    saved(decoder(MASKLESS), tmp_path / "in" / "decode.onnx")
    (tmp_path / "in" / "export.json").write_text(text)
    assert main([str(tmp_path / "in"), str(tmp_path / "out"), "--device", "cpu", *flags]) == 0
    return (tmp_path / "out" / "export.json").read_text()


def manifest(**arguments):
    components = {
        name: {"file": f"{name}.onnx", "metadata": {"kwargs": each}}
        for name, each in arguments.items()
    }
    return {"schema_version": 1, "components": components}


def test_the_manifest_lists_an_input_that_a_model_gains(tmp_path):
    before = json.dumps(manifest(prefill=TRACED, decode=TRACED))
    after = converted_manifest(tmp_path, before, "--shared-cache", "16")
    gained = {"past_sequence_length": {"rank": 1, "shape": [1], "dtype": "int64"}}
    assert json.loads(after) == manifest(prefill=TRACED, decode=TRACED | gained)


def test_the_manifest_is_copied_while_the_inputs_stay(tmp_path):
    before = json.dumps(manifest(decode=TRACED))
    assert converted_manifest(tmp_path, before, "--fast") == before


def test_another_file_of_that_name_is_copied(tmp_path):
    other = '{"components": [1, 2]}'
    assert converted_manifest(tmp_path, other, "--shared-cache", "16") == other


def renamed(model, past, present):
    text = onnx.printer.to_text(model)
    text = text.replace("past_k", f'"{past}"').replace("present_k", f'"{present}"')
    return onnx.parser.parse_model(text)


def test_a_cache_must_have_one_type_in_the_prompt_and_the_step(tmp_path, capsys):
    nodes, cache = "present_k = MatMul(x, w) y = Relu(present_k)", "cache.layers.0.keys"
    prompt = build(f"{ROWS} x", f"{ROWS} y, {ROWS} present_k", nodes, w=(WIDTH, WIDTH))
    step = renamed(rule("growing_cache"), f"input.{cache}", f"output.{cache}")
    saved(renamed(prompt, "", cache), tmp_path / "in" / "prefill.onnx")
    saved(step, tmp_path / "in" / "decode.onnx")
    assert main([str(tmp_path / "in"), str(tmp_path / "out"), "--float16", "--no-guards"]) == 1
    assert "would differ in type" in capsys.readouterr().err


def folder_for_generation(tmp_path, *, sizes):
    """A step of the rule book, and a stand-in for the model of the prompt."""
    changes = [("keep = And(is_past, is_real)", "keep = Identity(is_real)")] if sizes else []
    cache, step = "cache.layers.0.keys", with_static_sizes(decoder(*changes), sizes)
    past = next(each.name for each in step.graph.input if len(each.type.tensor_type.shape.dim) == 4)
    text = onnx.printer.to_text(step).replace(past, f'"input.{cache}"')
    step = onnx.parser.parse_model(text)
    prompt = build(f"{ROWS} x", f"{ROWS} present_k", "present_k = MatMul(x, w)", w=(WIDTH, WIDTH))
    saved(step, tmp_path / "in" / "decode.onnx")
    saved(renamed(prompt, "", cache), tmp_path / "in" / "prefill.onnx")
    return [str(tmp_path / "in"), str(tmp_path / "out"), "--shared-cache", "16", "--device", "cpu"]


@pytest.mark.parametrize(
    ("sizes", "words", "is_shared"),
    [
        ({}, "Give the prompt to decode.onnx instead.", True),
        ({"S": 1}, "instead, one token at a time.", True),
        ({"S": 1, "P": 1, "PS": 2}, "a past of exactly 1, so its cache is not", False),
    ],
)
def test_it_says_how_the_prompt_reaches_a_shared_cache(sizes, words, is_shared, tmp_path, capsys):
    assert main(folder_for_generation(tmp_path, sizes=sizes)) == 0
    assert words in " ".join(capsys.readouterr().out.split())
    assert bool(find_shared_cache(ir.load(tmp_path / "out" / "decode.onnx"))) == is_shared


@pytest.mark.parametrize(
    ("past", "tools"),
    [("past_key_values.0", ["ORTModel"]), ("input.cache.0", ["ExportedModel"]), ("past", [])],
)
def test_it_names_the_tool_that_cannot_feed_a_shared_cache(past, tools, tmp_path, capsys):
    text = onnx.printer.to_text(decoder()).replace("past_k1", f'"{past}.key"')
    saved(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    assert main([str(path), "--shared-cache", "16", "--device", "cpu"]) == 0
    assert re.findall(r"no longer runs in \S+ (\w+)", capsys.readouterr().out) == tools
