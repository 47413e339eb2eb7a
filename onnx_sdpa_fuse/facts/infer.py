"""One pass over a model that fills in `Facts`, and changes nothing.

Only the shapes of the model's inputs are taken on trust. Exporters mislabel the other values, so
their declarations count only after an operator that nothing is known about.

Facts outlive an edit: a node whose inputs have the same facts as before keeps its own.
"""

import contextlib
import copy
import math
from collections import ChainMap
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts import (
    empty_axes,
    fused_shapes,
    namesakes,
    shape_rules,
    store,
    value_rules,
)
from onnx_sdpa_fuse.facts.empty_axes import InputAxis, dimension_name
from onnx_sdpa_fuse.facts.onnx_inference import TypeAndShape, infer_with_onnx
from onnx_sdpa_fuse.facts.shape_rules import Partial
from onnx_sdpa_fuse.facts.store import EVALUATION_LIMIT, Fact, Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.placement import is_computed_at_load
from onnx_sdpa_fuse.graph.queries import kind, operand, operands, opset_of, record_of
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES, stored_array, stored_tensor
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.equalities import Equalities
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size, Symbol

# Each nested Loop doubles the work of proving that its state keeps its shape.
_MOST_PROVEN_LOOPS = 3
_TYPES = {int(each): each for each in ir.DataType if each}

Computations = MutableMapping[Hashable, tuple[ir.Value, ...]]


class _Inferred(NamedTuple):
    """The facts about a node's results, and all that they were inferred from."""

    settings: tuple[object, ...]
    inputs: tuple[Fact | None, ...]
    outputs: tuple[Fact, ...]


class ModelFacts(dict[ir.Graph, Facts]):
    """The facts of each graph, with what a later inference on the edited model can reuse."""

    def __init__(self, model: ir.Model, maybe_empty: set[InputAxis]) -> None:
        super().__init__()
        self.signature = _signature(model.graph)
        self.maybe_empty = maybe_empty
        self.dimensions: dict[InputAxis, Size] = {}
        self.inputs: dict[ir.Value, Fact] = {}
        self.nodes: dict[ir.Node, _Inferred] = {}
        self.stored: dict[ir.Value, tuple[object, Fact]] = {}


def infer_assuming(
    facts: ModelFacts, model: ir.Model, equal: Iterable[tuple[Size, Size]]
) -> ModelFacts:
    """Return the facts that follow if each pair of the inputs' sizes is equal."""
    earlier, known = copy.copy(facts), Facts(facts[model.graph].opset)
    earlier[model.graph], known.equalities = known, Equalities(facts[model.graph].equalities)
    known.equalities.assumed = facts[model.graph].equalities.assumed
    for pair in equal:
        known.equalities.equate(*pair)
    return infer(model, earlier)


def infer(model: ir.Model, earlier: ModelFacts | None = None) -> ModelFacts:
    """Return the facts of the main graph and of each graph within it.

    `earlier` are those of the same model before an edit that kept the meaning of its inputs.
    """
    if earlier is not None and earlier.signature == _signature(model.graph):
        return _Inference(model, earlier.maybe_empty, earlier).of_model()
    guess = empty_axes.guessed(model.graph)
    results = _Inference(model, guess).of_model()
    found = empty_axes.found(model.graph, results)
    return results if found == guess else _Inference(model, found).of_model()


def _signature(graph: ir.Graph) -> list[object]:
    return [(value, repr(value.shape)) for value in graph.inputs]


