"""Read a model file, leaving its external data on disk, or say what is wrong with it."""

import os
import re
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import protos
from onnx_sdpa_fuse.graph.tensors import slots

_DATA_NAMES = "onnx_sdpa_fuse.data_names"
# How files that are mistaken for models start.
_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model with 'git lfs pull'",
    rb"PK\x03\x04": "a PyTorch checkpoint or zip archive; export it with torch.onnx.export",
    rb"....ORTM": "in onnxruntime's .ort format; fuse the .onnx file that it was made from",
    rb"\x80": "a PyTorch checkpoint or pickle; export it with torch.onnx.export",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"[ -~\s]{32}|\s*(<|\{|ir_version)": "text, and so not an ONNX model in its binary format",
}


def load(path: Path) -> ir.Model:
    try:
        proto = _parse(path)
    except OSError as error:
        raise FuseError(f"cannot read {path}: {error.strerror}") from error
    try:
        model = protos.from_proto(proto)
    except FuseError as error:
        raise FuseError(f"{path}: {error}") from error
    model.meta[_DATA_NAMES] = {os.fspath(each.location) for each in external_tensors(model)}
    for tensor, put in slots(model):
        if isinstance(tensor, ir.ExternalTensor):
            put(_located(tensor, path))
    return model


def _parse(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise FuseError(f"{path} is empty")
    for signature, what in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            raise FuseError(f"{path} is {what}")
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise FuseError(f"{path} is cut off, or is not an ONNX model") from error
    if not (proto.graph.output and proto.opset_import):
        raise FuseError(f"{path} is cut off, or is not an ONNX model: it has no outputs or opset")
    return proto


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    return [tensor for tensor, _ in slots(model) if isinstance(tensor, ir.ExternalTensor)]


def data_files(model: ir.Model) -> set[Path]:
    return {Path(tensor.path) for tensor in external_tensors(model)}


def data_names(model: ir.Model) -> set[str]:
    """Return what the file of `model` calls its data files, whatever those link to."""
    return set(model.meta.get(_DATA_NAMES, ()))


def relocated(
    tensor: ir.TensorProtocol, folder: Path, location: str, offset: int | None
) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        location,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
        base_dir=folder,
    )


def _located(tensor: ir.ExternalTensor, model_path: Path) -> ir.ExternalTensor:
    """`tensor`, pointing at the real file behind any symlink, which is checked to hold it."""
    location, folder = os.fspath(tensor.location), model_path.parent.resolve()
    is_inside = Path(os.path.normpath(folder / location)).is_relative_to(folder)
    real = (
        Path(os.path.realpath(folder / location))
        if is_inside and "\0" not in location
        else folder.parent
    )
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    home = next(
        (each for each in (folder, model_path.resolve().parent) if real.is_relative_to(each)), None
    )
    if home is None or not is_inside or os.path.isabs(location):
        raise FuseError(f"the data path '{location}' of {model_path} leaves the model's folder")
    if not real.is_file():
        raise FuseError(f"the data file '{location}' of {model_path} is missing")
    offset = tensor.offset or 0
    if offset < 0 or tensor.length not in (None, 0, tensor.nbytes):
        raise FuseError(f"the tensor '{tensor.name}' of {model_path} has a wrong offset or length")
    if real.stat().st_size < offset + tensor.nbytes:
        raise FuseError(
            f"the data file '{location}' of {model_path} is too short for '{tensor.name}'"
        )
    return relocated(tensor, home, real.relative_to(home).as_posix(), tensor.offset)
