"""The two orders of an image's axes. ONNX has the channels first, just after the batch."""

import onnx_ir as ir

from onnx_sdpa_fuse.graph.builder import Builder


def last_order(rank: int) -> tuple[int, ...]:
    """Return the permutation that moves the channels to the end."""
    return 0, *range(2, rank), 1


def to_last(builder: Builder, image: ir.Value, rank: int = 4) -> ir.Value:
    return builder.op("Transpose", image, perm=last_order(rank))


def to_first(builder: Builder, image: ir.Value, rank: int = 4) -> ir.Value:
    return builder.op("Transpose", image, perm=(0, rank - 1, *range(1, rank - 1)))


def to_nhwc(builder: Builder, value: ir.Value, rank: int) -> ir.Value:
    """Return an image, or a signal of rank 3 as a column of pixels, with its channels last."""
    moved = to_last(builder, value, rank)
    return moved if rank == 4 else builder.op("Reshape", moved, builder.shape((0, 0, 1, -1)))


def from_nhwc(builder: Builder, image: ir.Value, rank: int) -> ir.Value:
    """The inverse of `to_nhwc`."""
    moved = image if rank == 4 else builder.op("Reshape", image, builder.shape((0, 0, -1)))
    return to_first(builder, moved, rank)
