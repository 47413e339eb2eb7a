"""Alternatives that are emitted side by side, until `branches.py` puts them behind `If`s."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import PREFIX, attribute, operands

CHOICE = "Choice"
# Booleans of one element, all of which must hold.
Tests: TypeAlias = tuple[ir.Value, ...]


class Alternative(NamedTuple):
    tests: Tests
    values: Sequence[ir.Value]


def choose(builder: Builder, options: Sequence[Alternative]) -> Sequence[ir.Value]:
    """The values of an alternative whose tests hold, if possible the first. The last has none."""
    if len(options) == 1:
        return options[0].values
    return builder.node(
        CHOICE,
        *(value for each in options for value in (*each.tests, *each.values)),
        domain=PREFIX,
        outputs=len(options[0].values),
        tests=tuple(len(each.tests) for each in options),
    )


def is_choice(node: ir.Node) -> bool:
    return node.domain == PREFIX and node.op_type == CHOICE


def alternatives(choice: ir.Node) -> Iterator[Alternative]:
    inputs = iter(operands(choice))
    for count in attribute(choice, "tests"):
        tests = tuple(itertools.islice(inputs, count))
        yield Alternative(tests, list(itertools.islice(inputs, len(choice.outputs))))


def pick(choice: ir.Node, holding: Tests) -> tuple[int, Sequence[ir.Value]]:
    """The first alternative that needs no more than the tests in `holding`, and its values."""
    return next(
        (position, each.values)
        for position, each in enumerate(alternatives(choice))
        if set(each.tests) <= set(holding)
    )
