"""Input dimensions of one name. Exporters reuse names freely, so a name proves nothing.

Each dimension has a symbol of its own. Namesakes are assumed equal only where they are the lengths
of pasts, meet in a broadcast, which leaves them equal unless one is 1, or take each other's place
in a Reshape. The result then checks that on the host:

    Gather([0], ReduceSum(Abs(some sizes - their namesakes)))   fails unless it gives 0
"""

import itertools
from collections.abc import Container, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.empty_axes import InputAxis
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import data_results, operand, operands, produced_by
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.equalities import Equalities
from onnx_sdpa_fuse.symbolic.sizes import Derived, Size, Symbol


def assume_equal(first: Size, second: Size, equalities: Equalities) -> bool:
    """Assume namesakes equal if the sizes differ in nothing else. Return whether they are equal."""
    if first == second or isinstance(first, int) or isinstance(second, int):
        return first == second
    for pair in itertools.product(_broadcast_parts(first), _broadcast_parts(second)):
        _assume_equal(*pair, equalities)
    return equalities.resolve(first) == equalities.resolve(second)


def _broadcast_parts(size: Size) -> list[Size]:
    """Return the sizes that `size` is broadcast from, or else itself."""
    atom = sizes.as_atom(size)
    if not isinstance(atom, Derived) or atom.operation != "broadcast":
        return [size]
    return [part for each in atom.arguments for part in _broadcast_parts(each)]


def _assume_equal(first: Size, second: Size, equalities: Equalities) -> None:
    first, second = equalities.resolve(first), equalities.resolve(second)
    if first == second or isinstance(first, int) or isinstance(second, int):
        return
    left, right = sizes.symbols(first), sizes.symbols(second)
    # What both sides share is no candidate: a mask as wide as `past + new` may be called `new`.
    ours, theirs = _by_name(left - right), _by_name(right - left)
    pairs = [(symbol, theirs[key]) for key, symbol in ours.items() if key in theirs]
    equal: dict[Size, Size] = {sizes.of(one): sizes.of(other) for one, other in pairs}
    if pairs and sizes.assuming(first, equal) == second:
        for pair in pairs:
            equalities.assume(*pair)


def _by_name(symbols: set[Symbol]) -> dict[object, Symbol]:
    """A past may be empty. It is never taken for the new tokens, whatever they are called."""
    named = sorted((each for each in symbols if each.name != "?"), key=lambda each: each.serial)
    return {(each.name, each.lowest): each for each in named}


def assume_pasts_alike(lengths: Container[InputAxis], graph: ir.Graph, facts: Facts) -> None:
    """Each run appends to all pasts alike, but for those that it cuts to a window afterwards."""
    firsts: dict[str, Symbol] = {}
    for value in graph.inputs:
        for axis, symbol in enumerate(map(sizes.as_atom, facts.raw(value).shape or ())):
            is_growing = (value, axis) in lengths and not _is_cut_to_a_window(value)
            if is_growing and isinstance(symbol, Symbol) and symbol.name != "?":
                facts.equalities.assume(symbol, firsts.setdefault(symbol.name, symbol))


def _is_cut_to_a_window(past: ir.Value) -> bool:
    def copies(values: list[ir.Value]) -> list[ir.Value]:
        return list(
            walk(values, lambda each: data_results(each, operators.COPYING | operators.CASTS))
        )

    cuts = [cut for each in copies([past]) for cut in data_results(each, operators.CUTS)]
    return any(each.is_graph_output() for each in copies(cuts))


def read_check(gather: ir.Node, facts: Facts) -> None:
    """Take over the assumptions of an earlier run, if `gather` is what checks them."""
    total = produced_by(operand(gather, 1), "ReduceSum")
    distance = total and produced_by(operand(total), "Abs")
    difference = distance and produced_by(operand(distance), "Sub")
    if difference is None or facts.shape(operand(gather)) != (1,):
        return
    if facts.rank(operand(difference)) != 1 or len(set(map(facts.shape, operands(difference)))) > 1:
        return
    for pair in zip(*map(facts.sizes, operands(difference)), strict=True):
        first, second = map(sizes.as_atom, pair)
        if (
            isinstance(first, Symbol)
            and isinstance(second, Symbol)
            and first.name == second.name != "?"
        ):
            facts.equalities.assume(first, second)


def emit_check(builder: Builder, pairs: Sequence[tuple[InputAxis, InputAxis]]) -> ir.Value:
    """Return a vector that holds 0, from nodes that fail unless each pair of sizes is equal."""
    inputs = list(dict.fromkeys(value for pair in pairs for value, _ in pair))
    ranks = (len(each.shape or ()) for each in inputs)
    starts = dict(zip(inputs, itertools.accumulate(ranks, initial=0), strict=False))
    shapes = builder.op("Concat", *(builder.op("Shape", each) for each in inputs), axis=0)
    sides = (
        tuple(starts[value] + axis for value, axis in side) for side in zip(*pairs, strict=True)
    )
    difference = builder.op("Sub", *(builder.op("Gather", shapes, builder.shape(e)) for e in sides))
    excess = builder.sum(builder.op("Abs", difference), 0)
    names = sorted({f"'{(value.shape or ())[axis]}'" for (value, axis), _ in pairs})
    problem = f"inputs differ in a dimension that they all call {' or '.join(names)}"
    return builder.zero_or_failure(excess, problem)
