"""Blocks that differ only in the run of tokens that they read, as one block with a larger batch.

    Concat(attend(q[:n], k[:n], v[:n]), attend(q[n:], k[n:], v[n:]))

Tracing unrolls the windows of Qwen2.5-VL's vision tower in this way. The new block is written
out, so that later passes treat it as any other.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import OPERANDS, Block, Result
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.shape_rules import cut_start
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import is_private, kind, operand, operands, produced_by
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site, rule_pass
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import Part, View


class _Window(NamedTuple):
    block: Block
    result: Result  # The operand of the Concat.
    parts: tuple[Part, ...]  # What query, key and value are views of.

    def follows(self, earlier: "_Window") -> bool:
        pairs = zip(earlier.parts, self.parts, strict=True)
        is_next = all(a.view == b.view and a.stop == b.start for a, b in pairs)
        return is_next and self._layout == earlier._layout

    @property
    def _layout(self) -> tuple[object, ...]:
        views = (self.block.operand(role).view for role in OPERANDS)
        return (
            [(each.base_shape, each.axes) for each in views],
            self.result.tensor,
            self.block.scale,
        )


def join_windows(analyses: Analyses) -> Proposal:
    plain = filter(_is_plain, analyses.blocks)
    results = {each.value: (block, each) for block in plain for each in block.results}
    readers = (node for value in results for node in value.consumers())
    concats = {node for node in readers if kind(node) == "Concat"}

    def find(site: Site) -> Match | None:
        parts = operands(site.node)
        windows = [_window(*results[e], site.facts) if e in results else None for e in parts]
        return _joined(site, parts, windows)

    return rule_pass([Rule("unrolled windows", ("Concat",), find).only_at(concats)])(analyses)


def _is_plain(block: Block) -> bool:
    """Whether `softmax(scale * q @ k) @ v` in one type is all that is written out."""
    has_masks = block.bias or block.twins or block.sink or block.second_mask
    has_extras = block.query_scales or block.cap is not None or block.cache or block.is_grouped
    tensors = [*map(block.operand, OPERANDS), *(each.tensor for each in block.results)]
    has_one_type = not block.has_wide_scores and all(e.dtype == block.dtype for e in tensors)
    is_scaled_down = 0 < block.scale <= 1
    return bool(block.path) and has_one_type and is_scaled_down and not (has_masks or has_extras)


def _window(block: Block, result: Result, facts: Facts) -> _Window | None:
    parts = [_part_of(block.operand(role).view, facts) for role in OPERANDS]
    if not all(is_private(each.value) for each in block.results):
        return None
    return None if None in parts else _Window(block, result, tuple(filter(None, parts)))


def _part_of(view: View, facts: Facts) -> Part | None:
    """Return the range of an earlier tensor whose elements `view` shows, each once."""
    if any(factor.stride == 0 for factor in view.factors):
        return None
    if isinstance(view.base, Part):
        return view.base
    if not isinstance(view.base, ir.Value):
        return None
    cut = produced_by(view.base, "Split", "Slice")
    if cut is None or (found := cut_start(view.base, facts)) is None:
        return None
    (axis, first), shape = found, facts.shape(operand(cut))
    start = first * sizes.product(shape[axis + 1 :])
    stop = start + sizes.product(view.base_shape[axis:])
    if not (isinstance(start, int) and isinstance(stop, int)):
        return None
    whole = trace(operand(cut), facts).view.reshape((*shape[:axis], sizes.product(shape[axis:])))
    return Part(whole, start, stop)


def _joined(site: Site, parts: list[ir.Value], windows: list[_Window | None]) -> Match | None:
    runs, axis = list(_runs(windows)), site.facts.axis(site.node)
    if len(runs) == len(parts):
        return None

    def emit(builder: Builder) -> list[ir.Value]:
        joined = [
            _attended(builder, list(filter(None, windows[run])), axis)
            if len(parts[run]) > 1
            else parts[run.start]
            for run in runs
        ]
        return [builder.op("Concat", *joined, axis=axis)] if len(joined) > 1 else joined

    merged = (each for run in runs if len(parts[run]) > 1 for each in windows[run] if each)
    absorbed = list(dict.fromkeys(value for each in merged for value in each.block.bypassed))
    return Match("unrolled windows", "", [site.result], emit, absorbed)


def _runs(windows: Sequence[_Window | None]) -> Iterator[slice]:
    """Yield the places of each run of windows that follow one another."""
    pairs = enumerate(itertools.pairwise(windows), 1)
    breaks = [
        at for at, (first, second) in pairs if not (first and second and second.follows(first))
    ]
    return itertools.starmap(slice, itertools.pairwise([0, *breaks, len(windows)]))


def _attended(builder: Builder, run: Sequence[_Window], axis: int) -> ir.Value:
    """Return the results of `run`, one after the other along `axis`."""
    block, result, count = run[0].block, run[0].result.tensor.view, len(run)
    query, key, value = (
        _batched(block.operand(role).view, part, count)
        for role, part in zip(OPERANDS, run[0].parts, strict=True)
    )
    scaled = builder.view(query)
    if block.scale != 1:
        scaled = builder.op("Mul", scaled, builder.constant(block.scale, block.dtype))
    scores = builder.op("MatMul", scaled, builder.view(key.transpose((0, 1, 3, 2))))
    heads = builder.op("MatMul", builder.op("Softmax", scores, axis=3), builder.view(value))
    shape = (block.heads, block.queries, block.value_size)
    by_window = View.of(heads, (block.batch * count, *shape)).reshape((block.batch, count, *shape))
    # A result is a view of [batch, length, heads, size]. The windows ride along as a last axis.
    moved = result.apply(by_window.transpose((0, 3, 2, 4, 1)), trailing=1)
    *own, windows = moved.axes
    return builder.view(moved.with_axes((*own[:axis], windows + own[axis], *own[axis + 1 :])))


def _batched(view: View, first: Part, count: int) -> View:
    """Return `view` of `first` and of the parts after it, which become rows of the batch."""
    *rows, row = first.view.shape
    width = first.stop - first.start
    stop = first.start + count * width
    run = first.view
    if (first.start, stop) != (0, row):
        run = View.of(Part(first.view, first.start, stop), (*rows, count * width))
    by_window = run.reshape((*rows, count, width))
    order = (*range(len(rows)), len(rows) + 1, len(rows))
    moved = view.apply(by_window.transpose(order), trailing=1)
    batch, heads, length, size, windows = moved.axes
    return moved.with_axes((batch + windows, heads, length, size))
