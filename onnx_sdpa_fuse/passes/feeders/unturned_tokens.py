"""A rotary embedding that leaves out the first or last tokens, such as a class token.

Concat(x[:n], rotated(x[n:]))   becomes   rotated(x), with an angle of 0 for the first n
"""

import dataclasses
import itertools

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.shape_rules import cut_start
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import operand, operands, produced_by
from onnx_sdpa_fuse.passes.feeders.rotations import Rotation, rotation_behind
from onnx_sdpa_fuse.rewriting.rules import Site
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View, merged

_TOKENS = 2  # Their axis in an operand of attention.


def rotation_of_some_tokens(view: View, site: Site) -> Rotation | None:
    """Return None unless `view` joins tokens, of which just one run is rotated."""
    facts = site.facts
    concat = produced_by(view.base, "Concat") if isinstance(view.base, ir.Value) else None
    order = _axis_order(view) if concat else None
    if concat is None or order is None or order[_TOKENS] != facts.axis(concat):
        return None
    parts, axis = operands(concat), order[_TOKENS]
    computed = [at for at, part in enumerate(parts) if not produced_by(part, "Split", "Slice")]
    if len(parts) == 1 or len(computed) != 1:
        return None
    (place,) = computed
    rotation = rotation_behind(facts.view(parts[place]).transpose(order), site)
    if rotation is None:
        return None
    cuts = [*parts[:place], rotation.passed[-1], *parts[place + 1 :]]
    whole = _cut_apart(cuts, axis, facts)
    is_rejoined = facts.shape(whole) == view.base_shape
    if not is_rejoined or list(map(facts.shape, cuts)) != list(map(facts.shape, parts)):
        raise UnprovenError("the tokens that it skips are not joined as they were cut")
    traced, lengths = trace(whole, facts, cuts="useful"), [facts.shape(e)[axis] for e in parts]
    return dataclasses.replace(
        rotation,
        view=view,
        source=view.apply(traced.view),
        dtype=traced.dtype,
        unturned=(sum(lengths[:place]), sum(lengths[place + 1 :])),
        passed=(*traced.passed, *cuts, parts[place]),
    )


def _axis_order(view: View) -> tuple[int, ...] | None:
    """Return the permutation of its base that `view` is, if it is one."""
    stored, wanted = View.of(None, view.base_shape), list(map(merged, view.axes))
    if len(stored.axes) != len(wanted):
        return None
    orders = itertools.permutations(range(len(wanted)))
    return next((each for each in orders if list(stored.transpose(each).axes) == wanted), None)


def _cut_apart(cuts: list[ir.Value], axis: int, facts: Facts) -> ir.Value:
    """Return the tensor that starts with `cuts`, one after the other along `axis`."""
    wholes: set[ir.Value] = set()
    end: Size = 0
    for cut in cuts:
        node = produced_by(cut, "Split", "Slice")
        if node is None or cut_start(cut, facts) != (axis, end):
            raise UnprovenError("its tokens are not cut from one run, in order")
        wholes.add(facts.original(operand(node)))
        end += facts.shape(cut)[axis]
    if len(wholes) != 1:
        raise UnprovenError("the tokens that it skips come from another tensor")
    return wholes.pop()
