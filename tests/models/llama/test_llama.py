from typing import ClassVar

from tests.models.suite import Decoder


class TestLlama(Decoder):
    model_type = "llama"
    settings: ClassVar = {"num_key_value_heads": 2}
