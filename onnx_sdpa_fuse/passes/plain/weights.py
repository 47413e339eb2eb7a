"""Store the weights that other passes have cut, joined, transposed or scaled.

    MatMul(x, Concat(query_weights, key_weights))   becomes   MatMul(x, joined_weights)

Passes spell such a change with ordinary nodes. onnxruntime would fold those as it loads the model,
but a quantiser takes only a weight that is an initializer.
"""

import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.computed import (
    FIRST_FREE_INITIALIZERS,
    LARGEST_SETTING,
    computed_tensor,
    is_readable,
    is_weight,
)
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import graph_of, is_new, kind, operands, role_of
from onnx_sdpa_fuse.graph.tensors import stored_array, stored_tensor
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal

_FOLDED = (
    operators.COPYING
    | operators.BROADCASTING
    | operators.POINTWISE
    | operators.CONTRACTIONS
    | operators.REDUCTIONS
    | {"Pad"}
) - {"CastLike"}


class _Folded(NamedTuple):
    tensor: ir.TensorProtocol
    sources: frozenset[ir.Value]  # The stored weights that it is made from.
    recipe: Hashable  # Equal for equal computations, as in the two branches of a merged decoder.


def store_weights(analyses: Analyses) -> Proposal:
    if analyses.model.ir_version < FIRST_FREE_INITIALIZERS:
        return Proposal()
    nodes = _constant_nodes(analyses.model)
    ends = [value for node in nodes if is_new(node) for value in node.outputs]
    ends = [each for each in ends if not all(reader in nodes for reader in each.consumers())]
    folder = _Folder(analyses)
    chosen = {
        value: folded
        for value in ends
        if _sources(value) and (folded := folder.fold(value)) and _pays(value, folded, nodes)
    }
    emit = functools.partial(_emit, analyses.model, chosen) if chosen else None
    return Proposal(emit=emit, only_prepares=True)


def _constant_nodes(model: ir.Model) -> dict[ir.Node, None]:
    """Return, in their order, the nodes that can be computed from stored tensors alone."""
    nodes: dict[ir.Node, None] = {}

    def is_known(value: ir.Value) -> bool:
        tensor = stored_tensor(value)
        return value.producer() in nodes if tensor is None else is_readable(tensor)

    for graph, _ in queries.all_graphs(model.graph):
        for node in graph:
            is_standard = not node.domain and node.op_type in _FOLDED
            if is_standard and all(map(is_known, operands(node))):
                nodes[node] = None
    return nodes


def _sources(value: ir.Value) -> frozenset[ir.Value]:
    """Return the stored weights that `value` is made from."""

    def inputs(each: ir.Value) -> list[ir.Value]:
        node = each.producer()
        return operands(node) if node else []

    return frozenset(filter(is_weight, walk([value], inputs)))


class _Folder:
    def __init__(self, analyses: Analyses) -> None:
        self._analyses = analyses
        self.fold = functools.cache(self._fold)

    def _fold(self, value: ir.Value) -> _Folded | None:
        """Return None for a value whose shape or type is not known."""
        if (tensor := stored_tensor(value)) is not None:
            small = stored_array(value, LARGEST_SETTING)
            recipe = value if small is None else (tensor.dtype, small.shape, small.tobytes())
            return _Folded(tensor, _sources(value), recipe)
        node, facts = value.producer(), self._analyses.facts.get(graph_of(value))
        if node is None or facts is None or not facts.has_shape(value):
            return None
        dtype, shape = facts.dtype(value), [e for e in facts.shape(value) if isinstance(e, int)]
        inputs = {each: folded for each in operands(node) if (folded := self.fold(each))}
        if dtype is None or len(shape) < facts.rank(value) or inputs.keys() != set(operands(node)):
            return None
        tensors = {str(each.name): folded.tensor for each, folded in inputs.items()}
        recipes = tuple(each and inputs[each].recipe for each in node.inputs)
        settings = frozenset((name, repr(each.value)) for name, each in node.attributes.items())
        return _Folded(
            computed_tensor(value, tensors, dtype, shape, self._analyses.opset),
            _sources(value),
            (node.op_type, recipes, settings, len(node.outputs), value.index()),
        )


def _pays(value: ir.Value, folded: _Folded, nodes: dict[ir.Node, None]) -> bool:
    """The file should not grow, except by a matrix that a quantiser would otherwise miss."""
    stored = sum(tensor.nbytes for tensor in map(stored_tensor, folded.sources) if tensor)
    if value.is_graph_output():
        return False
    if folded.tensor.dtype.bitwidth < 8:  # No runtime cuts or joins such a tensor.
        return True
    if folded.tensor.nbytes >= 2 * stored:
        return False
    is_matrix = any(
        kind(node) in operators.MIXING and role_of(node, index) == "weights"
        for node, index in value.uses()
    )
    is_rearranged = kind(value.producer()) != "Cast"
    return (is_matrix and is_rearranged) or not any(
        _stays(source, nodes) for source in folded.sources
    )


def _stays(source: ir.Value, nodes: dict[ir.Node, None]) -> bool:
    """Whether a node that is not folded reads `source`, as it is or through original nodes."""

    def through_original_nodes(value: ir.Value) -> Iterator[ir.Value]:
        for node in value.consumers():
            if node in nodes and not is_new(node):
                yield from node.outputs

    values = walk([source], through_original_nodes)
    return any(reader not in nodes for value in values for reader in value.consumers())


def _emit(model: ir.Model, chosen: dict[ir.Value, _Folded], edit: Edit) -> None:
    depths = dict(queries.all_graphs(model.graph))
    stored: dict[Hashable, ir.Value] = {}
    for value, (tensor, sources, recipe) in chosen.items():
        home = max(map(graph_of, sources), key=depths.__getitem__)
        if (home, recipe) not in stored:
            tensor.name = edit.names("weights")
            stored[home, recipe] = ir.Value(name=tensor.name, const_value=tensor)
            home.register_initializer(stored[home, recipe])
        edit.replace(value, stored[home, recipe])
