"""Input dimensions of one name. Exporters reuse names freely, so a name proves nothing.

Each dimension has a symbol of its own. Namesakes are assumed equal only where they are the lengths
of pasts, or meet in a broadcast, which leaves them equal unless one is 1. The result then checks
that on the host:

    Gather([0], ReduceSum(Abs(some sizes - their namesakes)))   fails unless it gives 0
"""

import itertools
from collections.abc import Container, Mapping, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.facts.empty_axes import InputAxis
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import data_results, operand, operands, produced_by
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.equalities import Equalities
from onnx_sdpa_fuse.symbolic.sizes import Derived, Size, Symbol


def assume_equal(first: Size, second: Size, equalities: Equalities) -> None:
    """Assume as few namesakes equal as make the two sizes one, and none if that is not enough."""
    if first != second and not isinstance(first, int) and not isinstance(second, int):
        for pair in itertools.product(broadcast_parts(first), broadcast_parts(second)):
            _assume_equal(*pair, equalities)


def broadcast_parts(size: Size) -> list[Size]:
    """Return the sizes that `size` is broadcast from, or else itself."""
    atom = sizes.as_atom(size)
    if not isinstance(atom, Derived) or atom.operation != "broadcast":
        return [size]
    return [part for each in atom.arguments for part in broadcast_parts(each)]


def _assume_equal(first: Size, second: Size, equalities: Equalities) -> None:
    first, second = equalities.resolve(first), equalities.resolve(second)
    if first == second or isinstance(first, int) or isinstance(second, int):
        return
    oldest: dict[object, Symbol] = {}
    pairs: dict[Symbol, Symbol] = {}
    for symbol in sorted(sizes.symbols(first) | sizes.symbols(second), key=lambda e: e.serial):
        # A past may be empty. It is never taken for the new tokens, whatever they are called.
        key = symbol.name, symbol.lowest
        if symbol.name != "?" and oldest.setdefault(key, symbol) is not symbol:
            pairs[symbol] = oldest[key]

    def suffice(chosen: Mapping[Symbol, Symbol]) -> bool:
        equal: dict[Size, Size] = {sizes.of(a): sizes.of(b) for a, b in chosen.items()}
        return sizes.assuming(first, equal) == sizes.assuming(second, equal)

    if not (pairs and suffice(pairs)):
        return
    for symbol in list(pairs):
        fewer = {each: other for each, other in pairs.items() if each is not symbol}
        pairs = fewer if suffice(fewer) else pairs
    for pair in pairs.items():
        equalities.assume(*pair)


def assume_pasts_alike(lengths: Container[InputAxis], graph: ir.Graph, facts: Facts) -> None:
    """Each run appends to all pasts alike, but for those that it cuts to a window afterwards."""
    firsts: dict[object, Symbol] = {}
    for value in graph.inputs:
        for axis, symbol in enumerate(map(sizes.as_atom, facts.raw(value).shape or ())):
            if (value, axis) in lengths and isinstance(symbol, Symbol) and symbol.name != "?":
                cuts = (
                    cut
                    for joined in data_results(value, ("Concat",))
                    for cut in data_results(joined, ("Slice",))
                )
                if not any(each.is_graph_output() for each in cuts):
                    facts.equalities.assume(symbol, firsts.setdefault(symbol.name, symbol))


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
