"""Branches for steps, on a device where a step takes as long as it has nodes.

Most of what a shared cache adds serves runs of several tokens. A step that ends in a real token
needs no detour and no evidence. One of a single row also lets the operator rotate, and its mask
is read in integers, which the host does for next to nothing.
"""

import dataclasses
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.facts.bias import TokenMask
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import INT64
from onnx_sdpa_fuse.passes.cache.decoder import Decoder
from onnx_sdpa_fuse.passes.cache.fill import count_of_real
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.tokens.layout import Tokens


class Branch(NamedTuple):
    tests: dict[ir.Value, str]  # Each with its meaning.
    decoder: Decoder  # As it is where they hold.


def branches_of(decoder: Decoder, builder: Builder) -> list[Branch]:
    """The fastest first. The last has no test."""
    found = [*_steps(decoder, builder), Branch({}, decoder)]
    return found[: 1 + next(at for at, each in enumerate(found) if not each.tests)]


def _steps(decoder: Decoder, builder: Builder) -> list[Branch]:
    if not decoder.single_plans:
        return []
    batch, length = decoder.tokens.batch, decoder.tokens.length
    tests = _is_one(builder, length, "the run has one token")
    if decoder.mask is not None:
        tests |= _ends_in_a_real_token(builder, decoder.mask, decoder.capacity)
    step = dataclasses.replace(decoder, tokens=Tokens(batch, 1), chunks=None, is_step=True)
    single = dataclasses.replace(step, tokens=Tokens(1, 1), plans=decoder.single_plans)
    found = [Branch(_is_one(builder, batch, "the batch has one row") | tests, single)]
    if batch == 1:
        return found
    return [Branch(tests, step)] if isinstance(batch, int) else [*found, Branch(tests, step)]


def _is_one(builder: Builder, size: Size, meaning: str) -> dict[ir.Value, str]:
    if size == 1:
        return {}
    return {builder.op("Equal", builder.shape((size,)), builder.shape((1,))): meaning}


def _ends_in_a_real_token(builder: Builder, mask: TokenMask, capacity: int) -> dict[ir.Value, str]:
    """A mask that is filled up does by definition. An `If` lets fixed sizes fold that test.

    The answer leaves it as text. A number would go to the device, and have to be read back.
    """
    _, width = mask.tensor.view.shape
    inner = Builder(builder.opset, builder.names)
    last = inner.op("Gather", count_of_real(builder, mask), inner.shape((-1,)), axis=1)
    by_mask = _as_text(inner, inner.sum(last))
    inner = Builder(builder.opset, builder.names)
    always = _as_text(inner, inner.scalar(1))
    is_filled = builder.op("Equal", builder.shape((width,)), builder.shape((capacity,)))
    rows = builder.op("If", is_filled, then_branch=always, else_branch=by_mask)
    test = builder.op("Greater", builder.cast(rows, INT64), builder.shape((0,)))
    return {test: "the mask ends in a real token or is filled up"}


def _as_text(builder: Builder, number: ir.Value) -> ir.Graph:
    text = builder.cast(number, ir.DataType.STRING)
    text.dtype, text.shape = ir.DataType.STRING, ir.Shape([])
    return ir.Graph([], [text], nodes=builder.nodes, name=builder.names("branch"))
