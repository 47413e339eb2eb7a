"""Whether attention that is one node already is worth replacing."""

from onnx_sdpa_fuse.attention.match.operators import mask_of
from onnx_sdpa_fuse.graph.queries import kind, operand
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.routes.plan import Plan
from onnx_sdpa_fuse.routes.targets.base import is_stored_by_head


def check_improves(plan: Plan) -> None:
    """Refuse a plan that would only write the same node again."""
    block, node, (route, *others) = plan.block, plan.block.node, plan.routes
    changes = route.changes
    drops_mask = mask_of(node) is not None and not route.form.bias
    is_respelled = changes.pads_keys or changes.pads_heads or changes.folds_cache
    query, is_by_head = operand(node), is_stored_by_head(block.key.view, block.value.view)
    is_transposed = kind(query.producer()) == "Transpose" and query is not block.query.view.base
    takes_rows = plan.context.backend.is_onnxruntime and not is_by_head
    saves_copies = (
        takes_rows and is_transposed and block.query.view.transpose((0, 2, 1, 3)).is_plain
    )
    is_other = route.operator != kind(node) or bool(others)
    if not (is_other or drops_mask or is_respelled or saves_copies):
        raise Refusal(node, "No faster spelling is known.")
