"""Path patching on GPT-2's indirect-object task: which heads tell the name-mover heads where to look?

Wang et al. (2022), "Interpretability in the Wild", find the S-inhibition heads 7.3, 7.9, 8.6 and 8.10.
"""

import argparse
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_capture import CaptureModel, Patch, show_heatmap

TEXT = "<|endoftext|>When {} and {} went to the store, {} gave a drink to"
NAME_MOVERS = {9: [6, 9], 10: [0]}
# The three names of a text, its answer, and three other names for the corrupted text.
CASES = [
    (("Mary", "John", "John"), "Mary", ("Tom", "Amy", "Paul")),
    (("Dan", "Anna", "Dan"), "Anna", ("Kate", "Mark", "Sam")),
    (("James", "Lisa", "Lisa"), "James", ("Emma", "Scott", "Alice")),
]


@torch.no_grad()
def effects(model: Any, tokenizer: Any, names: tuple[str, ...], answer: str, others: tuple[str, ...]) -> torch.Tensor:
    """How much of the answer's lead is lost when one head misinforms the name movers' queries, as `[layers, heads]`."""
    ids, other_ids = (tokenizer(TEXT.format(*three), return_tensors="pt")["input_ids"] for three in (names, others))
    right, wrong = (tokenizer.encode(f" {name}")[0] for name in (answer, names[2]))

    def lead(logits: torch.Tensor) -> torch.Tensor:
        return logits[:, -1, right] - logits[:, -1, wrong]

    out = model(ids, capture="head_outputs")
    clean, corrupted = (one.trace.captured["head_outputs"] for one in (out, model(other_ids, capture="head_outputs")))
    # Row h of the batch has head h as its sender.
    rows, senders, lost = ids.expand(12, -1), torch.arange(12)[:, None], []
    for layer in range(9):
        # Every other head is held at its clean value, so that only the direct path changes.
        edits = [Patch("head_outputs", clean), Patch("head_outputs", corrupted[layer], layers=layer, heads=senders)]
        queries = model(rows, edits=edits, capture="queries", logits_to_keep=1).trace.captured["queries"]
        edits = [Patch("queries", queries[at], layers=at, heads=heads) for at, heads in NAME_MOVERS.items()]
        lost.append(1 - lead(model(rows, edits=edits, logits_to_keep=1).logits) / lead(out.logits))
    return torch.stack(lost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--html", metavar="FILE", default="path_patching.html")
    args = parser.parse_args()
    name = "openai-community/gpt2"
    model, tokenizer = CaptureModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    lost = torch.stack([effects(model, tokenizer, *case) for case in CASES]).mean(0)

    print("head   share of the logit difference lost")
    for index in lost.flatten().topk(6).indices.tolist():
        print(f"{f'{index // 12}.{index % 12}':<6} {lost.flatten()[index]:.1%}")
    show_heatmap(lost, row_title="layer", column_title="head", title="Paths to the name movers' queries").save(
        args.html
    )


if __name__ == "__main__":
    main()
