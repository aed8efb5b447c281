"""Harvest one layer of GPT-2, and train a linear probe to tell whether the sentence's subject is plural.

The first probe reads each sentence's last token. The second reads only what the model computed while it sampled
answers, which are ways to go on with the sentence.
"""

import argparse
import itertools
import random
import tempfile
from pathlib import Path

import torch

from hf_capture import Harvest, Select, harvest

NOUNS = "key dog author pilot teacher painting farmer senator book door singer bridge".split()  # noqa: SIM905
PLACES = ["near the cabinet", "near the cabinets", "behind the old tree", "behind the old trees", "from the city"]
HELD_OUT = NOUNS[-4:]


def accuracy_of_a_probe(rows: Harvest) -> float:
    """On the nouns that it never saw."""
    is_plural = torch.tensor(rows.kept["is_plural"], dtype=torch.float32)
    is_held_out = torch.tensor([noun in HELD_OUT for noun in rows.kept["noun"]])
    everything, origins, _ = next(rows.token_batches(len(rows), with_origins=True))
    probe = torch.nn.Linear(everything.shape[1], 1)
    for parameter in probe.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.Adam(probe.parameters(), lr=1e-3)
    for epoch in range(30):
        for states, indices, _ in rows.token_batches(32, seed=epoch, with_origins=True):
            seen = ~is_held_out[indices]
            guesses = probe(states[seen])[:, 0]
            loss = torch.nn.functional.binary_cross_entropy_with_logits(guesses, is_plural[indices[seen]])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    is_right = (probe(everything)[:, 0] > 0) == is_plural[origins]
    return float(is_right[is_held_out[origins]].float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="a folder to keep the harvests in")
    parser.add_argument("--layer", type=int, choices=range(13), default=8)
    args = parser.parse_args()
    cases = list(itertools.product(NOUNS, ("", "s"), ("The", "I think the"), PLACES))
    random.Random(0).shuffle(cases)
    inputs = [
        {"text": f"{start} {noun}{ending} {place}", "noun": noun, "is_plural": ending == "s"}
        for noun, ending, start, place in cases
    ]

    with tempfile.TemporaryDirectory() as scratch:
        folder, model, keep = Path(args.out or scratch), "openai-community/gpt2", ["noun", "is_plural"]
        # The last token is never the subject, so the model has to have carried the number there.
        last = Select(layers=args.layer, tokens="last")
        rows = harvest(model, inputs, folder / "sentences", keep=keep, output_hidden_states=last)
        print(f"Accuracy on unseen nouns, from the sentence's last token: {accuracy_of_a_probe(rows):.0%}")

        rows = harvest(
            model,
            inputs,
            folder / "answers",
            keep=keep,
            output_hidden_states=Select(layers=args.layer, tokens="generated"),
            pool="mean",
            max_new_tokens=3,
            num_return_sequences=2,
            temperature=0.8,
            seed=0,
            # So few steps would not repay a compile.
            disable_compile=True,
        )
        print(f"Accuracy on unseen nouns, from the mean over a sampled answer: {accuracy_of_a_probe(rows):.0%}")


if __name__ == "__main__":
    main()
