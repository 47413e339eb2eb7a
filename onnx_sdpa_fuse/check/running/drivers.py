"""Whether this machine's driver computes the provider's flash attention wrongly."""

import functools

import numpy as np
import onnx

from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.judging.comparison import compare
from onnx_sdpa_fuse.check.running.sessions import Session
from onnx_sdpa_fuse.precisions import HALF

_ONE_NODE = """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
    g (float[1,S,16] x) => (float[1,S,16] y) {
        y = com.microsoft.MultiHeadAttention<num_heads=1>(x, x, x)
    }"""


@functools.cache
def flash_fault(provider: Provider) -> str | None:
    """Try one attention node. If it is wrong, say why and what to do."""
    if (queries := provider.fragile_queries) is None:
        return None
    model = onnx.parser.parse_model(_ONE_NODE).SerializeToString()
    feed = {"x": np.random.default_rng(0).standard_normal((1, 2 * queries, 16), np.float32)}
    error = compare(*(Session(model, e).run(feed)["y"] for e in (HOST, provider))).error
    if error <= HALF.check_tolerance:
        return None
    return (
        f"The likely cause is the driver: from {queries} queries on, the flash attention kernel of"
        f" {provider.title} is wrong here, by {error:.0%} on one node alone. Some Vulkan drivers"
        " get a faulty shader for it. Add --target attention, which leaves attention written out"
        " on this device."
    )
