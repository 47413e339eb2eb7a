"""Everything rests on shapes being right, so test them against real runs."""

import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import fuse_sdpa
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.running.sessions import Session
from onnx_sdpa_fuse.check.samples.dimensions import WantedSizes
from onnx_sdpa_fuse.check.samples.inputs import InputMaker
from onnx_sdpa_fuse.facts.infer import infer
from onnx_sdpa_fuse.rewriting.analyses import analyses_of
from tests.support import OPTION_SETS, evaluate, example, parse, to_float16


@pytest.mark.parametrize("name", ["encoder", "vision", "decoder"])
@pytest.mark.parametrize("wish", [WantedSizes(3, 5, 2), WantedSizes(1, 1, 0)])
def test_inferred_shapes_are_the_real_ones(name, wish):
    model = ir.from_proto(example(name))
    facts, maker = infer(model)[model.graph], InputMaker(analyses_of(model), {}, {})
    values = [value for node in model.graph for value in node.outputs]
    model.graph.outputs.extend(value for value in values if not value.is_graph_output())
    sample, outputs = maker.accepted(
        Session(ir.to_proto(model).SerializeToString(), HOST, optimise=False), wish, "unpadded"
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


@pytest.mark.parametrize(("start", "shape"), [(-1, "(A,)"), (-2, "(?,)")])
def test_a_flip_keeps_its_length(start, shape):
    text = f"""(float[A] a) => (float[?] y)
    <int64[1] start = {{{start}}}, int64[1] stop = {{-9223372036854775807}}, int64[1] axis = {{0}},
     int64[1] back = {{-1}}> {{y = Slice(a, start, stop, axis, back)}}"""
    assert shape_of("y", text) == shape


def test_differently_named_dimensions_may_differ():
    assert shape_of("y", "(float[A] a, float[B] b) => (float[A] y) {y = Add(a, b)}") == "(?,)"


def test_a_broadcast_that_must_keep_a_size_kept_it_at_every_step():
    text = """(float[1,T] a, float[M] m, float[N] n, float[T,1] v) => (float[1,1] y) {
        first = Add(a, m) second = Add(first, n) y = MatMul(second, v) }"""
    assert shape_of("first", text) == "(1, T)"


@pytest.mark.parametrize(("before", "is_proven"), [("past_key", True), ("mask", False)])
def test_a_size_that_a_mask_took_in_is_learned_with_the_mask(before, is_proven):
    """Positions are cut from the mask, and the second product tells their length."""
    text = f"""(float[1,S] new, float[1,P] past_key, float[1,T] mask) => (float[1,1] y)
        <int64[1] far = {{9223372036854775807}}, int64[1] at1 = {{1}}> {{
        past = Shape <start = 1> (past_key) places = Slice(mask, past, far, at1)
        turned = Mul(new, places) keys = Concat <axis = 1> ({before}, turned)
        row = Concat <axis = 1> (past_key, new) both = Add(row, mask) scores = Add(keys, both)
        values = Transpose(row) y = MatMul(scores, values) }}"""
    assert (shape_of("turned", text) == "(1, S)") == is_proven


@pytest.mark.parametrize("fmod", [0, 1])
@pytest.mark.parametrize("dividend", ["n", "minus", "lacking", "shifted"])
def test_remainders_of_sizes_are_the_real_ones(dividend, fmod):
    text = f"""<ir_version: 9, opset_import: ["": 18]> g (float[N] x) => (int64[1] y)
        <int64[1] four = {{4}}, int64[1] six = {{6}}> {{
        n = Shape(x) minus = Neg(n) rest = Mod(n, four) lacking = Sub(four, rest)
        shifted = Sub(n, six) y = Mod <fmod = {fmod}> ({dividend}, four) }}"""
    model = ir.from_proto(parse(text))
    facts, (result,) = infer(model)[model.graph], model.graph.outputs
    may_be_negative = dividend == "shifted" or (fmod and dividend == "minus")
    assert facts.is_size(result) != may_be_negative
    for n in range(1, 10) if facts.is_size(result) else ():
        number = {"n": n, "minus": -n, "lacking": 4 - n % 4}[dividend]
        assert evaluate(facts.size(result), lambda symbol, n=n: n) == number % 4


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


@pytest.mark.parametrize("options", OPTION_SETS, ids=str)
@pytest.mark.parametrize("name", ["encoder", "vision", "decoder"])
def test_facts_survive_fusing(name, options):
    def output_shapes(model):
        facts = infer(model)[model.graph]
        shapes = (repr(facts.shape(value)) for value in model.graph.outputs)
        return [each.replace("length+past", "past+length") for each in shapes]

    model = ir.from_proto(to_float16(example(name)))
    before = output_shapes(model)
    assert output_shapes(fuse_sdpa(model, **options)) == before
    assert name != "decoder" or before[1] == "(batch, 2, past+length, 16)"


def test_facts_outlive_an_edit_and_follow_what_it_changed():
    model = ir.from_proto(
        parse("""<ir_version: 9, opset_import: ["": 18]>
        g (float[B,4] x, float[B,6] z) => (float[?,?] y, float[?,?] kept)
        { a = Relu(x) y = Neg(a) kept = Abs(z) }""")
    )
    (relu, neg, absolute), before = model.graph, infer(model)
    relu.replace_input_with(0, model.graph.inputs[1])
    after = infer(model, before)[model.graph]
    assert after.raw(absolute.outputs[0]) is before[model.graph].raw(absolute.outputs[0])
    assert after.shape(neg.outputs[0]) == after.shape(model.graph.inputs[1])


def test_facts_start_anew_once_an_input_has_another_shape():
    model = ir.from_proto(
        parse("""<ir_version: 9, opset_import: ["": 18]>
        g (float[B,4] x) => (float[?,?] y) { y = Relu(x) }""")
    )
    before = infer(model)
    model.graph.inputs[0].shape = ir.Shape([3, 4])
    assert infer(model, before)[model.graph].shape(model.graph.outputs[0]) == (3, 4)
