"""The stacks of `today_models`, and Llama, in fused operators, with the exports' own weights.

They are told their lengths as numbers, and compute nothing from a mask.
"""

import math

import numpy as np
import onnx_ir as ir

_INT32, _INT64, _FLOAT = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT
_MICROSOFT = "com.microsoft"


class _Writer:
    opset = 20

    def __init__(self, checkpoint, dtype, capacity):
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.dtype, self.capacity = dtype, capacity
        self._tape, self._inputs, self._outputs = ir.tape.Tape(), {}, []

    def op(self, op_type, *inputs, **attributes):
        return self._tape.op(op_type, inputs, attributes)

    def fused(self, op_type, *inputs, outputs=1, **attributes):
        results = self._tape.op_multi_out(
            op_type, inputs, attributes, num_outputs=outputs, domain=_MICROSOFT
        )
        return results[0] if outputs == 1 else results

    def stored(self, array, dtype=None):
        array = np.ascontiguousarray(array, (dtype or self.dtype).numpy())
        return self._tape.initializer(ir.tensor(array), f"stored{len(self._tape.initializers)}")

    def given(self, name, dtype, *shape):
        return self._inputs.setdefault(name, ir.val(name, dtype, shape))

    def past(self, name, *shape, dtype=None):
        return self.given(f"past_key_values.{name}", dtype or self.dtype, "batch", *shape)

    def present(self, past, value):
        value.name = past.name.replace("past_key_values", "present")
        value.dtype = past.dtype
        self._outputs.append(value)
        return value

    def matrix(self, name):
        return self.checkpoint[f"{name}.weight"]

    def gain(self, name):
        return self.stored(self.matrix(name))

    def linear(self, x, *weights):
        """One product with some layers side by side, each given by its name or its weights."""
        matrices = [self.matrix(each) if isinstance(each, str) else each for each in weights]
        return self.op("MatMul", x, self.stored(np.concatenate(matrices).T))

    def reshaped(self, x, *shape):
        return self.op("Reshape", x, self.stored(shape, _INT64))

    def thirds(self, x):
        return self._tape.op_multi_out("Split", [x], {"axis": -1, "num_outputs": 3}, num_outputs=3)

    def _summed_and_normed(self, term, stream, norm):
        normed, mean, deviation, stream = self.fused(
            "SkipSimplifiedLayerNormalization",
            *(term, stream, self.gain(norm)),
            outputs=4,
            epsilon=self.epsilon,
        )
        mean.name = deviation.name = ""
        return normed, stream

    def model(self):
        """`branches` gives the name of each branch's norm, its method and its own name."""
        norms, methods, names = zip(*self.branches(), strict=True)
        ids = self.given("input_ids", _INT64, "batch", "length")
        stream = self.op("Gather", self.stored(self.matrix(self.embedding)), ids)
        normed = self.op(
            "SimplifiedLayerNormalization", stream, self.gain(norms[0]), epsilon=self.epsilon
        )
        for method, name, norm in zip(methods, names, (*norms[1:], self.last_norm), strict=True):
            normed, stream = self._summed_and_normed(method(normed, name), stream, norm)
        logits = self.linear(normed, self.head)
        logits.name, logits.dtype = "logits", self.dtype
        graph = ir.Graph(
            list(self._inputs.values()),
            [logits, *self._outputs],
            nodes=self._tape.nodes,
            initializers=self._tape.initializers,
            opset_imports={"": self.opset, _MICROSOFT: 1},
            name="by hand",
        )
        return ir.Model(graph, ir_version=11)


class _Decoder(_Writer):
    embedding, last_norm, head = "model.embed_tokens", "model.norm", "lm_head"

    @property
    def epsilon(self):
        return self.config["rms_norm_eps"]

    def layers(self):
        return [f"model.layers.{at}" for at in range(self.config["num_hidden_layers"])]

    def real_tokens(self, x):
        return self.op("Mul", x, self.given("is_real", self.dtype, "batch", "length", 1))

    def _normed_by_head(self, x, gain):
        heads = self.reshaped(x, 0, 0, -1, self.config["head_dim"])
        normed = self.op("SimplifiedLayerNormalization", heads, gain, epsilon=self.epsilon)
        return self.reshaped(normed, 0, 0, -1)

    def attended(self, x, name, query, norms):
        config, size = self.config, self.config["head_dim"]
        shape = config["num_key_value_heads"], self.capacity, size
        past = [self.past(f"{name}.{part}", *shape) for part in ("key", "value")]
        rotary = config["rope_parameters"]
        half = int(size * rotary.get("partial_rotary_factor", 1)) // 2
        angles = np.outer(range(self.capacity), rotary["rope_theta"] ** -(np.arange(half) / half))
        layers = query, f"{name}.k_proj", f"{name}.v_proj"
        gains = [self.gain(f"{name}.{each}") for each in norms]
        if gains and self.dtype == _FLOAT:  # The CPU's kernel has no norms.
            *operands, value = (self.linear(x, each) for each in layers)
            operands, gains = [*map(self._normed_by_head, operands, gains), value], []
        else:
            operands = self.linear(x, *layers), None, None
        rows, *present = self.fused(
            "GroupQueryAttention",
            *(*operands, *past),
            *(self.given("last_keys", _INT32, "batch"), self.given("total", _INT32, 1)),
            *(self.stored(np.cos(angles)), self.stored(np.sin(angles)), *[None] * 5, *gains),
            outputs=3,
            num_heads=config["num_attention_heads"],
            kv_num_heads=config["num_key_value_heads"],
            do_rotary=1,
            q_norm_epsilon=self.epsilon,
            k_norm_epsilon=self.epsilon,
        )
        for old, new in zip(past, present, strict=True):
            self.present(old, new)
        return rows

    def convolved(self, x, name, **attributes):
        channels, _, taps = (weights := self.matrix(name)).shape
        past = self.past(f"{name}.conv_state", taps - 1, channels)
        result, state = self.fused(
            "CausalConvWithState",
            *(x, self.stored(weights), None, past),
            outputs=2,
            channels_last=1,
            **attributes,
        )
        self.present(past, state)
        return result

    def feed_forward(self, x, name):
        gate, up, down = (f"{name}.{each}" for each in self.dense_layers)
        gate = self.fused("QuickGelu", self.linear(x, gate), alpha=1.0)
        return self.linear(self.op("Mul", gate, self.linear(x, up)), down)


