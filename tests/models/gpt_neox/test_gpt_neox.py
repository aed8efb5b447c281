from tests.models.suite import Decoder


class TestGPTNeoX(Decoder):
    model_type = "gpt_neox"
