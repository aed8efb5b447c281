from tests.models.suite import Decoder, WithInductor


class TestGptOss(WithInductor, Decoder):
    model_type = "gpt_oss"
