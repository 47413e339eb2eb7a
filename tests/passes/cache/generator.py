"""Whole small decoders with a growing cache, and sequences of calls, each made from a seed."""

import random
from typing import NamedTuple

import numpy as np
import onnx

from tests import support
from tests.passes.cache.models import POSITIONS

VOCABULARY, ENCODER_LENGTH = 32, 5
_MASK_TYPES = ("int64", "int32", "bool", "float")


class Design(NamedTuple):
    layers: int
    kv_heads: int
    group: int
    head_size: int
    batch: int | None  # None if it is dynamic.
    is_step: bool  # Whether it was traced on one token, and so has no causal mask.
    mask: str | None  # Its type.
    adds_masks: bool  # Whether the causal mask and the padding are two terms of a sum.
    positions: str
    embedding: str
    window: int | None
    has_cap: bool
    head_norm: str | None
    has_gate: bool
    has_encoder: bool
    position_bias: str | None = None
    state: str | None = None  # Whether padding is zeroed before it enters the state.

    @property
    def has_positions(self):
        """Whether they are an input."""
        return self.positions in ("position_ids", "cache_position")


LLAMA = Design(
    layers=1,
    kv_heads=1,
    group=2,
    head_size=16,
    batch=None,
    is_step=False,
    mask="int64",
    adds_masks=False,
    positions="position_ids",
    embedding="rotary",
    window=None,
    has_cap=False,
    head_norm=None,
    has_gate=False,
    has_encoder=False,
)


def random_design(choose):
    def one_of(*options):
        return choose.choice(options)

    is_step, mask = one_of(False, False, False, True), one_of(None, None, "int64", *_MASK_TYPES)
    return Design(
        layers=one_of(1, 2),
        kv_heads=one_of(1, 2, 3),
        group=one_of(1, 1, 2, 4),
        head_size=one_of(8, 16, 16, 24, 32),
        batch=one_of(None, None, None, 1, 2, 3),
        is_step=is_step,
        mask=mask,
        adds_masks=one_of(False, True),
        positions=one_of("position_ids", "past", "running sum" if mask else "cache_position"),
        embedding=one_of("learned", "rotary", "stored rotary", "partial rotary", "none"),
        window=None if is_step else one_of(None, None, 2, 5, 40),
        has_cap=one_of(False, False, False, True),
        head_norm=one_of(None, None, "LayerNormalization", "RMS", "RMS"),
        has_gate=one_of(False, True),
        has_encoder=one_of(False, False, True),
    )


def with_extras(design, choose):
    """Return `design`, perhaps with a position bias or a state."""
    biases = [each for each in POSITION_BIASES if design.mask or each != "slopes by count"]
    state = choose.choice([None, "zeroed", "as it is"])
    has_bias = not design.is_step and choose.random() < 0.4
    if state == "zeroed" and not design.mask:
        state = "as it is"
    if state == "as it is" and design.mask:  # Only a step of one token can serve its padding.
        design, has_bias = design._replace(is_step=True, window=None), False
    if state and design.is_step and design.positions == "running sum":  # Its length is unproven.
        design = design._replace(positions="position_ids")
    return design._replace(state=state, position_bias=choose.choice(biases) if has_bias else None)


_POSITIONS = {
    "position_ids": "places = Identity(position_ids)",
    "cache_position": "places = Unsqueeze(cache_position, at0)",
    "past": "places = Unsqueeze(queries, at0)",
    "running sum": """ones = Cast <to = 7> (attention_mask) counts = CumSum(ones, one)
        real_counts = Mul(counts, ones) start = Unsqueeze(past, at0)
        places = Slice(real_counts, start, far, at1)""",
}
# As transformers 4 writes it: the frequencies are the first factor of a product.
_MULTIPLIED_ANGLES = """numbers = Cast <to = 1> (places) row = Unsqueeze(numbers, at1)
    steps = Unsqueeze(frequencies, last) outer = MatMul(steps, row)
    halves = Transpose <perm = [0, 2, 1]> (outer) angles = Concat <axis = -1> (halves, halves)
    cos3 = Cos(angles) sin3 = Sin(angles)"""
