"""The last step of an edit that has made choices."""

import functools
from collections.abc import Mapping

import onnx_ir as ir

from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind, record_of
from onnx_sdpa_fuse.operators import GROUP_QUERY
from onnx_sdpa_fuse.precisions import NARROW_TYPES
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes.branching.branches import Brancher
from onnx_sdpa_fuse.routes.branching.choices import is_choice
from onnx_sdpa_fuse.routes.guards import all_hold


def branch_afterwards(analyses: Analyses, meanings: Mapping[ir.Value, str], edit: Edit) -> None:
    """Turn the choices of `edit` into `If`s. `meanings` has each of their tests in words."""
    device = analyses.backend.device
    join = functools.partial(all_hold, device=device)
    needs_no_fence = (lambda _: True) if device.has_one_queue else _stays_on_the_device
    brancher = Brancher(edit, meanings, analyses.main_facts.dtype, needs_no_fence, join)

    def branch_out(model: ir.Model) -> None:
        for graph, _ in reversed(list(queries.all_graphs(model.graph))):
            if any(map(is_choice, graph)):
                brancher.branch_out(graph)

    edit.afterwards(branch_out)


def _stays_on_the_device(node: ir.Node) -> bool:
    """Whether `node` is sure to have a kernel on a GPU, so that its inputs need no fence."""
    lacks_type = kind(node) == GROUP_QUERY and node.outputs[0].dtype not in NARROW_TYPES
    return record_of(node).has_lasting_kernel and not lacks_type
