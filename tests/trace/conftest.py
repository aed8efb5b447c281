import pytest
import torch

from hf_capture import CaptureModel, Select
from tests.helpers.tiny import prompt, tiny_model, tiny_tokenizer

HOSTILE = ("<script>window.hacked=1</script>", "$x$", r"$\frac{$", "</script><!--", "__DATA__", "&amp;\"'")


@pytest.fixture(scope="session")
def model():
    return CaptureModel.wrap(tiny_model())


@pytest.fixture(scope="session")
def trace(model):
    asking = {"output_attentions": Select(layers=[0, 2], heads=[3, 1]), "capture": {"model.norm": True, "keys": 1}}
    asking["output_hidden_states"] = Select(tokens="last", dtype=torch.bfloat16)
    return model.generate(**prompt(6, 3), **asking, max_new_tokens=3, disable_compile=True).trace


@pytest.fixture(scope="session")
def hostile(model):
    """Its tokens look like markup and formulas."""
    with torch.no_grad():
        out = model(torch.arange(3, 3 + len(HOSTILE))[None], output_attentions=True)
    return out.trace.with_tokens(tiny_tokenizer(*HOSTILE))