class _Inference:
    def __init__(
        self, model: ir.Model, maybe_empty: set[InputAxis], earlier: ModelFacts | None = None
    ) -> None:
        self.results = ModelFacts(model, maybe_empty)
        self._earlier = earlier or ModelFacts(model, maybe_empty)
        self._graph = model.graph
        self._opsets = {**model.opset_imports, "": opset_of(model)}
        # A node that no output needs may never run, so its demands on sizes prove nothing.
        self._live = queries.ancestors(model.graph.outputs)
        self._loops = 0

    def of_model(self) -> ModelFacts:
        facts = Facts(self._opsets[""])
        self.results.dimensions = dict(self._earlier.dimensions)
        self._read_inputs(facts)
        if self._graph in self._earlier:
            # Reused nodes teach nothing anew. All other symbols are made again.
            facts.equalities = self._earlier[self._graph].equalities.about(self._input_symbols())
        namesakes.assume_pasts_alike(self.results.maybe_empty, self._graph, facts)
        with np.errstate(all="ignore"):
            self.run(self._graph, facts, ChainMap())
        return self.results

    def _input_symbols(self) -> set[Symbol]:
        return {symbol for fact in self.results.inputs.values() for symbol in _symbols_in(fact)}

    def _read_inputs(self, facts: Facts) -> None:
        for value in self._graph.inputs:
            fact = self._earlier.inputs.get(value)
            if fact is None or fact.dtype != _declared_type(value):
                fact = Fact(_declared_type(value), self._input_shape(value))
                fact = _with_elements(value, fact, None)
            facts.record(value, fact)
            self.results.inputs[value] = fact
            if value.is_initializer():
                facts.constants.add(value)

    def _input_shape(self, value: ir.Value) -> Shape | None:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return None
        shape: list[Size] = []
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, int) and dim > 0:
                shape.append(dim)
                continue
            key, name = (value, axis), dimension_name(value, axis)
            lowest = 0 if key in self.results.maybe_empty else 1
            symbol = Symbol(name, lowest, source=value, position=axis)
            shape.append(self.results.dimensions.setdefault(key, sizes.of(symbol)))
        return tuple(shape)

    def run(
        self, graph: ir.Graph, facts: Facts, seen: ChainMap[Hashable, tuple[ir.Value, ...]]
    ) -> None:
        self.results[graph] = facts
        for value in graph.initializers.values():
            if not value.is_graph_input():
                self._record_stored(value, facts)
        for node in graph:
            if node not in self._live:
                continue
            if kind(node) == "Constant":
                self._record_stored(node.outputs[0], facts)
            elif queries.subgraphs(node):
                _record(node, self._control_flow(node, facts, seen), facts)
                _record_elements_of_known_branch(node, facts)
            else:
                self._plain_node(node, facts, seen)

    def _record_stored(self, value: ir.Value, facts: Facts) -> None:
        tensor = stored_tensor(value)
        earlier_tensor, fact = self._earlier.stored.get(value, (None, None))
        if fact is None or tensor is None or tensor is not earlier_tensor:
            fact = _stored_fact(value)
        self.results.stored[value] = tensor, fact
        facts.record(value, fact)
        facts.constants.add(value)

    def _plain_node(self, node: ir.Node, facts: Facts, seen: Computations) -> None:
        attributes = tuple(node.attributes.values()) if node.attributes else ()
        key = _computation(node, attributes, facts)
        if key is not None and key in seen:
            for value, original in zip(node.outputs, seen[key], strict=True):
                facts.record(value, facts.raw(original), original)
        else:
            self._infer_or_reuse(node, (node.op_type, len(node.outputs), *attributes), facts)
            if key is not None:
                seen[key] = tuple(node.outputs)
        if is_computed_at_load(node, facts.constants.__contains__):
            facts.constants.update(node.outputs)

    def _infer_or_reuse(self, node: ir.Node, settings: tuple[object, ...], facts: Facts) -> None:
        inputs = tuple(None if value is None else facts.raw(value) for value in node.inputs)
        earlier = self._earlier.nodes.get(node)
        if earlier and earlier.settings == settings and _are_same(earlier.inputs, inputs, facts):
            for value, fact in zip(node.outputs, earlier.outputs, strict=True):
                facts.record(value, fact)
            self.results.nodes[node] = _Inferred(settings, inputs, earlier.outputs)
            return
        _record(node, _guess(node, facts, self._opsets), facts)
        outputs = tuple(map(facts.raw, node.outputs))
        if node.graph is self._graph and all(map(self._is_lasting, outputs)):
            self.results.nodes[node] = _Inferred(settings, inputs, outputs)

    def _is_lasting(self, fact: Fact) -> bool:
        """Whether `fact` names only sizes of the model's inputs, which no edit removes."""
        sources = (symbol.source for symbol in _symbols_in(fact))
        return fact.shape is not None and all(each in self.results.inputs for each in sources)

    def _control_flow(
        self, node: ir.Node, facts: Facts, seen: ChainMap[Hashable, tuple[ir.Value, ...]]
    ) -> list[TypeAndShape]:
        def run_body(body: ir.Graph, inputs: list[TypeAndShape]) -> list[TypeAndShape]:
            inner = Facts(facts.opset, facts)
            for index, value in enumerate(body.inputs):
                guess = inputs[index] if index < len(inputs) else _declared(value)
                inner.record(value, _complete(value, guess, 0))
            self.run(body, inner, seen.new_child())
            return [_known(value, inner) for value in body.outputs]

        bodies = queries.subgraphs(node)
        if kind(node) == "Loop":
            state = [_known(value, facts) if value else (None, None) for value in node.inputs[2:]]
            counters = [_declared(value) for value in bodies[0].inputs[:2]]
            self._loops += 1
            if self._loops > _MOST_PROVEN_LOOPS:
                state = [(dtype, None) for dtype, _ in state]
            # By induction: assume that the state keeps its shape, and weaken what does not.
            while True:
                after = run_body(bodies[0], counters + state)[1:]
                resolve = self.results[bodies[0]].equalities.resolve
                merged = [_agreed(*pair, resolve) for pair in zip(state, after, strict=False)]
                if merged == state:
                    break
                state = merged
            self._loops -= 1
            return state
        results = {body: run_body(body, []) for body in bodies}
        if kind(node) != "If":
            return []
        if (taken := _known_branch(node, facts)) is not None:
            return [_seen_from_outside(guess, taken) for guess in results[taken]]
        pairs = zip(*results.values(), strict=False)
        return [_agreed(one, other, lambda size: size) for one, other in pairs]


