"""Generate a text, see where its words looked, steer it, and time it beside stock Transformers."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_capture import CaptureModel, Select, Steer

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Ada keeps bees in Lisbon, and Ben repairs clocks in Oslo. Who lives where, and what do they do?"
TOWARDS, AWAY = "I love the sea, the ocean waves and the beach", "I love the day, the usual things and the place"
NEW_TOKENS, STRENGTH = 32, 1.5


def print_looks(row: Any, tokens: list[str], question: range) -> None:
    """For a few words of the answer, the word of the question that some head attended to most."""
    # The query that chose token t is at t - 1.
    weights = row.attentions.stack()[:, :, question.stop - 1 : -1].flatten(0, 1)
    is_word = torch.tensor([token.strip().isalpha() and len(token.strip()) > 2 for token in tokens])
    weights = weights * (is_word & (torch.arange(len(tokens)) >= question.start))
    strongest, keys = weights[..., : question.stop].amax(0).max(-1)
    chosen = (strongest * is_word[question.stop :]).topk(min(5, len(keys))).indices.sort().values
    for query in chosen.tolist():
        layer, head = divmod(int(weights[:, query, keys[query]].argmax()), len(row.attentions[0]))
        word, source = tokens[question.stop + query].strip(), tokens[keys[query]].strip()
        print(f"  to write {word!r:<12} it looked at {source!r:<12} {strongest[query]:.0%} of head {layer}.{head}")


def seconds_of(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call().sequences.tolist()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default=CHECKPOINT, help="a chat model's name or folder")
    parser.add_argument("--html", metavar="FILE", default="attention.html")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model = CaptureModel.from_pretrained(args.model, dtype=torch.float32).to(device).requires_grad_(False)
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    length, options = inputs["input_ids"].shape[1], {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    capturing = options | {"output_attentions": True, "output_hidden_states": True, "return_dict_in_generate": True}

    out = model.generate(**inputs, **capturing)
    print(f"\n1. Generate\n  {args.prompt}")
    print(f"  > {tokenizer.decode(out.sequences[0, length:], skip_special_tokens=True)!r}")

    print("\n2. Look: the strongest attention from the answer to the question")
    trace = out.trace.to("cpu").with_tokens(tokenizer)
    before = tokenizer.apply_chat_template(chat, tokenize=False).partition(args.prompt)[0]
    print_looks(trace.row(0), trace.row(0).tokens(), range(len(tokenizer.encode(before)), length))
    trace.to_html(args.html)
    print(f"  Open {args.html} to explore all {len(trace.attentions) * trace.attentions[0].shape[1]} heads.")

    layer = len(trace.attentions) // 2
    states = [
        model(**tokenizer(text, return_tensors="pt").to(device), capture={"resid_post": Select(layers=layer)})
        for text in (TOWARDS, AWAY)
    ]
    towards, away = (one.trace.captured["resid_post"][layer][0, 1:].mean(0) for one in states)
    steer = Steer("resid_post", towards - away, strength=STRENGTH, layers=layer, tokens=["last_prompt", "generated"])
    steered = model.generate(**inputs, **options, edits=[steer])
    print(f"\n3. Change: the same question, steered towards the sea at layer {layer}")
    print(f"  > {tokenizer.decode(steered[0, length:], skip_special_tokens=True)!r}")

    stock: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attn_implementation="eager")
    print("\n4. Speed, capturing every attention weight and hidden state")
    for name, one in (("hf_capture", model), ("stock Transformers", stock.to(device))):
        seconds = min(seconds_of(lambda one=one: one.generate(**inputs, **capturing)) for _ in range(2))  # type: ignore[misc]
        print(f"  {name:<19} {len(out.attentions) / seconds:5.1f} tokens/s")


if __name__ == "__main__":
    main()
