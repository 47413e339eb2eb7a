"""One buffer gives the outputs of a growing cache, or the whole model is refused."""

import copy
import itertools
import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest

from onnx_sdpa_fuse import FuseError, analyze, benchmark, fuse_sdpa, verify
from onnx_sdpa_fuse.cli import main
from tests.passes.cache.models import SOFT_CAP, WINDOW, Loop, decoder
from tests.rule_book import entries_of
from tests.support import MODELS, assert_close, count, example

CAPACITY = 16
SHARED, REFUSED = entries_of("cache", "shared", "refused")
DECODERS = {
    "llama": lambda: example("decoder"),
    "learned positions": decoder,
    "window": lambda: decoder(WINDOW),
    "soft cap": lambda: decoder(SOFT_CAP),
}
# A prompt, one token, several tokens onto a past, and single ones up to the capacity.
ENDS = (0, 6, 7, 10, *range(11, CAPACITY + 1))
PROMPT_MASKS = {
    "unpadded": [[1] * 6] * 2,
    "left": [[0, 0, 0, 0, 0, 1], [0, 0, 1, 1, 1, 1]],
    "holes": [[1, 0, 0, 1, 0, 1], [1, 1, 1, 0, 0, 0]],
}


def both(model, prompt_mask, *, fills_mask=False, **options):
    """For each run, the outputs at real tokens: the original's, and those on a shared cache."""
    mask = np.pad(prompt_mask, ((0, 0), (0, CAPACITY - 6)), constant_values=1)
    ids = np.random.default_rng(0).integers(0, 64, mask.shape)
    growing = Loop(model, len(mask))
    shared = Loop(fuse_sdpa(model, shared_cache=CAPACITY, **options), len(mask), CAPACITY)
    for start, end in itertools.pairwise(ENDS):
        arguments, real = (ids[:, start:end], mask[:, :end]), mask[:, start:end] == 1
        width = CAPACITY if fills_mask else None
        yield growing.run(*arguments)[real], shared.run(*arguments, width=width)[real]


@pytest.mark.parametrize("fills_mask", [False, True])
@pytest.mark.parametrize("padding", PROMPT_MASKS)
@pytest.mark.parametrize("name", DECODERS)
def test_prompt_and_steps_equal_the_original(name, padding, fills_mask):
    for pair in both(DECODERS[name](), PROMPT_MASKS[padding], fills_mask=fills_mask):
        assert_close(*pair, 1e-4)


def test_a_mask_that_is_reshaped_to_the_batch_of_the_ids():
    model = decoder(
        ("int64[B,PS] attention_mask", "int64[M,PS] attention_mask"),
        (
            "flags = Cast <to = 9> (attention_mask)",
            "batch = Shape <end = 1> (input_ids) rest = Constant <value_ints = [-1]> ()"
            " by_row = Concat <axis = 0> (batch, rest) viewed = Reshape(attention_mask, by_row)"
            " flags = Cast <to = 9> (viewed)",
        ),
    )
    for pair in both(model, PROMPT_MASKS["left"]):
        assert_close(*pair, 1e-4)


def test_the_length_of_the_past_may_be_added_to_a_count_of_the_tokens():
    """M2M100 and NLLB find their positions in this way."""
    counting = "signs = Sign(input_ids) counts = CumSum(signs, one) counted = Add(counts, past)"
    model = decoder(
        ("placed = Gather(places, queries)", f"{counting} placed = Gather(places, counted)")
    )
    for pair in both(model, PROMPT_MASKS["unpadded"]):
        assert_close(*pair, 1e-4)


def with_one_row(model):
    model = copy.deepcopy(model)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return model


@pytest.mark.parametrize("fills_mask", [False, True])
@pytest.mark.parametrize("padding", PROMPT_MASKS)
@pytest.mark.parametrize("name", ["llama", "learned positions"])
def test_a_batch_fixed_at_one_needs_no_count_of_new_tokens(name, padding, fills_mask):
    model = with_one_row(DECODERS[name]())
    fused = fuse_sdpa(model, shared_cache=CAPACITY)
    assert max(len(node.input) for node in fused.graph.node) <= 10
    for row in PROMPT_MASKS[padding]:
        for pair in both(model, [row], fills_mask=fills_mask):
            assert_close(*pair, 1e-4)


@pytest.mark.parametrize(("prepare", "windows"), [(copy.deepcopy, 0), (with_one_row, 2)])
def test_only_one_row_needs_a_window_to_avoid_the_plans_of_cudnn(prepare, windows):
    fused = fuse_sdpa(prepare(example("decoder")), shared_cache=CAPACITY, float16=True)
    names = [each.name for node in fused.graph.node for each in node.attribute]
    assert names.count("local_window_size") == windows


