"""What hf_capture knows of PEFT, which it never imports."""

import json
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

# What PEFT's wrapper puts before a path: with layers inside the model, and with virtual tokens.
PREFIXES = ("base_model.model.", "base_model.")
_FINDING_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def is_peft_wrapper(model: object) -> bool:
    is_pefts = any(base.__module__.startswith("peft.") for base in type(model).__mro__)
    return is_pefts and isinstance(model, nn.Module) and hasattr(model, "peft_config")


def model_inside(model: Any) -> Any:
    """The Transformers model that PEFT has wrapped, or the model itself."""
    if not is_peft_wrapper(model):
        return model
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def without_prefix(model: nn.Module, path: str) -> str:
    """A path from PEFT's wrapper, as one from the model inside it."""
    if "base_model" in vars(model)["_modules"]:
        return path
    return path.removeprefix(PREFIXES[0] if "peft_config" in vars(model) else PREFIXES[1])


def work_of_wrapper(model: Any) -> str | None:
    """What an adapter does in PEFT's own `forward` and `generate`, which a call of the model inside would miss."""
    configs = getattr(model, "peft_config", None) or {}
    active = getattr(model, "active_adapters", None) if is_peft_wrapper(model) else None
    for name, config in configs.items():
        if isinstance(active, list) and name not in active:
            continue
        if config.is_prompt_learning:
            return f"The adapter {name!r} adds virtual tokens"
        if getattr(config, "alora_invocation_tokens", None):
            return f"The adapter {name!r} searches the prompt for its invocation"
        if config.peft_type in ("XLORA", "POLY"):
            return f"The adapter {name!r} mixes its parts anew for each input"
    return None


def has_loaded_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def adapter_settings(name: Any, keywords: dict[str, Any]) -> dict[str, Any] | None:
    """The config of the adapter that has this name or folder, if there is one."""
    finding = {key: keywords[key] for key in _FINDING_KEYWORDS if keywords.get(key) is not None}
    try:
        file = find_adapter_config_file(str(name), **finding | (keywords.get("adapter_kwargs") or {}))
    except (OSError, ValueError):
        return None
    return None if file is None else json.loads(Path(file).read_text(encoding="utf-8"))
