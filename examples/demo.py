"""Generate text, and show which earlier tokens each new token attended to most."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_capture import CaptureModel

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Ada keeps bees in Lisbon, and Ben repairs clocks in Oslo. Who lives where, and what do they do?"
NEIGHBOURS = 3


def print_attention(out: Any, tokens: list[str], prompt_length: int) -> None:
    print("new token        attended to most: the strongest weight, its layer.head, and the token with its position")
    for step, layers in enumerate(out.attentions):
        # Each layer is [batch, heads, queries, keys], and the last query is the one that chose the new token.
        weights = torch.stack([layer[0, :, -1].float() for layer in layers])
        # Some heads always rest on the first token or the latest few, which would lead every line.
        weights[..., 0] = weights[..., -NEIGHBOURS:] = 0
        sources = []
        for key in weights.pow(4).sum(dim=(0, 1)).topk(3).indices.tolist():
            layer, head = divmod(int(weights[..., key].argmax()), weights.shape[1])
            source = f"{weights[layer, head, key]:4.0%} {f'{layer}.{head}':>4} {tokens[key]!r}@{key}"
            sources.append(f"{source:<28}")
        print(f"{tokens[prompt_length + step]!r:<16}", *sources)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default=CHECKPOINT, help="a chat model's name or folder")
    args = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model = CaptureModel.from_pretrained(args.model).to("cuda" if torch.cuda.is_available() else "cpu")
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)

    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        out = model.generate(**inputs, max_new_tokens=64, output_attentions=True, output_hidden_states=True)
        seconds.append(time.perf_counter() - start)

    prompt_length, new_tokens = inputs["input_ids"].shape[1], len(out.attentions)
    answer = tokenizer.decode(out.sequences[0, prompt_length:], skip_special_tokens=True)
    print(f"\n{args.prompt}\n> {answer}\n")
    print_attention(out, [tokenizer.decode(token) for token in out.sequences[0]], prompt_length)
    print(
        f"\n{new_tokens / seconds[1]:.1f} tokens/s for {new_tokens} tokens, capturing {len(out.attentions[0])} layers "
        f"of attention and {len(out.hidden_states[0])} hidden states. The first call took {seconds[0]:.0f} s."
    )


if __name__ == "__main__":
    main()
