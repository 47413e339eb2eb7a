"""The lengths for which an exporter has unrolled a loop over chunks of tokens.

Such a model pads its tokens to whole chunks, and picks each chunk by its number. On more tokens it
need not fail, but it leaves the later ones out, and is then nothing to compare with.
"""

import itertools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import data_results, kind, operand, operands
from onnx_sdpa_fuse.symbolic.sizes import Size


def unrolled_lengths(nodes: Sequence[ir.Node], facts: Facts) -> range | None:
    known = [
        node
        for node in nodes
        if kind(node) in ("Pad", "Gather") and all(map(facts.has_shape, operands(node)))
    ]
    for count, chunk in (each for node in known for each in _chunks_of(node, facts)):
        picks = [
            facts.number(operand(node, 1))
            for node in known
            if kind(node) == "Gather" and facts.shape(operand(node))[facts.axis(node)] == count
        ]
        numbers = [int(each) for each in picks if each is not None]
        if numbers and min(numbers) == 0:
            return range(max(numbers) * chunk + 1, (max(numbers) + 1) * chunk + 1)
    return None


def _chunks_of(pad: ir.Node, facts: Facts) -> Iterator[tuple[Size, int]]:
    """Yield the number and the length of the chunks in which padded decays are summed."""
    for chunks in data_results(pad.outputs[0], ["Reshape"]) if kind(pad) == "Pad" else ():
        if facts.has_shape(chunks) and data_results(chunks, ["CumSum"]):
            for count, length in itertools.pairwise(facts.shape(chunks)[1:]):
                if isinstance(length, int) and not isinstance(count, int):
                    yield count, length
