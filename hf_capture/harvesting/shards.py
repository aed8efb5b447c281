"""A harvest's safetensors files. Each appears by one rename and carries its own checksums."""

import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..trace.storage import raw_bytes, write_atomically
from ..trace.trace import Trace
from .layout import DTYPES, token_names
from .manifest import FORMAT, VERSION, Manifest

PATTERN = "shard-*.safetensors"
# The columns of an index before the shape: a checksum, the first position, and the step between positions.
_LEADING = 3


class DamagedShard(ValueError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"The harvest is damaged: {path} {cause}. Run the same harvest again, which redoes that shard."
        )


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:05}.safetensors"


class ShardWriter:
    """safetensors' own writer needs a whole shard in memory, so here rows wait in a temporary file."""

    def __init__(self, folder: Path, manifest: Manifest, number: int) -> None:
        self._path, self._manifest, self._number = shard_path(folder, number), manifest, number
        self._texts, self._empties = manifest.texts_of(number), _empties(manifest)
        self._spool = tempfile.TemporaryFile(dir=folder, prefix=".", suffix=".partial")  # noqa: SIM115
        # For each tensor and text: where its bytes wait, their number, and its line of the index.
        self._waiting: dict[str, dict[int, tuple[int, int, list[int]]]] = {name: {} for name in self._empties}

    def add(self, index: int, row: Trace) -> None:
        for name in token_names(self._manifest.selection):
            self._add(name, index, getattr(row, name), [])
        for entry in row._entries:
            positions = [] if entry.positions is None else entry.positions.tolist()
            self._add(entry.label, index, entry.tensor, positions)

    def finish(self) -> None:
        indexes, tensors = {}, {}
        for name, empty in self._empties.items():
            for text in self._texts:
                if text not in self._waiting[name]:
                    self._add(name, text, empty, [])
            index = indexes[f"index/{name}"] = torch.tensor([self._waiting[name][text][2] for text in self._texts])
            tail = _tail(empty)
            tensors[name] = empty.dtype, [int(_rows(index, tail).sum()), *tail]
        # The widest types first, so that every tensor is aligned.
        names = sorted(tensors, key=lambda name: -tensors[name][0].itemsize)
        described = {name: (index.dtype, list(index.shape)) for name, index in indexes.items()}
        header = _header(described | {name: tensors[name] for name in names}, _metadata(self._manifest, self._number))

        def write(temporary: Path) -> None:
            with temporary.open("wb") as file:
                file.writelines([header, *map(raw_bytes, indexes.values())])
                for offset, size, _ in (self._waiting[name][text] for name in names for text in self._texts):
                    self._spool.seek(offset)
                    file.write(self._spool.read(size))

        write_atomically(self._path, write)

    def close(self) -> None:
        self._spool.close()

    def _add(self, name: str, text: int, tensor: Tensor, positions: list[int]) -> None:
        empty = self._empties.get(name)
        first, step = positions[0] if positions else 0, positions[1] - positions[0] if len(positions) > 1 else 1
        if (
            empty is None
            or (tensor.dtype, tensor.ndim) != (empty.dtype, empty.ndim)
            or any(fixed not in (0, size) for fixed, size in zip(empty.shape, tensor.shape, strict=True))
            or positions != list(range(first, first + step * len(positions), step))
        ):
            raise ValueError(
                f"For input {text}, {name} is {tensor.dtype} {list(tensor.shape)}, unlike that of other texts. "
                "Select something whose shape depends on the number of tokens alone."
            )
        data, line = raw_bytes(tensor), [first, step, *tensor.shape]
        self._waiting[name][text] = self._spool.tell(), len(data), [_checksum(name, text, line, data), *line]
        self._spool.write(data)


class ShardReader:
    """Maps the file, and checks each tensor as it is read."""

    def __init__(self, folder: Path, manifest: Manifest, number: int) -> None:
        self._path, self._manifest = shard_path(folder, number), manifest
        self._texts, self._empties = manifest.texts_of(number), _empties(manifest)
        self._indexes: dict[str, tuple[Any, Any]] = {}
        try:
            self._size = self._path.stat().st_size
            self._file = safe_open(self._path, framework="pt")
        except FileNotFoundError:
            raise DamagedShard(self._path, "is missing") from None
        except SafetensorError as error:
            raise DamagedShard(self._path, f"is cut short or overwritten ({error})") from None
        if self._file.metadata() != _metadata(manifest, number):
            raise DamagedShard(self._path, "belongs to another harvest, or to another place in this one")

    def row(self, text: int) -> Trace:
        entries = [kept.entry(*self.read(kept.label, text, kept.token_axis)) for kept in self._manifest.selection]
        tokens = {}
        for name in token_names(self._manifest.selection):
            tokens[name] = self.read(name, text)[0]
            tokens[name.replace("token_ids", "mask")] = torch.ones_like(tokens[name], dtype=torch.bool)
        return Trace(entries, **tokens, token_strings=None, is_row=True)

    def read(self, name: str, text: int, token_axis: int = 1) -> tuple[Tensor, Tensor]:
        """A copy of the text's tensor, and its positions."""
        # Reading the map of a file that has since been cut short would crash the process.
        if not self._path.exists() or self._path.stat().st_size < self._size:
            raise DamagedShard(self._path, "has been cut short or removed")
        empty, place = self._empties[name], text - self._texts.start
        try:
            if name not in self._indexes:
                index = self._file.get_tensor(f"index/{name}").clone()
                self._indexes[name] = index.numpy(), [0, *_rows(index, _tail(empty)).cumsum(0).tolist()]
            lines, starts = self._indexes[name]
            checksum, *line = lines[place].tolist()
            start, stop = starts[place : place + 2]
            tensor = (self._file.get_slice(name)[start:stop] if stop != start else empty).reshape(line[2:]).clone()
        except (SafetensorError, RuntimeError, LookupError, ValueError, OverflowError) as error:
            raise DamagedShard(self._path, f"has a wrong index for {name} ({error})") from None
        if tensor.dtype != empty.dtype or checksum != _checksum(name, text, line, raw_bytes(tensor)):
            raise DamagedShard(self._path, f"does not match its checksum for {name} of input {text}")
        return tensor, line[0] + line[1] * torch.arange(tensor.shape[token_axis - 1])

    def verify(self) -> None:
        for name in self._empties:
            for text in self._texts:
                self.read(name, text)


def _empties(manifest: Manifest) -> dict[str, Tensor]:
    ids = dict.fromkeys(token_names(manifest.selection), torch.empty(0, dtype=torch.long))
    return ids | {kept.label: kept.empty() for kept in manifest.selection}


def _tail(empty: Tensor) -> list[int]:
    """Texts are joined along their tokens. Where those are not the first axis, as in attention, they are flattened."""
    return list(empty.shape[1:]) if len(empty) == 0 else []


def _rows(index: Tensor, tail: list[int]) -> Tensor:
    return index[:, _LEADING : index.shape[1] - len(tail)].prod(1)


def _checksum(name: str, text: int, line: list[int], data: Any) -> int:
    return zlib.crc32(data, zlib.crc32(" ".join(map(str, (name, text, *line))).encode()))


def _metadata(manifest: Manifest, number: int) -> dict[str, str]:
    texts = manifest.texts_of(number)
    fields = {"format": FORMAT, "format_version": VERSION, "id": manifest.id, "start": texts.start, "stop": texts.stop}
    return {name: str(value) for name, value in fields.items()}


def _header(tensors: dict[str, tuple[torch.dtype, list[int]]], metadata: dict[str, str]) -> bytes:
    fields: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + torch.Size(shape).numel() * dtype.itemsize
        fields[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
