"""Find induction heads: on a repeated random text, they attend to the token after the previous copy of this one."""

import argparse

import torch
from transformers import AutoTokenizer

from hf_capture import CaptureModel, Select

LENGTH, ROWS = 24, 8
SENTENCE = "Mira Oakhollow sells brass kettles. Mira Oakhollow sells brass kettles."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--plot", metavar="FILE", help="draw the best head on a sentence; needs matplotlib")
    args = parser.parse_args()
    model = CaptureModel.from_pretrained(args.model)
    ids = torch.randint(1000, 10000, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0)).repeat(1, 2)

    with torch.no_grad():
        trace = model(ids, output_attentions=Select(tokens=slice(LENGTH, None))).trace
    # Query i of the second copy is token i, so the token that followed it the first time is key i + 1.
    scores = {
        (layer, head): float(score)
        for layer, weights in trace.attentions.items()
        for head, score in enumerate(weights.diagonal(1, dim1=2, dim2=3).mean(dim=(0, 2)))
    }
    best = sorted(scores, key=lambda place: -scores[place])[:5]
    print("head   weight on the induction target")
    for layer, head in best:
        print(f"{f'{layer}.{head}':<6} {scores[layer, head]:.2f}")

    if args.plot:
        tokenizer, (layer, head) = AutoTokenizer.from_pretrained(args.model), best[0]
        inputs = tokenizer(f"{tokenizer.eos_token} {SENTENCE}", return_tensors="pt")
        out = model(**inputs, output_attentions=Select(layers=layer, heads=head))
        out.trace.plot_attention(tokenizer=tokenizer).savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
