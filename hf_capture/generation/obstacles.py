"""Why a model, a cache or a step cannot be compiled. Each reason reads well after "because"."""

from typing import Any

from torch import Tensor

from ..compat import modules
from ..compat.caches import CACHE, is_plain_dynamic, window_of
from ..runtime.nested import is_constant


def model_obstacle(model: Any) -> str | None:
    name = type(model).__name__
    implementation = modules.attention_implementation(model.config.get_text_config(decoder=True))
    quantizer = getattr(model, "hf_quantizer", None)
    if model.config.is_encoder_decoder:
        return f"{name} is an encoder-decoder model, and only decoder-only models are compiled."
    if not modules.declares_static_cache_support(model):
        return f"{name} does not declare that it works over a static cache."
    if implementation not in ("sdpa", "eager"):
        return f"{name} uses {implementation!r} attention. Call model.set_attn_implementation('sdpa')."
    if quantizer is not None and not quantizer.is_compileable:
        return f"the quantized weights of {name} do not support torch.compile."
    if modules.is_compiled_in_place(model):
        return (
            f"you compiled the forward of {name} yourself, so each step goes to yours. `generate` needs no such call."
        )
    if modules.has_global_hooks():
        return "a global module hook is registered, and a compiled step would skip it. Remove the hook."
    for path, module in model.named_modules():
        if path and modules.has_device_hook(module):
            return f"Accelerate moves {path} or its inputs between devices. Load {name} on one device."
        if path and modules.has_user_hooks(module):
            return f"{path} has a forward hook, which a compiled step would skip. Remove the hook."
    return None


def cache_obstacle(model: Any, cache: Any) -> str | None:
    if cache is None:
        return "there is no key-value cache. Leave use_cache on."
    if not is_plain_dynamic(cache):
        kinds = ", ".join(sorted({type(layer).__name__ for layer in getattr(cache, "layers", ())}))
        return f"a {type(cache).__name__} ({kinds}) holds more than keys and values on the model's device."
    length = cache.get_seq_length()
    if not length or any(layer.get_seq_length() != length or layer.keys.ndim != 4 for layer in cache.layers):
        return f"the layers of {type(model).__name__} do not all cache the same tokens."
    depth = model.config.get_text_config(decoder=True).num_hidden_layers
    if len(cache.layers) != depth and any(window_of(layer) for layer in cache.layers):
        return f"{type(model).__name__} shares sliding-window caches between layers."
    return None


def input_obstacle(kwargs: dict[str, Any], length: int) -> str | None:
    """`length` is the number of tokens in the cache."""
    ids = kwargs.get("input_ids")
    if ids is None or ids.shape[1:] != (1,):
        return "a step does not read exactly one token id for each row."
    for name, value in kwargs.items():
        if name == "attention_mask" and value is not None:
            fits = isinstance(value, Tensor) and value.shape == (len(ids), length + 1)
        elif isinstance(value, Tensor):
            fits = value.shape[-2:] in ((len(ids), 1), (1, 1))
        else:
            fits = name == CACHE or all(map(is_constant, value if isinstance(value, tuple) else (value,)))
        if not fits:
            return f"the step's input {name!r} is neither a constant nor one value for each row."
    return None
