"""Every spelling of a matrix product, read as labelled axes in the manner of Einsum."""

from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, inputs_with_role, kind, label, operands
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

# Labels for broadcast axes, which no Einsum equation can use for itself.
_BATCH_LABELS = "".join(map(chr, range(0x3B1, 0x3CA)))


@dataclass(frozen=True)
class Contraction:
    node: ir.Node
    operands: tuple[ir.Value, ir.Value]
    labels: tuple[str, str]
    result: str
    factor: float = 1.0

    @property
    def summed(self) -> str:
        return "".join(each for each in self.labels[0] if each not in self.result)


def batch_labels(count: int) -> str:
    return _BATCH_LABELS[:count][::-1]


def contraction(node: ir.Node, facts: Facts) -> Contraction:
    first, second, *others = [*operands(node), None]
    if first is None or second is None or (kind(node) == "Einsum" and others != [None]):
        raise UnprovenError(f"{label(node)} does not multiply two tensors")
    ranks = len(facts.shape(first)), len(facts.shape(second))
    if max(ranks) > len(_BATCH_LABELS):
        raise UnprovenError(f"{label(node)} has too many axes")
    if kind(node) == "Einsum":
        return Contraction(node, (first, second), *_read_equation(node, ranks))
    if min(ranks) < 2 or attribute(node, "transBatchA") or attribute(node, "transBatchB"):
        raise UnprovenError(f"{label(node)} is no plain product of matrices")
    left = batch_labels(ranks[0] - 2) + ("km" if attribute(node, "transA") else "mk")
    right = batch_labels(ranks[1] - 2) + ("nk" if attribute(node, "transB") else "kn")
    result = batch_labels(max(ranks) - 2) + "mn"
    return Contraction(node, (first, second), (left, right), result, attribute(node, "alpha", 1.0))


def summed_size(node: ir.Node, facts: Facts) -> Size | None:
    """Return how many terms each element of a product sums; None if that is not known."""
    if kind(node) not in operators.CONTRACTIONS or not all(map(facts.has_shape, operands(node))):
        return None
    if kind(node) == "MatMul":  # Also one of vectors.
        first, second = map(facts.shape, operands(node))
        candidates = (*first[-1:], *second[-2:][:1])
        return next(
            (each for each in candidates if isinstance(each, int)), first[-1] if first else 1
        )
    try:
        product = contraction(node, facts)
    except UnprovenError:
        return None
    extent = dict(zip(product.labels[0], facts.shape(product.operands[0]), strict=True))
    return sizes.product(extent[each] for each in product.summed)


def has_stored_operand(product: ir.Node, facts: Facts) -> bool:
    return not facts.constants.isdisjoint(inputs_with_role(product, "data", "weights")[:2])


def _read_equation(node: ir.Node, ranks: tuple[int, int]) -> tuple[tuple[str, str], str]:
    inputs, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    spelled = inputs.split(",")
    if len(spelled) != 2:
        raise UnprovenError(f"the equation of {label(node)} does not fit its inputs")
    hidden = [
        rank - len(each.replace("...", "")) for rank, each in zip(ranks, spelled, strict=True)
    ]
    left, right = (
        each.replace("...", batch_labels(count))
        for each, count in zip(spelled, hidden, strict=True)
    )
    if not arrow:
        result = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    result = result.replace("...", batch_labels(max(hidden)))
    if (len(left), len(right)) != ranks or not set(result) <= set(left + right):
        raise UnprovenError(f"the equation of {label(node)} does not fit its inputs")
    repeats = any(len(set(labels)) < len(labels) for labels in (left, right, result))
    if repeats or not set(left) ^ set(right) <= set(result):
        raise UnprovenError(f"{label(node)} takes a diagonal or a sum besides its product")
    return (left, right), result
