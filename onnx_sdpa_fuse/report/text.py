"""The report as text: short by default, and with routes and objections if asked to explain."""

from collections.abc import Iterator, Sequence

from onnx_sdpa_fuse.backends.devices.registry import device_named, provider_named
from onnx_sdpa_fuse.report.data import (
    Conversion,
    Declined,
    Detail,
    FusedBlock,
    ReportData,
    Rewrite,
    RouteReport,
    Unfused,
)
from onnx_sdpa_fuse.report.wrapping import count, grouped, paragraph, table

_MOST_ROWS = 4  # Of the table of blocks, in a brief report.


def render(report: ReportData, *, explain: bool = False) -> str:
    sections = _in_full(report) if explain else _in_brief(report)
    return "\n\n".join("\n".join(section) for section in sections if section)


def _in_brief(report: ReportData) -> list[list[str]]:
    rows = _fused(report.fused, explain=False)
    sentences = [_others(report), *warnings(report), _needs(report)]
    return [
        [_headline(report), *(f"  {row}" for row in rows if len(rows) <= _MOST_ROWS)],
        [line for each in sentences for line in paragraph(each)],
    ]


def _in_full(report: ReportData) -> list[list[str]]:
    sentences = (_domains(report), _needs(report), _capture(report), *report.notes)
    assumed = [line for each in report.assumptions for line in paragraph(each, 2)]
    return [
        [_headline(report)],
        _fused(report.fused, explain=True) + _rewrites(report.rewrites),
        _conversion(report.float16) if report.float16 else [],
        _left("Left alone:", report.unfused),
        _left("One node already:", report.kept),
        _declined(report.left_layers),
        _declined(report.declined),
        _declined(report.near_misses),
        ["Assumed:", *assumed] if assumed else [],
        [line for each in sentences for line in paragraph(each)],
    ]


def warnings(report: ReportData) -> Iterator[str]:
    """Yield what a user must know even if nothing else is read."""
    attention = [each for each in report.unfused if each.is_attention]
    yield from _first_reasons("Left alone", attention)
    for group in grouped(report.left_layers, lambda each: each.kind):
        yield from _first_reasons(f"Left written out ({group[0].kind})", group)
    for group in grouped(report.declined, lambda each: each.kind):
        yield from _first_reasons(f"No {group[0].kind}", group)
    wanted = device_named(report.options["device"]).provider if report.float16 else None
    if report.float16 and wanted and report.float16.provider not in (None, wanted.name):
        yield f"Float16 was tried on the CPU, as {wanted.title} does not work here."
    if report.float16 and not report.float16.has_given_inputs:
        yield "The ranges for float16 come from made-up inputs. Real ones are safer: pass --inputs."
    steps = any("cache" in block.features for block in report.fused)
    if report.options.get("guards") is False or (steps and report.options.get("shared_cache")):
        yield from filter(None, [_capture(report)])
    yield from (note for note in report.notes if not isinstance(note, Detail))


def _first_reasons(title: str, items: Sequence[Unfused | Declined]) -> list[str]:
    first, *others = _reasons(items) or [""]
    more = f" --explain gives {count(len(others), 'more reason')}." if others else ""
    return [f"{title}: {first}{more}"] if first else []


def _others(report: ReportData) -> str:
    done = ["converted to float16"] if report.float16 else []
    if report.rewrites:
        done.append(f"made {count(len(report.rewrites), 'other rewrite')}, which --explain lists")
    return f"Also {' and '.join(done)}." if done else ""


def blocks_in(report: ReportData) -> int:
    return len(report.fused) + sum(each.is_attention for each in report.unfused)


def _headline(report: ReportData) -> str:
    if total := blocks_in(report):
        return f"Fused {len(report.fused)} of {count(total, 'attention block')}."
    if report.kept:
        return "Nothing to fuse: the model's attention is fused already."
    return "Nothing to fuse: the model has no attention that is written out."


