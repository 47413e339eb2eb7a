"""Each model as it is exported, and as each tool leaves it."""

import subprocess
import sys

import onnx_ir as ir
import torch
import transformers

from onnx_sdpa_fuse import fuse_sdpa

from .by_hand import decoder_by_hand
from .subjects import DECODERS, SUBJECTS

STEPS = 64  # That a shared cache has room for, after the prompt.
ONE_ROW = "fast shared-cache, batch fixed"
_OPTIONS = {
    "default": {},
    "steady": {"lengths": "steady"},
    "layers": {"layers": True},
    "layers steady": {"layers": True, "lengths": "steady"},
    "layers no-guards": {"layers": True, "guards": False, "lengths": "steady"},
    "layers skip-padding": {"layers": True, "skip_padding": True},
    "cpu": {"device": "cpu"},
    "cpu layers": {"device": "cpu", "layers": True},
    "cpu layers skip-padding": {"device": "cpu", "layers": True, "skip_padding": True},
}


def path_of(folder, subject, dtype, variant):
    return folder / f"{subject}-{dtype}-{variant.replace(' ', '_')}" / "model.onnx"


def source_of(subject, dtype, variant):
    """The export from which a variant is made, as a job of its own."""
    if variant in ("unfused", "by hand", "genai builder"):
        return None
    return subject, "float32" if variant == "from float32" else dtype, "unfused"


def _exported(subject, dtype):
    export = SUBJECTS[subject].export(getattr(torch, dtype))
    return export.with_torchscript() if SUBJECTS[subject].is_traced else export.with_dynamo().model


def _options(subject, variant):
    if "shared-cache" in variant:
        lengths = "steady" if "steady" in variant else "auto"
        capacity = DECODERS[subject].prompt + STEPS
        return {variant.split()[0]: True, "shared_cache": capacity, "lengths": lengths}
    return {"float16": True} if variant == "from float32" else _OPTIONS[variant]


def fused(source, subject, variant):
    model = ir.load(source)
    for value in model.graph.inputs if variant == ONE_ROW else ():
        value.shape = ir.Shape([1, *value.shape[1:]])
    return fuse_sdpa(model, **_options(subject, variant))


def _onnxscript(source):
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    return optimize_for_ort(ir.load(source))[0]


def _write_with_ort_transformers(source, path, subject):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(source), SUBJECTS[subject].family, 12, 768, opt_level=0)
    model.save_model_to_file(str(path), use_external_data_format=True)


def _write_with_genai(path, subject):
    import tokenizers

    source = path.parent / "checkpoint"
    DECODERS[subject].built(torch.float16).save_pretrained(source)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp16", "-e", "cuda"]
    command += ["-i", source, "-o", path.parent, "-c", source / "cache"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)


def _write(path, source, subject, dtype, variant):
    if variant == "genai builder":
        return _write_with_genai(path, subject)
    if variant == "ort.transformers":
        return _write_with_ort_transformers(source, path, subject)
    if variant == "unfused":
        model = _exported(subject, dtype)
    elif variant == "by hand":
        model = decoder_by_hand(DECODERS[subject])
    elif variant == "onnxscript":
        model = _onnxscript(source)
    else:
        model = fused(source, subject, variant)
    ir.save(model, unfinished := path.with_suffix(".part"), "protobuf", "weights")
    return unfinished.replace(path)


def make(folder, *job):
    """Peers fail on some models; the reason is kept as the result."""
    path, source = path_of(folder, *job), source_of(*job)
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        _write(path, source and path_of(folder, *source), *job)
    except Exception as error:
        path.with_suffix(".error").write_text(f"{type(error).__name__}: {error}")
