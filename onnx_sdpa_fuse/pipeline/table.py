"""Every stage, in its order. A test holds that order against what each must follow."""

import dataclasses
import functools

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.check.calibration.trial import Trials
from onnx_sdpa_fuse.passes import expose
from onnx_sdpa_fuse.passes.attention.device_masks import build_masks_on_device
from onnx_sdpa_fuse.passes.attention.fuse import fuse_attention
from onnx_sdpa_fuse.passes.attention.key_padding import pad_the_parts_of_biases
from onnx_sdpa_fuse.passes.cache.empty_rows import drop_zeroing_of_empty_rows
from onnx_sdpa_fuse.passes.cache.position_biases import respell_position_biases
from onnx_sdpa_fuse.passes.cache.position_input import add_position_input
from onnx_sdpa_fuse.passes.cache.share import count_positions_from_the_past, share_cache
from onnx_sdpa_fuse.passes.feeders import stages as feeders
from onnx_sdpa_fuse.passes.feeders.unrolled_windows import join_windows
from onnx_sdpa_fuse.passes.layers import stages as layers
from onnx_sdpa_fuse.passes.layers.hybrids import stages as hybrids
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.fuse import (
    fuse_delta_rules,
    report_delta_rules,
)
from onnx_sdpa_fuse.passes.layers.hybrids.state_sizes import declare_state_sizes
from onnx_sdpa_fuse.passes.layers.images import stages as images
from onnx_sdpa_fuse.passes.layers.images.signals import put_signals_last
from onnx_sdpa_fuse.passes.layers.images.sinking import sink_transposes
from onnx_sdpa_fuse.passes.padding.skip import skip_padding
from onnx_sdpa_fuse.passes.plain.types import declare_types
from onnx_sdpa_fuse.passes.plain.weights import store_weights
from onnx_sdpa_fuse.passes.precision.convert import convert_to_float16, has_layers_to_convert
from onnx_sdpa_fuse.passes.respelling import respell_softmax
from onnx_sdpa_fuse.passes.runtime.fit import check_opset, fit_runtime
from onnx_sdpa_fuse.passes.runtime.presents import free_unread_presents
from onnx_sdpa_fuse.passes.runtime.size_checks import check_assumed_sizes
from onnx_sdpa_fuse.passes.runtime.transposed_products import part_transposed_products
from onnx_sdpa_fuse.passes.runtime.widening import widen_model, widen_nodes
from onnx_sdpa_fuse.pipeline.advice import advise
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal
from onnx_sdpa_fuse.rewriting.stages import Stage


def _layers(now: Analyses) -> bool:
    return now.options.fuses_layers


def _shares(now: Analyses) -> bool:
    return bool(now.options.shared_cache)


def _layers_or_shares(now: Analyses) -> bool:
    return _layers(now) or _shares(now)


def _converts(now: Analyses) -> bool:
    return now.options.float16 or (now.options.fast and bool(now.backend.device.fast_precision))


def _moves_biases(now: Analyses) -> bool:
    return now.options.fast and now.backend.device.bias_costs_a_pass


def _puts_channels_last(now: Analyses) -> bool:
    can = now.options.fast and not now.backend.objection(operators.NHWC_CONV)
    return can and not now.has_joined_layers and images.has_images(now.model)


def _layers_will_convert(now: Analyses) -> bool:
    return _converts(now) and has_layers_to_convert(now)


def _advise(now: Analyses) -> Proposal:
    preparing = (count_positions_from_the_past, respell_position_biases, drop_zeroing_of_empty_rows)
    return advise(now, (*preparing, share_cache), skip_padding)


# The conversion needs the trials of one model, so `stages_after` puts its pass in.
_CONVERT = Stage(
    "convert", lambda now: Proposal(), _converts, ("prepare conversion", "store wide weights")
)

