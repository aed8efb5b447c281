import runpy
import sys

import pytest

from tests.helpers.processes import REPOSITORY
from tests.helpers.tiny import tiny_model, tiny_tokenizer


@pytest.fixture
def lines_of(capsys, monkeypatch):
    def run_example(path, *words):
        monkeypatch.setattr(sys, "argv", [path, *map(str, words)])
        runpy.run_path(str(REPOSITORY / path), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run_example


def test_logit_lens(lines_of):
    *_, first, _, _, _, late, output = lines_of("examples/logit_lens.py")
    assert output.split("'")[1] == late.split("'")[1] == " York" and first.split()[2:] != output.split()[1:]


def test_induction_heads(lines_of, tmp_path):
    heads = dict(line.split() for line in lines_of("examples/induction_heads.py", "--plot", tmp_path / "head.png")[1:])
    assert {"5.1", "5.5", "6.9"} < set(heads) and all(float(score) > 0.5 for score in heads.values())
    assert (tmp_path / "head.png").read_bytes().startswith(b"\x89PNG")


def test_expert_routing(lines_of, tmp_path):
    stock, tokenizer = tiny_model("mixtral", num_hidden_layers=1), tiny_tokenizer()
    stock.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rows = [line.split() for line in lines_of("examples/expert_routing.py", "--model", tmp_path, "w5 w6 w7")[1:]]
    ids = tokenizer(" ".join(token.strip("'") for token, _ in rows), return_tensors="pt")["input_ids"]
    chosen = stock(ids, output_router_logits=True).router_logits[0].topk(2).indices.tolist()
    assert len(rows) == 10 and [experts for _, experts in rows] == [f"{first},{second}" for first, second in chosen]


def test_whisper_alignment(lines_of):
    lines = lines_of("examples/whisper_alignment.py")
    times = {line.split("'")[1].strip(): float(line.split()[0]) for line in lines}
    assert 0 < times["you"] < times["much"] < times["welcome"] < 2.6
