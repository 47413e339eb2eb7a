"""A gated delta rule in ONNX text, token by token or in chunks, and what it should give."""

import numpy as np
import onnx

from tests.support import parse, with_weights

CHUNK, KEY_HEADS, HEADS = 4, 2, 4
_END = np.iinfo(np.int64).max

_BEFORE = """
  q_squares = Mul(q, q)
  q_sum = ReduceSum(q_squares, last)
  q_safe = Add(q_sum, epsilon)
  q_length = Sqrt(q_safe)
  q_unit = Div(q, q_length)
  q_scaled = Mul(q_unit, scale)
  q_apart = Unsqueeze(q_scaled, three)
  q_twice = Expand(q_apart, twice)
  q_all = Reshape(q_twice, all_heads)
  k_apart = Unsqueeze(k, three)
  k_twice = Expand(k_apart, twice)
  k_raw = Reshape(k_twice, all_heads)
  k_squares = Mul(k_raw, k_raw)
  k_sum = ReduceSum(k_squares, last)
  k_safe = Add(k_sum, epsilon)
  k_length = Sqrt(k_safe)
  k_inverse = Reciprocal(k_length)
  k_all = Mul(k_raw, k_inverse)
  v_all = Identity(v)
  beta_all = Sigmoid(b)
  shifted = Add(a, shift)
  soft = Softplus(shifted)
  is_large = Greater(shifted, twenty)
  positive = Where(is_large, shifted, soft)
  g_all = Mul(rates, positive)
"""

_STEP = """
  q# = Gather<axis=1>(q_all, at#)
  k# = Gather<axis=1>(k_all, at#)
  v# = Gather<axis=1>(v_all, at#)
  beta# = Gather<axis=1>(beta_all, at#)
  g# = Gather<axis=1>(g_all, at#)
  decay# = Exp(g#)
  factor# = Unsqueeze(decay#, decay_axes)
  faded# = Mul(state#, factor#)
  column# = Unsqueeze(k#, last)
  weighted# = Mul(faded#, column#)
  recalled# = ReduceSum<keepdims=0>(weighted#, two)
  error# = Sub(v#, recalled#)
  rate# = Unsqueeze(beta#, last)
  delta# = Mul(error#, rate#)
  update# = Einsum<equation="bhk,bhv->bhkv">(k#, delta#)
  state+ = Add(faded#, update#)
  read# = Einsum<equation="bhkv,bhk->bhv">(state+, q#)
  out# = Unsqueeze(read#, one)
"""

_CHUNKED = """
  NAME_heads = Transpose<perm=[0,2,1,3]>(NAME_all)
  NAME_padded = Pad(NAME_heads, pads, "", two)
  NAME_chunks = Reshape(NAME_padded, SHAPE)
"""

# With four tokens in a chunk, (1 + L)^-1 is (1 - L)(1 + L L).
_WITHIN_CHUNKS = """
  sums = CumSum(g_chunks, within)
  sums_across = Transpose<perm=[0,1,2,4,3]>(sums)
  between = Sub(sums, sums_across)
  causal = Where(is_later, never, between)
  decays = Exp(causal)
  k_beta = Mul(k_chunks, beta_chunks)
  v_beta = Mul(v_chunks, beta_chunks)
  k_across = Transpose<perm=[0,1,2,4,3]>(k_chunks)
  overlaps = MatMul(k_beta, k_across)
  system = Mul(overlaps, decays)
  lower = Trilu<upper=0>(system, below)
  square = MatMul(lower, lower)
  first = Sub(identity, lower)
  second = Add(identity, square)
  inverse = MatMul(first, second)
  scores = MatMul(q_chunks, k_across)
  weights = Mul(scores, decays)
  since_start = Exp(sums)
  k_faded = Mul(k_beta, since_start)
  writes = MatMul(inverse, v_beta)
  erases = MatMul(inverse, k_faded)
  q_faded = Mul(q_chunks, since_start)
  total = Slice(sums, last, end, three)
  remaining = Sub(total, sums)
  until_end = Exp(remaining)
  k_left = Mul(k_chunks, until_end)
  whole = Exp(total)
"""

_CHUNK = """
  writes# = Gather<axis=2>(writes, at#)
  erases# = Gather<axis=2>(erases, at#)
  q# = Gather<axis=2>(q_faded, at#)
  k# = Gather<axis=2>(k_left, at#)
  weights# = Gather<axis=2>(weights, at#)
  whole# = Gather<axis=2>(whole, at#)
  recalled# = MatMul(erases#, state#)
  delta# = Sub(writes#, recalled#)
  old# = MatMul(q#, state#)
  new# = MatMul(weights#, delta#)
  out# = Add(old#, new#)
  faded# = Mul(state#, whole#)
  update# = Einsum<equation="bhtk,bhtv->bhkv">(k#, delta#)
  state+ = Add(faded#, update#)
"""

_AFTER = """
  squares = Pow(out, square_power)
  mean = ReduceMean(squares, last)
  safe = Add(mean, epsilon)
  root = Sqrt(safe)
  normed = Div(out, root)
  gained = Mul(gain, normed)
  opening = Sigmoid(z)
  gate = Mul(z, opening)
  y = Mul(gained, gate)
"""


