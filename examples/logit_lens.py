"""A logit lens while generating: the token that each layer would have chosen, had the model stopped there."""

import argparse
from typing import Any

from transformers import AutoTokenizer

from hf_capture import CaptureModel, Select


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The Statue of Liberty stands in the harbor of New")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 or a Llama-like model")
    args = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model = CaptureModel.from_pretrained(args.model)
    final_norm = getattr(model.base_model, "ln_f", None) or model.base_model.norm
    inputs = tokenizer(args.prompt, return_tensors="pt")

    # Only a token id is kept for each layer and position. The last hidden state has had its norm, so it is left out.
    lens = Select(
        layers=range(1, model.config.num_hidden_layers),
        tokens=slice(inputs["input_ids"].shape[1] - 1, None),
        reduce=lambda states: model.lm_head(final_norm(states)).argmax(-1),
    )
    out = model.generate(**inputs, max_new_tokens=8, do_sample=False, output_hidden_states=lens)

    guesses = {f"block {index - 1}": tokens[0] for index, tokens in out.trace.hidden_states.items()}
    guesses["output"] = out.sequences[0, inputs["input_ids"].shape[1] :]
    print(args.prompt, "...")
    for name, tokens in guesses.items():
        print(f"{name:<9}", *(f"{tokenizer.decode(token)!r:<12}" for token in tokens))


if __name__ == "__main__":
    main()
