"""The modulation of a diffusion transformer, as the gain and the shift of its LayerNorm.

LayerNorm(x) * scale + shift, where each row of the batch has its own scale and shift
"""

import onnx_ir as ir

from onnx_sdpa_fuse.backends.releases import GAIN_BY_ROW
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    is_private,
    is_used,
    operand,
    operands,
    optional_input,
    produced_by,
)
from onnx_sdpa_fuse.graph.tensors import stored_array
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site

_TITLE = "norm with its modulation"


def _split(node: ir.Node | None, operator: str) -> tuple[ir.Node, ir.Value] | None:
    """Return the node of `operator` that gives one input of `node` alone, and the other input."""
    pair = operands(node) if node else []
    for value, other in zip(pair, reversed(pair), strict=True):
        if (earlier := produced_by(value, operator)) and is_private(value) and value is not other:
            return earlier, other
    return None


def _modulated(site: Site) -> Match | None:
    facts, backend = site.facts, site.analyses.backend
    shifted = _split(site.node, "Mul")
    scaled = _split(shifted[0], "LayerNormalization") if shifted else None
    if shifted is None or scaled is None:
        return None
    # Without padding, the batch becomes one row, which cannot have a gain for each of its parts.
    if not (backend.is_onnxruntime and backend.has_feature(GAIN_BY_ROW)) or (
        site.analyses.options.skip_padding
    ):
        return None
    (product, shift), (norm, scale) = shifted, scaled
    _check_fits_the_operator(norm, scale, shift, facts)
    stored = stored_array(operand(norm, 1), READING_LIMIT)
    is_plain = stored is not None and bool((stored == 1).all())

    def emit(builder: Builder) -> list[ir.Value]:
        gain = scale if is_plain else builder.op("Mul", scale, operand(norm, 1))
        offset = shift
        if (own := optional_input(norm, 2)) is not None:
            offset = builder.op("Add", builder.op("Mul", scale, own), shift)
        settings = {"axis": -1, "epsilon": attribute(norm, "epsilon", 1e-5)}
        return [builder.op("LayerNormalization", operand(norm), gain, offset, **settings)]

    absorbed = [norm.outputs[0], product.outputs[0]]
    return Match(_TITLE, "LayerNormalization", [site.result], emit, absorbed)


def _check_fits_the_operator(norm: ir.Node, scale: ir.Value, shift: ir.Value, facts: Facts) -> None:
    shape = facts.shape(operand(norm))
    if len(shape) != 3 or facts.axis(norm, -1) != 2 or any(map(is_used, norm.outputs[1:])):
        raise UnprovenError("it is no plain norm of tokens")
    if any(facts.rank(each) != 1 for each in operands(norm)[1:]):
        raise UnprovenError("its gain is no vector")
    if len({facts.dtype(each) for each in (*operands(norm), scale, shift)}) > 1:
        raise UnprovenError("its inputs differ in type")
    batch, _, width = shape
    rows = ((batch, 1, width), (1, 1, width))
    if facts.shape(scale) != facts.shape(shift) or facts.shape(scale) not in rows:
        raise UnprovenError("scale and shift are not proven to be one vector for each row")


RULES = [Rule(_TITLE, ("Add",), _modulated, emits=("LayerNormalization",))]
