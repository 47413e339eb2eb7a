"""The nodes between a Softmax and the two products around it, found without judging them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import NotAttention
from onnx_sdpa_fuse.attention.match.surroundings import follows_product
from onnx_sdpa_fuse.facts.layouts import MOST_STEPS
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import kind, label, operand, operands, produced_by, readers
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.operators import CONTRACTIONS, REARRANGING

_MOST_PRODUCTS = 6
_ANY = slice(None)
_FIRST = slice(1)
# For each operator that scores or weights can pass through, the inputs that may carry them.
PATH_INPUTS = {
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
    """Yield each path from a product to `softmax`, which it includes; the shortest first."""
    start = operands(softmax)[0]
    paths = {start: [Link(softmax, start)]}  # From each value that the search has reached.
    stops: list[ir.Node] = []

    def source_node(value: ir.Value) -> ir.Node | None:
        node = value.producer()
        is_followed = node and node.graph is softmax.graph and value is node.outputs[0]
        return node if is_followed else None

    def earlier(value: ir.Value) -> Iterator[ir.Value]:
        node = source_node(value)
        if node is None or kind(node) in CONTRACTIONS:
            return
        is_short = len(paths) < 4 * MOST_STEPS and len(paths[value]) < MOST_STEPS
        if kind(node) not in PATH_INPUTS or not is_short:
            stops.append(node)
            return
        for each in operands(node)[PATH_INPUTS[kind(node)]]:
            if each not in facts.constants:
                paths.setdefault(each, [Link(node, each), *paths[value]])
                yield each

    ends = (value for value in walk([start], earlier) if kind(source_node(value)) in CONTRACTIONS)
    found = [paths[value] for value in itertools.islice(ends, _MOST_PRODUCTS)]
    if not found:
        raise _no_product(softmax, stops, facts)
    yield from found


def _no_product(softmax: ir.Node, stops: list[ir.Node], facts: Facts) -> Refusal:
    for stop in stops:
        if kind(stop) in PATH_INPUTS:
            return Refusal(stop, f"More than {MOST_STEPS} steps lead up to the Softmax.")
        if follows_product(stop, facts) and kind(stop) == "DequantizeLinear":
            return Refusal(stop, f"Its scores are quantised, by {label(stop)}. Fuse first.")
        if follows_product(stop, facts):
            return Refusal(stop, f"{label(stop)} changes the scores in a way no kernel offers.")
    return NotAttention(
        stops[0] if stops else softmax,
        "Its input is not a product of queries and keys, so this is not attention.",
    )


def paths_to_products(softmax: ir.Node) -> list[list[Link]]:
    """Return each path from `softmax`, which it excludes, into a product that it ends with."""
    paths: dict[ir.Node, list[Link]] = {softmax: []}  # To each node that the search has reached.
    stops: list[ir.Node] = []

    def later(node: ir.Node) -> Iterator[ir.Node]:
        weights = node.outputs[0]
        for reader in [] if kind(node) in CONTRACTIONS else readers(weights):
            if reader.graph is not softmax.graph:
                continue
            is_passed = weights in operands(reader)[PATH_INPUTS.get(kind(reader), slice(0))]
            if kind(reader) in CONTRACTIONS or (is_passed and len(paths) < MOST_STEPS):
                paths.setdefault(reader, [*paths[node], Link(reader, weights)])
                yield reader
            elif kind(reader) != "IsNaN":
                stops.append(reader)

    found = [paths[node] for node in walk([softmax], later) if kind(node) in CONTRACTIONS]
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
        fits = kind(link.node) == "Where"
        fits = fits and (operand(link.node), operand(link.node, 2)) == (
            node.outputs[0],
            link.source,
        )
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
