"""Output shapes of the operators that carry sizes through a model, one rule each.

A rule raises `UnknownError` when it cannot tell, and leaves None for an axis it cannot size.
Operators without a rule go to onnx's own inference.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from .. import sizes
from ..graphs import attribute, operand, operands, optional_input
from ..sizes import Shape, Size
from .contraction import CONTRACTIONS, contraction
from .store import Facts, UnknownError

Partial: TypeAlias = Sequence[Size | None]
Rule: TypeAlias = Callable[[ir.Node, Facts], Sequence[Partial]]

# Exporters write "to the end" as a huge bound, from 1e9 up to the largest int64.
_ENDLESS = 10**9
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
REDUCTIONS = tuple(f"Reduce{name}" for name in ("Max", "Mean", "Min", "Prod", "Sum", "L2"))


class Range(NamedTuple):
    start: Size | None
    length: Size | None
    step: int


def _same(node: ir.Node, facts: Facts) -> list[Partial]:
    return [facts.shape(operand(node))]


def _broadcast(facts: Facts, shapes: list[Shape]) -> Shape:
    result = sizes.broadcast_shapes(*shapes)
    for shape in shapes:
        for size, wide in zip(reversed(shape), reversed(result), strict=False):
            facts.equalities.note_broadcast(size, wide)
    return result


def _elementwise(node: ir.Node, facts: Facts) -> list[Partial]:
    return [_broadcast(facts, [facts.shape(value) for value in operands(node)])]


def _expand(node: ir.Node, facts: Facts) -> list[Partial]:
    return [_broadcast(facts, [facts.shape(operand(node)), tuple(facts.sizes(operand(node, 1)))])]


def _contract(node: ir.Node, facts: Facts) -> list[Partial]:
    product = contraction(node, facts)
    known: dict[str, Size] = {}
    for value, labels in zip(product.operands, product.labels, strict=True):
        for label, size in zip(labels, facts.shape(value), strict=True):
            # Einsum alone broadcasts the axes that it sums over.
            if label in known and label not in product.result and node.op_type != "Einsum":
                facts.equalities.equate(known[label], size)
            (known[label],) = _broadcast(facts, [(known.get(label, 1),), (size,)])
    return [[known[label] for label in product.result]]


def _reshape(node: ir.Node, facts: Facts) -> list[Partial]:
    source = facts.shape(operand(node)) if facts.has_shape(operand(node)) else None
    shape: list[Size | None] = []
    for axis, size in enumerate(facts.sizes(operand(node, 1))):
        if size == 0 and not attribute(node, "allowzero", 0):
            shape.append(source[axis] if source else None)
        else:
            shape.append(size if sizes.at_most(0, size) else None)
    known = [size for size in shape if size is not None]
    if source is not None and len(known) == len(shape):
        facts.equalities.equate(sizes.product(source), sizes.product(known))
    elif source is not None and len(known) == len(shape) - 1:
        rest = sizes.derive("quotient", sizes.product(source), sizes.product(known))
        shape[shape.index(None)] = rest
    return [shape]


def _flatten(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, axis = facts.shape(operand(node)), attribute(node, "axis", 1)
    return [[sizes.product(shape[:axis]), sizes.product(shape[axis:])]]


def permutation(node: ir.Node, rank: int) -> list[int]:
    return list(attribute(node, "perm", reversed(range(rank))))


def _transpose(node: ir.Node, facts: Facts) -> list[Partial]:
    shape = facts.shape(operand(node))
    return [[shape[axis] for axis in permutation(node, len(shape))]]


def _squeeze(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, axes = facts.shape(operand(node)), facts.axes(node)
    if not axes:
        if not all(size == 1 or sizes.at_most(2, size) for size in shape):
            raise UnknownError
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    dropped = {axis % len(shape) for axis in axes}
    for axis in dropped:
        facts.equalities.equate(shape[axis], 1)
    return [[size for axis, size in enumerate(shape) if axis not in dropped]]


def _unsqueeze(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, axes = list(facts.shape(operand(node))), facts.axes(node) or []
    for axis in sorted([axis % (len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return [shape]


def _concat(node: ir.Node, facts: Facts) -> list[Partial]:
    shapes = [facts.shape(value) for value in operands(node)]
    axis = attribute(node, "axis") % len(shapes[0])
    # onnxruntime does not check the other axes of an empty part.
    full = [shape for shape in shapes if sizes.at_most(1, shape[axis])] or shapes
    result = list(full[0])
    for index in set(range(len(result))) - {axis}:
        for shape in full[1:]:
            facts.equalities.equate(result[index], shape[index])
    result[axis] = sum(shape[axis] for shape in shapes)
    return [result]


def split_lengths(node: ir.Node, facts: Facts) -> list[Size]:
    if (given := optional_input(node, 1)) is not None:
        return facts.sizes(given)
    if "split" in node.attributes:
        return list(attribute(node, "split"))
    total, count = facts.shape(operand(node))[attribute(node, "axis", 0)], len(node.outputs)
    share = sizes.divide_exactly(total, count) or sizes.derive("floor", total + count - 1, count)
    return [share] * (count - 1) + [total - share * (count - 1)]


def _split(node: ir.Node, facts: Facts) -> list[Partial]:
    shape = facts.shape(operand(node))
    axis = attribute(node, "axis", 0) % len(shape)
    return [[*shape[:axis], length, *shape[axis + 1 :]] for length in split_lengths(node, facts)]


def _clamp_bound(bound: Size, size: Size) -> Size | None:
    if isinstance(bound, int) and abs(bound) >= _ENDLESS:
        return size if bound > 0 else 0
    if sizes.at_most(0, bound):
        return sizes.derive("min", bound, size)
    return sizes.derive("max", size + bound, 0) if sizes.at_most(bound, -1) else None


def _range_of(start: Size, stop: Size, step: int, size: Size) -> Range:
    if step < 0:
        if isinstance(start, int) and isinstance(stop, int) and isinstance(size, int):
            picked = range(size)[start:stop:step]
            return Range(picked.start, len(picked), step)
        return Range(None, None, step)
    first, last = _clamp_bound(start, size), _clamp_bound(stop, size)
    if first is None or last is None:
        return Range(first, None, step)
    span = sizes.derive("max", last - first, 0)
    return Range(first, sizes.derive("floor", span + step - 1, step), step)


def slice_ranges(node: ir.Node, facts: Facts) -> dict[int, Range]:
    """What a Slice keeps of each axis that it names."""
    shape = facts.shape(operand(node))
    starts, stops = facts.sizes(operand(node, 1)), facts.sizes(operand(node, 2))
    axes = facts.axes(node, index=3) or range(len(starts))
    steps = facts.axes(node, "steps", 4) or [1] * len(starts)
    return {
        axis % len(shape): _range_of(start, stop, step, shape[axis])
        for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True)
    }


def _slice(node: ir.Node, facts: Facts) -> list[Partial]:
    ranges, shape = slice_ranges(node, facts), facts.shape(operand(node))
    return [[ranges[axis].length if axis in ranges else size for axis, size in enumerate(shape)]]


def _gather(node: ir.Node, facts: Facts) -> list[Partial]:
    shape = facts.shape(operand(node))
    axis = attribute(node, "axis", 0) % len(shape)
    return [shape[:axis] + facts.shape(operand(node, 1)) + shape[axis + 1 :]]


def _range(node: ir.Node, facts: Facts) -> list[Partial]:
    (start,), (stop,), (step,) = (facts.sizes(value) for value in operands(node))
    if not isinstance(step, int) or step < 1:
        raise UnknownError
    return [[sizes.derive("floor", sizes.derive("max", stop - start, 0) + step - 1, step)]]


def _tile(node: ir.Node, facts: Facts) -> list[Partial]:
    pairs = zip(facts.shape(operand(node)), facts.sizes(operand(node, 1)), strict=True)
    return [[size * count for size, count in pairs]]


def _pad(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, pads = list(facts.shape(operand(node))), facts.sizes(operand(node, 1))
    axes = facts.axes(node, index=3) or range(len(shape))
    for index, axis in enumerate(axes):
        shape[axis] += pads[index] + pads[index + len(axes)]
    return [shape]


def _reduce(node: ir.Node, facts: Facts) -> list[Partial]:
    shape, axes = facts.shape(operand(node)), facts.axes(node)
    if not axes and attribute(node, "noop_with_empty_axes", 0):
        return [shape]
    reduced = {axis % len(shape) for axis in axes or range(len(shape))}
    if attribute(node, "keepdims", 1):
        return [[1 if axis in reduced else size for axis, size in enumerate(shape)]]
    return [[size for axis, size in enumerate(shape) if axis not in reduced]]


def _convolve(node: ir.Node, facts: Facts) -> list[Partial]:
    batch, given, *space = facts.shape(operand(node))
    channels, per_group, *kernel = facts.shape(operand(node, 1))
    facts.equalities.equate(given, per_group * attribute(node, "group", 1))
    if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise UnknownError
    rank = len(space)
    pads = attribute(node, "pads", [0] * 2 * rank)
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    for axis in range(rank):
        padded = space[axis] + pads[axis] + pads[axis + rank]
        span = padded - dilations[axis] * (kernel[axis] - 1) - 1 + strides[axis]
        space[axis] = sizes.derive("floor", span, strides[axis])
    # Where the formula alone does not show a size to be positive, a new symbol serves better.
    return [[batch, channels, *(size if sizes.at_most(1, size) else None for size in space)]]


def shape_slice(node: ir.Node, facts: Facts) -> Shape:
    """What a Shape node returns."""
    return facts.shape(operand(node))[attribute(node, "start", 0) : attribute(node, "end")]


def _standard_attention(node: ir.Node, facts: Facts) -> list[Partial]:
    query, width = facts.shape(operand(node)), facts.shape(operand(node, 2))[-1]
    if len(query) == 3:
        head_size = sizes.derive("quotient", width, attribute(node, "kv_num_heads"))
        width = head_size * attribute(node, "q_num_heads")
    return [[*query[:-1], width]]


def _multi_head_attention(node: ir.Node, facts: Facts) -> list[Partial]:
    value = facts.shape(operand(node, 2))
    width = value[-1] * (value[1] if len(value) == 4 else 1)
    return [[*facts.shape(operand(node))[:2], width]]


def _quantised_projection(node: ir.Node, facts: Facts) -> list[Partial]:
    width = attribute(node, "N") or facts.shape(operand(node, 1))[-1]
    return [[*facts.shape(operand(node))[:-1], width]]


_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "And", "Or", "Where")
_SAME_SHAPE = (
    *("Identity", "Cast", "CastLike", "Neg", "Not", "Sqrt", "Reciprocal", "Tanh", "Erf", "IsNaN"),
    *("Relu", "Sigmoid", "Gelu", "Sin", "Cos", "Softmax", "Trilu", "Clip", "Dropout", "ScatterND"),
    *("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization", "RotaryEmbedding"),
    *("GroupNormalization", "TensorScatter", "Floor", "Ceil"),
    *(
        f"com.microsoft.{name}"
        for name in (
            *("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "RotaryEmbedding", "GroupNorm"),
            *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
        )
    ),
)

RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME_SHAPE, _same),
    **dict.fromkeys(_ELEMENTWISE + COMPARISONS, _elementwise),
    **dict.fromkeys(CONTRACTIONS, _contract),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "Attention": _standard_attention,
    "Concat": _concat,
    "ConstantOfShape": lambda node, facts: [facts.sizes(operand(node))],
    "Conv": _convolve,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda node, facts: [[len(shape_slice(node, facts))]],
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "com.microsoft.DynamicQuantizeMatMul": _quantised_projection,
    "com.microsoft.MatMulNBits": _quantised_projection,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
}