def infer_node(node: ir.Node, facts: Facts) -> None:
    """Record the facts about one standard node without subgraphs, from those about its inputs."""
    with np.errstate(all="ignore"):
        _record(node, _guess(node, facts, {"": facts.opset}), facts)


def _guess(node: ir.Node, facts: Facts, opsets: Mapping[str, int]) -> list[TypeAndShape]:
    rule = shape_rules.RULES.get(kind(node)) or fused_shapes.RULES.get(kind(node))
    if rule is not None:
        with contextlib.suppress(UnprovenError):
            shapes = enumerate(rule(node, facts))
            return [(_result_type(node, facts, index), shape) for index, shape in shapes]
    with contextlib.suppress(UnprovenError):
        return infer_with_onnx(node, facts, opsets)
    return [(_result_type(node, facts), None)] if rule else []


def _known_branch(node: ir.Node, facts: Facts) -> ir.Graph | None:
    """TorchScript guards many a squeeze or tile with an If on a size that is known."""
    condition = facts.number(operand(node)) if kind(node) == "If" else None
    if condition is None:
        return None
    branch: ir.Graph = queries.attribute(node, "then_branch" if condition else "else_branch")
    return branch


def _record_elements_of_known_branch(node: ir.Node, facts: Facts) -> None:
    branch = _known_branch(node, facts)
    for value, inner in zip(node.outputs, branch.outputs if branch else (), strict=False):
        fact = facts.raw(inner)
        if branch and fact.data is not None and _are_outside(_symbols_in(fact), branch):
            facts.record(value, fact)


def _are_outside(symbols: Iterable[Symbol], branch: ir.Graph) -> bool:
    inner = {graph for graph, _ in queries.all_graphs(branch)}
    return all(each.source is None or each.source.graph not in inner for each in symbols)


