"""The trace after `generate` equals one reference forward over `sequences[:, :-1]`."""

import random
from functools import cache

import pytest
import torch
from transformers import DynamicCache, StaticCache

from hf_capture import Select
from hf_capture.compat.caches import CACHE
from tests.helpers.reference import EVERYTHING, Pair
from tests.helpers.tiny import prompt, tiny_tokenizer

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
TOKENS = [
    "all",
    "prompt",
    "generated",
    "last_prompt",
    "last",
    slice(3, None, 2),
    slice(-4, None),
    slice(1, -2),
    slice(-5, -1, 2),
]
shared_pair = cache(Pair.tiny)


def expected_mask(inputs, sequences, stops):
    """A row's stop token is never read."""
    width, mask = inputs["input_ids"].shape[1], inputs["attention_mask"].bool()
    has_stopped = torch.isin(sequences[:, width:-1], torch.tensor(stops, dtype=torch.long)).cumsum(1) > 0
    return torch.cat([mask.repeat_interleave(len(sequences) // len(mask), 0), ~has_stopped], 1)


def expected_positions(tokens, mask, prompt_length):
    if tokens in ("last", "last_prompt"):
        return [[int(row[: prompt_length if tokens == "last_prompt" else None].nonzero().max())] for row in mask]
    words = {"all": slice(None), "prompt": slice(prompt_length), "generated": slice(prompt_length, None)}
    return [list(range(mask.shape[1])[tokens if isinstance(tokens, slice) else words[tokens]])] * len(mask)


def check_trace(pair, inputs, tokens="all", layers=None, heads=None, stops=(), **options):
    selects = {
        "attentions": Select(layers=layers, heads=heads, tokens=tokens),
        "hidden_states": Select(layers=layers, tokens=tokens),
    }
    out = pair.generate(
        inputs, **{f"output_{name}": one for name, one in selects.items()}, eos_token_id=list(stops) or None, **options
    )
    trace, mask = out.trace, expected_mask(inputs, out.sequences, stops)
    assert torch.equal(trace.token_ids, out.sequences[:, :-1]) and torch.equal(trace.mask, mask)
    with torch.no_grad():
        full = pair.stock(trace.token_ids, mask.long(), position_ids=(mask.cumsum(1) - 1).clamp(min=0), **EVERYTHING)
    positions = expected_positions(tokens, mask, inputs["input_ids"].shape[1])
    for member in selects:
        held, depth = getattr(trace, member), len(full[member])
        assert list(held) == (sorted(layer % depth for layer in layers or range(depth)) if positions[0] else [])
        for layer, value in held.items():
            assert trace.positions(member, layer).tolist() == positions
            expected = full[member][layer]
            if member == "attentions":
                expected, value = expected[:, heads or slice(None)].transpose(1, 2), value.transpose(1, 2)
            rows = [
                expected[row, columns] * mask[row, columns].view(-1, *[1] * (value.ndim - 2))
                for row, columns in enumerate(positions)
            ]
            torch.testing.assert_close(value, torch.stack(rows), **CLOSE)
    return out


@pytest.mark.parametrize("seed", range(72))
def test_any_batch_selection_and_mode(seed):
    draw = random.Random(seed)
    pair = shared_pair(draw.choice(["llama", "mistral"]))
    inputs = prompt(*[draw.randint(2, 11) for _ in range(draw.randint(1, 3))], seed=seed)
    modes = [{}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 3}, {"use_cache": False}]
    modes += [{"num_beams": 3, "num_return_sequences": 2}] * 2
    options = {
        "max_new_tokens": draw.randint(2, 8),
        "stops": draw.sample(range(3, 97), draw.choice([0, 12, 25])),
        **draw.choice(modes),
    }
    # Each selection of layers and heads is a compile of its own, so the compiled cases share one.
    is_compiled = seed % 2 and options.get("use_cache", True)
    layers, heads = (
        ([0, -1], [3, 1]) if is_compiled else (draw.choice([None, [1], [2, 0]]), draw.choice([None, [2], [1, 0, 3]]))
    )
    runs = pair.compiled_steps
    out = check_trace(
        pair, inputs, TOKENS[seed % len(TOKENS)], layers, heads, **options, disable_compile=not is_compiled
    )
    assert pair.compiled_steps - runs == (len(out.attentions) - 1 if is_compiled else 0)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("tokens", TOKENS[:7], ids=str)
def test_drafted_tokens(family, tokens):
    ids = prompt(4)["input_ids"].repeat(1, 3)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    check_trace(
        shared_pair(family),
        inputs,
        tokens,
        [1],
        [2, 0],
        max_new_tokens=9,
        prompt_lookup_num_tokens=3,
        disable_compile=True,
    )


def test_the_last_token_of_a_right_padded_prompt(llama):
    inputs = {name: value.flip(1) for name, value in prompt(9, 4).items()}
    check_trace(llama, inputs, "last_prompt", disable_compile=True)


def test_a_row_that_is_all_padding_is_zeros(llama):
    trace = llama.generate(prompt(7, 0)).trace
    assert not trace.attentions[1][1, :, :7].any() and not trace.hidden_states[1][1, :7].any()


def test_a_row_has_no_batch_axis_and_no_padding(llama):
    inputs = prompt(9, 4)
    row = llama.generate(inputs).trace.row(1)
    alone = llama.generate({"input_ids": inputs["input_ids"][1:, 5:]}).trace
    assert torch.equal(row.token_ids, alone.token_ids[0]) and row.positions("attentions", 0).tolist() == list(range(8))
    torch.testing.assert_close(
        (row.attentions[1], row.hidden_states[3]), (alone.attentions[1][0], alone.hidden_states[3][0]), **CLOSE
    )
    with pytest.raises(IndexError, match="rows 0 to 0"):
        alone.row(1)


def test_continuing_from_a_cache_keeps_absolute_positions(llama):
    first = llama.generate(prompt(7))
    chat = torch.cat([first.sequences, prompt(3, seed=1)["input_ids"]], dim=1)
    trace = llama.generate({"input_ids": chat}, **{CACHE: first[CACHE]}).trace
    assert trace.positions("attentions", 1).tolist() == [list(range(11, 19))]
    torch.testing.assert_close(
        trace.attentions[1], llama.stock(trace.token_ids, **EVERYTHING).attentions[1][:, :, 11:], **CLOSE
    )


def test_forward_after_a_cache(llama):
    ids, past = prompt(9)["input_ids"], DynamicCache()
    llama.ours(ids[:, :5], **{CACHE: past})
    trace = llama.ours(ids[:, 5:], **EVERYTHING, **{CACHE: past}).trace
    assert trace.token_ids.tolist() == [[-1] * 5 + ids[0, 5:].tolist()]
    assert trace.positions("hidden_states", 0).tolist() == [[5, 6, 7, 8]] and trace.attentions[0].shape == (1, 4, 4, 9)


@pytest.mark.parametrize("mask_width", [9, 20])
def test_forward_over_a_static_cache(llama, mask_width):
    ids, past = prompt(9)["input_ids"], StaticCache(llama.ours.config, max_cache_len=20)
    mask, asking = (torch.arange(mask_width) < 9).long()[None], {"output_hidden_states": Select(tokens="last")}
    with torch.no_grad():
        llama.ours(ids[:, :5], **{CACHE: past})
        trace = llama.ours(ids[:, 5:], mask, output_attentions=True, **asking, **{CACHE: past}).trace
        full = llama.stock(ids, **EVERYTHING)
    expected = (full.attentions[1][:, :, 5:], full.hidden_states[2][:, 8:])
    torch.testing.assert_close((trace.attentions[1], trace.hidden_states[2]), expected, **CLOSE)


def test_a_reduce_that_shifts_the_keys_cannot_be_joined(llama):
    out = llama.generate(prompt(7), output_attentions=Select(reduce=lambda x: x[..., :-1]), disable_compile=True)
    with pytest.raises(ValueError, match="or keep all of its keys"):
        _ = out.trace


def test_embeddings_in_place_of_a_prompt(llama):
    ids = prompt(7)["input_ids"]
    trace = llama.generate({"inputs_embeds": llama.ours.get_input_embeddings()(ids)}).trace
    expected = llama.generate({"input_ids": ids}).trace
    assert trace.token_ids.tolist() == [[-1] * 7 + expected.token_ids[0, 7:].tolist()]
    torch.testing.assert_close(trace.attentions, expected.attentions, **CLOSE)


def test_the_trace_is_lazy_and_is_no_field(llama):
    out = llama.generate(prompt(7), capture={"queries": True}, disable_compile=True)
    assert list(out) == list(llama.reference(prompt(7))) and len(out.to_tuple()) == len(out)
    assert "_trace" not in vars(out) and out.trace is out.trace


def test_repr_tokens_and_to(llama):
    with torch.no_grad():
        asking = {
            "output_attentions": Select(heads=[3, 0]),
            "output_hidden_states": [0, 3],
            "capture": {"lm_head": True},
        }
        trace = llama.ours(torch.tensor([[3, 4, 50]]), **asking).trace
    assert repr(trace) == (
        "Trace(1 x 3 tokens, 2 KiB)\n"
        "  attentions[0 to 2]: [1, 2, 3, 3] float32, heads [3, 0] on cpu\n"
        "  hidden_states[0, 3]: [1, 3, 32] float32 on cpu\n"
        "  captured['lm_head']: [1, 3, 97] float32 on cpu"
    )
    tokenizer = tiny_tokenizer("a", "b")
    assert trace.tokens(tokenizer) == [["a", "b", "w50"]] and trace.with_tokens(tokenizer).row(0).tokens() == [
        "a",
        "b",
        "w50",
    ]
    moved = trace.to("meta")
    assert moved.attentions[0].is_meta and moved.mask.is_meta and not trace.mask.is_meta
    with pytest.raises(KeyError, match=r"1 was not captured. This member holds \[0, 3\]"):
        trace.hidden_states[1]
