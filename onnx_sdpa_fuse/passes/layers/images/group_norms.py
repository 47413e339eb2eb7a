"""A group norm as one node, and then with the sum before it and the SiLU after it."""

import functools
import math
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.kernels import GROUP_NORM_PARTS, exceeds_the_grid
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.idle import cast_source
from onnx_sdpa_fuse.facts.linear import Biased
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import images
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    is_private,
    kind,
    operand,
    operands,
    produced_by,
    readers,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.passes.layers.biases import bias_before
from onnx_sdpa_fuse.passes.layers.flatness import Flatness
from onnx_sdpa_fuse.precisions import NARROW_TYPES
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import View

_TITLE = "group norm"
# Each thread of the kernel takes two channels of one group, and a block holds whole groups.
_CHANNELS_OF_A_THREAD, _MOST_CHANNELS_OF_A_GROUP = 2, 512
# Before this opset, GroupNormalization has one gain for each group, not for each channel.
_GAINS_BY_CHANNEL = 21
# With this for a deviation, which dwarfs that of any float16 tensor, a norm only centres.
_HUGE = 2.0**30


class _Norm(NamedTuple):
    node: ir.Node  # Its second and third inputs are a gain and a shift.
    source: ir.Value  # [batch, channels, ...]
    groups: Size
    passed: tuple[ir.Value, ...]


def _norm_behind(value: ir.Value, facts: Facts) -> _Norm | None:
    """Read a GroupNormalization, or an InstanceNormalization of a tensor reshaped to groups."""
    if node := produced_by(value, "GroupNormalization"):
        return _Norm(node, operand(node), attribute(node, "num_groups"), ())
    back = produced_by(value, "Reshape")
    node = produced_by(operand(back), "InstanceNormalization") if back else None
    forth = produced_by(operand(node), "Reshape") if node else None
    if node is None or forth is None or not is_private(node.outputs[0]):
        return None
    source, grouped = operand(forth), facts.shape(operand(node))
    if facts.shape(source) != facts.shape(value) or facts.shape(source)[:1] != grouped[:1]:
        raise UnprovenError("its groups are not proven to be channels of one image each")
    return _Norm(node, source, grouped[1], (node.outputs[0], operand(node)))


def _by_channel(value: ir.Value, op_type: str, facts: Facts) -> tuple[ir.Value, View | None]:
    """Undo a Mul or an Add by a stored number for each channel. Returns those numbers too."""
    node = produced_by(value, op_type)
    if node is None or not facts.has_shape(value) or facts.rank(value) < 3:
        return value, None
    before, stored = sorted(operands(node), key=facts.constants.__contains__)
    if stored not in facts.constants or not is_private(before):
        return value, None
    shape = facts.shape(value)
    batch, channels, *sides = facts.view(stored).with_rank(len(shape)).shape
    if facts.shape(before) != shape or channels != shape[1] or {batch, *sides} != {1}:
        return value, None
    return before, facts.view(stored).reshape((channels,))


def _written_out(flatness: Flatness, site: Site) -> Match | None:
    facts = site.facts
    scaled, shift = _by_channel(site.result, "Add", facts)
    normed, gain = _by_channel(scaled, "Mul", facts)
    if (norm := _norm_behind(normed, facts)) is None:
        return None
    narrow = (cast_source(norm.source, each, facts.dtype) for each in NARROW_TYPES)
    source = next(filter(None, narrow), norm.source)
    groups, size = _groups(norm, facts)
    _check_positions_are_shared_out(facts.shape(source)[2:])
    dtype, rank = facts.dtype(norm.source) or FLOAT, facts.rank(source)
    epsilon = attribute(norm.node, "epsilon", 1e-5)
    centres = flatness.may_be_flat(source, size, epsilon, facts)

    def emit(builder: Builder) -> list[ir.Value]:
        gamma, beta = (_for_channels(builder, norm, at, facts) for at in (1, 2))
        if gain is not None:
            factor = builder.converted(gain, dtype, FLOAT)
            gamma, beta = builder.op("Mul", gamma, factor), builder.op("Mul", beta, factor)
        if shift is not None:
            beta = builder.op("Add", beta, builder.converted(shift, dtype, FLOAT))
        image = images.to_nhwc(builder, source, rank)
        result = builder.call(
            operators.GROUP_NORM,
            _centred_and_halved(builder, image, groups, size) if centres else image,
            gamma,
            beta,
            groups=groups,
            activation=0,
            epsilon=epsilon / 4 if centres else epsilon,
        )
        result = images.from_nhwc(builder, result, rank)
        return [result if source is norm.source else builder.cast(result, dtype)]

    steps = [each for each in (scaled, normed) if each is not site.result]
    return Match(
        _TITLE,
        operators.GROUP_NORM,
        [site.result],
        emit,
        [*steps, *norm.passed[:1]],
        dtype=facts.dtype(source),
    )


def _centred_and_halved(builder: Builder, image: ir.Value, groups: int, size: int) -> ir.Value:
    """Subtract each group's mean, so that its variance cannot cancel. The half cannot overflow."""
    gamma, beta = (builder.constant([each] * groups * size) for each in (_HUGE / 2, 0))
    return builder.call(
        operators.GROUP_NORM, image, gamma, beta, groups=groups, activation=0, epsilon=_HUGE**2
    )