def _row(block: FusedBlock) -> tuple[str, ...]:
    heads = str(block.heads) + ("" if block.kv_heads == block.heads else f"/{block.kv_heads}")
    size = "/".join(
        dict.fromkeys(str(each or "?") for each in (block.head_size, block.value_head_size))
    )
    scale = "1/sqrt(d)" if block.default_scale else f"{block.scale:.6g} (not 1/sqrt(d))"
    scale += ", more on the query" if block.scale_on_query else ""
    return heads, size, block.dtype, scale, ", ".join((block.mask, *block.features)), block.operator


def _fused(blocks: Sequence[FusedBlock], *, explain: bool) -> list[str]:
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


def _reasons(items: Sequence[Unfused | Declined]) -> list[str]:
    """Return one sentence for each group of items that stay for the same reason."""
    found = []
    for first, *alike in grouped(items, lambda each: each.reason.replace(each.stopped_at, "")):
        names = f"'{first.name}'" + (f" and {len(alike)} alike" if alike else "")
        is_named = first.stopped_at == first.name or first.stopped_at in first.reason
        stop = "" if is_named else f", stopped at '{first.stopped_at}'"
        found.append(f"{names}{stop}: {first.reason}")
    return found


def _left(title: str, items: Sequence[Unfused | Declined]) -> list[str]:
    lines = [line for reason in _reasons(items) for line in paragraph(reason, 2)]
    return [title, *lines] if lines else []


def _rewrites(rewrites: Sequence[Rewrite]) -> list[str]:
    groups = grouped(rewrites, lambda each: (each.kind, each.operator))
    lines = []
    for first, *alike in groups:
        title = first.kind[0].upper() + first.kind[1:]
        operator = f", as {first.operator}" if first.operator else ""
        lines += paragraph(f"{title}: {1 + len(alike)}{operator}")
    return lines


def _conversion(conversion: Conversion) -> list[str]:
    caches = f" So are {count(len(conversion.caches), 'cache')} among the inputs and outputs."
    lines = paragraph(
        f"The model is float16 now.{caches if conversion.caches else ''} The smallest headroom is"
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
    lines += [line for each in conversion.inputs for line in paragraph(each, 2)]
    if conversion.provider:
        where, error = provider_named(conversion.provider).title, conversion.largest_error
        lines += paragraph(f"The result passed its trial on {where}, with an error of {error:.1e}.")
    if conversion.pinned_choices:
        choices = ", ".join(conversion.pinned_choices)
        lines += paragraph(f"The trial compared scores, and not the choices of {choices}.")
    return lines


def _declined(items: Sequence[Declined]) -> list[str]:
    groups = grouped(items, lambda each: each.kind)
    return [line for group in groups for line in _left(f"Not rewritten ({group[0].kind}):", group)]


def _domains(report: ReportData) -> str:
    if not (report.fused or report.rewrites):
        return ""
    opset = f"opset {report.opset_after}"
    if report.opset_before != report.opset_after:
        opset += f", up from {report.opset_before}"
    domains = [f"{each} ({opset})" if each == "ai.onnx" else each for each in report.domains]
    return f"Uses {' and '.join(domains)}."


def _needs(report: ReportData) -> str:
    if report.oldest_onnxruntime is None:
        return ""
    return needs(report.oldest_onnxruntime, needs_cuda=bool(report.cuda_operators))


def needs(release: str, *, needs_cuda: bool) -> str:
    cuda = ", and runs only on CUDA. For the CPU, pass --device cpu" if needs_cuda else ""
    return f"Needs onnxruntime {release} or later{cuda}."


def _capture(report: ReportData) -> str:
    if not report.fused or not device_named(report.options.get("device")).provider.capture_options:
        return ""
    if report.cuda_graph_blocker is None:
        return "onnxruntime is expected to accept it for a CUDA graph."
    return f"onnxruntime will not accept it for a CUDA graph: {report.cuda_graph_blocker}."
