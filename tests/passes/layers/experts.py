"""Small mixtures of five experts. Any router goes with any spelling."""

import re

import numpy as np
import onnx

from tests import support
from tests.support import assert_close, session

ON_THE_CPU = {"layers": True, "device": "cpu"}
EXPERTS = range(5)
STORED = """float[32,5] router, float[5,48,32] first, float[5,32,24] second, float[5,48] first_bias,
    float[5,32] second_bias, float[5,32,48] turned, float[5,24,32] other, float[5,1,48] flat_bias,
    float[5] steering, float limit = {0.5}, float minus_limit = {-0.5}, float slope = {1.702},
    float unit = {1}, float nothing = {0}, float lowest = {-inf}, float bin = {0.8},
    float factor = {2.5}, float tiny = {1e-20}, int64[1] k = {2}, int64[2] by_token = {-1, 32},
    int64[3] copies = {1, 2, 1}, int64[3] by_choice = {-1, 2, 32}, int64[2] column = {-1, 1},
    int64[1] all = {-1}, int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] a2 = {2}, int64[1] a5 = {5},
    int64[1] end = {48}, int64[2] off_on = {0, 1}, int64[2] five_times = {5, 1},
    int64[3] by_expert = {5, -1, 32}, float[5] no_counts = {0, 0, 0, 0, 0}"""
STORED += "".join(f", int64 i{n} = {{{n}}}" for n in range(6))
STORED += "".join(
    f", float[32,24] gate{n}, float[32,24] up{n}, float[24,32] down{n}, float[32] shift{n}"
    for n in EXPERTS
)
ROUTER = """tokens = Reshape(x, by_token) routed = MatMul(tokens, router) shares = Softmax(routed)
    best, chosen = TopK(shares, k) sum = ReduceSum(best, all) weighing = Div(best, sum)"""
BY_SIGMOIDS = (
    "shares = Softmax(routed) best, chosen = TopK(shares, k)",
    "shares = Sigmoid(routed) biased = Add(shares, steering) top, chosen = TopK(biased, k)"
    " best = GatherElements <axis = 1> (shares, chosen)",
)
END = "whole = Shape(x) back = Reshape(mixed, whole) y = Add(back, x)"
GATE = "opened = Sigmoid(g) active = Mul(g, opened) inner = Mul(active, u)"
SPLIT = "g, u = Split <axis = 1, num_outputs = 2> (both)"
BY_CHOICE = """factors = Unsqueeze(weighing, all) weighed = Mul(results, factors)
    mixed = ReduceSum <keepdims = 0> (weighed, a1)"""
SPREAD = """table = Shape(routed) blank = Expand(nothing, table)
    spread = ScatterElements <axis = 1> (blank, chosen, weighing)"""


def for_each_expert(text):
    """`#` is the expert's number, and `@` that of the next."""
    return " ".join(text.replace("#", str(n)).replace("@", str(n + 1)) for n in EXPERTS)


def _listed(name):
    return ", ".join(name.replace("#", str(n)).replace("@", str(n + 1)) for n in EXPERTS)


def _by_groups(rows, weights, result):
    parts = f"{_listed(weights + '#')} = Split <num_outputs = 5> ({weights})"
    each = f"{rows}# = Gather({rows}, run#) m{weights}# = Squeeze({weights}#, a0)"
    each += f" {result}# = MatMul({rows}#, m{weights}#)"
    return f"{parts} {for_each_expert(each)} {result} = Concat <axis = 0> ({_listed(result + '#')})"


_ONE_EXPERT = """g# = MatMul(rows#, gate#) u# = MatMul(rows#, up#) opened# = Sigmoid(g#)
    active# = Mul(g#, opened#) inner# = Mul(active#, u#) out# = MatMul(inner#, down#)"""
