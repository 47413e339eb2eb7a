"""The facts about a region that pads its tokens to whole chunks, and cuts them off again.

Between its Pads and its Slice, such a region has the same sizes at every length that needs as many
chunks as the exporter unrolled. So one proof, at the full length, holds for them all: a padded
token has no decay and no beta, which leaves the state alone, and no earlier token reads it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts import namesakes
from onnx_sdpa_fuse.facts.infer import infer_node
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import Fact, Facts
from onnx_sdpa_fuse.facts.zero_padding import zero_padding
from onnx_sdpa_fuse.graph.queries import kind, label, operand, operands, produced_by, producers
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.region import (
    Region,
    pad_behind,
    varying_inputs,
)
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size, Symbol

_LONGEST_CHUNK = 1024
NOT_PADDED_ALIKE = "its inputs are not padded alike, and cut once afterwards"


@dataclass(frozen=True)
class Padding:
    length: Size  # Of the real tokens.
    lengths: range  # Those at which the region is the same.
    axes: dict[ir.Value, int]  # The axis of the tokens in each padded input, and in `result`.
    cut: ir.Node  # It takes the padded tokens off the result.


def at_full_length(
    region: Region, order: Sequence[ir.Node], facts: Facts
) -> tuple[Facts, Padding | None]:
    """Return facts in which only the batch of `region` may vary, and how it is padded."""
    pads = {each: found[0] for each in region.inputs if (found := pad_behind(each, facts))}
    if region.decay not in pads:
        return facts, None
    axes = {value: _padded_axis(pad, facts) for value, pad in pads.items()}
    length = common_size([facts.shape(operand(pad))[axes[e]] for e, pad in pads.items()], facts)
    cuts = producers(each for each in region.results if produced_by(each, "Slice"))
    if length is None or len(cuts) != 1:
        raise UnprovenError(NOT_PADDED_ALIKE)
    (cut,) = cuts
    if isinstance(length, int):
        full, same, each_length = facts, range(length, length + 1), {length: facts}
    else:
        chunk = _chunk_length(pads[region.decay], axes[region.decay], order, facts)
        count = _chunks_picked(region, facts)
        same = range((count - 1) * chunk + 1, count * chunk + 1)
        nodes = _with_their_sizes([*pads.values(), *producers(pads), *region.nodes], order, facts)
        full = _inferred(nodes, facts, length, same[-1])
        each_length = _at_each_length(nodes, [*pads.values(), cut], facts, full, length, same)
    for padded in (pad.outputs[0] for pad in pads.values()):
        if any(known.shape(padded) != full.shape(padded) for known in each_length.values()):
            raise UnprovenError(f"'{padded.name}' is not padded to the end of the last chunk")
    axes[cut.outputs[0]] = _cut_axis(cut, each_length)
    return full, Padding(length, same, axes, cut)


def common_size(found: Sequence[Size], facts: Facts) -> Size | None:
    """Return the one size of all `found`. Namesakes are assumed equal, which the result checks."""
    are_equal = all(namesakes.assume_equal(found[0], each, facts.equalities) for each in found)
    return facts.equalities.resolve(found[0]) if are_equal else None


def _padded_axis(pad: ir.Node, facts: Facts) -> int:
    match list((zero_padding(pad, facts) or {}).items()):
        case [(axis, (0, count))] if not (isinstance(count, int) and count < 0):
            return axis
    raise UnprovenError(f"{label(pad)} does not append zeros along one axis")


def _cut_axis(cut: ir.Node, each_length: dict[int, Facts]) -> int:
    axes: set[int] = set()
    for length, known in each_length.items():
        ranges = slice_ranges(cut, known)
        axes.update(ranges)
        if len(axes) != 1 or list(ranges.values()) != [(0, length, 1)]:
            raise UnprovenError(f"{label(cut)} does not keep just the real tokens")
    return axes.pop()


def _with_their_sizes(
    nodes: list[ir.Node], order: Sequence[ir.Node], facts: Facts
) -> list[ir.Node]:
    """Return `nodes`, and those that make their sizes, indices and fills from shapes."""

    def helpers(node: ir.Node) -> list[ir.Node]:
        if kind(node) == "Shape" and _follows_from_inputs(operand(node), facts):
            return []
        varying = varying_inputs(node, facts)
        fixed = (each for each in operands(node) if each not in varying)
        return producers(each for each in fixed if each not in facts.constants)

    needed = set(walk(nodes, helpers))
    return [node for node in order if node in needed]


def _follows_from_inputs(value: ir.Value, facts: Facts) -> bool:
    """Whether the shape of `value` is known in terms of the shapes of the model's inputs."""
    shape = facts.shape(value) if facts.has_shape(value) else None
    symbols = (symbol for size in shape or () for symbol in sizes.symbols(size))
    return shape is not None and all(e.source and not e.source.producer() for e in symbols)


