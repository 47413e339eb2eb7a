"""The Pad that rounds an image up to whole windows. On CUDA it is slow, even when it is idle."""

import onnx_ir as ir

from onnx_sdpa_fuse.facts.idle import idle_source
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import attribute, operand, optional_input
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site, bypass
from onnx_sdpa_fuse.symbolic import sizes

_TITLE = "window padding"


def window_padding(site: Site) -> Match | None:
    facts, source, dtype = site.facts, operand(site.node), site.facts.dtype(site.result)
    if idle_source(site.node, facts) is source:
        return bypass(_TITLE, site.result, source)
    amounts, shape = facts.sizes(operand(site.node, 1)), facts.shape(source)
    fill = optional_input(site.node, 2)
    is_zeros = attribute(site.node, "mode", "constant") == "constant" and (
        fill is None or facts.number(fill) == 0
    )
    before, after = amounts[: len(shape)], amounts[len(shape) :]
    only_appends = not any(before) and all(sizes.at_most(0, each) for each in after)
    if not (is_zeros and only_appends and dtype) or optional_input(site.node, 3):
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        view = facts.view(source)
        for axis, count in enumerate(after):
            view = builder.padded(view, axis, count, dtype)
        return [builder.view(view)]

    return Match(_TITLE, "Concat", [site.result], emit)


RULE = Rule(_TITLE, ("Pad",), window_padding)
