import pytest
import torch


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    """Models of one class share their code, and so Dynamo's graphs and its recompile limit."""
    torch.compiler.reset()
