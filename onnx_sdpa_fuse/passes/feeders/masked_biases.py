"""A position bias that a mask is written into, as two terms of the scores.

    scores + Where(visible, bias, lowest)   becomes   scores + bias + Where(visible, 0, lowest)
    scores + (bias + mask)                  becomes   scores + bias + mask

The mask is then prepared once for all layers and heads, and the bias can be float16.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.match.position_terms import position_biases
from onnx_sdpa_fuse.facts.bias import ABSORBING
from onnx_sdpa_fuse.facts.elements import Elements
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import kind, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.rewriting.rules import Match, Site
from onnx_sdpa_fuse.symbolic.views import base_value


class _Parts(NamedTuple):
    bias: ir.Value
    mask: Callable[[Builder], ir.Value]


def biases_apart_from_masks(block: Block, site: Site) -> Iterator[Match]:
    tokens = [base_value(each.view) for each in (block.query, block.key)]
    # A Where drops a NaN at a hidden key, which a sum would keep.
    is_position_bias = position_biases(tokens, site.facts, only_finite=True)
    for addition in (node for node in block.path if kind(node) == "Add"):
        scores, term = sorted(operands(addition), key=lambda e: e.producer() not in block.path)
        if term.producer() in block.path or is_position_bias(term):
            continue
        readings = (each for each in _readings(term, site.facts) if is_position_bias(each.bias))
        # A plain mask chooses 0 at visible keys, which is no bias.
        if parts := next((each for each in readings if _varies(each.bias, site.facts)), None):
            yield Match("", "", addition.outputs, functools.partial(_summed, scores, parts), [term])


def _readings(term: ir.Value, facts: Facts) -> Iterator[_Parts]:
    """Yield each way to read `term` as a sum."""
    if addition := produced_by(term, "Add"):
        first, second = operands(addition)
        yield _Parts(first, lambda builder: second)
        yield _Parts(second, lambda builder: first)
    if where := produced_by(term, "Where"):
        condition, first, second = operands(where)

        def zero(builder: Builder) -> ir.Value:
            return builder.constant(0, facts.dtype(term) or FLOAT)

        if _wipes_out(second, facts):
            yield _Parts(first, lambda b: b.op("Where", condition, zero(b), second))
        if _wipes_out(first, facts):
            yield _Parts(second, lambda b: b.op("Where", condition, first, zero(b)))


def _varies(bias: ir.Value, facts: Facts) -> bool:
    return Elements(facts).uniform(bias) is None


def _wipes_out(fill: ir.Value, facts: Facts) -> bool:
    return (facts.number(fill) or 0) <= ABSORBING


def _summed(scores: ir.Value, parts: _Parts, builder: Builder) -> list[ir.Value]:
    return [builder.op("Add", builder.op("Add", scores, parts.bias), parts.mask(builder))]
