"""What `fast` adds to a shared cache on CUDA: norms within attention, and packed gates."""

import numpy as np
import pytest

from onnx_sdpa_fuse import analyze, fuse_sdpa, verify
from tests import support
from tests.passes.cache.generator import LLAMA, decoder_of
from tests.passes.cache.models import Loop
from tests.support import assert_close, count, runnable

QWEN = LLAMA._replace(layers=2, head_norm="RMS", has_gate=True)
OPTIONS = {"fast": True, "shared_cache": 16}
IDS = np.random.default_rng(0).integers(0, 32, (2, 8))


def assert_generates_alike(model, fused, batch=2):
    mask = np.array([[1] * 8, [0, 0, 1, 1, 1, 1, 0, 1]])[-batch:]
    growing, shared = (
        Loop(model, batch),
        Loop(runnable(fused), batch, 16, provider=support.PROVIDER),
    )
    for start, end in ((0, 4), (4, 5), (5, 8)):
        call, real = (IDS[:batch, start:end], mask[:, :end]), mask[:, start:end] == 1
        assert_close(growing.run(*call)[real], shared.run(*call)[real], 2e-2)


def test_a_batch_keeps_its_norms_outside_since_its_cached_keys_come_again():
    model = decoder_of(QWEN)
    fused = fuse_sdpa(model, **OPTIONS)
    assert count(fused, "RMSNormalization") + count(fused, "SimplifiedLayerNormalization") == 4
    assert not any(node.input[14:] for node in fused.graph.node if "Attention" in node.op_type)
    assert_generates_alike(model, fused)
    assert verify(model, fused).passed
    assert fuse_sdpa(fused, **OPTIONS) == fused


@pytest.mark.parametrize(("capacity", "counts"), [(512, True), (513, False)])
def test_without_a_mask_only_a_short_cache_is_told_the_number_of_new_tokens(capacity, counts):
    model = decoder_of(LLAMA._replace(mask=None))
    fused = fuse_sdpa(model, fast=True, shared_cache=capacity)
    assert (
        any(node.input[16:] for node in fused.graph.node if "Attention" in node.op_type) == counts
    )
    loops = Loop(model, 2), Loop(runnable(fused), 2, capacity, provider=support.PROVIDER)
    for start, end in ((0, 4), (4, 5), (5, 8)):
        assert_close(*(each.run(IDS[:, start:end], np.ones((2, end))) for each in loops), 2e-2)


def test_the_cpu_refuses_a_batch_whose_rows_it_would_rotate_alike():
    loop = Loop(fuse_sdpa(decoder_of(LLAMA), **OPTIONS), 2, 16)
    with pytest.raises(RuntimeError, match="only on CUDA"):
        loop.run(IDS, np.ones_like(IDS))


@pytest.mark.parametrize("embedding", ["rotary", "stored rotary"])
def test_attention_takes_the_norms_and_the_gate_is_one_product(embedding):
    model = decoder_of(QWEN._replace(embedding=embedding, batch=1))
    fused = fuse_sdpa(model, **OPTIONS)
    assert [count(fused, each) for each in ("SwiGLU", "SimplifiedLayerNormalization")] == [2, 0]
    assert not any(node.input[1] for node in fused.graph.node if "Attention" in node.op_type)
    assert_generates_alike(model, fused, batch=1)
    assert verify(model, fused).passed
    assert fuse_sdpa(fused, **OPTIONS) == fused


@pytest.mark.parametrize(
    "change",
    [
        ("up0 = MatMul(z0, wu)", "bent = Tanh(z0) up0 = MatMul(bent, wu)"),
        ("open0 = Sigmoid(gate0)", "open0 = Sigmoid(up0)"),
        ("x1 = Tanh(f0)", "x1 = Add(f0, active0)"),
        ("x1 = Tanh(f0)", "x1 = Add(f0, gate0)"),
        ("x1 = Tanh(f0)", "x1 = Add(f0, up0)"),
    ],
    ids=["two sources", "another gate", "activation is read", "gate is read", "factor is read"],
)
def test_near_misses_of_the_gate_stay_apart(change):
    model = decoder_of(QWEN._replace(layers=1), change)
    fused = fuse_sdpa(model, **OPTIONS)
    assert count(fused, "SwiGLU") == 0
    assert_generates_alike(model, fused)


def test_the_gate_keeps_its_slope():
    steeper = ("open0 = Sigmoid(gate0)", "s = Mul(gate0, k_epsilon) open0 = Sigmoid(s)")
    model = decoder_of(QWEN._replace(layers=1), steeper)
    fused = fuse_sdpa(model, **OPTIONS)
    assert count(fused, "SwiGLU") == 1
    assert_generates_alike(model, fused)


@pytest.mark.parametrize(
    "options", [{"fast": True, "device": "cpu"}, {"float16": True, "layers": True}], ids=str
)
def test_other_results_run_on_the_cpu(options):
    assert analyze(decoder_of(QWEN), shared_cache=16, **options).cuda_operators == ()


def test_no_sink_is_added_since_the_kernel_of_older_gpus_takes_any_sink_for_zero():
    model = decoder_of(QWEN._replace(head_size=64))
    fused = fuse_sdpa(model, lengths="varying", **OPTIONS)
    assert not any(any(node.input[11:12]) for node in fused.graph.node)
    assert_generates_alike(model, fused)


def test_a_growing_cache_keeps_two_products():
    assert count(fuse_sdpa(decoder_of(QWEN), fast=True), "SwiGLU") == 0
