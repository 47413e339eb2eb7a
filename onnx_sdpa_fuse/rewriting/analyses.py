"""All that passes and checks may ask about a model. Each answer is computed when first needed."""

import functools
from collections.abc import Iterable

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.match.feeders import with_head_norms
from onnx_sdpa_fuse.attention.search import search
from onnx_sdpa_fuse.backends.cuda_graphs import capture_blocker
from onnx_sdpa_fuse.backends.device import Provider
from onnx_sdpa_fuse.backends.releases import HEAD_NORMS
from onnx_sdpa_fuse.facts.infer import ModelFacts, infer, infer_assuming
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph import validation
from onnx_sdpa_fuse.graph.earlier_runs import checks_sizes, is_attention_loop, is_guard
from onnx_sdpa_fuse.graph.queries import all_nodes, graph_of, is_new, kind, opset_of, subgraphs
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.interface.description import Interface, describe
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.report.stamp import is_stamped
from onnx_sdpa_fuse.rewriting import assumptions
from onnx_sdpa_fuse.rewriting.opset_limits import opset_objection
from onnx_sdpa_fuse.symbolic.sizes import Size


class Analyses:
    """The analyses of a model as it stands. An edit of the model calls for `after_edit`."""

    def __init__(
        self, model: ir.Model, options: Options, earlier: ModelFacts | None = None
    ) -> None:
        self.model, self.options = model, options
        self.backend = options.backend
        self.opset: int = opset_of(model)
        # Whether the original ran on the host in a type for which new nodes may lack a kernel.
        self.must_stay_on_the_host = False
        # Whether a mild fill is taken to hide its key without proof. A shared cache needs that.
        self.assumes_fills_hide = bool(options.shared_cache)
        self._facts: ModelFacts | None = None
        self._earlier = earlier
        self._copies: list[Analyses] = []
        self._opset_objections: dict[int, str] = {}

    def after_edit(self, *, keeps_facts: bool = True) -> "Analyses":
        """Return the analyses of the edited model, which reuse the facts that still hold."""
        earlier = (self._facts or self._earlier) if keeps_facts else None
        after = Analyses(self.model, self.options, earlier)
        after.must_stay_on_the_host = self.must_stay_on_the_host
        return after

    def assuming(self, equal: Iterable[tuple[Size, Size]]) -> "Analyses":
        """Return a copy in which each pair of the inputs' sizes is equal. This stays as it is."""
        copy = self.after_edit()
        copy._facts = infer_assuming(self.facts, self.model, equal)
        self._copies.append(copy)  # It may find further namesakes, on which an edit then rests.
        return copy

    def assuming_fills_hide(self) -> "Analyses":
        """Return a copy in which every mild fill hides its key."""
        if all(block.hiding.unproven is None for block in self.blocks):
            return self
        copy = self.after_edit()
        copy._facts, copy.assumes_fills_hide = self.facts, True
        return copy

    def note_assumptions(self) -> None:
        """Keep what the facts assume with the model, as an edit is about to rest on them."""
        if self._facts is not None:
            assumptions.note(self._facts)
        for copy in self._copies:
            copy.note_assumptions()

    @functools.cached_property
    def nodes(self) -> list[ir.Node]:
        """Of all graphs and functions. Most stages only look these over, and find no work."""
        return list(all_nodes(self.model))

    @property
    def facts(self) -> ModelFacts:
        if self._facts is None:
            self._facts, self._earlier = infer(self.model, self._earlier), None
        return self._facts

    @property
    def main_facts(self) -> Facts:
        """The facts of the main graph."""
        return self.facts[self.model.graph]

    @functools.cached_property
    def matches(self) -> list[tuple[ir.Node, list[Block] | Refusal]]:
        """Each candidate for attention, with its blocks or the reason why it has none."""
        found = search(self.facts, self.settled, assumes_fills_hide=self.assumes_fills_hide)
        return [(node, self._extended(match)) for node, match in found]

    @functools.cached_property
    def settled(self) -> set[ir.Node]:
        """The attention nodes that this tool has chosen already, in this run or an earlier one."""
        nodes = [node for node in self.nodes if kind(node) in operators.ATTENTIONS]
        if not nodes or is_stamped(self.model):
            return set(nodes)
        ours = (node for node in self.nodes if is_guard(node) or is_attention_loop(node))
        bodies = {body for node in ours for body in subgraphs(node)}
        return {node for node in nodes if node.graph in bodies or is_new(node)}

    @functools.cached_property
    def may_be_a_result(self) -> bool:
        """Whether it came with this tool's stamp, or with nodes that few exporters write."""
        unusual = operators.FUSED - operators.NORMS - {"Gelu"}
        found = (node for node in self.nodes if kind(node) in unusual or checks_sizes(node))
        return is_stamped(self.model) or not all(map(is_new, found))

    def _extended(self, match: list[Block] | Refusal) -> list[Block] | Refusal:
        if isinstance(match, Refusal) or not self.takes_head_norms:
            return match
        facts = self.facts[graph_of(match[0].node)]
        return [with_head_norms(each, facts) for each in match]

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return [block for _, match in self.matches if isinstance(match, list) for block in match]

    @functools.cached_property
    def interface(self) -> Interface:
        return describe(self.model, self.facts, self.blocks)

    @property
    def takes_head_norms(self) -> bool:
        """Whether attention may apply the norms of query and key, which the host cannot."""
        backend = self.backend
        return self.options.fast and backend.is_onnxruntime and backend.has_feature(HEAD_NORMS)

    def capture_blocker(self, provider: Provider) -> str | None:
        """Why a run is not expected to be accepted for a captured graph; None if it is."""
        return capture_blocker(self.model, provider, lambda: self.main_facts)

    @functools.cached_property
    def has_joined_layers(self) -> bool:
        """Whether onnxruntime joins quantised layers from several nodes as it loads the model.

        It does so only within one graph, so such layers must not be copied into branches.
        """
        quantising = ("DequantizeLinear", "DynamicQuantizeLinear")
        products = (node for node in self.nodes if kind(node) in operators.MIXING)
        return any(kind(each) in quantising for node in products for each in node.predecessors())

    @functools.cached_property
    def has_dynamic_scales(self) -> bool:
        """Whether the model quantises activations by a scale that it takes over all tokens."""
        return any("DynamicQuantize" in node.op_type for node in self.nodes)

    def opset_objection(self, wanted: int) -> str:
        """Say why the model cannot have at least the opset `wanted`; empty if it can."""
        if wanted not in self._opset_objections:
            found = opset_objection(self.model, self.facts, self.backend, wanted)
            self._opset_objections[wanted] = found
        return self._opset_objections[wanted]


def analyses_of(model: ir.Model) -> Analyses:
    """Validate and sort a model that no pass has seen, and return its analyses."""
    validation.validate(model)
    validation.sort(model.graph)
    analyses = Analyses(model, Options())
    analyses.assumes_fills_hide = True  # The checks ask only what a mask is meant to do.
    return analyses
