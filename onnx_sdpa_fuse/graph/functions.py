"""Inlining a model's local functions."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_sdpa_fuse.graph.queries import MICROSOFT, opset_of

# The domain of onnxscript's intermediate SDPA node, which no runtime runs.
SDPA_DOMAIN = "ai.onnxruntime._fusion"


def inline(model: ir.Model) -> None:
    """Inline every function but those that onnxruntime or this tool knows by name."""
    if not model.functions:
        return
    # A function may import another version, in which its operators mean the same. onnxruntime
    # reads it at the model's version, and the inliner insists that the two agree.
    versions = {**model.opset_imports, "": opset_of(model), "ai.onnx": opset_of(model)}
    for function in model.functions.values():
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = versions.setdefault(domain, version)
    InlinePass(lambda function: function.domain not in (MICROSOFT, SDPA_DOMAIN))(model)
