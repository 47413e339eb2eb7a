"""Published models, and exports with real weights."""

import numpy as np
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from onnx_sdpa_fuse.cli import main
from tests.support import MASK_STYLES, assert_close, session, visible_keys

pytestmark = pytest.mark.network


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm_from_the_hub_cache(file, tmp_path, capsys):
    from huggingface_hub import hf_hub_download

    source, output = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"),
        tmp_path / "out.onnx",
    )
    assert main([source, str(output), "--verify"]) == 0
    assert "Fused 6 of 6" in capsys.readouterr().out
    random, sessions = np.random.default_rng(0), [session(path) for path in (source, output)]
    for style in MASK_STYLES:
        ids = random.integers(1000, 20000, (3, 21))
        mask = visible_keys(ids.shape, style, random).astype(np.int64)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
        # Quantised activations turn the last bit of a result into a whole step.
        assert_close(
            *(each.run(None, feed)[0] for each in sessions), 0.1 if "quant" in file else 1e-4
        )


def greedy(path, ids, mask, steps=64):
    runner, tokens = session(path), []
    empty = {
        each.name: np.zeros((len(ids), each.shape[1], 0, each.shape[3]), "f")
        for each in runner.get_inputs()[3:]
    }
    past = empty
    for _ in range(steps):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        logits, *present = runner.run(
            None, {"input_ids": ids, "attention_mask": mask, "position_ids": positions} | past
        )
        ids, past = logits[:, -1:].argmax(-1), dict(zip(empty, present, strict=True))
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        tokens.append(ids)
    return np.concatenate(tokens, 1)


@pytest.mark.torch
def test_gpt2_generates_the_same_tokens(tmp_path):
    import transformers

    from models import exporting

    name = "openai-community/gpt2"
    program = exporting.with_cache(
        transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    ).with_dynamo()
    program.save(original := tmp_path / "original.onnx")
    assert fuse_sdpa(program) is program
    program.save(fused := tmp_path / "fused.onnx")
    assert not any(node.op_type == "Softmax" for node in program.model.graph)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, padding_side="left", pad_token="<|endoftext|>"
    )
    for prompts in (
        ["The capital of France is"],
        ["Hello", "Once upon a time, in a land far away,"],
    ):
        batch = tokenizer(prompts, padding=True, return_tensors="np")
        arguments = batch["input_ids"], batch["attention_mask"]
        np.testing.assert_array_equal(greedy(fused, *arguments), greedy(original, *arguments))
