"""What makes two harvests the same job, so that one may go on from the other."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor

from ..trace.storage import raw_bytes
from .manifest import Manifest
from .passes import Passes

# These say where a model came from or what a call returns, and not what it computes.
_IDLE_SETTINGS = ("transformers_version", "architectures", "use_cache", "dtype", "compile_config")
_CHUNK = 2**22
_SAMPLES = 256


def commit_of(model: Any, revision: str | None) -> str | None:
    """Later Transformers keep no record of it, but the Hub's cache shows it wherever there is no choice."""
    if (recorded := getattr(model.config, "_commit_hash", None)) or Path(model.name_or_path).exists():
        return recorded
    try:
        config = try_to_load_from_cache(model.name_or_path, "config.json", revision=revision)
    except ValueError:
        return revision
    if not isinstance(config, str):
        return revision
    snapshot = Path(config).parent
    return snapshot.name if revision or len(list(snapshot.parent.iterdir())) == 1 else None


def describe_model(model: Any, revision: str | None) -> dict[str, Any]:
    """The weights are hashed because a name does not show fine-tuning."""
    weights = hashlib.sha256()
    for name, value in sorted(model.state_dict().items()):
        for tensor in _plain_tensors(value):
            checksum = 0
            for chunk in () if tensor.is_meta else tensor.reshape(-1).split(_CHUNK):
                checksum = zlib.crc32(raw_bytes(chunk), checksum)
            weights.update(repr((name, tuple(tensor.shape), checksum)).encode())
    return {
        "name": model.name_or_path,
        "revision": revision,
        "class": type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "weights_fingerprint": weights.hexdigest(),
        "config_fingerprint": settings_fingerprint(model.config),
    }


def settings_fingerprint(config: Any) -> str:
    def working(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        kept = (name for name in value if not str(name).startswith("_") and name not in _IDLE_SETTINGS)
        return {str(name): working(value[name]) for name in kept}

    return hashlib.sha256(json.dumps(working(config.to_diff_dict()), sort_keys=True, default=str).encode()).hexdigest()


def reduce_samples(passes: Passes) -> dict[str, list[float]]:
    """A function cannot be compared with an earlier process's, but what it makes of the trial pass can."""
    samples = {}
    for kept, entry in zip(passes.selection, passes.trial._entries, strict=True):
        if kept.is_reduced:
            values = entry.tensor.double().flatten().nan_to_num(0, 0, 0)
            samples[kept.label] = values[:: 1 + len(values) // _SAMPLES].tolist()
    return samples


def difference(earlier: Manifest, asked: Manifest, tolerance: float) -> str | None:
    """In what the two jobs differ, in words."""
    for field, words in {"class": "model class", "dtype": "dtype"}.items():
        if earlier.model[field] != asked.model[field]:
            return f"another {words}: {earlier.model[field]}, where this is {asked.model[field]}"
    for field, words in {"weights_fingerprint": "weights", "config_fingerprint": "settings"}.items():
        if earlier.model[field] != asked.model[field]:
            revision = f" at {earlier.model['revision']}" if earlier.model["revision"] else ""
            return f"another model: the {words} of {earlier.model['name']!r}{revision} differ from these"
    if earlier.generation != asked.generation:
        return f"other generation settings, with max_new_tokens={(earlier.generation or {}).get('max_new_tokens')}"
    old, new = ({kept.label: kept for kept in one.selection} for one in (earlier, asked))
    if old != new:
        label = next(label for label in old | new if old.get(label) != new.get(label))
        return f"another selection: {label} {'differs' if label in old and label in new else 'is in only one of them'}"
    for label, sample in earlier.reduce_samples.items():
        before, now = torch.tensor(sample), torch.tensor(asked.reduce_samples[label])
        if not (before - now).norm() <= tolerance * before.norm():
            return f"another selection: reduce gives other values for {label}"
    if earlier.input["fingerprint"] != asked.input["fingerprint"]:
        return f"another input, of {earlier.input['texts']:,} texts, which are not these {asked.input['texts']:,}"
    if earlier.input["token_fingerprint"] != asked.input["token_fingerprint"]:
        return "other tokens for this input: the tokenizer, max_length or too_long differs"
    return None


def _plain_tensors(value: Any) -> Iterator[Tensor]:
    """A quantized weight keeps its numbers in tensors inside it."""
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value
