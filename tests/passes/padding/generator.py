"""Random small encoders, each with a head that may or may not read the padding."""

import random
from typing import NamedTuple

from tests import support

# Each gives `keep`, of shape [B,1,1,S].
_MASKS = (
    "flags = Cast <to = 9> (mask) keep = Unsqueeze(flags, middle)",
    "wide = Unsqueeze(mask, middle) keep = Cast <to = 9> (wide)",
    "whole = Cast <to = 7> (mask) shut = Equal(whole, none) flags = Not(shut)"
    " keep = Unsqueeze(flags, middle)",
)
_BANDS = {
    "full": "seen = Identity(keep)",
    "causal": "before = LessOrEqual(columns, rows) seen = And(keep, before)",
    "window": "gap = Sub(columns, rows) far = Abs(gap) near = LessOrEqual(far, reach)"
    " seen = And(keep, near)",
}
_BIASES = (
    "bias = Where(seen, zero, lowest)",
    "open = Cast <to = 1> (seen) closed = Sub(one, open) bias = Mul(closed, lowest)",
    "open = Cast <to = 1> (seen) closed = Sub(one, open) bias = Mul(closed, mild)",
    "steps = Sub(columns, rows) apart = Cast <to = 1> (steps) angle = Sin(apart)"
    " learned = Mul(angle, slopes) bias = Where(seen, learned, lowest)",
)
_LAYER = """
    n# = LayerNormalization(x#, gain) q# = MatMul(n#, wq) k# = MatMul(n#, wk) v# = MatMul(n#, wv)
    q4# = Reshape(q#, by_head) k4# = Reshape(k#, by_head) v4# = Reshape(v#, by_head)
    qt# = Transpose <perm = [0, 2, 1, 3]> (q4#) kt# = Transpose <perm = [0, 2, 3, 1]> (k4#)
    vt# = Transpose <perm = [0, 2, 1, 3]> (v4#) product# = MatMul(qt#, kt#)
    scaled# = Mul(product#, scale) scores# = Add(scaled#, bias) weights# = Softmax(scores#)
    heads# = MatMul(weights#, vt#) merged# = Transpose <perm = [0, 2, 1, 3]> (heads#)
    a# = Reshape(merged#, flat) h# = Add(a#, x#)
"""
# Each turns `h#` into `z#`. The first ones treat each token alone.
_TOKENWISE = (
    "z# = Tanh(h#)",
    "u# = MatMul(h#, wq) r# = Relu(u#) d# = Mul(r#, tenth) z# = Add(d#, h#)",
    "z# = Softmax(h#)",
    "z# = Mul(h#, real)",
    "typed# = CastLike(column, h#) z# = Mul(h#, typed#)",
    "typed# = CastLike(x1, q#) z# = Add(h#, typed#)",
    "typed# = CastLike(a#, k#) z# = Add(h#, typed#)",
    "place# = Cast <to = 1> (rows) wave# = Cos(place#) z# = Add(h#, wave#)",
)
_MIXING = (
    "mean# = ReduceMean(h#, tokens) z# = Add(h#, mean#)",
    "z# = Softmax <axis = 1> (h#)",
    "mean# = ReduceMean(h#, batch) z# = Add(h#, mean#)",
    "t# = Transpose <perm = [0, 2, 1]> (h#) c# = Conv <pads = [1, 1]> (t#, kernel)"
    " z# = Transpose <perm = [0, 2, 1]> (c#)",
)
# Each turns `h` into `y`. With it stands where the result is defined.
_HEADS = (
    ("real tokens", "y = Identity(h)"),
    ("real tokens", "y = MatMul(h, wv)"),
    ("real tokens", "y = CumSum(h, first)"),
    ("real tokens", "turned = Slice(h, end, before_all, tokens, backwards) y = Add(h, turned)"),
    ("real tokens", "lead = Slice(h, batch, tokens, tokens) y = Add(h, lead)"),
    ("first token", "y = Gather <axis = 1> (h, none)"),
    ("first token", "y = Slice(h, batch, tokens, tokens)"),
    (
        "first token",
        "lead = Gather <axis = 1> (h, none) up = Greater(lead, zero) y = Where(up, lead, zero)",
    ),
    (
        "first token",
        "turned = Transpose <perm = [1, 0, 2]> (h) y = Gather <axis = 0> (turned, none)",
    ),
    ("last token", "y = Slice(h, end, endless, tokens)"),
    ("all first tokens", "lead = Slice(h, batch, tokens, tokens) y = ReduceMax(lead, batch)"),
    (
        "counted token",
        "whole_mask = Cast <to = 7> (mask) counts = ReduceSum(whole_mask, tokens)"
        " places = Sub(counts, first) y = GatherND <batch_dims = 1> (h, places)",
    ),
    ("everywhere", "kept = Mul(h, real) y = ReduceSum(kept, tokens)"),
    ("everywhere", "kept = Mul(real, h) y = ReduceMean(kept, tokens)"),
    ("everywhere", "kept = Where(is_real, h, mild) y = ReduceMax(kept, tokens)"),
    ("everywhere", "kept = Mul(h, real) y = CumSum(kept, first)"),
    ("everywhere", "y = ReduceMean(h, tokens)"),
    ("everywhere", "gate = Sigmoid(x1) kept = Mul(h, gate) y = ReduceSum(kept, tokens)"),
    ("everywhere", "gate = Add(real, tenth) kept = Mul(h, gate) y = ReduceSum(kept, tokens)"),
    ("everywhere", "row = Transpose <perm = [0, 2, 1]> (real) y = MatMul(row, h)"),
)
_OPTIONS = ({}, {"device": "cpu"}, {"layers": True}, {"device": "cpu", "fast": True})


