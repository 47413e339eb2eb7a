"""Models at old opsets: onnx's own examples of each operator, and random networks around them."""

import functools
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_sdpa_fuse.graph.opsets import OLDEST

WIDTH = 32


def spelled_for(opset, op_type, inputs, outputs, known, **attributes):
    """A node as `opset` has it: some inputs are attributes again, and newer attributes go.

    `inputs` are those of the newest version, and `known` holds the arrays of some by name.
    """
    schema, newest = onnx.defs.get_schema(op_type, opset), onnx.defs.get_schema(op_type)
    kept = []
    for index, name in enumerate(inputs):
        formal = newest.inputs[min(index, len(newest.inputs) - 1)].name
        if formal in schema.attributes and name:
            attributes[formal] = known[name].tolist()
        elif index < schema.max_input:
            kept.append(name)
    settings = {k: v for k, v in attributes.items() if k in schema.attributes and v != []}
    return helper.make_node(op_type, kept, outputs, **settings)


@functools.cache
def examples():
    """Return onnx's test cases that are one node on plain tensors."""
    from onnx.backend.test.case.node import collect_testcases

    def is_plain(case):
        arrays = (*case.data_sets[0][0], *case.data_sets[0][1])
        is_one = len(case.model.graph.node) == 1 and not case.model.graph.node[0].domain
        return is_one and all(isinstance(each, np.ndarray | np.generic) for each in arrays)

    with warnings.catch_warnings(action="ignore"):
        return list(filter(is_plain, collect_testcases(None)))


def at_each_version(case, newest):
    """Yield the example as a model with stored inputs, for each version of its operator."""
    graph, (arrays, _) = case.model.graph, case.data_sets[0]
    known = {each.name: np.asarray(array) for each, array in zip(graph.input, arrays, strict=True)}
    (node,) = graph.node
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    opsets = (each for each in range(OLDEST, newest + 1) if onnx.defs.has(node.op_type, each))
    versions = {onnx.defs.get_schema(node.op_type, each).since_version for each in opsets}
    for opset in sorted(max(OLDEST, each) for each in versions):
        old = spelled_for(opset, node.op_type, node.input, node.output, known, **settings)
        stored = [numpy_helper.from_array(known[name], name) for name in known if name in old.input]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        yield model_of(helper.make_graph([old], "g", [], outputs, stored), opset)


def model_of(graph, opset):
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


