"""Steer GPT-2 with the difference between two contrasting prompts. Every strength is one row of a single batch."""

import argparse
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_capture import CaptureModel, Select, Steer

PATH = "transformer.h.6"
STRENGTHS = [-1.0, -0.5, 0.0, 0.5, 1.0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="I went to the new restaurant yesterday, and the food was")
    parser.add_argument("--towards", default="I love it. It is wonderful")
    parser.add_argument("--away", default="I hate it. It is terrible")
    args = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = CaptureModel.from_pretrained("openai-community/gpt2")

    def last_state(text: str) -> torch.Tensor:
        with torch.no_grad():
            out = model(**tokenizer(text, return_tensors="pt"), capture={PATH: Select(tokens="last")})
        return out.trace.captured[PATH][0, 0]

    steer = Steer(PATH, last_state(args.towards) - last_state(args.away), strength=STRENGTHS)
    inputs = tokenizer([args.prompt] * len(STRENGTHS), return_tensors="pt")
    options = {"max_new_tokens": 16, "repetition_penalty": 1.3, "pad_token_id": tokenizer.eos_token_id}
    sequences = model.generate(**inputs, **options, edits=[steer])

    print(args.prompt, "...")
    for strength, sequence in zip(STRENGTHS, sequences[:, inputs["input_ids"].shape[1] :], strict=True):
        print(f"{strength:+.1f}  {tokenizer.decode(sequence, skip_special_tokens=True)!r}")


if __name__ == "__main__":
    main()
