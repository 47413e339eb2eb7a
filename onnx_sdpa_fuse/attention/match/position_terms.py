"""Position biases: the terms of the scores that are too small to hide a key."""

import functools
import math
from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.bias import HIDING, counts_padding
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph.queries import kind, operand, operands, optional_input, produced_by
from onnx_sdpa_fuse.graph.tensors import stored_array, stored_tensor
from onnx_sdpa_fuse.symbolic.views import View, base_value

_MOST_STEPS = 12
_LARGEST_FACTOR = 100
_PICKING = operators.COPYING | operators.CASTS


def position_biases(
    tokens: Collection[ir.Value], facts: Facts, *, only_finite: bool = False
) -> Callable[[ir.Value], bool]:
    """Return a test for values made of small weights, and of products with one of `tokens`.

    With `only_finite`, the other factors of such a product must be tokens or small too.
    """
    unshifted = {_without_offset(each, facts) for each in tokens}

    def is_token(factor: ir.Value) -> bool:
        base = base_value(trace(factor, facts).view)
        return base in tokens or _without_offset(base, facts) in unshifted

    @functools.cache
    def is_small(value: ir.Value, steps: int = 0) -> bool:
        value, node = facts.original(value), value.producer()
        if value in tokens or counts_padding(value) is not None:
            return True
        if stored_tensor(value) is not None:
            table = stored_array(value, READING_LIMIT)
            return table is not None and bool(np.abs(table).max(initial=0) < -HIDING)
        if node is None or steps > _MOST_STEPS:
            return False
        if (
            kind(node) == "DequantizeLinear"
            and (scale := facts.number(operand(node, 1))) is not None
        ):
            is_byte = facts.dtype(operand(node)) in (ir.DataType.INT8, ir.DataType.UINT8)
            return is_byte and abs(scale) * 255 < -HIDING
        if kind(node) == "Pad":
            fill = optional_input(node, 2)
            return (fill is None or facts.number(fill) == 0) and is_small(operand(node), steps + 1)
        inputs = operands(node)[: 1 if kind(node) in _PICKING - {"Concat"} else None]
        found = (is_small(each, steps + 1) for each in inputs)
        if kind(node) in operators.CONTRACTIONS and only_finite:
            return all(is_token(each) or is_small(each, steps + 1) for each in inputs)
        if kind(node) in operators.CONTRACTIONS:
            return any(map(is_token, inputs)) or all(found)
        if kind(node) in ("Mul", "Div"):
            factor = abs(facts.number(operand(node, 1)) or math.inf)
            return 1 / _LARGEST_FACTOR <= factor <= _LARGEST_FACTOR and next(found)
        return kind(node) in (*_PICKING, "Add") and all(found)

    return is_small


def _without_offset(value: ir.Value, facts: Facts) -> ir.Value:
    """Conformers add one stored vector to the query for the keys, and another for the distances."""
    addition = produced_by(value, "Add")
    varying = (
        [each for each in operands(addition) if each not in facts.constants] if addition else []
    )
    has_offset = len(varying) == 1 and facts.has_shape(varying[0])
    return base_value(trace(varying[0], facts).view) if has_offset else value


def terms(view: View, tokens: Collection[ir.Value], facts: Facts) -> list[tuple[View, bool]]:
    """What `view` is the sum of, and which of it is soft.

    Apart, a mask is prepared once for all layers, and each term stays as small as it is.
    """
    is_position_bias = position_biases(tokens, facts)

    def split(whole: View, steps: int) -> list[tuple[View, bool]]:
        base = base_value(whole)
        addition = produced_by(base, "Add") if whole.is_plain and whole.base is base else None
        if is_position_bias(base):
            return [(whole, True)]
        summands = operands(addition) if addition and steps < _MOST_STEPS else []
        if not any(map(is_position_bias, summands)):
            return [(whole, False)]
        parts = (trace(value, facts).view.expand(whole.base_shape) for value in summands)
        return [term for part in parts for term in split(part.reshape(whole.shape), steps + 1)]

    return split(view, 0)
