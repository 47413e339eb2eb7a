"""Greedy decoding of a batch of conversations, on a shared cache that lasts from turn to turn."""

import sys

import numpy as np
import onnx
from running import TYPES, BoundRun, is_buffer, on_device, open_model, past_of


def empty(past, batch):
    """transformers' exporter writes some fixed sizes as text."""
    shape = [int(size) if str(size).isdigit() else batch for size in past.shape]
    return np.zeros(shape, TYPES[past.type])


def has_window(path, capacity):
    nodes = onnx.load(path, load_external_data=False).graph.node
    windows = (e.i for node in nodes for e in node.attribute if e.name == "local_window_size")
    return any(0 < each < capacity for each in windows)


def common_length(first, second):
    """Return the number of tokens with which both start."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def padded_on_the_left(rows):
    """Return the rows as one array, and its mask."""
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    mask = np.zeros(ids.shape, bool)
    for number, tokens in enumerate(rows):
        ids[number, -len(tokens) :], mask[number, -len(tokens) :] = tokens, True
    return ids, mask


class Decoder:
    def __init__(self, path, device, batch):
        self._session, self._device = open_model(path, device, in_a_cuda_graph=True), device
        inputs = {each.name: each for each in self._session.get_inputs()}
        names = (past_of(each.name) for each in self._session.get_outputs()[1:])
        pasts = [inputs[name] for name in names]
        self._capacity = next(each.shape[2] for each in pasts if is_buffer(each.name))
        if not isinstance(self._capacity, int):
            sys.exit(f"{path} has no shared cache. Convert it with --shared-cache.")
        if batch > 1 and (inputs["input_ids"].shape[0] == 1 or "position_ids" not in inputs):
            sys.exit(f"{path} takes one conversation: a batch needs rows, and position_ids.")
        zeros = {each.name: empty(each, batch) for each in pasts}
        self._caches = {name: on_device(each.copy(), device) for name, each in zeros.items()}
        self._first_states = {name: each for name, each in zeros.items() if not is_buffer(name)}
        # A batch has padding between its turns, which a state or a sliding window would count.
        self._starts_anew = batch > 1 and (self._first_states or has_window(path, self._capacity))
        # What the cache holds: a column for each token that was fed, and whether it is real.
        self._ids = np.zeros((batch, self._capacity), np.int64)
        self._mask, self._width = np.zeros(self._ids.shape, bool), 0
        self._step = self._bound(self._feed(0, 1, self._capacity), is_repeated=True)
        self.reused = 0  # How many tokens of the last prompts were in the cache already.

    def generate(self, prompts, end_token):
        """Return an answer to each prompt, which holds all earlier turns of its conversation."""
        if max(map(len, prompts)) >= self._capacity:
            sys.exit(f"The conversation has outgrown the cache of {self._capacity} tokens.")
        kept = self._reusable(prompts)
        self._take_back(kept)
        self.reused = sum(kept)
        rest = [prompt[count:] for prompt, count in zip(prompts, kept, strict=True)]
        past = self._append(*padded_on_the_left(rest))
        feed = self._feed(past, self._width, self._width)
        tokens = self._bound(feed, is_repeated=False).next_tokens(feed)
        answers, is_running = [[] for _ in prompts], tokens != end_token
        while is_running.any() and self._width < self._capacity:
            for row in np.flatnonzero(is_running):
                answers[row].append(int(tokens[row]))
            past = self._append(tokens[:, None], is_running[:, None])  # Ended rows get padding.
            tokens = self._step.next_tokens(self._feed(past, self._width, self._capacity))
            is_running &= tokens != end_token
        return answers

    def _reusable(self, prompts):
        """Return how many tokens of each prompt need not be read again. The last always must.

        A chat template may rewrite earlier turns, so the cache is compared with the prompts.
        """
        cached = [ids[mask] for ids, mask in zip(self._ids, self._mask, strict=True)]
        kept = [common_length(old, new[:-1]) for old, new in zip(cached, prompts, strict=True)]
        added = max(len(prompt) - count for prompt, count in zip(prompts, kept, strict=True))
        cannot_forget = self._first_states and kept != list(map(len, cached))
        if self._starts_anew or cannot_forget or self._width + added >= self._capacity:
            return [0] * len(prompts)
        return kept

    def _take_back(self, kept):
        """Hide all but the first `kept` tokens of each row. The buffers need no change."""
        self._mask &= self._mask.cumsum(axis=1) <= np.array(kept)[:, None]
        self._width = np.flatnonzero(self._mask.any(axis=0)).max(initial=-1) + 1
        if not self._width:
            for name, zeros in self._first_states.items():
                self._caches[name].update_inplace(zeros)

    def _append(self, ids, mask):
        """Return the column at which the new tokens start."""
        past, self._width = self._width, self._width + ids.shape[1]
        self._ids[:, past : self._width], self._mask[:, past : self._width] = ids, mask
        return past

    def _feed(self, start, stop, mask_width):
        """The mask of a step is as wide as the cache, so that every step has the same shapes."""
        positions = np.maximum(self._mask.cumsum(axis=1) - 1, 0)
        return {
            "input_ids": self._ids[:, start:stop],
            "attention_mask": self._mask[:, :mask_width],
            "position_ids": positions[:, start:stop],
        }

    def _bound(self, feed, *, is_repeated):
        return BoundRun(self._session, feed, self._caches, self._device, is_repeated=is_repeated)
