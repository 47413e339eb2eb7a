"""GPT-2 with its real weights generates the same tokens, on either kind of cache."""

import numpy as np
import pytest

from onnx_sdpa_fuse.cli import main
from tests.passes.cache.models import Loop, greedy

pytestmark = [pytest.mark.network, pytest.mark.torch]
NAME, CAPACITY = "openai-community/gpt2", 96
PROMPTS = ["Hello", "Once upon a time, in a land far away,"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    import transformers

    from models import exporting

    folder = tmp_path_factory.mktemp("gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    exporting.with_cache(model).with_dynamo().save(folder / "model.onnx", external_data=True)
    model.config.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def generation(exported):
    """A left-padded batch, its mask, and the 64 tokens that the original gives."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        NAME, padding_side="left", pad_token="<|endoftext|>"
    )
    batch = tokenizer(PROMPTS, padding=True, return_tensors="np")
    arguments = batch["input_ids"], batch["attention_mask"]
    return *arguments, greedy(Loop(exported / "model.onnx", 2), *arguments)


def test_on_a_growing_cache(exported, generation, tmp_path):
    ids, mask, expected = generation
    assert main([str(exported), str(tmp_path), "--expect", "12"]) == 0
    np.testing.assert_array_equal(greedy(Loop(tmp_path / "model.onnx", 2), ids, mask), expected)
    alone = greedy(Loop(tmp_path / "model.onnx", 1), ids[1:], mask[1:])
    np.testing.assert_array_equal(alone, expected[1:])


def test_on_a_shared_cache_in_a_plain_loop_and_in_genai(exported, generation, tmp_path):
    import onnxruntime_genai as genai

    ids, mask, expected = generation
    assert main([str(exported), str(tmp_path), "--layers", "--shared-cache", str(CAPACITY)]) == 0
    loop = Loop(tmp_path / "model.onnx", 2, CAPACITY)
    np.testing.assert_array_equal(greedy(loop, ids, mask), expected)

    model = genai.Model(str(tmp_path))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(ids[1])
    for _ in expected[1]:
        generator.generate_next_token()
    np.testing.assert_array_equal(generator.get_sequence(0)[ids.shape[1] :], expected[1])
