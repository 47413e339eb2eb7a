"""Random stacks of transformer layers, each part in one of its spellings."""

import math

import onnx

from tests.passes.attention.generator import Graph
from tests.support import with_weights

FLOAT = onnx.TensorProto.FLOAT
LEADING_AXES = [["B"], ["B", "S"], ["B", "S"], ["B", "S"], [2, 5], ["B", "S", "T"], ["B", 1]]


class Layers(Graph):
    """Every norm and activation in it must become one node."""

    def __init__(self, seed):
        self.seed(seed)
        self.stored, self.opset = [], self.pick([13, 14, 17, 18, 20, 23])
        self.leading, self.width = self.pick(LEADING_AXES), self.pick([8, 16, 24, 12, 160])
        x = self.input("data", [*self.leading, self.width])
        if self.chance(0.3):
            own = [self.pick([1, size]) for size in self.leading][self.pick([0, 0, 1]) :]
            x = self.either_order("Add", x, self.input("data", [*own, self.width]))
        self.mask = self.input("mask", ["B", 1, 1, "S"]) if self.leading == ["B", "S"] else None
        norms_first = self.chance(0.5)
        for _ in range(self.pick([1, 2, 3])):
            part = self.attention if self.mask and self.chance(0.5) else self.feed_forward
            total = self.either_order("Add", x, self.idle(part(self.norm(x) if norms_first else x)))
            x = total if norms_first else self.norm(total)
        self.outputs.append(self.norm(x) if norms_first else x)

    def weight(self, *shape):
        self.stored.append(onnx.helper.make_tensor_value_info(f"w{len(self.stored)}", FLOAT, shape))
        return self.stored[-1].name

    def vector(self, width):
        return self.weight(*[1] * self.pick([0, 0, len(self.leading)]), width)

    def shape_with(self, x, *last):
        leading = self.op("Slice", self.op("Shape", x), [0], [len(self.leading)])
        return self.op("Concat", leading, last, axis=0)

    def idle(self, x):
        if self.chance(0.2):
            halves = self.op("Reshape", x, self.shape_with(x, 2, -1))
            return self.op("Reshape", halves, self.op("Shape", x))
        return self.op("Cast", x, to=FLOAT) if self.chance(0.2) else x

    def linear(self, x, inputs, outputs):
        x = self.op("Mul", x, inputs**-0.5)
        if self.chance(0.3):
            rows = self.op("Reshape", x, [-1, inputs])
            product = self.op(
                "Gemm", rows, self.weight(outputs, inputs), self.weight(outputs), transB=1
            )
            return self.op("Reshape", product, self.shape_with(x, outputs))
        product = self.op("MatMul", x, self.weight(inputs, outputs))
        return (
            self.either_order("Add", product, self.vector(outputs)) if self.chance(0.7) else product
        )

    def mean(self, x):
        axes = [self.pick([-1, len(self.leading)])]
        if self.chance(0.3):
            return self.op("Div", self.op("ReduceSum", x, axes), float(self.width))
        if self.opset < 18:
            return self.op("ReduceMean", x, axes=axes)
        return self.op("ReduceMean", x, axes)

    def norm(self, x):
        epsilon, is_centred = self.pick([1e-2, 1e-3]), self.chance(0.5)
        if self.opset >= (17 if is_centred else 23) and self.chance(0.4):
            weights = [
                self.weight(self.width) for _ in range(1 + (is_centred and self.chance(0.7)))
            ]
            name = "LayerNormalization" if is_centred else "RMSNormalization"
            return self.op(name, x, *weights, epsilon=epsilon)
        x = self.op("Sub", x, self.mean(x)) if is_centred else x
        squares = self.op("Pow", x, 2.0) if self.chance(0.5) else self.op("Mul", x, x)
        x = self.over_root(x, self.either_order("Add", self.mean(squares), epsilon))
        if self.chance(0.8):
            gain = self.vector(self.width)
            x = self.either_order("Mul", x, self.op("Add", 1.0, gain) if self.chance(0.5) else gain)
        return self.either_order("Add", x, self.vector(self.width)) if self.chance(0.5) else x

    def over_root(self, x, square):
        if self.chance(0.3):
            return self.either_order("Mul", x, self.op("Pow", square, -0.5))
        root = self.op("Sqrt", square)
        if self.chance(0.5):
            return self.op("Div", x, root)
        inverse = self.op(*self.pick([("Reciprocal", root), ("Div", 1.0, root)]))
        return self.either_order("Mul", x, inverse)

    def activation(self, x):
        if self.chance(0.3):
            return self.either_order("Mul", x, self.op("Sigmoid", x))
        if self.opset >= 20 and self.chance(0.4):
            return self.op("Gelu", x, approximate=self.pick(["none", "tanh"]))
        if self.chance(0.5):
            curve = self.op("Erf", self.op(*self.pick([("Div", x, 2**0.5), ("Mul", x, 0.5**0.5)])))
        else:
            cubic = self.either_order("Add", x, self.op("Mul", self.op("Pow", x, 3.0), 0.044715))
            curve = self.op("Tanh", self.either_order("Mul", cubic, math.sqrt(2 / math.pi)))
        factors = [x, 0.5, self.either_order("Add", curve, 1.0)]
        last = factors.pop(self.random.integers(3))
        return self.either_order("Mul", self.either_order("Mul", *factors), last)

    def parts(self, x, count, width):
        """`count` layers on `x`, or one that is cut apart."""
        if self.chance(0.5):
            return [self.linear(x, self.width, width) for _ in range(count)]
        whole = self.linear(x, self.width, count * width)
        if self.chance(0.5):
            return [
                self.op("Slice", whole, [at * width], [(at + 1) * width], [-1])
                for at in range(count)
            ]
        first = self.op("Split", whole, [width] * count, axis=-1)
        self.nodes[-1].output.extend(f"{first}_{at}" for at in range(1, count))
        return list(self.nodes[-1].output)

    def feed_forward(self, x):
        inner = self.pick([4, 10, 32])
        gate, *values = self.parts(x, self.pick([1, 2]), inner)
        x = self.activation(gate)
        return self.linear(self.either_order("Mul", x, *values) if values else x, inner, self.width)

    def attention(self, x):
        query, key, value = (
            self.op("Transpose", self.op("Reshape", each, self.shape_with(x, 2, 8)), perm=order)
            for each, order in zip(
                self.parts(x, 3, 16), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True
            )
        )
        weights = self.op("Softmax", self.op("Add", self.op("MatMul", query, key), self.mask))
        heads = self.op("Transpose", self.op("MatMul", weights, value), perm=[0, 2, 1, 3])
        return self.linear(self.op("Reshape", heads, self.shape_with(x, 16)), 16, self.width)

    def model(self):
        model = super().model()
        model.opset_import[0].version, model.ir_version = self.opset, 10
        model.graph.value_info.extend(self.stored)
        return with_weights(model)
