"""Whatever arithmetic on sizes is folded must give what onnxruntime computes."""

import numpy as np
import pytest
from onnx import TensorProto

from onnx_sdpa_fuse import fuse_sdpa
from tests import support
from tests.passes.attention.generator import Graph
from tests.passes.layers.test_promise import SEEDS


class Arithmetic(Graph):
    def __init__(self, seed):
        self.seed(seed)
        self.x = self.input("data", ["B", "S", 6])
        self.is_static = self.chance(0.3)
        for _ in range(6):
            number = self.op("Cast", self.number(3), to=TensorProto.FLOAT)
            self.outputs.append(self.op("Add", self.x, number))

    def leaf(self):
        if self.chance(0.4):
            return self.constant(self.pick([-7, -2, -1, 0, 1, 2, 3, 5, 2049]))
        axis = 2 if self.is_static else self.pick([0, 1, 1, -2, 2])
        if self.chance(0.8):
            return self.op("Gather", self.op("Shape", self.x), axis)
        ends = ([self.pick([-9, -3, -1, 0, 1, 4, 2**62, -(2**62)])] for _ in range(2))
        part = self.op("Slice", self.x, *ends, [axis], [self.pick([1, 1, 2, -1, -3])])
        return self.op("Gather", self.op("Shape", part), axis)

    def number(self, depth):
        if depth == 0 or self.chance(0.1):
            return self.leaf()
        first, second = self.number(depth - 1), self.number(depth - 1)
        divisor = self.pick([2, 3, 4, -2, -3])
        match self.pick(["two", "two", "two", "one", "divide", "mod", "choose", "real", "cast"]):
            case "two":
                return self.op(self.pick(["Add", "Sub", "Sub", "Mul", "Min", "Max"]), first, second)
            case "one":
                return self.op(self.pick(["Neg", "Abs"]), first)
            case "divide":
                return self.op("Div", first, divisor)
            case "mod":
                return self.op("Mod", first, divisor, fmod=self.pick([0, 1]))
            case "choose":
                test = self.op(self.pick(["Less", "Equal", "GreaterOrEqual"]), first, second)
                return self.op("Where", test, self.leaf(), first)
            case "real":
                share = self.op("Div", self.op("Cast", first, to=TensorProto.FLOAT), float(divisor))
                first = self.op(self.pick(["Floor", "Ceil", "Identity"]), share)
            case "cast":
                types = TensorProto.INT32, TensorProto.BOOL, TensorProto.UINT8, TensorProto.DOUBLE
                first = self.op("Cast", first, to=self.pick(types))
        return self.op("Cast", first, to=TensorProto.INT64)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_folded_arithmetic_is_exact(seed):
    model = Arithmetic(seed).model()
    fused = fuse_sdpa(model, layers=True)
    assert fused != model
    sessions = [support.session(each, optimise=False) for each in (model, fused)]
    for shape in ((1, 1, 6), (2, 3, 6), (5, 2, 6), (3, 13, 6), (1, 300, 6)):
        expected, actual = (s.run(None, {"data0": np.zeros(shape, "f")}) for s in sessions)
        assert [each.flat[0] for each in actual] == [each.flat[0] for each in expected]


def test_a_size_of_a_tensor_of_unknown_rank_may_be_zero():
    changes = "found = Identity(flags)", "places = NonZero(flags) found = Squeeze(places)"
    model = support.rule("folded_count", changes)
    feeds = [{"x": np.full((2, 3), number, "f")} for number in (0, 3)]
    support.assert_same_outputs(model, fuse_sdpa(model, layers=True), feeds)


@pytest.mark.parametrize(
    "reader",
    [
        "shape = Shape(steps) y = Cast<to=1>(shape)",
        "first = Slice(steps, zero, one) shape = Shape(first) ones = Expand(one, shape)"
        " count = ReduceSum(ones) y = Cast<to=1>(count)",
    ],
    ids=["its size", "the size of its first row"],
)
def test_an_empty_slice_that_is_broadcast_against_one_row_stays_empty(reader):
    model = support.parse(f"""<ir_version: 9, opset_import: ["": 18]>
    g (float[B,8] x) => (float[] y)
    <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] end = {{99}}>
    {{rest = Slice(x, one, end) steps = Sub(x, rest) {reader}}}""")
    feeds = [support.feed_for(model, {"B": rows}) for rows in (1, 2)]
    support.assert_same_outputs(model, fuse_sdpa(model, layers=True), feeds)
