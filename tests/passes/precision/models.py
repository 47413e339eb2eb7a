"""Small float32 models for the conversion."""

import numpy as np
import onnx

WIDTH = 32


def build(inputs, outputs, body, *, opset=18, functions="", **constants):
    """A model from text. A constant given as a tuple is random weights of that shape."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> g ({inputs}) => ({outputs}) {{ {body} }}"
        + functions
    )
    random = np.random.default_rng(0)
    for name, content in constants.items():
        is_random = isinstance(content, tuple)
        array = np.asarray(
            random.standard_normal(content) / content[0] ** 0.5 if is_random else content
        )
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def between_layers(body, **constants):
    """`body` turns `h` into `z`, with a linear layer before and after."""
    return build(
        f"float[B,S,{WIDTH}] x",
        f"float[B,S,{WIDTH}] y",
        f"h = MatMul(x, w_in) {body} y = MatMul(z, w_out)",
        **{"w_in": (WIDTH, WIDTH), "w_out": (WIDTH, WIDTH)} | constants,
    )


def _rms_norm(x, y):
    return f"""
        {y}_square = Pow({x}, two) {y}_mean = ReduceMean({y}_square, last)
        {y}_safe = Add({y}_mean, epsilon) {y}_root = Sqrt({y}_safe)
        {y}_unit = Div({x}, {y}_root) {y} = Mul(gain, {y}_unit)"""


_T5_LAYER = """
    q# = MatMul(a#, wq#) qs# = Reshape(q#, heads) qt# = Transpose <perm = [0,2,1,3]> (qs#)
    k# = MatMul(a#, wk#) ks# = Reshape(k#, heads) kt# = Transpose <perm = [0,2,3,1]> (ks#)
    v# = MatMul(a#, wv#) vs# = Reshape(v#, heads) vt# = Transpose <perm = [0,2,1,3]> (vs#)
    scores# = MatMul(qt#, kt#) masked# = Add(scores#, bias) weights# = Softmax(masked#)
    mixed# = MatMul(weights#, vt#) rows# = Transpose <perm = [0,2,1,3]> (mixed#)
    joined# = Reshape(rows#, width) attended# = MatMul(joined#, wo#) middle# = Add(x#, attended#)
    wide# = MatMul(b#, up#) active# = Relu(wide#) fed# = MatMul(active#, down#)"""


def t5_with_outliers(outlier=1e5, layers=2):
    """An encoder whose feed-forward layers put values near `outlier` into the residual stream."""
    random = np.random.default_rng(1)
    constants = {"table": (50, WIDTH), "gain": random.uniform(0.5, 1, WIDTH)}
    body = """x0 = Gather(table, input_ids)
        open = Cast <to = 1> (attention_mask) shut = Sub(one, open)
        fills = Mul(shut, lowest) bias = Unsqueeze(fills, middle_axes)"""
    for at in range(layers):
        attention, feed_forward = _T5_LAYER.replace("#", str(at)).rsplit("\n", 1)
        body += _rms_norm(f"x{at}", f"a{at}") + attention + _rms_norm(f"middle{at}", f"b{at}")
        body += f"{feed_forward} x{at + 1} = Add(middle{at}, fed{at})"
        for name in ("wq", "wk", "wv", "wo", "up", "down"):
            constants[f"{name}{at}"] = random.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5
        constants[f"down{at}"] *= outlier / 10
        constants[f"down{at}"][:, :2] *= 10
    return build(
        "int64[B,S] input_ids, int64[B,S] attention_mask",
        f"float[B,S,{WIDTH}] y",
        body + _rms_norm(f"x{layers}", "y"),
        **constants,
        one=1.0,
        two=2.0,
        epsilon=1e-6,
        lowest=np.finfo(np.float32).min,
        last=[-1],
        middle_axes=[1, 2],
        heads=[0, 0, 2, WIDTH // 2],
        width=[0, 0, WIDTH],
    )
