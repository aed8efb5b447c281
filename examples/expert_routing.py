"""Which experts a mixture of experts sends each token to, in the prompt and while generating."""

import argparse
from typing import Any

from transformers import AutoTokenizer

from hf_capture import CaptureModel, Select


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a mixture of experts")
    parser.add_argument("prompt", nargs="?", default="def add(a, b): return a + b. In French, that is")
    parser.add_argument("--top", type=int, default=2, help="how many experts to show")
    args = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model = CaptureModel.from_pretrained(args.model)
    inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)

    strongest = Select(reduce=lambda logits: logits.topk(args.top).indices)
    row = model.generate(**inputs, max_new_tokens=8, output_router_logits=strongest).trace.row(0)

    print(f"{'token':<14}", *(f"{f'layer {layer}':<10}" for layer in row.router_logits))
    for position, token in enumerate(row.tokens(tokenizer)):
        experts = (",".join(map(str, chosen[position].tolist())) for chosen in row.router_logits.values())
        print(f"{token!r:<14}", *(f"{names:<10}" for names in experts))


if __name__ == "__main__":
    main()