def _check_positions_are_shared_out(sides: Shape) -> None:
    """The kernel cuts the positions into equal parts. A prime number of them is one long part."""
    positions = sizes.product(sides)
    if isinstance(positions, int):
        parts = max(each for each in range(1, GROUP_NORM_PARTS) if positions % each == 0)
        is_shared = parts >= math.isqrt(min(positions, GROUP_NORM_PARTS))
    else:  # An image has a side for a divisor, also once it is flattened.
        is_product = max(map(len, sizes.terms(positions))) > 1
        is_shared = is_product or sum(side != 1 for side in sides) > 1
    if not is_shared:
        raise UnprovenError("its length may be prime, on which the kernel is slow")


def _groups(norm: _Norm, facts: Facts) -> tuple[int, int]:
    """Return the number of groups and the channels of each, if the kernel takes the norm."""
    batch, channels, *sides = facts.shape(norm.source)
    if len(sides) not in (1, 2):
        raise UnprovenError("the kernel takes only images and signals")
    if not facts.constants.issuperset(operands(norm.node)[1:]):
        raise UnprovenError("its gain or its shift is not stored")
    if not (isinstance(channels, int) and isinstance(norm.groups, int)) or channels % norm.groups:
        raise UnprovenError("its groups are not proven to hold whole channels")
    size = channels // norm.groups
    if size % _CHANNELS_OF_A_THREAD or size > _MOST_CHANNELS_OF_A_GROUP:
        raise UnprovenError(f"the kernel fails on groups of {size} channels")
    if exceeds_the_grid(batch):
        raise UnprovenError("its batch is too large for the kernel")
    return norm.groups, size


def _for_channels(builder: Builder, norm: _Norm, index: int, facts: Facts) -> ir.Value:
    """Return the norm's own gain or shift in float32, with one number for each channel."""
    stored, channels = operand(norm.node, index), facts.shape(norm.source)[1]
    view = facts.view(stored)
    if kind(norm.node) != "GroupNormalization" or facts.opset < _GAINS_BY_CHANNEL:
        assert isinstance(channels, int) and isinstance(norm.groups, int)
        view = view.reshape((norm.groups, 1)).expand((norm.groups, channels // norm.groups))
    return builder.converted(view.reshape((channels,)), facts.dtype(stored) or FLOAT, FLOAT)


class _Sum(NamedTuple):
    """The input of a norm as `image + skip + the biases`."""

    image: ir.Value
    skip: ir.Value  # Another image, or one row of channels for each image.
    biases: list[Biased]


def _sum_before(total: ir.Value, facts: Facts) -> _Sum | None:
    addition, shape = produced_by(total, "Add"), facts.shape(total)
    if addition is None or not all(map(facts.has_shape, operands(addition))):
        return None
    image, skip = sorted(operands(addition), key=lambda each: facts.shape(each) != shape)
    row = (shape[0], 1, 1, shape[3])
    if image is skip or facts.shape(image) != shape or facts.shape(skip) not in (shape, row):
        return None
    biases = [bias_before(each, facts) for each in (image, skip)]
    return _Sum(image, skip, [each for each in biases if each])


def _with_neighbours(site: Site) -> Match | None:
    facts, norm = site.facts, site.node
    if attribute(norm, "activation") or not attribute(norm, "channels_last", 1):
        return None
    total, silu = operand(norm), _silu_after(site.result)
    addition = total.producer()
    found = _sum_before(total, facts) if addition and addition.graph is norm.graph else None
    if found is None and silu is None:
        return None
    settings = {name: attribute(norm, name) for name in ("groups", "epsilon")}
    settings["activation"] = int(silu is not None)
    result, absorbed = (silu.outputs[0], [site.result]) if silu else (site.result, [])
    if found is None:
        return Match(
            "group norm with its SiLU",
            operators.GROUP_NORM,
            [result],
            lambda builder: [builder.call(operators.GROUP_NORM, *norm.inputs, **settings)],
            absorbed,
        )
    keeps_sum = not is_private(total)

    def emit(builder: Builder) -> list[ir.Value]:
        results = builder.results(
            operators.SKIP_GROUP_NORM,
            found.image,
            *norm.inputs[1:],
            found.skip,
            _total_bias(builder, found.biases),
            outputs=2 if keeps_sum else 1,
            **settings,
        )
        return [*results, *(each.before for each in found.biases)]

    replaced = [result, total] if keeps_sum else [result]
    replaced += [each.after for each in found.biases]
    absorbed += [] if keeps_sum else [total]
    return Match(
        "group norm with its residual", operators.SKIP_GROUP_NORM, replaced, emit, absorbed
    )


def _silu_after(value: ir.Value) -> ir.Node | None:
    if not is_private(value):
        return None
    (node,) = readers(value)
    is_silu = kind(node) == operators.QUICK_GELU and attribute(node, "alpha") == 1
    return node if is_silu and node.graph is value.graph else None


def _total_bias(builder: Builder, found: list[Biased]) -> ir.Value | None:
    biases = [builder.view(each.bias) for each in found]
    return builder.op("Add", *biases) if len(biases) == 2 else next(iter(biases), None)


_ENDS = ("Add", "Mul", "Reshape", "GroupNormalization")
_EMITS = (operators.GROUP_NORM, operators.SKIP_GROUP_NORM)
WITH_NEIGHBOURS = [Rule("", (operators.GROUP_NORM,), _with_neighbours, _EMITS)]


def written_out() -> Rule:
    """Return the rule for one pass over one model."""
    return Rule(_TITLE, _ENDS, functools.partial(_written_out, Flatness()), _EMITS)
