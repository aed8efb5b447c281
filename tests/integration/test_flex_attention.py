import pytest
import torch

from hf_capture import Ablate
from tests.helpers.points import HEAD_POINTS, HookedPair, assert_points_equal
from tests.helpers.tiny import prompt


@pytest.mark.filterwarnings("error::hf_capture.FallbackWarning")
@torch.no_grad()
def test_weights_and_edits_beside_the_flex_kernel():
    def change(point, layer, value):
        return value.index_fill(2, torch.tensor(1), 0) if point == "head_outputs" else value

    pair = HookedPair.of("mistral", attention="flex_attention")
    points = [point for point in HEAD_POINTS if point != "attentions"]
    trace = pair.generate(prompt(7, 4), capture=points, edits=[Ablate("head_outputs", heads=1)]).trace
    assert pair.compiled_steps == 4
    assert_points_equal(trace, pair.by_hooks(trace.token_ids, trace.mask, change)[1], trace.mask, HEAD_POINTS)
