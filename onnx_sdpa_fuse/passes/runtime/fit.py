"""Make a model one that the chosen runtime loads, or say why it cannot be."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.backends import releases
from onnx_sdpa_fuse.errors import ConversionError
from onnx_sdpa_fuse.graph import opsets, queries
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.operators import STANDARD_ATTENTION
from onnx_sdpa_fuse.operators.records import Release
from onnx_sdpa_fuse.passes.runtime.large_masks import make_safe, misreading_nodes
from onnx_sdpa_fuse.passes.runtime.large_norms import check_size, norms_to_check
from onnx_sdpa_fuse.passes.runtime.workarounds import tiny_epsilons, workarounds
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal


def check_opset(analyses: Analyses) -> Proposal:
    """Refuse a model that is too old for a flag. With none, the report says why attention stays."""
    options, opset = analyses.options, analyses.opset
    asks = options.fuses_layers or options.float16 or options.skip_padding or options.shared_cache
    if asks and opset < opsets.OLDEST and any(not node.domain for node in analyses.model.graph):
        raise ConversionError(
            f"the model's opset is {opset}, and the oldest that can be rewritten is"
            f" {opsets.OLDEST}. Export it at {opsets.OLDEST} or later"
        )
    return Proposal()


def fit_runtime(analyses: Analyses) -> Proposal:
    model, backend = analyses.model, analyses.backend
    faulty, epsilons = workarounds(analyses), tiny_epsilons(analyses)
    misreading, norms = misreading_nodes(analyses), norms_to_check(analyses)
    has_work = faulty or epsilons or misreading or norms
    if backend.is_onnxruntime and backend.release is None and not has_work:
        return Proposal()
    domains = {node.domain for node in analyses.nodes} | {"", "ai.onnx"}
    version = model.ir_version
    if backend.release is not None:
        _check_needs(model, backend.release)
        version = min(version, releases.newest_ir_version(backend.release))
    unused = [domain for domain in model.opset_imports if domain not in domains]

    def emit(edit: Edit) -> None:
        for node, respell in faulty.items():
            edit.replace(node.outputs[0], respell(edit.builder(queries.graph_of(node)), node))
        for node in misreading:
            make_safe(node, analyses, edit)
        for node, fits in norms.items():
            check_size(node, fits, edit)
        edit.afterwards(relabel)

    def relabel(edited: ir.Model) -> None:
        edited.ir_version = version
        for node, epsilon in epsilons.items():
            node.attributes.add(ir.AttrFloat32("epsilon", epsilon))
        for domain in unused:
            del edited.opset_imports[domain]

    notes = [] if backend.is_onnxruntime else list(_portability_notes(model, domains))
    if epsilons:
        notes.append(
            f"The epsilon of float16 norms is raised to {max(epsilons.values()):g}. Below that,"
            f" {backend.device.title} turns a row of zeros into NaN."
        )
    is_changed = has_work or unused or version != model.ir_version
    return Proposal(notes, emit if is_changed else None)


def _portability_notes(model: ir.Model, domains: set[str]) -> Iterator[str]:
    foreign = sorted(domains - {"", "ai.onnx"} - {each.domain for each in model.functions.values()})
    if foreign:
        names = " and ".join(foreign)
        yield f"The model's own nodes of {names} stay, though they are not standard."
    attentions = (node for node in queries.all_nodes(model) if kind(node) == STANDARD_ATTENTION)
    if any(queries.attribute(node, "softcap") for node in attentions):
        yield "TensorRT's parser takes no Attention with a soft cap."


def _check_needs(model: ir.Model, release: Release) -> None:
    for name, first in releases.needs(model).items():
        if first > release and not name.startswith("IR"):
            raise ConversionError(
                f"the model has {name}, which needs onnxruntime {first}, not {release}."
                " Export it at an earlier opset, with its attention written out"
            )
