"""What CUDA's kernels cannot take is avoided, refused or stated."""

import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, operators
from tests.rule_book import ALL_ENTRIES
from tests.support import assert_same_outputs, feed_for, nodes, rule, to_float16, with_static_sizes

# Their CUDA kernels put the batch on an axis of the grid.
BATCH_ON_THE_GRID = operators.ATTENTIONS | {
    *(operators.GROUP_NORM, operators.SKIP_GROUP_NORM, operators.ROTARY, "RotaryEmbedding"),
    *(operators.PACKED_MULTI_HEAD, operators.PAGED_ATTENTION),
}


def fused_nodes(model, **options):
    graph = fuse_sdpa(model, **options).graph
    return [node for node in nodes(graph) if node.op_type.endswith("Attention")]


@pytest.mark.parametrize(("keys", "is_by_head"), [(128, True), ("T", True), (129, False)])
def test_a_scale_keeps_short_keys_from_the_kernel_that_ignores_it(keys, is_by_head):
    model = to_float16(rule("split_heads", (",T,", f",{keys},"), ("{0.25}", "{1}")))
    fused = fuse_sdpa(model, target="mha")
    makers = {node.output[0]: node.op_type for node in fused.graph.node}
    (node,) = fused_nodes(model, target="mha")
    assert (makers.get(node.input[1]) == "Transpose") == is_by_head
    assert_same_outputs(model, fused, [feed_for(model, {"B": 2, "S": 3, "T": 5})], 2e-2)


def test_sinks_stay_out_of_group_query_attention_in_16_bits():
    (block,) = analyze(to_float16(rule("sinks"))).fused
    assert "drops sinks" in " ".join(block.objections["com.microsoft.GroupQueryAttention"])


def test_heads_above_1024_go_into_the_batch():
    model = rule("textbook", ("B,4,", "B,1025,"))
    assert analyze(model).fused[0].heads == 205
    assert_same_outputs(model, fuse_sdpa(model), [feed_for(model, {"B": 1, "S": 2, "T": 3})])


def test_a_batch_that_is_too_large_is_refused_or_stated():
    assert "65,535" in analyze(rule("textbook", ("B,4,", "65536,4,"))).unfused[0].reason
    assert any(
        "65,535" in note
        for note in analyze(
            rule("textbook", ("B,4,", "B,64,4,"), ("[0, 1, 3, 2]", "[0, 1, 2, 4, 3]"))
        ).notes
    )
    assert not any("65,535" in note for note in analyze(rule("textbook")).notes)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "entry",
    [e for e in ALL_ENTRIES if e.folder in ("feeders", "padding", "fast") and not e.replacements],
    ids=str,
)
def test_no_operator_gets_a_static_batch_that_its_kernel_cannot_take(entry):
    model = with_static_sizes(to_float16(entry.model), {"B": 65536})
    for node in nodes(fuse_sdpa(model, **entry.options).graph):
        name = f"{node.domain}.{node.op_type}".removeprefix(".")
        assert name not in BATCH_ON_THE_GRID


def test_many_wide_keys_are_appended_outside_the_operator_or_stated():
    wide = (",16]", ",1032]"), ("-1, 16}", "-1, 1032}")
    assert any("65,535 keys" in note for note in analyze(rule("growing_cache", *wide)).notes)
    for node in fused_nodes(rule("growing_cache", *wide, (",P,", ",65535,"))):
        heads = {each.i for each in node.attribute if each.name.endswith("num_heads")}
        assert len(node.output) == 1
        assert len(heads) <= 1
