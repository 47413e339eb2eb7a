"""Build a mask only in the runs that need it."""

from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import EVALUATION_LIMIT, Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import graph_of

_SIZE_ARITHMETIC = frozenset(
    {"Add", "Cast", "Concat", "Div", "Equal", "Gather", "Mul", "Reshape", "Slice", "Squeeze"}
    | {"Sub", "Unsqueeze", "Where"}
)


@dataclass
class Spared:
    """What need not run while some condition holds: these branches, and the masks they read."""

    branches: list[ir.Graph] = field(default_factory=list)
    masks: dict[ir.Value, ir.DataType] = field(default_factory=dict)


def defer(builder: Builder, passes: ir.Value, spared: Spared, facts: Facts, _: ir.Model) -> None:
    """Move what only `spared` needs into one `If`, which yields stand-ins while `passes` holds."""
    graph = graph_of(passes)
    users = {
        node for root in spared.branches for inner, _ in queries.all_graphs(root) for node in inner
    }
    upstream = queries.ancestors(spared.masks)
    if not users.isdisjoint(upstream):
        return  # A later layer's mask depends on an earlier layer.
    candidates = [node for node in graph if node in upstream]
    moved = _private(candidates, users, spared, facts)
    results = [value for value in spared.masks if value.producer() in moved]
    if not results:
        return
    skipping = builder.branch()
    stand_ins = [
        skipping.op("Identity", skipping.constant([[[[at]]]], spared.masks[value]))
        for at, value in enumerate(results)
    ]
    outputs = [ir.Value(name=builder.names("mask")) for _ in results]
    for value, stand_in, output in zip(results, stand_ins, outputs, strict=True):
        value.dtype = stand_in.dtype = output.dtype = spared.masks[value]
        for node, index in list(value.uses()):
            if node in users:
                node.replace_input_with(index, output)
    nodes = [*_fences(builder.branch(), moved, _on_host(candidates)), *moved]
    graph.remove(list(moved))
    branches = {
        "then_branch": ir.Graph([], stand_ins, nodes=skipping.nodes, name=builder.names("branch")),
        "else_branch": ir.Graph([], results, nodes=nodes, name=builder.names("branch")),
    }
    graph.append(ir.node("If", [passes], branches, outputs=outputs, name=builder.names("If")))


def _private(
    candidates: list[ir.Node], users: set[ir.Node], spared: Spared, facts: Facts
) -> dict[ir.Node, None]:
    """Those of `candidates` that serve nothing but the masks, in their order."""
    private: set[ir.Node] = set()
    for node in reversed(candidates):
        if all(
            not value.is_graph_output()
            and all(
                each in private or (each in users and value in spared.masks)
                for each in value.consumers()
            )
            for value in node.outputs
        ):
            private.add(node)
    # Sizes stay outside: within a branch, onnxruntime would no longer keep them on the host.
    sizes: set[ir.Node | None] = set()
    for node in candidates:
        sources = [
            value.producer() for value in queries.operands(node) if not value.is_initializer()
        ]
        is_size = node.op_type in ("Shape", "Constant") or (
            node.op_type in _SIZE_ARITHMETIC and sizes.issuperset(sources)
        )
        if is_size and private.isdisjoint(sources) and not _is_idle_cast(node, facts):
            sizes.add(node)
            private.discard(node)
    return {node: None for node in candidates if node in private}


def _on_host(nodes: list[ir.Node]) -> set[ir.Value]:
    """The values that are computed from shapes and small constants alone."""
    found: set[ir.Value] = set()
    for node in nodes:
        is_size = node.op_type in _SIZE_ARITHMETIC and all(
            value in found or _is_small_constant(value) for value in queries.operands(node)
        )
        if is_size or node.op_type == "Shape":
            found.update(node.outputs)
    return found


def _is_small_constant(value: ir.Value) -> bool:
    tensor = ir.convenience.get_const_tensor(value)
    return tensor is not None and tensor.size <= EVALUATION_LIMIT


def _fences(branch: Builder, moved: dict[ir.Node, None], on_host: set[ir.Value]) -> list[ir.Node]:
    """Any of the model's own nodes may lack a CUDA kernel, so fence all that the device writes."""
    for node in moved:
        for index, value in enumerate(node.inputs):
            if value is None or value.producer() in moved or value in on_host:
                continue
            if not (value.is_initializer() or queries.produced_by(value, "Constant")):
                node.replace_input_with(index, branch.fenced(value))
    return branch.nodes


def _is_idle_cast(node: ir.Node, facts: Facts) -> bool:
    """onnxruntime removes these, and warns if a branch reads them from outside."""
    return node.op_type == "Cast" and facts.dtype(queries.operand(node)) == queries.attribute(
        node, "to"
    )