class Case(NamedTuple):
    model: object
    options: dict
    defined: str  # One of those in `_HEADS`.
    sizes: list


def right_elements(case, real):
    """Index the outputs that must be right. The others may be NaN, unless they are padding."""
    return {
        "real tokens": real,
        "first token": real[:, 0],
        "last token": real[:, -1],
        "all first tokens": slice(int(real[:, 0].all())),
        "counted token": real[range(len(real)), real.sum(1) - 1],
        "everywhere": ...,
    }[case.defined]


def case_of(seed):
    dice = random.Random(seed)
    heads, size = dice.choice([(1, 16), (2, 8), (4, 16), (2, 32), (3, 12)])
    width, band = heads * size, dice.choice(["full", "full", "causal", "window"])
    defined, head = dice.choice(_HEADS)
    body = f"{dice.choice(_MASKS)} {_BANDS[band]} {dice.choice(_BIASES)}"
    count = dice.randint(1, 3)
    for number in range(1, count + 1):
        between = dice.choice(_MIXING if dice.random() < 0.1 else _TOKENWISE)
        body += f"{_LAYER} {between} x{number + 1} = Identity(z#)".replace("#", str(number))
    mask_type = dice.choice(["int64", "int32", "bool"])
    text = f"""<ir_version: 9, opset_import: ["": 18]>
        encoder (float[B,S,{width}] x1, {mask_type}[B,S] mask) => (float[] y)
        <float zero = {{0}}, float one = {{1}}, float tenth = {{0.1}}, float mild = {{-10000}},
         float lowest = {{-3.4028234e38}}, float scale = {{{dice.choice([size**-0.5, 0.1])}}},
         int64 none = {{0}}, int64 first = {{1}}, int64 reach = {{{dice.choice([1, 3, 8])}}},
         int64[1] batch = {{0}}, int64[1] tokens = {{1}}, int64[1] channels = {{2}},
         int64[1] endless = {{99999}},
         int64[1] end = {{-1}}, int64[1] backwards = {{-1}}, int64[1] before_all = {{-99999}},
         int64[2] middle = {{1, 2}}, int64[4] by_head = {{0, 0, {heads}, {size}}},
         int64[3] flat = {{0, 0, {width}}}, float[{width}] gain, float[{heads},1,1] slopes,
         float[{width},{width}] wq, float[{width},{width}] wk, float[{width},{width}] wv,
         float[{width},{width},3] kernel>
        {{ shape = Shape(x1) length = Gather(shape, first) columns = Range(none, length, first)
           rows = Unsqueeze(columns, tokens) column = Unsqueeze(mask, channels)
           is_real = Cast <to = 9> (column) real = Cast <to = 1> (column)
           {body} h = Identity(x{count + 1}) {head} }}"""
    rank = "?,?" if "Gather" in head else "?,?,?"
    model = support.with_weights(support.parse(text.replace("float[] y", f"float[{rank}] y")))
    sizes = [{"B": dice.randint(1, 5), "S": dice.choice([1, 2, 5, 17, 40, 70])} for _ in range(3)]
    return Case(model, dice.choice(_OPTIONS), defined, sizes)