def _symbols_in(fact: Fact) -> Iterator[Symbol]:
    has_sizes = fact.data is not None and fact.data.dtype == object
    elements = list(fact.data.flat) if fact.data is not None and has_sizes else []
    for size in (*(fact.shape or ()), *elements):
        yield from sizes.symbols(size)


def _are_same(before: Sequence[Fact | None], now: Sequence[Fact | None], facts: Facts) -> bool:
    if before == now or len(before) != len(now):  # Facts compare by identity.
        return before == now
    return all(
        one is other or (one is not None and other is not None and facts.is_same(one, other))
        for one, other in zip(before, now, strict=True)
    )


def _declared_type(value: ir.Value) -> ir.DataType | None:
    is_tensor = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED
    return value.dtype if is_tensor else None


def _declared(value: ir.Value) -> TypeAndShape:
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return _declared_type(value), None
    shape = [dim if isinstance(dim, int) and dim > 0 else None for dim in value.shape]
    return _declared_type(value), shape


def _known(value: ir.Value, facts: Facts) -> TypeAndShape:
    return facts.dtype(value), list(facts.shape(value)) if facts.has_shape(value) else None


def _seen_from_outside(guess: TypeAndShape, branch: ir.Graph) -> TypeAndShape:
    dtype, shape = guess
    if shape is None:
        return guess
    return dtype, [e if _are_outside(sizes.symbols(e or 0), branch) else None for e in shape]


def _agreed(
    first: TypeAndShape, second: TypeAndShape, resolve: Callable[[Size], Size]
) -> TypeAndShape:
    (dtype, one), (other_type, other) = first, second
    if one is None or other is None or len(one) != len(other):
        return dtype or other_type, None
    return dtype or other_type, [
        a if a and resolve(a) == b else None for a, b in zip(one, other, strict=True)
    ]


def _result_type(node: ir.Node, facts: Facts, index: int = 0) -> ir.DataType | None:
    if record_of(node).output_role(index) == "lengths":
        return ir.DataType.INT32
    if (dtype := record_of(node).result_type) is not None:
        return dtype
    match kind(node):
        case "Cast":
            return _TYPES.get(queries.attribute(node, "to"))
        case "ConstantOfShape":
            fill = queries.attribute(node, "value")
            return ir.DataType.FLOAT if fill is None else ir.DataType(fill.dtype)
        case operators.DELTA_NET | operators.GROUP_ROUTER if index > 0:
            return ir.DataType.FLOAT
        case "Where" | "CastLike":
            alike = operands(node)[1:]
        case operators.QUANTISED_GATHER | "com.microsoft.MatMulIntegerToFloat":
            alike = queries.inputs_with_role(node, "scales")
        case "com.microsoft.EmbedLayerNormalization":
            alike = queries.inputs_with_role(node, "weights")
        case name if name in operators.RMS_NORMS:
            alike = operands(node)[1:]
        case "Add" | "Sub" | "Mul" | "Div" | "MatMul" | "Concat":
            alike = operands(node)
        case _:
            alike = operands(node)[:1]
    return next(filter(None, map(facts.dtype, alike)), None)


def _stored_fact(value: ir.Value) -> Fact:
    tensor, data = stored_tensor(value), stored_array(value, EVALUATION_LIMIT)
    if tensor is None:
        return _complete(value, _declared(value), 1)
    if data is None:
        return Fact(tensor.dtype, tuple(tensor.shape.numpy()))
    return store.constant_fact(tensor.dtype, data)


def _complete(value: ir.Value, guess: TypeAndShape, lowest: int) -> Fact:
    dtype, shape = guess
    if shape is None:
        return Fact(dtype)
    found = (
        store.fresh(value, i, lowest) if size is None else size for i, size in enumerate(shape)
    )
    return Fact(dtype, tuple(found))


