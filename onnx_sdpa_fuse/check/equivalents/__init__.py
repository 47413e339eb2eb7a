"""The operators that only CUDA runs, spelled so that the CPU can check the rest of the model.

Each must fail where its kernel does. The tests hold them against recordings of the kernels.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.equivalents import attention, images, layers
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import (
    graph_of,
    input_with_role,
    kind,
    operands,
    opset_of,
)
from onnx_sdpa_fuse.interface.buffers import replays_its_past

Equivalent: TypeAlias = Callable[[Builder, ir.Node], Sequence[ir.Value]]


class _Form(NamedTuple):
    """An equivalent, and the nodes that it is right for: those like the ones this tool emits."""

    equivalent: Equivalent
    inputs: tuple[int, ...]  # How many may be given.
    attributes: str = ""  # Those that it reads.


def missing_operators(model: ir.Model, provider: Provider) -> list[str]:
    """Name the operators in `model` that `provider` lacks, and for which an equivalent can run."""
    return sorted(
        {node.op_type for node in queries.all_nodes(model) if _equivalent(node, provider)}
    )


def replace_missing_operators(model: ir.Model, provider: Provider) -> None:
    found = ((node, _equivalent(node, provider)) for node in queries.all_nodes(model))
    _replace(model, {node: equivalent for node, equivalent in found if equivalent})


def faulty_ands(model: ir.Model, provider: Provider) -> list[ir.Node]:
    return [e for e in queries.all_nodes(model) if provider.mixes_up_ands and kind(e) == "And"]


def replace_faulty_ands(model: ir.Model, provider: Provider) -> None:
    def compared(builder: Builder, node: ir.Node) -> list[ir.Value]:
        return [builder.and_by_comparison(*operands(node))]

    _replace(model, dict.fromkeys(faulty_ands(model, provider), compared))


def _replace(model: ir.Model, equivalents: Mapping[ir.Node, Equivalent]) -> None:
    if not equivalents:
        return
    edit = Edit(model, opset_of(model))
    for node, equivalent in equivalents.items():
        results = equivalent(edit.builder(graph_of(node)), node)
        for old, new in zip(node.outputs, results, strict=False):
            edit.replace(old, new)
    edit.commit()


def _equivalent(node: ir.Node, provider: Provider) -> Equivalent | None:
    if kind(node) == operators.GROUP_QUERY and input_with_role(node, "query_gain"):
        has_epsilons = node.attributes.keys() >= set(operators.HEAD_NORM_EPSILONS)
        return attention.with_feeders_outside if provider == HOST and has_epsilons else None
    if kind(node) == operators.GROUP_QUERY and input_with_role(node, "positions"):
        return (
            attention.with_feeders_outside if provider == HOST and replays_its_past(node) else None
        )
    if kind(node) == operators.CAUSAL_CONV and _keeps_channels_of_its_state_first(node):
        return layers.convolution_on_any_state if provider == HOST else None
    if kind(node) not in EQUIVALENTS or provider.runs(kind(node)):
        return None
    form = EQUIVALENTS[kind(node)]
    fits = len(operands(node)) in form.inputs and node.attributes.keys() <= set(
        form.attributes.split()
    )
    return form.equivalent if fits else None


def _keeps_channels_of_its_state_first(node: ir.Node) -> bool:
    settings = queries.settings_of(node)
    layout = [settings.pop(name, None) for name in ("channels_last", "state_channels_last")]
    is_plain = settings.keys() - {"activation", "dilation"} == {"state_length"}
    return layout == [1, 0] and is_plain and input_with_role(node, "past_state") is not None


EQUIVALENTS = {
    operators.PACKED_MULTI_HEAD: _Form(attention.packed_attention, (5, 6), "num_heads scale"),
    operators.PAGED_ATTENTION: _Form(
        attention.paged_attention, (9, 10), "num_heads kv_num_heads scale"
    ),
    operators.NHWC_CONV: _Form(
        images.convolution, (2,), "kernel_shape group strides dilations pads"
    ),
    operators.GROUP_NORM: _Form(images.group_norm, (3,), "groups activation epsilon"),
    operators.SKIP_GROUP_NORM: _Form(images.group_norm, (4, 5), "groups activation epsilon"),
    operators.BIAS_ADD: _Form(layers.bias_add, (3,)),
    operators.BIAS_SPLIT_GELU: _Form(layers.bias_split_gelu, (2,)),
    operators.SWIGLU: _Form(layers.swiglu, (1,), "activation_alpha"),
}
