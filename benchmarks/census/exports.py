"""Build one architecture with seeded random weights, and export it. Only this file needs torch."""

import importlib

import onnx_ir as ir
import torch
import transformers

from models import exporting

from .shrinking import shrunk
from .table import Dimension

_MOST_OUTPUTS = 2  # Such as logits and boxes. The later ones are states from within the model.


class _ByName(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs):
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        tensors = [each for each in result.values() if isinstance(each, torch.Tensor)]
        return tuple(tensors[:_MOST_OUTPUTS])


def export(architecture, exporter):
    """Return an `onnx_ir.Model` from "script" or "dynamo"."""
    torch.manual_seed(0)
    with torch.no_grad():
        job = _job(architecture, _model(architecture))
        if exporter == "script":
            return job.with_torchscript()
    model = job.with_dynamo().model
    # Bytes are counted by the names of dimensions, and dynamo makes up its own.
    for value, axes in zip(model.graph.inputs, job.axes, strict=True):
        sizes = enumerate(value.shape)
        value.shape = ir.Shape([size if isinstance(size, int) else axes[at] for at, size in sizes])
    return model


def _model(architecture):
    library, _, name = architecture.class_name.rpartition(".")
    if library:
        model = getattr(importlib.import_module(library), name)(**architecture.settings)
    else:
        kind = getattr(transformers, name)
        settings = shrunk(kind.config_class().to_dict(), architecture.settings)
        if "use_cache" in settings:
            settings["use_cache"] = architecture.inputs in ("cache", "states")
        if "num_experts_per_tok" in settings:
            settings["experts_implementation"] = "batched_mm"  # torch cannot export the default.
        model = kind(kind.config_class.from_dict(settings))
    exporting.make_weights_distinct(model)
    return model.eval()


def _job(architecture, model):
    if architecture.inputs == "cache":
        return exporting.with_cache(model)
    if architecture.inputs == "states":
        return exporting.with_states(model)
    shapes = architecture.shapes()
    inputs = {name: _example(name, shape) for name, shape in shapes.items()}
    axes = [
        {at: size.name for at, size in enumerate(shape) if isinstance(size, Dimension)}
        for shape in shapes.values()
    ]
    module = _ByName(model, list(inputs))
    return exporting.Export(module, inputs, axes, _settle_batch_norms(module, inputs))


def _example(name, shape):
    sizes = [size.traced if isinstance(size, Dimension) else size for size in shape]
    if name.endswith("mask"):
        return torch.ones(sizes, dtype=torch.int64).tril(sizes[-1] - 2)
    if name.endswith(("input_ids", "labels", "bbox")):
        return torch.full(sizes, 5)
    # Pix2Struct's patches start with their row and column.
    return torch.rand(sizes) if name == "flattened_patches" else torch.randn(sizes)


def _settle_batch_norms(module, inputs):
    """Give batch norms the statistics of one run, as training would, and name its outputs."""
    for each in module.modules():
        if isinstance(each, torch.nn.modules.batchnorm._BatchNorm):
            each.momentum, each.training = 1.0, True
    outputs = module(list(inputs.values()))
    module.eval()
    return [f"output_{index}" for index in range(len(outputs))]
