"""DeBERTa masks queries as well as keys, and computes its position bias from both."""

import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa
from tests.passes.attention.test_sorting import _LAYER, encoder
from tests.passes.padding.test_skip import assert_real_tokens_are_right, skipping
from tests.support import count

_MASKS = "queries# = Transpose <perm = [0, 1, 3, 2]> (keep) seen# = And(keep, queries#)"
_BIAS = """rows# = Reshape(wq, by_distance#) sizes# = Shape(product#)
    length# = Gather(sizes#, two#) range# = Range(nought#, length#, one)
    column# = Unsqueeze(range#, last#) signed# = Sub(range#, column#)
    near# = Clip(signed#, low#, two#) indices# = Expand(near#, sizes#)
    ks# = Transpose <perm = [0, 2, 1, 3]> (k4#)
    of_q# = MatMul(qt#, rows#) of_k# = MatMul(ks#, rows#)
    first# = GatherElements <axis = -1> (of_q#, indices#)
    second# = GatherElements <axis = -1> (of_k#, indices#)
    mirrored# = Transpose <perm = [0, 1, 3, 2]> (second#) bias# = Add(first#, mirrored#)"""
_CONSTANTS = """by_distance# = Constant <value_ints = [2, 16, 32]> ()
    nought# = Constant <value_int = 0> () two# = Constant <value_int = 2> ()
    low# = Constant <value_int = -2> () last# = Constant <value_ints = [1]> ()"""
_MASKING = "biased# = Add(product#, bias#) scores# = Where(seen#, biased#, lowest)"


def deberta(*changes, **settings):
    scores = f"{_CONSTANTS} {_MASKS} {_BIAS} {_MASKING}"
    layer = _LAYER.replace("scores# = Add(product#, padding)", scores)
    for old, new in changes:
        assert old in layer
        layer = layer.replace(old, new)
    return encoder(layer=layer, **settings)


SERVED = {
    "as exported": [],
    "only keys masked": [("And(keep, queries#)", "Identity(keep)")],
    "no bias": [("Add(product#, bias#)", "Identity(product#)")],
}


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"layers": True}], ids=str)
@pytest.mark.parametrize("changes", SERVED.values(), ids=SERVED)
def test_real_tokens_keep_their_outputs(changes, options):
    model = deberta(*changes)
    fused = skipping(model, **options)
    assert count(fused, "Softmax") == 0
    assert_real_tokens_are_right(model, fused)


def test_heads_still_share_their_indices():
    assert count(fuse_sdpa(deberta(), skip_padding=True), "GatherElements") == 0


def test_blocks_are_still_fused_if_the_mask_has_sizes_of_its_own():
    """The block's sizes are then broadcasts, which must be known again after the rewrite."""
    heads_in_the_batch = """flat_shape# = Shape <start = 2> (product#) any# = Neg(last#)
        by_row# = Concat <axis = 0> (any#, flat_shape#) stacked# = Reshape(biased#, by_row#)
        unstacked# = Reshape(stacked#, sizes#) scores# = Where(seen#, unstacked#, lowest)"""
    change = "scores# = Where(seen#, biased#, lowest)", heads_in_the_batch
    zeroed = """number# = Cast <to = 1> (flags) axis# = Constant <value_ints = [2]> ()
        real# = Unsqueeze(number#, axis#) kept# = Mul(x#, real#) n# = LayerNormalization(kept#,"""
    model = deberta(change, ("n# = LayerNormalization(x#,", zeroed), mask="M,N")
    fused = skipping(model)
    assert count(fused, "Softmax") == 0
    assert_real_tokens_are_right(model, fused)


DECLINED = {
    "only queries masked": ("And(keep, queries#)", "Identity(queries#)", "proven to hide"),
    "either one real": ("And(keep, queries#)", "Or(keep, queries#)", "proven to hide"),
    "the layer's input too": (
        "of_q# = MatMul(qt#, rows#)",
        "mean# = ReduceMean(n#) mixed# = Add(rows#, mean#) of_q# = MatMul(qt#, mixed#)",
        "is computed from",
    ),
    "other queries": (
        "of_q# = MatMul(qt#,",
        "back# = Neg(range#) turned# = Gather <axis = 2> (qt#, back#) of_q# = MatMul(turned#,",
        "mixes tokens",
    ),
    "a lookup along the tokens": (
        "bias# = Add(first#,",
        "moved# = GatherElements <axis = 2> (first#, indices#) bias# = Add(moved#,",
        "mixes tokens",
    ),
}


@pytest.mark.parametrize(("old", "new", "reason"), DECLINED.values(), ids=DECLINED)
def test_padding_that_may_reach_a_real_pair_is_kept(old, new, reason):
    assert_is_declined(deberta((old, new)), reason)


def test_a_bias_that_something_else_reads_keeps_the_padding():
    assert_is_declined(deberta(outputs=", float[B,2,S,32] of_q_2"), "serves more than the bias")


def test_a_bias_for_other_rows_keeps_the_padding():
    swap = "both# = Add(first#, mirrored#) bias# = Transpose <perm = [2, 1, 0, 3]> (both#)"
    model = deberta(("bias# = Add(first#, mirrored#)", swap))
    assert_is_declined(with_as_many_rows_as_tokens(model), "other tokens than each pair's own")


def test_a_factor_of_the_scores_that_comes_from_the_bias_keeps_the_padding():
    gain = """vector# = ReduceMean(rows#, end#) gain# = MatMul(qt#, vector#)
        both# = Add(first#, mirrored#) bias# = Add(both#, gain#)
        of_others# = Transpose <perm = [2, 1, 0, 3]> (gain#) scaled# = Mul(product#, of_others#)"""
    model = deberta(
        ("bias# = Add(first#, mirrored#)", f"end# = Constant <value_ints = [2]> () {gain}"),
        ("Add(product#, bias#)", "Add(scaled#, bias#)"),
    )
    assert_is_declined(with_as_many_rows_as_tokens(model), "a factor of its scores")


def test_a_query_and_a_value_with_tokens_on_different_axes_keep_the_padding():
    swapped = "swapped# = Transpose <perm = [1, 0, 2]> (n#) q4# = Reshape(swapped#,"
    model = encoder(layer=_LAYER.replace("q4# = Reshape(q#,", swapped))
    assert_is_declined(with_as_many_rows_as_tokens(model), "different axes")


def with_as_many_rows_as_tokens(model):
    for each in (*model.graph.input[:2], *model.graph.output):
        each.type.tensor_type.shape.dim[0].dim_param = "S"
    return model


def assert_is_declined(model, reason):
    declined = analyze(model, skip_padding=True).declined
    assert [reason in each.reason for each in declined if each.kind == "skipped padding"] == [True]
    assert count(fuse_sdpa(model, skip_padding=True), "NonZero") == 0