class _Llama(_Decoder):
    dense_layers = ("gate_proj", "up_proj", "down_proj")

    def branches(self):
        for layer in self.layers():
            yield f"{layer}.input_layernorm", self.attention, f"{layer}.self_attn"
            yield f"{layer}.post_attention_layernorm", self.feed_forward, f"{layer}.mlp"

    def attention(self, x, name):
        return self.linear(self.attended(x, name, f"{name}.q_proj", ()), f"{name}.o_proj")


class _Qwen3Experts(_Decoder):
    def branches(self):
        for layer in self.layers():
            yield f"{layer}.input_layernorm", self.attention, f"{layer}.self_attn"
            yield f"{layer}.post_attention_layernorm", self.experts, f"{layer}.mlp"

    def attention(self, x, name):
        rows = self.attended(x, name, f"{name}.q_proj", ("q_norm", "k_norm"))
        return self.linear(rows, f"{name}.o_proj")

    def experts(self, x, name):
        count, _, width = (first := self.checkpoint[f"{name}.experts.gate_up_proj"]).shape
        alternating = first.reshape(count, 2, -1, width).swapaxes(1, 2).reshape(first.shape)
        return self.fused(
            "MoE",
            *(x, self.reshaped(self.linear(x, f"{name}.gate"), -1, count)),
            *(self.stored(alternating), None),
            self.stored(self.checkpoint[f"{name}.experts.down_proj"]),
            k=self.config["num_experts_per_tok"],
            normalize_routing_weights=1,
            activation_type="swiglu",
            swiglu_fusion=1,
        )


class _Lfm2(_Decoder):
    last_norm, dense_layers = "model.embedding_norm", ("w1", "w3", "w2")

    @property
    def epsilon(self):
        return self.config["norm_eps"]

    def branches(self):
        for layer, kind in zip(self.layers(), self.config["layer_types"], strict=True):
            if kind == "conv":
                yield f"{layer}.operator_norm", self.convolution, f"{layer}.conv"
            else:
                yield f"{layer}.operator_norm", self.attention, f"{layer}.self_attn"
            yield f"{layer}.ffn_norm", self.feed_forward, f"{layer}.feed_forward"

    def attention(self, x, name):
        rows = self.attended(x, name, f"{name}.q_proj", ("q_layernorm", "k_layernorm"))
        return self.linear(rows, f"{name}.out_proj")

    def convolution(self, x, name):
        before, after, x = self.thirds(self.linear(self.real_tokens(x), f"{name}.in_proj"))
        x = self.convolved(self.op("Mul", before, x), f"{name}.conv")
        return self.linear(self.op("Mul", after, x), f"{name}.out_proj")