_COMPUTED_ANGLES = """numbers = Cast <to = 1> (places) column = Unsqueeze(numbers, last)
    halves = Mul(column, frequencies) angles = Concat <axis = -1> (halves, halves)
    cos3 = Cos(angles) sin3 = Sin(angles)"""
_STORED_ANGLES = "cos3 = Gather(cosines, places) sin3 = Gather(sines, places)"
_ROTATION = """@a = Slice(@t, at0, turned, last) @l = Slice(@a, at0, half, last)
    @h = Slice(@a, half, far, last) @n = Neg(@h) @s = Concat <axis = -1> (@n, @l)
    @c = Mul(@a, cos) @e = Mul(@s, sin) @d = Add(@c, @e)"""
_HEAD_NORMS = {
    None: "@m = Identity(@4)",
    "LayerNormalization": "@m = LayerNormalization(@4, q_gain)",
    "RMS": """@sq = Mul(@4, @4) @ms = ReduceMean(@sq, last) @ep = Add(@ms, PART_epsilon)
        @rt = Sqrt(@ep) @un = Div(@4, @rt) @m = Mul(@un, PART_gain)""",
}
_GATE = """gate# = MatMul(z#, wg) up# = MatMul(z#, wu) open# = Sigmoid(gate#)
    active# = Mul(gate#, open#) f# = Mul(active#, up#)"""
_CROSS_ATTENTION = """cq# = MatMul(y#, wc) cq4# = Reshape(cq#, query_shape)
    cqt# = Transpose <perm = [0, 2, 1, 3]> (cq4#) ckt# = Transpose <perm = [0, 1, 3, 2]> (encoder_k)
    cs# = MatMul(cqt#, ckt#) cw# = Softmax(cs#) ch# = MatMul(cw#, encoder_v)
    cm# = Transpose <perm = [0, 2, 1, 3]> (ch#) ca# = Reshape(cm#, flat) z# = Add(ca#, y#)"""

POSITION_BIASES = {
    "buckets": """back = Sub(rows, keys) far_back = Max(back, first)
        real_back = Cast <to = 1> (far_back)
        root = Sqrt(real_back) bucket = Cast <to = 7> (root) by_bucket = Gather(buckets, bucket)
        position = Transpose <perm = [2, 0, 1]> (by_bucket)""",
    "slopes by column": "columns = Cast <to = 1> (keys) position = Mul(slopes, columns)",
    "slopes by count": """whole = Cast <to = 7> (attention_mask) so_far = CumSum(whole, one)
        before = Sub(so_far, one) at_real = Mul(before, whole) counted = Cast <to = 1> (at_real)
        by_key = Unsqueeze(counted, middle) position = Mul(slopes, by_key)""",
    "end of a table": """minus = Neg(total) from = Unsqueeze(minus, at0)
        position = Slice(ramps, from, far, last)""",
}
# Each token gets a share of the one before it, as in a short convolution.
_STATE = """joined = Concat <axis = 1> (state, entering) earlier = Slice(joined, at0, last, at1)
    next_state = Slice(joined, last, far, at1) x1 = Add(bounded, earlier)"""
_ENTERING = {
    "as it is": "entering = Identity(bounded)",
    "zeroed": """fewer = Neg(length) newest = Unsqueeze(fewer, at0)
        own = Slice(attention_mask, newest, far, at1)
        factors = Cast <to = 1> (own) by_token = Unsqueeze(factors, last)
        entering = Mul(bounded, by_token)""",
}


