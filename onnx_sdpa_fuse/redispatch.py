"""Whether attention that is one node already is worth replacing."""

from .block import Refusal
from .graphs import kind, operands
from .match.operators import mask_of
from .routes import Plan


def check_improves(plan: Plan) -> None:
    """Refuse a plan that would only write the same node again."""
    block, node, (route, *others) = plan.block, plan.block.anchor, plan.routes
    spelling = route.spelling
    drops_mask = mask_of(node) is not None and not route.form.bias
    is_respelled = spelling.pads_keys or spelling.pads_heads or spelling.folds_cache
    saves_copies = block.query.view.transpose((0, 2, 1, 3)).is_plain and any(
        kind(value.producer()) == "Transpose" and value is not block.query.view.base
        for value in operands(node)[:1]
    )
    is_other = route.target.operator != kind(node) or bool(others)
    if not (is_other or drops_mask or is_respelled or saves_copies):
        raise Refusal(node, "No faster spelling is known.")