STAGES = (
    Stage("check the opset", check_opset),
    Stage("inline", expose.inline_functions),
    Stage("spell out SDPA", expose.spell_out_sdpa, after=("inline",)),
    Stage("widen the model", widen_model, after=("spell out SDPA",)),
    Stage("respell Softmax", respell_softmax, after=("inline",)),
    Stage("respell repeats", feeders.respell_repeats, after=("respell Softmax",)),
    Stage("count positions", count_positions_from_the_past, _shares, after=("respell repeats",)),
    Stage("position biases", respell_position_biases, _shares, after=("count positions",)),
    Stage("empty rows", drop_zeroing_of_empty_rows, _shares, after=("position biases",)),
    Stage("state sizes", declare_state_sizes, after=("inline",)),
    Stage("delta rule", fuse_delta_rules, after=("state sizes",)),
    Stage("gated norms", hybrids.fuse_gated_norms, hybrids.has_delta_rules, ("delta rule",)),
    Stage(
        "short convolutions", hybrids.fuse_short_convolutions, _layers_or_shares, ("state sizes",)
    ),
    Stage("masked biases", feeders.part_masked_biases, after=("position biases",)),
    Stage("unrolled windows", join_windows, _layers, after=("respell Softmax",)),
    Stage("idle nodes", layers.drop_idle_nodes, _layers),
    Stage("idioms", layers.fuse_idioms, _layers, after=("idle nodes",)),
    Stage("head norms", layers.move_head_norms, _layers, after=("idioms",)),
    Stage("biases in weights", layers.rearrange_weights, _moves_biases, after=("idioms",)),
    Stage(
        "early experts",
        layers.fuse_experts_early,
        lambda now: _layers(now) and _converts(now),
        ("idioms",),
    ),
    Stage("prepare conversion", layers.before_float16, _layers_will_convert),
    Stage("store wide weights", store_weights, _converts, ("biases in weights", "early experts")),
    _CONVERT,
    Stage("report delta rules", report_delta_rules, after=("delta rule", "convert")),
    Stage("experts", layers.fuse_experts, _layers, after=("idioms", "convert")),
    Stage("routers", layers.fuse_routers, _layers, after=("experts",)),
    Stage("signals", put_signals_last, _puts_channels_last, after=("convert",)),
    Stage("channels last", images.convolutions_and_norms, _puts_channels_last, after=("convert",)),
    Stage("sink transposes", sink_transposes, _puts_channels_last, ("channels last",)),
    Stage("cancel transposes", images.cancel_transposes, _puts_channels_last, ("sink transposes",)),
    Stage("free transposes", images.free_transposes, _puts_channels_last, ("cancel transposes",)),
    Stage("join group norms", images.join_group_norms, _puts_channels_last, ("cancel transposes",)),
    Stage("feeders", feeders.fuse_feeders, after=("convert", "respell repeats")),
    Stage("tidy feeders", feeders.tidy_feeders, after=("feeders",)),
    Stage("join projections", feeders.join_projections, _layers_or_shares, ("tidy feeders",)),
    Stage("join gates", hybrids.join_gates, _layers_or_shares, ("gated norms", "tidy feeders")),
    Stage("join neighbours", layers.join_neighbours, _layers, after=("idioms", "convert")),
    Stage("skip padding", skip_padding, lambda now: now.options.skip_padding, ("join neighbours",)),
    Stage("share cache", share_cache, _shares, after=("count positions", "join projections")),
    Stage("advice", _advise, after=("join projections", "join neighbours")),
    Stage("share lookups", feeders.share_lookups, after=("tidy feeders", "skip padding", "advice")),
    Stage("masks on the device", build_masks_on_device, after=("skip padding", "share cache")),
    Stage(
        "attention", fuse_attention, after=("tidy feeders", "skip padding", "share cache", "advice")
    ),
    Stage("key padding", pad_the_parts_of_biases, after=("attention",)),
    # The new positions of a shared cache have shapes that prove more.
    Stage(
        "join again",
        layers.join_neighbours,
        lambda now: _layers(now) and _shares(now),
        ("share cache",),
    ),
    Stage("biases and gates", layers.join_biases_and_gates, _moves_biases, after=("attention",)),
    Stage("fold shapes", layers.fold_shapes, _layers_or_shares, after=("biases and gates",)),
    Stage(
        "free presents", free_unread_presents, lambda now: now.takes_head_norms, ("fold shapes",)
    ),
    Stage("widen", widen_nodes, after=("attention",)),
    Stage("part products", part_transposed_products, after=("widen",)),
    Stage("declare types", declare_types, after=("widen",)),
    Stage("store weights", store_weights, after=("biases and gates",)),
    Stage("check sizes", check_assumed_sizes, after=("fold shapes", "store weights")),
    Stage("fit the runtime", fit_runtime, after=("store weights",)),
)


def stages_after(trials: Trials) -> list[Stage]:
    """Return the stages, with a conversion that knows how the earlier ones have failed."""
    convert = functools.partial(
        convert_to_float16, calibrate=trials.ranges, problems=trials.problems
    )
    return [dataclasses.replace(e, decide=convert) if e is _CONVERT else e for e in STAGES]


# These give a decoder an input for its positions, before the stages run on it.
GIVING_POSITIONS = (
    expose.inline_functions,
    expose.spell_out_sdpa,
    respell_softmax,
    respell_position_biases,
    drop_zeroing_of_empty_rows,
    add_position_input,
)
