"""The bytes that the nodes of a model read and write in one run, from shapes alone."""

from collections import Counter
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.check.timing import kinds
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import attribute, element_inputs, is_used, kind
from onnx_sdpa_fuse.symbolic import sizes

# These read only as much of their first input as they write.
_PICKING = ("Slice", "Gather", "GatherElements", "GatherND")


class Traffic(NamedTuple):
    by_operator: dict[str, int]
    # The part that depends only on weights and sizes, and yet is computed in every run.
    repeated: int
    unsized: int  # The number of nodes that were left out, as only a run tells their shapes.


def traffic_of(model, real_sizes):
    """Count the bytes with each named dimension at its size. This fixes the model's inputs."""
    for value in model.graph.inputs:
        # The facts take a declared 0 for an unknown size, so an empty past keeps its name.
        value.shape = ir.Shape([real_sizes.get(str(size)) or size for size in value.shape])
    all_facts = infer(model)
    by_operator, repeated, unsized = Counter(), 0, 0
    varying = set(model.graph.inputs)
    for node in _running(model.graph, all_facts):
        facts = all_facts[node.graph]
        is_varying = not varying.isdisjoint(element_inputs(node))
        varying.update(node.outputs if is_varying else ())
        for body in queries.subgraphs(node):
            varying.update(body.inputs)
        if _is_free(node, facts):
            continue
        moved = [_bytes(value, facts, real_sizes) for value in _moved(node, facts)]
        if None in moved:
            unsized += 1
            continue
        by_operator[node.op_type] += sum(moved)
        repeated += 0 if is_varying else sum(moved)
    return Traffic(dict(by_operator.most_common()), repeated, unsized)


def _running(graph, all_facts):
    """Yield the nodes of one run. A guard takes its first route, and a loop counts once."""
    facts = all_facts[graph]
    for node in filter(facts.is_live, graph):
        yield node
        bodies = queries.subgraphs(node)
        if kind(node) == "If":
            is_false = facts.number(queries.operand(node)) == 0
            bodies = [attribute(node, "else_branch" if is_false else "then_branch")]
        for body in bodies:
            yield from _running(body, all_facts)


def _is_free(node, facts):
    """Whether `node` is folded as the model loads, works on sizes, or copies nothing."""
    result = node.outputs[0]
    if result in facts.constants or facts.is_size(result) or queries.subgraphs(node):
        return True
    return kinds.kind_of_work(node.op_type) == kinds.RESHAPES


def _moved(node, facts):
    """Weights are left out: a narrow model has too few, and a large batch shares them."""
    results = list(filter(is_used, node.outputs))
    read = element_inputs(node)
    if kind(node) in _PICKING:
        read = [*results, *read[1:]]
    return [value for value in read if value not in facts.constants] + results


def _bytes(value, facts, real_sizes):
    if not facts.has_shape(value) or facts.dtype(value) is None:
        return None
    count = sizes.product(facts.shape(value))
    named = (each for each in sizes.symbols(count) if each.name in real_sizes)
    count = sizes.assuming(count, {sizes.of(each): real_sizes[each.name] for each in named})
    return int(count * facts.dtype(value).itemsize) if isinstance(count, int) else None
