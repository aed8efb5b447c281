import torch

from hf_capture import Select
from tests.helpers.reference import Pair
from tests.helpers.tiny import prompt
from tests.models.suite import CLOSE, Decoder
from utils.tiny_models import tiny_config

IMAGE, PATCHES = 96, 4


class TestLlava(Decoder):
    model_type = "llava"
    auto_class = "AutoModelForImageTextToText"

    @classmethod
    def config(cls):
        vision = tiny_config("clip_vision_model", image_size=16, patch_size=8, num_hidden_layers=3)
        return tiny_config("llava", vision_config=vision, image_token_index=IMAGE)

    def inputs(self, *lengths):
        inputs = prompt(*(length + PATCHES for length in lengths))
        inputs["input_ids"].clamp_(max=IMAGE - 1)[:, -PATCHES - 1 : -1] = IMAGE
        pixels = torch.randn(len(lengths), 3, 16, 16, generator=torch.Generator().manual_seed(0))
        return {**inputs, "pixel_values": pixels}

    def test_each_sub_model_can_be_called_alone(self):
        for name, inputs in (
            ("vision_tower", {"pixel_values": self.inputs(3)["pixel_values"]}),
            ("language_model", prompt(9, 4)),
        ):
            Pair(getattr(self.pair.ours.model, name), getattr(self.pair.stock.model, name)).check_forward(inputs)

    def test_a_selection_does_not_reach_the_features_that_the_tower_gives(self):
        inputs, path = self.inputs(5), "model.multi_modal_projector"
        asking = {"output_hidden_states": Select(layers=0, reduce=torch.zeros_like), "capture": {path: True}}
        out, expected = self.pair.ours(**inputs, **asking), self.pair.stock(**inputs)
        torch.testing.assert_close(out.logits, expected.logits, **CLOSE)
        torch.testing.assert_close(
            out.trace.captured[path].flatten(), torch.cat([*expected.image_hidden_states]).flatten(), **CLOSE
        )
