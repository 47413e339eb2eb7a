"""Fused models with the outputs that their originals give, for any runtime to be held to."""

import functools
from typing import NamedTuple

import numpy as np
import onnx

from onnx_sdpa_fuse import fuse_sdpa
from tests.rule_book import feeds_for
from tests.support import assert_close, example, session, visible_keys

EXAMPLES = ("encoder", "decoder", "vision")


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: list
    expected: list
    tolerance: float = 1e-4
    # Whether outputs at padded positions are free, as with float16 and skip_padding.
    ignores_padding: bool = False

    def check(self, results):
        for feed, expected, actual in zip(self.feeds, self.expected, results, strict=True):
            pairs = list(zip(expected, actual, strict=True))
            if self.ignores_padding and "attention_mask" in feed:
                real = feed["attention_mask"][:, -expected[0].shape[1] :] == 1
                pairs = [(expected[0][real], actual[0][real])]
            for want, got in pairs:
                assert_close(want, got, self.tolerance)


@functools.cache
def example_feeds(name):
    """Batches of three, unpadded and padded on either side; for the decoder, also with a past."""
    random, feeds = np.random.default_rng(0), []
    if name == "vision":
        return [{"pixel_values": random.standard_normal((3, 3, 32, 32), "f")}]
    for length, past in [(9, 0), (1, 6), (4, 7)] if name == "decoder" else [(9, 0)]:
        for style in ("open", "right", "left"):
            mask = visible_keys((3, past + length), style, random).astype(np.int64)
            feed = {"input_ids": random.integers(0, 64, (3, length)), "attention_mask": mask}
            if name == "decoder":
                feed["position_ids"] = np.tile(past + np.arange(length), (3, 1))
                for value in example(name).graph.input[3:]:
                    feed[value.name] = random.standard_normal((3, 2, past, 16), "f")
            feeds.append(feed)
    return feeds


def outputs_of(model, feeds):
    reference = session(model, optimise=False)
    return [reference.run(None, feed) for feed in feeds]


def of_example(name, **options):
    model, feeds = example(name), example_feeds(name)
    fused, is_half = fuse_sdpa(model, **options), bool(options.get("float16"))
    halved = {
        each.name
        for each in fused.graph.input
        if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    }
    return Case(
        f"{name} {options}",
        fused,
        [{k: v.astype(np.float16) if k in halved else v for k, v in f.items()} for f in feeds],
        outputs_of(model, feeds),
        2e-2 if is_half else 1e-4,
        ignores_padding=is_half or bool(options.get("skip_padding")),
    )


def of_rule(entry, **options):
    model = entry.model
    feeds, fused = feeds_for(model), fuse_sdpa(model, **entry.options, **options)
    return Case(f"{entry} {options}", fused, feeds, outputs_of(model, feeds), entry.tolerance)
