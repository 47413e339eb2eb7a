"""Long chains, and values that are read again and again, cost no more than their nodes."""

import cProfile
import itertools

import pytest

from onnx_sdpa_fuse import analyze
from tests.passes.attention.test_mild_fills import decoder
from tests.support import parse, rule, with_weights


def chain(start, end, step, length):
    names = [start, *(f"{end}_{n}" for n in range(length)), end]
    return "\n".join(f"{new} = {step.format(old)}" for old, new in itertools.pairwise(names))


LAYER = """
    q# = MatMul(x#, w) q4# = Reshape(q#, by_head) qt# = Transpose <perm = [0, 2, 1, 3]> (q4#)
    k# = MatMul(x#, u) k4# = Reshape(k#, by_head) kt# = Transpose <perm = [0, 2, 3, 1]> (k4#)
    v# = MatMul(x#, v) v4# = Reshape(v#, by_head) vt# = Transpose <perm = [0, 2, 1, 3]> (v4#)
    s# = MatMul(qt#, kt#) m# = Where(keep, s#, lowest) p# = Softmax(m#) o# = MatMul(p#, vt#)
    ot# = Transpose <perm = [0, 2, 1, 3]> (o#) flat# = Reshape(ot#, flat) a# = Add(flat#, x#)
    n# = LayerNormalization(a#, gain) f# = MatMul(n#, w) r# = Relu(f#) x@ = Add(r#, n#)"""


def encoder(layers):
    body = "".join(LAYER.replace("#", f"_{n}").replace("@", f"_{n + 1}") for n in range(layers))
    text = f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[B,S,32] x_0, int64[B,S] attention_mask) => (float[B,S,32] x_{layers})
        <float[32,32] w, float[32,32] u, float[32,32] v, float[32] gain, float lowest = {{-3e38}},
         int64[4] by_head = {{0, 0, 2, 16}}, int64[3] flat = {{0, 0, 32}},
         int64[2] middle = {{1, 2}}>
        {{ real = Cast <to = 9> (attention_mask) keep = Unsqueeze(real, middle) {body} }}"""
    return with_weights(parse(text))


@pytest.mark.parametrize(
    ("start", "step", "length"),
    [("mask", "Add({0}, scale)", 1100), ("scale", "Add({0}, {0})", 40)],
    ids=["a long sum", "a doubled term"],
)
def test_a_bias_of_many_terms(start, step, length):
    late = chain(start, "deep", step, length) + " late = Add(scores, deep) weights = Softmax(late)"
    inputs = "float[B,4,S,16] q", "float[S,T] mask, float[B,4,S,16] q"
    assert analyze(rule("textbook", ("weights = Softmax(scores)", late), inputs)).fused


def test_a_long_chain_after_a_norm():
    steps = chain("unit", "normed", "Add({}, gain)", 1100)
    norm = ("normed = LayerNormalization(x, gain)", f"unit = LayerNormalization(x, gain)\n{steps}")
    assert analyze(decoder(norm)).fused


@pytest.mark.parametrize(("step", "length"), [("Abs({})", 1100), ("Max({0}, {0})", 40)])
def test_positions_that_are_counted_in_many_steps(step, length):
    counting = f"""sums = CumSum(attention_mask, one) {chain("sums", "counts", step, length)}
        start = Unsqueeze(past, at0) stop = Unsqueeze(total, at0)
        own = Slice(counts, start, stop, second) placed = Gather(places, own)"""
    placed = ("placed = Gather(places, queries)", counting)
    model = rule("decoder", placed, ("<float zero", "<int64[1] at0 = {0}, float zero"))
    assert len(analyze(model, shared_cache=16).fused) == 2


@pytest.mark.parametrize("options", [{}, {"layers": True, "skip_padding": True}], ids=str)
def test_no_function_is_called_more_often_for_each_layer_of_a_deeper_model(options):
    def calls(layers):
        profile = cProfile.Profile()
        assert len(profile.runcall(analyze, encoder(layers), **options).fused) == layers
        return {each.code: each.callcount for each in profile.getstats()}

    few, many = calls(4), calls(32)
    own = (code for code in few if "onnx_sdpa_fuse" in getattr(code, "co_filename", ""))
    assert [code for code in own if many.get(code, 0) > max(24 * few[code], 1500)] == []
