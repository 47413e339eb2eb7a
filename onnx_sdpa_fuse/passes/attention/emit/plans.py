"""A whole plan as nodes: its routes behind `If`s, and the values that they replace."""

import functools

import onnx_ir as ir

from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.emit.deferral import Spared, defer
from onnx_sdpa_fuse.passes.attention.emit.guards import guard, on_host
from onnx_sdpa_fuse.passes.attention.emit.route import RouteEmitter
from onnx_sdpa_fuse.passes.attention.results import replacements_for
from onnx_sdpa_fuse.passes.attention.routes import AtMost, Plan, Route
from onnx_sdpa_fuse.passes.attention.targets.base import Emitted
from onnx_sdpa_fuse.passes.base import Survey, release
from onnx_sdpa_fuse.symbolic.views import View


def emit_plans(survey: Survey, plans: list[Plan], edit: Edit) -> None:
    emitters = {graph: PlanEmitter(edit.builder(graph)) for graph in survey.facts}
    for plan in plans:
        release(edit, survey, plan.bypassed)
    for plan in plans:
        for old, new in emitters[graph_of(plan.block.anchor)].emit(plan).items():
            edit.replace(old, new)
    for graph, emitter in emitters.items():
        for passes, spared in emitter.spared.items():
            step = functools.partial(defer, emitter.builder, passes, spared, survey.facts[graph])
            edit.afterwards(step, passes)


class PlanEmitter:
    """Emits the plans of one graph."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.spared: dict[ir.Value, Spared] = {}

    def emit(self, plan: Plan) -> dict[ir.Value, ir.Value]:
        """Returns what replaces each original value."""
        block, builder = plan.block, self.builder
        output, present = self._routes(builder, plan, plan.routes, None, None)
        by_row = output.transpose((0, 2, 1, 3))
        found = replacements_for(builder, block.results, by_row, block.dtype)
        for feeder in plan.feeders:
            found |= feeder.replacements(builder)
        return found | dict(zip(block.cache.present if block.cache else (), present, strict=True))

    def _routes(
        self,
        builder: Builder,
        plan: Plan,
        routes: tuple[Route, ...],
        earlier: ir.Value | None,
        spared: Spared | None,
    ) -> Emitted:
        """`earlier` holds when a route before these has run."""
        route, rest = routes[0], routes[1:]
        if not rest:
            return _one_route(builder, plan, route, None, spared)
        passes, lengths = guard(self.builder, plan.block, route.form.conditions)
        taken, other = builder.branch(), builder.branch()
        first = _one_route(taken, plan, route, lengths, spared)
        either = passes if earlier is None else self.builder.op("Or", earlier, passes)
        starts_bias = spared is None and rest[0].form.bias
        if starts_bias:
            spared = self.spared.setdefault(either, Spared())
        second = self._routes(other, plan, rest, either, spared)
        branches = _branch(taken, first, plan.block), _branch(other, second, plan.block)
        if starts_bias and spared is not None:
            spared.branches.append(branches[1])
        output, *present = builder.node(
            "If",
            passes if earlier is None else self._inner_condition(passes, plan, route),
            outputs=len(branches[0].outputs),
            then_branch=branches[0],
            else_branch=branches[1],
        )
        _declare([output, *present], plan.block)
        return Emitted(View.by_head(output, first.output.shape), tuple(present))

    def _inner_condition(self, passes: ir.Value, plan: Plan, route: Route) -> ir.Value:
        reads_data = not all(isinstance(test, AtMost) for test in route.form.conditions)
        is_on_device = reads_data and plan.context.backend.has_own_memory
        return on_host(self.builder, passes) if is_on_device else passes


def _one_route(
    builder: Builder, plan: Plan, route: Route, lengths: ir.Value | None, spared: Spared | None
) -> Emitted:
    emitter = RouteEmitter(builder, plan, route)
    emitted = emitter.emit(lengths, plan.context)
    if spared is not None:
        spared.masks.update(emitter.mask_inputs)
    return emitted


def _branch(builder: Builder, emitted: Emitted, block: Block) -> ir.Graph:
    outputs = [builder.rows(emitted.output), *emitted.present]
    _declare(outputs, block)
    return ir.Graph([], outputs, nodes=builder.nodes, name=builder.names("branch"))


def _declare(outputs: list[ir.Value], block: Block) -> None:
    """Types, and the sizes that are fixed, so that onnxruntime can optimise what follows."""
    shapes = [
        (block.batch, block.queries, block.heads * block.value_size),
        (block.batch, block.kv_heads, block.keys, block.head_size),
        (block.batch, block.kv_heads, block.keys, block.value_size),
    ]
    for value, shape in zip(outputs, shapes, strict=False):
        value.dtype = block.dtype
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])