def _bias(design):
    """Return the nodes that make `bias`; none if the decoder has none."""
    lines, conditions = [], []
    if not design.is_step:
        lines.append("rows = Unsqueeze(queries, at1) keys = Range(first, total, one)")
        lines.append("is_past = LessOrEqual(keys, rows)")
        conditions.append("is_past")
    if design.window:
        lines.append("oldest = Sub(rows, window) is_recent = Greater(keys, oldest)")
        lines.append("is_near = And(is_past, is_recent)")
        conditions = ["is_near"]
    if design.mask:
        lines.append("flags = Cast <to = 9> (attention_mask) is_real = Unsqueeze(flags, middle)")
        conditions.append("is_real")
    if len(conditions) == 1:
        return [*lines, f"bias = Where({conditions[0]}, zero, lowest)"]
    if conditions and design.adds_masks:
        lines.append(f"causal = Where({conditions[0]}, zero, lowest)")
        return [*lines, "padding = Where(is_real, zero, lowest) bias = Add(causal, padding)"]
    if conditions:
        lines.append(f"keep = And({conditions[0]}, is_real) bias = Where(keep, zero, lowest)")
    return lines


def _embedding(design):
    lines = [_POSITIONS[design.positions], "embedded = Gather(words, input_ids)"]
    if design.embedding == "learned":
        return [*lines, "placed = Gather(learned, places) x0 = Add(embedded, placed)"]
    if "rotary" in design.embedding:
        spellings = {"stored rotary": _STORED_ANGLES, "rotary": _MULTIPLIED_ANGLES}
        lines.append(spellings.get(design.embedding, _COMPUTED_ANGLES))
        lines.append("cos = Unsqueeze(cos3, at1) sin = Unsqueeze(sin3, at1)")
    return [*lines, "x0 = Identity(embedded)"]


def _operand(design, part):
    """Return the nodes that make a layer's query, key or value, with its heads first."""
    shape = "query_shape" if part == "q" else "key_shape"
    lines = [f"@p = MatMul(n#, w{part}) @4 = Reshape(@p, {shape})"]
    lines.append(_HEAD_NORMS[design.head_norm if part != "v" else None].replace("PART", part))
    lines.append("@t = Transpose <perm = [0, 2, 1, 3]> (@m)")
    if part == "v" or "rotary" not in design.embedding:
        lines.append("@ = Identity(@t)")
    elif design.embedding == "partial rotary":
        lines += [_ROTATION, "@b = Slice(@t, turned, far, last) @ = Concat <axis = -1> (@d, @b)"]
    else:
        lines += [_ROTATION, "@ = Identity(@d)"]
    return [each.replace("@", f"{part}#") for each in lines]


def _layer(design, number):
    lines = ["n# = LayerNormalization(x#, gain)"]
    lines += [line for part in "qkv" for line in _operand(design, part)]
    for part, name in (("k", "key"), ("v", "value")):
        lines.append(f"present_#_{name} = Concat <axis = 2> (past_#_{name}, {part}#)")
        lines.append(f"{part}#5 = Unsqueeze(present_#_{name}, at2)")
        lines.append(f"{part}#6 = Expand({part}#5, groups) {part}#7 = Reshape({part}#6, all_heads)")
    lines.append("kt# = Transpose <perm = [0, 1, 3, 2]> (k#7) product# = MatMul(q#, kt#)")
    lines.append("scaled# = Mul(product#, scale)")
    scores = "scaled#"
    if design.has_cap:
        lines.append("low# = Div(scaled#, cap) bent# = Tanh(low#) capped# = Mul(bent#, cap)")
        scores = "capped#"
    if design.position_bias:
        lines.append(f"placed# = Add({scores}, position)")
        scores = "placed#"
    if _bias(design):
        lines.append(f"scores# = Add({scores}, bias)")
        scores = "scores#"
    lines.append(f"weights# = Softmax({scores}) heads# = MatMul(weights#, v#7)")
    lines.append("merged# = Transpose <perm = [0, 2, 1, 3]> (heads#) a# = Reshape(merged#, flat)")
    lines.append("y# = Add(a#, x#)")
    lines.append(_CROSS_ATTENTION if design.has_encoder else "z# = Identity(y#)")
    lines.append(_GATE if design.has_gate else "f# = Identity(z#)")
    if design.state and number == 0:
        lines += ["bounded = Tanh(f#)", _ENTERING[design.state], _STATE]
    else:
        lines.append(f"x{number + 1} = Tanh(f#)")
    return [each.replace("#", str(number)) for each in lines]


