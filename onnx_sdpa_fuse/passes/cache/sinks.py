"""Attention sinks in 16 bits, which GroupQueryAttention takes for 0 without flash attention.

PagedAttention fails with a clear message there instead. So a tiny one runs first.
"""

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import INT32
from onnx_sdpa_fuse.operators import PAGED_ATTENTION, record
from onnx_sdpa_fuse.rewriting.analyses import Analyses

_TOKENS = 2  # One would take a kernel for steps, which every GPU has.
_PAGE, _HEAD = 256, 64


def can_demand_flash(analyses: Analyses, dtype: ir.DataType) -> bool:
    """Only under `--fast` may a result need a newer GPU."""
    backend = analyses.backend
    lack = backend.objection(PAGED_ATTENTION, dtype) or backend.drawback(PAGED_ATTENTION, dtype)
    return analyses.options.fast and not lack


def only_with_flash(builder: Builder, sinks: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Return `sinks` unchanged, through a node that fails without flash attention."""
    rows = builder.constant(np.zeros((_TOKENS, _HEAD)), dtype)
    inputs = {
        **dict.fromkeys(("query", "key", "value"), rows),
        # Their contents differ only so that they stay two tensors.
        "key_pages": builder.constant(np.zeros((1, _PAGE, 1, _HEAD)), dtype),
        "value_pages": builder.constant(np.ones((1, _PAGE, 1, _HEAD)), dtype),
        "starts": builder.constant([0, _TOKENS], INT32),
        "lengths": builder.constant([0], INT32),
        "indices": builder.constant([[0]], INT32),
        "sinks": builder.constant([0], dtype),
        "size": builder.constant([_TOKENS, _TOKENS], INT32),
    }
    given = map(inputs.get, record(PAGED_ATTENTION).inputs)
    output = builder.call(PAGED_ATTENTION, *given, num_heads=1, kv_num_heads=1)
    output.dtype = dtype
    nothing = builder.slice(builder.op("Reshape", output, builder.shape((-1,))), 0, 0, 0)
    return builder.op("Concat", sinks, nothing, axis=0)
