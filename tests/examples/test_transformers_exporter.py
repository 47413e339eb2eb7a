"""Folders of transformers' own exporter: its code still runs them, and so does the recipe."""

import pytest

from onnx_sdpa_fuse.cli import main
from tests.examples.test_recipes import DEVICE, example, fused

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("transformers")]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
KINDS = {
    "llama": {"num_hidden_layers": 1},
    "granitemoe": {"num_hidden_layers": 1, "num_local_experts": 4},
    "lfm2": {
        "num_hidden_layers": 2,
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
    },
}
CAPACITY = 32


def built(kind):
    import transformers

    from models import exporting

    head = transformers.AutoModelForCausalLM
    return exporting.build(kind, head=head, tie_word_embeddings=False, **SIZES, **KINDS[kind])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    import torch
    from transformers.exporters import OnnxConfig, OnnxExporter

    folder, ids = tmp_path_factory.mktemp("exports") / "llama", torch.arange(3, 17).reshape(2, 7)
    sample = {"input_ids": ids, "attention_mask": (ids > 4).long()}
    OnnxExporter().export_for_generation(
        built("llama"), sample, OnnxConfig(dynamic=True), multi_token_decode=True
    ).save_pretrained(folder)
    return folder


def logits_by_transformers(folder):
    """Of the real tokens of a padded prompt, and of two steps after it."""
    import torch
    from transformers.exporters import ExportedModel

    runners, ids = ExportedModel.from_pretrained(folder).runners, torch.arange(3, 19).reshape(2, 8)
    mask, cache, logits = (ids > 5).long(), None, []
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for name, start, stop in (("prefill", 0, 6), ("decode", 6, 7), ("decode", 7, 8)):
        result = runners[name](
            input_ids=ids[:, start:stop],
            attention_mask=mask[:, :stop],
            position_ids=positions[:, start:stop],
            cache=cache,
        )
        cache = result.cache
        logits.append(result.logits.cpu())
    return torch.cat(logits, dim=1)[mask != 0]


@pytest.mark.parametrize(
    "flags",
    ["", "--layers --skip-padding", "--float16", f"--fast --device {DEVICE}"],
)
def test_transformers_runs_the_result(exported, flags):
    expected, actual = map(logits_by_transformers, (exported, fused(exported, flags)))
    limit = 2e-2 if "float16" in flags or "cuda" in flags else 1e-4
    assert (actual - expected).abs().max() < limit * expected.abs().max()


def test_it_is_said_that_transformers_cannot_feed_a_shared_cache(exported, capsys):
    shared = fused(exported, f"--fast --device {DEVICE} --shared-cache {CAPACITY}")
    assert "decode.onnx no longer runs in transformers' ExportedModel" in capsys.readouterr().out
    with pytest.raises(Exception, match="invalid dimensions"):
        logits_by_transformers(shared)


def saved_tokenizer(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("kind", ["granitemoe", "lfm2"])
def test_from_a_checkpoint_to_text(kind, tmp_path):
    checkpoint, folder, fast = (tmp_path / each for each in ("checkpoint", "onnx", "fast"))
    (model := built(kind)).save_pretrained(checkpoint)
    tokenizer, question = saved_tokenizer(checkpoint), "w5 w9 w33 w17"
    example("export", checkpoint, folder)
    flags = f"--fast --device cpu --shared-cache {CAPACITY} --verify"
    assert main([str(folder), str(fast), *flags.split()]) == 0
    answer, _ = example("chat", fast, question, "--device", "cpu").splitlines()
    prompt = tokenizer(question, return_tensors="pt")["input_ids"]
    (tokens,) = model.generate(prompt, max_length=CAPACITY, eos_token_id=None)
    assert answer == tokenizer.decode(tokens[prompt.shape[1] :])
