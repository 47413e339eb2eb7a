"""Random attention graphs and near misses of them."""

import numpy as np
import onnx

from tests.support import visible_keys

FILLS = [-np.inf, np.finfo(np.float32).min, np.finfo(np.float32).min / 2, -1e30]
LAYOUTS = ["by_head", "rows", "length_first", "rank3", "transposed_weights", "einsum"]
STEPS = ["scale", "divide", "bias", "subtract", "mask", "where", "clamp", "identity", "head_scale"]
STEPS += ["padding", "band", "select", "cap", "reshape"]
FAULTS = ["axis", "relu", "key_scale", "mild_fill", "late_mask", "late_scale", "scramble", "reader"]
FAULTS += ["tiled", "early_cap"]


class Graph:
    """`must_fuse` says whether the graph is attention in a form that the docs promise to fuse."""

    def __init__(self, seed):
        self.seed(seed)
        self.heads, self.size = self.pick([1, 2, 4, 6]), self.pick([4, 8, 16, 5, 6])
        self.group = self.pick([g for g in (1, 1, 2, self.heads) if self.heads % g == 0])
        self.value_size = self.pick([self.size] * 3 + [8])
        self.layout = self.pick(LAYOUTS)
        self.has_cache = self.chance(0.25)
        self.keys = "PS" if self.has_cache else self.pick(["S", "T"])
        self.fault = self.pick(FAULTS) if self.chance(0.3) else None
        self.must_fuse = self.fault in (None, "tiled")
        self.has_bias = self.has_selection = self.has_cap = self.is_reshaped = False
        self.selection, self.has_band = None, False
        self.outputs.insert(0, self.build())

    def seed(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.outputs = [], [], {}, []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share):
        return self.random.random() < share

    def op(self, op_type, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(
            onnx.helper.make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes)
        )
        return self.nodes[-1].output[0]

    def either_order(self, op_type, first, second):
        return self.op(op_type, *self.pick([(first, second), (second, first)]))

    def constant(self, content):
        array = np.asarray(content)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def input(self, kind, shape):
        name = f"{kind}{len(self.inputs)}"
        self.inputs[name] = kind, shape
        return name

    def mask_input(self, kind):
        """Each axis is full, 1, or under a name of its own and either at run time."""
        full = ["B", self.heads, "S", self.keys]
        spellings = [
            (dim, dim, 1) + (f"1_or_{dim}",) * (not self.is_reshaped and self.layout != "rank3")
            for dim in full
        ]
        return self.input(
            kind, [self.pick(each) for each in spellings][self.pick([0, 0, 1, 2, 3]) :]
        )

    def operand(self, heads, length, size):
        """As [batch, heads, length, size]."""
        if self.layout == "length_first":
            split = self.op(
                "Reshape", self.input("data", [length, "B", heads * size]), [0, 0, heads, size]
            )
            return self.op("Transpose", split, perm=[1, 2, 0, 3])
        if self.layout == "by_head":
            return self.input("data", ["B", heads, length, size])
        split = self.op(
            "Reshape", self.input("data", ["B", length, heads * size]), [0, 0, -1, size]
        )
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def key_or_value(self, size):
        heads = self.heads // self.group
        value = self.operand(heads, "S" if self.has_cache else self.keys, size)
        if self.has_cache:
            value = self.op("Concat", self.input("data", ["B", heads, "P", size]), value, axis=2)
            self.outputs.append(value)
        if self.fault == "tiled":
            return self.op("Tile", value, [1, self.group, 1, 1])
        copies = self.op("Expand", self.op("Unsqueeze", value, [2]), [1, 1, self.group, 1, 1])
        return self.op("Reshape", copies, [0, self.heads, -1, size]) if self.group > 1 else value

    def folded(self, value):
        return self.op(
            "Reshape", value, self.op("Concat", [-1], self.op("Shape", value, start=2), axis=0)
        )

    def unfolded(self, value):
        return self.op(
            "Reshape",
            value,
            self.op("Concat", [-1, self.heads], self.op("Shape", value, start=1), axis=0),
        )

    def build(self):
        self.query = self.operand(self.heads, "S", self.size)
        self.key, value = self.key_or_value(self.size), self.key_or_value(self.value_size)
        query, key = (
            self.either_order("Mul", x, 0.7) if self.chance(0.3) else x
            for x in (self.query, self.key)
        )
        scores = self.first_product(query, key)
        for step in self.steps():
            scores = getattr(self, step)(scores)
        weights = self.op(
            "Softmax", scores, axis=self.pick([1, 2] if self.fault == "axis" else [-1, 3])
        )
        if self.fault == "reader":
            self.outputs.append(self.op("Neg", self.pick([weights, scores])))
        heads = self.second_product(self.after_softmax(weights), value)
        if self.layout == "by_head":
            return heads
        return self.op(
            "Reshape",
            self.op("Transpose", heads, perm=self.pick([[0, 2, 1, 3], [2, 0, 1, 3]])),
            [0, 0, -1],
        )

    def steps(self):
        steps = [self.pick(STEPS) for _ in range(self.random.integers(6))]
        if self.fault in ("relu", "key_scale", "mild_fill", "scramble", "early_cap"):
            steps.insert(self.random.integers(len(steps) + 1), self.fault)
        return steps

    def first_product(self, query, key):
        if self.layout == "einsum":
            return self.op(
                "Einsum", query, key, equation=self.pick(["bhid,bhjd->bhij", "...id,...jd->...ij"])
            )
        if self.layout == "rank3":
            self.is_reshaped = True
            return self.unfolded(
                self.op(
                    "MatMul",
                    self.folded(query),
                    self.op("Transpose", self.folded(key), perm=[0, 2, 1]),
                )
            )
        return self.op("MatMul", query, self.op("Transpose", key, perm=[0, 1, 3, 2]))

    def second_product(self, weights, value):
        if self.layout == "rank3":
            return self.unfolded(self.op("MatMul", self.folded(weights), self.folded(value)))
        if self.layout == "transposed_weights":
            swapped = (self.op("Transpose", each, perm=[0, 1, 3, 2]) for each in (value, weights))
            return self.op("Transpose", self.op("MatMul", *swapped), perm=[0, 1, 3, 2])
        return self.op("MatMul", weights, value)

    def after_softmax(self, weights):
        if self.chance(0.4):
            weights = self.op("Where", self.op("IsNaN", weights), 0.0, weights)
        if self.fault == "late_mask":
            return self.op("Where", self.selection or self.mask_input("flags"), weights, 0.0)
        return self.op("Mul", weights, 0.5) if self.fault == "late_scale" else weights

    # Steps on the scores. Two masks are never both mild, and scores stay far from absorbing fills.

    def scale(self, scores):
        return self.either_order("Mul", scores, self.pick([0.25, 0.5, 1.0, self.size**-0.5]))

    def divide(self, scores):
        return self.op("Div", scores, self.pick([[2.0], 3.0]))

    def head_scale(self, scores):
        self.must_fuse &= not (self.has_selection or self.has_cap)
        return self.either_order("Mul", scores, self.random.uniform(0.2, 1, (self.heads, 1, 1)))

    def identity(self, scores):
        return self.op(
            *self.pick([("Identity", scores), ("Dropout", scores), ("CastLike", scores, 1.0)])
        )

    def reshape(self, scores):
        self.is_reshaped = True
        return self.unfolded(self.folded(scores))

    def cap(self, scores):
        self.must_fuse &= not (self.has_bias or self.has_cap)
        self.has_cap = True
        return self.op("Mul", self.op("Tanh", self.op("Div", scores, 2.0)), 2.0)

    def added(self, scores, term):
        self.has_bias = True
        return self.either_order("Add", scores, term)

    def bias(self, scores):
        return self.added(scores, self.mask_input("data"))

    def subtract(self, scores):
        self.has_bias = True
        return self.op("Sub", scores, self.mask_input("data"))

    def mask(self, scores):
        return self.added(scores, self.mask_input("mask"))

    def hidden(self, scores, keep, fill=None):
        if fill is None and self.chance(0.5):
            return self.added(scores, self.op("Where", keep, 0.0, self.pick(FILLS)))
        self.has_bias = self.has_selection = True
        self.selection, fill = keep, self.pick(FILLS) if fill is None else fill
        if self.chance(0.5):
            return self.op("Where", keep, scores, fill)
        return self.op("Where", self.op("Not", keep), fill, scores)

    def where(self, scores):
        return self.hidden(scores, self.mask_input("flags"))

    def padding(self, scores):
        tokens = self.op("Unsqueeze", self.input("tokens", ["B", self.keys]), [1, 2])
        if self.chance(0.5):
            return self.hidden(scores, self.op("Cast", tokens, to=onnx.TensorProto.BOOL))
        return self.added(
            scores, self.op("Mul", self.op("Sub", 1.0, self.op("CastLike", tokens, 1.0)), FILLS[1])
        )

    def band(self, scores):
        self.has_band = True
        queries, keys = (
            self.op("Gather", self.op("Shape", each), 2) for each in (self.query, self.key)
        )
        offset = self.op(
            "Add", self.pick([0, self.op("Sub", keys, queries)]), self.pick([0, 0, 0, 1, -1])
        )
        rows = self.op("Unsqueeze", self.op("Add", self.op("Range", 0, queries, 1), offset), [1])
        columns = self.op("Range", 0, keys, 1)
        keep = self.op(self.pick(["LessOrEqual"] * 3 + ["Less", "Greater"]), columns, rows)
        if self.chance(0.4):
            keep = self.op(
                "And",
                keep,
                self.op("Greater", columns, self.op("Sub", rows, self.pick([1, 3, 4096]))),
            )
        return self.hidden(scores, keep)

    def select(self, scores):
        # Zero times an earlier -inf is not a number, which a NaN guard then hides.
        if self.has_bias:
            return scores
        self.has_bias = self.has_selection = True
        keep = self.op("CastLike", self.input("flags", ["B", 1, "S", self.keys]), 1.0)
        return self.op(
            "Add", self.op("Mul", scores, keep), self.op("Mul", self.op("Sub", 1.0, keep), FILLS[2])
        )

    def clamp(self, scores):
        self.has_selection |= self.has_bias
        return self.op(self.pick(["Max", "Clip"]), scores, FILLS[1])

    def relu(self, scores):
        return self.op("Relu", scores)

    def key_scale(self, scores):
        return self.op("Mul", scores, self.input("data", [self.keys]))

    def mild_fill(self, scores):
        return self.hidden(scores, self.mask_input("flags"), self.pick([-5.0, -1e4, -1e9, 0.0]))

    def early_cap(self, scores):
        return self.cap(self.bias(scores))

    def scramble(self, scores):
        return self.op(
            "Reshape",
            self.op("Transpose", scores, perm=self.pick([[1, 0, 2, 3], [0, 1, 3, 2]])),
            self.op("Shape", scores),
        )

    def model(self):
        types = {"flags": onnx.TensorProto.BOOL, "tokens": onnx.TensorProto.INT64}
        declare, real = onnx.helper.make_tensor_value_info, onnx.TensorProto.FLOAT
        inputs = [
            declare(name, types.get(kind, real), shape)
            for name, (kind, shape) in self.inputs.items()
        ]
        outputs = [declare(name, real, None) for name in self.outputs]
        graph = onnx.helper.make_graph(self.nodes, "generated", inputs, outputs, self.constants)
        return onnx.helper.make_model(
            graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9
        )

    def feed(self, style):
        sizes = {name: self.pick([1, 2, 3, 7]) for name in ("B", "S", "T")} | {
            "P": self.pick([0, 1, 6])
        }
        sizes["PS"] = sizes["P"] + sizes["S"]
        sizes |= {
            f"1_or_{name}": self.pick([1, size])
            for name, size in (sizes | {self.heads: self.heads}).items()
        }
        feed = {}
        for name, (kind, dims) in self.inputs.items():
            shape = tuple(sizes.get(dim, dim) for dim in dims)
            visible = visible_keys(shape, "open" if kind == "data" else style, self.random)
            feed[name] = {
                "data": self.random.standard_normal(shape, np.float32),
                "mask": np.where(visible, 0, self.pick(FILLS)).astype(np.float32),
                "flags": visible,
                "tokens": visible.astype(np.int64),
            }[kind]
        return feed