def _unrolled(text, count):
    lines = (text.replace("#", str(at)).replace("state+", f"state{at + 1}") for at in range(count))
    outs = ", ".join(f"out{at}" for at in range(count))
    return "".join(lines) + f"present = Identity(state{count})\n", outs


def _steps(count):
    body, outs = _unrolled(_STEP, count)
    return f"{body}out = Concat<axis=1>({outs})\n"


def _chunks(count):
    text = """
      length = Shape<start=1, end=2>(q)
      minus_length = Neg(length)
      missing = Mod(minus_length, chunk)
      pads = Concat<axis=0>(zero, missing)
      beta_wide_all = Unsqueeze(beta_all, last)
      g_wide_all = Unsqueeze(g_all, last)
    """
    for name, shape in (
        ("q", "keys"),
        ("k", "keys"),
        ("v", "values"),
        ("beta", "one"),
        ("g", "one"),
    ):
        part = _CHUNKED.replace("NAME_all", "NAME_wide_all") if shape == "one" else _CHUNKED
        text += part.replace("NAME", name).replace("SHAPE", f"{shape}_by_chunk")
    body, outs = _unrolled(_CHUNK, count)
    return f"""{text}{_WITHIN_CHUNKS}{body}
      joined = Concat<axis=2>({outs})
      real = Slice(joined, zero, length, two)
      out = Transpose<perm=[0,2,1,3]>(real)
    """


def _vector(name, *numbers):
    return f"int64[{len(numbers)}] {name} = {{{', '.join(map(str, numbers))}}}"


def delta_rule(*changes, steps=0, chunks=0, key=3, value=5, by_key=False, has_past=True):
    """`changes` are pairs of a piece of the text and what takes its place."""
    tokens, decay = f"B,{steps or 'S'}", f"{HEADS},{key}" if by_key else HEADS
    state = f"float[B,{HEADS},{key},{value}]"
    constants = [
        *(_vector(name, at) for at, name in enumerate(("zero", "one", "two", "three"))),
        *(_vector(*each) for each in (("last", -1), ("end", _END), ("chunk", CHUNK))),
        _vector("twice", 1, 1, 1, 2, 1),
        _vector("all_heads", 0, 0, HEADS, key),
        _vector("decay_axes", *([3] if by_key else [2, 3])),
        _vector("head_state", HEADS, key, value),
        *(
            _vector(f"{name}_by_chunk", 0, 0, -1, CHUNK, size)
            for name, size in (("keys", key), ("values", value), ("one", 1))
        ),
        *(f"int64 at{at} = {{{at}}}" for at in range(steps or chunks)),
        "int64 within = {3}, int64 below = {-1}, float twenty = {20}, float square_power = {2}",
        "float epsilon = {1e-6}, float scale = {0.5}, float never = {-inf}",
        f"float[{HEADS}{',1' * by_key}] rates = {{-0.02, -0.3, -1, -6}}",
        f"float[{decay}] shift, float[{value}] gain",
        "float[4,1] by_head_on = {1, 1, 0, 1}",
        "bool[4,4] is_later = {0,1,1,1, 0,0,1,1, 0,0,0,1, 0,0,0,0}",
        "float[4,4] identity = {1,0,0,0, 0,1,0,0, 0,0,1,0, 0,0,0,1}",
    ]
    zeros = """
      rows = Shape<end=1>(q)
      state_shape = Concat<axis=0>(rows, head_state)
      state0 = ConstantOfShape(state_shape)
    """
    body = _BEFORE + ("" if has_past else zeros) + (_steps(steps) if steps else _chunks(chunks))
    text = f"""<ir_version: 9, opset_import: ["": 18]>
    delta_rule (
      float[{tokens},{KEY_HEADS},{key}] q, float[{tokens},{KEY_HEADS},{key}] k,
      float[{tokens},{HEADS},{value}] v, float[{tokens},{HEADS},{value}] z,
      float[{tokens},{decay}] a, float[{tokens},{HEADS}] b {f", {state} state0" * has_past}
    ) => (float[{tokens},{HEADS},{value}] y, {state} present)
    <{", ".join(constants)}>
    {{ {body}{_AFTER} }}"""
    for old, new in changes:
        assert old in text, old
        text = text.replace(old, new)
    return with_weights(parse(text))


def expected_outputs(model, feed):
    """Follow the rule in numpy, one token at a time."""
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}

    def unit(x):
        return (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)).repeat(2, 2)

    q, k, beta = unit(feed["q"]) / 2, unit(feed["k"]), 1 / (1 + np.exp(-feed["b"]))
    decay = np.exp(stored["rates"] * np.logaddexp(0, feed["a"] + stored["shift"]))
    state, outs = feed["state0"], []
    for at in range(q.shape[1]):
        state = state * decay[:, at, :, None, None]
        error = feed["v"][:, at] - np.einsum("bhkv,bhk->bhv", state, k[:, at])
        state = state + np.einsum("bhk,bhv,bh->bhkv", k[:, at], error, beta[:, at])
        outs.append(np.einsum("bhkv,bhk->bhv", state, q[:, at]))
    out = np.stack(outs, 1)
    normed = out / np.sqrt((out * out).mean(-1, keepdims=True) + 1e-6) * stored["gain"]
    return normed * feed["z"] / (1 + np.exp(-feed["z"])), state
