"""Arithmetic on shapes, folded where it is constant and otherwise computed once."""

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.earlier_runs import is_fence
from onnx_sdpa_fuse.graph.placement import reads_on_host
from onnx_sdpa_fuse.graph.queries import is_new, kind, operand, operands
from onnx_sdpa_fuse.graph.tensors import INT64, stored_tensor
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Polynomial

_TITLE = "shape computation"


def _rests_on_known_sizes(value: ir.Value, facts: Facts) -> bool:
    """The sizes of a tensor of unknown rank are only presumed to be above 0."""

    def small_inputs(each: ir.Value) -> list[ir.Value]:
        node = each.producer()
        inputs = operands(node) if node and kind(node) != "Shape" else []
        return [v for v in inputs if facts.raw(v).data is not None]

    return all(map(facts.is_size, walk([value], small_inputs)))


def _constant_reshape(site: Site) -> Match | None:
    """A Reshape whose shape can be spelled with 0 and -1 needs no arithmetic."""
    facts, source = site.facts, operand(site.node)
    old, new, wanted = facts.shape(source), facts.shape(site.result), operand(site.node, 1)
    varying = [s for at, s in enumerate(new) if not isinstance(s, int) and old[at : at + 1] != (s,)]
    is_computed = stored_tensor(wanted) is None and facts.is_size(wanted)
    if is_new(site.node) or is_fence(site.node):
        return None
    if not is_computed or len(varying) > 1 or not all(sizes.at_most(1, size) for size in new):
        return None
    return Match(_TITLE, "", [site.result], lambda builder: [builder.reshape(source, old, new)])


def _size(site: Site) -> Match | None:
    """The last node of a computation on sizes, whose result some other kind of node reads."""
    facts, value = site.facts, site.result
    if len(site.node.outputs) > 1 or kind(site.node) == "Constant" or not facts.is_size(value):
        return None
    if not _is_read_by_tensor_work(value, facts) or is_new(site.node):
        return None
    if any(map(is_fence, value.consumers())):
        return None
    if not _rests_on_known_sizes(value, facts):
        return None
    data, dtype = facts.data(value), facts.dtype(value)
    assert dtype is not None
    if not any(isinstance(each, Polynomial) for each in data.flat):
        return Match(_TITLE, "", [value], lambda builder: [builder.constant(data, dtype)])
    # A node on the device that takes a size as data gets it from a Range, with no copy.
    uses = [
        use for use in value.uses() if not (reads_on_host(*use) or _only_sizes(use.node, facts))
    ]

    def emit(builder: Builder) -> list[ir.Value]:
        return [typed(builder, builder.shape(tuple(data.flat)))]

    def typed(builder: Builder, vector: ir.Value) -> ir.Value:
        shaped = builder.reshape(vector, (data.size,), data.shape)
        return shaped if dtype == INT64 else builder.cast(shaped, dtype)

    def for_device(builder: Builder) -> ir.Value:
        return typed(builder, builder.on_device(data.item()))

    inputs = {(node, index): for_device for node, index in uses if data.size == 1}
    return Match(_TITLE, "", [value], emit, inputs=inputs)


def _only_sizes(node: ir.Node, facts: Facts) -> bool:
    return all(facts.is_size(value) for value in node.outputs)


def _is_read_by_tensor_work(value: ir.Value, facts: Facts) -> bool:
    return not all(_only_sizes(node, facts) for node in value.consumers())


RULES = [Rule("", ("Reshape",), _constant_reshape), Rule("", None, _size)]
