"""Run the stages on a decoder that is first given an input for its positions."""

import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.graph import validation
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.pipeline.run import run_stages
from onnx_sdpa_fuse.pipeline.table import GIVING_POSITIONS
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import commit


def run_stages_with_positions(model: ir.Model, options: Options) -> None:
    """Raises `UnprovenError` if the model cannot take such an input."""
    validation.sort(model.graph)
    analyses = Analyses(model, dataclasses.replace(options, fast=False))
    for prepare in GIVING_POSITIONS:
        try:
            analyses = commit(analyses, prepare(analyses))
        except Refusal as refusal:
            raise UnprovenError("it cannot be given an input for positions") from refusal
    run_stages(model, options)
