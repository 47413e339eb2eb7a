"""Small decoders with a growing cache, and a loop that runs one on either kind of cache."""

import numpy as np
import onnxruntime as ort

from onnx_sdpa_fuse.backends.devices.providers import HOST
from tests import support

_TYPES = {f"tensor({name})": name for name in ("int64", "int32", "bool", "float16")}
_TYPES["tensor(float)"] = "float32"
_LAYER = """
    n# = LayerNormalization(x#, gain) q# = MatMul(n#, wq) k# = MatMul(n#, wk) v# = MatMul(n#, wv)
    q4# = Reshape(q#, by_head) k4# = Reshape(k#, by_head) v4# = Reshape(v#, by_head)
    qt# = Transpose <perm = [0, 2, 1, 3]> (q4#) kt# = Transpose <perm = [0, 2, 1, 3]> (k4#)
    vt# = Transpose <perm = [0, 2, 1, 3]> (v4#)
    present_k# = Concat <axis = 2> (past_k#, kt#) present_v# = Concat <axis = 2> (past_v#, vt#)
    turned# = Transpose <perm = [0, 1, 3, 2]> (present_k#) product# = MatMul(qt#, turned#)
    scaled# = Mul(product#, quarter) scores# = Add(scaled#, bias) weights# = Softmax(scores#)
    heads# = MatMul(weights#, present_v#) merged# = Transpose <perm = [0, 2, 1, 3]> (heads#)
    a# = Reshape(merged#, flat) y# = Add(a#, x#)
"""
WINDOW = (
    "keep = And(is_past, is_real)",
    "oldest = Sub(rows, four) is_recent = Greater(keys, oldest) near = And(is_past, is_recent)"
    " keep = And(near, is_real)",
)
SOFT_CAP = (
    "scores# = Add(scaled#, bias)",
    "low# = Mul(scaled#, quarter) bent# = Tanh(low#) capped# = Div(bent#, quarter)"
    " scores# = Add(capped#, bias)",
)
# The ways in which programs make positions from a mask.
POSITIONS = {
    "counted": lambda mask: np.maximum(mask.cumsum(1) - 1, 0),
    "1 at padding": lambda mask: np.where(mask, mask.cumsum(1) - 1, 1),
    "columns": lambda mask: np.indices(mask.shape)[1],
}


def decoder(*replacements):
    """Its positions count on from the length of the past, as GPT-2's do."""
    caches = [f"{part}{layer}" for layer in (1, 2) for part in "kv"]
    text = f"""<ir_version: 9, opset_import: ["": 18]>
        decoder (int64[B,S] input_ids, int64[B,PS] attention_mask
          {"".join(f", float[B,2,P,16] past_{each}" for each in caches)})
          => (float[B,S,32] y2 {"".join(f", float[B,2,?,16] present_{each}" for each in caches)})
        <float zero = {{0}}, float lowest = {{-3.4028234e38}}, float quarter = {{0.25}},
         int64 first = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 four = {{4}},
         int64[1] at1 = {{1}}, int64[2] middle = {{1, 2}}, int64[4] by_head = {{0, 0, 2, 16}},
         int64[3] flat = {{0, 0, 32}}, float[64,32] words, float[64,32] places, float[32] gain,
         float[32,32] wq, float[32,32] wk, float[32,32] wv>
        {{ past_shape = Shape(past_k1) past = Gather(past_shape, two)
           ids_shape = Shape(input_ids) length = Gather(ids_shape, one) total = Add(past, length)
           queries = Range(past, total, one) rows = Unsqueeze(queries, at1)
           keys = Range(first, total, one) is_past = LessOrEqual(keys, rows)
           flags = Cast <to = 9> (attention_mask) is_real = Unsqueeze(flags, middle)
           keep = And(is_past, is_real) bias = Where(keep, zero, lowest)
           embedded = Gather(words, input_ids) placed = Gather(places, queries)
           x1 = Add(embedded, placed) @1 x2 = Tanh(y1) @2 }}"""
    layer = _LAYER
    for old, new in replacements:
        assert old in text + layer
        text, layer = text.replace(old, new), layer.replace(old, new)
    for number in "12":
        text = text.replace(f"@{number}", layer.replace("#", number))
    return support.with_weights(support.parse(text))


class Loop:
    """With a `capacity`, each past and its present are one buffer."""

    def __init__(self, model, batch, capacity=None, others=(), provider=HOST):
        """`others` are inputs that stay the same, such as an encoder's keys."""
        self._session, self._device = support.session(model, provider), provider.memory
        self._capacity, self.others = capacity, dict(others)
        inputs = self._session.get_inputs()
        self._types = {each.name: _TYPES[each.type] for each in inputs}
        self.caches = {
            each.name: np.zeros(
                (batch, each.shape[1], capacity or 0, each.shape[3]), _TYPES[each.type]
            )
            for each in inputs
            if "past" in each.name and len(each.shape) == 4 and each.name not in self.others
        }
        self._states = {
            each.name: np.zeros((batch, *each.shape[1:]), _TYPES[each.type])
            for each in inputs
            if each.name == "state"
        }

    def run(self, ids, mask, *, width=None, positions="counted"):
        """The first output. `mask` covers the past and the new tokens; zeros fill it to `width`."""
        past = mask.shape[1] - ids.shape[1]
        feed = self.others | {
            "input_ids": ids,
            "attention_mask": np.pad(mask, ((0, 0), (0, width - mask.shape[1] if width else 0))),
            "position_ids": POSITIONS[positions](mask)[:, past:],
            "cache_position": np.arange(past, mask.shape[1]),
            "past_sequence_length": [past],
        }
        names = feed.keys() & self._types
        feed = {name: np.ascontiguousarray(feed[name], self._types[name]) for name in names}
        feed |= {name: each if past else np.zeros_like(each) for name, each in self._states.items()}
        if self._capacity:
            return self._run_in_place(feed)
        pasts = {name: cache[:, :, :past] for name, cache in self.caches.items()}
        first, *present = self._session.run(None, feed | pasts)
        self._states = {name: present.pop() for name in self._states}
        self.caches = dict(zip(self.caches, present, strict=True))
        return first

    def _run_in_place(self, feed):
        binding, (first, *present) = self._session.io_binding(), self._session.get_outputs()
        binding.bind_output(first.name)
        for _ in self._states:
            binding.bind_output(present.pop().name)
        buffers = {}
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for (name, array), output in zip(self.caches.items(), present, strict=True):
            buffers[name] = ort.OrtValue.ortvalue_from_numpy(array, self._device, 0)
            binding.bind_ortvalue_input(name, buffers[name])
            binding.bind_ortvalue_output(output.name, buffers[name])
        self._session.run_with_iobinding(binding)
        self.caches = {name: buffer.numpy().copy() for name, buffer in buffers.items()}
        self._states = {name: binding.get_outputs()[1].numpy() for name in self._states}
        return binding.get_outputs()[0].numpy()


def greedy(loop, ids, mask, steps=64):
    tokens = []
    for _ in range(steps):
        tokens.append(ids := loop.run(ids, mask)[:, -1:].argmax(-1))
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
    return np.concatenate(tokens, 1)
