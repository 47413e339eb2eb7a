"""Position biases that a block computes from its own query and key, as DeBERTa does.

If the bias of a pair of tokens depends on those two alone, padding cannot reach a real pair.
"""

from collections.abc import Iterator
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.sources import operand_values, term_tensors
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Add
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import element_sources, is_used, only_describes, producers
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic.views import base_value
from onnx_sdpa_fuse.tokens.layout import Tokens, TokenStrides

_Placed: TypeAlias = tuple[ir.Value, TokenStrides]
_QUERY_AXIS, _KEY_AXIS = 2, 3


def pair_bias_nodes(block: Block, facts: Facts) -> set[ir.Node]:
    """Return the nodes between the query or key of `block` and its position biases.

    Raises `UnprovenError` if a bias may depend on a token other than the two that it is for.
    """
    tokens, own = Tokens(block.batch, block.queries), operand_values(block)[:2]
    biases = [step.term.view for step in block.position_bias if isinstance(step, Add)]
    sources = walk(map(base_value, biases), lambda v: [] if v in own else element_sources(v))
    leading = set(producers(each for each in sources if each not in own))

    def following(placed: _Placed) -> Iterator[_Placed]:
        value, strides = placed
        for node, index in value.uses():
            if node in leading and not only_describes(node, value):
                for result in filter(is_used, node.outputs):
                    yield result, tokens.after(node, index, strides, result, facts)

    views = block.query.view, block.key.view
    reached = list(walk(((base_value(e), tokens.in_base(e, 0, 2)) for e in views), following))
    for view in biases:
        found = {strides for value, strides in reached if value is base_value(view)}
        axes = (e for e in (_QUERY_AXIS, _KEY_AXIS) if found and view.varies_along(e))
        if not found <= {tokens.in_base(view, 0, axis) for axis in axes}:
            raise UnprovenError("its bias may depend on other tokens than each pair's own")
    made = {value for value, _ in reached if value not in own}
    if any(base_value(e.view) in made for e in term_tensors(block) if e.view not in biases):
        raise UnprovenError("a factor of its scores, or its sink, is computed from the tokens")
    return set(producers(made))