_FROM_ZEROS = "size = Shape(tokens) total0 = ConstantOfShape(size)"
SPELLINGS = {
    "gathered": f"""single = Unsqueeze(tokens, a1) copied = Expand(single, copies)
        inputs = Reshape(copied, by_token)
        ids = Reshape(chosen, all) w1 = Gather(first, ids) upright = Unsqueeze(inputs, all)
        p1 = MatMul(w1, upright) both = Squeeze(p1, all) {SPLIT} {GATE}
        w2 = Gather(second, ids) standing = Unsqueeze(inner, all) p2 = MatMul(w2, standing)
        results = Reshape(p2, by_choice) {BY_CHOICE}""",
    "grouped": f"""ids = Reshape(chosen, all) length = Shape(ids)
        rising, order = TopK <largest = 0> (ids, length) below = Less(order, i0)
        borrow = Cast <to = 7> (below) towards_zero = Div(order, i2)
        owner = Sub(towards_zero, borrow) rows = Gather(tokens, owner)
        as_floats = Cast <to = 1> (rising) in_bins = Div(as_floats, bin)
        whole_bins = Cast <to = 7> (in_bins) bins = Clip(whole_bins, i0, i4)
        ones = Expand(unit, length)
        counts = ScatterElements <reduction = "add"> (no_counts, bins, ones)
        integers = Cast <to = 7> (counts) ends = CumSum(integers, i0)
        {_listed("last#")} = Split <num_outputs = 5> (ends) stop0 = Identity(i0)
        {for_each_expert("stop@ = Squeeze(last#, a0) run# = Range(stop#, stop@, i1)")}
        {_by_groups("rows", "turned", "both")} {SPLIT} {GATE} {_by_groups("inner", "other", "out")}
        size = Shape(out) empty = Expand(nothing, size) places = Unsqueeze(order, all)
        unsorted = ScatterND(empty, places, out) results = Reshape(unsorted, by_choice)
        {BY_CHOICE}""",
    "dense": f"""{SPREAD} tiled = Tile(tokens, five_times) inputs = Reshape(tiled, by_expert)
        both = MatMul(inputs, turned) g, u = Split <axis = 2, num_outputs = 2> (both) {GATE}
        results = MatMul(inner, other) upright = Transpose(spread) factors = Unsqueeze(upright, all)
        weighed = Mul(results, factors) mixed = ReduceSum <keepdims = 0> (weighed, a0)""",
    "looped": f"""{_FROM_ZEROS} hot = OneHot(chosen, i5, off_on)
        marks = Transpose <perm = [2, 1, 0]> (hot) flat = Reshape(weighing, column) """
    + for_each_expert(
        f"""own# = Gather(marks, i#) found# = NonZero(own#) pairs# = Transpose(found#)
        slots#, places# = Split <axis = 1, num_outputs = 2> (pairs#)
        slot# = Squeeze(slots#, a1) token# = Squeeze(places#, a1) rows# = Gather(tokens, token#)
        {_ONE_EXPERT} start# = Mul(token#, k) at# = Add(slot#, start#) share# = Gather(flat, at#)
        term# = Mul(out#, share#) size# = Shape(term#) targets# = Expand(places#, size#)
        put# = ScatterElements(total0, targets#, term#) total@ = Add(total#, put#)"""
    )
    + " mixed = Identity(total5)",
    "looped over all tokens": f"{SPREAD} {_FROM_ZEROS} "
    + for_each_expert(
        f"""rows# = Identity(tokens) {_ONE_EXPERT} own# = Gather <axis = 1> (spread, i#)
        share# = Unsqueeze(own#, all) term# = Mul(out#, share#) total@ = Add(total#, term#)"""
    )
    + " mixed = Identity(total5)",
}


def replaced(text, changes):
    """A change with a `#` is made for each expert."""
    for old, new in changes:
        for n in EXPERTS if "#" in old else [0]:
            before, after = (e.replace("#", str(n)).replace("@", str(n + 1)) for e in (old, new))
            assert before in text, before
            text = text.replace(before, after)
    return text


def model_of(changes=(), spelling="gathered", opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    header += " experts (float[B,S,32] x) => (float[B,S,32] y)"
    text = re.sub(r"\s+", " ", f"{header} <{STORED}> {{ {ROUTER} {SPELLINGS[spelling]} {END} }}")
    return without_unused(support.with_weights(support.parse(replaced(text, changes))))


def without_unused(model):
    read = {"y"}
    for node in reversed(list(model.graph.node)):
        if read.isdisjoint(node.output):
            model.graph.node.remove(node)
        else:
            read.update(node.input)
    for tensor in [each for each in model.graph.initializer if each.name not in read]:
        model.graph.initializer.remove(tensor)
    return model


def store(model, name, array):
    for tensor in [each for each in model.graph.initializer if each.name == name]:
        model.graph.initializer.remove(tensor)
    model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))


def stored(model, name):
    return next(onnx.numpy_helper.to_array(e) for e in model.graph.initializer if e.name == name)


def assert_agree(model, fused, tolerance=1e-5):
    width = model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value
    original, result = session(model, optimise=False), session(fused)
    for rows in ((1, 1), (3, 7)):
        feed = {"x": np.random.default_rng(0).standard_normal((*rows, width), "f")}
        assert_close(original.run(None, feed)[0], result.run(None, feed)[0], tolerance)
