from typing import ClassVar

from tests.models.suite import Decoder


class TestGemma3(Decoder):
    model_type = "gemma3_text"
    settings: ClassVar = {"query_pre_attn_scalar": 6}
