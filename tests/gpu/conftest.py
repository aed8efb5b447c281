"""With a GPU these tests use it, with Inductor and real CUDA graphs. Without one they run on the CPU's stand-in."""

import pytest
import torch

from hf_capture.replay import cuda
from tests.helpers.tape import TapeRecorder


class Counting:
    """Proves that graphs were captured and launched."""

    def __init__(self):
        self.recordings = self.replays = 0

    def around(self, recorder):
        def capture(run):
            graph = recorder.capture(run)
            self.recordings += 1

            def launch():
                self.replays += 1
                graph()

            return launch

        return type("CountingRecorder", (), {"capture": staticmethod(capture)})


# Models are shared between tests, and keep their recorders.
_counting = Counting()


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    real = cuda.recorder_for if torch.cuda.is_available() else lambda device: TapeRecorder()
    monkeypatch.setattr(cuda, "recorder_for", lambda device: real(device) and _counting.around(real(device)))
    _counting.recordings = _counting.replays = 0
    return _counting
