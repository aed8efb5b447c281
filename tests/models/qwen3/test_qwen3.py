from tests.models.suite import Decoder


class TestQwen3(Decoder):
    model_type = "qwen3"
