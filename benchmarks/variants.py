"""The models under test, exported with random weights and put through each tool."""

import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir
import torch
import transformers

from models import exporting
from onnx_sdpa_fuse import fuse_sdpa

PEERS = ("onnxscript", "ort.transformers", "torch opset 23")
_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 8192}
GENERATOR = _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4}


class Subject(NamedTuple):
    export: Callable
    heads: int
    width: int
    family: str  # As onnxruntime.transformers calls it.


def _text(model_type, **settings):
    return lambda dtype, opset: exporting.export_text(
        exporting.build(model_type, dtype=dtype, **settings), opset
    )


def _vit(dtype, opset):
    return exporting.export_fixed_size(
        exporting.build("vit", dtype=dtype), "pixel_values", (3, 224, 224), opset
    )


def _whisper(dtype, opset):
    sizes = {
        "d_model": 768,
        "encoder_layers": 12,
        "encoder_attention_heads": 12,
        "encoder_ffn_dim": 3072,
    }
    model = exporting.build("whisper", dtype=dtype, decoder_layers=0, **sizes).encoder
    return exporting.export_fixed_size(model, "input_features", (80, 3000), opset)


def _generator(dtype=torch.float16):
    head = transformers.AutoModelForCausalLM
    return exporting.build(
        "llama", head=head, dtype=dtype, max_position_embeddings=4096, **GENERATOR
    )


SUBJECTS = {
    "bert": Subject(_text("bert"), 12, 768, "bert"),
    "vit": Subject(_vit, 12, 768, "vit"),
    "whisper": Subject(_whisper, 12, 768, "bart"),
    "gpt2": Subject(_text("gpt2"), 12, 768, "gpt2"),
    "llama": Subject(
        _text("llama", hidden_size=2048, intermediate_size=5632, num_hidden_layers=8, **_LLAMA),
        32,
        2048,
        "gpt2",
    ),
    "long": Subject(
        _text(
            "llama",
            hidden_size=512,
            intermediate_size=1024,
            num_hidden_layers=2,
            num_attention_heads=4,
            vocab_size=8192,
        ),
        4,
        512,
        "gpt2",
    ),
    "generator": Subject(
        lambda dtype, opset: exporting.export_with_cache(_generator(dtype), opset), 32, 4096, "gpt2"
    ),
}


def path_of(folder, subject, dtype, variant):
    return folder / f"{subject}-{dtype}-{variant.replace(' ', '_')}" / "model.onnx"


def _save(model, path):
    ir.save(model, path, external_data="weights")


def _fused(**options):
    return lambda source, path, subject: _save(fuse_sdpa(ir.load(source), **options), path)


def _onnxscript(source, path, subject):
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    _save(optimize_for_ort(ir.load(source))[0], path)


def _ort_transformers(source, path, subject):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(source), subject.family, subject.heads, subject.width, opt_level=0)
    model.save_model_to_file(str(path), use_external_data_format=True)


def _genai(path):
    import tokenizers

    source = path.parent / "checkpoint"
    _generator().save_pretrained(source)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    arguments = [
        "-i",
        source,
        "-o",
        path.parent,
        "-c",
        source / "cache",
        "-p",
        "fp16",
        "-e",
        "cuda",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "onnxruntime_genai.models.builder", *arguments],
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr)


# Each variant that is made from another: its source, and how.
DERIVED = {
    "fused": ("unfused", _fused()),
    "fused steady": ("unfused", _fused(lengths="steady")),
    "fused for cpu": ("unfused", _fused(device="cpu")),
    "onnxscript": ("unfused", _onnxscript),
    "ort.transformers": ("unfused", _ort_transformers),
    "fused steady + onnxscript": ("fused steady", _onnxscript),
    "torch opset 23 + fused": ("torch opset 23", _fused()),
}
_EXPORTED = {"unfused": 20, "torch opset 23": 23}


def stage(variant):
    """How many other variants must be made before this one."""
    return 1 + stage(DERIVED[variant][0]) if variant in DERIVED else 0


def make(folder, subject, dtype, variant):
    """Peers fail on some models; the reason is kept as the result."""
    path = path_of(folder, subject, dtype, variant)
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        if variant in _EXPORTED:
            _save(SUBJECTS[subject].export(getattr(torch, dtype), _EXPORTED[variant]).model, path)
        elif variant in DERIVED:
            source, convert = DERIVED[variant]
            convert(path_of(folder, subject, dtype, source), path, SUBJECTS[subject])
        else:
            _genai(path)
    except Exception as error:
        path.with_suffix(".error").write_text(f"{type(error).__name__}: {error}")
