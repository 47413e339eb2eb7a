"""Inlining a model's local functions."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_sdpa_fuse.graph.queries import MICROSOFT

# The domain of onnxscript's intermediate SDPA node, which no runtime runs.
SDPA_DOMAIN = "ai.onnxruntime._fusion"


def inline(model: ir.Model) -> None:
    """Inline every function but those that onnxruntime or this tool knows by name."""
    if model.functions:
        InlinePass(lambda function: function.domain not in (MICROSOFT, SDPA_DOMAIN))(model)
