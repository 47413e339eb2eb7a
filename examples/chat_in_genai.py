"""Answer in onnxruntime-genai: python examples/chat_in_genai.py FOLDER QUESTION"""

import argparse
import json

import onnxruntime_genai as genai


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("question")
    given = parser.parse_args()
    model = genai.Model(given.folder)
    tokenizer = genai.Tokenizer(model)
    messages = json.dumps([{"role": "user", "content": given.question}])
    prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    print(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))


if __name__ == "__main__":
    main()
