"""A short causal convolution of each channel, with its state and its SiLU, as one node.

joined = Concat(past, x)                    y, present = CausalConvWithState(x, w, b, past)
present = joined[..., -kept:]          ->
y = SiLU(Conv(joined, w, b))[..., -length:]
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.errors import LeftLayerError
from onnx_sdpa_fuse.facts.convolutions import TIME, short_taps
from onnx_sdpa_fuse.facts.shape_rules import ENDLESS, slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.facts.zero_padding import zero_padding
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    ancestors,
    attribute,
    data_results,
    data_sources,
    is_private,
    kind,
    operand,
    operands,
    optional_input,
    produced_by,
    readers,
)
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.operators import CAUSAL_CONV, QUICK_GELU
from onnx_sdpa_fuse.passes.layers.hybrids.channels_last import (
    SWAP,
    has_channels_last,
    swaps_after,
    with_channels_last,
)
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

_TITLE = "short convolution"


class _Tokens(NamedTuple):
    """What a Conv reads: `zeros` columns of zeros, then `kept` columns of `past`, then `x`."""

    zeros: int
    kept: Size
    past: ir.Value | None
    x: ir.Value


@dataclass(frozen=True)
class _Convolution:
    node: ir.Node
    tokens: _Tokens
    dilation: int
    reach: int  # How far before its own token a result reads.
    result: ir.Value
    has_silu: bool
    presents: Sequence[ir.Value]


def _convolution(site: Site) -> Match | None:
    node, facts = site.node, site.facts
    if (taps := short_taps(node, facts)) is None:
        return None
    (dilation,) = attribute(node, "dilations", [1])
    reach = (taps - 1) * dilation
    tokens = _tokens(node, facts)
    length = facts.shape(tokens.x)[TIME]
    # The column after the one whose last tap reads the last token.
    end = facts.shape(site.result)[TIME] - attribute(node, "pads", [0, 0])[1]
    causal = [
        (value, has_silu)
        for value, start, has_silu in _windows(site.result, facts)
        if start + length == end and facts.shape(value)[TIME] == length
    ]
    if not causal or not sizes.at_most(1, length):
        joined = produced_by(operand(node), "Concat")
        if joined is not None and operand(joined).is_graph_input():
            raise LeftLayerError("its results are not shown to end at each new token")
        return None
    before = ancestors(operands(node)[1:])  # The weights may be made from a present.
    presents = [
        each
        for each in data_results(operand(node), ["Slice"])
        if tokens.past and each.graph is node.graph and _start(each, facts) == length
        if isinstance(tokens.kept, int) and facts.shape(each)[TIME] == tokens.kept
        if each.producer() not in before
    ]
    return _as_node(site, _Convolution(node, tokens, dilation, reach, *causal[-1], presents))


def _tokens(conv: ir.Node, facts: Facts) -> _Tokens:
    source, (zeros, _) = operand(conv), attribute(conv, "pads", [0, 0])
    if (joined := produced_by(source, "Concat")) and len(joined.inputs) == 2:
        past, x = operands(joined)
        if facts.axis(joined) == TIME and facts.has_shape(past) and facts.has_shape(x):
            return _Tokens(zeros, facts.shape(past)[TIME], past, x)
    if (pad := produced_by(source, "Pad")) and (amounts := zero_padding(pad, facts)):
        before, after = amounts.get(TIME, (0, 0))
        if amounts.keys() == {TIME} and isinstance(before, int) and before > 0 and after == 0:
            return _Tokens(zeros + before, 0, None, operand(pad))
    return _Tokens(zeros, 0, None, source)


def _windows(result: ir.Value, facts: Facts) -> Iterator[tuple[ir.Value, Size, bool]]:
    """Yield each run of the Conv's columns on their way: its first, and whether SiLU is applied."""
    value, has_silu = result, False
    start: Size = 0
    while value.graph is result.graph:
        yield value, start, has_silu
        cuts = data_results(value, ["Slice"]) if is_private(value) else []
        if cuts and (skipped := _start(cuts[0], facts)) is not None:
            value, start = cuts[0], start + skipped
        elif not has_silu and (activated := _silu_of(value)) is not None:
            value, has_silu = activated, True
        else:
            return


def _start(cut: ir.Value, facts: Facts) -> Size | None:
    """Return the first column that a Slice keeps; None if it keeps no plain run of columns."""
    node = cut.producer()
    assert node is not None
    if not facts.is_live(node):
        return None
    ranges, shape = slice_ranges(node, facts), facts.shape(operand(node))
    others = (axis for axis in ranges if axis != TIME)
    if any(ranges[axis] != (0, shape[axis], 1) for axis in others):
        return None
    if TIME not in ranges:
        return 0
    start, _, step = ranges[TIME]
    return facts.equalities.resolve(start) if start is not None and step == 1 else None