def test_one_row_takes_no_prompt_of_the_whole_capacity():
    fused = fuse_sdpa(with_one_row(example("decoder")), shared_cache=CAPACITY)
    ones = np.ones((1, CAPACITY), np.int64)
    with pytest.raises(RuntimeError, match="wider than the shared cache"):
        Loop(fused, 1, CAPACITY).run(ones, ones)


@pytest.mark.parametrize("float16", [False, True])
def test_it_combines_with_the_other_flags(float16):
    for pair in both(example("decoder"), PROMPT_MASKS["left"], layers=True, float16=float16):
        assert_close(*pair, 2e-2 if float16 else 1e-4)


def test_past_the_capacity_the_run_fails_and_writes_nothing():
    loop = Loop(fuse_sdpa(decoder(), shared_cache=CAPACITY), 1, CAPACITY)
    ones = np.ones((1, CAPACITY + 1), np.int64)
    loop.run(ones[:, 1:], ones[:, 1:])
    before = [each.copy() for each in loop.caches.values()]
    with pytest.raises(RuntimeError, match="wider than the shared cache"):
        loop.run(ones[:, :1], ones)
    np.testing.assert_array_equal(list(loop.caches.values()), before)


def test_names_stay_and_a_cuda_graph_can_replay_the_step():
    model, options = example("decoder"), {"shared_cache": CAPACITY, "float16": True}
    fused = fuse_sdpa(model, **options)
    for side in ("input", "output"):
        old, new = ([each.name for each in getattr(m.graph, side)] for m in (model, fused))
        assert old == new
    assert (count(fused, "If"), count(fused, "GroupQueryAttention")) == (0, 2)
    assert analyze(model, **options).cuda_graph_blocker is None


@pytest.mark.parametrize("entry", SHARED, ids=str)
def test_a_form_of_the_rule_book_keeps_its_outputs(entry):
    for pair in both(entry.model, PROMPT_MASKS["left"]):
        assert_close(*pair, 1e-4)


@pytest.mark.parametrize("entry", REFUSED, ids=str)
def test_a_near_miss_is_refused_with_its_reason_and_left_whole(entry):
    model = ir.from_proto(entry.model)
    before = ir.to_proto(model)
    with pytest.raises(FuseError, match=entry.refusal):
        fuse_sdpa(model, shared_cache=CAPACITY, layers=True)
    assert ir.to_proto(model).graph == before.graph


def test_a_decoder_that_reads_no_mask_gets_an_input_for_the_length():
    model = decoder(("keep = And(is_past, is_real)", "keep = Identity(is_past)"))
    assert fuse_sdpa(model, shared_cache=CAPACITY).graph.input[-1].name == "past_sequence_length"
    for pair in both(model, PROMPT_MASKS["unpadded"]):
        assert_close(*pair, 1e-4)


def test_verify_and_benchmark_run_a_prompt_and_steps():
    model = example("decoder")
    fused = fuse_sdpa(model, shared_cache=64)
    assert verify(model, fused).passed
    assert benchmark(model, fused).after.tokens_per_second > 0
    attending = (node for node in fused.graph.node if node.op_type == "GroupQueryAttention")
    next(attending).attribute.add(name="scale", f=1.0, type=1)
    assert not verify(model, fused).passed


def test_inputs_beyond_the_capacity_are_named_as_the_cause():
    model = example("decoder")
    with pytest.raises(FuseError, match="no input fits into the shared cache of 16"):
        verify(model, fuse_sdpa(model, shared_cache=CAPACITY), dims={"length": 20})


def test_a_configuration_left_by_an_earlier_run_gets_a_warning(tmp_path, capsys):
    (source := tmp_path / "in").mkdir()
    shutil.copy(MODELS / "decoder.onnx", source)
    (source / "config.json").write_text('{"eos_token_id": 2}')
    for flags, is_stale in (([], False), (["--shared-cache", "16"], False), ([], True)):
        assert main([str(source), str(tmp_path / "out"), *flags]) == 0
        assert ("is for a shared cache" in " ".join(capsys.readouterr().out.split())) == is_stale


def test_a_folder_gets_a_configuration_for_genai(tmp_path, capsys):
    (source := tmp_path / "in").mkdir()
    shutil.copy(MODELS / "decoder.onnx", source)
    assert main([str(source), str(tmp_path / "bare"), "--shared-cache", "64"]) == 0
    assert "Wrote no genai_config.json" in capsys.readouterr().out
    (source / "config.json").write_text('{"eos_token_id": 7}')
    assert main([str(source), str(tmp_path / "out"), "--shared-cache", "64"]) == 0
    written = json.loads((tmp_path / "out" / "genai_config.json").read_text())
    assert written["search"] == {"max_length": 64, "past_present_share_buffer": True}
    assert written["model"].items() >= {"eos_token_id": 7, "vocab_size": 64}.items()
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_size": 16}
    assert written["model"]["decoder"].items() >= sizes.items()
