"""What a block is computed from."""

import itertools
from collections.abc import Container, Iterable, Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import OPERANDS, Block
from onnx_sdpa_fuse.facts.bias import Add, Scale, Select, Tensor
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import element_sources, kind, subgraphs
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic.views import base_value

_NEAREST = 32


def operand_values(block: Block) -> list[ir.Value]:
    return [base_value(block.operand(role).view) for role in OPERANDS]


def term_values(block: Block) -> list[ir.Value]:
    return [base_value(each.view) for each in term_tensors(block)]


def term_tensors(block: Block) -> list[Tensor]:
    """Return all else that enters the weights: masks, biases, factors and the sink."""
    tensors = [block.sink] if block.sink else []
    for step in (*block.bias, *block.query_scales, block.second_mask):
        match step:
            case Add(Tensor() as tensor) | Select(Tensor() as tensor) | Scale(Tensor() as tensor):
                tensors.append(tensor)
    return tensors


def result_values(blocks: Iterable[Block]) -> set[ir.Value]:
    return {result.value for block in blocks for result in block.results}


def sources_short_of_attention(
    values: Iterable[ir.Value], results: Container[ir.Value]
) -> Iterator[ir.Value]:
    """Yield what `values` are computed from, back to the inputs and to the `results` of blocks."""
    return walk(values, lambda each: [] if _is_opaque(each, results) else element_sources(each))


def attends_to_own_tokens(block: Block, results: Container[ir.Value], facts: Facts) -> bool:
    """Whether its values are made from nothing but the mask and the tokens of its queries.

    Equal lengths do not prove that: a decoder may be as long as the memory that it attends to.
    """
    query, _, value = operand_values(block)
    lengths = {block.queries, block.batch * block.queries}

    def token_sources(each: ir.Value) -> list[ir.Value]:
        """A pooled tensor may go into the queries, and is none of their tokens."""
        sources = [] if _is_opaque(each, results) else element_sources(each)
        return [v for v in sources if facts.has_shape(v) and lengths & set(facts.shape(v))]

    masks = [base_value(each.tensor.view) for each in block.bare_mask.token_masks]
    of_mask = set(sources_short_of_attention(masks, results))

    def is_made_from(tokens: Iterable[ir.Value]) -> bool:
        own = {each for each in tokens if each not in facts.constants}

        def other_sources(each: ir.Value) -> list[ir.Value]:
            return [] if each in own or _is_opaque(each, results) else element_sources(each)

        of_value = set(walk([value], other_sources))
        others = (each for each in of_value - own - of_mask if each not in facts.constants)
        is_foreign = any(each.is_graph_input() or _is_opaque(each, results) for each in others)
        return not is_foreign and not own.isdisjoint(of_value)

    # The nearest sources mostly suffice, and spare each layer a walk down the residual stream.
    nearest = itertools.islice(walk([query], token_sources), _NEAREST)
    return is_made_from(nearest) or is_made_from(walk([query], token_sources))


def _is_opaque(value: ir.Value, results: Container[ir.Value]) -> bool:
    """Whether attention gives `value`, or a branch that may hold attention."""
    node = value.producer()
    is_fused = kind(node) in operators.ATTENTIONS
    return value in results or is_fused or (node is not None and bool(subgraphs(node)))
