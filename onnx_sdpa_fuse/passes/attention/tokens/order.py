"""The nodes that move tokens. Indices count all the tokens of a batch, row by row."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.facts.token_axes import Placed, Tokens
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, operand
from onnx_sdpa_fuse.graph.tensors import BOOL, INT64
from onnx_sdpa_fuse.passes.attention.emit import guards
from onnx_sdpa_fuse.passes.attention.tokens.stack import TokenStack
from onnx_sdpa_fuse.symbolic.views import View


class Order(NamedTuple):
    """Two vectors of indices: into the original tokens, and into the moved ones."""

    forth: ir.Value
    back: ir.Value


def flags(builder: Builder, token_mask: TokenMask, tokens: Tokens) -> ir.Value:
    """[batch, length]: 1 at real tokens and 0 at padding. The run fails if the mask is not that."""
    real = builder.cast(guards.holds(builder, token_mask, token_mask.visible), INT64)
    return builder.op("Reshape", real, builder.shape((tokens.batch, tokens.length)))


def real_first(builder: Builder, real: ir.Value, tokens: Tokens) -> Order:
    """Each row's real tokens go to its front, and keep their order."""
    shape, one = (tokens.batch, tokens.length), builder.constant(1, INT64)
    every = builder.range(tokens.count)
    own = builder.reshape(every, (tokens.count,), shape)
    # A real token passes the padding before it, and padding passes the real tokens after it.
    padding_before = builder.op("CumSum", builder.op("Sub", one, real), one)
    real_after = builder.op("CumSum", real, one, reverse=1)
    ahead, behind = builder.op("Sub", own, padding_before), builder.op("Add", own, real_after)
    back = builder.op("Where", builder.cast(real, BOOL), ahead, behind)
    back = builder.reshape(back, shape, (tokens.count,))
    return Order(builder.op("ScatterElements", every, back, every), back)


def moved(
    builder: Builder,
    placed: Placed,
    indices: ir.Value,
    tokens: tuple[Tokens, Tokens],
    result: Placed,
) -> ir.Value:
    """The tokens at `indices`, laid out like `result`. `tokens` counts them before and after."""
    before, after = tokens
    first = before.first(placed).apply(placed.view)
    rows = builder.view(first.reshape((before.count, first.shape[2])))
    picked = builder.op("Gather", rows, indices)
    return builder.view(
        after.first(result).undo(View.of(picked, (after.count, first.shape[2])), result.view.shape)
    )


def reorder(
    edit: Edit,
    stack: TokenStack,
    order: Order,
    facts: Facts,
    choose: Callable[[ir.Value, ir.Value], ir.Value],
) -> None:
    """Move the tokens within `stack`. `choose` gets each value as it is, and as it is moved."""
    builder, tokens = edit.builder(graph_of(stack.blocks[0].anchor)), (stack.tokens, stack.tokens)
    for (node, index), placed in stack.entries.items():
        value = moved(builder, placed, order.forth, tokens, placed)
        edit.replace_input(node, index, choose(operand(node, index), value))
    for value, users in stack.exits.items():
        placed = Placed(View.of(value, facts.shape(value)), stack.places[value])
        edit.interpose(
            value, choose(value, moved(builder, placed, order.back, tokens, placed)), users
        )
