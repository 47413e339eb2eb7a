"""Decoders with a state, a position bias or sinks."""

import itertools

import numpy as np
import pytest

from onnx_sdpa_fuse import FuseError, analyze, fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.providers import HOST
from tests.passes.cache.generator import LLAMA, POSITION_BIASES, decoder_of
from tests.passes.cache.models import Loop
from tests.passes.cache.test_positions import zeroing
from tests.support import PROVIDER, assert_close, runnable

MASK = np.array([[1] * 11, [0, 0, 1, 1, 1, 1, 1, 0, 1, 1, 1]])
TURNS = (0, 5, 6, 7, 10, 11)
HYBRID = LLAMA._replace(layers=2, state="zeroed")
STEP = HYBRID._replace(is_step=True, state="as it is")


def conversation(loop, turns):
    ids = np.arange(MASK.size).reshape(MASK.shape)
    parts = [loop.run(ids[:, a:b], MASK[:, :b]) for a, b in itertools.pairwise(turns)]
    return np.concatenate(parts, 1)[MASK == 1]


def assert_converses_alike(model, turns=TURNS, tolerance=1e-4, **options):
    fused = runnable(fuse_sdpa(model, shared_cache=16, **options))
    shared = Loop(fused, 2, 16, provider=PROVIDER if options else HOST)
    assert_close(conversation(Loop(model, 2), turns), conversation(shared, turns), tolerance)


@pytest.mark.parametrize("options", [{}, {"fast": True, "tolerance": 2e-2}], ids=str)
def test_a_state_sees_the_padding_where_it_stands(options):
    assert_converses_alike(decoder_of(HYBRID), **options)


@pytest.mark.parametrize("options", [{}, {"fast": True, "tolerance": 2e-2}], ids=str)
def test_padded_steps_enter_a_state_as_in_the_original(options):
    assert_converses_alike(decoder_of(STEP), range(12), **options)


def test_a_padded_step_whose_result_is_another_than_the_mean_fails():
    model = decoder_of(STEP, zeroing("is_real"))
    with pytest.raises(RuntimeError, match="sees no real one"):
        conversation(Loop(fuse_sdpa(model, shared_cache=16), 2, 16), range(12))


@pytest.mark.parametrize(
    "change",
    [
        ("Mul(bounded, by_token)", "Identity(bounded)"),
        ("Slice(attention_mask, newest, far", "Slice(attention_mask, at0, lengths"),
    ],
    ids=["not zeroed", "zeroed by the first columns"],
)
def test_padding_that_enters_a_state_in_a_prompt_is_refused(change):
    model = decoder_of(HYBRID, change, ("newest = ", "lengths = Unsqueeze(length, at0) newest = "))
    with pytest.raises(FuseError, match="cannot be shared"):
        fuse_sdpa(model, shared_cache=16)


@pytest.mark.parametrize("name", POSITION_BIASES)
def test_a_position_bias_counts_padding_as_the_original_does(name):
    assert_converses_alike(decoder_of(LLAMA._replace(position_bias=name, window=6)))


def test_alibi_fits_float16_on_a_long_cache():
    model = decoder_of(LLAMA._replace(position_bias="slopes by count", embedding="none"))
    report = analyze(model, fast=True, shared_cache=8192)
    assert [each.dtype for each in report.fused] == ["float16"]
    assert report.cuda_graph_blocker is None
    assert verify(model, fuse_sdpa(model, fast=True, shared_cache=8192)).passed


def test_a_table_that_is_shorter_than_the_cache_is_refused():
    with pytest.raises(FuseError, match="covers only 64 keys"):
        fuse_sdpa(decoder_of(LLAMA._replace(position_bias="end of a table")), shared_cache=65)


SINKS = (
    "weights0 = Softmax(scores0)",
    """by_query = ReduceMax(bias, last) rows_of = Shape(by_query) sinks = Expand(slopes, rows_of)
    all = Concat <axis = 3> (scores0, sinks) shares = Softmax(all)
    weights0 = Slice(shares, at0, last, last)""",
)


def test_sinks_in_float16_come_with_a_node_that_fails_without_flash_attention():
    model = decoder_of(LLAMA, SINKS)
    fused = fuse_sdpa(model, fast=True, shared_cache=16)
    assert [node.op_type for node in fused.graph.node].count("PagedAttention") == 1
    assert_converses_alike(model, fast=True, tolerance=2e-2)


@pytest.mark.parametrize("options", [{"float16": True}, {"fast": True, "device": "cuda-sm75"}])
def test_they_are_refused_where_the_result_must_run_on_a_t4(options):
    with pytest.raises(FuseError, match="drops sinks"):
        fuse_sdpa(decoder_of(LLAMA, SINKS), shared_cache=16, **options)


@pytest.mark.parametrize(
    ("model", "works"),
    [
        (decoder_of(HYBRID), True),
        (decoder_of(LLAMA._replace(position_bias="buckets")), True),
        (decoder_of(HYBRID, ("Mul(bounded, by_token)", "Identity(bounded)")), False),
        (decoder_of(LLAMA._replace(position_bias="buckets"), ("Sub(rows", "Add(rows")), False),
    ],
)
def test_the_flag_is_advised_only_where_it_works(model, works):
    assert ("--shared-cache" in (analyze(model, layers=True).next_step or "")) == works
