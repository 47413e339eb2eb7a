"""Decoders with a state, a position bias or sinks."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import FuseError, FuseSdpaPass, analyze, fuse_sdpa, verify
from onnx_sdpa_fuse.backends.devices.providers import HOST
from tests.passes.cache.generator import LLAMA, POSITION_BIASES, decoder_of
from tests.passes.cache.models import Loop
from tests.passes.cache.test_positions import zeroing
from tests.support import PROVIDER, assert_close, runnable

MASK = np.array([[1] * 11, [0, 0, 1, 1, 1, 1, 1, 0, 1, 1, 1]])
TURNS = (0, 5, 6, 7, 10, 11)
HYBRID = LLAMA._replace(layers=2, state="zeroed")
STEP = HYBRID._replace(is_step=True, state="as it is")


def conversation(loop, turns, mask=MASK):
    ids = np.arange(mask.size).reshape(mask.shape)
    parts = [loop.run(ids[:, a:b], mask[:, :b]) for a, b in itertools.pairwise(turns)]
    return np.concatenate(parts, 1)[mask != 0]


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


def test_so_does_one_that_sees_nothing_in_the_shorter_of_two_windows():
    windows = """keys = Range(first, total, one) mild = Constant <value_float = -1e4> ()
        oldest = Sub(past, two) near = Greater(keys, oldest) keep = And(near, is_real)
        short = Where(keep, zero, mild) older = Sub(oldest, two) wide = Greater(keys, older)
        kept = And(wide, is_real) bias = Where(kept, zero, mild)"""
    changes = ("bias = Where(is_real, zero, lowest)", windows), ("scaled0, bias", "scaled0, short")
    shared = Loop(fuse_sdpa(decoder_of(STEP, *changes), shared_cache=16), 2, 16)
    with pytest.raises(RuntimeError, match="sees no real one"):
        conversation(shared, range(5), np.array([[1, 1, 1, 1], [1, 0, 0, 1]]))


@pytest.mark.parametrize(
    "changes",
    [
        [
            ("x0 = Identity(embedded)", "x0 = Add(embedded, state)"),
            ("Add(bounded, earlier)", "Identity(bounded)"),
            (
                "embedded = Gather(words, input_ids)",
                "ids = Abs(input_ids) embedded = Gather(words, ids)",
            ),
        ],
        [
            (
                "x1 = Add(bounded, earlier)",
                """asking = Unsqueeze(bounded, at1) memory = Unsqueeze(state, at1)
                keys = Transpose <perm = [0, 1, 3, 2]> (memory) ms = MatMul(asking, keys)
                mw = Softmax(ms) mh = MatMul(mw, memory) mo = Squeeze(mh, at1)
                x1 = Add(bounded, mo)""",
            )
        ],
    ],
    ids=["beside the tokens", "as the keys of attention"],
)
def test_a_state_is_found_wherever_it_enters(changes):
    assert_converses_alike(decoder_of(STEP, *changes), range(12))


def test_a_chunk_of_nothing_but_padding_is_not_taken_for_earlier_tokens():
    shared = Loop(fuse_sdpa(decoder_of(LLAMA), shared_cache=16), 1, 16)
    with pytest.raises(RuntimeError, match="nothing but padding"):
        conversation(shared, (0, 4, 6), np.array([[1, 1, 0, 1, 0, 0]]))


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


@pytest.mark.parametrize("options", [{}, {"fast": True, "tolerance": 2e-2}], ids=str)
@pytest.mark.parametrize("name", POSITION_BIASES)
def test_a_position_bias_counts_padding_as_the_original_does(name, options):
    assert_converses_alike(decoder_of(LLAMA._replace(position_bias=name, window=6)), **options)


def test_a_bias_that_counts_a_mask_of_the_opposite_meaning_is_refused():
    inverted = (
        "flags = Cast <to = 9> (attention_mask)",
        "pads = Cast <to = 9> (attention_mask) flags = Not(pads)",
    )
    with pytest.raises(FuseError, match="cannot be shared"):
        fuse_sdpa(
            decoder_of(LLAMA._replace(position_bias="slopes by count"), inverted), shared_cache=16
        )


def test_a_bias_that_is_multiplied_by_the_mask_fails_on_other_numbers():
    times = """factors = Cast <to = 1> (attention_mask) by_key = Unsqueeze(factors, middle)
        scaled_position = Mul(position, by_key) placed0 = Add(scaled0, scaled_position)"""
    model = decoder_of(
        LLAMA._replace(position_bias="buckets"), ("placed0 = Add(scaled0, position)", times)
    )
    assert_converses_alike(model)
    with pytest.raises(RuntimeError, match="other numbers"):
        conversation(Loop(fuse_sdpa(model, shared_cache=16), 2, 16), TURNS, 2 * MASK)


def test_alibi_fits_float16_on_a_long_cache():
    model = decoder_of(LLAMA._replace(position_bias="slopes by count", embedding="none"))
    # It just holds the checks' longest past. Their filled masks cost the square of the capacity.
    fusing, result = FuseSdpaPass(fast=True, shared_cache=2048), ir.from_proto(model)
    report = fusing(result).report
    assert [each.dtype for each in report.fused] == ["float16"]
    assert report.cuda_graph_blocker is None
    verdict = verify(model, result)
    assert verdict.passed and "P=2040" in " ".join(verdict.inputs)


@pytest.mark.parametrize("bias", POSITION_BIASES)
def test_a_shared_cache_with_a_position_bias_is_converted_later(bias):
    model = decoder_of(LLAMA._replace(position_bias=bias))
    converted = fuse_sdpa(fuse_sdpa(model, shared_cache=16), float16=True)
    shared = Loop(runnable(converted), 2, 16, provider=PROVIDER)
    assert_close(conversation(Loop(model, 2), TURNS), conversation(shared, TURNS), 2e-2)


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


def test_a_token_of_zeros_stays_zero_and_counts_as_fed():
    zeroed = ("x0 = Identity(embedded)", "x0 = Mul(embedded, zero)")
    shared = fuse_sdpa(decoder_of(LLAMA, zeroed), shared_cache=16)
    assert not conversation(Loop(shared, 2, 16), TURNS).any()
