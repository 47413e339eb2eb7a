"""Whole plans as nodes: their routes side by side, and then behind `If`s."""

import functools

import onnx_ir as ir

from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.branches import Brancher
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.choices import Alternative, Tests, choose, is_choice
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.emit import chunks, hints
from onnx_sdpa_fuse.passes.attention.emit.guards import Guard, tested
from onnx_sdpa_fuse.passes.attention.emit.route import RouteEmitter
from onnx_sdpa_fuse.passes.attention.results import replacements_for
from onnx_sdpa_fuse.passes.attention.routes import Plan, Route, in_words
from onnx_sdpa_fuse.passes.attention.targets.base import Counts, Emitted
from onnx_sdpa_fuse.passes.attention.tokens import order
from onnx_sdpa_fuse.passes.attention.tokens.stack import TokenStack
from onnx_sdpa_fuse.passes.base import Survey, release
from onnx_sdpa_fuse.symbolic.views import View


def emit_plans(
    survey: Survey, plans: list[Plan], sorted_stacks: list[TokenStack], edit: Edit
) -> None:
    guarded = [plan for plan in plans if len(plan.routes) > 1]
    for graph in dict.fromkeys(graph_of(plan.block.anchor) for plan in guarded):
        hints.declare_summands(graph, survey.facts[graph], edit.names)
    if survey.backend.picks_kernels:
        edit.afterwards(lambda _: hints.put_biases_second(plan.block for plan in plans))
    for plan in plans:
        release(edit, survey, plan.block.bypassed)
    for plan in plans:
        for old, new in _emit_plan(edit.builder(graph_of(plan.block.anchor)), plan).items():
            new.dtype = survey.facts[graph_of(old)].dtype(old) or plan.block.dtype
            edit.replace(old, new)
    by_block = {plan.block: plan for plan in plans}
    for stack in sorted_stacks:
        _sort_tokens(edit, stack, by_block[stack.blocks[0]])
    if guarded:
        edit.afterwards(functools.partial(_branch_out, _brancher(survey, guarded, edit)))


def _guards(builder: Builder, block: Block, route: Route) -> list[Guard]:
    return [tested(builder, block, condition) for condition in route.form.conditions]


def _tests(builder: Builder, block: Block, route: Route) -> Tests:
    return tuple(each.passes for each in _guards(builder, block, route))


def _emit_plan(builder: Builder, plan: Plan) -> dict[ir.Value, ir.Value]:
    """Returns what replaces each original value."""
    block, emitted = plan.block, [_emit_route(builder, plan, route) for route in plan.routes]
    if len(emitted) == 1:
        return replacements(builder, block, emitted[0])
    options = [
        Alternative(_tests(builder, block, route), (builder.rows(each.output), *each.present))
        for route, each in zip(plan.routes, emitted, strict=True)
    ]
    output, *present = choose(builder, options)
    width = block.heads * block.value_size
    output.dtype, output.shape = (
        block.dtype,
        ir.Shape([None, None, width if isinstance(width, int) else None]),
    )
    return replacements(
        builder, block, Emitted(View.by_head(output, emitted[0].output.shape), tuple(present))
    )


def replacements(builder: Builder, block: Block, emitted: Emitted) -> dict[ir.Value, ir.Value]:
    found = replacements_for(
        builder, block.results, emitted.output.transpose((0, 2, 1, 3)), block.dtype
    )
    return found | dict(
        zip(block.cache.present if block.cache else (), emitted.present, strict=True)
    )


def _emit_route(builder: Builder, plan: Plan, route: Route) -> Emitted:
    block = plan.block
    lengths = next((each.lengths for each in _guards(builder, block, route) if each.lengths), None)
    if not route.form.chunks:
        return RouteEmitter(builder, block, route).emit(
            Counts(lengths) if lengths else None, plan.context
        )
    served = chunks.cut(builder, block, route.form, lengths)
    output = RouteEmitter(builder, served, route).emit(None, plan.context).output
    return Emitted(chunks.rejoined(builder, block, output))


def _sort_tokens(edit: Edit, stack: TokenStack, plan: Plan) -> None:
    """All the blocks have the conditions of `plan`, so the tokens move when they expect it."""
    graph, padding = graph_of(plan.block.anchor), plan.block.mask.padding
    assert padding is not None
    builder = edit.builder(graph)

    def chosen(plain: ir.Value, moved: ir.Value) -> ir.Value:
        options = [
            Alternative(
                _tests(builder, plan.block, route), [moved if route.sorts_tokens else plain]
            )
            for route in plan.routes
        ]
        return choose(builder, options)[0]

    indices = order.real_first(builder, order.flags(builder, padding, stack.tokens), stack.tokens)
    order.reorder(edit, stack, indices, chosen)


def _brancher(survey: Survey, plans: list[Plan], edit: Edit) -> Brancher:
    facts = survey.facts[survey.model.graph]
    meanings = {
        tested(edit.builder(graph_of(plan.block.anchor)), plan.block, each).passes: in_words(each)
        for plan in plans
        for route in plan.routes
        for each in route.form.conditions
    }
    return Brancher(edit, meanings, facts.dtype, survey.backend.keeps_on_the_device)


def _branch_out(brancher: Brancher, model: ir.Model) -> None:
    for graph, _ in reversed(list(queries.all_graphs(model.graph))):
        if any(map(is_choice, graph)):
            brancher.branch_out(graph)
