"""The rotary embeddings of a block's query and key, as one node each."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.match.feeders import projection_behind
from onnx_sdpa_fuse.attention.readers import entries_into
from onnx_sdpa_fuse.backends.kernels import LARGEST_GRID, exceeds_the_grid
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.linear import Linear
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT64
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.passes.feeders.rotations import Rotation, Table, rotation_behind
from onnx_sdpa_fuse.passes.feeders.three_axes import EqualAxes, ThreeAxes, picked_table
from onnx_sdpa_fuse.passes.feeders.unturned_tokens import rotation_of_some_tokens
from onnx_sdpa_fuse.rewriting.rules import Match, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import View, base_value

_TITLE = "rotary embedding"
_STANDARD, _STANDARD_OPSET = "RotaryEmbedding", 23
EMITS = (operators.ROTARY, operators.THREE_AXIS_ROTARY, _STANDARD)
# CUDA gives each head of each token one block of threads. At this width it takes half the time.
_FASTEST_HEAD = 128


def rotary_embeddings(block: Block, site: Site) -> Iterator[Match]:
    """Yield a match for the query and for the key. If either nearly matches, raise at the end."""
    if site.objection(operators.ROTARY) and not site.allows_opset(_STANDARD_OPSET):
        return
    found: list[Rotation] = []
    errors = []
    for view in (block.query.view, block.key.view):
        try:
            rotation = rotation_of_some_tokens(view, site) or rotation_behind(view, site)
            found += [rotation] if rotation else []
        except UnprovenError as error:
            errors.append(error)
    if found and exceeds_the_grid(block.batch):
        raise UnprovenError(f"its batch is above the {LARGEST_GRID:,} that CUDA kernels take")
    try:
        turns = _on_wide_heads(found, block, site)
    except UnprovenError:
        turns = [_Turn(each) for each in found]
    yield from (_match(turn, site) for turn in turns)
    if errors:
        raise errors[0]


class _Turn(NamedTuple):
    rotation: Rotation
    joined_heads: int = 1
    layer: Linear | None = None  # Gives the source, with the channels of each pair side by side.


def _on_wide_heads(rotations: list[Rotation], block: Block, site: Site) -> list[_Turn]:
    """Pairs that are neighbours let several heads pass for one.

    Scores do not change if query and key order their channels alike, so the weights can do that.
    """
    size, facts = block.head_size, site.facts
    gains = block.precision in site.analyses.backend.device.rotates_by_head and block.cache is None
    if not (gains and len(rotations) == 2 and isinstance(size, int)):
        raise UnprovenError("nothing is gained")
    count = math.gcd(block.kv_heads, max(1, _FASTEST_HEAD // size))
    if count == 1 or any(2 * len(each.tables[0].channels) != size for each in rotations):
        raise UnprovenError("no whole heads can be joined")
    if all(each.is_interleaved for each in rotations):
        return [_Turn(each, count) for each in rotations]
    is_private = all(entries_into(block, base_value(each.view)) == 1 for each in rotations)
    if not is_private or any(each.is_interleaved for each in rotations):
        raise UnprovenError("others would see the new order")

    def paired(view: View) -> View:
        split = view.reshape(
            (view.shape[0], sizes.derive("quotient", view.shape[1], size), 2, size // 2)
        )
        return split.transpose((0, 1, 3, 2)).reshape(view.shape)

    return [
        _Turn(each, count, projection_behind(each.source, facts).with_columns(paired))
        for each in rotations
    ]


def _match(turn: _Turn, site: Site) -> Match:
    rotation, result = turn.rotation, base_value(turn.rotation.view)
    wanted = site.facts.dtype(result) or rotation.dtype
    dtype = wanted if wanted == rotation.dtype else FLOAT
    operator = _STANDARD if site.objection(operators.ROTARY) else operators.ROTARY
    picking = _picking(rotation.tables, dtype, site) if rotation.unturned == (0, 0) else None
    stands_alone = turn.joined_heads == 1 and not _needs_plain_tables(site.analyses.options)

    def rotated(builder: Builder, rows: ir.Value) -> ir.Value:
        batch, _, length, _ = rotation.view.shape
        if isinstance(picking, ThreeAxes) and stands_alone:
            return picking.rotated(builder, rows, (batch, length), dtype, **_settings(turn))
        tables = picking.tables(builder) if picking else rotation.tables
        return _rotated(builder, operator, rows, turn, tables, dtype)

    def emit(builder: Builder) -> list[ir.Value]:
        rows = turn.layer.emit(builder) if turn.layer else builder.rows(rotation.source)
        rows = rotated(builder, rows if dtype == rotation.dtype else builder.cast(rows, dtype))
        rows = rows if dtype == wanted else builder.cast(rows, wanted)
        view = rotation.view
        return [builder.view(view.undo(View.by_head(rows, view.shape), view.base_shape))]

    opset = _STANDARD_OPSET if operator == _STANDARD else 1
    named = operators.THREE_AXIS_ROTARY if isinstance(picking, ThreeAxes) else operator
    return Match(_TITLE, named, [result], emit, rotation.passed, opset)


def _picking(
    tables: Sequence[Table], dtype: ir.DataType, site: Site
) -> EqualAxes | ThreeAxes | None:
    """Return a shorter way to tables that pick from three axes. Without one, they stay."""
    picked = [each for table in tables if (each := picked_table(table, site.facts))]
    if len(picked) != len(tables):
        return None
    with contextlib.suppress(UnprovenError):
        return EqualAxes(picked, tables, site.facts)
    types = {dtype, *(each.dtype for each in tables)}
    if len({each.dtype for each in tables}) == 1 and not any(
        site.objection(operators.THREE_AXIS_ROTARY, each) for each in types
    ):
        with contextlib.suppress(UnprovenError):
            return ThreeAxes(picked, tables, site.facts)
    return None


def _needs_plain_tables(options: Options) -> bool:
    """Whether later passes may join the layers before a rotation, or have attention do it.

    That gains in every layer, and they know only rotations by plain tables.
    """
    return bool(options.fuses_layers or options.shared_cache or options.skip_padding)


def _settings(turn: _Turn) -> dict[str, object]:
    rotation, (_, heads, _, size) = turn.rotation, turn.rotation.view.shape
    turned = 2 * len(rotation.tables[0].channels)
    return {
        "num_heads": sizes.derive("quotient", heads, turn.joined_heads),
        "interleaved": 1 if rotation.is_interleaved or turn.layer else None,
        "rotary_embedding_dim": None if turned == size else turned,
    }


def _rotated(
    builder: Builder,
    operator: str,
    rows: ir.Value,
    turn: _Turn,
    tables: Sequence[Table],
    dtype: ir.DataType,
) -> ir.Value:
    """The operator looks positions up in tables, so give it each token's own row."""
    batch, _, length, _ = turn.rotation.view.shape
    is_shared = not any(table.view.varies_along(0) for table in tables)
    angles = [_rows_of(builder, each, is_shared, turn.joined_heads, dtype) for each in tables]
    places = (1 if is_shared else batch, length)
    if turn.rotation.unturned != (0, 0):
        angles = [
            _with_unturned(builder, each, at_zero, turn, places[0], dtype)
            for each, at_zero in zip(angles, (1, 0), strict=True)
        ]
    numbers = View.of(builder.range(sizes.product(places)), (sizes.product(places),))
    positions = builder.view(numbers.reshape(places).expand((batch, length)))
    inputs = (rows, *angles, positions) if operator == _STANDARD else (rows, positions, *angles)
    return builder.call(operator, *inputs, **_settings(turn))


