"""A Resize of a small image with its channels last, as one matrix product for each side.

CUDA's own kernel takes two to three times as long, and interpolates only the last two axes. Each
matrix is what the same Resize makes of an identity matrix, so every mode keeps its meaning.
"""

import onnx_ir as ir

from onnx_sdpa_fuse.backends.kernels import is_aligned
from onnx_sdpa_fuse.facts.store import READING_LIMIT, Facts, fresh
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import attribute, operand, optional_input, settings_of
from onnx_sdpa_fuse.graph.tensors import FLOAT, stored_array
from onnx_sdpa_fuse.precisions import NARROW_TYPES
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

_SCALES, _SIZES = 2, 3
_HEIGHT, _WIDTH = 2, 3
# These leave an axis as it is when its size stays.
_TRANSFORMATIONS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
_FEWEST_CHANNELS = 32
# A matrix grows by the square of its side, and so does the work of the product.
_LONGEST_SIDE = 512
# From this scale on, every side of two or more pixels grows.
_SURELY_GROWING = 1.5


def can_resize(node: ir.Node, facts: Facts) -> bool:
    before, after = facts.shape(operand(node)), facts.shape(node.outputs[0])
    if (
        len(before) != 4
        or before[:2] != after[:2]
        or facts.dtype(operand(node)) not in NARROW_TYPES
    ):
        return False
    channels, wanted = before[1], optional_input(node, _SIZES)
    return (
        isinstance(channels, int)
        and channels >= _FEWEST_CHANNELS
        and is_aligned(channels)
        and all(sizes.at_most(side, _LONGEST_SIDE) for side in before[_HEIGHT:])
        and attribute(node, "axes") is None
        and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        and attribute(node, "coordinate_transformation_mode", "half_pixel") in _TRANSFORMATIONS
        and (facts.shape(wanted) == (4,) if wanted else _scales_change_their_axes(node, facts))
    )


def _scales_change_their_axes(node: ir.Node, facts: Facts) -> bool:
    """onnxruntime only copies a tensor whose shape stays, as an identity matrix's would at 1.1."""
    scales = stored_array(operand(node, _SCALES), READING_LIMIT)
    if scales is None or (scales[:_HEIGHT] != 1).any():
        return False
    sides = facts.shape(operand(node))[_HEIGHT:]
    return all(
        not 1 < scale < _SURELY_GROWING or (isinstance(side, int) and int(side * scale) > side)
        for side, scale in zip(sides, scales[_HEIGHT:], strict=True)
    )


def resized(builder: Builder, node: ir.Node, image: ir.Value, facts: Facts) -> ir.Value:
    """Return the result of `node` for `image`. Both have their channels last."""
    batch, channels, height, width = facts.shape(operand(node))
    dtype = facts.dtype(operand(node)) or FLOAT
    down = _matrix(builder, node, _HEIGHT, height, dtype)
    across = _matrix(builder, node, _WIDTH, width, dtype)
    new_height, new_width = (
        size if isinstance(size, int) else fresh(matrix, 0)
        for size, matrix in zip(facts.shape(node.outputs[0])[2:], (down, across), strict=True)
    )
    wider = builder.op("MatMul", across, image)
    rows = builder.reshape(
        wider, (batch, height, new_width, channels), (batch, height, new_width * channels)
    )
    return builder.reshape(
        builder.op("MatMul", down, rows),
        (batch, new_height, new_width * channels),
        (batch, new_height, new_width, channels),
    )


def _matrix(builder: Builder, node: ir.Node, axis: int, size: Size, dtype: ir.DataType) -> ir.Value:
    """Return [new size, size]: the share of each old pixel in each new one, along `axis`."""
    places = builder.range(size)
    is_diagonal = builder.op("Equal", builder.reshape(places, (size,), (1, 1, size, 1)), places)
    inputs = [builder.cast(is_diagonal, FLOAT), *node.inputs[1:]]
    if (wanted := optional_input(node, _SIZES)) is not None:
        before, after = builder.shape((1, 1)), builder.shape((size,))
        at = _SIZES
    else:
        wanted, at = operand(node, _SCALES), _SCALES
        before, after = builder.constant([1, 1]), builder.constant([1])
    own = builder.slice(wanted, 0, axis, axis + 1)
    inputs[at] = builder.op("Concat", before, own, after, axis=0)
    shares = builder.op("Resize", *inputs, **settings_of(node))
    return builder.cast(builder.op("Flatten", shares, axis=3), dtype)