def _signature(design):
    batch, heads, size = design.batch or "B", design.kv_heads, design.head_size
    parts = [f"{layer}_{part}" for layer in range(design.layers) for part in ("key", "value")]
    length = 1 if design.is_step and design.state else "S"
    inputs = [f"int64[{batch},{length}] input_ids"]
    if design.mask:
        inputs.append(f"{design.mask}[{batch},T] attention_mask")
    if design.has_positions:
        shape = length if design.positions == "cache_position" else f"{batch},{length}"
        inputs.append(f"int64[{shape}] {design.positions}")
    inputs += [f"float[{batch},{heads},P,{size}] past_{each}" for each in parts]
    if design.has_encoder:
        inputs += [f"float[{batch},{heads * design.group},E,{size}] encoder_{p}" for p in "kv"]
    outputs = [f"float[{batch},{length},{VOCABULARY}] logits"]
    outputs += [f"float[{batch},{heads},T,{size}] present_{each}" for each in parts]
    if design.state:
        inputs.append(f"float[{batch},1,{heads * design.group * size}] state")
        outputs.append(f"float[{batch},1,{heads * design.group * size}] next_state")
    return f"({', '.join(inputs)}) => ({', '.join(outputs)})"


def _constants(design):
    size, heads = design.head_size, design.kv_heads * design.group
    width, kv_width = heads * size, design.kv_heads * size
    turned = size // 2 if design.embedding == "partial rotary" else size
    frequencies = 100.0 ** -np.linspace(0, 1, turned // 2)
    angles = np.tile(np.outer(np.arange(64), frequencies), 2)
    normal = np.random.default_rng(0).standard_normal
    floats = {
        "zero": 0,
        "lowest": np.finfo("f").min,
        "scale": size**-0.5,
        "cap": 2,
        "frequencies": frequencies,
        "cosines": np.cos(angles),
        "sines": np.sin(angles),
        "words": normal((VOCABULARY, width)),
        "learned": normal((64, width)),
        "gain": 1 + normal(width) / 8,
        "q_gain": 1 + normal(size) / 4,
        "k_gain": 1 + normal(size) / 4,
        "q_epsilon": 1e-6,
        "k_epsilon": 0.3,
    }
    widths = {"wq": width, "wk": kv_width, "wv": kv_width, "wc": width, "head": VOCABULARY}
    widths |= {"wg": width, "wu": width}
    floats |= {name: normal((width, each)) * width**-0.5 for name, each in widths.items()}
    slopes = 2.0 ** -np.arange(1, heads + 1)[:, None, None]
    floats |= {"buckets": normal((8, heads)), "slopes": slopes, "ramps": slopes * np.arange(-63, 1)}
    integers = {"first": 0, "one": 1, "two": 2, "window": design.window or 0, "far": [2**62]}
    integers |= {"at0": [0], "at1": [1], "at2": [2], "last": [-1], "middle": [1, 2]}
    integers |= {
        "half": [turned // 2],
        "turned": [turned],
        "query_shape": [0, 0, heads, size],
        "key_shape": [0, 0, design.kv_heads, size],
        "groups": [1, 1, design.group, 1, 1],
        "all_heads": [0, heads, -1, size],
        "flat": [0, 0, width],
    }
    arrays = {name: np.array(each, np.float32) for name, each in floats.items()}
    return arrays | {name: np.array(each, np.int64) for name, each in integers.items()}


def decoder_of(design, *replacements):
    lines = [
        "past_shape = Shape(past_0_key) past = Gather(past_shape, two)",
        "ids_shape = Shape(input_ids) length = Gather(ids_shape, one)",
        "total = Add(past, length) queries = Range(past, total, one)",
        *_bias(design),
        POSITION_BIASES.get(design.position_bias, ""),
        *_embedding(design),
        *(line for number in range(design.layers) for line in _layer(design, number)),
        f"logits = MatMul(x{design.layers}, head)",
    ]
    header = '<ir_version: 9, opset_import: ["": 18]>'
    text = f"{header} decoder {_signature(design)} {{ {' '.join(lines)} }}"
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    model = support.parse(text)
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name)
        for name, array in _constants(design).items()
        if name in used
    )
    return model


