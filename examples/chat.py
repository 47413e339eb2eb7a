"""Chat with a decoder that has a shared cache: python examples/chat.py FOLDER [QUESTION ...]"""

import argparse
import itertools
import sys
import time
from pathlib import Path

from decoding import Decoder
from running import DEVICE
from transformers import AutoTokenizer


def turns(questions, batch):
    """Yield one question for each conversation at a time."""
    remaining = iter(questions)
    while turn := list(itertools.islice(remaining, batch)):
        if len(turn) < batch:
            sys.exit(f"Each turn needs {batch} questions, and the last has {len(turn)}.")
        yield turn


def prompt_of(messages, tokenizer):
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="*", help="without any, each line of input is one")
    parser.add_argument("--batch", type=int, default=1, help="how many conversations take turns")
    parser.add_argument("--device", choices=("cuda", "cpu"), default=DEVICE)
    given = parser.parse_intermixed_args()
    if given.batch < 1:
        parser.error("--batch must be at least 1")
    tokenizer = AutoTokenizer.from_pretrained(given.folder)
    # The step of transformers' own export for generation also reads prompts.
    path = next(given.folder.glob("decode.onnx"), given.folder / "model.onnx")
    decoder = Decoder(path, given.device, given.batch)
    conversations = [[] for _ in range(given.batch)]
    for questions in turns(given.questions or sys.stdin, given.batch):
        for messages, question in zip(conversations, questions, strict=True):
            messages.append({"role": "user", "content": question.strip()})
        prompts = [prompt_of(messages, tokenizer) for messages in conversations]
        start = time.perf_counter()
        answers = decoder.generate(prompts, tokenizer.eos_token_id)
        speed = sum(map(len, answers)) / (time.perf_counter() - start)
        for messages, answer in zip(conversations, answers, strict=True):
            messages.append({"role": "assistant", "content": tokenizer.decode(answer)})
            print(messages[-1]["content"])
        print(f"({speed:.0f} tokens a second, {decoder.reused} reused from the cache)", flush=True)


if __name__ == "__main__":
    main()
