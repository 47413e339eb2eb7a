"""What is written for onnxruntime-genai: it loads, and gives each prompt its own logits."""

import json

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse.cli import main
from tests.passes.cache.generator import LLAMA, decoder_of
from tests.passes.cache.models import Loop
from tests.support import assert_close

PROMPTS = np.array([[3, 4, 5, 0, 0, 0], [6, 7, 8, 9, 10, 11]])
HEAD = "logits = MatMul(x1, head)"
LAST = (HEAD, "z = Slice(x1, last, far, at1) logits = MatMul(z, head)")
UNPLACED = {
    **{
        each: lambda each=each: decoder_of(LLAMA._replace(positions="past", embedding=each))
        for each in ("learned", "rotary", "stored rotary", "partial rotary", "none")
    },
    "window": lambda: decoder_of(LLAMA._replace(positions="past", window=3)),
    "placed, with a window": lambda: decoder_of(LLAMA._replace(window=3)),
    "summed": lambda: decoder_of(LLAMA._replace(positions="running sum", embedding="learned")),
}


def convert(model, folder, **settings):
    """Return the configuration, or None."""
    (source := folder / "in").mkdir()
    onnx.save(model, source / "model.onnx")
    (source / "config.json").write_text(json.dumps({"eos_token_id": 0} | settings))
    assert main([str(source), str(folder / "out"), "--shared-cache", "32", "--device", "cpu"]) == 0
    path = folder / "out" / "genai_config.json"
    return json.loads(path.read_text())["model"] if path.exists() else None


@pytest.mark.parametrize("name", UNPLACED)
def test_a_model_that_its_padding_would_mislead_gets_a_copy(name, tmp_path):
    decoder = convert(model := UNPLACED[name](), tmp_path)["decoder"]
    assert decoder["inputs"]["position_ids"] == "position_ids"
    assert len(onnx.load(tmp_path / "out" / "model.onnx").graph.input) == len(model.graph.input)
    loop, mask = Loop(tmp_path / "out" / decoder["filename"], 2, 32), PROMPTS > 0
    loop.run(PROMPTS, mask)
    got = loop.run(np.array([[9], [9]]), np.pad(mask, ((0, 0), (0, 1)), constant_values=1))
    alone = Loop(model, 1).run(np.array([[3, 4, 5, 9]]), np.ones((1, 4)))
    assert_close(alone[0, -1], got[0, 0], 1e-4)


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ([LAST, ("[B,S,32] logits", "[B,K,32] logits")], {}, "nor declared"),
        (
            [
                (HEAD, "z = Gather <axis = 1> (x1, first) logits = MatMul(z, head)"),
                ("[B,S,32] logits", "[B,32] logits"),
            ],
            {},
            "no logits",
        ),
        ([(",S", ",4")], {}, "fixed length"),
        ([], {"eos_token_id": 40}, "not among"),
    ],
)
def test_no_configuration_is_written_that_would_fail(changes, settings, words, tmp_path, capsys):
    assert convert(decoder_of(LLAMA, *changes), tmp_path, **settings) is None
    assert words in " ".join(capsys.readouterr().out.split())


def test_token_ids_beyond_the_vocabulary_are_left_out(tmp_path):
    written = convert(decoder_of(LLAMA), tmp_path, eos_token_id=[40, 2], pad_token_id=33)
    assert (written["eos_token_id"], written["pad_token_id"]) == (2, 2)


def started(folder, prompts):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder / "out"))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(batch_size=len(prompts), min_length=31)
    generator = genai.Generator(model, settings)
    generator.append_tokens(np.asarray(prompts, np.int32))
    return generator


@pytest.mark.torch
@pytest.mark.parametrize("name", ["placed", "learned", "rotary"])
def test_in_genai_a_short_prompt_gives_what_it_gives_alone(name, tmp_path):
    convert(UNPLACED.get(name, lambda: decoder_of(LLAMA))(), tmp_path)
    pair = started(tmp_path, PROMPTS[:1, :3]), started(tmp_path, PROMPTS)
    for generator in pair * 2:
        generator.generate_next_token()
    assert_close(*(generator.get_logits()[0] for generator in pair), 1e-4)


@pytest.mark.torch
def test_in_genai_a_token_that_was_never_fed_is_an_error(tmp_path):
    convert(decoder_of(LLAMA), tmp_path)
    generator = started(tmp_path, [[3, 4, 5]])
    generator.generate_next_token()
    with pytest.raises(RuntimeError, match="counts a token that is not in the shared cache"):
        generator.append_tokens(np.array([[7, 8]], np.int32))
