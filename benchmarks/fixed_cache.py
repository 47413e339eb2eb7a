"""One step on a cache of fixed size that lies in one buffer, nearly empty and nearly full."""

import numpy as np
import onnxruntime
import torch

from onnx_sdpa_fuse import fuse_sdpa
from onnx_sdpa_fuse.check.running.sessions import Session
from onnx_sdpa_fuse.check.timing.benchmark import median_milliseconds
from tests.support import rule, to_float16

from .measure import Row

BATCH, HEADS, SIZE = 8, 8, 128


def _model(capacity):
    sizes = ("B,4,512,16", f"B,{HEADS},{capacity},{SIZE}"), ("B,4,S,16", f"B,{HEADS},S,{SIZE}")
    return to_float16(rule("fixed_cache", *sizes, ("{512}", f"{{{capacity}}}")))


def _step(native, capacity, filled):
    binding = native.io_binding()
    feed = dict.fromkeys("qkv", np.ones((BATCH, HEADS, 1, SIZE), np.float16))
    for name, array in (feed | {"positions": np.array([filled])}).items():
        binding.bind_ortvalue_input(
            name, onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0)
        )
    binding.bind_output("y", "cuda")
    caches = torch.randn(2, BATCH, HEADS, capacity, SIZE, device="cuda", dtype=torch.float16)
    torch.cuda.synchronize()
    for name, cache in zip("kv", caches, strict=True):
        where = "cuda", 0, np.float16, tuple(cache.shape), cache.data_ptr()
        binding.bind_input(f"cache_{name}", *where)
        binding.bind_output(f"present_{name}", *where)
    return median_milliseconds(
        lambda: (native.run_with_iobinding(binding), binding.synchronize_outputs())
    )


def run(folder, provider, wants):
    for capacity in (2048, 32768):
        for variant, model in (
            ("unfused", _model(capacity)),
            ("fused", fuse_sdpa(_model(capacity))),
        ):
            native = Session(model.SerializeToString(), provider).native
            for filled in (256, capacity - 1):
                yield Row(
                    "cache",
                    f"{filled} of {capacity} filled",
                    variant,
                    _step(native, capacity, filled),
                )
