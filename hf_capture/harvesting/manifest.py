"""A harvest's `manifest.json`, which docs/harvest-format.md describes."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from ..trace.storage import write_atomically
from .layout import Kept

FORMAT = "hf_capture.harvest"
VERSION = 1
NAME = "manifest.json"


@dataclasses.dataclass
class Manifest:
    id: str
    finished: bool
    model: dict[str, Any]
    selection: list[Kept]
    reduce_samples: dict[str, list[float]]
    generation: dict[str, Any] | None
    input: dict[str, Any]
    shard_size: int
    shard_starts: list[int]

    @property
    def shard_count(self) -> int:
        return len(self.shard_starts)

    def texts_of(self, shard: int) -> range:
        stop = self.shard_starts[shard + 1] if shard + 1 < self.shard_count else self.input["texts"]
        return range(self.shard_starts[shard], stop)

    def as_json(self) -> dict[str, Any]:
        fields = vars(self) | {"selection": [kept._asdict() for kept in self.selection]}
        return {"format": FORMAT, "format_version": VERSION, **fields}

    def write(self, folder: Path) -> None:
        text = json.dumps(self.as_json() | {"checksum": _checksum(self.as_json())}, indent=1) + "\n"
        write_atomically(folder / NAME, lambda temporary: temporary.write_text(text, encoding="utf-8"))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        damaged = f"{path} is damaged ({{}}). Restore it from a copy, or harvest again into a new folder."
        if not path.is_file():
            raise FileNotFoundError(f"There is no harvest at {folder}, because it has no {NAME}.")
        try:
            fields = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(damaged.format(error)) from None
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise ValueError(f"{path} is not the manifest of a harvest. Give another folder.")
        version = fields.get("format_version")
        if isinstance(version, int) and version > VERSION:
            raise ValueError(
                f"{path} has harvest format version {version}, and this hf_capture reads up to {VERSION}. "
                "Upgrade hf_capture."
            )
        if fields.pop("checksum", None) != _checksum(fields):
            raise ValueError(damaged.format("it does not match its checksum"))
        fields["selection"] = [Kept(**kept) for kept in fields["selection"]]
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