def _chunk_length(pad: ir.Node, axis: int, order: Sequence[ir.Node], facts: Facts) -> int:
    """Return the length to which one token is padded."""
    length = facts.shape(operand(pad))[axis]
    if not isinstance(sizes.as_atom(length), Symbol):
        raise UnprovenError("its length is no size of an input")
    one_token = _inferred(_with_their_sizes([pad], order, facts), facts, length, 1)
    chunk = one_token.shape(pad.outputs[0])[axis]
    if not isinstance(chunk, int) or not 0 < chunk <= _LONGEST_CHUNK:
        raise UnprovenError(f"{label(pad)} does not pad to chunks of a known length")
    return chunk


def _chunks_picked(region: Region, facts: Facts) -> int:
    """An unrolled loop picks each chunk by its number, and never reads a later one."""
    picks: dict[ir.Node, int] = {}
    for node in (each for each in region.nodes if kind(each) == "Gather"):
        size, index = facts.shape(operand(node))[facts.axis(node)], facts.number(operand(node, 1))
        if not isinstance(size, int) and index is not None:
            picks[node] = int(index)
    passable = set(region.nodes) - picks.keys()

    def earlier(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return varying_inputs(node, facts) if node and node in passable else []

    reads_all = any(pad_behind(each, facts) for each in walk(region.results, earlier))
    if reads_all or min(picks.values(), default=-1) < 0:
        raise UnprovenError("its chunks are not unrolled, so no one proof covers all lengths")
    return max(picks.values()) + 1


def _inferred(nodes: Iterable[ir.Node], facts: Facts, length: Size, number: int) -> Facts:
    """Return the facts about `nodes` if `length` is `number`."""
    known = Facts(facts.opset)
    for node in nodes:
        for value in operands(node):
            if not known.has_shape(value):
                known.record(value, _assuming(value, facts, length, number))
        infer_node(node, known)
    if known.equalities.assumed:
        raise UnprovenError("its inputs are not shown to have one batch")
    return known


def _assuming(value: ir.Value, facts: Facts, length: Size, number: int) -> Fact:
    if value in facts.constants:
        return facts.raw(value)
    shape = tuple(sizes.assuming(each, {length: number}) for each in facts.shape(value))
    return Fact(facts.dtype(value), shape)


def _at_each_length(
    nodes: Sequence[ir.Node],
    edges: Sequence[ir.Node],
    facts: Facts,
    full: Facts,
    length: Size,
    numbers: range,
) -> dict[int, Facts]:
    """Return the facts about `edges` at each length. Raises if other nodes can tell the length."""
    each_length = {number: Facts(facts.opset) for number in numbers}
    inside = set(nodes)
    outer = {each for node in nodes for each in operands(node) if each.producer() not in inside}
    # The values whose shape or elements differ between the lengths.
    differing = {e for e in outer if _assuming(e, facts, length, 0).shape != facts.shape(e)}
    for node in nodes:
        if differing.isdisjoint(operands(node)) and node not in edges:
            continue
        for number, known in each_length.items():
            for value in operands(node):
                if value not in differing:
                    known.record(value, full.raw(value))
                elif value in outer:
                    known.record(value, _assuming(value, facts, length, number))
            infer_node(node, known)
        for value in () if node in edges else node.outputs:
            if not full.is_size(value):
                raise UnprovenError(f"{label(node)} depends on the length")
            if any(known.spelling(value) != full.spelling(value) for known in each_length.values()):
                differing.add(value)
    return each_length
