"""Whether attention that is one node already is worth replacing."""

from onnx_sdpa_fuse.attention.match.operators import mask_of
from onnx_sdpa_fuse.graph.queries import kind, operands
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.routes.plan import Plan


def check_improves(plan: Plan) -> None:
    """Refuse a plan that would only write the same node again."""
    block, node, (route, *others) = plan.block, plan.block.node, plan.routes
    changes = route.changes
    drops_mask = mask_of(node) is not None and not route.form.bias
    is_respelled = changes.pads_keys or changes.pads_heads or changes.folds_cache
    saves_copies = block.query.view.transpose((0, 2, 1, 3)).is_plain and any(
        kind(value.producer()) == "Transpose" and value is not block.query.view.base
        for value in operands(node)[:1]
    )
    is_other = route.operator != kind(node) or bool(others)
    if not (is_other or drops_mask or is_respelled or saves_copies):
        raise Refusal(node, "No faster spelling is known.")