def _record(node: ir.Node, guesses: list[TypeAndShape], facts: Facts) -> None:
    for index, value in enumerate(node.outputs):
        dtype, shape = guesses[index] if index < len(guesses) else (None, None)
        declared_type, declared_shape = _declared(value)
        if shape is None and declared_shape is not None:
            # What a loop or branch declares is often the shape of one traced run.
            is_stale = queries.subgraphs(node) or _is_too_static(declared_shape, node, facts)
            shape = [None] * len(declared_shape) if is_stale else declared_shape
        if shape is not None:
            shape = [None if size is None or sizes.is_unwieldy(size) else size for size in shape]
        lowest = 1
        if shape is not None and any(size is None for size in shape):
            inherits = any(_may_be_empty(each, facts) for each in queries.needs(node))
            lowest = int(not inherits and not record_of(node).may_keep_nothing)
        fact = _complete(value, (dtype or declared_type, shape), lowest)
        facts.record(value, _with_elements(value, _evaluated(node, fact, facts), node))


def _is_too_static(declared: Partial, node: ir.Node, facts: Facts) -> bool:
    """A static export whose inputs were made dynamic later still declares the sizes it traced."""
    shapes = (facts.shape(value) for value in operands(node) if facts.has_shape(value))
    varying = (sum(not isinstance(size, int) for size in shape) for shape in shapes)
    return sum(size is None for size in declared) < max(varying, default=0)


def _may_be_empty(value: ir.Value, facts: Facts) -> bool:
    return facts.has_shape(value) and not all(sizes.at_most(1, each) for each in facts.shape(value))


def _small_shape(fact: Fact) -> tuple[int, ...] | None:
    static = tuple(size for size in fact.shape or () if isinstance(size, int))
    is_small = static == fact.shape and all(0 <= size <= EVALUATION_LIMIT for size in static)
    return static if is_small and math.prod(static) <= EVALUATION_LIMIT else None


def _evaluated(node: ir.Node, fact: Fact, facts: Facts) -> Fact:
    rule, shape = value_rules.RULES.get(kind(node)), _small_shape(fact)
    if rule is not None and shape is not None and fact.dtype is not None:
        with contextlib.suppress(UnprovenError):
            data = np.asarray(rule(node, facts))
            if data.dtype == object and any(map(sizes.is_unwieldy, data.flat)):
                return fact
            if data.size == math.prod(shape):
                return store.constant_fact(fact.dtype, data.reshape(shape))
            if sizes.broadcast_shapes(data.shape, shape) == shape:
                return store.constant_fact(fact.dtype, np.broadcast_to(data, shape))
    return fact


def _with_elements(value: ir.Value, fact: Fact, node: ir.Node | None) -> Fact:
    """Name the elements of a short index vector, so that a shape built from it has a rank."""
    shape = _small_shape(fact)
    if fact.data is not None or fact.dtype not in INDEX_TYPES or shape is None or len(shape) > 1:
        return fact
    source = operand(node) if node and kind(node) in ("Gather", "Slice") else value
    lowest = 1 if queries.produced_by(source, "Shape") else None
    elements: list[Size] = [
        sizes.of(Symbol("?", lowest, source=value, position=index, is_element=True))
        for index in range(math.prod(shape))
    ]
    return Fact(fact.dtype, shape, store.object_array(elements, shape))


def _computation(node: ir.Node, attributes: Iterable[ir.Attr], facts: Facts) -> Hashable | None:
    """A key that is equal for nodes that are sure to give equal results."""
    op_type = node.op_type
    if node.domain or op_type in operators.RANDOM or op_type == "Dropout":
        return None
    if op_type == "Concat" and len(facts.raw(operand(node)).shape or ()) == 4:
        return None  # A cache's Concat moves into one fused node, so no other block may share it.

    def identity(value: ir.Value | None) -> Hashable:
        if value is None or facts.raw(value).data is None:
            return value and facts.original(value)
        return facts.spelling(value)

    def setting(each: ir.Attr) -> Hashable:
        if each.type == ir.AttributeType.TENSOR:
            return each.name, each.value.dtype, each.value.tobytes()
        return each.name, repr(each.value)

    settings = frozenset(map(setting, attributes))
    wanted = tuple(bool(value.name) for value in node.outputs)
    return op_type, tuple(map(identity, node.inputs)), settings, wanted
