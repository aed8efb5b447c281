"""Texts for the tiny models, and comparing harvests."""

import random

import torch

from hf_capture import harvest

from .tiny import VOCABULARY, tiny_model, tiny_tokenizer


def some_texts(count, longest=20, seed=0):
    draw = random.Random(seed)
    return [
        " ".join(f"w{draw.randrange(3, VOCABULARY)}" for _ in range(draw.randint(1, longest))) for _ in range(count)
    ]


def ids_of(text):
    return torch.tensor([[int(word[1:]) for word in text.split()]])


def tiny_harvest(texts, out, model=None, **options):
    selects = any(name == "capture" or name.startswith("output_") for name in options)
    defaults = {"tokenizer": tiny_tokenizer(), "progress": False, "shard_size": 9000}
    return harvest(
        model or tiny_model(), texts, out, **defaults | ({} if selects else {"output_hidden_states": 2}) | options
    )


def assert_close(given, expected):
    torch.testing.assert_close(given, expected, rtol=1e-4, atol=1e-4)


def assert_same_harvests(given, expected):
    assert len(given) == len(expected)
    for row, other in zip(given, expected, strict=True):
        assert torch.equal(row.token_ids, other.token_ids)
        torch.testing.assert_close(row.hidden_states, other.hidden_states, rtol=0, atol=0)
