"""Store the weights that other passes have cut, joined, transposed or scaled.

    MatMul(x, Concat(query_weights, key_weights))   becomes   MatMul(x, joined_weights)

Passes spell such a change with ordinary nodes. onnxruntime would fold those as it loads the model,
but a quantiser takes only a weight that is an initializer.
"""

import functools
from collections.abc import Callable, Container, Hashable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.computed import (
    FIRST_FREE_INITIALIZERS,
    LARGEST_SETTING,
    Step,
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
# A longer chain is left to onnxruntime. Each weight on it would compute it again from its start.
_LONGEST_CHAIN = 32


class _Folded(NamedTuple):
    tensor: ir.TensorProtocol
    sources: frozenset[ir.Value]  # The stored weights that it is made from.
    recipe: int  # Equal for equal computations, as in the two branches of a merged decoder.


def store_weights(analyses: Analyses) -> Proposal:
    if analyses.model.ir_version < FIRST_FREE_INITIALIZERS:
        return Proposal()
    nodes = _constant_nodes(analyses.model)
    ends = [value for node in nodes if is_new(node) for value in node.outputs]
    ends = [each for each in ends if not all(reader in nodes for reader in each.consumers())]
    needed = set(walk(ends, _inputs))
    if not any(map(is_weight, needed)):
        return Proposal()
    constants = _Constants(analyses, [e for e in nodes if not needed.isdisjoint(e.outputs)])
    stays = functools.cache(lambda source: _stays(source, nodes))
    chosen = {
        value: folded
        for value in ends
        if (folded := constants.fold(value)) and _pays(value, folded, stays)
    }
    emit = functools.partial(_emit, analyses.model, chosen) if chosen else None
    return Proposal(emit=emit, only_prepares=True)


def _constant_nodes(model: ir.Model) -> dict[ir.Node, int]:
    """Return, in their order, the nodes that can be computed from stored tensors alone.

    Each has the length of the longest chain of nodes that ends with it.
    """
    nodes: dict[ir.Node, int] = {}

    def is_known(value: ir.Value) -> bool:
        tensor = stored_tensor(value)
        return value.producer() in nodes if tensor is None else is_readable(tensor)

    for graph, _ in queries.all_graphs(model.graph):
        for node in graph:
            is_standard = not node.domain and node.op_type in _FOLDED
            if is_standard and all(map(is_known, operands(node))):
                before = max((nodes.get(each, 0) for each in node.predecessors()), default=0)
                if before < _LONGEST_CHAIN:
                    nodes[node] = before + 1
    return nodes


def _inputs(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return operands(node) if node else []


class _Constants:
    """How to compute those results of `nodes` whose types and shapes are known."""

    def __init__(self, analyses: Analyses, nodes: list[ir.Node]) -> None:
        self._opset = analyses.opset
        self._steps: dict[ir.Value, Step] = {}
        self._places: dict[ir.Value, int] = {}
        self._recipes: dict[ir.Value, int] = {}
        self._numbers: dict[Hashable, int] = {}
        for node in nodes:
            facts = analyses.facts.get(graph_of(node))
            if facts and all(v in self._steps or stored_tensor(v) for v in operands(node)):
                self._add(node, facts)

    def _add(self, node: ir.Node, facts: Facts) -> None:
        proto = ir.serde.serialize_node(node)
        inputs = tuple(each and self._recipe(each) for each in node.inputs)
        settings = frozenset((name, repr(each.value)) for name, each in node.attributes.items())
        for value in filter(facts.has_shape, node.outputs):
            dtype = facts.dtype(value)
            shape = tuple(each for each in facts.shape(value) if isinstance(each, int))
            if dtype is not None and len(shape) == facts.rank(value):
                self._places[value] = len(self._steps)
                self._steps[value] = Step(proto, str(value.name), dtype, shape)
                recipe = node.op_type, inputs, settings, len(node.outputs), value.index()
                self._recipes[value] = self._numbers.setdefault(recipe, len(self._numbers))

    def _recipe(self, value: ir.Value) -> Hashable:
        if value in self._recipes:
            return self._recipes[value]
        small = stored_array(value, LARGEST_SETTING)
        return value if small is None else (small.dtype, small.shape, small.tobytes())

    def fold(self, value: ir.Value) -> _Folded | None:
        """Return None for a value that cannot be computed, or that no weight goes into."""
        values = list(walk([value], _inputs))
        sources = frozenset(filter(is_weight, values))
        if value not in self._steps or not sources:
            return None
        computed = sorted(filter(self._steps.__contains__, values), key=self._places.__getitem__)
        stored = {str(each.name): tensor for each in values if (tensor := stored_tensor(each))}
        steps = [self._steps[each] for each in computed]
        return _Folded(computed_tensor(steps, stored, self._opset), sources, self._recipes[value])


def _pays(value: ir.Value, folded: _Folded, stays: Callable[[ir.Value], bool]) -> bool:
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
    return (is_matrix and is_rearranged) or not any(map(stays, folded.sources))


def _stays(source: ir.Value, nodes: Container[ir.Node]) -> bool:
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
