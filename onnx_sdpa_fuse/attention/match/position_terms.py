"""Position biases: the terms of the scores that are too small to hide a key."""

import functools
import math
from collections.abc import Callable, Container

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.bias import HIDING, counts_padding
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph.queries import kind, operand, operands, produced_by
from onnx_sdpa_fuse.graph.tensors import stored_array, stored_tensor
from onnx_sdpa_fuse.symbolic.views import View, base_value

_MOST_STEPS = 12
_LARGEST_FACTOR = 100
_PICKING = operators.COPYING | operators.CASTS


def _position_biases(tokens: Container[ir.Value], facts: Facts) -> Callable[[ir.Value], bool]:
    """Return a test for values made of small weights, and of products with one of `tokens`."""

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
        inputs = operands(node)[: 1 if kind(node) in _PICKING - {"Concat"} else None]
        found = (is_small(each, steps + 1) for each in inputs)
        if kind(node) in operators.CONTRACTIONS:
            return any(trace(each, facts).view.base in tokens for each in inputs) or all(found)
        if kind(node) in ("Mul", "Div"):
            factor = abs(facts.number(operand(node, 1)) or math.inf)
            return 1 / _LARGEST_FACTOR <= factor <= _LARGEST_FACTOR and next(found)
        return kind(node) in (*_PICKING, "Add") and all(found)

    return is_small


def terms(view: View, tokens: Container[ir.Value], facts: Facts) -> list[tuple[View, bool]]:
    """What `view` is the sum of, and which of it is soft.

    Apart, a mask is prepared once for all layers, and each term stays as small as it is.
    """
    is_position_bias = _position_biases(tokens, facts)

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
