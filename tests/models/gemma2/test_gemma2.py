from typing import ClassVar

from tests.models.suite import Decoder, WithInductor


class TestGemma2(WithInductor, Decoder):
    model_type = "gemma2"
    # A cap low enough to change the weights.
    settings: ClassVar = {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 8}
