"""The manual's recipes, from a model's name to what the example prints.

`OPTIMUM_VENV` names a venv that has optimum already.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from onnx_sdpa_fuse.backends.devices.providers import CUDA
from onnx_sdpa_fuse.cli import main
from tests.support import PROVIDER, ROOT

# One worker makes the venv, once.
pytestmark = [pytest.mark.network, pytest.mark.torch, pytest.mark.xdist_group("optimum")]
HERE, DEVICE = Path(__file__).parent, "cuda" if PROVIDER == CUDA else "cpu"
SPOKEN = "the train leaves the station"  # The start of speech.wav, which eSpeak NG has spoken.


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def example(name, *arguments):
    return run(sys.executable, ROOT / "examples" / f"{name}.py", *arguments)


def fused(source, flags):
    target = source.with_name(f"{source.name}-fast{len(list(source.parent.iterdir()))}")
    assert main([str(source), str(target), *flags.split()]) == 0
    return target


@pytest.fixture(scope="module")
def optimum(tmp_path_factory):
    if given := os.environ.get("OPTIMUM_VENV"):
        return Path(given, "bin")
    import torch

    venv.create(folder := tmp_path_factory.mktemp("optimum"), with_pip=True)
    same_torch = f"torch=={torch.__version__.partition('+')[0]}"
    packages = same_torch, "optimum-onnx[onnxruntime]", "diffusers"
    run(folder / "bin/pip", "install", "--quiet", "--no-compile", *packages)
    return folder / "bin"


@pytest.fixture
def export(optimum, tmp_path):
    def exported(model, *flags):
        run(optimum / "optimum-cli", "export", "onnx", "--model", model, *flags, tmp_path / "onnx")
        return tmp_path / "onnx"

    return exported


def test_an_embedding_service(export, tmp_path):
    folder = export("sentence-transformers/all-MiniLM-L6-v2", "--library", "transformers")
    texts = ["How do I bake bread?", "Mars has two moons.", "Knead the dough, and let it rise."]
    fast = fused(folder, f"--fast --skip-padding --device {DEVICE} --verify")
    assert example("embed", fast, *texts) == example("embed", folder, *texts)
    for_cpu = fused(folder, "--fast --skip-padding --device cpu")
    example("quantise", for_cpu, tmp_path / "int8")
    ranked = example("embed", tmp_path / "int8", *texts, "--device", "cpu").splitlines()
    assert [line.split("  ")[1] for line in ranked] == [texts[2], texts[1]]


def test_chat(export, tmp_path):
    folder = export("HuggingFaceTB/SmolLM2-135M-Instruct")
    questions = ["What is the capital of France?", "And what is the capital of Italy?"]
    printed = example(
        "chat", fused(folder, f"--fast --shared-cache 256 --device {DEVICE}"), *questions
    )
    assert "Paris" in printed and "Rome" in printed and "tokens a second" in printed
    example("quantise", folder, tmp_path / "small", "--bits", "4")
    small = fused(tmp_path / "small", "--fast --shared-cache 256 --device cpu")
    assert "Paris" in example("chat", small, questions[0], "--device", "cpu")


def test_transcription(export):
    folder = export("openai/whisper-tiny")
    for device in dict.fromkeys((DEVICE, "cpu")):
        fast = fused(folder, f"--fast --shared-cache 448 --device {device}")
        text, speed = example(
            "transcribe", fast, HERE / "speech.wav", "--device", device
        ).splitlines()
        assert text == transcribed_by_torch()
        assert "tokens a second" in speed
    assert text.lower().startswith(SPOKEN)


def transcribed_by_torch():
    import wave

    import transformers

    with wave.open(str(HERE / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = processor(samples, sampling_rate=16000, return_tensors="pt")
    (tokens,) = model.generate(**features, language="en")
    return processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def test_a_diffusion_pipeline(optimum, export, tmp_path):
    from PIL import Image

    run(optimum / "python", HERE / "tiny_diffusion.py", tmp_path / "checkpoint")
    folder = export(tmp_path / "checkpoint", "--task", "text-to-image")
    fused(folder, "--fast --verify")
    pictures = []
    for each in (folder, fused(folder, f"--fast --device {DEVICE}")):
        example("diffuse", each, "a red kite", tmp_path / "picture.png")
        pictures.append(np.asarray(Image.open(tmp_path / "picture.png"), float))
    assert pictures[0].std() > 10
    assert np.abs(pictures[0] - pictures[1]).mean() < 1
