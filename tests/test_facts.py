"""Everything rests on shapes, sizes and views being right, so test them against real numbers."""

import numpy as np
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import sizes
from onnx_sdpa_fuse.emit.builder import Builder
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.runtime.dimensions import Wish
from onnx_sdpa_fuse.runtime.inputs import InputMaker
from onnx_sdpa_fuse.runtime.sessions import CPU, Session
from onnx_sdpa_fuse.views import View

from .support import example, parse, session

OPERATIONS = {
    "min": min,
    "max": max,
    "broadcast": max,
    "floor": int.__floordiv__,
    "quotient": int.__floordiv__,
}


def evaluate(size, value_of):
    def atom(each):
        if isinstance(each, sizes.Symbol):
            return value_of(each)
        return OPERATIONS[each.operation](*(evaluate(part, value_of) for part in each.arguments))

    return sizes.substitute(size, atom)


@pytest.mark.parametrize("name", ["encoder", "vision", "decoder"])
@pytest.mark.parametrize("wish", [Wish(3, 5, 2), Wish(1, 1, 0)])
def test_inferred_shapes_are_the_real_ones(name, wish):
    model = ir.from_proto(example(name))
    facts, maker = infer(model)[model.graph], InputMaker(model, {}, {})
    values = [value for node in model.graph for value in node.outputs]
    model.graph.outputs.extend(value for value in values if not value.is_graph_output())
    sample, outputs = maker.accepted(
        Session(ir.to_proto(model).SerializeToString(), CPU, optimise=False), wish, "unpadded"
    )
    arrays = sample.feed | outputs
    for value in values:
        shape = [
            evaluate(size, lambda s: arrays[s.source.name].shape[s.position])
            for size in facts.shape(value)
        ]
        assert tuple(shape) == outputs[value.name].shape, value.name


def shape_of(name, text):
    model = ir.from_proto(parse(f'<ir_version: 9, opset_import: ["": 18]> g {text}'))
    return repr(
        infer(model)[model.graph].shape(ir.convenience.create_value_mapping(model.graph)[name])
    )


def test_differently_named_dimensions_may_differ():
    assert shape_of("y", "(float[A] a, float[B] b) => (float[A] y) {y = Add(a, b)}") == "(?,)"


def test_a_broadcast_that_must_keep_a_size_kept_it_at_every_step():
    text = """(float[1,T] a, float[M] m, float[N] n, float[T,1] v) => (float[1,1] y) {
        first = Add(a, m) second = Add(first, n) y = MatMul(second, v) }"""
    assert shape_of("first", text) == "(1, T)"


def test_only_nodes_that_must_run_prove_equalities():
    product = "p = MatMul(a, b)"
    branch = f"""<then_branch = t () => (float[1,1] p) {{{product}}},
        else_branch = e () => (float[?,?] r) {{r = Neg(a)}}>"""
    text = "(float[1,A] a, float[B,1] b, bool c) => (float[?,?] y, float[?,?] z) {{y = Neg(b) {}}}"
    assert shape_of("y", text.format(f"{product} z = Neg(p)")) == "(A, 1)"
    assert shape_of("y", text.format(f"{product} z = Neg(a)")) == "(B, 1)"
    assert shape_of("y", text.format(f"z = If (c) {branch}")) == "(B, 1)"


def test_an_if_on_a_known_size_has_the_shape_of_its_branch():
    text = """(float[A,1] a) => (float[?] y) <int64 one = {1}, int64[1] axes = {1}> {
        shape = Shape(a) size = Gather(shape, one) is_one = Equal(size, one)
        y = If (is_one) <then_branch = t () => (float[?] s) {s = Squeeze(a, axes)},
                         else_branch = e () => (float[?,?] i) {i = Identity(a)}> }"""
    assert shape_of("y", text) == "(A,)"


@pytest.mark.parametrize("seed", range(200))
def test_proofs_of_order_hold_for_numbers(seed):
    random = np.random.default_rng(seed)
    symbols = [sizes.Symbol(name, lowest) for name, lowest in (("a", 1), ("b", 1), ("p", 0))]
    pool = [*map(sizes.of, symbols), 1, 2, 48]
    for _ in range(6):
        first, second = (pool[at] for at in random.integers(len(pool), size=2))
        made = [
            first + second,
            first - second,
            first * second,
            sizes.derive("floor", first * first, 3) if sizes.at_most(0, first) else 0,
        ]
        made += [sizes.derive(each, first, second) for each in ("min", "max")]
        pool.append(made[random.integers(len(made))])
    proven = [(small, large) for small in pool for large in pool if sizes.at_most(small, large)]
    for _ in range(10):
        numbers = {each: each.lowest + int(random.choice([0, 1, 5, 60])) for each in symbols}
        assert all(evaluate(large - small, numbers.get) >= 0 for small, large in proven)


@pytest.mark.parametrize("seed", range(150))
def test_views_equal_numpy(seed):
    random = np.random.default_rng(seed)
    source = array = random.standard_normal((2, 3, 4, 6), np.float32)
    value = ir.val("x", ir.DataType.FLOAT, source.shape)
    view = View.of(value, source.shape)
    for step in random.integers(4, size=6):
        if step == 0:
            order = random.permutation(array.ndim).tolist()
            view, array = view.transpose(order), array.transpose(order)
        elif step == 1:
            first = int(random.choice([n for n in (1, 2, 3, 4, 6) if array.size % n == 0]))
            array = array.reshape(first, 1, -1, 2 - array.size // first % 2)
            view = view.reshape(array.shape)
        elif step == 2:
            array = np.broadcast_to(array, [2 if size == 1 else size for size in array.shape])
            view = view.expand(array.shape)
        elif array.shape[-1] > 2 and (part := view.cut(array.ndim - 1, 1, 3)):
            view, array = part, array[..., 1:3]
    serials = iter(range(999))
    builder = Builder(18, lambda role: f"{role}{next(serials)}")
    output = builder.op("Identity", builder.view(view))
    output.dtype = ir.DataType.FLOAT
    graph = ir.Graph([value], [output], nodes=builder.nodes, opset_imports={"": 18}, name="g")
    proto = ir.to_proto(ir.Model(graph, ir_version=9))
    np.testing.assert_array_equal(session(proto).run(None, {"x": source})[0], array)
