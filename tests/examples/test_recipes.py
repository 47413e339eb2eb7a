"""The manual's recipes, from a model's name to the tool that runs the result.

`OPTIMUM_VENV` names a venv that has examples/optimum.txt installed already.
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
from tests.support import PROVIDER, ROOT, assert_close

# One worker makes the venv, once.
pytestmark = [pytest.mark.network, pytest.mark.torch, pytest.mark.xdist_group("optimum")]
HERE, DEVICE = Path(__file__).parent, "cuda" if PROVIDER == CUDA else "cpu"
SPOKEN = "the train leaves the station"  # The start of speech.wav, which eSpeak NG has spoken.
EXAMPLES, TOLERANCE = ROOT / "examples", 2e-2 if DEVICE == "cuda" else 1e-4
TEXTS = ["How do I bake bread?", "Mars has two moons.", "Knead the dough, and let it rise."]


def run(*command):
    # optimum's venv is installed without bytecode, and compiles what it imports only once.
    settings = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=settings)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def example(name, *arguments):
    return run(sys.executable, EXAMPLES / f"{name}.py", *arguments)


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
    runtime = "optimum-onnx[onnxruntime-gpu]" if DEVICE == "cuda" else "optimum-onnx[onnxruntime]"
    packages = same_torch, runtime, "-r", EXAMPLES / "optimum.txt"
    run(folder / "bin/pip", "install", "--quiet", "--no-compile", *packages)
    return folder / "bin"


@pytest.fixture
def export(optimum, tmp_path):
    def exported(model, *flags):
        run(optimum / "optimum-cli", "export", "onnx", "--model", model, *flags, tmp_path / "onnx")
        return tmp_path / "onnx"

    return exported


@pytest.fixture
def in_tool(optimum, tmp_path):
    """Return what a function of optimum_tools.py gives for each folder."""

    def results(tool, *folders):
        run(optimum / "python", HERE / "optimum_tools.py", tool, tmp_path / "found.npz", *folders)
        return list(np.load(tmp_path / "found.npz").values())

    return results


def ranked_by(optimum, name, folder, *flags):
    printed = run(optimum / "python", EXAMPLES / f"{name}.py", folder, *TEXTS, *flags)
    return [line.split("  ")[1] for line in printed.splitlines()]


def test_embeddings(optimum, in_tool, tmp_path):
    name, folder, int8 = (
        "sentence-transformers/all-MiniLM-L6-v2",
        tmp_path / "in",
        tmp_path / "int8",
    )
    run(optimum / "python", EXAMPLES / "export_sentences.py", name, folder)
    fast = fused(folder, f"--fast --skip-padding --device {DEVICE} --verify")
    example("quantise", fused(folder, "--fast --skip-padding --device cpu"), int8)
    in_torch, unfused, vectors, coarse = in_tool("embeddings", name, folder, fast, int8)
    for expected in (in_torch, unfused):
        assert_close(expected, vectors, TOLERANCE)
    assert (coarse * in_torch).sum(axis=1).min() > 0.95
    assert ranked_by(optimum, "embed", int8, "--device", "cpu") == [TEXTS[2], TEXTS[1]]


def test_reranking(optimum, in_tool, tmp_path):
    name, folder = "cross-encoder/ms-marco-MiniLM-L6-v2", tmp_path / "in"
    run(optimum / "python", EXAMPLES / "export_sentences.py", name, folder, "--reranker")
    fast = fused(folder, f"--fast --skip-padding --device {DEVICE} --verify")
    in_torch, unfused, scores = in_tool("rankings", name, folder, fast)
    for expected in (in_torch, unfused):
        assert_close(expected, scores, TOLERANCE)
    assert ranked_by(optimum, "rerank", fast) == [TEXTS[2], TEXTS[1]]


def answers_by_torch(name, questions):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        (tokens,) = model.generate(**prompt, max_length=256, do_sample=False)
        answer = tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    return [each["content"] for each in messages[1::2]]


def test_chat(export, tmp_path):
    folder = export(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    first = ["What is the capital of France?", "And what is the capital of Italy?"]
    second = ["Say hello in one word, please, and nothing else.", "Once more."]
    fast = fused(folder, f"--fast --shared-cache 256 --device {DEVICE}")
    printed = example("chat", fast, "--batch", 2, first[0], second[0], first[1], second[1])
    answers = answers_by_torch(name, first), answers_by_torch(name, second)
    for turn in zip(*answers, strict=True):
        assert "\n".join((*turn, "(")) in printed
    assert printed.count(" 0 reused") == 1
    assert example("chat_in_genai", fast, first[0]).strip() == answers[0][0]
    example("quantise", folder, tmp_path / "small", "--bits", "4")
    small = fused(tmp_path / "small", "--fast --shared-cache 256 --device cpu")
    assert "Paris" in example("chat", small, first[0], "--device", "cpu")


def test_generating_in_optimum(export, in_tool, tmp_path, capsys):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "checkpoint")
    folder = export(tmp_path / "checkpoint", "--task", "text-generation-with-past")
    # The second has the float16 caches that --fast gives on a GPU.
    results = [fused(folder, each) for each in (f"--fast --device {DEVICE}", "--float16 --layers")]
    assert "ORTModel" not in capsys.readouterr().out
    shared = fused(folder, f"--fast --device {DEVICE} --shared-cache 32")
    assert "no longer runs in optimum's ORTModel" in capsys.readouterr().out
    expected, fast, halved, refusal = in_tool("causal_logits", folder, *results, shared)
    assert_close(expected, fast, TOLERANCE)
    assert_close(expected, halved, 2e-2)
    assert "invalid dimensions" in str(refusal)


def test_transcription(export, in_tool, capsys):
    folder = export("openai/whisper-tiny")
    for device in dict.fromkeys((DEVICE, "cpu")):
        fast = fused(folder, f"--fast --shared-cache 448 --device {device}")
        text, speed = example(
            "transcribe", fast, HERE / "speech.wav", "--device", device
        ).splitlines()
        assert text == transcribed_by_torch()
        assert "tokens a second" in speed
    assert text.lower().startswith(SPOKEN)
    # optimum takes the merged decoder, which keeps its growing cache.
    assert in_tool("transcript", folder, fast) == [text, text]
    assert "ORTModel" not in capsys.readouterr().out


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


def test_a_diffusion_pipeline(optimum, export, in_tool, tmp_path):
    from PIL import Image

    run(optimum / "python", HERE / "tiny_diffusion.py", tmp_path / "checkpoint")
    folder = export(tmp_path / "checkpoint", "--task", "text-to-image")
    fused(folder, "--fast --verify")
    fast, pictures = fused(folder, f"--fast --device {DEVICE}"), []
    assert_close(*in_tool("picture", folder, fast), TOLERANCE)
    for each in (folder, fast):
        example("diffuse", each, "a red kite", tmp_path / "picture.png")
        pictures.append(np.asarray(Image.open(tmp_path / "picture.png"), float))
    assert pictures[0].std() > 10
    assert np.abs(pictures[0] - pictures[1]).mean() < 1
