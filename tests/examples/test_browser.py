"""The recipe for browsers: its page compares each result with its original in transformers.js."""

import json
import re
import shutil
import string
import subprocess

import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse.cli import main
from onnx_sdpa_fuse.files.saving import write
from tests.examples.chromium import CHROMIUM, page_text
from tests.support import count, example
from tests.test_quantised import in_4_bits

NPM = shutil.which("npm")
pytestmark = [
    pytest.mark.browser,
    pytest.mark.network,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not (CHROMIUM and NPM), reason="needs Chromium and npm"),
]
# The flash kernel starts at 32 tokens, and so does its fault on some drivers.
LONG = "Mix flour, water, salt and yeast, knead it, let it rise, and bake it, hot, for an hour."


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [NPM, "install", "--ignore-scripts", "--no-audit", "--prefix", folder]
    subprocess.run([*command, "@huggingface/transformers@4.3.2"], check=True)
    return folder


def fuse(folder):
    assert main([str(folder), f"{folder}-web", "--device", "webgpu", "--layers"]) == 0
    for path in folder.with_name(f"{folder.name}-web").glob("onnx/*.onnx"):
        assert count(onnx.load(path), "Softmax") == 0


def test_published_minilm_gives_the_same_embeddings(site):
    from huggingface_hub import snapshot_download

    files = ["*.json", "onnx/model.onnx"]
    snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files, local_dir=site / "minilm")
    fuse(site / "minilm")
    text = page_text(site, model="minilm-web", original="minilm", texts=f"Bread\n{LONG} Enjoy, ok?")
    found = re.search(r"The embeddings differ by at most (\S+)\.$", text)
    assert found and float(found[1]) < 1e-5, text


def settings_of_the_decoder():
    """Its tokens are letters."""
    letters = {each: at for at, each in enumerate(f"_ {string.ascii_letters}{string.digits}")}
    tokenizer = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor")) | {
        "added_tokens": [],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": letters, "merges": [], "unk_token": "_"},
    }
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 2,
        "transformers.js_config": {"use_external_data_format": {"model_q4.onnx": 2}},
    }
    return {"config": config, "tokenizer": tokenizer, "tokenizer_config": {"pad_token": "_"}}


def with_batch_size(proto):
    """transformers.js finds the batch of a cache by this name."""
    model = ir.from_proto(proto)
    for value in model.graph.inputs:
        value.shape = ir.Shape(["batch_size", *value.shape[1:]])
    return model


@pytest.fixture(scope="module")
def decoder(site):
    (models := site / "llama" / "onnx").mkdir(parents=True)
    for name, settings in settings_of_the_decoder().items():
        (models.parent / f"{name}.json").write_text(json.dumps(settings))
    (models.parent / "chat_template.jinja").write_text("{{ messages[0].content }}")
    ir.save(with_batch_size(example("decoder")), models / "model.onnx")
    small = with_batch_size(in_4_bits(example("decoder")))
    write(small, models / "model_q4.onnx", "model_q4.onnx_data", wants_data=True, chunks=2)
    fuse(models.parent)
    return {"model": "llama-web", "original": "llama", "tokens": 8}


@pytest.mark.parametrize(
    ("dtype", "texts"),
    [("fp32", LONG), ("q4", f"Bread\n{LONG}")],
    ids=["one row", "4 bits in chunks, padded"],
)
def test_a_decoder_generates_the_same_tokens(dtype, texts, site, decoder):
    text = page_text(site, dtype=dtype, texts=texts, **decoder)
    assert text.endswith("The tokens are the same."), text
