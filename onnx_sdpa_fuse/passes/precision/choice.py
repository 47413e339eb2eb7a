"""Which nodes compute in float16.

Sixteen bits start at the layers that gain from them, and spread to the nodes that read their
results, as far as neither meaning nor range forbids it. Whatever comes before the first layer, such
as positions and masks, stays as it is.
"""

import enum
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import OPERANDS, Block
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.bias import Add, Scale, outweighing
from onnx_sdpa_fuse.facts.ranges import FILL, LARGEST, MARGIN, SMALLEST, Magnitudes
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.facts.sums import LONGEST_SAFE_SUM, SUMMING, terms_of
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.queries import (
    element_inputs,
    in_running_order,
    inputs_with_role,
    is_used,
    kind,
    name_of,
    outputs_with_role,
    producers,
    readers,
    record_of,
    role_of,
)
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.passes.precision.growth import growing_values, is_cut_from_a_steep_table
from onnx_sdpa_fuse.passes.precision.meanings import (
    GROWTH_REASON,
    HEAVY,
    NORMS_REASON,
    is_lookup,
    needing_float32,
    takes_float16_scales,
)
from onnx_sdpa_fuse.passes.precision.states import convolution_states
from onnx_sdpa_fuse.precisions import HALF
from onnx_sdpa_fuse.report.data import KeptWide
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes.dispatch import dispatch
from onnx_sdpa_fuse.routes.flash_limits import has_too_many_keys
from onnx_sdpa_fuse.symbolic.views import base_value

_TOO_LARGE, _TOO_SMALL = "for large values", "for tiny values"
_UNREACHED, _NO_KERNEL = "as no input reached them", "for want of a float16 kernel"
_DELICATE = "as their operator can lose too much in float16"
_UNTYPED = "beside a value of unknown type"
_UNSEEN = "as the values inside them were not measured"
_CAUTION = "as only layers are safe to convert"
_NARROW_SUMS = "for long sums, which the device would keep in 16 bits"
# Few terms can overflow their sums, though the results fit.
_AVERAGING = operators.SOFTMAXES | {"AveragePool", "GlobalAveragePool"}
# These take floats of any type.
INDIFFERENT = operators.CASTS | {"Shape", "Size"}
_FLOAT32_ROLES = ("size", "float32_gain", "float32_bias")


class Spread(enum.Enum):
    """How far float16 goes on from the layers, the fastest first."""

    EVERYWHERE = enum.auto()
    UP_TO_ATTENTION = enum.auto()  # Rotations and scales, which the fused node can then take.
    NOWHERE = enum.auto()


@dataclass
class TypeChoice:
    half_nodes: set[ir.Node] = field(default_factory=set)
    half_values: set[ir.Value] = field(default_factory=set)
    half_outputs: set[ir.Value] = field(default_factory=set)  # The model's, which are caches.
    # The inputs of attention that are masks, and the fill that their lowest values are raised to.
    masks: dict[tuple[ir.Node, int], float] = field(default_factory=dict)
    # For each Softmax and fused attention, the level from which a fill outweighs its scores.
    hiding: dict[ir.Node, float] = field(default_factory=dict, kw_only=True)
    # The inputs of float32 scores that pass through float16, so that the fused node can have it.
    rounded: set[tuple[ir.Node, int]] = field(default_factory=set)
    kept: dict[ir.Node, KeptWide] = field(default_factory=dict)

    @property
    def is_cautious(self) -> bool:
        return any(each.reason == _CAUTION for each in self.kept.values())


def convertible_inputs(node: ir.Node, facts: Facts) -> list[tuple[int, ir.Value]]:
    """Return the float32 inputs that are float16 if `node` is."""
    wide = _FLOAT32_ROLES + record_of(node).float32_roles
    return [
        (index, value)
        for index, value in enumerate(node.inputs)
        if value and facts.dtype(value) == FLOAT and role_of(node, index) not in wide
    ]


def convertible_outputs(node: ir.Node, facts: Facts) -> list[ir.Value]:
    """Return the results that are float16 if `node` is. A norm's statistics stay in float32."""
    wide = outputs_with_role(node, "statistic", *record_of(node).float32_roles)
    outputs = (value for value in node.outputs if value not in wide)
    return [value for value in outputs if facts.dtype(value) in (FLOAT, None)]


