"""Find a direction from contrasting chat prompts, and project it out of every layer while SmolLM2 generates."""

import argparse
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_capture import Ablate, CaptureModel, Select

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = ["add two numbers", "sort a list", "count words", "find a maximum", "check for a prime", "average some scores"]
WITH, WITHOUT = "Write Python code to {}.", "Tell me in words how to {}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=WITH.format("reverse a string"))
    parser.add_argument("--layer", type=int, default=20, help="where to measure the direction")
    args = parser.parse_args()
    model = CaptureModel.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME, padding_side="left")

    def encoded(prompts: list[str]) -> Any:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def mean_state(template: str) -> torch.Tensor:
        """At the token after which the answer begins."""
        inputs = encoded([template.format(task) for task in TASKS])
        out = model(**inputs, capture={"resid_post": Select(layers=args.layer, tokens="last")})
        return out.trace.captured["resid_post"][args.layer].mean((0, 1))

    direction = mean_state(WITH) - mean_state(WITHOUT)
    along = Select(tokens="generated", reduce=lambda states: states @ direction / direction.norm())
    inputs = encoded([args.prompt])
    for title, edits in (("As it is", []), ("Without the direction", [Ablate("resid_post", direction=direction)])):
        out = model.generate(**inputs, max_new_tokens=24, edits=edits, capture={"resid_post": along})
        answer = tokenizer.decode(out.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        print(f"{title}: {answer!r}")
        print(f"  The most of it in any layer: {out.trace.captured['resid_post'].stack().abs().max():.2f}")


if __name__ == "__main__":
    main()
