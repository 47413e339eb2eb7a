"""From plans and refusals to the report."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block, NotAttention
from onnx_sdpa_fuse.backends.kernels import LARGEST_GRID, Kernel
from onnx_sdpa_fuse.facts.bias import Band
from onnx_sdpa_fuse.graph.queries import kind, name_of
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.operators import PROJECTING_ATTENTION
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.report.data import (
    Assumption,
    Detail,
    Finding,
    FusedBlock,
    Kept,
    Rewrite,
    RouteReport,
    Unfused,
)
from onnx_sdpa_fuse.routes import parts
from onnx_sdpa_fuse.routes.chunks import as_chunks
from onnx_sdpa_fuse.routes.plan import MaskForm, Plan, Route, when
from onnx_sdpa_fuse.routes.targets.base import has_keys_on_the_grid
from onnx_sdpa_fuse.routes.targets.registry import target_of
from onnx_sdpa_fuse.symbolic import sizes


def of_plan(plan: Plan, options: Options) -> Iterator[Finding]:
    yield of_routes(plan)
    if any(target_of(route).projects for route in plan.routes):
        yield Rewrite("packed projection", name_of(plan.block.node), PROJECTING_ATTENTION)
    yield from of_fills(plan.block)
    yield from _notes(plan, options)
    fits, last = parts.bias_fits(plan.block, plan.context.device), plan.routes[-1].form
    if fits is not None and last.bias and not last.in_parts:
        yield f"Without guards, a run fails unless {fits.meaning}."
    for fits in parts.limits(plan.block, plan.routes[-1], plan.context.device):
        yield Detail(f"A run fails unless {fits.meaning} in each layer.")


def of_fills(block: Block) -> Iterator[str]:
    """Say what became of a fill that is not proven to hide its key."""
    fill = block.hiding.unproven
    if fill is not None and block.hiding.is_assumed:
        yield Assumption(
            f"A fill of {fill:,.0f} hides its key: no score of a row outweighs it."
            " Else that key still counts in the original, and not in the result."
        )
    elif fill is not None:
        yield (
            f"Large scores could outweigh the fill of {fill:,.0f}, so it stays a bias, which is"
            " slower. Fill with -inf or the lowest float, or let --fast measure the scores."
        )


def of_routes(plan: Plan) -> FusedBlock:
    return fused_block(
        plan.block, tuple(_route(plan, route) for route in plan.routes), plan.objections
    )


def of_refusal(node: ir.Node, refusal: Refusal) -> Unfused:
    entry = Kept if kind(node) in operators.ATTENTIONS else Unfused
    is_attention = not isinstance(refusal, NotAttention)
    return entry(name_of(node), name_of(refusal.node), refusal.reason, is_attention)


def fused_block(
    block: Block, routes: tuple[RouteReport, ...], objections: dict[str, list[str]]
) -> FusedBlock:
    features = {
        "soft cap": block.cap is not None,
        "sinks": block.sink is not None,
        "cache": block.cache is not None,
        "fixed cache": block.has_fixed_cache,
    }
    return FusedBlock(
        name=name_of(block.node),
        output=block.results[-1].value.name or "",
        dtype=block.dtype.numpy().name,
        heads=block.heads,
        kv_heads=block.kv_heads,
        head_size=block.head_size if isinstance(block.head_size, int) else None,
        value_head_size=block.value_size if isinstance(block.value_size, int) else None,
        scale=block.scale,
        default_scale=block.has_default_scale,
        scale_on_query=bool(block.query_scales),
        mask=_mask(block),
        features=tuple(name for name, has in features.items() if has),
        operator=routes[0].operator,
        routes=routes,
        objections=objections,
    )


def _mask(block: Block) -> str:
    band = block.mask.band
    padding = ["padding"] if block.mask.token_masks else []
    if reach := block.mask.reach:
        return " + ".join([f"two-sided window {reach.before + 1 + reach.after}", *padding])
    if band is None:
        return f"like {block.mask.resembles}" if block.mask.resembles else "bias"
    parts = [] if band == Band() else [f"window {band.window}" if band.window else "causal"]
    return " + ".join(parts + padding) or "none"


def _kernel(plan: Plan, route: Route) -> Kernel:
    if plan.context.device.flash_head_multiple and route.operator in operators.ATTENTIONS:
        return Kernel("flash", "flash", "flash")
    return target_of(route).kernel(
        as_chunks(plan.block, route.form), route.form, route.changes, plan.context
    )


def _route(plan: Plan, route: Route) -> RouteReport:
    hopper, ampere, turing, limit = _kernel(plan, route)
    return RouteReport(
        when(plan, route), route.operator, _form(route.form), hopper, ampere, limit, turing
    )


def _form(form: MaskForm) -> str:
    parts = {
        "chunks": form.chunks,
        "bias": form.bias,
        "a few queries at a time": form.in_parts,
        "causal flag": form.causal,
        "window": form.window,
        "key lengths": form.lengths,
    }
    return " and ".join(name for name, has in parts.items() if has) or "no mask"


def _limits(plan: Plan) -> Iterator[str]:
    """The limits of CUDA's kernels that inputs of a likely size can reach."""
    block = plan.block
    per_row = math.gcd(*sizes.terms(block.batch).values())
    if not isinstance(block.batch, int) and (
        per_row > 1 or len(max(sizes.terms(block.batch), key=len)) > 1
    ):
        yield (
            "Windows or other axes are folded into the batch of some blocks. On CUDA, a run fails"
            f" if that batch is above {LARGEST_GRID:,}."
        )
    if has_keys_on_the_grid(block) and not isinstance(block.keys, int):
        yield f"On CUDA, blocks of this width fail on more than {LARGEST_GRID:,} keys."


def _notes(plan: Plan, options: Options) -> list[str]:
    block, context = plan.block, plan.context
    if not context.device.chooses_kernels:
        return []
    kernels = [(route, _kernel(plan, route)) for route in plan.routes]
    notes = list(_limits(plan))
    if not block.precision.is_narrow:
        note = "In float32, fusing saves memory but little time. The gain comes with --float16."
        notes.append(Detail(note))
    elif not context.builds_plans(block):
        return notes
    elif context.is_steady:
        if any(kernel.ampere == "math" for _, kernel in kernels):
            notes.append("Before Hopper, a route on the math kernel can be slower than no fusion.")
    elif any(kernel.hopper == "cudnn" for _, kernel in kernels):
        notes.append(
            "On Hopper and later, cuDNN builds a plan of 45 ms or more for every new length of"
            " these blocks. If lengths vary, set the CUDA provider option sdpa_kernel=19."
        )
    elif options.lengths == "auto" and not (block.cache or block.has_fixed_cache):
        note = (
            "Lengths are taken to vary. If only a few repeat, --lengths steady uses cuDNN on"
            " Hopper: about a quarter less time in attention, after 45 ms or more for each new"
            " shape."
        )
        notes.append(Detail(note))
    return notes
