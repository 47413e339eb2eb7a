"""Branches for simple runs, on a device where a run takes as long as it has nodes.

Most of what a shared cache adds serves padding among several new tokens. A step that ends in a real
token needs no detour and no evidence. Nor does one row of real tokens, and there the operator can
rotate as well.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import INT64
from onnx_sdpa_fuse.passes.cache.decoder import Decoder
from onnx_sdpa_fuse.routes.guards import count_of_real
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.tokens.layout import Tokens


class Branch(NamedTuple):
    tests: dict[ir.Value, str]  # Each with its meaning.
    decoder: Decoder  # As it is where they hold.


def branches_of(decoder: Decoder, builder: Builder) -> list[Branch]:
    """The fastest first. The last has no test."""
    found = [*(_simple(decoder, builder) if decoder.row_plans else ()), Branch({}, decoder)]
    return found[: 1 + next(at for at, each in enumerate(found) if not each.tests)]


def _simple(decoder: Decoder, builder: Builder) -> Iterator[Branch]:
    batch, length = decoder.tokens.batch, decoder.tokens.length
    known = dataclasses.replace(decoder, chunks=None, has_a_known_end=True)
    ending = _ends_in_real_tokens(builder, decoder)
    if batch == 1 or not isinstance(batch, int):
        one_row = dataclasses.replace(known, tokens=Tokens(1, length), plans=decoder.row_plans)
        yield Branch(_is_one(builder, batch, "the batch has one row") | ending, one_row)
    if batch != 1 and (length == 1 or not isinstance(length, int)):
        step = dataclasses.replace(known, tokens=Tokens(batch, 1))
        yield Branch(_is_one(builder, length, "the run has one token") | ending, step)


def _is_one(builder: Builder, size: Size, meaning: str) -> dict[ir.Value, str]:
    if size == 1:
        return {}
    return {builder.op("Equal", builder.shape((size,)), builder.shape((1,))): meaning}


def _ends_in_real_tokens(builder: Builder, decoder: Decoder) -> dict[ir.Value, str]:
    """Test whether the last columns hold as many real tokens as the run is long.

    A step under a mask that is filled up passes too, and an `If` lets fixed sizes fold that case.
    The answer leaves it as text. A number would go to the device, and have to be read back.
    """
    if decoder.mask is None:
        return {}
    length, width = decoder.tokens.length, decoder.mask.tensor.view.shape[1]
    inner = Builder(builder.opset, builder.names)
    new = inner.slice(count_of_real(inner, decoder.mask), 1, -length, width)
    counted = _as_text(inner, inner.sum(new))
    inner = Builder(builder.opset, builder.names)
    one = _as_text(inner, inner.scalar(1))
    spare = length - 1 + sizes.derive("max", decoder.capacity - width, 0)
    is_filled_step = builder.op("Equal", builder.shape((spare,)), builder.shape((0,)))
    real = builder.op("If", is_filled_step, then_branch=one, else_branch=counted)
    test = builder.op("Greater", builder.cast(real, INT64), builder.shape((length - 1,)))
    return {test: "it ends in real tokens"}


def _as_text(builder: Builder, number: ir.Value) -> ir.Graph:
    text = builder.cast(number, ir.DataType.STRING)
    text.dtype, text.shape = ir.DataType.STRING, ir.Shape([])
    return ir.Graph([], [text], nodes=builder.nodes, name=builder.names("branch"))
