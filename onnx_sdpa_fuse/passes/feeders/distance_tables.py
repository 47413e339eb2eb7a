"""A bias that is a product of the tokens with a table of distances, as in conformers and DeBERTa.

The table is far smaller than the scores, so it takes what would be a pass over them:

    shifted(Pad(query @ table)) * scale   becomes   shifted(query @ Pad(table * scale))
"""

import dataclasses
from collections.abc import Callable

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.facts.zero_padding import zero_padding
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import is_private, kind, operand, operands, produced_by
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View, base_value

_TITLE = "position bias"
_SHIFTING = operators.RESHAPES | {"Slice", "Pad"}


def scaled_table(table: ir.Value, factor: float, facts: Facts) -> Callable[[Builder], View]:
    """Return `table * factor`. A table that is repeated for each row is scaled before that."""
    traced = trace(table, facts)
    view, base = traced.view, base_value(traced.view)
    if factor == 1:
        return lambda builder: view
    if abs(factor) > 1 or traced.dtype not in PRECISIONS:
        raise UnprovenError("its table cannot take the scale")

    def emit(builder: Builder) -> View:
        scaled = builder.op("Mul", base, builder.constant(factor, traced.dtype))
        return dataclasses.replace(view, base=scaled)

    return emit


def _with_zero_columns(builder: Builder, table: View, before: Size, after: Size) -> ir.Value:
    *rows, width = table.shape
    once, zeros = table.narrowed(range(len(rows))), [0] * len(rows)
    wider = builder.op("Pad", builder.view(once), builder.shape((*zeros, before, *zeros, after)))
    total = before + width + after
    return builder.view(View.of(wider, (*once.shape[:-1], total)).expand((*rows, total)))


def _shifted_product(site: Site) -> Match | None:
    facts = site.facts
    shifted, factor = _unscaled(site)
    chain = _back_to_the_product(shifted, facts)
    product = produced_by(chain[-1], "MatMul")
    if product is None or not all(is_private(each) for each in chain if each is not site.result):
        return None
    tokens, table = operands(product)
    columns = _added_columns(chain[-2], facts) if len(chain) > 1 else None
    if columns is None or min(facts.rank(tokens), facts.rank(table)) < 2:
        return None
    if produced_by(table, "DequantizeLinear"):
        raise UnprovenError("its table is quantised")
    padded, scaled = chain[-2], scaled_table(table, factor, facts)

    def emit(builder: Builder) -> list[ir.Value]:
        wider = _with_zero_columns(builder, scaled(builder), *columns)
        result = builder.op("MatMul", tokens, wider)
        return [result] if shifted is site.result else [result, shifted]

    values = [padded] if shifted is site.result else [padded, site.result]
    return Match(_TITLE, "MatMul", values, emit, [chain[-1]])


def _unscaled(site: Site) -> tuple[ir.Value, float]:
    """Return what the node multiplies by one number, and that number; or its result and 1."""
    if kind(site.node) == "Pad":
        return site.result, 1
    facts, source = site.facts, operand(site.node)
    traced = trace(site.result, facts, scales=True, stop=source)
    if traced.passed[0] is not source or facts.shape(source) != facts.shape(site.result):
        return site.result, 1
    return source, traced.factor


def _back_to_the_product(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """Follow the nodes that a scale passes through: those that move elements or add zeros."""
    chain = [value]
    while node := produced_by(chain[-1], *_SHIFTING):
        if kind(node) == "Pad" and zero_padding(node, facts) is None:
            break
        chain.append(operand(node))
    return chain


def _added_columns(padded: ir.Value, facts: Facts) -> tuple[Size, Size] | None:
    """Return how many zeros stand before and after each row, if that is all that a Pad adds."""
    pad = produced_by(padded, "Pad")
    amounts, last = zero_padding(pad, facts) if pad else None, facts.rank(padded) - 1
    if not amounts or set(amounts) != {last}:
        return None
    return amounts[last] if all(sizes.at_most(0, each) for each in amounts[last]) else None


RULE = Rule(_TITLE, ("Mul", "Div", "Pad"), _shifted_product)
