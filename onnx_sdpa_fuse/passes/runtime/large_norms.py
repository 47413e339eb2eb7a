"""New norms on a device that binds a large tensor in pieces, of which they see only the first."""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, input_with_role, is_new, kind, operand
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes import parts
from onnx_sdpa_fuse.routes.plan import AtMost
from onnx_sdpa_fuse.symbolic import sizes

_TOO_LARGE = "the input of a norm is larger than the device is sure to bind"


def norms_to_check(analyses: Analyses) -> dict[ir.Node, AtMost]:
    """Return one norm for each size in each graph, with the condition under which it is right."""
    device = analyses.backend.device
    if device.largest_binding is None:
        return {}
    found: dict[tuple[ir.Graph, AtMost], ir.Node] = {}
    for node in filter(is_new, analyses.nodes):
        if kind(node) in operators.NORMS | operators.SKIP_NORMS:
            graph = graph_of(node)
            fits = parts.value_fits(operand(node), analyses.facts[graph], device)
            if fits is not None and not fits.never_holds:
                found.setdefault((graph, fits), node)
    return {
        node: fits
        for (graph, fits), node in found.items()
        if not any(at is graph and _implies(other, fits) for at, other in found)
    }


def _implies(first: AtMost, second: AtMost) -> bool:
    return first != second and sizes.at_most(second.small, first.small)


def check_size(norm: ir.Node, fits: AtMost, edit: Edit) -> None:
    """The check goes before the gain, where fixed sizes let it fold away."""
    gain = input_with_role(norm, "gain")
    assert gain is not None
    checked = parts.checked(edit.builder(graph_of(norm)), gain, {fits: _TOO_LARGE})
    edit.replace_input(norm, list(norm.inputs).index(gain), checked)
