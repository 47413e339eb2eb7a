"""Small changes to a model, each of which may turn a form into a near miss."""

import copy

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_SIBLINGS = [
    ("Add", "Sub", "Mul", "Div", "Max"),
    ("Erf", "Tanh", "Sigmoid", "Neg", "Sqrt", "Reciprocal", "Cos", "Sin", "Identity"),
    ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"),
    ("Greater", "Less", "Equal", "GreaterOrEqual", "LessOrEqual"),
]


class Mutant:
    """The changed model need not be valid."""

    def __init__(self, model, random):
        self.model, self.random = copy.deepcopy(model), random
        self.graph, self.steps = self.model.graph, []
        inferred = onnx.shape_inference.infer_shapes(model).graph
        self.types = {
            each.name: each.type.tensor_type.elem_type
            for each in (*inferred.input, *inferred.value_info, *inferred.output)
        }
        for value in self.graph.output:
            value.type.tensor_type.ClearField("shape")
        del self.graph.value_info[:]
        for _ in range(self.pick([1, 1, 2, 3])):
            self.steps.append(self.pick(_STEPS))
            self.steps[-1](self)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def fresh(self):
        return f"mutation{len(self.steps)}"

    def value(self):
        return self.pick([name for node in self.graph.node for name in node.output])

    def declared(self, name, like=None):
        return helper.make_tensor_value_info(name, self.types.get(like or name, 1), None)

    def add_output(self):
        if (name := self.value()) not in [each.name for each in self.graph.output]:
            self.graph.output.append(self.declared(name))

    def add_reader(self):
        name, op_type = self.value(), self.pick(["Abs", "Shape", "Size"])
        self.graph.node.append(helper.make_node(op_type, [name], [self.fresh()]))
        self.types[self.fresh()] = self.types.get(name, 1) if op_type == "Abs" else 7
        self.graph.output.append(self.declared(self.fresh()))

    def swap_operands(self):
        node = self.pick(self.graph.node)
        node.input[:2] = node.input[:2][::-1]

    def change_operator(self):
        node = self.pick(self.graph.node)
        node.op_type = self.pick(next((s for s in _SIBLINGS if node.op_type in s), [node.op_type]))

    def rewire(self):
        at = self.random.integers(len(self.graph.node))
        earlier = [each.name for each in self.graph.input]
        earlier += [name for node in self.graph.node[:at] for name in node.output]
        inputs = self.graph.node[at].input
        inputs[self.random.integers(len(inputs))] = self.pick(earlier[-8:])

    def change_attribute(self):
        for each in self.pick(
            [n for n in self.graph.node if n.attribute] or self.graph.node
        ).attribute:
            if len(each.ints) > 1:
                each.ints[:] = self.random.permutation(each.ints)
            elif each.ints:
                each.ints[0] = self.pick([0, 1, -2])
            elif each.name == "axis":
                each.i = self.pick([0, 1, -1, -2])

    def _change_stored(self, change):
        if self.graph.initializer:
            tensor = self.pick(self.graph.initializer)
            array = numpy_helper.to_array(tensor)
            changed = np.asarray(change(array)).astype(array.dtype)
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))

    def change_constant(self):
        def changed(array):
            if array.dtype.kind == "f":
                return np.clip(array, -1e4, 1e4) * self.pick([1.05, -1, 0, 2])
            return array + self.random.integers(-1, 2, array.shape)

        self._change_stored(changed)

    def reshape_constant(self):
        self._change_stored(
            self.pick(
                [
                    lambda array: array[..., None],
                    lambda array: array[None],
                    lambda array: array.reshape((1,) * (4 - array.ndim) + array.shape),
                    lambda array: array.ravel()[:1],
                    lambda array: np.stack([array, array[::-1] if array.ndim else array])[:, None],
                ]
            )
        )

    def allow_override(self):
        """`feed_for` then feeds other numbers."""
        given = {each.name for each in self.graph.input}
        stored = [t for t in self.graph.initializer if t.data_type == 1 and t.name not in given]
        if stored:
            tensor = self.pick(stored)
            self.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))

    def cast_and_back(self):
        at = self.random.integers(len(self.graph.node))
        outputs, middle = self.graph.node[at].output, self.pick([TensorProto.DOUBLE, 1])
        name, outputs[0] = outputs[0], self.fresh()
        there = helper.make_node("Cast", [self.fresh()], [f"{self.fresh()}_cast"], to=middle)
        back = helper.make_node("Cast", there.output, [name], to=self.types.get(name, 1))
        self.graph.node.insert(at + 1, there)
        self.graph.node.insert(at + 2, back)

    def move_into_branch(self):
        """The last nodes, so that an idiom may begin outside."""
        graph, first = self.graph, self.random.integers(len(self.graph.node))
        made = {name for node in graph.node[first:] for name in node.output}
        names = [each.name for each in graph.output if each.name in made]
        if not names or any(node.op_type == "If" for node in graph.node):
            return

        def branch(side):
            inner = copy.deepcopy(list(graph.node[first:]))
            for node in inner:
                node.name = ""
                for ends in (node.input, node.output):
                    ends[:] = [f"{side}_{name}" if name in made else name for name in ends]
            results = [self.declared(f"{side}_{name}", name) for name in names]
            return helper.make_graph(inner, side, [], results)

        node = helper.make_node(
            "If", ["flag"], names, then_branch=branch("then"), else_branch=branch("else")
        )
        del graph.node[first:]
        graph.node.append(node)
        graph.input.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, []))

    def allow_broadcast(self):
        """One size of one input may then be 1, or the only one that is not."""
        dims = [dim for each in self.graph.input for dim in each.type.tensor_type.shape.dim]
        if dims := [dim for dim in dims if dim.dim_param in ("B", "S")]:
            dim = self.pick(dims)
            dim.dim_param = {"B": "M", "S": "N"}[dim.dim_param]

    def relabel_opset(self):
        """Where the nodes are valid under the new one too."""
        self.model.opset_import[0].version = self.pick([11, 12, 13, 17, 18, 21, 23, 24])
        self.model.ir_version = 10

    def repeat_node(self):
        """A twin takes over some of the node's readers."""
        at = self.random.integers(len(self.graph.node))
        twin = copy.deepcopy(self.graph.node[at])
        names = {name: f"{self.fresh()}_{name}" for name in twin.output}
        twin.output[:] = names.values()
        for node in self.graph.node[at + 1 :]:
            node.input[:] = [self.pick([each, names.get(each, each)]) for each in node.input]
        self.graph.node.insert(at + 1, twin)

    def make_static(self):
        name, size = self.pick([("B", 1), ("B", 2), ("S", 1), ("S", 16), ("S", 8)])
        for value in self.graph.input:
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param == name:
                    dim.dim_value = size


_STEPS = [
    step
    for name, step in vars(Mutant).items()
    if name[0] != "_" and name not in ("pick", "fresh", "value", "declared")
]