class Call(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray  # Over the past and the new tokens.
    width: int  # To which the mask is filled up with zeros for the shared cache.
    positions: str

    @property
    def past(self):
        return self.mask.shape[1] - self.ids.shape[1]

    @property
    def real(self):
        return self.mask[:, self.past :] == 1


def random_calls(design, capacity, choose):
    """Return the calls of two conversations, of which the second finds the buffers used."""
    numbers = np.random.default_rng(choose.getrandbits(32))
    batch, calls = design.batch or choose.randint(1, 3), []
    for _ in range(2):
        mask = np.zeros((batch, 0), np.int64)
        end = choose.choice([capacity, choose.randint(1, capacity)])
        padding = choose.choice(["none", "left", "right", "holes"]) if design.mask else "none"
        fills = choose.choice(["never", "to the capacity", "partly"])
        is_placed = design.positions == "position_ids" and design.embedding != "none"
        fills = "never" if fills == "partly" and not is_placed else fills
        positions, drafts = choose.choice(list(POSITIONS)), choose.choice([0, 0, 2])
        while (room := end - mask.shape[1]) > 0:
            length = 1 if design.is_step else choose.choice([1, 1, min(room, 3), room])
            if not (design.is_step or mask.size):
                length = choose.randint(1, room)
            columns = _new_columns((batch, length), padding, numbers)
            if fills == "partly" and mask.size:
                columns[0, -1] = 1
            mask = np.hstack([mask, columns])
            width = {"never": mask.shape[1], "to the capacity": capacity, "partly": end}[fills]
            ids = numbers.integers(0, VOCABULARY, (batch, length))
            calls.append(Call(ids, mask, width, positions))
            if drafts and length > 1 and not design.state:  # Some of its tokens are taken back.
                mask, drafts = mask[:, : -choose.randint(1, length - 1)], drafts - 1
    return calls


def _new_columns(shape, padding, numbers):
    """Some row has a real token. A step holds padding only where there are holes."""
    if padding == "none" or (shape[1] == 1 and padding != "holes"):
        return np.ones(shape, np.int64)
    real = support.visible_keys(shape, padding, numbers)
    real[-1, numbers.integers(shape[1])] |= not real.any()
    return real.astype(np.int64)


def encoder_feed(design, batch):
    shape = (batch, design.kv_heads * design.group, ENCODER_LENGTH, design.head_size)
    keys, values = np.random.default_rng(0).standard_normal((2, *shape), np.float32) / 2
    return {"encoder_k": keys, "encoder_v": values}


class Case(NamedTuple):
    design: Design
    options: dict
    calls: list


_OPTIONS = (
    {},
    {"layers": True},
    {"fast": True, "device": "cpu"},
    {"fast": True, "device": "cpu"},
    {"fast": True},
    {"fast": True},
    {"float16": True},
)


def case_of(seed):
    choose = random.Random(seed)
    design, capacity = random_design(choose), choose.choice([4, 9, 16, 24])
    design = with_extras(design, random.Random(seed)) if seed % 2 else design
    options = choose.choice(_OPTIONS) | {"shared_cache": capacity}
    return Case(design, options, random_calls(design, capacity, choose))
