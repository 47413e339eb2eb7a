"""Chat with a decoder that has a shared cache: python examples/chat.py FOLDER [QUESTION ...]"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from running import DEVICE, TYPES, BoundRun, is_buffer, on_device, open_model, past_of
from transformers import AutoTokenizer


def empty(past):
    """Zeros for one conversation. transformers' exporter writes some fixed sizes as text."""
    shape = [int(size) if str(size).isdigit() else 1 for size in past.shape]
    return np.zeros(shape, TYPES[past.type])


class Decoder:
    def __init__(self, path, device):
        self._session, self._device = open_model(path, device, in_a_cuda_graph=True), device
        names = {past_of(each.name) for each in self._session.get_outputs()}
        pasts = [each for each in self._session.get_inputs() if each.name in names]
        self._capacity = next(each.shape[2] for each in pasts if is_buffer(each.name))
        if not isinstance(self._capacity, int):
            sys.exit(f"{path} has no shared cache. Convert it with --shared-cache.")
        self._caches = {each.name: on_device(empty(each), device) for each in pasts}
        self._first_states = {each.name: empty(each) for each in pasts if not is_buffer(each.name)}
        self._step = self._bound(self._feed([0], 0), is_repeated=True)

    def _bound(self, feed, *, is_repeated):
        return BoundRun(self._session, feed, self._caches, self._device, is_repeated=is_repeated)

    def _feed(self, tokens, past):
        """The mask is filled up with zeros, so that every step has the same shapes."""
        total = past + len(tokens)
        return {
            "input_ids": [tokens],
            "attention_mask": [np.arange(self._capacity) < total],
            "position_ids": [np.arange(past, total)],
        }

    def generate(self, prompt, end_token):
        if len(prompt) >= self._capacity:
            sys.exit(f"The conversation has outgrown the cache of {self._capacity} tokens.")
        for name, zeros in self._first_states.items():  # The prompt holds all earlier turns.
            self._caches[name].update_inplace(zeros)
        feed = self._feed(prompt, 0)
        token = self._bound(feed, is_repeated=False).next_token(feed)
        for past in range(len(prompt), self._capacity):
            if token == end_token:
                return
            yield token
            token = self._step.next_token(self._feed([token], past))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="*", help="without any, each line of input is one")
    parser.add_argument("--device", choices=("cuda", "cpu"), default=DEVICE)
    given = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(given.folder)
    # The step of transformers' own export for generation also reads prompts.
    path = next(given.folder.glob("decode.onnx"), given.folder / "model.onnx")
    decoder, messages = Decoder(path, given.device), []
    for question in given.questions or sys.stdin:
        messages.append({"role": "user", "content": question.strip()})
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt, start = tokenizer.encode(text, add_special_tokens=False), time.perf_counter()
        answer = list(decoder.generate(prompt, tokenizer.eos_token_id))
        speed = len(answer) / (time.perf_counter() - start)
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})
        print(f"{messages[-1]['content']}\n({speed:.0f} tokens a second)")


if __name__ == "__main__":
    main()