def _silu_of(x: ir.Value) -> ir.Value | None:
    """Return `x * sigmoid(x)`, if nothing else reads `x`."""
    match [] if x.is_graph_output() else sorted(readers(x), key=kind):
        case [only] if kind(only) == QUICK_GELU and attribute(only, "alpha") == 1:
            return only.outputs[0]
        case [product, gate] if (kind(product), kind(gate)) == ("Mul", "Sigmoid"):
            is_silu = gate.outputs[0] in product.inputs and is_private(gate.outputs[0])
            return product.outputs[0] if is_silu else None
    return None


def _tokens_to_keep(found: _Convolution) -> int:
    """Return the length of the node's state. Of one whose length is open, it reads just the end."""
    zeros, kept, past, _ = found.tokens
    if past is None or (not isinstance(kept, int) and zeros == 0):
        return found.reach
    if not isinstance(kept, int) or kept < found.reach or kept % found.dilation:
        raise LeftLayerError("its state is not shown to fit its kernel")
    return kept


def _as_node(site: Site, found: _Convolution) -> Match:
    facts, (_, _, past, x) = site.facts, found.tokens
    kept = _tokens_to_keep(found)
    if past is not None and (problem := site.objection(CAUSAL_CONV, facts.dtype(x))):
        raise LeftLayerError(f"{CAUSAL_CONV} cannot serve: {problem}")
    # Only `--fast` may give a result that the CPU does not run.
    takes_any_state = (
        site.analyses.options.fast and site.analyses.backend.device.convolves_any_state
    )
    # One token has the same order in both layouts, and then the state need not be transposed.
    pays = past is None or takes_any_state or facts.shape(x)[TIME] != 1
    is_last = pays and has_channels_last(x, facts)
    swaps = swaps_after(found.result, facts) if is_last else []
    cuts = [each for each in data_results(x, ["Slice"]) if is_last and each.is_graph_output()]
    cuts = [
        each for each in cuts if each.graph is found.node.graph and has_channels_last(each, facts)
    ]

    def emit(builder: Builder) -> list[ir.Value]:
        source = with_channels_last(builder, x, facts, {}) if is_last else x
        state = past
        if past is not None and kept != found.tokens.kept:
            state = builder.slice(past, TIME, -kept, ENDLESS)
        if is_last and past is not None and takes_any_state:
            layout = {"channels_last": 1, "state_channels_last": 0, "state_length": kept}
            result, present = _node(builder, found, source, operand(found.node, 1), state, layout)
        else:
            result, present = _on_a_fitting_state(
                builder, found, source, state, facts, is_last=is_last
            )
        given = {found.result: result}
        return [
            _swapped(builder, result) if is_last else result,
            *(present for _ in found.presents),
            *(with_channels_last(builder, _unswapped(each), facts, given) for each in swaps),
            *(_swapped(builder, with_channels_last(builder, each, facts, given)) for each in cuts),
        ]

    replaced = [found.result, *found.presents, *swaps, *cuts]
    absorbed = [value for value, *_ in _windows(site.result, facts)]
    absorbed = absorbed[: absorbed.index(found.result)]
    absorbed += [operand(found.node)] if found.presents else []
    return Match(_TITLE, CAUSAL_CONV, replaced, emit, absorbed)


def _swapped(builder: Builder, value: ir.Value) -> ir.Value:
    return builder.op("Transpose", value, perm=SWAP)


def _unswapped(value: ir.Value) -> ir.Value:
    (source,) = data_sources(value, ["Transpose"])
    return source


def _on_a_fitting_state(
    builder: Builder,
    found: _Convolution,
    x: ir.Value,
    past: ir.Value | None,
    facts: Facts,
    *,
    is_last: bool,
) -> Sequence[ir.Value]:
    """The state must have the layout of `x`, and be just as long as the kernel reaches.

    A longer one, as transformers keeps, is met by taps of zero.
    """
    weights = operand(found.node, 1)
    if extra := (_tokens_to_keep(found) - found.reach) // found.dilation:
        channels = attribute(found.node, "group", 1)
        zeros = builder.constant(np.zeros((channels, 1, extra)), facts.dtype(weights) or FLOAT)
        weights = builder.op("Concat", zeros, weights, axis=TIME)
    if not is_last:
        return _node(builder, found, x, weights, past, {})
    past = past and _swapped(builder, past)
    result, present = _node(builder, found, x, weights, past, {"channels_last": 1})
    return result, _swapped(builder, present)


def _node(
    builder: Builder,
    found: _Convolution,
    x: ir.Value,
    weights: ir.Value,
    past: ir.Value | None,
    layout: dict[str, int],
) -> Sequence[ir.Value]:
    return builder.results(
        CAUSAL_CONV,
        *(x, weights, optional_input(found.node, 2), past),
        outputs=2,
        activation="silu" if found.has_silu else None,
        dilation=found.dilation if found.dilation > 1 else None,
        **layout,
    )


RULES = [Rule(_TITLE, ("Conv",), _convolution, emits=(CAUSAL_CONV, QUICK_GELU))]