class _Qwen35(_Decoder):
    dense_layers = ("gate_proj", "up_proj", "down_proj")

    def gain(self, name):
        return self.stored(1 + self.matrix(name))

    def branches(self):
        for layer, kind in zip(self.layers(), self.config["layer_types"], strict=True):
            if kind == "linear_attention":
                yield f"{layer}.input_layernorm", self.delta_rule, f"{layer}.linear_attn"
            else:
                yield f"{layer}.input_layernorm", self.attention, f"{layer}.self_attn"
            yield f"{layer}.post_attention_layernorm", self.feed_forward, f"{layer}.mlp"

    def attention(self, x, name):
        width = self.config["hidden_size"]
        by_head = self.matrix(f"{name}.q_proj").reshape(-1, 2, self.config["head_dim"], width)
        query, gate = by_head.swapaxes(0, 1).reshape(2, -1, width)
        rows = self.attended(x, name, query, ("q_norm", "k_norm"))
        gated = self.op("Mul", rows, self.op("Sigmoid", self.linear(x, gate)))
        return self.linear(gated, f"{name}.o_proj")

    def delta_rule(self, x, name):
        heads, size = self.config["linear_num_value_heads"], self.config["linear_value_head_dim"]
        x = self.real_tokens(x)
        joined = self.linear(x, f"{name}.in_proj_qkv")
        operands = self.thirds(self.convolved(joined, f"{name}.conv1d", activation="silu"))
        past = self.past(f"{name}.recurrent_state", heads, size, size, dtype=_FLOAT)
        decay = (self.checkpoint[f"{name}.{each}"] for each in ("A_log", "dt_bias"))
        rows, state = self.fused(
            "GatedDeltaNet",
            *(self.reshaped(each, 0, 0, heads, size) for each in operands),
            *(None, self.linear(x, f"{name}.in_proj_a"), self.linear(x, f"{name}.in_proj_b"), past),
            *(self.stored(each, _FLOAT) for each in decay),
            outputs=2,
            qk_l2_norm=1,
            gate_activation="softplus",
            beta_activation="sigmoid",
        )
        self.present(past, state)
        rows = self.fused(
            "GatedRMSNorm",
            *(self.reshaped(rows, 0, 0, -1), self.stored(self.matrix(f"{name}.norm"))),
            self.linear(x, f"{name}.in_proj_z"),
            epsilon=self.epsilon,
        )
        return self.linear(rows, f"{name}.out_proj")


class _T5(_Writer):
    """Its caches hold a row for each token, which spares the Transposes around Attention."""

    opset, embedding, last_norm, head = 24, "shared", "decoder.final_layer_norm", "shared"

    def __init__(self, checkpoint, dtype, capacity):
        super().__init__(checkpoint, dtype, capacity)
        self.epsilon, self._width = self.config["layer_norm_epsilon"], self.config["d_model"]
        positions = self.given("positions", _INT64, 1, "length", 1)
        distances = self.op("Sub", positions, self.stored(range(capacity), _INT64))
        bias = self.op("Gather", self.stored(self._bias_by_distance()), distances, axis=1)
        self._bias = self.reshaped(bias, 1, self.config["num_heads"], -1, capacity)

    def _bias_by_distance(self):
        """A negative distance, which is a later key, counts from the end and is hidden."""
        table = self.matrix("decoder.block.0.layer.0.SelfAttention.relative_attention_bias")
        exact, distances = len(table) // 2, np.arange(self.capacity)
        reach = math.log(self.config["relative_attention_max_distance"] / exact)
        far = exact + (np.log(np.maximum(distances, exact) / exact) / reach * exact).astype(int)
        biases = table[np.where(distances < exact, distances, np.minimum(far, len(table) - 1))].T
        return np.concatenate([biases, np.full_like(biases, np.finfo(np.float16).min)], axis=1)

    def branches(self):
        for at in range(self.config["num_decoder_layers"]):
            layer = f"decoder.block.{at}.layer"
            yield f"{layer}.0.layer_norm", self.self_attention, f"{layer}.0.SelfAttention"
            yield f"{layer}.1.layer_norm", self.cross_attention, f"{layer}.1.EncDecAttention"
            yield f"{layer}.2.layer_norm", self.feed_forward, f"{layer}.2.DenseReluDense"

    def _attended(self, x, name, key, value, bias, lengths):
        heads = self.config["num_heads"]
        rows = self.op(
            "Attention",
            *(self.linear(x, f"{name}.q"), key, value, bias, None, None),
            self.given(lengths, _INT64, "batch"),
            q_num_heads=heads,
            kv_num_heads=heads,
            scale=1.0,
        )
        return self.linear(rows, f"{name}.o")

    def self_attention(self, x, name):
        caches, starts = [], self.given("past_lengths", _INT64, "batch")
        for part in ("key", "value"):
            past = self.past(f"{name}.{part}", self.capacity, self._width)
            new = self.linear(x, f"{name}.{part[0]}")
            caches.append(self.present(past, self.op("TensorScatter", past, new, starts, axis=1)))
        return self._attended(x, name, *caches, self._bias, "key_lengths")

    def cross_attention(self, x, name):
        layer = name.split(".")[2]
        caches = (
            self.past(f"{layer}.encoder.{p}", "frames", self._width) for p in ("key", "value")
        )
        return self._attended(x, name, *caches, None, "encoder_lengths")

    def feed_forward(self, x, name):
        gate = self.fused("FastGelu", self.linear(x, f"{name}.wi_0"))
        return self.linear(self.op("Mul", gate, self.linear(x, f"{name}.wi_1")), f"{name}.wo")


_WRITERS = {
    "llama": _Llama,
    "qwen3_moe": _Qwen3Experts,
    "lfm2": _Lfm2,
    "qwen3_5_text": _Qwen35,
    "t5": _T5,
}


def stack_by_hand(checkpoint, dtype, capacity):
    return _WRITERS[checkpoint.config["model_type"]](checkpoint, dtype, capacity).model()
