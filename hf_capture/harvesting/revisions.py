"""Which commit of a checkpoint a model is, and so which tokenizer is its own."""

import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from transformers import AutoTokenizer

from ..model.checkpoints import ADAPTER_PLACE, adapters_tokenizer

_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf")


def commits_of(model: Any, revision: str | None) -> list[str]:
    """Those that it may be. Later Transformers keep no record, but the Hub's cache shows which were ever loaded."""
    name = model.name_or_path
    if recorded := getattr(model.config, "_commit_hash", None):
        return [recorded]
    if not name or Path(name).exists():
        return []
    if ADAPTER_PLACE in vars(model):
        # The caller's is the adapter's.
        revision = "main"
    if revision is not None:
        try:
            config = try_to_load_from_cache(name, "config.json", revision=revision)
        except ValueError:
            return [revision]
        return [Path(config).parent.name if isinstance(config, str) else revision]
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*")
    return sorted(one.name for one in snapshots if any(any(one.glob(pattern)) for pattern in _WEIGHTS))


def tokenizer_of(model: Any, commits: list[str]) -> Any:
    if (own := adapters_tokenizer(model)) is not None:
        return own
    name, remedy = model.name_or_path, "Pass one as tokenizer=."
    if not name:
        raise ValueError(f"This model has no name under which to find a tokenizer. {remedy}")
    try:
        first, *others = (AutoTokenizer.from_pretrained(name, revision=commit) for commit in commits or ["main"])
    except (OSError, ValueError) as error:
        raise ValueError(f"No tokenizer loads from {name!r}. {remedy}") from error
    if any(_workings(other) != _workings(first) for other in others):
        raise ValueError(
            f"This model may be any of {len(commits)} revisions of {name!r}, and their tokenizers differ. "
            "Say which with revision=, or pass tokenizer=."
        )
    if not commits and not Path(name).exists():
        warnings.warn(
            f"This model's revision is not known, so the tokenizer is the latest of {name!r}. "
            "If the model is another, pass revision= or tokenizer=.",
            stacklevel=2,
        )
    return first


def _workings(tokenizer: Any) -> tuple[Any, ...]:
    core = getattr(tokenizer, "backend_tokenizer", None)
    return (
        tokenizer.get_vocab() if core is None else core.to_str(),
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
    )
