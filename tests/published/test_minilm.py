"""MiniLM as it is published, in float32 and quantised."""

import numpy as np
import pytest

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
