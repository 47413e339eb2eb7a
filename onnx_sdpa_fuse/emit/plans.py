"""A whole plan as nodes: its routes behind `If`s, and the values that they replace."""

from dataclasses import dataclass, field

import onnx_ir as ir

from ..block import Block
from ..routes import AtMost, Plan, Route
from ..targets.base import Emitted
from ..views import View
from .builder import Builder
from .guards import guard, on_host
from .route import RouteEmitter


@dataclass
class Spared:
    """What need not run while some condition holds: these branches, and the masks they read."""

    branches: list[ir.Graph] = field(default_factory=list)
    masks: dict[ir.Value, ir.DataType] = field(default_factory=dict)


class PlanEmitter:
    """Emits the plans of one graph, without yet touching the graph."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.replacements: dict[ir.Value, ir.Value] = {}
        self.spared: dict[ir.Value, Spared] = {}

    def emit(self, plan: Plan) -> None:
        block, builder = plan.block, self.builder
        output, present = self._routes(builder, plan, plan.routes, None, None)
        by_row = output.transpose((0, 2, 1, 3))
        # The last value of a chain comes first, so that it is the one to keep its name.
        for result in reversed(block.results):
            view = result.tensor.view.apply(by_row)
            self.replacements[result.value] = builder.converted(
                view, block.dtype, result.tensor.dtype
            )
        for result in reversed(block.rewritten):
            view, dtype = result.tensor.view, result.tensor.dtype
            self.replacements[result.value] = builder.converted(view, block.key.dtype, dtype)
        if block.cache is not None:
            self.replacements.update(zip(block.cache.present, present, strict=True))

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
        passes, lengths = guard(self.builder, plan.block, route.form.tests)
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
        reads_data = not all(isinstance(test, AtMost) for test in route.form.tests)
        is_on_device = reads_data and plan.setting.device == "cuda"
        return on_host(self.builder, passes) if is_on_device else passes


def _one_route(
    builder: Builder, plan: Plan, route: Route, lengths: ir.Value | None, spared: Spared | None
) -> Emitted:
    emitter = RouteEmitter(builder, plan.block, route)
    emitted = emitter.emit(lengths, plan.setting)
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
