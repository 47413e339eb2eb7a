"""The report as text for a terminal or a log."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from .report import FusedBlock, Report, RouteReport, Unfused

_WIDTH = 100
_Item = TypeVar("_Item")


def printable(text: str) -> str:
    """Names come from the model, and must not steer a terminal or start a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def paragraph(text: str, indent: int = 0) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 2),
        break_long_words=False,
        break_on_hyphens=False,
    )


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def render(report: Report) -> str:
    sections = [
        [_headline(report)],
        _fused(report.fused),
        _left("Left alone:", report.unfused),
        _left("One node already:", report.kept),
        [line for note in _notes(report) for line in paragraph(note)],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _headline(report: Report) -> str:
    total = len(report.fused) + sum(each.is_attention for each in report.unfused)
    if not total:
        return "Nothing to fuse: the model has no attention that is written out."
    return f"Fused {len(report.fused)} of {count(total, 'attention block')}."


def _row(block: FusedBlock) -> tuple[str, ...]:
    heads = str(block.heads) + ("" if block.kv_heads == block.heads else f"/{block.kv_heads}")
    size = "/".join(
        dict.fromkeys(str(each or "?") for each in (block.head_size, block.value_head_size))
    )
    scale = "1/sqrt(d)" if block.default_scale else f"{block.scale:.6g} (not 1/sqrt(d))"
    scale += ", more on the query" if block.scale_on_query else ""
    return heads, size, block.dtype, scale, ", ".join((block.mask, *block.features)), block.operator


def _fused(blocks: Sequence[FusedBlock]) -> list[str]:
    groups = grouped(blocks, lambda block: (_row(block), block.routes))
    if not groups:
        return []
    header = ("blocks", "heads", "size", "type", "scale", "mask", "operator")
    first, *rows = table([header, *((str(len(group)), *_row(group[0])) for group in groups)])
    lines = [first]
    for row, (block, *_) in zip(rows, groups, strict=True):
        lines.append(row)
        details = [_route(route, block) for route in block.routes]
        details += [f"not {name}: {why[0]}" for name, why in block.objections.items()]
        lines += [line for detail in details for line in paragraph(detail, 8)]
    return lines


def _route(route: RouteReport, block: FusedBlock) -> str:
    kernel = f"{route.kernel} kernel"
    if route.kernel_without_cudnn != route.kernel:
        kernel += f", {route.kernel_without_cudnn} before Hopper"
    operator = "" if route.operator == block.operator else f"{route.operator}, "
    limit = f" ({route.limit})" if route.limit else ""
    return f"{route.when}: {operator}{route.mask}, {kernel}{limit}"


def _left(title: str, items: Sequence[Unfused]) -> list[str]:
    lines = [title] if items else []
    for first, *alike in grouped(items, lambda each: each.reason.replace(each.stopped_at, "")):
        names = f"'{first.name}'" + (f" and {len(alike)} alike" if alike else "")
        is_named = first.stopped_at == first.name or first.stopped_at in first.reason
        stop = "" if is_named else f", stopped at '{first.stopped_at}'"
        lines += paragraph(f"{names}{stop}: {first.reason}", 2)
    return lines


def _notes(report: Report) -> list[str]:
    notes = []
    if report.opset_after != report.opset_before:
        notes.append(f"The opset rises from {report.opset_before} to {report.opset_after}.")
    if report.oldest_onnxruntime:
        notes.append(f"The result needs onnxruntime {report.oldest_onnxruntime} or later.")
    return [*([" ".join(notes)] if notes else []), *report.notes]
