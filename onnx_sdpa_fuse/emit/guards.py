"""The run-time tests that choose a route. Layers with the same mask share them."""

import functools
from typing import NamedTuple

import onnx_ir as ir

from ..block import HIDING, Block, Switch
from ..routes import AtMost, BiasMatches, RightPadded, Test, Unpadded
from ..sizes import Size
from ..views import View
from . import bias as biases
from .builder import INT64, Builder

FLOAT, BOOL = ir.DataType.FLOAT, ir.DataType.BOOL


class Guard(NamedTuple):
    passes: ir.Value
    lengths: ir.Value | None = None  # [batch], from a test that measures them.


def guard(builder: Builder, block: Block, tests: tuple[Test, ...]) -> Guard:
    results = [_test(builder, block, test) for test in tests]
    passes = functools.reduce(
        functools.partial(builder.op, "And"), (each.passes for each in results)
    )
    return Guard(passes, next((each.lengths for each in results if each.lengths), None))


def _test(builder: Builder, block: Block, test: Test) -> Guard:
    match test:
        case AtMost(small, large):
            return Guard(builder.op("Less", builder.shape((small - large,)), builder.shape((1,))))
        case Unpadded(switch):
            return Guard(
                _none(builder, _differs(builder, switch, switch.tensor.view, switch.visible))
            )
        case RightPadded(switch):
            return _right_padded(builder, block, switch)
        case _:
            return _bias_matches(builder, block, test)


def _none(builder: Builder, flags: ir.Value) -> ir.Value:
    return builder.op("Less", builder.sum(builder.cast(flags, FLOAT)), builder.constant(0.5))


def _differs(builder: Builder, switch: Switch, view: View, number: int) -> ir.Value:
    if switch.tensor.dtype == BOOL:
        return builder.op("Not", builder.view(view)) if number else builder.view(view)
    value = builder.converted(view, switch.tensor.dtype, FLOAT)
    return builder.op("Not", builder.op("Equal", value, builder.constant(number)))


def _right_padded(builder: Builder, block: Block, switch: Switch) -> Guard:
    view = switch.tensor.view.reshape((block.batch, 1, 1, block.keys))
    visible = builder.op("Not", _differs(builder, switch, view, switch.visible))
    lengths = _lengths(builder, visible, builder.constant(1))
    expected = builder.op("Less", _positions(builder, block.keys, 3), lengths)
    wrong = builder.op("Xor", expected, visible)
    if switch.tensor.dtype != BOOL:
        others = (_differs(builder, switch, view, number) for number in (0, 1))
        wrong = builder.op("Or", wrong, builder.op("And", *others))
    return Guard(_none(builder, wrong), _per_batch(builder, block, lengths, block.batch))


def _bias_matches(builder: Builder, block: Block, test: BiasMatches) -> Guard:
    bias = biases.with_all_keys(builder, biases.combined(builder, block), block.keys)
    value = builder.converted(View.of(bias.value, bias.shape), bias.dtype, FLOAT)
    visible = builder.op("Equal", value, builder.constant(0))
    if not (test.causal or test.lengths):
        return Guard(_none(builder, builder.op("Not", visible)))
    ends = builder.cast(builder.shape((block.keys,)), FLOAT)
    lengths = None
    if test.lengths:
        last_row = builder.slice(builder.slice(visible, 2, -1, bias.shape[2]), 1, 0, 1)
        fewest = builder.cast(builder.shape((block.queries if test.causal else 1,)), FLOAT)
        ends = _lengths(builder, last_row, fewest)
        lengths = _per_batch(builder, block, ends, bias.shape[0])
    if test.causal:
        later = builder.op(
            "Sub",
            builder.cast(builder.shape((block.queries - 1,)), FLOAT),
            _positions(builder, block.queries, 2),
        )
        ends = builder.op("Sub", ends, later)
    expected = builder.op("Less", _positions(builder, block.keys, 3), ends)
    hidden = builder.op("Less", value, builder.constant(HIDING + 0.5))
    wrong = builder.op(
        "Or",
        builder.op("Xor", expected, visible),
        builder.op("Not", builder.op("Or", visible, hidden)),
    )
    passes = _none(builder, wrong)
    if test.lengths and test.causal:
        passes = builder.op(
            "And", passes, _test(builder, block, AtMost(block.queries, block.keys, "")).passes
        )
    return Guard(passes, lengths)


def _positions(builder: Builder, size: Size, axis: int) -> ir.Value:
    return builder.cast(biases.positions(builder, size, axis), FLOAT)


def _lengths(builder: Builder, visible: ir.Value, fewest: ir.Value) -> ir.Value:
    """A row with fewer visible keys than `fewest` gets a length that it then fails to match."""
    return builder.op("Max", builder.sum(builder.cast(visible, FLOAT), 3), fewest)


def _per_batch(builder: Builder, block: Block, lengths: ir.Value, count: Size) -> ir.Value:
    view = View.of(builder.cast(lengths, INT64), (count, 1, 1, 1))
    return builder.view(view.reshape((count,)).expand((block.batch,)))
