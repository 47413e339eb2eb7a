"""The Python interface."""

import copy
import dataclasses
from typing import Protocol, TypeVar, Unpack, cast

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.check.running import loads
from onnx_sdpa_fuse.errors import ConversionError
from onnx_sdpa_fuse.files import protos
from onnx_sdpa_fuse.graph import validation
from onnx_sdpa_fuse.graph.copies import copy_of, restore
from onnx_sdpa_fuse.options import Keywords, Options
from onnx_sdpa_fuse.pipeline.run import run_stages
from onnx_sdpa_fuse.report.report import Report


class Program(Protocol):
    """What `torch.onnx.export(..., dynamo=True)` returns."""

    model: ir.Model


AnyModel = TypeVar("AnyModel", bound=onnx.ModelProto | ir.Model | Program)


def fuse_sdpa(model: AnyModel, **options: Unpack[Keywords]) -> AnyModel:
    """Fuse the attention in `model`, and return the kind of object that was given.

    An `onnx.ModelProto` is left as it is and a new one returned. An `onnx_ir.Model` or a
    `torch.onnx.ONNXProgram` is changed in place.
    """
    graph = _as_ir(model)
    original = model if isinstance(model, onnx.ModelProto) else _backup(graph)
    _, _, proto = _fuse(graph, original, Options(**options))
    if not isinstance(model, onnx.ModelProto):
        return model
    return cast(AnyModel, copy.deepcopy(model) if proto is None else proto)


def analyze(model: onnx.ModelProto | ir.Model | Program, **options: Unpack[Keywords]) -> Report:
    """What `fuse_sdpa` would do with the same options. `model` is not changed."""
    graph = _as_ir(model)
    if not isinstance(model, onnx.ModelProto):
        graph = _backup(graph)
    return run_stages(graph, Options(**options))[0]


@dataclasses.dataclass
class FuseSdpaResult(ir.passes.PassResult):
    report: Report


class FuseSdpaPass(ir.passes.InPlacePass):
    """`fuse_sdpa` as an onnx-ir pass. `report` holds the last one, also within a PassManager."""

    def __init__(self, **options: Unpack[Keywords]) -> None:
        super().__init__()
        self._options = Options(**options)
        self.report: Report | None = None

    def __call__(self, model_or_result: ir.Model | ir.passes.PassResult, /) -> FuseSdpaResult:
        result = super().__call__(model_or_result)
        assert isinstance(result, FuseSdpaResult)
        return result

    def call(self, model: ir.Model) -> FuseSdpaResult:
        self.report, is_changed, _ = _fuse(model, _backup(model), self._options)
        return FuseSdpaResult(model, is_changed, self.report)


def _fuse(
    model: ir.Model, original: onnx.ModelProto | ir.Model, options: Options
) -> tuple[Report, bool, onnx.ModelProto | None]:
    """Run the stages, and make sure that the result loads wherever `original` does.

    Returns the report, whether `model` changed, and then also its proto if `original` is one.
    """
    report, is_changed = run_stages(model, options)
    proto = protos.to_proto(model) if is_changed and isinstance(original, onnx.ModelProto) else None
    wanted = options.backend.checked_on
    is_checked = is_changed and not loads.is_too_new(report)
    if is_checked and (problem := loads.problem_in_memory(original, model, wanted, proto)):
        if isinstance(original, ir.Model):
            restore(model, original)
        raise ConversionError(problem)
    return report, is_changed, proto


def _backup(model: ir.Model) -> ir.Model:
    validation.validate(model)
    return copy_of(model)


def _as_ir(model: object) -> ir.Model:
    if isinstance(model, onnx.ModelProto):
        return protos.from_proto(model)
    inner = getattr(model, "model", model)
    if not isinstance(inner, ir.Model):
        kinds = "an onnx.ModelProto, an onnx_ir.Model or a torch.onnx.ONNXProgram"
        raise TypeError(f"expected {kinds}, not {type(model).__name__}")
    return inner