class TypeChooser:
    def __init__(self, analyses: Analyses, magnitudes: Magnitudes) -> None:
        self._graph = analyses.model.graph
        self._backend = analyses.backend
        self._magnitudes = magnitudes
        self._facts = analyses.facts[self._graph]
        self._nodes = list(filter(self._facts.is_live, in_running_order(self._graph)))
        self._blocks = analyses.blocks
        self._caches = analyses.interface.keys_and_values | convolution_states(
            self._nodes, self._facts
        )
        self._growing = growing_values(self._nodes, self._facts, analyses.interface.masks)
        self._meanings = needing_float32(self._nodes, self._growing, self._facts, magnitudes)
        # These go into the fused node, and a Cast among them would hide a cache from it.
        self._bypassed = {node for block in self._blocks for node in producers(block.bypassed)}
        self._is_steep = functools.cache(is_cut_from_a_steep_table)
        self._choice, self._spread = TypeChoice(), Spread.EVERYWHERE
        self._sums_narrowly = HALF in self._backend.device.sums_narrowly
        self._longest_sum = math.inf
        # The products and the Softmax of these would sum over any number of keys.
        self._unfused = [e for e in self._blocks if self._sums_narrowly and not _fuses(e, analyses)]
        self._settled: dict[ir.Node, bool] = {}  # Whether each node of a block is float16.
        self._widened: set[ir.Value] = set()  # The inside of norms whose input is float16.

    def choices(self) -> Iterator[TypeChoice]:
        """Yield ever more careful choices."""
        if self._sums_narrowly:
            yield self._choose(Spread.EVERYWHERE)
            self._longest_sum = LONGEST_SAFE_SUM
        yield from map(self._choose, Spread)

    def _choose(self, spread: Spread) -> TypeChoice:
        self._choice, self._spread = TypeChoice(), spread
        self._settled, self._widened = {}, set()
        self._choice.half_values.update(filter(self._is_cache, self._graph.inputs))
        self._choice.half_outputs.update(filter(self._is_cache, self._graph.outputs))
        for block in self._blocks:
            self._settle_block(block)
        for node in self._nodes:
            self._mark_fused_mask(node)
        self._forward(self._graph)
        self._backward()
        self._narrow_quantised_weights()
        for node, reason in self._meanings.items():
            is_float = self._facts.dtype(node.outputs[0]) == FLOAT
            is_varying = node.outputs[0] not in self._facts.constants
            if node not in self._choice.half_nodes and is_float and is_varying:
                self._choice.kept.setdefault(node, self._kept(node, reason))
        return self._choice

    def _is_cache(self, value: ir.Value) -> bool:
        return value in self._caches and self._facts.dtype(value) == FLOAT

    def _settle_block(self, block: Block) -> None:
        """A block's scores are judged before its mask, whose fills need only stay low."""
        if not block.path or block.dtype != FLOAT:
            return
        first, *steps, second = block.path
        ends = [base_value(block.operand(name).view) for name in OPERANDS] + [second.outputs[0]]
        if not all(map(self._fits, ends)):
            return
        if block in self._unfused:
            self._meanings |= dict.fromkeys(block.path, _NARROW_SUMS)
            return
        if self._has_growing_term(block):
            self._meanings |= dict.fromkeys(block.path, GROWTH_REASON)
            return
        unmasked = list(
            itertools.takewhile(lambda node: not self._masks_of(node, block), (first, *steps))
        )
        is_half = all(self._fits(node.outputs[0]) for node in unmasked)
        # A fill that is scaled afterwards would no longer hide a key.
        is_half = is_half and not any(isinstance(step, Scale) for step in block.bias)
        # A mask that also multiplies the weights is understood only with its own, steep fill.
        is_half = is_half and block.second_mask is None
        helpers = (each for node in (first, *steps) for each in readers(node.outputs[0]))
        self._settled |= dict.fromkeys((first, *steps, *helpers), is_half) | {second: True}
        if not is_half:
            self._round_inputs(block)
        before = unmasked[: steps.index(block.node) + 1][-1]
        level = outweighing(MARGIN * (self._magnitudes.of(before.outputs[0]) or math.inf))
        self._choice.hiding[block.node] = max(level, FILL) if is_half else level
        keeps_infinity = block.zeroes_empty_rows and block.mask.may_be_infinite
        for node in steps if is_half else ():
            fill = (
                -LARGEST if kind(node) in ("Max", "Clip") else -math.inf if keeps_infinity else FILL
            )
            self._choice.masks |= {(node, index): fill for index in self._masks_of(node, block)}

    def _has_growing_term(self, block: Block) -> bool:
        """Whether something that grows with the position enters the scores, as ALiBi does."""
        entering = (v for node in block.path for v in element_inputs(node))
        outer = [value for value in entering if value.producer() not in block.path]
        biases = [base_value(step.term.view) for step in block.bias if isinstance(step, Add)]
        return not self._growing.isdisjoint(outer) or any(map(self._is_steep, biases))

    def _round_inputs(self, block: Block) -> None:
        first, *steps, _ = block.path
        self._choice.rounded |= {(first, 0), (first, 1)}
        if block.mask.levels is not None or block.second_mask is not None:
            return
        for node in (each for each in steps if kind(each) == "Add"):
            for index, value in convertible_inputs(node, self._facts):
                if value.producer() not in block.path:
                    self._choice.rounded.add((node, index))

    def _masks_of(self, node: ir.Node, block: Block) -> list[int]:
        return [
            index
            for index, value in convertible_inputs(node, self._facts)
            if value.producer() not in block.path and kind(node) not in operators.CONTRACTIONS
            if self._magnitudes.is_too_large(value) or value.is_graph_input()
        ]

    def _mark_fused_mask(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and role_of(node, index) == "attention_bias":
                self._choice.masks[node, index] = self._choice.hiding[node] = FILL

    def _fits(self, value: ir.Value) -> bool:
        is_known = self._magnitudes.of(value) is not None
        return is_known and not self._magnitudes.is_too_large(value)

    def _forward(self, graph: ir.Graph) -> None:
        half = self._choice.half_values
        for node in filter(self._facts.is_live, graph):
            if queries.subgraphs(node):
                self._control_flow(node)
                continue
            inputs = [value for _, value in convertible_inputs(node, self._facts)]
            is_layer = kind(node) in HEAVY or is_lookup(node, self._facts)
            if kind(node) in INDIFFERENT:
                continue
            if node in self._settled:
                self._decide(node, None if self._settled[node] else self._kept(node, _TOO_LARGE))
            elif inputs and (is_layer or any(v in half or v in self._widened for v in inputs)):
                is_light = kind(node) in operators.COPYING or not self._widened.isdisjoint(inputs)
                is_light = is_light or node in self._bypassed
                is_cautious = not (is_layer or is_light or node in self._meanings)
                is_cautious = is_cautious and not self._spreads_to(node)
                self._decide(
                    node, self._kept(node, _CAUTION) if is_cautious else self._objection(node)
                )

    def _spreads_to(self, node: ir.Node) -> bool:
        if self._spread is Spread.UP_TO_ATTENTION:
            return node in self._before_attention
        return self._spread is Spread.EVERYWHERE

    @functools.cached_property
    def _before_attention(self) -> set[ir.Node]:
        """The nodes between a block's query or key and the layers or norms that make those."""

        def earlier(node: ir.Node) -> list[ir.Node]:
            sources = producers(element_inputs(node))
            return [each for each in sources if kind(each) not in HEAVY | operators.NORMS]

        return set(walk((block.path[0] for block in self._blocks if block.path), earlier))

    def _control_flow(self, node: ir.Node) -> None:
        half, bodies = self._choice.half_values, queries.subgraphs(node)
        carried = zip(node.inputs[2:], bodies[0].inputs[2:], strict=False)
        for start, inner in carried if kind(node) == "Loop" else ():
            half.update([inner] if start in half and self._fits(inner) else ())
        for body in bodies:
            self._forward(body)
        for at, value in enumerate(node.outputs):
            if kind(node) == "If":
                is_half = any(body.outputs[at] in half for body in bodies) and self._fits(value)
                is_half = is_half and value not in self._growing
                is_half = self._is_cache(value) or (is_half and not value.is_graph_output())
            else:
                is_carried = at < len(node.inputs) - 2
                ends = bodies[0].inputs[at + 2 :] if is_carried else bodies[0].outputs[at + 1 :]
                is_half = kind(node) == "Loop" and ends[0] in half
            half.update([value] if is_half and self._facts.dtype(value) == FLOAT else ())

    def _backward(self) -> None:
        """Cast before nodes that only copy, where every reader wants float16 anyway."""
        for node in reversed(self._nodes):
            is_open = node not in self._choice.half_nodes and node not in self._choice.kept
            outputs = convertible_outputs(node, self._facts)
            if not (
                kind(node) in operators.COPYING
                and is_open
                and outputs
                and convertible_inputs(node, self._facts)
            ):
                continue
            if all(map(self._is_wanted, outputs)) and not self._objection(node):
                self._decide(node, None)

    def _narrow_quantised_weights(self) -> None:
        for node in (each for each in self._nodes if kind(each) == "DequantizeLinear"):
            is_able = takes_float16_scales(node, self._facts, self._magnitudes)
            if is_able and self._is_wanted(node.outputs[0]):
                self._decide(node, None)

    def _is_wanted(self, value: ir.Value) -> bool:
        uses = [use for use in value.uses() if kind(use.node) not in INDIFFERENT]
        is_wanted = all(
            node in self._choice.half_nodes
            and role_of(node, index) not in record_of(node).float32_roles
            for node, index in uses
        )
        is_mask = any(tuple(use) in self._choice.masks for use in uses)
        return is_wanted and not is_mask and (self._is_cache(value) or not value.is_graph_output())

    def _decide(self, node: ir.Node, objection: KeptWide | None) -> None:
        if objection is None:
            self._choice.half_nodes.add(node)
            self._choice.half_values.update(convertible_outputs(node, self._facts))
        else:
            self._choice.kept[node] = objection
            # onnxruntime fuses a norm to a node that does not load, unless its weights have the
            # type of its input. So float16 goes on right after the division.
            self._widened.update(node.outputs if objection.reason == NORMS_REASON else ())

    def _kept(self, node: ir.Node, reason: str, value: ir.Value | None = None) -> KeptWide:
        magnitude = self._magnitudes.of(value) if value else None
        return KeptWide(name_of(node), reason, None if magnitude == math.inf else magnitude)

    def _objection(self, node: ir.Node) -> KeptWide | None:
        if node in self._meanings:
            return self._kept(node, self._meanings[node])
        if self._backend.objection(kind(node), HALF.dtype, self._facts.opset):
            return self._kept(node, _NO_KERNEL)
        if record_of(node).needs_float32:
            return self._kept(node, _DELICATE)
        if self._sums_narrowly and self._sums_too_much(node):
            return self._kept(node, _NARROW_SUMS)
        if any(self._facts.dtype(value) is None for value in queries.operands(node)):
            return self._kept(node, _UNTYPED)
        inputs = convertible_inputs(node, self._facts)
        values = [value for index, value in inputs if (node, index) not in self._choice.masks]
        for value in (*filter(is_used, convertible_outputs(node, self._facts)), *values):
            if self._magnitudes.of(value) is None:
                return self._kept(node, _UNREACHED)
            if self._magnitudes.is_too_large(value):
                return self._kept(node, _TOO_LARGE, value)
            if self._magnitudes.is_too_small(value) and not _only_shifts(node, value):
                return self._kept(node, _TOO_SMALL, value)
        return self._objection_inside(node)

    def _objection_inside(self, node: ir.Node) -> KeptWide | None:
        if (magnitudes := self._magnitudes.inside(node)) is None:
            return self._kept(node, _UNSEEN)
        for magnitude in magnitudes:
            if not magnitude <= LARGEST / MARGIN:
                return KeptWide(
                    name_of(node), _TOO_LARGE, magnitude if magnitude < math.inf else None
                )
            if 0 < magnitude < SMALLEST:
                return KeptWide(name_of(node), _TOO_SMALL, magnitude)
        return None

    def _sums_too_much(self, node: ir.Node) -> bool:
        """No trial tells how a sum fares whose length varies."""
        if kind(node) not in SUMMING:
            return kind(node) in _AVERAGING
        terms = terms_of(node, self._facts)
        return terms is None or terms > self._longest_sum


def _fuses(block: Block, analyses: Analyses) -> bool:
    """Whether it would, once it is in float16."""
    try:
        dispatch(block, analyses, mask_readers=1)
    except (Refusal, UnprovenError):
        return False
    return not has_too_many_keys(block, HALF, analyses.backend.device)


def _only_shifts(node: ir.Node, value: ir.Value) -> bool:
    """A tiny summand may lose its digits: what counts is the sum, which is judged by itself."""
    is_summand = kind(node) in ("Add", "Sub") and value in node.inputs
    return is_summand or value in inputs_with_role(node, "bias", "projection_bias")
