"""Steps on [batch, channels, length] between two Transposes, rebuilt without those.

Transpose(Mul(Split(Transpose(x), axis=1)))   ->   Mul(Split(x, axis=2))
"""

import itertools

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    data_results,
    data_sources,
    kind,
    operand,
    operands,
    optional_input,
    produced_by,
    role_of,
    settings_of,
)
from onnx_sdpa_fuse.graph.walk import walk

SWAP = (0, 2, 1)
_POINTWISE = {"Identity", "Cast", "Sigmoid", operators.QUICK_GELU}
_STEPS = _POINTWISE | {"Add", "Sub", "Mul", "Split", "Concat", "Slice"}
_MOST_STEPS = 24


def is_swapped(value: ir.Value) -> bool:
    """Whether a Transpose of the last two of three axes gives `value`."""
    node = produced_by(value, "Transpose")
    return node is not None and tuple(attribute(node, "perm", ())) == SWAP


def has_channels_last(value: ir.Value, facts: Facts, given: ir.Value | None = None) -> bool:
    """Whether steps that work in either layout compute `value` from Transposes and `given`."""

    def sources(each: ir.Value) -> list[ir.Value]:
        return [] if each is given else data_sources(each, _STEPS)

    for count, each in enumerate(walk([value], sources)):
        is_known = each is given or is_swapped(each) or kind(each.producer()) in _STEPS
        is_at_hand = each.graph is value.graph and facts.has_shape(each)
        is_known = is_known and _has_fixed_axes(each, facts)
        if count > _MOST_STEPS or not (is_known and is_at_hand) or facts.rank(each) != len(SWAP):
            return False
    return True


def _has_fixed_axes(value: ir.Value, facts: Facts) -> bool:
    """Whether the axes and steps are known, if a Slice gives `value`."""
    cut = produced_by(value, "Slice")
    return cut is None or all(each in facts.constants for each in operands(cut)[3:])


def swaps_after(result: ir.Value, facts: Facts) -> list[ir.Value]:
    """Return the Transposes that are needless once `result` has its channels last."""
    following = walk([result], lambda each: data_results(each, _STEPS))
    return [
        swapped
        for value in itertools.islice(following, _MOST_STEPS)
        for swapped in data_results(value, ["Transpose"])
        if is_swapped(swapped) and swapped.graph is result.graph
        if has_channels_last(value, facts, result)
    ]


def with_channels_last(
    builder: Builder, value: ir.Value, facts: Facts, given: dict[ir.Value, ir.Value]
) -> ir.Value:
    """Build `value` with its last two axes swapped. `given` holds those at hand, and gets more."""
    if value in given:
        return given[value]
    node = value.producer()
    assert node is not None
    if is_swapped(value):
        return operand(node)
    inputs = [
        with_channels_last(builder, each, facts, given)
        if each is not None and role_of(node, index) == "data"
        else each
        for index, each in enumerate(node.inputs)
    ]
    settings = settings_of(node)
    if kind(node) == "Slice":
        axes = builder.constant(
            [SWAP[axis] for axis in slice_ranges(node, facts)],
            facts.dtype(operand(node, 1)) or ir.DataType.INT64,
        )
        inputs = [*inputs[:3], axes, optional_input(node, 4)]
    elif kind(node) in ("Split", "Concat"):
        settings["axis"] = SWAP[facts.axis(node)]
    results = builder.results(kind(node), *inputs, outputs=len(node.outputs), **settings)
    given |= zip(node.outputs, results, strict=True)
    return given[value]
