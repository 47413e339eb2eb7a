"""One product or three for query, key and value, whichever is faster."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.linear import joined, linear_behind
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import is_used, kind, operand, readers
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.rules import Match, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import Part, View, base_value

_LAYOUT = traits.REARRANGING | traits.CUTS


def split_layer(site: Site) -> Match | None:
    """On many tokens, cutting a product's result apart costs more than a product for each part."""
    facts, cuts = site.facts, list[ir.Value]()
    traced = trace(site.result, facts, cuts="all").view
    if not isinstance(traced.base, Part):
        return None
    whole = linear_behind(base_value(traced), facts)
    pending = [whole.values[-1]]
    for value in pending:
        if value.is_graph_output() or any(
            kind(n) not in _LAYOUT or operand(n) is not value for n in readers(value)
        ):
            return None
        for node in readers(value):
            (cuts if kind(node) in traits.CUTS else pending).extend(filter(is_used, node.outputs))
    views = [trace(value, facts, cuts="all").view for value in cuts]
    # A Reshape that copies the result gives its cuts another base.
    parts = (view.base for view in views if base_value(view) is base_value(traced))
    layers = [
        whole.part(part) for part in parts if isinstance(part, Part) and part.stop > part.start
    ]
    is_cut_apart = len(layers) == len(cuts) and sizes.at_most(
        sum(e.width for e in layers), whole.width
    )
    if not is_cut_apart or any(value.graph is not site.node.graph for value in cuts):
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        return [
            builder.view(View(layer.emit(builder), layer.shape, view.axes))
            for layer, view in zip(layers, views, strict=True)
        ]

    return Match("split layer", "MatMul", cuts, emit, pending)


def joined_layers(block: Block, site: Site) -> Iterator[Match]:
    """A decoding step is bound by its launches, and GroupQueryAttention takes the joined result."""
    views = block.unrotated
    values = [view.base for view in views if isinstance(view.base, ir.Value)]
    if not (block.cache and block.layers) or len(set(values)) < len(views) or block.packed:
        return

    def emit(builder: Builder) -> list[ir.Value]:
        whole, widths = joined(builder, block.layers, block.dtype), [e.width for e in block.layers]
        parts = builder.split(whole.emit(builder), -1, widths)
        return [
            builder.view(view.undo(View.by_head(part, view.shape), view.base_shape))
            for part, view in zip(parts, views, strict=True)
        ]

    yield Match("joined layers", "MatMul", values, emit, values)
