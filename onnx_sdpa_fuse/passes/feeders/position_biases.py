"""Position biases that each layer computes from its tokens, with fewer passes over the scores."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import is_private, operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import INT64
from onnx_sdpa_fuse.passes.feeders.distance_tables import scaled_table
from onnx_sdpa_fuse.precisions import NARROW_TYPES
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View, base_value

_TITLE = "position bias"
_LARGEST_ONE_HOT = 2**20


def _relative_lookup(site: Site) -> Match | None:
    """DeBERTa's `gather(product, indices expanded over batch and heads) / scale`, also transposed.

    One Gather with the shared indices does it all, if the small factor takes the scale.
    """
    facts = site.facts
    traced = trace(site.result, facts, scales=True)
    lookup = produced_by(traced.passed[0], "GatherElements")
    if lookup is None or not all(map(is_private, traced.passed[:-1])):
        return None
    source, indices = operand(lookup), trace(operand(lookup, 1), facts).view
    *leading, rows, width = (1, *facts.shape(source))
    is_shared = not any(map(indices.varies_along, range(len(indices.axes) - 2)))
    is_by_row = (
        facts.axis(lookup) == facts.rank(source) - 1
        and indices.shape[:-1] == facts.shape(source)[:-1]
    )
    last_two = facts.view(lookup.outputs[0]).axes[-2:]
    is_swapped = traced.view.axes[-2:] == tuple(reversed(last_two))
    order = [*range(len(indices.axes) - 2), *((-1, -2) if is_swapped else (-2, -1))]
    is_layout = traced.view.factors == facts.view(lookup.outputs[0]).transpose(order).factors
    if not (is_shared and is_by_row and is_layout and len(leading) > 1):
        return None
    scaled, picks = _scaled(source, traced.factor, facts), indices.with_axes(indices.axes[-2:])

    def emit(builder: Builder) -> list[ir.Value]:
        columns = builder.converted(picks, facts.dtype(operand(lookup, 1)) or INT64, INT64)
        flat = View.of(_flat_indices(builder, columns, rows, width), picks.shape).transpose(
            order[-2:]
        )
        data = builder.reshape(
            scaled(builder), facts.shape(source), (sizes.product(leading), rows * width)
        )
        picked = View.of(
            builder.op("Gather", data, builder.view(flat), axis=1),
            (sizes.product(leading), *flat.shape),
        )
        return [builder.view(picked.reshape(traced.view.shape))]

    return Match(_TITLE, "Gather", [site.result], emit, traced.passed[:-1])


def _flat_indices(builder: Builder, columns: ir.Value, rows: Size, width: Size) -> ir.Value:
    step = builder.on_device(width)
    starts = builder.op("Mul", builder.reshape(builder.range(rows), (rows,), (rows, 1)), step)
    is_negative = builder.op("Less", columns, builder.constant(0, INT64))
    from_the_front = builder.op("Where", is_negative, builder.op("Add", columns, step), columns)
    return builder.op("Add", from_the_front, starts)


def _scaled(value: ir.Value, factor: float, facts: Facts) -> Callable[[Builder], ir.Value]:
    if factor == 1:
        return lambda builder: value
    product = produced_by(value, "MatMul")
    if product is None or not is_private(value):
        raise UnprovenError("no product can take the scale")
    first, second = operands(product)
    table = scaled_table(second, factor, facts)
    return lambda builder: builder.op("MatMul", first, builder.view(table(builder)))


def _outer_sum(site: Site) -> Match | None:
    """SAM's `by_row[..., :, None] + by_column[..., None, :]`, as a product with zeros and ones.

    That takes a quarter of the time of an Add which broadcasts both of its operands.
    """
    facts, dtype = site.facts, site.facts.dtype(site.result)
    *leading, height, width = (1, 1, *facts.shape(site.result))
    terms = sorted(
        (trace(value, facts).view for value in operands(site.node)),
        key=lambda v: v.shape[-1:] != (1,),
    )
    rows = tuple(leading[2:])
    if [each.shape for each in terms] != [
        (*rows, height, 1),
        (*rows, 1, width),
    ] or dtype not in NARROW_TYPES:
        return None
    if not (isinstance(height, int) and isinstance(width, int)) or min(height, width) == 1:
        return None
    is_finite = all(produced_by(base_value(each), *operators.CONTRACTIONS) for each in terms)
    if not is_finite or (height + width) * height * width > _LARGEST_ONE_HOT:
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        parts = (
            each.reshape((*rows, size)) for each, size in zip(terms, (height, width), strict=True)
        )
        ones = np.vstack([np.eye(height).repeat(width, 1), np.tile(np.eye(width), height)])
        both = builder.op("Concat", *map(builder.view, parts), axis=-1)
        total = builder.op("MatMul", both, builder.constant(ones, dtype))
        return [builder.reshape(total, (*rows, height * width), (*rows, height, width))]

    return Match(_TITLE, "MatMul", [site.result], emit)


RELATIVE_LOOKUP = Rule(_TITLE, ("GatherElements", "Transpose", "Div", "Mul"), _relative_lookup)
OUTER_SUM = Rule(_TITLE, ("Add",), _outer_sum)
