import sys

import pytest

from tests.helpers.processes import run
from utils.gpu_stages import STAGES


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_runs_alone_at_toy_size_and_saves_what_it_prints(stage, tmp_path):
    printed = run(sys.executable, "-m", "utils.gpu_stages", "--toy", "--out", tmp_path, stage).stdout
    saved = (tmp_path / f"{stage}.log").read_text()
    assert printed.startswith(saved) and f"== {stage}: passed" in printed
    assert ("when repeated" if stage == "speed" else "PASSED") in saved


def test_a_stage_that_does_not_exist():
    assert "The stages are" in run(sys.executable, "-m", "utils.gpu_stages", "sped", check=False).stderr
