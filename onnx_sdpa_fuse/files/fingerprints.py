"""Whether two files hold the same model, wherever each stores its weights."""

import hashlib
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.files import loading, protos, saving
from onnx_sdpa_fuse.graph.tensors import slots


def fingerprint(path: Path) -> bytes:
    """Return a hash of the graph, the metadata and every byte of the weights."""
    model = loading.load(path)
    for tensor, put in slots(model):
        if tensor.dtype != ir.DataType.STRING:
            content = hashlib.sha256(f"{tensor.dtype} {tensor.shape}".encode())
            for chunk in saving.bytes_of(tensor):
                content.update(chunk)
            put(ir.Tensor(np.frombuffer(content.digest(), np.uint8), name=tensor.name))
    return hashlib.sha256(protos.to_proto(model).SerializeToString(deterministic=True)).digest()
