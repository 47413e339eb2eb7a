"""The report as text: short by default, and with routes and objections if asked to explain."""

from collections.abc import Container, Sequence

from onnx_sdpa_fuse.report.data import (
    Conversion,
    Declined,
    FusedBlock,
    ReportData,
    Rewrite,
    RouteReport,
    Unfused,
)
from onnx_sdpa_fuse.report.wrapping import count, grouped, paragraph, table


def render(report: ReportData, *, explain: bool = False, shown: Container[str] = ()) -> str:
    """Notes in `shown` were printed for an earlier model, and are left out."""
    notes = [note for note in report.notes if note not in shown]
    sections = [
        [_headline(report)],
        _fused(report.fused, explain) + _rewrites(report.rewrites),
        _conversion(report.float16, explain) if report.float16 else [],
        _left("Left alone:", report.unfused),
        _left("One node already:", report.kept),
        _declined(report.declined),
        _declined(report.near_misses) if explain else [],
        [
            line
            for note in (_needs(report), _cuda_only(report), _capture(report, explain), *notes)
            for line in paragraph(note)
        ],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _headline(report: ReportData) -> str:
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


def _fused(blocks: Sequence[FusedBlock], explain: bool) -> list[str]:
    groups = grouped(blocks, lambda block: (_row(block), explain and block.routes))
    if not groups:
        return []
    header = ("blocks", "heads", "size", "type", "scale", "mask", "operator")
    first, *rows = table([header, *((str(len(group)), *_row(group[0])) for group in groups)])
    lines = [first]
    for row, (block, *_) in zip(rows, groups, strict=True):
        lines.append(row)
        lines += _details(block) if explain else []
    return lines


def _details(block: FusedBlock) -> list[str]:
    details = [_route(route, block) for route in block.routes]
    details += [f"not {name}: {why[0]}" for name, why in block.objections.items()]
    return [line for detail in details for line in paragraph(detail, 8)]


def _route(route: RouteReport, block: FusedBlock) -> str:
    kernel = f"{route.kernel} kernel"
    if route.kernel_without_cudnn != route.kernel:
        kernel += f", {route.kernel_without_cudnn} before Hopper"
    if route.kernel_on_turing != route.kernel_without_cudnn:
        kernel += f", {route.kernel_on_turing} on a T4"
    operator = "" if route.operator == block.operator else f"{route.operator}, "
    limit = f" ({route.limit})" if route.limit else ""
    return f"{route.when}: {operator}{route.mask}, {kernel}{limit}"


def _left(title: str, items: Sequence[Unfused | Declined]) -> list[str]:
    lines = [title] if items else []
    for first, *alike in grouped(items, lambda each: each.reason.replace(each.stopped_at, "")):
        names = f"'{first.name}'" + (f" and {len(alike)} alike" if alike else "")
        is_named = first.stopped_at == first.name or first.stopped_at in first.reason
        stop = "" if is_named else f", stopped at '{first.stopped_at}'"
        lines += paragraph(f"{names}{stop}: {first.reason}", 2)
    return lines


def _rewrites(rewrites: Sequence[Rewrite]) -> list[str]:
    groups = grouped(rewrites, lambda each: (each.kind, each.operator))
    lines = (
        f"{first.kind}: {1 + len(alike)}" + f", as {first.operator}" * bool(first.operator)
        for first, *alike in groups
    )
    return [wrapped for line in lines for wrapped in paragraph(line[0].upper() + line[1:])]


def _conversion(conversion: Conversion, explain: bool) -> list[str]:
    caches = f" So are {count(len(conversion.caches), 'cache')} among the inputs and outputs."
    lines = paragraph(
        f"The model is float16 now.{caches * bool(conversion.caches)} The smallest headroom is"
        f" {conversion.smallest_headroom:.3g}x, at '{conversion.smallest_headroom_at}'."
    )
    for group in grouped(conversion.kept_in_float32, lambda each: each.reason):
        first = max(group, key=lambda each: each.magnitude or 0)
        example = f"'{first.name}'" + (f" at {first.magnitude:.2g}" if first.magnitude else "")
        lines += paragraph(f"Kept in float32, {first.reason}: {len(group)}, such as {example}", 2)
    origin = "given" if conversion.has_given_inputs else "made-up"
    advice = "" if conversion.has_given_inputs else " Real ones are better: pass --inputs."
    sets = count(len(conversion.inputs), "set")
    lines += paragraph(f"Ranges are measured, not proven, on {sets} of {origin} inputs.{advice}")
    return lines + [line for each in conversion.inputs * explain for line in paragraph(each, 2)]


def _declined(items: Sequence[Declined]) -> list[str]:
    groups = grouped(items, lambda each: each.kind)
    return [line for group in groups for line in _left(f"Not rewritten ({group[0].kind}):", group)]


def _needs(report: ReportData) -> str:
    if not (report.fused or report.rewrites):
        return ""
    opset = f"opset {report.opset_after}"
    opset += f", up from {report.opset_before}" * (report.opset_before != report.opset_after)
    domains = [f"{each} ({opset})" if each == "ai.onnx" else each for each in report.domains]
    return f"Uses {' and '.join(domains)}. Needs onnxruntime {report.oldest_onnxruntime} or later."


def _cuda_only(report: ReportData) -> str:
    if not report.cuda_operators:
        return ""
    return "The result runs only on CUDA. For the CPU, make it with --device cpu."


def _capture(report: ReportData, explain: bool) -> str:
    """Said to those who asked for a model without guards."""
    is_wanted = report.options.get("guards") is False or report.options.get("shared_cache")
    if not (report.fused and (explain or is_wanted)) or report.options.get("device") == "cpu":
        return ""
    if report.cuda_graph_blocker is None:
        return "onnxruntime is expected to accept it for a CUDA graph."
    return f"onnxruntime will not accept it for a CUDA graph: {report.cuda_graph_blocker}."
