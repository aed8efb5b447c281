"""Attribution patching: one gradient estimates what patching each of GPT-2's 144 heads would do.

The estimate takes two forward passes and one backward. Real patching, shown beside it, takes a pass for each head.
"""

import argparse
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_capture import CaptureModel, Patch, show_heatmap

# They differ in length, so the batch is padded. The answer is the first name.
CASES = [
    ("When {0} and {1} went to the store, {2} gave a drink to", "Mary", "John"),
    ("After {1} and {0} ate, {2} passed the bill to", "Anna", "Dan"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--html", metavar="FILE", default="attribution.html")
    args = parser.parse_args()
    model = CaptureModel.from_pretrained("openai-community/gpt2").requires_grad_(False)
    tokenizer: Any = AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    clean = tokenizer([text.format(a, b, b) for text, a, b in CASES], return_tensors="pt", padding=True)
    corrupted = tokenizer([text.format(a, b, "Paul") for text, a, b in CASES], return_tensors="pt", padding=True)
    names = torch.tensor([[tokenizer.encode(f" {name}")[0] for name in pair] for _, *pair in CASES])
    last = clean["attention_mask"].sum(1) - 1

    def lead(logits: torch.Tensor) -> torch.Tensor:
        """Of the right name over the wrong one, at each row's last token."""
        right, wrong = logits[torch.arange(len(CASES)), last].gather(1, names).T
        return (right - wrong).mean()

    wanted = model(**clean, capture="head_outputs").trace.captured["head_outputs"]
    out = model(**corrupted, capture="head_outputs", differentiable=True)
    gradients = out.trace.grad(lead(out.logits)).captured["head_outputs"].stack()
    change = wanted.stack() - out.trace.captured["head_outputs"].stack().detach()
    # The axes are [layers, batch, tokens, heads, dim].
    estimated = (change * gradients).sum((1, 2, 4))

    def patched(layer: int, head: int) -> torch.Tensor:
        edit = Patch("head_outputs", wanted[layer], layers=layer, heads=head)
        return lead(model(**corrupted, edits=[edit]).logits) - lead(out.logits.detach())

    real = torch.tensor([[patched(layer, head) for head in range(12)] for layer in range(12)])

    print("head   estimated   real")
    for index in real.abs().flatten().topk(6).indices.tolist():
        layer, head = divmod(index, 12)
        print(f"{f'{layer}.{head}':<6} {estimated[layer, head]:+9.2f} {real[layer, head]:+6.2f}")
    print(f"Correlation over all heads: {torch.stack([estimated.flatten(), real.flatten()]).corrcoef()[0, 1]:.2f}")
    show_heatmap(estimated, row_title="layer", column_title="head", title="Attribution to each head").save(args.html)


if __name__ == "__main__":
    main()
