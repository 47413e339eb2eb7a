"""What the bias of a block means, proven from the graph."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bands import find_band, hides
from onnx_sdpa_fuse.facts.bias import (
    HIDING,
    Add,
    Band,
    BiasStep,
    Floor,
    HideFuture,
    Mask,
    Scale,
    Select,
    Tensor,
    TokenMask,
    TwoSidedWindow,
)
from onnx_sdpa_fuse.facts.elements import Elements, arithmetic, divide, on_numbers, rounded
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.tensors import stored_tensor
from onnx_sdpa_fuse.precisions import SHORT_TYPES
from onnx_sdpa_fuse.symbolic import cases, sizes
from onnx_sdpa_fuse.symbolic.cases import OTHER, Case, Cases, Read, always
from onnx_sdpa_fuse.symbolic.indices import any_index, mentions
from onnx_sdpa_fuse.symbolic.sizes import Polynomial, Shape, Size

_MOST_TOKEN_MASKS = 3


class Masks:
    """Reads the biases of one graph. Layers that share a bias share the work."""

    def __init__(self, facts: Facts, *, assumes_fills_hide: bool = False) -> None:
        self._facts, self.assumes_fills_hide = facts, assumes_fills_hide
        self.elements = Elements(facts)
        self._with_inputs = Elements(facts, reads_inputs=True)
        self.index = functools.cache(lambda shape: tuple(map(any_index, shape, "bhij")))
        self.meaning = functools.cache(self._meaning)
        self.values = functools.cache(self._values)

    def cases(
        self, steps: Sequence[BiasStep], shape: Shape, *, reads_inputs: bool = False
    ) -> Cases:
        elements = self._with_inputs if reads_inputs else self.elements
        bias = always(0.0)
        try:
            for step in steps:
                bias = _after(step, bias, elements, self.index(shape))
                bias = cases.apply(functools.partial(rounded, _precision(steps)), bias)
        except UnprovenError:
            return always(None)
        return bias

    def _values(self, step: BiasStep, shape: Shape) -> set[float | None]:
        """What one step gives while each mask holds 0 and 1. None is anything."""
        found = self.cases([step], shape, reads_inputs=True)
        leaves = (case.leaf for case in found if OTHER not in case.answers.values())
        return {leaf if isinstance(leaf, int | float) else None for leaf in leaves}

    def _meaning(
        self, steps: tuple[BiasStep, ...], shape: Shape, has_cache: bool, level: float = HIDING
    ) -> Mask:
        """A value above `level` hides nothing, and so is an unknown bias."""
        plain = self.cases(steps, shape)
        leaves = [case.leaf for case in plain if isinstance(case.leaf, int | float)]
        levels = frozenset(map(float, leaves)) if len(leaves) == len(plain) else None
        detailed = self.cases(steps, shape, reads_inputs=True)
        plain, detailed = (_without_mild_fills(each, level) for each in (plain, detailed))
        resembles = self._resemblance(detailed, shape, has_cache)
        for found in (plain, detailed):
            if proof := self._prove(found, shape):
                band, visible = proof
                token_masks = tuple(self._token_mask(*each) for each in visible.items())
                mask = Mask(token_masks=token_masks, levels=levels, resembles=resembles)
                mask = self._with_padding(mask, found, visible, shape)
                if isinstance(band, TwoSidedWindow):
                    return dataclasses.replace(mask, reach=band)
                return dataclasses.replace(mask, band=band)
        return Mask(levels=levels, resembles=resembles)

    def _prove(
        self, found: Cases, shape: Shape
    ) -> tuple[Band | TwoSidedWindow, dict[ir.Value, int]] | None:
        """A band, and the values that token masks must hold throughout for it to be the bias."""
        index = self.index(shape)
        if band := find_band(found, index, shape):
            return band, {}
        reads = reads_of(found)
        large = {r.value for r in reads if all(mentions(r.index, at) for at in index[2:])}
        values = [v for v in dict.fromkeys(r.value for r in reads) if self._can_be_token_mask(v)]
        values = [value for value in values if value not in large][:_MOST_TOKEN_MASKS]
        for outcomes in itertools.product((1, 0), repeat=len(values)):
            visible = dict(zip(values, outcomes, strict=True))
            if band := find_band(given(found, visible), index, shape):
                return band, visible
        return None

    def _can_be_token_mask(self, value: ir.Value) -> bool:
        """Whether reading `value` answers with the element itself."""
        is_flag = self._facts.dtype(value) == ir.DataType.BOOL and stored_tensor(value) is None
        node = value.producer()
        return value.is_graph_input() or (is_flag and not (node and node.op_type == "ScatterND"))

    def _token_mask(self, value: ir.Value, visible: int) -> TokenMask:
        dtype = self._facts.dtype(value)
        assert dtype is not None
        return TokenMask(Tensor(self._facts.view(value), dtype), visible)

    def _with_padding(
        self, mask: Mask, found: Cases, visible: dict[ir.Value, int], shape: Shape
    ) -> Mask:
        """`mask` with its padding, if each key is hidden by its own element of one token mask."""
        if len(visible) != 1:
            return mask
        ((value, outcome),), (token_mask,) = visible.items(), mask.token_masks
        axes = [axis for axis, size in enumerate(self._facts.shape(value)) if size != 1]
        own = [self._facts.shape(value)[axis] for axis in axes]
        own = [1] * (2 - len(own)) + own
        batch, _, _, keys = shape
        differing = {a: b for a, b in zip(own, (batch, keys), strict=False) if a != b}
        if len(own) != 2 or any(isinstance(size, int) for size in differing):
            return mask
        row, _, query, key = self.index(shape)
        places = {
            read: [sizes.assuming(read.index[axis], differing) for axis in axes]
            for read in reads_of(found)
            if read.value is value
        }

        def reads_at(token: Size) -> set[Read]:
            wanted = [at for at, size in zip((row, token), own, strict=True) if size != 1]
            return {read for read, place in places.items() if place == wanted}

        of_key, reads = reads_at(key), set(places)
        # The cases in which the key is real, or the mask holds other numbers, need not hide.
        exempt = {(read, outcome) for read in of_key} | {(read, OTHER) for read in reads}
        is_hidden = all(hides(e.leaf) for e in found if exempt.isdisjoint(e.answers.items()))
        if not is_hidden or reads != of_key | reads_at(query):
            return mask
        view = token_mask.tensor.view.reshape((own[0], 1, 1, own[1]))
        padding = TokenMask(Tensor(view, token_mask.tensor.dtype), outcome)
        if reads != of_key:
            return dataclasses.replace(mask, pair_padding=padding)
        return dataclasses.replace(mask, padding=padding, padding_sizes=tuple(differing.items()))

    def _resemblance(
        self, found: Cases, shape: Shape, has_cache: bool
    ) -> Literal["padding", "causal"] | None:
        inputs = [read.value for read in reads_of(found) if read.value.is_graph_input()]
        samples = (given(found, dict.fromkeys(inputs, outcome)) for outcome in (0, 1))
        if not any({c.leaf for c in each if not hides(c.leaf)} == {0} for each in samples):
            return None  # It does more than hide, as a position bias does.
        index = self.index(shape)
        questions = {question for case in found for question in case.answers}
        asked = [(each,) if isinstance(each, Polynomial) else each.index for each in questions]
        if not any(mentions(each, index[2]) for each in asked):
            is_fixed = all(read.value in self._facts.constants for read in reads_of(found))
            return None if is_fixed else "padding"
        is_triangle = any(
            isinstance(each, Polynomial) and all(mentions((each,), at) for at in index[2:])
            for each in questions
        )
        return "causal" if has_cache or (is_triangle and shape[2] == shape[3]) else None


def _without_mild_fills(found: Cases, level: float) -> Cases:
    return [
        Case(case.answers, None) if hides(case.leaf) and not hides(case.leaf, level) else case
        for case in found
    ]


def reads_of(found: Cases) -> list[Read]:
    questions = dict.fromkeys(question for case in found for question in case.answers)
    return [question for question in questions if isinstance(question, Read)]


def given(found: Cases, outcomes: dict[ir.Value, int]) -> Cases:
    """The cases that remain when every element read from each value has the given outcome."""
    return [
        case
        for case in found
        if all(
            outcomes.get(question.value, answer) == answer
            for question, answer in case.answers.items()
            if isinstance(question, Read)
        )
    ]


def _precision(steps: Sequence[BiasStep]) -> ir.DataType:
    """float16 overflows to -inf sooner, so a bias that has any is assumed to."""
    types = {step.term.dtype for step in steps if isinstance(step, Add)}
    return types.pop() if types and types <= SHORT_TYPES else ir.DataType.FLOAT


def _after(step: BiasStep, bias: Cases, elements: Elements, index: Shape) -> Cases:
    def combined(function: Callable[[Any, Any], Any], other: Cases) -> Cases:
        return cases.apply(functools.partial(arithmetic, function), bias, other)

    match step:
        case Add(term, sign):
            function = operator.add if sign > 0 else operator.sub
            return combined(function, elements.of_view(term.view, index))
        case Select(condition, keeps_on, fill):
            branches = (bias, always(fill)) if keeps_on else (always(fill), bias)
            return cases.choose(elements.of_view(condition.view, index), *branches)
        case Scale(factor, divides):
            by = (
                elements.of_view(factor.view, index)
                if isinstance(factor, Tensor)
                else always(factor)
            )
            return combined(divide if divides else operator.mul, by)
        case Floor(lowest):
            return combined(on_numbers(max), always(lowest))
        case HideFuture(offset):
            is_past = cases.not_negative(index[2] + offset - index[3])
            return cases.choose(is_past, bias, always(-math.inf))
        case _:
            hide = on_numbers(lambda x, lowest: -math.inf if x <= lowest else x)
            return combined(hide, always(step.lowest))
