"""A published float32 model through `--float16`, on real text."""

import numpy as np
import onnx
import pytest

from onnx_sdpa_fuse.check.calibration.true_float16 import TrueFloat16
from onnx_sdpa_fuse.cli import main
from onnx_sdpa_fuse.files import loading
from tests.support import PROVIDER, session

pytestmark = pytest.mark.network
TEXTS = [
    "Hello!",
    "The tower was built for the fair of 1889, and was the world's tallest for forty years.",
    "Photosynthesis turns light, water and carbon dioxide into sugar and oxygen. " * 12,
]


def test_minilm_embeddings_keep_their_direction(tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    output = tmp_path / "out.onnx"
    assert main([source, str(output), "--float16", "--verify", "--expect", "6"]) == 0
    assert output.stat().st_size < 0.51 * onnx.load(source).ByteSize()
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    feed = dict(tokenizer(TEXTS, padding=True, return_token_type_ids=True, return_tensors="np"))
    half = TrueFloat16.of(loading.load(output), PROVIDER, tmp_path)
    states = session(source).run(None, feed)[0], half.run(feed)["last_hidden_state"]
    assert half.overflowing() is None
    first, second = ((each * feed["attention_mask"][..., None]).sum(axis=1) for each in states)
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    assert ((first * second).sum(axis=1) / lengths).min() >= 0.9999
