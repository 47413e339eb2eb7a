"""A linear layer on what is equal for each row of a batch, such as a table of positions.

Sin(Expand(angles)) @ weights   becomes   Expand(Sin(angles) @ weights)
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.axes import axis_map
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.linear import is_linear_result, linear_behind
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import kind, operands, settings_of
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import View, base_value, merged

_Emit: TypeAlias = Callable[[Builder], ir.Value]
_ROW_BY_ROW = operators.POINTWISE | operators.BROADCASTING | {"Concat"}
_ROW_BY_ROW -= operators.FUSED | {"CastLike"}
_MOST_STEPS = 4  # Of those nodes, one after the other.


def _layer_on_equal_rows(site: Site) -> Match | None:
    facts = site.facts
    if not is_linear_result(site.result, facts) or facts.rank(site.result) < 3:
        return None
    layer, shape = linear_behind(site.result, facts), facts.shape(site.result)
    source = layer.source.reshape((*shape[:-1], layer.weights.shape[0]))
    # With one token in a row, the launch of an Expand costs more than is saved.
    if 1 in (shape[0], sizes.product(shape[1:-1])):
        return None
    row = _first_row(source, facts, _MOST_STEPS)
    if row is None:
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        once = dataclasses.replace(layer, source=View.of(row(builder), (1, *source.shape[1:])))
        return [builder.view(View.of(once.emit(builder), once.shape).expand(shape))]

    return Match("layer on equal rows", "MatMul", [site.result], emit, layer.values)


def _first_row(view: View, facts: Facts, steps: int) -> _Emit | None:
    """Return `view[:1]`, if all its rows are proven to be equal."""
    if not view.varies_along(0):
        return lambda builder: builder.view(view.narrowed([0]))
    base, rows = base_value(view), facts.view(base_value(view)).axes[:1]
    if view.base is not base or (merged(view.axes[0]),) != rows:
        return None
    earlier = trace(base, facts).view
    if earlier.base is base:
        row = _computed_for_one_row(base, facts, steps - 1) if steps else None
    else:
        row = _first_row(earlier, facts, steps)
    if row is None:
        return None
    shape, axes = (1, *view.base_shape[1:]), ((), *view.axes[1:])
    return lambda builder: builder.view(View(row(builder), shape, axes))


def _computed_for_one_row(value: ir.Value, facts: Facts, steps: int) -> _Emit | None:
    node = value.producer()
    if node is None or kind(node) not in _ROW_BY_ROW or None in node.inputs:
        return None
    rows: dict[ir.Value, _Emit] = {}
    for index, each in enumerate(operands(node)):
        if facts.rank(each) < facts.rank(value):
            continue
        keeps_rows = axis_map(node, index, facts).get(0) == 0
        row = _first_row(facts.view(each), facts, steps) if keeps_rows else None
        if row is None:
            return None
        rows[each] = row

    def emit(builder: Builder) -> ir.Value:
        inputs = (rows[each](builder) if each in rows else each for each in operands(node))
        return builder.call(kind(node), *inputs, **settings_of(node))

    return emit


RULE = Rule("", ("MatMul", "Add"), _layer_on_equal_rows).tidying()
