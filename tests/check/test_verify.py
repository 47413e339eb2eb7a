"""`verify` must pass what is right and fail what is wrong; `benchmark` must see what ran."""

import copy
import re

import onnx
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import FuseError, analyze, benchmark, fuse_sdpa, verify
from tests.support import example, nodes, parse, rule, to_float16


@pytest.mark.parametrize("name", ["encoder", "vision", "decoder"])
def test_examples_pass_on_several_sizes(name):
    result = verify(example(name), fuse_sdpa(example(name)))
    assert result.passed
    assert len(result.inputs) >= 3
    assert not result.judged_by_blocks


def test_left_padding_in_float16_is_no_fault():
    model = to_float16(rule("growing_cache"))
    assert verify(model, fuse_sdpa(model)).passed


@pytest.mark.parametrize("float16", [False, True])
def test_an_encoder_row_of_nothing_but_padding_is_tried_only_in_float32(float16):
    """The branch that is never taken makes `verify` try its rare inputs."""
    text = """<ir_version: 9, opset_import: ["": 18]>
        cross (float[B,2,S,16] q, float[B,2,T,16] k, float[B,2,T,16] v,
          bool[B,1,1,T] encoder_attention_mask) => (float[B,2,S,16] y)
        <float zero = {0}, float lowest = {-3.4028234e38}, float huge = {1000}>
        { kt = Transpose <perm = [0, 1, 3, 2]> (k) product = MatMul(q, kt)
          bias = Where(encoder_attention_mask, zero, lowest) scores = Add(product, bias)
          weights = Softmax(scores) heads = MatMul(weights, v)
          top = ReduceMax <keepdims = 0> (q) is_huge = Greater(top, huge)
          y = If(is_huge) <else_branch = usual () => (float[B,2,S,16] same)
            { same = Identity(heads) }, then_branch = rare () => (float[B,2,S,16] again)
            { p = MatMul(heads, kt) w = Softmax(p) again = MatMul(w, v) }> }"""
    model = to_float16(parse(text)) if float16 else parse(text)
    result = verify(model, fuse_sdpa(model))
    assert result.passed
    assert any("empty row" in each for each in result.inputs) != float16


def _wrong_scale(node):
    node.attribute.append(onnx.helper.make_attribute("scale", 0.26))


def _no_mask(node):
    node.input[3:4] = [""] * len(node.input[3:4])


def _not_causal(node):
    for attribute in node.attribute:
        attribute.i *= attribute.name != "is_causal"


@pytest.mark.parametrize("damage", [_wrong_scale, _no_mask, _not_causal])
def test_damage_is_found_in_the_first_block(damage):
    model = example("decoder")
    fused = fuse_sdpa(model)
    for node in nodes(fused.graph):
        if node.op_type == "Attention":
            damage(node)
    result = verify(model, fused)
    assert not result.passed
    assert result.first_wrong_block == analyze(model).fused[0].name


def test_wrong_causal_alignment_is_found():
    top_left = rule(
        "growing_cache",
        ("Range(past, total, step)", "Range(first, length, step)"),
        ("queries =", "length = Sub(total, past)\nqueries ="),
    )
    result = verify(rule("growing_cache"), fuse_sdpa(top_left))
    assert not result.passed
    assert "P=5" in result.problem


def _with_tail(tail, scale=0.3):
    return rule(
        "textbook",
        ("y = MatMul(weights, v)", f"heads = MatMul(weights, v)\n{tail}"),
        ("{0.25}", f"{{{scale}}}, float gain = {{1e7}}"),
    )


def test_unstable_model_is_judged_by_its_blocks():
    """The scales differ in the last digits, since a kernel may round just as the original does."""
    tail = "large = Mul(heads, gain)\ny = Sin(large)"
    result = verify(_with_tail(tail), fuse_sdpa(_with_tail(tail, 0.300001), target="mha"))
    assert (result.passed, result.judged_by_blocks) == (True, True)


def test_random_model_is_judged_by_its_blocks():
    model = _with_tail("noise = RandomNormalLike <seed = 1.0> (heads)\ny = Add(heads, noise)")
    other = _with_tail("noise = RandomNormalLike <seed = 2.0> (heads)\ny = Add(heads, noise)")
    result = verify(model, fuse_sdpa(other))
    assert (result.passed, result.judged_by_blocks) == (True, True)


def test_fault_outside_the_blocks_is_not_excused():
    result = verify(_with_tail("y = Relu(heads)"), fuse_sdpa(_with_tail("y = Abs(heads)")))
    assert not result.passed
    assert "the output 'y'" in result.problem


def test_says_what_to_pass_when_it_cannot_make_inputs():
    model = rule(
        "textbook",
        (
            "y = MatMul(weights, v)",
            "heads = MatMul(weights, v)\nrows = Reshape(heads, odd)"
            " shape = Shape(q) y = Reshape(rows, shape)",
        ),
        ("{0.25}", "{0.25}, int64[2] odd = {93, -1}"),
    )
    with pytest.raises(FuseError, match="--dim NAME=SIZE for: B, S, T"):
        verify(model, model)
    assert verify(model, fuse_sdpa(model), dims={"S": 93}).passed


