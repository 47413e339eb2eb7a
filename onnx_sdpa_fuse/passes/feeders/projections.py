"""One product or three for query, key and value, whichever is faster."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.linear import can_be_joined, is_linear_result, joined, linear_behind
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import data_results, is_used, kind, operand, readers
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import Part, View, base_value

_LAYOUT = operators.REARRANGING | operators.CUTS


def _split_layer(site: Site) -> Match | None:
    """On many tokens, cutting a product's result apart costs more than a product for each part."""
    facts = site.facts
    if not facts.has_shape(site.result):
        return None
    traced = trace(site.result, facts, cuts="all").view
    if not isinstance(traced.base, Part) or not is_linear_result(base_value(traced), facts):
        return None
    whole = linear_behind(base_value(traced), facts)
    passed = list(walk([whole.values[-1]], lambda each: data_results(each, operators.REARRANGING)))
    for value in passed:
        is_only_cut = all(kind(n) in _LAYOUT and operand(n) is value for n in readers(value))
        if value.is_graph_output() or not is_only_cut:
            return None
    cuts = [cut for value in passed for cut in data_results(value, operators.CUTS) if is_used(cut)]
    views = [trace(value, facts, cuts="all").view for value in cuts]
    # A Reshape that copies the result gives its cuts another base.
    parts = (view.base for view in views if base_value(view) is base_value(traced))
    layers = [
        whole.part(part) for part in parts if isinstance(part, Part) and part.stop > part.start
    ]
    total = sum(layer.width for layer in layers)
    if len(layers) != len(cuts) or not sizes.at_most(total, whole.width):
        return None
    if any(value.graph is not site.node.graph for value in cuts):
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        return [
            builder.view(View(layer.emit(builder), layer.shape, view.axes))
            for layer, view in zip(layers, views, strict=True)
        ]

    return Match("split layer", "MatMul", cuts, emit, passed)


def joined_layers(block: Block, site: Site) -> Iterator[Match]:
    """A decoding step is bound by its launches, and GroupQueryAttention takes the joined result."""
    views = block.unrotated
    values = [view.base for view in views if isinstance(view.base, ir.Value)]
    if not (block.cache and block.projections) or len(set(values)) < len(views) or block.joined_qkv:
        return
    encoding = block.projections[0].encoding
    if not can_be_joined(block.projections):
        raise UnprovenError("its layers are not quantised alike")
    if encoding and site.analyses.backend.on_the_host.objection(encoding.operator):
        raise UnprovenError(f"{site.analyses.backend.name} lacks {encoding.operator}")

    def emit(builder: Builder) -> list[ir.Value]:
        whole = joined(builder, block.projections, block.dtype)
        widths = [each.width for each in block.projections]
        parts = builder.split(whole.emit(builder), -1, widths)
        return [
            builder.view(view.undo(View.by_head(part, view.shape), view.base_shape))
            for part, view in zip(parts, views, strict=True)
        ]

    yield Match("joined layers", "MatMul", values, emit, values)


SPLIT_RULE = Rule("split layer", operators.CUTS, _split_layer).tidying()
