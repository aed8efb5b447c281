import pytest

from hf_capture.runtime import recording
from tests.helpers.reference import Pair
from tests.helpers.tape import TapeRecorder


@pytest.fixture(scope="session")
def llama():
    """Shared, so that its steps are compiled once. A test that changes a model makes its own."""
    return Pair.tiny("llama")


@pytest.fixture(scope="session")
def gpt2():
    return Pair.tiny("gpt2")


@pytest.fixture
def tape(monkeypatch):
    """Sends the CPU down the path of record and replay."""
    recorder = TapeRecorder()
    monkeypatch.setattr(recording, "recorder_for", lambda device: recorder)
    return recorder
