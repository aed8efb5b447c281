import pytest
import torch

from hf_capture.runtime import recording


class CountingRecorder:
    """The real recorder, with proof that its graphs were replayed."""

    def __init__(self, recorder):
        self.recorder, self.warm_up = recorder, recorder.warm_up
        self.recordings = self.replays = 0

    def record(self, run):
        recorded = self.recorder.record(run)
        self.recordings += 1

        def replay():
            self.replays += 1
            recorded.replay()

        return recording.Recording(replay, recorded.outputs)


@pytest.fixture
def recorder(monkeypatch):
    counting = CountingRecorder(recording.recorder_for(torch.device("cuda", 0)))
    monkeypatch.setattr(recording, "recorder_for", lambda device: counting if device.type == "cuda" else None)
    return counting
