"""Harvest one layer of GPT-2, and train a linear probe to tell whether the sentence's subject is plural."""

import argparse
import itertools
import random
import tempfile

import torch

from hf_capture import Select, harvest

NOUNS = "key dog author pilot teacher painting farmer senator book door singer bridge".split()  # noqa: SIM905
PLACES = ["near the cabinet", "near the cabinets", "behind the old tree", "behind the old trees", "from the city"]
HELD_OUT = NOUNS[-4:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="a folder to keep the harvest in")
    parser.add_argument("--layer", type=int, choices=range(13), default=8)
    args = parser.parse_args()
    cases = list(itertools.product(NOUNS, ("", "s"), ("The", "I think the"), PLACES))
    random.Random(0).shuffle(cases)
    texts = [f"{start} {noun}{ending} {place}" for noun, ending, start, place in cases]
    is_plural = torch.tensor([float(ending == "s") for _, ending, _, _ in cases])
    is_held_out = torch.tensor([noun in HELD_OUT for noun, *_ in cases])

    with tempfile.TemporaryDirectory() as scratch:
        # The last token is never the subject, so the model has to have carried the number there.
        select = Select(layers=args.layer, tokens="last")
        rows = harvest("openai-community/gpt2", texts, args.out or scratch, output_hidden_states=select)
        probe = torch.nn.Linear(rows[0].hidden_states[args.layer].shape[-1], 1)
        torch.nn.init.zeros_(probe.weight)
        optimizer = torch.optim.Adam(probe.parameters(), lr=1e-3)
        for epoch in range(30):
            for states, indices, _ in rows.token_batches(32, seed=epoch, with_origins=True):
                seen = ~is_held_out[indices]
                loss = torch.nn.functional.binary_cross_entropy_with_logits(
                    probe(states[seen])[:, 0], is_plural[indices[seen]]
                )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        is_right = (probe(torch.cat(list(rows.token_batches(256, seed=None))))[:, 0] > 0) == is_plural
    print(f"Accuracy on nouns that the probe never saw: {is_right[is_held_out].float().mean():.0%}")


if __name__ == "__main__":
    main()
