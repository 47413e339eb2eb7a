"""Declare the sizes of states that an exporter has only named, as in [batch, "128", "4"].

A name proves nothing, and the fused nodes take one size only. Once that is declared, onnxruntime
checks it on each run. A shared cache also fixes the length of a convolution's state.
"""

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.convolutions import TIME, usual_state_length
from onnx_sdpa_fuse.graph.edit import Edit
from onnx_sdpa_fuse.graph.queries import data_results, data_sources, kind, operands, readers
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.report.data import Assumption
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Proposal

_LAYOUT = operators.REARRANGING | operators.CASTS
_ASSUMPTION = "Each state has the fixed size that the result declares. Else the run fails."


def declare_state_sizes(analyses: Analyses) -> Proposal:
    inputs = (each for each in analyses.model.graph.inputs if len(each.shape or ()) > TIME)
    shapes = {each: shape for each in inputs if (shape := _fixed_shape(each, analyses))}
    states = list(filter(_decays, shapes))
    if states or analyses.options.fuses_layers or analyses.options.shared_cache:
        states += filter(_is_convolved, shapes)

    def emit(edit: Edit) -> None:
        def declare(model: ir.Model) -> None:
            for state in states:
                state.shape = shapes[state]

        edit.afterwards(declare)

    return Proposal([Assumption(_ASSUMPTION)], emit, only_prepares=True) if states else Proposal()


def _fixed_shape(value: ir.Value, analyses: Analyses) -> ir.Shape | None:
    """Return a shape that leaves only the batch open, if `value` does not declare one yet."""
    assert value.shape is not None
    batch, *others = value.shape
    names = [str(each) for each in others]
    if analyses.options.shared_cache and _is_convolved(value) and not names[-1].isdecimal():
        names[-1] = str(usual_state_length(value, analyses.main_facts))
    counts_axes = all(name == str(axis) for axis, name in enumerate(names, 1))
    if (
        counts_axes
        or all(isinstance(each, int) for each in others)
        or not all(map(str.isdecimal, names))
    ):
        return None
    return ir.Shape([batch, *map(int, names)])


def _is_convolved(value: ir.Value) -> bool:
    return any(data_results(each, ["Conv"]) for each in data_results(value, ["Concat"]))


def _decays(value: ir.Value) -> bool:
    """Whether `value` is multiplied by an exponential."""
    copies = walk([value], lambda each: data_results(each, _LAYOUT))
    products = (node for each in copies for node in readers(each) if kind(node) == "Mul")
    factors = [each for node in products for each in operands(node)]
    sources = walk(factors, lambda each: data_sources(each, _LAYOUT | operators.CUTS))
    return any(kind(each.producer()) == "Exp" for each in sources)
