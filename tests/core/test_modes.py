"""The modes of `generate` beyond greedy search and sampling."""

import pytest
import torch
from transformers import LogitsProcessor, StoppingCriteria

from hf_capture import CaptureModel, FallbackWarning, Select
from hf_capture.compat.caches import CACHE
from hf_capture.testing.comparing import assert_same_outputs
from tests.helpers.reference import EVERYTHING, Pair
from tests.helpers.tiny import prompt, tiny_model, tiny_tokenizer


class Favouring(LogitsProcessor):
    def __call__(self, ids, scores):
        return scores + torch.arange(scores.shape[1]) % 7


class FirstRowStops(StoppingCriteria):
    def __call__(self, ids, scores, **kwargs):
        return (torch.arange(len(ids)) == 0) & (ids.shape[1] == 11)


def test_logits_processors(llama):
    llama.check_generate(prompt(9, 4), logits_processor=[Favouring()], repetition_penalty=1.5, output_scores=True)


def test_a_processor_that_calls_the_model_itself(llama):
    llama.check_generate(prompt(7), guidance_scale=2.0)


def test_a_criterion_that_stops_one_row(llama):
    out = llama.check_generate(prompt(9, 4), stopping_criteria=[FirstRowStops()])
    assert out.trace.mask[:, 9:].tolist() == [[True, False, False, False], [True] * 4]


def test_stop_strings(llama):
    tokenizer = tiny_tokenizer("abcdef")  # Stop strings find the ends of words with this one.
    stop = tokenizer.decode(llama.reference(prompt(7)).sequences[0, 9])
    out = llama.check_generate(prompt(7), stop_strings=[stop], tokenizer=tokenizer)
    assert out.sequences.shape[1] == 10 and out.trace.tokens() == [
        tokenizer.convert_ids_to_tokens(out.sequences[0, :-1])
    ]


def test_inputs_embeds(llama):
    inputs = prompt(9, 4)
    llama.check_generate({"inputs_embeds": llama.stock.get_input_embeddings()(inputs.pop("input_ids")), **inputs})


def test_beams_reorder_the_cache_in_place_and_return_it(llama):
    options = {"num_beams": 3, "num_return_sequences": 2}
    out = llama.check_generate(prompt(9, 9), **options)
    assert llama.steps[-1].is_replayed
    expected = llama.reference(prompt(9, 9), **options)[CACHE]
    torch.testing.assert_close(out[CACHE].layers[1].keys, expected.layers[1].keys, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("drafts", ["prompt lookup", "stock assistant", "capturing assistant"])
def test_drafts_are_compiled_and_rejected_tokens_are_dropped(llama, drafts):
    inputs = {"input_ids": prompt(4)["input_ids"].repeat(1, 3)}
    options = {"prompt_lookup_num_tokens": 3}
    if drafts != "prompt lookup":
        # Close to the main model, so that some of its tokens are accepted and some are not.
        assistant = tiny_model()
        assistant.model.layers[2].mlp.down_proj.weight.data *= 0.3
        assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
        options = {"assistant_model": CaptureModel.wrap(assistant) if drafts == "capturing assistant" else assistant}
    runs = llama.compiled_steps
    out = llama.generate(inputs, max_new_tokens=12, **options)
    assert_same_outputs(out, llama.reference(inputs, max_new_tokens=12))
    assert llama.compiled_steps > runs


def test_router_logits_for_every_token():
    pair, inputs = Pair.tiny("mixtral"), prompt(9, 4)
    out = pair.generate(inputs, output_router_logits=True)
    trace = out.trace
    positions = (trace.mask.cumsum(1) - 1).clamp(min=0)
    expected = pair.stock(trace.token_ids, trace.mask.long(), positions, output_router_logits=True).router_logits
    for layer, logits in enumerate(expected):
        torch.testing.assert_close(
            trace.router_logits[layer], logits.view(2, 13, 4) * trace.mask[..., None], rtol=1e-4, atol=1e-4
        )
    assert [step[0].shape for step in out.router_logits] == [(18, 4)] + [(2, 4)] * 4 and pair.compiled_steps == 4
    last = pair.ours(
        trace.token_ids, trace.mask.long(), positions, output_router_logits=Select(layers=1, tokens="last")
    )
    torch.testing.assert_close(last.trace.router_logits[1], trace.router_logits[1][:, -1:], rtol=1e-4, atol=1e-4)


def test_router_logits_of_a_model_without_experts(llama):
    with pytest.raises(ValueError, match="has no router_logits"):
        llama.generate(prompt(7), output_router_logits=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_half_precision_is_as_close_to_float32_as_stocks(dtype, backend):
    pair, inputs = Pair.tiny(backend=backend, num_hidden_layers=2, initializer_range=0.15), prompt(7)
    exact = tiny_model(attention="eager", num_hidden_layers=2, initializer_range=0.15).to(dtype).float()
    pair.ours.to(dtype)
    trace = pair.generate(inputs, max_new_tokens=12).trace
    with torch.no_grad():
        truth, stock = exact(trace.token_ids, **EVERYTHING), pair.stock.to(dtype)(trace.token_ids, **EVERYTHING)
    for member in ("attentions", "hidden_states"):
        ours = torch.stack(list(getattr(trace, member).values()))
        errors = [(values - torch.stack(truth[member])).abs().mean() for values in (ours, torch.stack(stock[member]))]
        assert ours.dtype == dtype and errors[0] < 1.5 * errors[1]
    assert pair.compiled_steps == 11


def test_a_loop_of_the_users_own(llama):
    def one_pass(model, input_ids, generation_config, **kwargs):
        return model(input_ids, output_attentions=generation_config.output_attentions)

    with pytest.warns(FallbackWarning, match="custom_generate brings its own decoding loop"):
        assert len(Pair.tiny().generate(prompt(7), custom_generate=one_pass).attentions) == 3
    with pytest.raises(ValueError, match="takes only True"):
        llama.generate(prompt(7), custom_generate=one_pass, output_attentions=[1])
