"""The CPU time that the tool itself takes, on a decoder and on one with ten times its layers."""

import gc
import time

import onnx_ir as ir
import transformers

from models import exporting
from onnx_sdpa_fuse import fuse_sdpa

from .measure import Row

_SIZES = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 64}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_VARIANTS = {"no flag": {}, "float16 layers": {"float16": True, "layers": True}}
_LAYERS, _ROUNDS = (3, 30), 3


def _exported(folder, layers):
    path = folder / f"decoder-{layers}.onnx"
    if not path.exists():
        head = transformers.AutoModelForCausalLM
        decoder = exporting.build("llama", head=head, num_hidden_layers=layers, **_SIZES, **_HEADS)
        exporting.with_cache(decoder).with_dynamo().save(path)
    return path


def _milliseconds(path, options):
    model = ir.load(path)
    gc.collect()  # The model of the round before.
    start = time.process_time()
    fuse_sdpa(model, **options)
    return (time.process_time() - start) * 1000


def run(folder, provider, wants):
    for layers in _LAYERS:
        case = f"{layers} layers"
        for variant in (each for each in _VARIANTS if wants(case, each)):
            path = _exported(folder, layers)
            best = min(_milliseconds(path, _VARIANTS[variant]) for _ in range(_ROUNDS))
            yield Row("scaling", case, variant, best)
