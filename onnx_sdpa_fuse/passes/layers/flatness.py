"""Whether the groups of a norm may be flat: far from 0, for how little they vary.

Some kernels take the variance as `mean(x * x) - mean(x) ** 2`, which cancels on such a group. A
flat image gives one, unless layers with different filters have made the group's channels.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, kind, operand, operands, producers
from onnx_sdpa_fuse.graph.tensors import Array, ConvertedTensor, stored_tensor, tensor_array
from onnx_sdpa_fuse.graph.walk import walk

# Few channels are alike by chance. A convolution's padding helps, as it makes the border differ.
_FEWEST_CHANNELS, _FEWEST_WITH_A_BORDER = 8, 4
_NEAREST = 16  # Values, among which such a convolution is looked for.
# Up to this ratio of mean and deviation, the kernel loses no more than float16 has lost already.
_FLATTEST = 32
_COLOURS = 16  # Images, each of which lights one input channel.
_LAYERS = ("Conv", "MatMul", "Gemm")
_LOOKUPS = ("Gather", operators.QUANTISED_GATHER)
# These multiply a value by a gate or a gain. The product is uneven if one of its factors is.
_GATING = {"Mul", "Relu", *operators.GELUS}
_KEEPING = operators.COPYING | operators.CASTS | {"Resize", "AveragePool", "MaxPool"}


class Flatness:
    """Norms on one residual stream share the work."""

    def __init__(self) -> None:
        self._is_flat: dict[tuple[ir.Value, int, float], bool] = {}
        self._responses = functools.cache(_responses)

    def may_be_flat(self, image: ir.Value, size: int, epsilon: float, facts: Facts) -> bool:
        """`size` is the number of channels in a group."""
        if size < (_FEWEST_WITH_A_BORDER if _has_a_border(image, facts) else _FEWEST_CHANNELS):
            return True

        def step(value: ir.Value) -> list[ir.Value]:
            return [] if (value, size, epsilon) in self._is_flat else self._summands(value, facts)

        passed = []
        for value in walk([image], step):
            is_flat = self._is_flat.get((value, size, epsilon))
            if is_flat or (is_flat is None and self._adds_a_level(value, size, epsilon, facts)):
                self._is_flat[image, size, epsilon] = True
                return True
            passed.append((value, size, epsilon))
        self._is_flat |= dict.fromkeys(passed, False)
        return False

    def _adds_a_level(self, value: ir.Value, size: int, epsilon: float, facts: Facts) -> bool:
        """Whether `value` itself, apart from its summands, may add the same to a whole group."""
        node = value.producer()
        if node is not None and kind(node) in _LAYERS:
            responses = self._responses(node)
            return not responses or any(_are_alike(each, size, 0) for each in responses)
        if (bias := _elements(value)) is not None:
            channels = np.resize(bias, max(bias.size, size))
            return _are_alike(channels[:, None], size, epsilon)
        return not _summands(value, facts)

    def _summands(self, value: ir.Value, facts: Facts) -> list[ir.Value]:
        return _summands(value, facts)


class RowFlatness(Flatness):
    """For LayerNorm, whose one group is a row of a transformer's residual stream."""

    def __init__(self, is_layer_norm: Callable[[ir.Value, Facts], bool]) -> None:
        super().__init__()
        self._is_layer_norm = functools.cache(is_layer_norm)

    def _summands(self, value: ir.Value, facts: Facts) -> list[ir.Value]:
        return [] if self._is_layer_norm(value, facts) else _summands(value, facts)

    def _adds_a_level(self, value: ir.Value, size: int, epsilon: float, facts: Facts) -> bool:
        node = value.producer()
        if self._is_layer_norm(value, facts) or kind(node) == operators.QUANTISED_MATMUL:
            return False
        if node is not None and value not in facts.constants:
            if kind(node) in _LOOKUPS:
                return operand(node) not in facts.constants
            if kind(node) in _LAYERS and any(len(e) != size for e in self._responses(node)):
                return True  # The row may run over places, not over the layer's channels.
            if kind(node) in _GATING and not _summands(value, facts):
                factors = (each for each in operands(node) if each not in facts.constants)
                return all(self.may_be_flat(each, size, epsilon, facts) for each in factors)
        return super()._adds_a_level(value, size, epsilon, facts)


def _has_a_border(image: ir.Value, facts: Facts) -> bool:
    nearest = itertools.islice(walk([image], lambda each: _summands(each, facts)), _NEAREST)
    layers = (node for node in producers(nearest) if kind(node) == "Conv")
    return any(any(attribute(each, "pads", ())) for each in layers)


def _summands(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """Return the values that are summed, copied or scaled into `value`. Of a layer, its bias."""
    node = value.producer()
    if node is None:
        return []
    if kind(node) in _LAYERS:
        return operands(node)[2:]
    if kind(node) in ("Add", "Sub", "Concat"):
        return operands(node)
    is_scaled = kind(node) in ("Mul", "Div") and facts.number(operand(node, 1)) is not None
    if is_scaled or kind(node) in _KEEPING:
        return [operand(node)]
    return []


def _responses(layer: ir.Node) -> list[Array]:
    """Return what a layer makes of flat images, as [outputs, images]: coloured, and grey."""
    weights = _elements(operand(layer, 1))
    if weights is None or weights.ndim < 2:
        return []
    if kind(layer) != "Conv" and not attribute(layer, "transB"):
        weights = weights.T
    some = weights[:, :_COLOURS]
    coloured = some.reshape(*some.shape[:2], -1).sum(2, np.float32)
    return [coloured, weights.reshape(len(weights), -1).sum(1, np.float32)[:, None]]


def _elements(value: ir.Value) -> Array | None:
    tensor = stored_tensor(value)
    if isinstance(tensor, ConvertedTensor):  # Converting all of it would take long.
        tensor = tensor.source
    return None if tensor is None else tensor_array(tensor)


def _are_alike(rows: Array, size: int, epsilon: float) -> bool:
    """Whether in some run of `size` rows, the mean outweighs the differences."""
    size = min(size, len(rows))
    groups = rows[: len(rows) // size * size].reshape(-1, size, rows.shape[1]).astype(np.float64)
    level, spread = np.square(groups.mean(1)).sum(1), groups.var(1).sum(1)
    return bool((level > _FLATTEST**2 * (spread + epsilon)).any())
