"""Why a step cannot be compiled, or cannot run over static buffers. Each reason reads well after "because"."""

from typing import Any

from torch import Tensor
from transformers import EncoderDecoderCache, PrefixConstrainedLogitsProcessor
from transformers.utils import ModelOutput

from ..compat import modules
from ..compat.caches import CACHE, is_plain_dynamic, self_attention_part, window_of
from ..runtime.nested import is_constant
from .inputs import InputNames


def compile_obstacle(model: Any) -> str | None:
    name = type(model).__name__
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not quantizer.is_compileable:
        return f"the quantized weights of {name} do not support torch.compile."
    if modules.has_global_hooks():
        return "a global module hook is registered, and a compiled step would skip it. Remove the hook."
    for path, module in model.named_modules():
        if path and modules.has_device_hook(module):
            return f"Accelerate moves {path} or its inputs between devices. Load {name} on one device."
        if path and modules.has_user_hooks(module):
            return f"{path} has a forward hook, which a compiled step would skip. Remove the hook."
    return None


def static_obstacle(model: Any, cache: Any) -> str | None:
    name, config = type(model).__name__, model.config.get_text_config(decoder=True)
    implementation = modules.attention_implementation(config)
    if not modules.declares_static_cache_support(model):
        return f"{name} does not declare that it works over a static cache."
    if implementation not in ("sdpa", "eager"):
        return f"{name} uses {implementation!r} attention. Call model.set_attn_implementation('sdpa')."
    if cache is None:
        return "there is no key-value cache. Leave use_cache on."
    own = self_attention_part(cache)
    if (type(cache) is EncoderDecoderCache) != bool(model.config.is_encoder_decoder) or not is_plain_dynamic(own):
        kinds = ", ".join(sorted({type(layer).__name__ for layer in getattr(own, "layers", ())}))
        return f"a {type(cache).__name__} ({kinds}) holds more than keys and values on the model's device."
    if not _holds_the_same_tokens(own) or (
        own is not cache and not _holds_the_same_tokens(cache.cross_attention_cache)
    ):
        return f"the layers of {name} do not all cache the same tokens."
    if any(window_of(layer) for layer in own.layers) and len(own.layers) != config.num_hidden_layers:
        return f"{name} shares sliding-window caches between layers."
    return None


def input_obstacle(names: InputNames, kwargs: dict[str, Any]) -> str | None:
    ids = kwargs.get(names.ids)
    if ids is None or ids.shape[1:] != (1,):
        return "a step does not read exactly one token id for each row."
    for name, value in kwargs.items():
        if name == names.mask and value is not None:
            fits = isinstance(value, Tensor) and value.shape == (len(ids), kwargs[CACHE].get_seq_length() + 1)
        elif name == "encoder_outputs":
            tensors = (
                [key for key, item in value.items() if isinstance(item, Tensor)]
                if isinstance(value, ModelOutput)
                else []
            )
            fits = tensors == ["last_hidden_state"]
        elif isinstance(value, Tensor):
            fits = value.ndim == 2 if name == "attention_mask" else value.shape[-2:] in ((len(ids), 1), (1, 1))
        else:
            fits = name == CACHE or all(map(is_constant, value if isinstance(value, tuple) else (value,)))
        if not fits:
            return f"the step's input {name!r} is neither a constant nor one value for each row."
    return None


def calls_back(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a decoding loop with these keywords runs code other than Transformers' between its steps."""
    given = [*kwargs.get("logits_processor", ()), *kwargs.get("stopping_criteria", ())]
    return (
        kwargs.get("streamer") is not None
        or modules.has_user_hooks(model)
        or any(isinstance(one, PrefixConstrainedLogitsProcessor) for one in given)
        or not all(type(one).__module__.startswith("transformers.") for one in given)
    )


def _holds_the_same_tokens(cache: Any) -> bool:
    length = cache.get_seq_length()
    return bool(length) and all(layer.get_seq_length() == length and layer.keys.ndim == 4 for layer in cache.layers)
