"""The private names in Transformers' `generate` that differ between versions."""

from typing import Any

from transformers import GenerationMixin

from .versions import missing_name

_ENCODING_NAMES = (
    "_prepare_text_encoder_decoder_kwargs_for_generation",
    "_prepare_encoder_decoder_kwargs_for_generation",
)
# The method that runs the encoder before decoding begins.
ENCODING_METHOD = next((name for name in _ENCODING_NAMES if hasattr(GenerationMixin, name)), "")
if not ENCODING_METHOD:
    raise missing_name(f"transformers.GenerationMixin.{_ENCODING_NAMES[0]}")


def dropped_mask_length(config: Any) -> int | None:
    """Later versions drop a mask of all ones, and note its length."""
    return getattr(config, "_mask_length", None)
