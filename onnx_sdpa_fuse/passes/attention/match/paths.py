"""The nodes between a Softmax and the two products around it, found without judging them."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.facts.layouts import MOST_STEPS
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, label, operands, produced_by, readers
from onnx_sdpa_fuse.graph.traits import CONTRACTIONS, REARRANGING
from onnx_sdpa_fuse.passes.attention.block import NotAttention
from onnx_sdpa_fuse.passes.attention.match.surroundings import follows_product
from onnx_sdpa_fuse.passes.base import Refusal

_MOST_PRODUCTS = 6
_ANY = slice(None)
_FIRST = slice(1)
# For each operator that scores or weights can pass through, the inputs that may carry them.
CARRIERS = {
    **dict.fromkeys((*REARRANGING, "Cast", "CastLike", "Dropout", "Tanh", "Clip"), _FIRST),
    **dict.fromkeys(("Div", "Neg", "Slice"), _FIRST),
    **dict.fromkeys(("Add", "Sub", "Sum", "Mul", "Max", "Concat"), _ANY),
    "Where": slice(1, 3),
}


class Link(NamedTuple):
    """A node on the path, and the input through which the path enters it."""

    node: ir.Node
    source: ir.Value

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def others(self) -> list[ir.Value]:
        values = operands(self.node)
        values.remove(self.source)
        return values


def paths_from_products(softmax: ir.Node, facts: Facts) -> Iterator[list[Link]]:
    """Each path from a product to `softmax`, which it includes; the shortest first."""
    first = Link(softmax, operands(softmax)[0])
    pending, seen = [[first]], {first.source}
    stops: list[ir.Node] = []
    found = 0
    for path in pending:
        node = path[0].source.producer()
        if node is None or node.graph is not softmax.graph or path[0].source is not node.outputs[0]:
            continue
        if kind(node) in CONTRACTIONS:
            found += 1
            yield path
        elif kind(node) in CARRIERS and len(seen) < 4 * MOST_STEPS and len(path) < MOST_STEPS:
            for value in operands(node)[CARRIERS[kind(node)]]:
                if value not in seen and value not in facts.fixed:
                    seen.add(value)
                    pending.append([Link(node, value), *path])
        else:
            stops.append(node)
        if found == _MOST_PRODUCTS:
            return
    if not found:
        raise _no_product(softmax, stops, facts)


def _no_product(softmax: ir.Node, stops: list[ir.Node], facts: Facts) -> Refusal:
    for stop in stops:
        if kind(stop) in CARRIERS:
            return Refusal(stop, f"More than {MOST_STEPS} steps lead up to the Softmax.")
        if follows_product(stop, facts):
            return Refusal(stop, f"{label(stop)} changes the scores in a way no kernel offers.")
    return NotAttention(
        stops[0] if stops else softmax,
        "Its input is not a product of queries and keys, so this is not attention.",
    )


def paths_to_products(softmax: ir.Node) -> list[list[Link]]:
    """Each path from `softmax`, which it excludes, into a product that it ends with."""
    pending: list[list[Link]] = [[Link(softmax, softmax.outputs[0])]]
    found: list[list[Link]] = []
    seen: set[ir.Node] = set()
    stops: list[ir.Node] = []
    for path in pending:
        value = path[-1].result
        for node in readers(value):
            if node in seen or node.graph is not softmax.graph:
                continue
            seen.add(node)
            is_carried = value in operands(node)[CARRIERS.get(kind(node), slice(0))]
            if kind(node) in CONTRACTIONS:
                found.append([*path[1:], Link(node, value)])
            elif is_carried and len(seen) < MOST_STEPS:
                pending.append([*path, Link(node, value)])
            elif kind(node) != "IsNaN":
                stops.append(node)
    if not found:
        raise NotAttention(
            stops[0] if stops else softmax, "Its weights do not go on to multiply any values."
        )
    return found


def check_private(links: list[Link], siblings: list[Link]) -> None:
    """Refuse if anything else needs a value on the path than it, its `siblings` and helpers."""
    on_path = {link.node for link in (*links, *siblings)}
    what = "scores"
    for link in links:
        if link.source.is_graph_output():
            raise Refusal(
                link.node,
                f"The {what} are the output '{link.source.name}', and fast kernels never form"
                " them. Export without attention outputs.",
            )
        for reader in readers(link.source):
            if reader not in on_path and not any(
                _is_helper(reader, each) for each in (link, *siblings)
            ):
                raise Refusal(
                    reader,
                    f"{label(reader)} also reads the {what}, and fast kernels never form them.",
                )
        extra = [
            value for value in link.node.outputs[1:] if value.uses() or value.is_graph_output()
        ]
        if extra:
            raise Refusal(link.node, f"The second output of {label(link.node)} is in use.")
        what = "weights" if kind(link.node) == "Softmax" else what
    inner = {link.source for link in links}
    for link in links:
        if inner.intersection(link.others):
            raise Refusal(link.node, f"{label(link.node)} combines the scores with themselves.")


def _is_helper(node: ir.Node, link: Link) -> bool:
    """IsNaN for a Where and ReduceMax for a Sub; the rules of those two check the rest."""
    if kind(node) == "IsNaN":
        fits = kind(link.node) == "Where" and list(link.node.inputs[::2]) == [
            *node.outputs,
            link.source,
        ]
    else:
        fits = kind(node) == "ReduceMax" and kind(link.node) == "Sub"
        fits = fits and link.node.inputs[0] is link.source
    result = node.outputs[0]
    return fits and list(result.consumers()) == [link.node] and not result.is_graph_output()


def helper_of(link: Link, helper: str) -> ir.Node | None:
    """The `helper` node that feeds `link` from the same value as the path does."""
    for value in link.others:
        node = produced_by(value, helper)
        if node is not None and operands(node)[0] is link.source:
            return node
    return None
