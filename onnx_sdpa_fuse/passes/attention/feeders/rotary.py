"""The rotary embeddings of a block's query and key, as one node each."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.linear import Linear
from onnx_sdpa_fuse.graph import traits
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import readers
from onnx_sdpa_fuse.graph.tensors import FLOAT, INT64
from onnx_sdpa_fuse.passes.attention.block import Block
from onnx_sdpa_fuse.passes.attention.feeders.rotations import Rotation, Table, rotation_behind
from onnx_sdpa_fuse.passes.attention.match.supplies import layer_behind, only_feeds
from onnx_sdpa_fuse.passes.rules import Match, Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import View, base_value

_TITLE = "rotary embedding"
_STANDARD, _STANDARD_OPSET = "RotaryEmbedding", 23
# CUDA gives each head of each token one block of threads. At this width it takes half the time.
_FASTEST_HEAD = 128


def rotary_embeddings(block: Block, site: Site) -> Iterator[Match]:
    backend, found = site.survey.backend, []
    if not (backend.has(traits.ROTARY) or site.allows_opset(_STANDARD_OPSET)):
        return
    for view in (block.query.view, block.key.view):
        with contextlib.suppress(UnprovenError):
            found.append(rotation_behind(view, site))
    try:
        turns = _on_wide_heads(found, block, site)
    except UnprovenError:
        turns = [_Turn(each) for each in found]
    for turn in turns:
        yield _match(turn, site)


class _Turn(NamedTuple):
    rotation: Rotation
    joined_heads: int = 1
    layer: Linear | None = None  # Gives the source, with the channels of each pair side by side.


def _on_wide_heads(rotations: list[Rotation], block: Block, site: Site) -> list[_Turn]:
    """Pairs that are neighbours let several heads pass for one.

    Scores do not change if query and key order their channels alike, so the weights can do that.
    """
    size, facts = block.head_size, site.facts
    gains = site.survey.backend.picks_kernels and block.is_half and block.cache is None
    if not (gains and len(rotations) == 2 and isinstance(size, int)):
        raise UnprovenError("nothing is gained")
    count = math.gcd(block.kv_heads, max(1, _FASTEST_HEAD // size))
    if count == 1 or any(2 * len(each.tables[0].channels) != size for each in rotations):
        raise UnprovenError("no whole heads can be joined")
    if all(each.is_interleaved for each in rotations):
        return [_Turn(each, count) for each in rotations]
    if any(each.is_interleaved or not _only_scores(each, block) for each in rotations):
        raise UnprovenError("others would see the new order")

    def paired(view: View) -> View:
        split = view.reshape(
            (view.shape[0], sizes.derive("quotient", view.shape[1], size), 2, size // 2)
        )
        return split.transpose((0, 1, 3, 2)).reshape(view.shape)

    return [
        _Turn(each, count, layer_behind(each.source, facts).with_columns(paired))
        for each in rotations
    ]


def _only_scores(rotation: Rotation, block: Block) -> bool:
    """Whether it enters the block just once, and so not as the value too, and goes nowhere else."""
    pending, entries = [base_value(rotation.view)], 0
    if not only_feeds(pending[0], block):
        return False
    for value in pending:
        for node in readers(value):
            if node is block.anchor or node in block.path:
                entries += node.inputs.count(value)
            else:
                pending += node.outputs
    return entries == 1


def _match(turn: _Turn, site: Site) -> Match:
    rotation, result = turn.rotation, base_value(turn.rotation.view)
    wanted = site.facts.dtype(result) or rotation.dtype
    dtype = wanted if wanted == rotation.dtype else FLOAT
    operator = traits.ROTARY if site.survey.backend.has(traits.ROTARY) else _STANDARD

    def emit(builder: Builder) -> list[ir.Value]:
        rows = turn.layer.emit(builder) if turn.layer else builder.rows(rotation.source)
        rows = rows if dtype == rotation.dtype else builder.cast(rows, dtype)
        rows = _rotated(builder, operator, rows, turn, dtype)
        rows = rows if dtype == wanted else builder.cast(rows, wanted)
        view = rotation.view
        return [builder.view(view.undo(View.by_head(rows, view.shape), view.base_shape))]

    opset = _STANDARD_OPSET if operator == _STANDARD else 1
    return Match(_TITLE, operator, [result], emit, rotation.passed, opset)


def _rotated(
    builder: Builder, operator: str, rows: ir.Value, turn: _Turn, dtype: ir.DataType
) -> ir.Value:
    """The operator looks positions up in tables, so give it each token's own row."""
    rotation, (batch, heads, length, size) = turn.rotation, turn.rotation.view.shape
    is_shared = not any(table.view.varies_along(0) for table in rotation.tables)
    tables = [
        _rows_of(builder, each, is_shared, turn.joined_heads, dtype) for each in rotation.tables
    ]
    places = (1 if is_shared else batch, length)
    numbers = View.of(builder.range(sizes.product(places)), (sizes.product(places),))
    positions = builder.view(numbers.reshape(places).expand((batch, length)))
    turned = 2 * len(rotation.tables[0].channels)
    return builder.call(
        operator,
        *((rows, *tables, positions) if operator == _STANDARD else (rows, positions, *tables)),
        num_heads=sizes.derive("quotient", heads, turn.joined_heads),
        interleaved=1 if rotation.is_interleaved or turn.layer else None,
        rotary_embedding_dim=None if turned == size else turned,
    )


def _rows_of(
    builder: Builder, table: Table, is_shared: bool, repeats: int, dtype: ir.DataType
) -> ir.Value:
    batch, length, channels = table.view.axes
    value = builder.view(table.view.with_axes((length if is_shared else batch + length, channels)))
    picks = table.channels * repeats
    if picks != tuple(range(len(picks))) or len(picks) != table.view.shape[2]:
        value = builder.op("Gather", value, builder.constant(picks, INT64), axis=1)
    return value if table.dtype == dtype else builder.cast(value, dtype)
