"""A mixture of experts, in any spelling, becomes one node that reads each matrix once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import LeftLayerError, UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.computed import will_be_stored
from onnx_sdpa_fuse.graph.queries import name_of
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.passes.layers.experts import dense, gathered, grouped, looped
from onnx_sdpa_fuse.passes.layers.experts.choices import are_distinct, is_never_negative
from onnx_sdpa_fuse.passes.layers.experts.emit import emit_mixture
from onnx_sdpa_fuse.passes.layers.experts.mixtures import OPERATORS, Coding, Mixture
from onnx_sdpa_fuse.passes.layers.experts.rows import origin
from onnx_sdpa_fuse.passes.layers.experts.unknown import routers_without_a_rule
from onnx_sdpa_fuse.report.data import LeftLayer, Rewrite
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site, rule_pass
from onnx_sdpa_fuse.symbolic.views import base_value

TITLE = "mixture of experts"
_Reader: TypeAlias = Callable[[ir.Node, Facts], Mixture | None]
_SPELLINGS: tuple[tuple[tuple[str, ...], _Reader], ...] = (
    (("ReduceSum",), gathered.mixture_at),
    (("ReduceSum",), grouped.mixture_at),
    (("ReduceSum",), dense.mixture_at),
    (looped.ENDS, looped.mixture_at),
)
# CUDA's kernels load rows in groups of this many elements, and at least two groups.
_ALIGNMENT = 8
# With quantised weights, they load tiles of this many, and need blocks of at least half a tile.
_TILE = 64
_ADDING_SCATTER = 16  # The opset from which ScatterElements can add.


def _match(site: Site, mixture: Mixture) -> Match:
    facts, routing = site.facts, mixture.routing
    coding, dtype = _coding(mixture), _type_of(mixture, facts)
    operator = operators.MOE if coding is None else operators.QUANTISED_MOE
    _check_router(site, mixture)
    _check_device(site, operator, dtype)
    _check_sizes(site, mixture, coding)

    def emit(builder: Builder) -> list[ir.Value]:
        rows = emit_mixture(builder, mixture, dtype, facts)
        shape = routing.tokens, mixture.networks[0].width
        shaped = builder.reshape(rows, shape, facts.shape(site.result))
        wanted = facts.dtype(site.result) or dtype
        return [shaped if wanted == dtype else builder.cast(shaped, wanted)]

    opset = 1 if are_distinct(routing, facts) else _ADDING_SCATTER
    return Match(TITLE, operator, [site.result], emit, mixture.absorbed, opset, dtype=dtype)


def _coding(mixture: Mixture) -> Coding | None:
    """Return how all weights are quantised, once it is sure that the experts are alike."""
    networks = mixture.networks
    if len({(each.activation, each.width, each.second.inputs) for each in networks}) != 1:
        raise UnprovenError("its experts differ in their widths or activations")
    stacks = (stack for each in networks for layer in each.layers for stack in layer.stacks)
    coding, *others = {stack.coding for stack in stacks}
    if others:
        raise UnprovenError("its layers are not all quantised alike")
    return coding


def _type_of(mixture: Mixture, facts: Facts) -> ir.DataType:
    """Where the range of one layer calls for float32, the whole node has that."""
    types = set()
    for network in mixture.networks:
        inner = origin(network.second.source, facts)
        types |= {facts.dtype(inner), *(facts.dtype(layer.result) for layer in network.layers)}
    return (types.pop() if len(types) == 1 else None) or FLOAT


def _check_router(site: Site, mixture: Mixture) -> None:
    routing, facts = mixture.routing, site.facts
    if not (mixture.weighs_tokens or is_never_negative(routing.weights, facts)):
        raise UnprovenError("its router may give a negative weight")
    if routing.chosen > routing.experts:
        raise UnprovenError("a token chooses more experts than there are")
    if not (are_distinct(routing, facts) or site.allows_opset(_ADDING_SCATTER)):
        raise UnprovenError(f"a token may choose one expert twice, before opset {_ADDING_SCATTER}")


def _check_device(site: Site, operator: str, dtype: ir.DataType) -> None:
    backend = site.analyses.backend
    if problem := site.objection(operator, dtype) or backend.drawback(operator, dtype):
        raise UnprovenError(f"{operator.rpartition('.')[2]} cannot serve: {problem}")
    if (newer := backend.device.needs_newer.get(operator)) and not site.analyses.options.fast:
        raise UnprovenError(f"its operator needs {newer}, which only --fast may assume")


def _check_sizes(site: Site, mixture: Mixture, coding: Coding | None) -> None:
    network = mixture.networks[0]
    if site.analyses.backend.device.chooses_kernels:
        _check_fits_cuda((network.width, network.second.inputs), coding)
    codes = base_value(network.second.stacks[0].tensors[0])
    if coding and coding.unpacked and not will_be_stored(codes, site.analyses.model):
        raise UnprovenError("its quantised weights are not at hand")


def _check_fits_cuda(widths: tuple[int, int], coding: Coding | None) -> None:
    if any(each % _ALIGNMENT or each < 2 * _ALIGNMENT for each in widths):
        raise UnprovenError(f"its widths are no multiples of {_ALIGNMENT} from {2 * _ALIGNMENT} on")
    if coding is None:
        return
    if any(each % _TILE for each in widths) or (coding.block or _TILE) < _TILE // 2:
        raise UnprovenError(f"it needs widths in multiples of {_TILE}, and blocks of {_TILE // 2}")
    block = coding.block
    fills_bytes = block and not any(each // block * coding.bits % 8 for each in widths)
    if coding.has_zero_points and not fills_bytes:
        raise UnprovenError("CUDA's QMoE is right only with whole bytes of zero points for blocks")


def _fused_or_reported(read: _Reader, site: Site) -> Match | None:
    try:
        mixture = read(site.node, site.facts)
        return None if mixture is None else _match(site, mixture)
    except UnprovenError as error:
        raise LeftLayerError(error.reason) from error


def _fused_if_in_floats(read: _Reader, site: Site) -> Match | None:
    """What stays is tried again after the conversion, and reported then."""
    try:
        match = _fused_or_reported(read, site)
    except LeftLayerError:
        return None
    return match if match and match.operator == operators.MOE else None


def _rules(find: Callable[[_Reader, Site], Match | None]) -> list[Rule]:
    return [
        Rule(TITLE, ends, functools.partial(find, read), emits=OPERATORS)
        for ends, read in _SPELLINGS
    ]


# QMoE waits for its final type, as CUDA has none in float32.
BEFORE_CONVERSION = _rules(_fused_if_in_floats)


def fuse_experts(analyses: Analyses) -> Proposal:
    """Fuse every mixture that can be, and report each of the others."""
    proposal = rule_pass(_rules(_fused_or_reported))(analyses)
    seen = {each.name for each in proposal.findings if isinstance(each, Rewrite | LeftLayer)}
    reason = "its experts are computed or summed in a way that is not understood."
    names = map(name_of, routers_without_a_rule(analyses, seen))
    unknown = [LeftLayer(TITLE, name, name, reason) for name in names]
    return dataclasses.replace(proposal, findings=[*proposal.findings, *unknown])
