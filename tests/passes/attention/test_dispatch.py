"""Which operator serves which block, and what the report says of it."""

import onnx
import pytest

from onnx_sdpa_fuse import FuseError, analyze, fuse_sdpa
from tests import support
from tests.rule_book import FORMS
from tests.support import count, example, rule, to_float16

MHA, GQA = "com.microsoft.MultiHeadAttention", "com.microsoft.GroupQueryAttention"
WITH_POOL = (
    "y = Reshape(merged, flat)",
    "rows = Reshape(merged, flat)\ny = MaxPool <kernel_shape = [1]> (rows)",
)
SELF_ATTENTION = ("Transpose <perm = [0, 1, 3, 2]> (k)", "Transpose <perm = [0, 1, 3, 2]> (q)")


def routes(model, **options):
    return [(each.operator, each.mask) for each in analyze(model, **options).fused[0].routes]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("split_heads", {}, [("Attention", "no mask")]),
        ("split_heads", {"lengths": "steady"}, [(MHA, "no mask")]),
        ("split_heads", {"device": "cpu"}, [(MHA, "no mask")]),
        ("packed_projection", {"lengths": "steady"}, [("com.microsoft.Attention", "no mask")]),
        ("mask_padding", {}, [("Attention", "key lengths"), ("Attention", "bias")]),
        ("mask_padding", {"guards": False}, [("Attention", "bias")]),
        ("mask_padding", {"target": "mha"}, [(MHA, "no mask"), (MHA, "bias")]),
        ("causal", {"lengths": "steady"}, [(MHA, "causal flag")]),
        ("sinks", {}, [("Attention", "bias")]),
        ("window", {"guards": False}, [(GQA, "causal flag and window")]),
        ("growing_cache", {}, [("Attention", "causal flag"), *[("Attention", "bias")] * 2]),
        ("fixed_cache", {}, [("Attention", "causal flag and key lengths"), ("Attention", "bias")]),
    ],
    ids=str,
)
def test_float16_routes(name, options, expected):
    assert routes(to_float16(rule(name)), **options) == expected


@pytest.mark.parametrize("entry", FORMS, ids=str)
def test_varying_lengths_never_build_cudnn_plans(entry):
    report = analyze(to_float16(entry.model))
    assert {route.kernel for block in report.fused for route in block.routes}.isdisjoint({"cudnn"})


def test_opset_limit_forces_mha_and_the_report_gives_the_way_out():
    report = analyze(to_float16(rule("split_heads", WITH_POOL)))
    assert (report.fused[0].operator, report.opset_after) == (MHA, 18)
    assert "MaxPool 'y' has no kernel on CUDA" in report.fused[0].objections["Attention"][0]
    assert "sdpa_kernel=19" in report.notes[0]


def test_report_says_what_steady_lengths_would_bring():
    assert "--lengths steady" in analyze(to_float16(rule("split_heads"))).notes[0]


def test_cpu_leaves_a_block_that_only_a_slower_operator_serves():
    (left,) = analyze(to_float16(rule("soft_cap")), device="cpu").unfused
    assert "slower than no fusion" in left.reason


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([], ["Attention"]),
        ([(",S,", ",1500,"), (",T,", ",1500,")], [MHA]),
        ([(",S,", ",197,"), (",T,", ",197,")], ["Attention"]),
        ([SELF_ATTENTION], [MHA]),
        ([SELF_ATTENTION, (",16]", ",128]")], ["Attention"]),
        ([("B,4,", "B,1,"), (",16]", ",128]")], [MHA]),
        ([("B,4,", "B,1,"), (",16]", ",512]")], []),
    ],
    ids=["cross", "long", "short", "open", "wide", "one head", "one very wide head"],
)
def test_the_cpu_gets_the_operator_that_keeps_its_threads_busy(changes, expected):
    report = analyze(rule("textbook", *changes), device="cpu")
    assert [block.operator for block in report.fused] == expected


@pytest.mark.parametrize(
    ("name", "target", "words"),
    [("soft_cap", "mha", "no soft cap"), ("causal", "gqa", "no float32 kernel")],
)
def test_forced_target_leaves_what_it_cannot_serve(name, target, words):
    (left,) = analyze(rule(name), target=target).unfused
    assert words in left.reason


