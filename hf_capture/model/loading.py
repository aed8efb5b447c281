"""`CaptureModel`: the ways to get a capturing model."""

import os
from typing import Any, TypeVar

import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..compat.modules import set_class
from .install import install, uninstall
from .mixin import CaptureMixin
from .state import STATE
from .twins import stock_class, twin_of

Model = TypeVar("Model", bound=PreTrainedModel)

# The keywords of `from_pretrained` that say where a checkpoint's config is.
_LOCATING_KEYWORDS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "gguf_file",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


class CaptureModel:
    """Loads Transformers models with capture and compiled decoding.

    Each method returns an instance of the stock class, with the same `state_dict`.

    >>> import torch
    >>> from transformers import LlamaConfig
    >>> config = LlamaConfig(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    >>> model = CaptureModel.from_config(config)
    >>> model(torch.tensor([[1, 2, 3]]), output_attentions=True).attentions[0].shape
    torch.Size([1, 4, 3, 3])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Use CaptureModel.from_pretrained(name), .from_config(config) or .wrap(model).")

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], auto_class: Any = None, **kwargs: Any) -> Any:
        """Load the class that the checkpoint names, or through `auto_class`. Other keywords go to Transformers."""
        if auto_class is None:
            config = kwargs.get("config")
            if not isinstance(config, PreTrainedConfig):
                locating = {key: kwargs[key] for key in _LOCATING_KEYWORDS if key in kwargs}
                config = AutoConfig.from_pretrained(config or name, **locating)
            auto_class = _class_for(config)
        # The stock class loads, because Transformers converts checkpoint keys by class.
        loaded = auto_class.from_pretrained(name, **kwargs)
        cls.wrap(loaded[0] if kwargs.get("output_loading_info") else loaded)
        return loaded

    @classmethod
    def from_config(cls, config: PreTrainedConfig, auto_class: Any = None, **kwargs: Any) -> Any:
        """The same as `from_pretrained`, with fresh weights."""
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(
                f"from_config takes a Transformers config, not {config!r}. For a name, use from_pretrained."
            )
        loader = auto_class or _class_for(config)
        build = loader._from_config if issubclass(loader, PreTrainedModel) else loader.from_config
        return cls.wrap(build(config, **kwargs))

    @staticmethod
    def wrap(model: Model) -> Model:
        """Add capture to a loaded model, in place. Wrapping twice changes nothing."""
        _require_model(model, "wrap")
        if not isinstance(model, CaptureMixin):
            install(model)  # type: ignore[arg-type]
            set_class(model, twin_of(stock_class(model), CaptureMixin, False))
        return model

    @staticmethod
    def unwrap(model: Model) -> Model:
        """Take capture off, in place, and free the model's caches and graphs."""
        _require_model(model, "unwrap")
        if isinstance(model, CaptureMixin):
            if stock_class(model) is type(model):
                raise TypeError(
                    f"{type(model).__name__} inherits from CaptureMixin, so it has no stock class to go back to. "
                    "Load its state_dict into the class that you want."
                )
            uninstall(model)
            for module in model.modules():
                vars(module).pop(STATE, None)
        return model


def _require_model(model: object, verb: str) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"CaptureModel.{verb} takes a Transformers PreTrainedModel, not a {type(model).__name__}. "
            "If that wraps one, as torch.compile and PEFT do, pass the model inside it."
        )


def _class_for(config: PreTrainedConfig) -> Any:
    """The class that the config names. Without one, the first auto class that knows the config."""
    remote = getattr(config, "auto_map", None) or {}
    for name in config.architectures or ():
        for auto_name, target in remote.items():
            if auto_name.startswith("AutoModel") and target.endswith(f".{name}"):
                return getattr(transformers, auto_name)
        if isinstance(named := getattr(transformers, name, None), type) and issubclass(named, PreTrainedModel):
            return named

    if config.is_encoder_decoder:
        tasks = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"]
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        # BERT and its kin have a causal class too, which is seldom the one that is meant.
        tasks = []
    else:
        tasks = ["IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"]
    for task in tasks:
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            return mapping[type(config)]
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.AutoModel
    raise ValueError(
        f"This {type(config).__name__} names no model class that Transformers has. "
        "Pass one as auto_class, such as auto_class=AutoModelForCausalLM."
    )
