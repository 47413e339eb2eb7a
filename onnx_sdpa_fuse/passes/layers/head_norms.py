"""A norm of each head before the Transpose that puts the heads first, as Gemma 3 has it after.

    RMSNormalization(Transpose(x))   becomes   Transpose(RMSNormalization(x))

Rotary embeddings and attention read tokens first, so the Transpose then goes.
"""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    is_private,
    is_used,
    kind,
    operand,
    operands,
    permutation,
    produced_by,
    settings_of,
)
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site

_HEADS_FIRST = [0, 2, 1, 3]


def _norm_after_transpose(site: Site) -> Match | None:
    facts, norm = site.facts, site.node
    moved, *weights = operands(norm)
    transpose = produced_by(moved, "Transpose")
    if transpose is None or not is_private(moved) or any(map(is_used, norm.outputs[1:])):
        return None
    if permutation(transpose, facts.rank(moved)) != _HEADS_FIRST or facts.axis(norm, -1) != 3:
        return None
    if any(facts.rank(each) > 1 for each in weights):
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        normed = builder.call(kind(norm), operand(transpose), *weights, **settings_of(norm))
        return [builder.op("Transpose", normed, perm=_HEADS_FIRST)]

    return Match("", "", [site.result], emit, [moved])


RULE = Rule("", operators.NORMS, _norm_after_transpose, emits=operators.NORMS)
