"""The time that the pass itself takes, on a decoder and on one with ten times its layers."""

import gc
import time

import onnx_ir as ir
import transformers

from models import exporting
from onnx_sdpa_fuse import fuse_sdpa

from .measure import Row

_SIZES = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 64}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def run(folder, provider, wants):
    for layers in (6, 60):
        path = folder / f"decoder-{layers}.onnx"
        if not path.exists():
            head = transformers.AutoModelForCausalLM
            decoder = exporting.build(
                "llama", head=head, num_hidden_layers=layers, **_SIZES, **_HEADS
            )
            exporting.with_cache(decoder.half()).with_dynamo().save(path)
        times = []
        for _ in range(5):
            model = ir.load(path)
            gc.collect()  # The model of the round before.
            nodes, start = len(model.graph), time.perf_counter()
            fuse_sdpa(model)
            times.append(time.perf_counter() - start)
        yield Row("scaling", f"{layers} layers, {nodes} nodes", "the pass", min(times) * 1000)