def _rows_of(
    builder: Builder, table: Table, is_shared: bool, repeats: int, dtype: ir.DataType
) -> ir.Value:
    batch, length, channels = table.view.axes
    value = builder.view(table.view.with_axes((length if is_shared else batch + length, channels)))
    picks = table.channels * repeats
    if picks != tuple(range(len(picks))) or len(picks) != table.view.shape[2]:
        value = builder.op("Gather", value, builder.constant(picks, INT64), axis=1)
    return value if table.dtype == dtype else builder.cast(value, dtype)


def _with_unturned(
    builder: Builder, table: ir.Value, fill: int, turn: _Turn, batch: Size, dtype: ir.DataType
) -> ir.Value:
    """Return `table` with a row of `fill` for each token that is not turned."""
    before, after = turn.rotation.unturned
    length = turn.rotation.view.shape[2]
    turned = length - before - after
    width = len(turn.rotation.tables[0].channels) * turn.joined_heads
    parts = [builder.reshape(table, (batch * turned, width), (batch, turned, width))]
    if before != 0:
        parts.insert(0, builder.filled((batch, before, width), fill, dtype))
    if after != 0:
        parts.append(builder.filled((batch, after, width), fill, dtype))
    whole = builder.op("Concat", *parts, axis=1)
    return builder.reshape(whole, (batch, length, width), (batch * length, width))