@pytest.mark.parametrize("name", ["growing_cache", "window", "sinks", "causal"])
def test_group_query_attention_is_exact_in_float32_on_the_cpu(name):
    model = rule(name)
    fused = fuse_sdpa(model, target="gqa", device="cpu")
    assert count(fused, "GroupQueryAttention") == 1
    sizes = [{"B": b, "S": s, "P": p} for b in (1, 3) for s in (1, 9) for p in (0, 6)]
    feeds = [support.feed_for(model, each, style) for each in sizes for style in ("open", "left")]
    support.assert_same_outputs(model, fused, feeds)


@pytest.mark.parametrize("options", support.OPTION_SETS[:-1], ids=str)
def test_cache_outputs_come_from_the_fused_node_or_its_guard(options):
    graph = fuse_sdpa(example("decoder"), **options).graph
    makers = {node.op_type for node in graph.node if any("present" in name for name in node.output)}
    assert makers <= {"If", "Attention"}


def test_a_cache_of_odd_head_size_stays_outside_the_operator():
    """CUDA's Attention would append it wrongly, which no run on the CPU shows."""
    fused = fuse_sdpa(rule("growing_cache", (",16]", ",5]"), ("-1, 16}", "-1, 5}")))
    assert {
        len(node.output) for node in support.nodes(fused.graph) if node.op_type == "Attention"
    } == {1}


def branches(model):
    """The graph of each variant of the layers, by what it says of itself."""
    graphs = (each.g for node in support.nodes(model.graph) for each in node.attribute)
    return {graph.doc_string: graph for graph in graphs if graph.doc_string}


def test_mask_is_prepared_once_and_only_where_it_is_needed():
    fused = fuse_sdpa(example("encoder"))
    variants = branches(fused)
    assert list(variants) == ["if unpadded or right-padded", "if padded in any way", "otherwise"]
    assert [count(fused, name) for name in ("If", "GatherND", "Xor")] == [2, 1, 1]
    assert "GatherND" in {node.op_type for node in variants["otherwise"].node}


@pytest.mark.parametrize(("device", "expected"), [("cuda", 3), ("cpu", 0)])
def test_a_stack_has_one_if_for_each_guarded_route(device, expected):
    fused = fuse_sdpa(to_float16(example("encoder")), lengths="steady", device=device)
    assert count(fused, "If") == expected


def test_the_branch_that_builds_the_mask_reads_the_device_through_a_fence():
    """See test_cuda.py for what happens otherwise."""
    fused = fuse_sdpa(example("encoder"))
    (flags,) = (
        node.output[0]
        for node in fused.graph.node
        if "attention_mask" in node.input[:1] and node.op_type == "Cast"
    )
    readers = [node for node in branches(fused)["otherwise"].node if flags in node.input]
    assert [node.op_type for node in readers] == ["Shape", "Reshape"]


def test_node_without_a_faster_spelling_is_kept():
    model = rule("standard_attention", ("(q, k, v, bias)", "(q, k, v)"))
    assert analyze(model).kept[0].reason == "No faster spelling is known."
    assert fuse_sdpa(model) == model


def test_unknown_option_value_is_an_error():
    with pytest.raises(FuseError, match="lengths must be one of"):
        fuse_sdpa(example("encoder"), lengths="fixed")


@pytest.mark.parametrize(
    ("bias", "dtype"), [("Sin(bias32)", "float32"), ("Cast <to = 1> (bias16)", "float16")]
)
def test_a_bias_with_more_bits_keeps_a_block_in_float32(bias, dtype):
    steps = f"""wide = Cast <to = 1> (scores) term = {bias} biased = Add(wide, term)
        normalised = Softmax(biased) weights = Cast <to = 10> (normalised)"""
    model = to_float16(rule("textbook"))
    text = onnx.printer.to_text(model).replace("weights = Softmax (scores)", steps)
    text = text.replace("(float16[", "(float[S,T] bias32, float16[S,T] bias16, float16[", 1)
    model = onnx.parser.parse_model(text)
    assert analyze(model).fused[0].dtype == dtype


def test_every_rewrite_and_its_domain_is_reported():
    report = analyze(example("decoder"), guards=False, target="attention")
    found = [(each.kind, each.operator) for each in report.rewrites]
    assert found == [("rotary embedding", "com.microsoft.RotaryEmbedding")] * 4
    assert report.domains == ("ai.onnx", "com.microsoft")
    assert [each.kind for each in analyze(rule("fixed_cache")).rewrites] == ["cache write"] * 2
    packed = analyze(to_float16(rule("packed_projection")), lengths="steady")
    assert [each.kind for each in packed.rewrites] == ["split layer", "packed projection"]
