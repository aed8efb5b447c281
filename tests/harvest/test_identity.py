"""A folder goes on only with the job that began it."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from hf_capture import Ablate, Select, Steer, open_harvest
from hf_capture.cli import main
from tests.helpers.harvests import (
    assert_close,
    assert_same_harvests,
    chat_tokenizer,
    ending_model,
    sampled_harvest,
    some_chats,
    some_texts,
    tiny_harvest,
)
from tests.helpers.processes import REPOSITORY
from tests.helpers.tiny import tiny_model, tiny_tokenizer

TEXTS = some_texts(3)
VECTOR = torch.linspace(-1, 1, 32)
# Left by the first release, with one shard of three. Never regenerate it.
UNFINISHED = REPOSITORY / "tests" / "fixtures" / "harvest_v1_unfinished"


@pytest.mark.parametrize("generating", [{}, {"max_new_tokens": 2, "disable_compile": True}])
def test_a_model_is_known_by_what_it_computes(generating, tmp_path, monkeypatch):
    model = tiny_model()
    monkeypatch.setattr(torch.nn.Module, "state_dict", lambda *_, **__: pytest.fail("state_dict() was called"))
    tiny_harvest(TEXTS, tmp_path, model, **generating)
    with (
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 1.1),
        pytest.raises(ValueError, match="a trial text gives other values"),
    ):
        tiny_harvest(TEXTS, tmp_path, model, **generating)
    assert len(tiny_harvest(TEXTS, tmp_path, model, **generating)) == 3


@pytest.mark.parametrize(("dtype", "alpha"), [(torch.float32, 8), (torch.bfloat16, 0.01)])
def test_an_adapter_that_is_switched_off(dtype, alpha, tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=alpha)
    model = peft.get_peft_model(tiny_model().to(dtype), config)
    tiny_harvest(TEXTS, tmp_path, model.get_base_model())
    with model.disable_adapter(), pytest.raises(ValueError, match="another model"):
        tiny_harvest(TEXTS, tmp_path, model.get_base_model())
    assert len(tiny_harvest(TEXTS, tmp_path, model.get_base_model())) == 3


def steering(vector=VECTOR, **options):
    return [Steer("model.layers.0", vector, **options)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "other generation settings.*seed=0"),
        ({"temperature": 0.5}, "other generation settings.*temperature=1.5"),
        ({"num_return_sequences": 2}, "other generation settings"),
        ({"edits": None}, "other edits: Steer"),
        ({"edits": steering(tokens="prompt")}, "other edits"),
        ({"edits": steering(strength=1.01)}, "other edits"),
        ({"edits": steering(VECTOR.flip(0))}, "other edits"),
        ({"keep": None}, "other kept columns"),
        ({"pool": "mean"}, "another selection.*pool=None"),
        ({"turns": "assistant"}, "another selection"),
        ({"skip_bos": True}, "another selection"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "other tokens"),
    ],
)
def test_another_sampling_job_is_refused(change, message, tmp_path):
    first = sampled_harvest(tmp_path, 1, edits=steering())
    with pytest.raises(ValueError, match=message):
        sampled_harvest(tmp_path, 1, **{"edits": steering()} | change)
    assert sampled_harvest(tmp_path, 1, edits=steering(VECTOR.clone())).manifest == first.manifest


def test_other_labels_are_refused(tmp_path):
    job = {"column": "messages", "keep": "label", "tokenizer": chat_tokenizer()}
    tiny_harvest(some_chats(2), tmp_path, **job)
    with pytest.raises(ValueError, match="other values in them: label"):
        tiny_harvest([one | {"label": 5} for one in some_chats(2)], tmp_path, **job)


def test_the_command_edits_packs_and_pools(tmp_path):
    for part in (ending_model(), chat_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    save_file({"any name": VECTOR}, tmp_path / "vector")
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    flags = "--hidden-states 2 --ablate model.layers.1.mlp --pack 8 --skip-bos --pool max --max-inputs 2 --steer"
    words = ["harvest", tmp_path / "model", tmp_path / "a.txt", "--out", tmp_path / "a", *flags.split()]
    assert main(list(map(str, [*words, "model.layers.0", tmp_path / "vector", "-2"]))) == 0
    job = {"edits": [*steering(strength=-2), Ablate("model.layers.1.mlp")], "pack": 8, "skip_bos": True, "pool": "max"}
    with pytest.warns(UserWarning, match="do not fill"):
        expected = tiny_harvest(TEXTS[:2], tmp_path / "b", tokenizer=chat_tokenizer(), **job)
    assert_same_harvests(open_harvest(tmp_path / "a"), expected)


@pytest.mark.filterwarnings("ignore:This harvest began in format version 1")
@torch.no_grad()
def test_an_unfinished_harvest_of_format_version_1_resumes(tmp_path):
    model, folder = AutoModelForCausalLM.from_pretrained(UNFINISHED / "model"), tmp_path / "harvest"
    shutil.copytree(UNFINISHED / "harvest", folder)
    job = {"tokenizer": tiny_tokenizer(), "max_new_tokens": 3, "disable_compile": True, "shard_size": 900}

    def resumed(factor=2, **changes):
        select = Select(layers=1, reduce=lambda states: states * factor)
        return tiny_harvest(some_texts(6, 6), folder, model, output_hidden_states=select, **job | changes)

    for change in ({"factor": 3}, {"temperature": 0.5}, {"pool": "mean"}, {"edits": [Ablate("model.norm")]}):
        with pytest.raises(ValueError, match="holds a harvest of"):
            resumed(**change)
    with (
        model.model.layers[0].mlp.register_forward_hook(lambda *given: given[2] * 2),
        pytest.raises(ValueError, match="another model"),
    ):
        resumed()
    rows, first = resumed(), "shard-00000.safetensors"
    assert (
        rows.manifest["format_version"] == 1
        and (folder / first).read_bytes() == (UNFINISHED / "harvest" / first).read_bytes()
    )
    # As the first release finished it.
    assert [row.token_ids.tolist() for row in rows[2:]] == [
        [30, 67, 20, 39, 20],
        [82, 5],
        [71, 93, 80, 39, 77],
        [42, 15, 57, 6],
    ]
    for row in open_harvest(folder):
        assert_close(
            row.hidden_states[1], 2 * model(row.token_ids[None], output_hidden_states=True).hidden_states[1][0]
        )
    with pytest.raises(AttributeError, match="version 1, which did not store sequence"):
        rows[0].sequence  # noqa: B018