def test_benchmark_times_both_and_names_each_block(capfd):
    model = example("decoder")
    result = benchmark(model, fuse_sdpa(ir.from_proto(model)), dims={"length": 24})
    assert min(result.before.repeated, result.after.repeated, result.after.new_lengths) > 0
    assert [run.block for run in result.kernels] == [block.name for block in analyze(model).fused]
    assert capfd.readouterr().out == ""
    kinds = {each.kind: each for each in result.time_by_kind}
    assert sum(each.share for each in kinds.values()) == pytest.approx(1)
    assert {run.operator for run in result.kernels} == set(kinds["attention"].operators)
    assert f"after fusing:\n  {result.time_by_kind[0].kind} " in str(result)


@pytest.mark.parametrize(("gain", "passes"), [(1.002, True), (1.05, False)])
def test_float16_may_differ_by_rounding_and_no_more(gain, passes):
    def scaled(by):
        tail = ("y = MatMul(weights, v)", "heads = MatMul(weights, v) y = Mul(heads, gain)")
        return to_float16(rule("textbook", tail, ("{0.25}", f"{{0.25}}, float gain = {{{by}}}")))

    assert verify(scaled(1), scaled(gain)).passed == passes


def with_wrong_first_route(model, **options):
    fused = fuse_sdpa(model, **options)
    node = next(node for node in nodes(fused.graph) if node.op_type.endswith("Attention"))
    others = [each for each in node.attribute if each.name != "scale"]
    node.ClearField("attribute")
    node.attribute.extend([*others, onnx.helper.make_attribute("scale", 0.05)])
    return fused


def test_a_mask_in_which_true_means_padding_reaches_the_fast_route():
    changes = (
        ("int64[B,S] mask", "bool[B,S] is_pad"),
        ("Cast <to = 1> (mask)", "Cast <to = 1> (mask) mask = Not(is_pad)"),
    )
    model = to_float16(rule("mask_padding", *changes))
    assert verify(model, fuse_sdpa(model, target="mha")).missed_routes == ()
    assert not verify(model, with_wrong_first_route(model, target="mha")).passed


@pytest.mark.parametrize(
    "tail",
    [
        "on = Less(scale, q) fill = Constant <value_float = -1e4> () y = Where(on, heads, fill)",
        "tiny = Div(heads, gain) y = Identity(tiny)",
    ],
)
def test_neither_fills_nor_small_values_hide_an_error(tail):
    model = _with_tail(tail)
    assert verify(model, fuse_sdpa(model)).passed
    assert not verify(model, with_wrong_first_route(model)).passed


def test_every_route_is_run_or_named():
    model = to_float16(rule("window", ("{4}", "{900}")))
    assert verify(model, fuse_sdpa(model)).missed_routes == ()
    (missed,) = verify(model, fuse_sdpa(model), dims={"S": 9}).missed_routes
    assert missed == "the route 'otherwise' of 1 block"


def test_images_have_several_sizes_and_rejected_ones_are_listed():
    model = parse("""<ir_version: 9, opset_import: ["": 18]>
        g (float[B,1,H,H] image) => (float[?,?] y)
        <float[1,1,1,1] w = {2}, int64[2] rows = {-1, 4096}>
        { x = Conv(image, w) y = Reshape(x, rows) }""")
    result = verify(model, model)
    assert len({re.search(r"H=\d+", each)[0] for each in result.inputs}) > 1
    assert "B=2, H=32" in result.rejected_inputs
    assert "The original rejected" in str(result)


def test_overflow_is_found_without_a_gpu():
    def scaled(by):
        tail = "x = MatMul(weights, v) up = Mul(x, gain) more = Add(up, up) y = Div(more, gain)"
        return rule(
            "textbook",
            ("y = MatMul(weights, v)", tail),
            ("{0.25}", f"{{0.25}}, float gain = {{{by}}}"),
        )

    assert verify(scaled(30), to_float16(scaled(30))).passed
    for original in (scaled(30000), to_float16(scaled(30000))):
        assert "overflows float16" in verify(original, to_float16(scaled(30000))).problem


def test_each_output_gets_its_error_and_cosine():
    result = verify(example("decoder"), fuse_sdpa(example("decoder")))
    assert [each.name for each in result.outputs] == [
        v.name for v in example("decoder").graph.output
    ]
    assert all(each.error < 1e-4 and each.cosine > 0.99999 for each in result.outputs)
    assert re.search(r"logits +\S+e-0\d +1.000000", str(result))


def _routes(model):
    return [node for node in nodes(model.graph) if node.op_type.endswith("Attention")]


@pytest.mark.parametrize("route", range(3))
def test_a_fault_in_any_one_branch_of_a_converted_stack_is_found(route, converted_decoder):
    fused = copy.deepcopy(converted_decoder)
    first = analyze(example("decoder")).fused[0].name
    node = [each for each in _routes(fused) if each.name.startswith(first)][route]
    node.attribute.append(onnx.helper.make_attribute("scale", 0.35))
    result = verify(example("decoder"), fused)
    assert (result.passed, result.first_wrong_block) == (False, first)


@pytest.fixture(scope="module")
def converted_decoder():
    return fuse_sdpa(example("decoder"), float16=True)


@pytest.mark.parametrize(("gain", "passes"), [(1.01, True), (1.05, False)])
def test_across_types_the_limit_is_that_of_two_roundings(gain, passes):
    def scaled(by):
        tail = ("y = MatMul(weights, v)", "heads = MatMul(weights, v) y = Mul(heads, gain)")
        return rule("textbook", tail, ("{0.25}", f"{{0.25}}, float gain = {{{by}}}"))

    result = verify(scaled(1), to_float16(scaled(gain)))
    assert (result.passed, result.tolerance) == (passes, 4e-2)
