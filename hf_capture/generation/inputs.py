"""The names of a decoder's inputs, which have a prefix when the model also has an encoder."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class InputNames(NamedTuple):
    ids: str
    embeds: str
    mask: str
    positions: str

    @staticmethod
    def of(model: Any) -> "InputNames":
        return _WITH_ENCODER if model.config.is_encoder_decoder else _ALONE

    def shape_in(self, inputs: Mapping[str, Any]) -> tuple[int, int] | None:
        """The batch, and the number of tokens to read."""
        tokens = inputs.get(self.ids) if inputs.get(self.embeds) is None else inputs[self.embeds]
        return None if tokens is None else (tokens.shape[0], tokens.shape[1])


_ALONE = InputNames("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_WITH_ENCODER = InputNames(*(f"decoder_{name}" for name in _ALONE))
