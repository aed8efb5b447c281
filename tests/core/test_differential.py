"""A minute of the differential tester. `make fuzz` runs more."""

import pytest
import torch

from hf_capture.testing.draws import Draw, shrunk
from utils.fuzz import DRAWS_PER_MODEL, FAMILIES, run_draws
from utils.fuzz import tester_for as make_tester


@pytest.mark.parametrize("model", range(len(FAMILIES)), ids=list(FAMILIES))
def test_draws_equal_stock_or_are_refused_clearly(model):
    first = model * DRAWS_PER_MODEL
    outcomes = run_draws(range(first, first + 8))
    assert not outcomes["FAILED"] and outcomes["equal"] >= 3


def test_a_wrong_result_is_found_and_shrunk():
    tester, _ = make_tester(0, 0)
    with torch.no_grad():
        next(one for name, one in tester._ours.named_parameters() if "layers.1.mlp" in name).mul_(1.1)

    def fails(case):
        try:
            tester.check(case)
        except AssertionError:
            return True
        return False

    case = Draw(lengths=(8, 3), mode="beams", tokens="last", reduce="sum")
    assert fails(case) and shrunk(case, fails) == Draw()
