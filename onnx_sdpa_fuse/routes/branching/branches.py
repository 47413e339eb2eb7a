"""Replace the choices of a graph by `If`s, each branch of which holds a whole region of layers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse.facts.idle import cast_source
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.copies import Copier
from onnx_sdpa_fuse.graph.edit import Edit, remove_unused
from onnx_sdpa_fuse.graph.queries import COPY_MARK, operand, produced_by, producers
from onnx_sdpa_fuse.graph.tensors import stored_array
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.routes.branching import choices
from onnx_sdpa_fuse.routes.branching.choices import Tests
from onnx_sdpa_fuse.routes.branching.regions import SMALL, BranchRegion, GraphIndex


@dataclass(frozen=True)
class Brancher:
    edit: Edit
    meanings: Mapping[ir.Value, str]  # What each test says, in words.
    dtype: Callable[[ir.Value], ir.DataType | None]
    needs_no_fence: Callable[[ir.Node], bool]
    all_hold: Callable[[Builder, Sequence[ir.Value]], ir.Value]

    def branch_out(self, graph: ir.Graph) -> None:
        index = GraphIndex(graph)
        regions = list(index.regions())
        renewed: dict[ir.Value, ir.Value] = {}
        for region in regions:
            builder = self.edit.new_builder()
            outputs = self._cascade(region, builder, 0, region.variants[0])
            graph.extend(builder.nodes)
            renewed |= dict(zip(region.results, outputs, strict=True))
        inner = [node for region in regions for node in region.inner]
        for node in inner:
            _detach(node)
        for old, new in renewed.items():
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            new.name, new.doc_string = old.name, old.doc_string
            new.metadata_props.update(old.metadata_props)
        graph.remove(inner)
        remove_unused(value for node in inner for value in index.reads[node])

    def _cascade(
        self, region: BranchRegion, builder: Builder, at: int, tests: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        """An `If` on `tests` between the variant `at` and all the later ones."""
        outputs = builder.node(
            "If",
            self.all_hold(builder, tests),
            outputs=len(region.results),
            then_branch=self._variant(region, at),
            else_branch=self._later_variants(region, at + 1),
        )
        self._declare(outputs, region)
        return outputs

    def _later_variants(self, region: BranchRegion, at: int) -> ir.Graph:
        if not region.variants[at]:
            return self._variant(region, at)
        builder = self.edit.new_builder()
        tests = self._copied(region, region.variants[at], at, builder, f"{COPY_MARK}{at}_test")
        outputs = self._cascade(region, builder, at, tests)
        return ir.Graph([], outputs, nodes=builder.nodes, name=self.edit.names("branch"))

    def _variant(self, region: BranchRegion, at: int) -> ir.Graph:
        builder, outputs = self.edit.new_builder(), []
        for value in self._copied(region, region.results, at, builder, f"{COPY_MARK}{at}"):
            while value in outputs or value.producer() is None or value.graph is not None:
                value = builder.op("Identity", value)
            outputs.append(_fenced(value, builder) if self._may_be_on_the_host(value) else value)
        self._declare(outputs, region)
        words = " and ".join(
            dict.fromkeys(filter(None, map(self.meanings.get, region.variants[at])))
        )
        return ir.Graph(
            [],
            outputs,
            nodes=builder.nodes,
            name=self.edit.names("branch"),
            doc_string=f"if {words}" if region.variants[at] else "otherwise",
        )

    def _declare(self, outputs: Sequence[ir.Value], region: BranchRegion) -> None:
        """So that onnxruntime can optimise what follows."""
        for value, original in zip(outputs, region.results, strict=True):
            value.type, value.shape = original.type, original.shape
            if value.type is None and (dtype := self.dtype(original)):
                value.dtype = dtype

    def _copied(
        self,
        region: BranchRegion,
        values: Sequence[ir.Value],
        at: int,
        builder: Builder,
        suffix: str,
    ) -> list[ir.Value]:
        """Add to `builder` copies of the inner nodes that the variant `at` needs for `values`."""
        picked = _picked(region, region.variants[at])
        nodes = _needed(region, values, picked)
        names = _inherited_names(picked)
        picked |= self._idle_nodes_before(nodes, region.index)
        taken = {value.name for value in region.results} | {
            each.name for each in _shared(region, nodes)
        }

        def renamed(name: str) -> str:
            name = names.get(name, name)
            return name + suffix if at or name in taken else name

        copier = Copier(renamed, picked)
        copies = copier.nodes(nodes)
        _own_small_constants(copies, builder)
        self._fence(copies, region.index, builder)
        builder.nodes += copies
        return [copier[value] for value in values]

    def _idle_nodes_before(
        self, nodes: list[ir.Node], index: GraphIndex
    ) -> dict[ir.Value, ir.Value]:
        """Past outer nodes that onnxruntime removes. It warns if a branch reads from those."""
        found, copied = {}, set(nodes)
        for value in {each for node in nodes for each in index.reads[node]}:
            source = value
            while (node := produced_by(source, "Cast", "Identity")) and node not in copied:
                if cast_source(operand(node), self.dtype(source), self.dtype) is not operand(node):
                    break
                source = found[value] = operand(node)
        return found

    def _fence(self, nodes: list[ir.Node], index: GraphIndex, builder: Builder) -> None:
        """Make outer values safe to read for the nodes that may have no CUDA kernel.

        onnxruntime copies such a node's inputs to the host without waiting until the device has
        written them. It does wait for a Reshape, which moves no data.
        """
        for node in (each for each in nodes if not self.needs_no_fence(each)):
            for position, value in enumerate(node.inputs):
                source = value.producer() if value else None
                if value is None or source not in index.position or source in index.constants:
                    continue
                if queries.is_new(source) or self.dtype(value) is not None:  # Only tensors.
                    node.replace_input_with(position, _fenced(value, builder))

    def _may_be_on_the_host(self, result: ir.Value) -> bool:
        """Nor does it wait while it copies a branch's result from the host to the device."""
        nodes = (result.producer(), *result.consumers())
        is_tensor = not isinstance(result.type, ir.SequenceType | ir.OptionalType)
        return is_tensor and not all(self.needs_no_fence(node) for node in nodes if node)


