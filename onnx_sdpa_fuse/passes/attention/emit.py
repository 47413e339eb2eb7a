"""Whole plans as nodes: their routes side by side, and then behind `If`s."""

from collections.abc import Iterable

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, produced_by
from onnx_sdpa_fuse.passes.attention import chunk_operands
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import fold_shape_readers
from onnx_sdpa_fuse.routes import parts
from onnx_sdpa_fuse.routes.branching.choices import Alternative, Tests, choose
from onnx_sdpa_fuse.routes.branching.declarations import declare_shapes
from onnx_sdpa_fuse.routes.branching.guarding import branch_afterwards
from onnx_sdpa_fuse.routes.emitter import RouteEmitter, replacements
from onnx_sdpa_fuse.routes.guards import Guard, tested
from onnx_sdpa_fuse.routes.plan import Plan, Route, in_words
from onnx_sdpa_fuse.routes.targets.base import Counts, Emitted
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens import order
from onnx_sdpa_fuse.tokens.region import TokenRegion


def emit_plans(
    analyses: Analyses, plans: list[Plan], sorted_regions: list[TokenRegion], edit: Edit
) -> None:
    guarded = [plan for plan in plans if len(plan.routes) > 1]
    for graph in dict.fromkeys(graph_of(plan.block.node) for plan in guarded):
        declare_shapes(graph, analyses.facts[graph], edit)
    if analyses.backend.device.minds_operand_order:
        edit.afterwards(lambda _: _put_biases_second(plan.block for plan in plans))
    for plan in plans:
        fold_shape_readers(edit, analyses, plan.block.bypassed)
    region_of = {block: region for region in sorted_regions for block in region.blocks}
    checked: set[object] = set()
    for plan in plans:
        builder = edit.builder(graph_of(plan.block.node))
        for old, new in _emit_plan(builder, plan, region_of.get(plan.block), checked).items():
            new.dtype = analyses.facts[graph_of(old)].dtype(old) or plan.block.dtype
            edit.replace(old, new)
    by_block = {plan.block: plan for plan in plans}
    for region in sorted_regions:
        _sort_tokens(edit, region, by_block[region.blocks[0]])
    if guarded:
        branch_afterwards(analyses, _meanings(guarded, edit), edit)


def _put_biases_second(blocks: Iterable[Block]) -> None:
    """On CUDA, `bias + x` takes half as long again as `x + bias`."""
    for layer in (each for block in blocks for each in block.projections):
        node = produced_by(layer.values[-1], "Add")
        if node and node.inputs[1:] == layer.values[:1]:
            for index, value in enumerate(reversed(node.inputs)):
                node.replace_input_with(index, value)


def _guards(builder: Builder, plan: Plan, route: Route) -> list[Guard]:
    return [tested(builder, plan, condition) for condition in route.form.conditions]


def _tests(builder: Builder, plan: Plan, route: Route) -> Tests:
    return tuple(each.passes for each in _guards(builder, plan, route))


def _emit_plan(
    builder: Builder, plan: Plan, region: TokenRegion | None, checked: set[object]
) -> dict[ir.Value, ir.Value]:
    """Return what replaces each original value. `region` is where its tokens may move."""
    block = plan.block
    emitted = [_emit_route(builder, plan, route, region) for route in plan.routes]
    emitted = [
        _with_size_check(builder, plan, route, each, checked)
        for route, each in zip(plan.routes, emitted, strict=True)
    ]
    if len(emitted) == 1:
        return replacements(builder, block, emitted[0])
    options = [
        Alternative(_tests(builder, plan, route), (builder.rows(each.output), *each.present))
        for route, each in zip(plan.routes, emitted, strict=True)
    ]
    output, *present = choose(builder, options)
    width = block.heads * block.value_size
    output.dtype = block.dtype
    output.shape = ir.Shape([None, None, width if isinstance(width, int) else None])
    return replacements(
        builder, block, Emitted(View.by_head(output, emitted[0].output.shape), tuple(present))
    )


def _with_size_check(
    builder: Builder, plan: Plan, route: Route, emitted: Emitted, checked: set[object]
) -> Emitted:
    """Of the layers that take the same route on the same sizes, only the first needs the check."""
    limits = parts.limits(plan.block, route, plan.context.device)
    key = builder, tuple(limits), plan.routes, route
    if not limits or key in checked:
        return emitted
    checked.add(key)
    rows = parts.checked(builder, builder.rows(emitted.output), limits)
    return emitted._replace(output=View.by_head(rows, emitted.output.shape))


def _emit_route(builder: Builder, plan: Plan, route: Route, region: TokenRegion | None) -> Emitted:
    block = plan.block
    lengths = next((each.lengths for each in _guards(builder, plan, route) if each.lengths), None)
    if region is not None and route.sorts_tokens and route.changes.folds_rotary:
        block = order.with_moved_positions(builder, block, region, _real_first(builder, region))
    if not route.form.chunks:
        return RouteEmitter(builder, block, route).emit(
            Counts(lengths) if lengths else None, plan.context
        )
    served = chunk_operands.cut(builder, block, route.form, lengths)
    output = RouteEmitter(builder, served, route).emit(None, plan.context).output
    return Emitted(chunk_operands.rejoined(builder, block, output))


def _real_first(builder: Builder, region: TokenRegion) -> order.Order:
    padding = region.blocks[0].mask.padding
    assert padding is not None
    return order.real_first(builder, order.flags(builder, padding, region.tokens), region.tokens)


def _sort_tokens(edit: Edit, region: TokenRegion, plan: Plan) -> None:
    """All the blocks have the conditions of `plan`, so the tokens move when they expect it."""
    builder = edit.builder(region.graph)

    def chosen(plain: ir.Value, moved: ir.Value) -> ir.Value:
        options = [
            Alternative(_tests(builder, plan, route), [moved if route.sorts_tokens else plain])
            for route in plan.routes
        ]
        return choose(builder, options)[0]

    order.reorder(edit, region, _real_first(builder, region), chosen)


def _meanings(plans: list[Plan], edit: Edit) -> dict[ir.Value, str]:
    return {
        tested(edit.builder(graph_of(plan.block.node)), plan, each).passes: in_words(each)
        for plan in plans
        for route in plan.routes
        for each in route.form.conditions
    }
