"""The chat example's decoder: each row says what the original says to that prompt alone."""

import importlib
import re

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from tests.passes.cache.generator import LLAMA, VOCABULARY, decoder_of
from tests.passes.cache.models import Loop
from tests.support import ROOT, parse

CAPACITY = 64
DESIGNS = {
    "plain": LLAMA,
    "window": LLAMA._replace(window=5),
    "state": LLAMA._replace(state="zeroed"),
}
NAMES = {
    r"\bpast_(\d_\w+)": r'"past_key_values.\1"',
    r"\bpresent_(\d_\w+)": r'"present.\1"',
    r"\bstate\b": '"past_key_values.state"',
    r"\bnext_state\b": '"present.state"',
}


@pytest.fixture
def decoder_for(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def opened(original, batch, capacity=CAPACITY):
        text = onnx.printer.to_text(original)
        for old, new in NAMES.items():
            text = re.sub(old, new, text)
        shared = fuse_sdpa(parse(text), shared_cache=capacity, device="cpu")
        onnx.save(shared, tmp_path / "model.onnx")
        return importlib.import_module("decoding").Decoder(tmp_path / "model.onnx", "cpu", batch)

    return opened


def tokens_after(prompt, original, count):
    loop, ids, tokens = Loop(original, 1), np.array([prompt]), []
    for _ in range(count):
        mask = np.ones((1, len(prompt) + len(tokens)), int)
        ids = loop.run(ids, mask)[:, -1:].argmax(-1)
        tokens.append(ids.item())
    return tokens


def converse(decoder, original, batch, *, forgets=0):
    """Return how many tokens each of three turns has reused. `forgets` changes the history."""
    random, prompts, reused = np.random.default_rng(0), [[] for _ in range(batch)], []
    for _ in range(3):
        for prompt in prompts:
            del prompt[max(len(prompt) - forgets, 0) :]
            prompt += random.integers(VOCABULARY, size=random.integers(2, 7)).tolist()
        unending = [tokens_after(each, original, 6) for each in prompts]
        # Each row ends at a time of its own.
        ends = [each[2 + row % 3] for row, each in enumerate(unending)]
        answers = decoder.generate(prompts, np.array(ends))
        assert answers == [
            each[: each.index(end)] for each, end in zip(unending, ends, strict=True)
        ]
        for prompt, answer in zip(prompts, answers, strict=True):
            prompt += answer
        reused.append(decoder.reused)
    return reused


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", DESIGNS)
def test_later_turns_reuse_the_cache_where_padding_does_no_harm(name, batch, decoder_for):
    original = decoder_of(DESIGNS[name])
    first, second, third = converse(decoder_for(original, batch), original, batch)
    assert first == 0
    assert 0 < second < third if batch == 1 or name == "plain" else second == third == 0


@pytest.mark.parametrize(("name", "batch"), [("plain", 3), ("window", 1), ("state", 1)])
def test_a_history_that_has_changed_is_read_again(name, batch, decoder_for):
    original = decoder_of(DESIGNS[name])
    reused = converse(decoder_for(original, batch), original, batch, forgets=2)
    assert any(reused) == (name != "state")


def test_padding_that_fills_the_cache_is_dropped(decoder_for):
    decoder = decoder_for(original := decoder_of(LLAMA), 2, capacity=16)
    long, short = list(range(1, 10)), [3]
    decoder.generate(
        [long, short], np.array([tokens_after(e, original, 1)[0] for e in (long, short)])
    )
    prompts = [[*long, 5], short + long]
    assert decoder.generate(prompts, None) == [tokens_after(e, original, 6) for e in prompts]
    with pytest.raises(SystemExit, match="outgrown"):
        decoder.generate([long + long, short], None)


def test_a_batch_needs_positions(decoder_for):
    with pytest.raises(SystemExit, match="position_ids"):
        decoder_for(decoder_of(LLAMA._replace(positions="past")), 2)