def _fenced(value: ir.Value, builder: Builder) -> ir.Value:
    return builder.op("Reshape", value, builder.op("Shape", value))


def _own_small_constants(nodes: list[ir.Node], builder: Builder) -> None:
    """onnx infers no shape from an outer constant."""
    for node in nodes:
        for position, value in enumerate(node.inputs):
            is_outer = value is not None and value.graph is not None
            if value and is_outer and (array := stored_array(value, SMALL)) is not None:
                dtype = ir.DataType.from_numpy(array.dtype)
                node.replace_input_with(position, builder.constant(array, dtype))


def _picked(region: BranchRegion, holding: Tests) -> dict[ir.Value, ir.Value]:
    """What each result of a choice is in one variant."""
    picked: dict[ir.Value, ir.Value] = {}
    for node in region.members:
        for result, value in zip(node.outputs, choices.pick(node, holding)[1], strict=True):
            picked[result] = picked.get(value, value)
    return picked


def _inherited_names(picked: Mapping[ir.Value, ir.Value]) -> dict[str, str]:
    """A block's result keeps its name in every variant, where reports and `verify` look for it."""
    return {
        str(value.name): str(result.name)
        for result, value in picked.items()
        if queries.PREFIX in str(value.name)
    }


def _needed(
    region: BranchRegion, values: Sequence[ir.Value], picked: Mapping[ir.Value, ir.Value]
) -> list[ir.Node]:
    """Return the nodes that a branch must copy to compute `values`, in their order."""
    index = region.index

    def copied_sources(wanted: Iterable[ir.Value]) -> list[ir.Node]:
        nodes = producers(picked.get(value, value) for value in wanted)
        return [node for node in nodes if node in region.inner or node in index.sizes]

    found = walk(copied_sources(values), lambda node: copied_sources(index.reads[node]))
    return sorted(found, key=index.position.__getitem__)


def _shared(region: BranchRegion, nodes: list[ir.Node]) -> Iterator[ir.Node | ir.Value]:
    """Those of `nodes`, and their results, that also stay in the outer graph."""
    for node in nodes:
        if node not in region.inner:
            yield node
            yield from node.outputs


def _detach(node: ir.Node) -> None:
    for each in (node, *(inner for body in queries.subgraphs(node) for inner in body.all_nodes())):
        each.resize_inputs(0)
