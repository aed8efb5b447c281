"""Why a step cannot be compiled, or cannot run over static buffers. Each reason reads well after "because"."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import DynamicLayer, EncoderDecoderCache, PrefixConstrainedLogitsProcessor
from transformers.utils import ModelOutput

from ..compat import modules
from ..compat.caches import (
    CACHE,
    carried_states,
    has_keys,
    held_length,
    is_plain_dynamic,
    self_attention_part,
    window_of,
)
from ..compat.placement import stays_in_place
from ..compat.sharding import tensor_parallel_size
from ..points.blocks import Block
from ..points.model import Model
from ..points.paths import module_at
from ..replay.nested import is_constant
from .blocks import MASK_NAMES, Habits
from .inputs import InputNames


class Survey(NamedTuple):
    """What the caller has done to a model's modules."""

    compile_obstacle: str | None
    blocks: dict[nn.Module, Block]
    uncompiled: set[nn.Module]
    # The modules with hooks, by path, and the paths of those that lie outside the blocks.
    with_hooks: dict[str, nn.Module]
    hooked: tuple[str, ...]
    # Why steps have to run over the model's own cache.
    own_cache: str | None
    offloaded: list[nn.Module]

    @property
    def has_hooks(self) -> bool:
        return bool(self.with_hooks)

    def hook_obstacle(self, habits: dict[nn.Module, Habits]) -> str | None:
        for path, module in self.with_hooks.items():
            if module in habits and not habits[module].is_plain:
                return _would_see_padding(path)
        return self.own_cache


def survey(model: Model) -> Survey:
    table = model._capture_table
    blocks = {module_at(model, path): block for path, block in table.blocks.items()}
    uncompiled = {module for module in blocks if not modules.call_is_forward(module)}
    offloaded = [module for module in blocks if not all(map(stays_in_place, module.modules()))]
    uncompiled.update(offloaded)
    with_hooks, hooked, obstacle = {}, [], _compile_obstacle(model)
    own_cache = "the model is split between processes." if tensor_parallel_size(model) > 1 else None
    for path, module in model.named_modules():
        if not path:
            continue
        if modules.has_device_hook(module):
            own_cache = f"Accelerate moves {path} or its inputs between devices."
        is_compiled = modules.is_compiled_in_place(module) or modules.is_compiled_wrapper(module)
        if not is_compiled and not modules.has_user_hooks(module):
            continue
        path = modules.plain_path(f".{path}")[1:]
        outer = next((one for one, block in blocks.items() if path.startswith(f"{block.path}.")), None)
        if is_compiled and outer is None and module not in blocks:
            own_cache = f"you have compiled {path} yourself. Leave it uncompiled: generate compiles its own step."
        if modules.has_user_hooks(module):
            with_hooks[path] = module
            if outer is None and module not in blocks:
                hooked.append(path)
            if modules.has_hooks_with_keywords(module) or (module not in blocks and _sees_keys(model, path, blocks)):
                own_cache = _would_see_padding(path)
    # Dynamo would skip a hook, in every block that holds its module.
    hooks = set(with_hooks.values())
    uncompiled |= {block for block in blocks if hooks and not (hooks - {block}).isdisjoint(block.modules())}
    return Survey(obstacle, blocks, uncompiled, with_hooks, tuple(hooked), own_cache, offloaded)


def weights_keyword(model: Model, tokens: int) -> dict[str, bool]:
    """A model that passes its weights up by hand is always asked for them, so that the request changes no graph."""
    table = model._capture_table
    is_by_hand = not any(named.name == "attentions" and named.layout.numbers for named in table.named.values())
    takes_it = any("output_attentions" in block.parameters for block in table.blocks.values())
    has_weights = modules.attention_implementation(model.config) in ("eager", "sdpa")
    return {"output_attentions": True} if tokens == 1 and is_by_hand and takes_it and has_weights else {}


def _compile_obstacle(model: Model) -> str | None:
    name = type(model).__name__
    if any(modules.global_hook_tables()):
        return "a global module hook is registered, and a compiled step would skip it. Remove the hook."
    if not model._capture_table.blocks:
        return f"{name} has no list of blocks to compile."
    return None


