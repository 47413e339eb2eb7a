"""Whether a model runs on the host, which lacks most kernels for some narrow types."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import functions, queries
from onnx_sdpa_fuse.graph.copies import copy_of
from onnx_sdpa_fuse.graph.queries import attribute, element_inputs, kind
from onnx_sdpa_fuse.precisions import NARROW_TYPES

_SCARCE_TYPES = NARROW_TYPES - HOST.widened


def host_lacks_type(node: ir.Node, facts: Facts) -> bool:
    types = _SCARCE_TYPES.intersection(map(facts.dtype, element_inputs(node)))
    if not types or kind(node) in operators.CASTS or queries.subgraphs(node):
        return False
    return not all(HOST.runs(kind(node), each, facts.opset) for each in types)


def only_stores_scarce_types(model: ir.Model) -> bool:
    """Whether it holds such a type, and widens every value before the host would need to."""
    graphs = [graph for graph, _ in queries.all_graphs(model.graph)]
    types = {
        value.dtype for each in graphs for value in (*each.inputs, *each.initializers.values())
    }
    types |= {attribute(node, "to") for node in queries.all_nodes(model) if kind(node) == "Cast"}
    if _SCARCE_TYPES.isdisjoint(types):
        return False
    functions.inline(inlined := copy_of(model))
    facts = infer(inlined)[inlined.graph]
    return not any(host_lacks_type(node, facts) for node in inlined.graph.all_nodes())
