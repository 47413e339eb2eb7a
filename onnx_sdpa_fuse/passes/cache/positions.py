"""What a decoder computes from the length of its past, which a shared buffer no longer shows."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.sources import operand_values
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.elements import Elements
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import (
    attribute,
    graph_of,
    kind,
    label,
    operand,
    operands,
    produced_by,
    producers,
    role_of,
)
from onnx_sdpa_fuse.graph.refusals import Refusal, blaming
from onnx_sdpa_fuse.graph.tensors import INDEX_TYPES, INT64
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.indices import mentions
from onnx_sdpa_fuse.symbolic.sizes import Derived, Polynomial, Shape, Size
from onnx_sdpa_fuse.symbolic.views import View, base_value
from onnx_sdpa_fuse.tokens.layout import Tokens
from onnx_sdpa_fuse.tokens.region import Use

# From the column of the mask at which each new token stands, to a value that replaces another.
Position: TypeAlias = Callable[[Builder, ir.Value], ir.Value]


@dataclass
class PastReaders:
    """The values that must be computed in another way."""

    positions: dict[ir.Value, Position] = field(default_factory=dict)
    # Those of them that hold each new token's column, plus a fixed number.
    by_column: list[ir.Value] = field(default_factory=list)
    # Where the layers of a one-token step compute with the length of the past, as a number.
    numbers: dict[Use, Position] = field(default_factory=dict)
    # Sizes that do not depend on the past, but are read off it or off the mask.
    sizes: list[Use] = field(default_factory=list)


def find_past_readers(
    blocks: Sequence[Block], facts: Facts, buffers: Container[ir.Value], mask: ir.Value | None
) -> PastReaders:
    """Raises a `Refusal` for any other use of the past, or of its length."""
    return _Finder(blocks, facts, buffers, mask).find()


def _source(value: ir.Value, batch: Size, facts: Facts) -> ir.Value:
    """Return the tensor that `value` is an elementwise function of, or a running sum."""

    def earlier(each: ir.Value) -> list[ir.Value]:
        if node := produced_by(each, "Reshape"):
            return [operand(node)] if _is_idle(node, batch, facts) else []
        node = produced_by(each, *operators.POINTWISE, *operators.BROADCASTING, "CumSum")
        if node is None or attribute(node, "reverse"):
            return []
        return [source for source in operands(node) if facts.number(source) is None]

    sources = [each for each in walk([value], earlier) if not earlier(each)]
    return sources[0] if len(sources) == 1 else value


def _is_a_range(value: ir.Value, facts: Facts) -> bool:
    return produced_by(base_value(trace(value, facts).view), "Range") is not None


def _is_idle(reshape: ir.Node, batch: Size, facts: Facts) -> bool:
    """So is GPT-2's `mask.view(batch, -1)`: the mask of a shared cache has a row for each."""
    source = operand(reshape)
    if not (facts.has_shape(source) and facts.has_shape(reshape.outputs[0])):
        return False
    before, after = facts.shape(source), facts.shape(reshape.outputs[0])
    by_row = len(before) == len(after) == 2 and after[0] == batch
    return before == after or (by_row and source.is_graph_input())


