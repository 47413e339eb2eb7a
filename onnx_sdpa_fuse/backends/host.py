"""Whether a model runs on the host, which lacks most kernels for some narrow types."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import functions, queries
from onnx_sdpa_fuse.graph.copies import copy_of
from onnx_sdpa_fuse.graph.float_types import holds_any
from onnx_sdpa_fuse.graph.queries import element_inputs, kind
from onnx_sdpa_fuse.precisions import NARROW_TYPES

SCARCE_TYPES = NARROW_TYPES - HOST.widened


def lacks_type(provider: Provider, node: ir.Node, facts: Facts) -> bool:
    """Whether `node` reads such a type, and `provider` has no kernel for that."""
    types = SCARCE_TYPES.intersection(map(facts.dtype, element_inputs(node)))
    if not types or kind(node) in operators.CASTS or queries.subgraphs(node):
        return False
    return not all(provider.runs(kind(node), each, facts.opset) for each in types)


def only_stores_scarce_types(model: ir.Model) -> bool:
    """Whether it holds such a type, and widens every value before the host would need to."""
    if not holds_any(model, SCARCE_TYPES):
        return False
    functions.inline(inlined := copy_of(model))
    facts = infer(inlined)[inlined.graph]
    return not any(lacks_type(HOST, node, facts) for node in inlined.graph.all_nodes())
