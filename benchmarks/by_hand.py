"""Decoders written directly in onnxruntime's fused operators: the speed that an export can reach.

They are given the cache's length as numbers, and compute nothing from a mask. They are only timed.
"""

import itertools

import onnx_ir as ir
import torch

from onnx_sdpa_fuse.graph.builder import Builder

_HALF, _MICROSOFT = ir.DataType.FLOAT16, "com.microsoft"


class _Writer:
    def __init__(self, decoder):
        serials = itertools.count()
        self._sizes, self._nodes = decoder, Builder(20, lambda role: f"{role}{next(serials)}")
        self._weights = []
        self._inputs = [
            ir.val("input_ids", ir.DataType.INT64, ["batch", "length"]),
            ir.val("last_keys", ir.DataType.INT32, ["batch"]),
            ir.val("total", ir.DataType.INT32, [1]),
        ]
        self._presents = []
        self._angles = [self._weight(4096, decoder.head_size // 2) for _ in range(2)]

    def _weight(self, *shape):
        numbers = ir.tensor((torch.randn(shape) * 0.02).half().numpy())
        self._weights.append(ir.val(f"weight{len(self._weights)}", const_value=numbers))
        return self._weights[-1]

    def _linear(self, source, *shape):
        return self._nodes.op("MatMul", source, self._weight(*shape))

    def _summed_and_normed(self, term, stream):
        normed, _, _, stream = self._nodes.node(
            "SkipSimplifiedLayerNormalization",
            *(term, stream, self._weight(self._sizes.width)),
            domain=_MICROSOFT,
            outputs=(True, False, False, True),
        )
        return normed, stream

    def _attention(self, normed, layer):
        sizes, parts = self._sizes, (f"{layer}.key", f"{layer}.value")
        shape = ["batch", sizes.kv_heads, "past", sizes.head_size]
        self._inputs += (past := [ir.val(f"past_key_values.{p}", _HALF, shape) for p in parts])
        width = (sizes.heads + 2 * sizes.kv_heads) * sizes.head_size
        rows, *present = self._nodes.node(
            "GroupQueryAttention",
            *(self._linear(normed, sizes.width, width), None, None),
            *(*past, *self._inputs[1:3], *self._angles),
            domain=_MICROSOFT,
            outputs=3,
            num_heads=sizes.heads,
            kv_num_heads=sizes.kv_heads,
            do_rotary=1,
        )
        for value, part in zip(present, parts, strict=True):
            value.name, value.dtype = f"present.{part}", _HALF
        self._presents += present
        return self._linear(rows, sizes.width, sizes.width)

    def _feed_forward(self, normed):
        sizes = self._sizes
        gate, up = (self._linear(normed, sizes.width, sizes.inner) for _ in range(2))
        gate = self._nodes.call(f"{_MICROSOFT}.QuickGelu", gate, alpha=1.0)
        return self._linear(self._nodes.op("Mul", gate, up), sizes.inner, sizes.width)

    def model(self):
        sizes, nodes = self._sizes, self._nodes
        stream = nodes.op("Gather", self._weight(sizes.vocabulary, sizes.width), self._inputs[0])
        normed = nodes.op("SimplifiedLayerNormalization", stream, self._weight(sizes.width))
        for layer in range(sizes.layers):
            normed, stream = self._summed_and_normed(self._attention(normed, layer), stream)
            normed, stream = self._summed_and_normed(self._feed_forward(normed), stream)
        return self._with_head(normed)

    def _with_head(self, normed):
        logits = self._linear(normed, self._sizes.width, self._sizes.vocabulary)
        logits.name, logits.dtype = "logits", _HALF
        graph = ir.Graph(
            self._inputs,
            [logits, *self._presents],
            nodes=self._nodes.nodes,
            initializers=self._weights,
            opset_imports={"": 20, _MICROSOFT: 1},
            name="by hand",
        )
        return ir.Model(graph, ir_version=10)


def decoder_by_hand(decoder):
    return _Writer(decoder).model()


class _WhisperWriter(_Writer):
    def _closed(self, rows, inputs, stream):
        """The last linear layer of a branch, with its bias, its residual and the next norm."""
        width = self._sizes.width
        normed, _, _, stream = self._nodes.node(
            "SkipLayerNormalization",
            *(self._linear(rows, inputs, width), stream, *(self._weight(width) for _ in range(3))),
            domain=_MICROSOFT,
            outputs=(True, False, False, True),
        )
        return normed, stream

    def _biased(self, normed, width):
        product = self._linear(normed, self._sizes.width, width)
        return self._nodes.op("Add", product, self._weight(width))

    def _cached(self, layer, side):
        shape = ["batch", self._sizes.heads, side, self._sizes.head_size]
        names = (f"past_key_values.{layer}.{side}.{part}" for part in ("key", "value"))
        self._inputs += (pair := [ir.val(name, _HALF, shape) for name in names])
        return pair

    def _layer(self, layer, normed, stream):
        sizes, nodes = self._sizes, self._nodes
        past = self._cached(layer, "decoder")
        rows, *present = nodes.node(
            "GroupQueryAttention",
            *(self._biased(normed, 3 * sizes.width), None, None, *past, *self._inputs[1:3]),
            domain=_MICROSOFT,
            outputs=3,
            num_heads=sizes.heads,
            kv_num_heads=sizes.heads,
        )
        for value, old in zip(present, past, strict=True):
            value.name, value.dtype = old.name.replace("past_key_values", "present"), _HALF
        self._presents += present
        normed, stream = self._closed(rows, sizes.width, stream)
        operands = self._biased(normed, sizes.width), *self._cached(layer, "encoder")
        rows = nodes.call(f"{_MICROSOFT}.MultiHeadAttention", *operands, num_heads=sizes.heads)
        normed, stream = self._closed(rows, sizes.width, stream)
        wide = self._linear(normed, sizes.width, sizes.inner)
        active = nodes.call(f"{_MICROSOFT}.BiasGelu", wide, self._weight(sizes.inner))
        return self._closed(active, sizes.inner, stream)

    def model(self):
        sizes, nodes = self._sizes, self._nodes
        stream = nodes.op("Gather", self._weight(sizes.vocabulary, sizes.width), self._inputs[0])
        normed = nodes.op("LayerNormalization", stream, *map(self._weight, [sizes.width] * 2))
        for layer in range(sizes.layers):
            normed, stream = self._layer(layer, normed, stream)
        return self._with_head(normed)


def whisper_by_hand(decoder):
    """It adds no positions, and its vocabulary is rounded up to a multiple of 8."""
    rounded = decoder._replace(vocabulary=decoder.vocabulary + -decoder.vocabulary % 8)
    return _WhisperWriter(rounded).model()