class _Finder:
    def __init__(
        self,
        blocks: Sequence[Block],
        facts: Facts,
        buffers: Container[ir.Value],
        mask: ir.Value | None,
    ) -> None:
        self._blocks, self._facts, self._buffers, self._mask = blocks, facts, buffers, mask
        self._tokens = Tokens(blocks[0].batch, blocks[0].queries)
        self._past = blocks[0].past
        lengths = [block.past for block in blocks]
        lengths += facts.shape(mask)[1:] if mask else ()
        own = sizes.symbols(self._tokens.count)
        self._stale = {symbol for each in lengths for symbol in sizes.symbols(each)} - own

    def find(self) -> PastReaders:
        blocks, found = self._blocks, PastReaders()
        if not self._stale:
            raise Refusal(blocks[0].node, "Its past has a static length, and so cannot grow.")
        made = {each.value: block for block in blocks for each in block.results}
        presents = {v for block in blocks if block.cache for v in block.cache.present}
        outputs = graph_of(blocks[0].node).outputs
        starts = [v for v in outputs if base_value(trace(v, self._facts).view) not in presents]

        def needed(item: ir.Node | Block) -> list[ir.Node | Block]:
            if isinstance(item, Block):
                return makers(operand_values(item))
            with blaming(item):
                return makers(self._visit(item, found))

        def makers(values: Iterable[ir.Value]) -> list[ir.Node | Block]:
            return [each for value in values if (each := made.get(value) or value.producer())]

        list(walk(makers(starts), needed))
        return found

    def _is_stale(self, value: ir.Value) -> bool:
        facts = self._facts
        found = list(facts.shape(value)) if facts.has_shape(value) else []
        found += (
            facts.sizes(value)
            if self._facts.is_size(value) and facts.dtype(value) in INDEX_TYPES
            else []
        )
        return value in self._buffers or any(sizes.symbols(each) & self._stale for each in found)

    def _visit(self, node: ir.Node, found: PastReaders) -> list[ir.Value]:
        """Returns the inputs that `node` still needs."""
        inputs = queries.reads(node)
        if not any(map(self._is_stale, inputs)):
            uses = [
                (node, at)
                for at, each in enumerate(node.inputs)
                if each and self._facts.is_size(each)
            ]
            found.sizes += [use for use in uses if self._is_read_off_the_past(operand(*use))]
            return [each for each in inputs if not self._facts.is_size(each)]
        if self._is_stale(node.outputs[0]):
            raise UnprovenError(f"{label(node)} depends on the length of the past")
        if numbers := self._numbers_of_a_step(node):
            found.numbers |= numbers
            return [each for each in inputs if not self._is_stale(each)]
        if kind(node) == "Gather" and self._is_a_prefix(operand(node), self._facts.axis(node)):
            if not self._counts_from_the_start(operand(node, 1)):
                found.positions[node.outputs[0]] = self._gathered(node)
            return [operand(node, 1)]  # Longer than before, it holds the same rows.
        if kind(node) == "Add" and (others := self._summands_beside_the_past(node)):
            found.positions[node.outputs[0]] = self._added(node, *others)
            return others
        found.positions[node.outputs[0]] = self._sliced(node) or self._counted(node, found)
        return []

    def _numbers_of_a_step(self, node: ir.Node) -> dict[Use, Position]:
        """Return how to compute the stale inputs of `node`, if each is the one token's position."""
        facts = self._facts
        stale = [(at, e) for at, e in enumerate(node.inputs) if e and self._is_stale(e)]
        are_numbers = all(
            role_of(node, at) in ("data", "indices")
            and facts.is_size(each)
            and facts.data(each).size == 1
            for at, each in stale
        )
        if self._tokens.length != 1 or not are_numbers:
            return {}
        return {
            (node, at): _laid_out(
                self._offset(facts.size(e)), facts.shape(e), facts.dtype(e) or INT64
            )
            for at, e in stale
        }

    def _counts_from_the_start(self, indices: ir.Value) -> bool:
        facts = self._facts
        if indices in facts.constants or facts.is_size(indices):
            return all(sizes.at_most(0, each) for each in facts.sizes(indices))
        node = produced_by(base_value(trace(indices, facts).view), "Range")
        return node is not None and all(
            facts.is_size(each) and sizes.at_most(0, facts.size(each)) for each in operands(node)
        )

    def _gathered(self, node: ir.Node) -> Position:
        """A negative index counts back from the length that the table has in the original."""
        (table, indices), axis = operands(node), self._facts.axis(node)
        if self._is_stale(indices):
            raise UnprovenError(f"{label(node)} counts back from the length of the past")
        length, dtype = self._facts.shape(table)[axis], self._facts.dtype(indices) or INT64
        atom = sizes.as_atom(length)
        is_cut = isinstance(atom, Derived) and atom.operation == "min"
        limits = atom.arguments if isinstance(atom, Derived) and is_cut else (length,)
        offsets = [self._offset(each) for each in limits if sizes.symbols(each) & self._stale]
        fixed = [each for each in limits if not sizes.symbols(each) & self._stale]

        def position(builder: Builder, columns: ir.Value) -> ir.Value:
            first = builder.op("Gather", columns, builder.scalar(0))
            ends = [_shifted(builder, first, each) for each in offsets]
            end = builder.op("Min", *ends, *map(builder.on_device, fixed))
            end = builder.cast(builder.op("Reshape", end, builder.shape(())), dtype)
            is_negative = builder.op("Less", indices, builder.constant(0, dtype))
            absolute = builder.op("Where", is_negative, builder.op("Add", indices, end), indices)
            return builder.op("Gather", table, absolute, axis=axis)

        return position

    def _is_read_off_the_past(self, size: ir.Value) -> bool:
        shapes = (operand(node) for node in self._size_nodes(size) if kind(node) == "Shape")
        return self._facts.dtype(size) == INT64 and any(map(self._is_stale, shapes))

    def _size_nodes(self, size: ir.Value) -> Iterator[ir.Node]:
        def earlier(node: ir.Node) -> list[ir.Node]:
            return [] if kind(node) == "Shape" else producers(operands(node))

        return walk(producers([size]), earlier)

    def _is_a_prefix(self, value: ir.Value, axis: int) -> bool:
        """Whether `value` starts as it did along `axis`, however long the mask and the buffer."""
        source = _source(value, self._tokens.batch, self._facts)
        if source is self._mask or source in self._facts.constants:
            return axis == 1 or source is not self._mask
        cut = produced_by(source, "Slice")
        if cut is None or operand(cut) not in self._facts.constants:
            return False
        return all(
            (start, step) == (0, 1) for start, _, step in slice_ranges(cut, self._facts).values()
        )

    def _offset(self, first: Size | None) -> Size:
        """How far `first` is ahead of the first new token's column."""

        if first is None or sizes.symbols(first - self._past) & self._stale:
            raise UnprovenError("it does not start at the first new token")
        return first - self._past

    def _summands_beside_the_past(self, node: ir.Node) -> list[ir.Value]:
        """Return the summand that the past is added to, if that comes from the tokens."""
        facts = self._facts
        others = [each for each in operands(node) if not self._is_stale(each)]
        is_counted = all(facts.is_size(each) or _is_a_range(each, facts) for each in others)
        return [] if is_counted else others

    def _added(self, node: ir.Node, other: ir.Value) -> Position:
        """M2M100 counts the tokens that are no padding, and adds the length of the past."""
        (length,) = (each for each in operands(node) if each is not other)
        offset, dtype = self._offset(self._facts.size(length)), self._facts.dtype(length) or INT64
        shape = self._facts.shape(length)

        def position(builder: Builder, columns: ir.Value) -> ir.Value:
            first = View.of(builder.slice(_shifted(builder, columns, offset), 0, 0, 1), (1,))
            return builder.op("Add", other, builder.converted(first.reshape(shape), INT64, dtype))

        return position

    def _sliced(self, node: ir.Node) -> Position | None:
        """The rows of a table, or the columns of the mask's running sum, at the new tokens."""
        ranges = slice_ranges(node, self._facts) if kind(node) == "Slice" else {}
        if len(ranges) != 1 or not self._is_a_prefix(operand(node), axis := next(iter(ranges))):
            return None
        offset, (_, _, step) = self._offset(ranges[axis].start), ranges[axis]
        if step != 1 or self._facts.shape(node.outputs[0])[axis] != self._tokens.length:
            return None
        return lambda builder, columns: builder.op(
            "Gather", operand(node), _shifted(builder, columns, offset), axis=axis
        )

    def _counted(self, node: ir.Node, found: PastReaders) -> Position:
        """The new tokens' positions, counted on from the past."""
        value, length = node.outputs[0], self._tokens.length
        shape, dtype = self._facts.shape(value), self._facts.dtype(value)
        elements = Elements(self._facts)
        index = elements.anywhere(value)
        leaf, *others = (case.leaf for case in elements.at(value, index))
        if (
            others
            or dtype not in INDEX_TYPES
            or dtype is None
            or not isinstance(leaf, Polynomial)
            or sizes.product(shape) != length
        ):
            raise UnprovenError(f"{label(node)} depends on the length of the past")
        offset = self._offset(leaf - sum(index))
        if any(mentions((offset,), at) for at in index):
            raise UnprovenError(f"{label(node)} does not count the new tokens one by one")
        found.by_column += [value] if isinstance(offset, int) else []
        return _laid_out(offset, shape, dtype)


def _laid_out(offset: Size, shape: Shape, dtype: ir.DataType) -> Position:
    """Each new token's column plus `offset`, in the given shape and type."""
    return lambda builder, columns: builder.converted(
        View.of(_shifted(builder, columns, offset), (sizes.product(shape),)).reshape(shape),
        INT64,
        dtype,
    )


def _shifted(builder: Builder, columns: ir.Value, offset: Size) -> ir.Value:
    return columns if offset == 0 else builder.op("Add", columns, builder.on_device(offset))
