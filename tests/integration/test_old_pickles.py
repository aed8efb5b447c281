"""What release 0.1.0 pickled names its private modules. The fixture was made by it, and is never regenerated."""

from pathlib import Path

import torch

from tests.helpers.processes import run_in_new_process

FIXTURE = Path(__file__).parents[1] / "fixtures" / "pickled_0.1.0.pt"


@torch.no_grad()
def load_and_repeat():
    saved = torch.load(FIXTURE, weights_only=False)
    model, ids, earlier = saved["model"], torch.tensor([[3, 4, 5]]), saved["output"]
    assert len(list(model.stream(ids, max_new_tokens=2, eos_token_id=None, disable_compile=True))) == 2
    out = model(ids, **saved["request"])
    torch.testing.assert_close(out.logits, earlier.logits)
    for member in ("attentions", "captured"):
        torch.testing.assert_close(getattr(out.trace, member), getattr(earlier.trace, member))
    assert saved["report"].graphs == 0


def test_a_model_a_request_and_an_output_still_load():
    run_in_new_process(load_and_repeat)
