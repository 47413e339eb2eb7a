"""Write a model, streaming its weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse.errors import FuseError
from onnx_sdpa_fuse.files import loading, protos
from onnx_sdpa_fuse.graph.tensors import slots

_CHUNK = 2**24
_SMALLEST_EXTERNAL = 1024
# Large tensors start on a boundary that every system can map into memory.
_ALIGNMENT = 2**16
_MOST_INLINE = 2**31 - 2**26  # Protobuf's limit, less some room for the nodes.


def write(
    model: ir.Model, path: Path, data_name: str, *, wants_data: bool = False, chunks: int = 1
) -> bool:
    """Write `model`, and say whether it got the data file `data_name`, in so many `chunks`.

    It does if it has external data, where new weights then go too, if it `wants_data`, or if
    it has outgrown one file.
    """
    stored = list(slots(model))
    wants_data = wants_data or sum(e.nbytes for e, _ in stored if _is_inline(e)) > _MOST_INLINE
    has_data = wants_data or any(isinstance(tensor, ir.ExternalTensor) for tensor, _ in stored)
    if has_data:
        external = [slot for slot in stored if _goes_outside(slot[0], wants_data)]
        shares = _even_shares([tensor.nbytes for tensor, _ in external], chunks)
        for name, share in zip(chunk_names(data_name, chunks), shares, strict=True):
            with (path.parent / name).open("wb") as data:
                for tensor, put in (external[each] for each in share):
                    put(loading.relocated(tensor, path.parent, name, _append(tensor, data)))
    write_graph(model, path)
    return has_data


def chunk_names(data_name: str, count: int) -> list[str]:
    """Name the chunks of a data file as transformers.js does. A browser reads 2 GiB at most."""
    return [f"{data_name}_{number}" if number else data_name for number in range(count)]


def _even_shares(sizes: list[int], count: int) -> list[list[int]]:
    """Deal the indices of `sizes` into `count` lists, whose sizes have about the same sum."""
    shares: list[list[int]] = [[] for _ in range(count)]
    totals = [0] * count
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        emptiest = totals.index(min(totals))
        shares[emptiest].append(index)
        totals[emptiest] += sizes[index]
    return [sorted(share) for share in shares]


def _goes_outside(tensor: ir.TensorProtocol, wants_data: bool) -> bool:
    is_new = wants_data or isinstance(tensor, ir.LazyTensor)
    return isinstance(tensor, ir.ExternalTensor) or (is_new and _is_large(tensor))


def _is_inline(tensor: ir.TensorProtocol) -> bool:
    return _is_large(tensor) and not isinstance(tensor, ir.ExternalTensor)


def _is_large(tensor: ir.TensorProtocol) -> bool:
    """onnxruntime's shape inference reads small tensors, and only from within the graph."""
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _SMALLEST_EXTERNAL


def write_graph(model: ir.Model, path: Path) -> None:
    onnx.save(protos.to_proto(model), path, format="protobuf")


def _append(tensor: ir.TensorProtocol, data: BinaryIO) -> int:
    data.write(bytes(-data.tell() % (_ALIGNMENT if tensor.nbytes > _ALIGNMENT else 16)))
    offset = data.tell()
    if isinstance(tensor, ir.LazyTensor):
        tensor.tofile(data)
    else:
        data.writelines(bytes_of(tensor))
    return offset


def bytes_of(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    """Yield the content of `tensor`, without ever holding a large file's in memory."""
    if not isinstance(tensor, ir.ExternalTensor):
        yield tensor.tobytes()
        return
    # Its own `tofile` declines a file with hard links, which onnxruntime reads.
    with open(tensor.path, "rb") as source:
        source.seek(tensor.offset or 0)
        for start in range(0, tensor.nbytes, _CHUNK):
            size = min(_CHUNK, tensor.nbytes - start)
            if len(chunk := source.read(size)) != size:
                raise FuseError(f"the data file {tensor.path} shrank while it was read")
            yield chunk
