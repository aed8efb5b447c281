"""What a name or a folder holds: its config, its model's class and its tokenizer. It may be an adapter's."""

from typing import Any, NamedTuple

import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file, is_peft_available

from ..compat.adapted import adapter_settings

# Under this name, a model keeps the name and the revision of the adapter that it was loaded from.
ADAPTER_PLACE = "_capture_adapter_place"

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
# An adapter for one of these brings a head that its base checkpoint does not name.
_ADAPTER_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class Checkpoint(NamedTuple):
    config: PreTrainedConfig
    # If it is an adapter, the config above is its base model's, and these are its own settings.
    adapter: dict[str, Any] | None = None

    @staticmethod
    def at(name: Any, **keywords: Any) -> "Checkpoint":
        """`keywords` are those of `from_pretrained`."""
        if isinstance(config := keywords.get("config"), PreTrainedConfig):
            return Checkpoint(config, adapter_settings(name, keywords) if name else None)
        locating = {key: keywords[key] for key in _LOCATING_KEYWORDS if key in keywords}
        try:
            return Checkpoint(AutoConfig.from_pretrained(config or name, **locating))
        except (OSError, ValueError):
            if config or (adapter := adapter_settings(name, keywords)) is None:
                raise
        if not is_peft_available():
            raise ImportError(f"{name} is an adapter, and loading it needs PEFT. Run pip install peft.")
        if not (base := adapter.get("base_model_name_or_path")):
            raise ValueError(
                f"The adapter {name} does not name its base model. "
                "Load that model, and pass peft.PeftModel.from_pretrained(model, adapter) to CaptureModel.wrap."
            )
        # The revision is the adapter's.
        return Checkpoint(AutoConfig.from_pretrained(base, **locating | {"revision": "main"}), adapter)

    def model_class(self) -> Any:
        task = _ADAPTER_TASKS.get((self.adapter or {}).get("task_type") or "")
        return class_for(self.config) if task is None else getattr(transformers, task)


def adapters_tokenizer(model: Any) -> Any:
    """An adapter may come with added tokens or a chat template of its own."""
    name, revision = vars(model).get(ADAPTER_PLACE) or (None, None)
    try:
        has_one = name is not None and cached_file(name, "tokenizer_config.json", revision=revision) is not None
    except OSError:
        return None
    return transformers.AutoTokenizer.from_pretrained(name, revision=revision or "main") if has_one else None


def class_for(config: PreTrainedConfig) -> Any:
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
