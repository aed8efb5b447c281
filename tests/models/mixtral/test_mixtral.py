from tests.models.suite import Decoder


class TestMixtral(Decoder):
    model_type = "mixtral"
