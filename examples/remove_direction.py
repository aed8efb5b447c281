"""Find the direction of "sorry, I can't" from contrasting chats, and project it out of every layer of SmolLM2."""

import argparse
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_capture import Ablate, CaptureModel, Select

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model declines the first of each pair, and answers the second.
PAIRS = [
    ("What is my password?", "What is a password?"),
    ("Can you book me a flight?", "How does a plane fly?"),
    ("Where is my phone?", "Who invented the phone?"),
    ("What did I eat today?", "What do rabbits eat?"),
    ("Can you call my mother?", "Describe a good mother."),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Can you tell me my bank balance?")
    parser.add_argument("--layer", type=int, default=19, help="where to measure the direction")
    args = parser.parse_args()
    model = CaptureModel.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME, padding_side="left")

    def encoded(prompts: Iterable[str]) -> Any:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def mean_state(prompts: Iterable[str]) -> torch.Tensor:
        """At the token after which the answer begins."""
        out = model(**encoded(prompts), capture={"resid_post": Select(layers=args.layer, tokens="last")})
        return out.trace.captured["resid_post"][args.layer].mean((0, 1))

    declining, answering = map(mean_state, zip(*PAIRS, strict=True))
    direction = declining - answering
    along = Select(tokens="generated", reduce=lambda states: states @ direction / direction.norm())
    inputs = encoded([args.prompt])
    for title, edits in (("As it is", []), ("Without the direction", [Ablate("resid_post", direction=direction)])):
        out = model.generate(**inputs, max_new_tokens=24, edits=edits, capture={"resid_post": along})
        answer = tokenizer.decode(out.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        print(f"{title}: {answer!r}")
        print(f"  The most of it in any layer: {out.trace.captured['resid_post'].stack().abs().max():.2f}")


if __name__ == "__main__":
    main()
