"""The nodes that move tokens. Indices count all the tokens of a batch, row by row."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.facts.token_axes import Placed, Tokens
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import operand
from onnx_sdpa_fuse.graph.tensors import BOOL, INT64
from onnx_sdpa_fuse.passes.attention.emit import guards
from onnx_sdpa_fuse.passes.attention.tokens.stack import TokenStack
from onnx_sdpa_fuse.symbolic.views import View

# The Gathers that move tokens say so, and `--verify` follows them.
SORTS, DROPS, RESTORES = "moves real tokens to the front", "drops padding", "restores the tokens"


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


def by_token(builder: Builder, placed: Placed, tokens: Tokens) -> ir.Value:
    """[tokens, the rest]"""
    first = tokens.first(placed).apply(placed.view)
    return builder.view(first.reshape((tokens.count, first.shape[2])))


def laid_out(builder: Builder, rows: ir.Value, like: Placed, tokens: Tokens) -> ir.Value:
    """The inverse of `by_token`."""
    first = tokens.first(like)
    return builder.view(first.undo(View.of(rows, (tokens.count, first.shape[2])), like.view.shape))


def picked(builder: Builder, rows: ir.Value, indices: ir.Value, mark: str) -> ir.Value:
    value = builder.op("Gather", rows, indices)
    if node := value.producer():
        node.doc_string = mark
    return value


def moved(builder: Builder, placed: Placed, tokens: Tokens, order: Order) -> ir.Value:
    rows = picked(builder, by_token(builder, placed, tokens), order.forth, SORTS)
    return laid_out(builder, rows, placed, tokens)


def reorder(
    edit: Edit,
    stack: TokenStack,
    order: Order,
    choose: Callable[[ir.Value, ir.Value], ir.Value] = lambda plain, moved: moved,
    finish: Callable[[ir.Value, ir.Value], ir.Value] = lambda original, rows: rows,
) -> None:
    """Move the tokens within `stack`.

    `choose` gets each value as it is and as moved. `finish` gets each that leaves, and its rows.
    """
    builder, tokens = edit.builder(stack.graph), stack.tokens
    for (node, index), placed in stack.entries.items():
        value = choose(operand(node, index), moved(builder, placed, tokens, order))
        edit.replace_input(node, index, value)
    for value, users in stack.exits.items():
        placed = stack.placed(value)
        rows = finish(
            value, picked(builder, by_token(builder, placed, tokens), order.back, RESTORES)
        )
        edit.interpose(value, choose(value, laid_out(builder, rows, placed, tokens)), users)