class MildGraph(Graph):
    """Its masks fill with mild values, which the scores of its feeds often outweigh."""

    def __init__(self, seed):
        self.keeps = []
        super().__init__(seed)
        self.must_fuse &= len(self.keeps) == 1 and not self.has_rival

    def steps(self):
        self.fault, self.must_fuse = None, True
        self.fill = self.pick([-1e4, -1e4, -3e4, -65504.0, -1e5])
        others = [self.pick(["scale", "cap", "bias", "mask", "where", "band"]) for _ in range(2)]
        steps = [*others[: self.pick([0, 0, 1, 2])], self.pick(["band", "padding", "where"])]
        steps += ["bias"] * self.chance(0.1)
        self.has_rival = "mask" in steps or "bias" in steps
        return steps

    def hidden(self, scores, keep, fill=None):
        self.keeps.append(keep)
        if self.chance(0.5):
            return self.added(scores, self.op("Where", keep, 0.0, self.fill))
        return super().hidden(scores, keep, self.fill)

    def padding(self, scores):
        tokens = self.op("Unsqueeze", self.input("tokens", ["B", self.keys]), [1, 2])
        keep = self.op("Cast", tokens, to=onnx.TensorProto.BOOL)
        if self.chance(0.5):
            return self.hidden(scores, keep)
        self.keeps.append(keep)
        shut = self.op("Sub", 1.0, self.op("CastLike", tokens, 1.0))
        return self.added(scores, self.op("Mul", shut, self.fill))

    def after_softmax(self, weights):
        return self.op("Where", self.keeps[-1], weights, 0.0) if self.chance(0.25) else weights

    def feed(self, style):
        feed, factor = super().feed(style), self.pick([1, 100, 300])
        for name, (kind, _) in self.inputs.items():
            if kind == "mask":
                feed[name] = np.where(feed[name] < 0, self.fill, 0).astype(np.float32)
            elif kind == "data":
                feed[name] = np.round(feed[name] * 4) / 4 * factor
        return feed
