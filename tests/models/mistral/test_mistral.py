from tests.models.suite import Decoder


class TestMistral(Decoder):
    model_type = "mistral"
