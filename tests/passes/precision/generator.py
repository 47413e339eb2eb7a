"""Random small models out of parts that float16 can spoil on longer inputs than it has seen."""

import random

import numpy as np

from tests.passes.precision.models import WIDTH, build

_ATTENTION = """q# = MatMul(h#, w) k# = MatMul(h#, u) kt# = Transpose <perm = [0, 2, 1]> (k#)
    product# = MatMul(q#, kt#) scaled# = Mul(product#, tenth) {} weights# = Softmax(scores#)
    mixed# = MatMul(weights#, h#) z# = Add(mixed#, h#)"""
# Each turns `h#` into `z#`, which is about as large. `places` is [S] and counts the tokens.
PARTS = {
    "feed forward": "a# = MatMul(h#, w) b# = Relu(a#) c# = MatMul(b#, u) z# = Add(c#, h#)",
    "large values": "a# = Mul(h#, huge) b# = MatMul(a#, w) z# = Div(b#, huge)",
    "tiny values": "a# = Div(h#, huge) b# = MatMul(a#, w) z# = Mul(b#, huge)",
    "norm": "a# = Mul(h#, loud) s# = Mul(a#, a#) m# = ReduceMean(s#, last) d# = Add(m#, epsilon)"
    " r# = Sqrt(d#) z# = Div(a#, r#)",
    "angles by product": "a# = Mul(column, rates) s# = Sin(a#) z# = Mul(h#, s#)",
    "angles by matrix": "a# = MatMul(column, rate_row) s# = Cos(a#) z# = Add(h#, s#)",
    "angles from a table": "a# = Gather(angle_table, places) s# = Sin(a#) z# = Mul(h#, s#)",
    "attention": _ATTENTION.format("scores# = Identity(scaled#)"),
    "alibi": _ATTENTION.format("bias# = Mul(counted, slope) scores# = Add(scaled#, bias#)"),
    "linear attention": """q0# = MatMul(h#, w) k0# = MatMul(h#, u) q# = Softplus(q0#)
        k1# = Softplus(k0#) k# = Mul(k1#, gain) kt# = Transpose <perm = [0, 2, 1]> (k#)
        v# = Abs(h#) kv# = MatMul(kt#, v#) top# = MatMul(q#, kv#) ones# = ReduceSum(kt#, last)
        bottom# = MatMul(q#, ones#) mean# = Div(top#, bottom#) z# = Add(mean#, h#)""",
    "pooling": "a# = Abs(h#) b# = Mul(a#, gain) s# = ReduceSum(b#, tokens) n# = Mul(total, gain)"
    " m# = Div(s#, n#) z# = Sub(h#, m#)",
    "running mean": "a# = Abs(h#) s# = CumSum(a#, one) n# = Add(column, unit) m# = Div(s#, n#)"
    " z# = Sub(h#, m#)",
    "parity of a position": "a# = Add(column, unit) b# = Mul(a#, half) c# = Floor(b#)"
    " d# = Sub(b#, c#) z# = Add(h#, d#)",
    "logarithm": "a# = Sigmoid(h#) b# = Mul(a#, faint) c# = Mul(b#, b#) d# = Add(c#, epsilon)"
    " e# = Log(d#) z# = Mul(e#, tenth)",
}
LONGEST = 2500


def model_of(seed):
    """Return the model, and the names of its parts."""
    dice, numbers = random.Random(seed), np.random.default_rng(seed)
    parts = dice.choices(list(PARTS), k=dice.randint(1, 3))
    body = """shape = Shape(x) length = Gather(shape, one) places = Range(zero, length, one)
        counted = Cast <to = 1> (places) column = Unsqueeze(counted, last)
        total = Cast <to = 1> (length) z0 = Identity(x)"""
    for number, name in enumerate(parts, 1):
        body += f" h# = MatMul(z{number - 1}, w) {PARTS[name]}".replace("#", str(number))
    rates = 1 / 10000 ** numbers.random(WIDTH)
    constants = {
        "w": np.linalg.qr(numbers.standard_normal((WIDTH, WIDTH)))[0],
        "u": np.linalg.qr(numbers.standard_normal((WIDTH, WIDTH)))[0],
        "huge": 10 ** dice.uniform(2, 7),
        "loud": 10 ** dice.uniform(-3, 3),
        "faint": 10 ** dice.uniform(-5, -1),
        "gain": 10 ** dice.uniform(0, 2),
        "slope": dice.uniform(0.1, 1),
        "rates": rates,
        "rate_row": rates[None],
    }
    if "angles from a table" in parts:
        constants["angle_table"] = np.arange(LONGEST)[:, None] * rates
    constants |= {"epsilon": 1e-12, "tenth": 0.1, "half": 0.5, "unit": 1.0}
    constants |= {"zero": 0, "one": 1, "last": [-1], "tokens": [1]}
    interface = f"float[B,S,{WIDTH}] x", f"float[B,S,{WIDTH}] y"
    return build(*interface, f"{body} y = MatMul(z{len(parts)}, u)", **constants), parts
