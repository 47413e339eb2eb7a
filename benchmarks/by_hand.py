"""A Llama written directly in onnxruntime's fused operators: the speed that an export can reach.

It is given the cache's length as numbers, and so computes nothing from a mask. It is only timed.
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
        logits = self._linear(normed, sizes.width, sizes.vocabulary)
        logits.name, logits.dtype = "logits", _HALF
        graph = ir.Graph(
            self._inputs,
            [logits, *self._presents],
            nodes=nodes.nodes,
            initializers=self._weights,
            opset_imports={"": 20, _MICROSOFT: 1},
            name="by hand",
        )
        return ir.Model(graph, ir_version=10)


def decoder_by_hand(decoder):
    return _Writer(decoder).model()
