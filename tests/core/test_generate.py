import copy
import random

import pytest
import torch
from transformers import CompileConfig, DynamicCache, GenerationConfig, StaticCache
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hf_capture import FallbackError, FallbackWarning
from hf_capture.compat.caches import CACHE
from hf_capture.testing.comparing import assert_same_outputs
from tests.helpers.reference import Pair
from tests.helpers.tiny import prompt

MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 1.5},
    "several samples": {"do_sample": True, "num_return_sequences": 2},
    "scores": {"output_scores": True, "output_logits": True},
    "beams": {"num_beams": 2, "output_scores": True},
    "one token": {"max_new_tokens": 1},
}


@pytest.fixture(params=["llama", "gpt2"])
def pair(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("lengths", [[7], [9, 4, 1]], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_equals_the_reference(pair, mode, lengths):
    pair.check_generate(prompt(*lengths), **MODES[mode])


def test_asking_for_tensors_implies_the_stock_output_class(llama):
    assert isinstance(llama.generate(prompt(7)), GenerateDecoderOnlyOutput)


@pytest.mark.parametrize(
    "options", [{"return_dict_in_generate": False}, {"output_attentions": False, "output_hidden_states": False}]
)
def test_ids_alone_are_compiled_too(llama, options):
    runs = llama.compiled_steps
    assert torch.equal(llama.generate(prompt(7), **options), llama.reference(prompt(7)).sequences)
    assert llama.compiled_steps == runs + 4


def test_no_attention_mask(pair):
    pair.check_generate({"input_ids": prompt(7)["input_ids"]})


def test_options_in_a_generation_config_which_is_left_unchanged(llama):
    config = GenerationConfig(max_new_tokens=5, compile_config=llama.compile_config)
    config.output_attentions = config.output_hidden_states = True
    before, runs = dict(vars(config)), llama.compiled_steps
    assert_same_outputs(llama.ours.generate(**prompt(7), generation_config=config), llama.reference(prompt(7)))
    assert vars(config) == before
    assert llama.compiled_steps == runs + 4


def test_rows_that_finish_early(pair):
    inputs = prompt(7, 5)
    stop = pair.reference(inputs).sequences[0, 8].item()
    out = pair.check_generate(inputs, eos_token_id=stop)
    assert out.sequences[0, -1] == 0 and out.sequences[1, -1] != 0


def test_the_key_axis_has_no_cache_padding_after_a_longer_call(llama):
    llama.generate(prompt(40))
    out = llama.check_generate(prompt(7), ours_only={"cache_implementation": "static"})
    assert [step[0].shape[-1] for step in out.attentions] == [7, 8, 9, 10, 11]


def test_rows_narrow_past_a_sliding_window():
    out = Pair.tiny("mistral").check_generate(prompt(3, 2), max_new_tokens=6)
    assert [step[0].shape[-1] for step in out.attentions] == [3, 4, 5, 5, 5, 5]


def test_selected_layers(llama):
    out = llama.generate(prompt(7), output_attentions=[1], output_hidden_states=0)
    expected = llama.reference(prompt(7))
    for name, index in (("attentions", 1), ("hidden_states", 0)):
        for step, full in zip(out[name], expected[name], strict=True):
            assert [entry is not None for entry in step] == [place == index for place in range(len(full))]
            torch.testing.assert_close(step[index], full[index], rtol=1e-4, atol=1e-4)


def test_chunked_prefill_keeps_every_row(pair):
    out = pair.check_generate(prompt(7, 6), ours_only={"prefill_chunk_size": 3})
    assert out.attentions[0][0].shape[2:] == (7, 7)


def test_decoding_crosses_a_bucket(pair):
    pair.check_generate(prompt(125, 60), max_new_tokens=8)


def test_an_earlier_result_is_unchanged_by_a_later_call(llama):
    first = llama.generate(prompt(7), output_logits=True)
    saved = copy.deepcopy(first)
    llama.generate(prompt(7, seed=1), output_logits=True)
    assert_same_outputs(first, saved, rtol=0, atol=0)
    for layer, saved_layer in zip(first[CACHE].layers, saved[CACHE].layers, strict=True):
        assert torch.equal(layer.keys, saved_layer.keys) and torch.equal(layer.values, saved_layer.values)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_continuing_from_the_returned_cache(family):
    pair = Pair.tiny(family)
    first, expected = pair.check_generate(prompt(7)), pair.reference(prompt(7))
    assert isinstance(first[CACHE], DynamicCache)
    chat = {"input_ids": torch.cat([first.sequences, prompt(3, seed=1)["input_ids"]], dim=1)}
    pair.check_generate(chat, **{CACHE: expected[CACHE]}, ours_only={CACHE: first[CACHE]})


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_cache_that_the_caller_passed_is_filled(llama, kind):
    cache = DynamicCache() if kind == "dynamic" else StaticCache(llama.ours.config, max_cache_len=30)
    out = llama.check_generate(prompt(7), ours_only={CACHE: cache})
    assert out[CACHE] is cache and cache.get_seq_length() == 11
    expected = llama.reference(prompt(7))[CACHE].layers[2].values
    torch.testing.assert_close(cache.layers[2].values[:, :, :11], expected, rtol=1e-4, atol=1e-4)


def test_twenty_mixed_calls_compile_at_most_three_times():
    pair, draw = Pair.tiny(), random.Random(0)
    for call in range(20):
        lengths = [draw.randint(5, 250) for _ in range(1 + call % 4)]
        pair.check_generate(prompt(*lengths, seed=call), max_new_tokens=draw.randint(2, 12))
    assert 1 <= pair.graphs <= 3


def test_disable_compile(llama):
    llama.check_generate(prompt(7), compiled=False, disable_compile=True)


def test_aot_eager_backend():
    Pair.tiny(backend="aot_eager").check_generate(prompt(9, 4))


@pytest.mark.parametrize("settings", [{"backend": "inducter"}, {"mode": "fastest"}])
def test_a_misspelt_compile_setting_is_an_error(llama, settings):
    with pytest.raises(ValueError, match=next(iter(settings.values()))):
        llama.generate(prompt(7), compile_config=CompileConfig(**settings))


class Untraceable(torch.nn.Module):
    def forward(self, states):
        return states * (2 if states.sum() > 0 else 1)


def untraceable_pair():
    pair = Pair.tiny()
    pair.ours.model.layers[1].mlp = pair.stock.model.layers[1].mlp = Untraceable()
    return pair


def test_what_cannot_be_compiled_is_right_with_one_warning_that_says_where():
    pair = untraceable_pair()
    with pytest.warns(FallbackWarning, match=r"forward \(.*test_generate.py:\d+\)") as caught:
        pair.check_generate(prompt(7), compiled=False)
        pair.check_generate(prompt(9, 4), compiled=False)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1


def test_fullgraph_turns_a_fallback_into_an_error():
    with pytest.raises(FallbackError, match="could not trace"):
        untraceable_pair().generate(prompt(7), compile_config=CompileConfig(backend="eager", fullgraph=True))


def test_a_hook_added_after_compiling_takes_effect():
    pair = Pair.tiny()
    pair.check_generate(prompt(7))
    hooks = [
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: -output)
        for model in (pair.ours, pair.stock)
    ]
    pair.check_generate(prompt(7), compiled=False)
    assert [step.compiled for step in pair.steps[-4:]] == [2] * 4
    for hook in hooks:
        hook.remove()
    pair.check_generate(prompt(7))


def test_no_cache(llama):
    llama.check_generate(prompt(7), use_cache=False)
