"""Run folders in the tools that need optimum's venv: optimum_tools.py TOOL RESULTS.npz FOLDER ...

Each folder gives one array, or the text of the error with which the tool has refused it.
"""

import sys
import wave
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from optimum import onnxruntime as optimum

IS_ON_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
PROVIDER = {"provider": "CUDAExecutionProvider" if IS_ON_CUDA else "CPUExecutionProvider"}
# The last is longer than any model takes, and its end has another topic than its start.
TEXTS = ["Bread", "Knead the dough, and let it rise.", "Bake it. " * 90 + "Mars has moons. " * 90]


def embeddings(source):
    """A name on the Hub runs in torch."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(source, **_backend(source)).encode(TEXTS)


def rankings(source):
    from sentence_transformers import CrossEncoder

    pairs = [("How do I bake bread?", each) for each in TEXTS]
    return CrossEncoder(source, **_backend(source)).predict(pairs)


def _backend(source):
    return {"backend": "onnx", "model_kwargs": {**PROVIDER}} if Path(source).is_dir() else {}


def _generated_logits(model, **inputs):
    """Without IO binding and with it, which is the default on a GPU. A row is kept on its path."""
    logits = []
    for model.use_io_binding in (False, True):
        done = model.generate(
            **{name: each.to(model.device) for name, each in inputs.items()},
            max_new_tokens=4,
            prefix_allowed_tokens_fn=lambda row, tokens: [10 + row + len(tokens)],
            return_dict_in_generate=True,
            output_logits=True,
        )
        logits.append(torch.stack(done["logits"]).float().cpu().numpy())
    return np.stack(logits)


def causal_logits(folder):
    ids = torch.arange(3, 19).reshape(2, 8)
    model = optimum.ORTModelForCausalLM.from_pretrained(folder, **PROVIDER)
    return _generated_logits(model, input_ids=ids, attention_mask=(ids > 5).long())


def transcript(folder):
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    features = processor(samples, sampling_rate=16000, return_tensors="pt")
    model = optimum.ORTModelForSpeechSeq2Seq.from_pretrained(folder, **PROVIDER)
    model.use_io_binding = True
    (tokens,) = model.generate(**features.to(model.device), language="en")
    return processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def picture(folder):
    pipeline = optimum.ORTDiffusionPipeline.from_pretrained(folder, **PROVIDER)
    settings = {"num_inference_steps": 2, "generator": torch.manual_seed(0), "output_type": "np"}
    return pipeline("a red kite", **settings).images


def main(tool, results, *folders):
    found = []
    for folder in folders:
        try:
            found.append(globals()[tool](folder))
        except Exception as error:  # The test says which it expects.
            found.append(f"{type(error).__name__}: {error}")
    np.savez(results, *found)


if __name__ == "__main__":
    main(*sys.argv[1:])