def _sees_keys(model: Model, path: str, blocks: dict[nn.Module, Block]) -> bool:
    """Whether the module may take or give something with an axis of keys: a mask, a cache, scores or their bias."""

    def attends(module: nn.Module) -> bool:
        names = modules.named_parameters_of(type(module).forward)
        return any(word in name for name in names for word in ("mask", "cache", "past"))

    module = module_at(model, path)
    if attends(module) or any(one in blocks for one in module.modules()):
        return True
    parent = module_at(model, path.rpartition(".")[0]) if "." in path else model
    is_in_attention = parent not in blocks and attends(parent) and not any(one in blocks for one in parent.modules())
    return is_in_attention and (isinstance(module, nn.Embedding) or next(module.parameters(), None) is None)


def _would_see_padding(path: str) -> str:
    return f"the hook on {path} could see the padding of a static cache. Use capture= or an edit in its place."


def static_obstacle(model: Model, cache: Any, found: Survey, habits: dict[nn.Module, Habits]) -> str | None:
    name, config = type(model).__name__, model.config.get_text_config(decoder=True)
    implementation = modules.attention_implementation(config)
    if implementation not in ("sdpa", "eager"):
        return f"{name} uses {implementation!r} attention. Call model.set_attn_implementation('sdpa')."
    if cache is None:
        return "there is no key-value cache. Leave use_cache on."
    own = self_attention_part(cache)
    if (type(cache) is EncoderDecoderCache) != bool(model.config.is_encoder_decoder) or not is_plain_dynamic(own):
        kinds = ", ".join(sorted({type(layer).__name__ for layer in getattr(own, "layers", ())}))
        return f"a {type(cache).__name__} ({kinds}) holds more than keys, values and recurrent state, or is offloaded."
    if not _holds_the_same_tokens(own) or (
        own is not cache and not _holds_the_same_tokens(cache.cross_attention_cache)
    ):
        return f"the layers of {name} do not all cache the same tokens."
    recurrent = [layer for layer in own.layers if carried_states(layer)]
    if modules.declares_state(model) and not recurrent:
        return f"{name} keeps its recurrent state outside the cache."
    if any(layer.record_past for layer in recurrent):
        return "the cache keeps its earlier recurrent states, so that steps can be taken back."
    filled = [layer for layer in own.layers if has_keys(layer) or carried_states(layer)]
    if any(window_of(layer) for layer in own.layers) and len(filled) != config.num_hidden_layers:
        return f"{name} shares sliding-window caches between layers."
    masking = {
        habits[module].cache_layer
        for module, block in found.blocks.items()
        if module in habits and set(MASK_NAMES) & set(block.parameters)
    }
    if any(window_of(layer) and index not in masking for index, layer in enumerate(own.layers)):
        return f"a sliding-window layer of {name} has no block of its own with a mask."
    return None


def input_obstacle(names: InputNames, kwargs: dict[str, Any]) -> str | None:
    ids = kwargs.get(names.ids)
    if ids is None or ids.shape[1:] != (1,):
        return "a step does not read exactly one token id for each row."
    for name, value in kwargs.items():
        if name == names.mask and value is not None:
            fits = isinstance(value, Tensor) and value.shape == (len(ids), held_length(kwargs[CACHE]) + 1)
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


def calls_back(model: Model, kwargs: dict[str, Any]) -> bool:
    """Whether a decoding loop with these keywords runs code other than Transformers' between its steps."""
    given = [*kwargs.get("logits_processor", ()), *kwargs.get("stopping_criteria", ())]
    return (
        kwargs.get("streamer") is not None
        or modules.has_user_hooks(model)
        or any(isinstance(one, PrefixConstrainedLogitsProcessor) for one in given)
        or not all(type(one).__module__.startswith("transformers.") for one in given)
    )


def _holds_the_same_tokens(cache: Any) -> bool:
    length = held_length(cache)
    keyed: list[Any] = [layer for layer in cache.layers if isinstance(layer, DynamicLayer)]
    return bool(length) and all(layer.get_seq_length() == length and layer.keys.ndim == 4 for layer in keyed)