class OldNetwork:
    """Layers that flags rewrite, with nodes between them and on their weights that have changed."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.pick([11, 11, 12, 12, 13, 14, 15, 16, 17, 18, 19])
        self.nodes, self.stored = [], {}

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def store(self, content, dtype=np.float32):
        self.stored[name := f"c{len(self.stored)}"] = np.array(content, dtype)
        return name

    def ints(self, *numbers):
        return self.store(numbers, np.int64)

    def op(self, op_type, *inputs, results=1, **attributes):
        names = [f"v{len(self.nodes)}_{index}" for index in range(results)]
        node = spelled_for(self.opset, op_type, inputs, names, self.stored, **attributes)
        self.nodes.append(node)
        return names[0] if results == 1 else names

    def weight(self, *shape):
        """Stored as it is, or in a shape that some nodes have to change."""

        def stored(*sizes):
            return self.store(self.random.uniform(-0.3, 0.3, sizes))

        *rows, last = shape
        ones = [axis for axis, size in enumerate(shape) if size == 1]
        axes = [self.pick([axis, axis - len(shape)]) for axis in self.random.permutation(ones)]
        match self.pick(["stored", "Unsqueeze", "Squeeze", "Split", "Reduce", "Pad", "Clip"]):
            case "Unsqueeze" if ones:
                inner = stored(*(size for size in shape if size > 1))
                return self.op("Unsqueeze", inner, self.ints(*axes))
            case "Squeeze":
                return self.op("Squeeze", stored(1, *shape, 1), self.ints(-1, 0))
            case "Split":
                whole, lengths = stored(*rows, last + 3), self.ints(3, last)
                return self.op("Split", whole, lengths, axis=-1, results=2)[1]
            case "Reduce":
                name = self.pick(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"])
                return self.op(name, stored(2, *shape), self.ints(0), keepdims=0)
            case "Pad" if len(shape) < 4:  # onnxruntime would fold it into a Conv.
                return self.op(
                    "Pad", stored(*rows, last - 1), self.ints(*[0] * len(rows) * 2, 0, 1)
                )
            case "Clip":
                return self.op("Clip", stored(*shape), "", self.store(0.1))
        return stored(*shape)

    def linear(self, x):
        return self.op("Add", self.op("MatMul", x, self.weight(WIDTH, WIDTH)), self.weight(WIDTH))

    def scaled(self, x):
        return self.op("Add", self.op("Mul", self.linear(x), self.weight(1, 1, WIDTH)), x)

    def norm(self, x):
        centred = self.op("Sub", x, self.op("ReduceMean", x, self.ints(-1)))
        variance = self.op("ReduceMean", self.op("Mul", centred, centred), self.ints(-1))
        deviation = self.op("Sqrt", self.op("Add", variance, self.store(1e-2)))
        return self.op("Mul", self.op("Div", centred, deviation), self.weight(WIDTH))

    def gelu(self, x):
        gate = self.op("Add", self.op("Erf", self.op("Div", x, self.store(2**0.5))), self.store(1))
        return self.op("Mul", self.op("Mul", x, gate), self.store(0.5))

    def attention(self, x):
        def heads(*order):
            split = self.op("Reshape", self.linear(x), self.ints(0, 0, 2, WIDTH // 2))
            return self.op("Transpose", split, perm=order)

        scores = self.op("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1))
        weights = self.op("Softmax", self.op("Mul", scores, self.store(0.25)), axis=3)
        mixed = self.op("MatMul", self.op("Dropout", weights), heads(0, 2, 1, 3))
        merged = self.op("Transpose", mixed, perm=(0, 2, 1, 3))
        return self.op("Add", self.op("Reshape", merged, self.ints(0, 0, WIDTH)), x)

    def along_an_axis(self, x):
        """Before opset 13, these take in all later axes, and start at the second by default."""
        axis = self.pick([{}, {"axis": 1}, {"axis": 2}, {"axis": -1}])
        return self.op("Add", self.op(self.pick(["Softmax", "LogSoftmax"]), x, **axis), x)

    def halves(self, x):
        parts = self.op("Split", x, axis=2, num_outputs=2, results=2)
        return self.op("Concat", *parts[::-1], axis=2)

    def as_image(self, x):
        """The 16 tokens as 4 by 4 pixels, through a node that relies on its defaults."""
        image = self.op("Transpose", x, perm=(0, 2, 1))
        image = self.op("Reshape", image, self.ints(0, WIDTH, 4, 4))
        image = self.op("Conv", image, self.weight(WIDTH, WIDTH, 1, 4), pads=(0, 1, 0, 2))
        image = self.op("Mul", image, self.weight(WIDTH, 1, 4))
        match self.pick(["RoiAlign", "Resize", "AveragePool", "MaxPool"]):
            case "RoiAlign":
                boxes = self.store([[0, 0.5, 3, 3], [1, 0, 3, 2]]), self.ints(0, 1)
                image = self.op("RoiAlign", image, *boxes, output_height=4, output_width=4)
            case "Resize":
                mode, scales = self.pick(["nearest", "linear"]), self.store([1, 1, 2, 2])
                image = self.op("Resize", image, self.store([]), scales, mode=mode)
                image = self.op("Conv", image, self.weight(WIDTH, WIDTH, 2, 2), strides=(2, 2))
            case pool:
                settings = {"kernel_shape": (3, 3), "pads": (1, 1, 1, 1)}
                image = self.op(pool, image, ceil_mode=self.pick([0, 1]), **settings)
        tokens = self.op("Reshape", image, self.ints(0, WIDTH, 16))
        return self.op("Transpose", tokens, perm=(0, 2, 1))

    def model(self):
        layers = [self.scaled, self.norm, self.gelu, self.attention]
        changed = [self.along_an_axis, self.halves, self.as_image]
        x = "x"
        for _ in range(2):
            x = self.pick(layers)(self.pick(changed)(self.pick(layers)(x)))
        read = {name for node in self.nodes for name in node.input}
        stored = [numpy_helper.from_array(v, k) for k, v in self.stored.items() if k in read]
        ends = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 16, WIDTH])]
            for name in ("x", x)
        )
        return model_of(helper.make_graph(self.nodes, "g", *ends, stored), self.opset)
