"""From plans and refusals to the report."""

import onnx_ir as ir

from .block import Band, Block, Refusal
from .graphs import all_nodes, kind, name_of
from .match.search import SOFTMAXES
from .options import Options
from .report import FusedBlock, Report, RouteReport, Unfused
from .routes import AtMost, BiasMatches, Form, Plan, RightPadded, Route, Test
from .targets.base import Kernel

# The first release of onnxruntime that loads each opset, and each version of the file format.
_RELEASE_BY_OPSET = {24: (1, 24), 25: (1, 24), 26: (1, 25), 27: (1, 32), 28: (1, 32)}
_RELEASE_BY_IR_VERSION = {12: (1, 24), 13: (1, 24), 14: (1, 32)}
# Operators of an attention block whose kernel came later than their opset.
_RELEASE_BY_OPERATOR = {"TensorScatter": (1, 25)}


def explain(
    model: ir.Model,
    plans: list[Plan],
    refusals: list[tuple[ir.Node, Refusal]],
    opset: int,
    options: Options,
) -> Report:
    """`model` is not yet changed, and `opset` is what it will have."""
    left = [(kind(node) in SOFTMAXES, _unfused(node, refusal)) for node, refusal in refusals]
    return Report(
        fused=tuple(map(_fused, plans)),
        unfused=tuple(each for is_softmax, each in left if is_softmax),
        kept=tuple(each for is_softmax, each in left if not is_softmax),
        opset_before=model.opset_imports.get("", opset),
        opset_after=opset,
        oldest_onnxruntime=_oldest_onnxruntime(model, plans, opset) if plans else None,
        notes=tuple(dict.fromkeys(note for plan in plans for note in _notes(plan, options))),
    )


def _oldest_onnxruntime(model: ir.Model, plans: list[Plan], opset: int) -> str:
    releases = [r.target.oldest_onnxruntime(p.block, r.form) for p in plans for r in p.routes]
    releases.append(_RELEASE_BY_OPSET.get(opset, (0, 0)))
    releases.append(_RELEASE_BY_IR_VERSION.get(model.ir_version, (0, 0)))
    releases += [_RELEASE_BY_OPERATOR.get(kind(node), (0, 0)) for node in all_nodes(model)]
    return "{}.{}".format(*max(releases))


def _unfused(node: ir.Node, refusal: Refusal) -> Unfused:
    return Unfused(name_of(node), name_of(refusal.node), refusal.reason, refusal.is_attention)


def _fused(plan: Plan) -> FusedBlock:
    block = plan.block
    features = {
        "soft cap": block.cap is not None,
        "sinks": block.sink is not None,
        "cache": block.cache is not None,
        "fixed cache": block.has_fixed_cache,
    }
    return FusedBlock(
        name=name_of(block.anchor),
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
        operator=plan.routes[0].target.operator,
        routes=tuple(_route(plan, route) for route in plan.routes),
        objections=plan.objections,
    )


def _mask(block: Block) -> str:
    band = block.mask.band
    if band is None:
        return f"like {block.mask.resembles}" if block.mask.resembles else "bias"
    parts = [] if band == Band() else [f"window {band.window}" if band.window else "causal"]
    return " + ".join(parts + ["padding"] * bool(block.mask.switches)) or "none"


def _kernel(plan: Plan, route: Route) -> Kernel:
    return route.target.kernel(plan.block, route.form, route.spelling, plan.setting)


def _route(plan: Plan, route: Route) -> RouteReport:
    tests = " and ".join(dict.fromkeys(map(_test, route.form.tests)))
    when = f"if {tests}" if tests else "otherwise" if len(plan.routes) > 1 else "always"
    return RouteReport(when, route.target.operator, _form(route.form), *_kernel(plan, route))


def _test(test: Test) -> str:
    match test:
        case AtMost(meaning=meaning):
            return meaning
        case BiasMatches(causal=True, lengths=True):
            return "the cache is filled from its start"
        case RightPadded() | BiasMatches(lengths=True):
            return "unpadded or right-padded"
    return "unpadded"


def _form(form: Form) -> str:
    parts = {
        "bias": form.bias,
        "causal flag": form.causal,
        "window": form.window,
        "key lengths": form.lengths,
    }
    return " and ".join(name for name, has in parts.items() if has) or "no mask"


def _notes(plan: Plan, options: Options) -> list[str]:
    block, setting = plan.block, plan.setting
    if setting.device == "cpu":
        return []
    kernels = [(route, _kernel(plan, route)) for route in plan.routes]
    notes = []
    if not block.is_half:
        notes.append(
            "In float32, fusing saves memory but little time, and can be slower than no fusion."
            " Convert to float16 first, then fuse."
        )
    elif setting.is_steady:
        if any(kernel.older == "math" for _, kernel in kernels):
            notes.append("Before Hopper, a route on the math kernel can be slower than no fusion.")
    elif any(kernel.hopper == "cudnn" for _, kernel in kernels):
        notes.append(
            "On Hopper and later, cuDNN builds a plan of 45 ms or more for every new length of"
            " these blocks. If lengths vary, set the CUDA provider option sdpa_kernel=19."
        )
    elif options.lengths == "auto" and not (block.cache or block.has_fixed_cache):
        notes.append(
            "Lengths are taken to vary. If only a few repeat, --lengths steady uses cuDNN on"
            " Hopper: about a quarter less time in attention, after 45 ms or more for each new"
            " shape."
        )
    if len(plan.routes) > 1:
        notes.append(
            "On CUDA each guard (an If) holds about 64 MiB, unless the provider option"
            " use_ep_level_unified_stream is 1. On very short inputs guards can cost more time than"
            " they save; --no-guards leaves them out."
        )
    return notes
