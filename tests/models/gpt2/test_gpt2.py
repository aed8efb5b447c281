from typing import ClassVar

from tests.models.suite import Decoder


class TestGPT2(Decoder):
    model_type = "gpt2"
    settings: ClassVar = {"scale_attn_by_inverse_layer_idx": True}
