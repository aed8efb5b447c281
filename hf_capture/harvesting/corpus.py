"""The input as token ids, kept in a temporary file so that memory does not grow with it."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import IO, Any

from .files import TextFile, find_column, require_text

# Texts go to the tokenizer in groups of about this many characters.
_GROUP_CHARACTERS = 2**15


def as_texts(texts: Any, column: str | None, format: str | None, encoding: str | None) -> Iterable[str | None]:
    if isinstance(texts, str | os.PathLike):
        return TextFile(Path(texts), column, format, encoding)
    if format is not None or encoding is not None:
        raise ValueError("format and encoding describe a file, and texts is not the path of one. Drop them.")
    if isinstance(texts, Mapping):
        raise TypeError(f"texts is a mapping. Pass one split or column of it: {', '.join(map(repr, list(texts)[:9]))}.")
    if isinstance(texts, Set | bytes) or not (isinstance(texts, Iterable) or hasattr(texts, "__getitem__")):
        raise TypeError(
            f"texts takes a list or other ordered iterable, a dataset or a path, not a {type(texts).__name__}."
        )
    if names := getattr(texts, "column_names", None):
        # A dataset would decode its other columns, such as images, for every row.
        texts = texts.select_columns([names[find_column(names, column)]])
    elif hasattr(texts, "iloc") and hasattr(texts, "columns"):
        texts, column = texts.iloc[:, find_column(list(texts.columns), column)], None
    return _checked(texts, column)


def _checked(items: Any, column: str | None) -> Iterator[str | None]:
    for index, item in enumerate(items):
        try:
            if isinstance(item, Mapping):
                item = item[list(item)[find_column(list(item), column)]]
            elif column is not None:
                raise TypeError(f"a {type(item).__name__} has no column {column!r}. Drop column.")
            text = require_text(item)
        except (TypeError, ValueError) as error:
            raise type(error)(f"Input {index}: {error}") from None
        yield text


class Corpus:
    def __init__(self, texts: Iterable[str | None], tokenizer: Any, limit: int | None, too_long: str, spool: IO[bytes]):
        self.empty: list[int] = []
        self.too_long: list[int] = []
        self._tokenizer, self._limit, self._policy, self._spool = tokenizer, limit, too_long, spool
        self._starts = array("q", [0])
        self._texts_hash, self._ids_hash = hashlib.sha256(), hashlib.sha256()
        group: list[str] = []
        characters = 0
        for text in texts:
            group.append(text or "")
            characters += len(group[-1]) + 64
            if characters > _GROUP_CHARACTERS:
                self._add(group)
                group, characters = [], 0
        self._add(group)
        if not self._starts[-1]:
            raise ValueError(
                f"There is nothing to harvest: of {len(self)} texts, {len(self.empty)} are empty and "
                f"{len(self.too_long)} are too long. Check the input, its column and the longest length."
            )
        spool.flush()

    def __len__(self) -> int:
        return len(self._starts) - 1

    def length(self, index: int) -> int:
        return self._starts[index + 1] - self._starts[index]

    def tokens_in(self, indices: range) -> int:
        return self._starts[indices.stop] - self._starts[indices.start]

    def ids(self, index: int) -> list[int]:
        ids = array("i")
        self._spool.seek(self._starts[index] * ids.itemsize)
        ids.frombytes(self._spool.read(self.length(index) * ids.itemsize))
        return ids.tolist()

    def fingerprints(self) -> dict[str, str]:
        return {"fingerprint": self._texts_hash.hexdigest(), "token_fingerprint": self._ids_hash.hexdigest()}

    def _add(self, texts: list[str]) -> None:
        for index, text in enumerate(texts, len(self)):
            try:
                self._texts_hash.update(_framed(text.encode()))
            except UnicodeEncodeError:
                raise ValueError(
                    f"Input {index} holds half of a surrogate pair, which is no character. Remove it."
                ) from None
        for text, ids in zip(texts, self._encode(texts) if texts else (), strict=True):
            if not ids or not text.strip():
                ids = []
                self.empty.append(len(self))
            elif self._limit is not None and len(ids) > self._limit:
                ids = self._shortened(text, len(ids))
                self.too_long.append(len(self))
            stored = array("i", ids).tobytes()
            self._spool.write(stored)
            self._ids_hash.update(_framed(stored))
            self._starts.append(self._starts[-1] + len(ids))

    def _shortened(self, text: str, length: int) -> list[int]:
        if self._policy == "error":
            raise ValueError(
                f"Input {len(self)} has {length} tokens, and the most is {self._limit}. "
                "Split it, or set too_long (--too-long) to truncate or skip."
            )
        if self._policy == "skip":
            return []
        # The tokenizer cuts, because it keeps a closing special token.
        return self._encode([text], truncation=True, max_length=self._limit)[0][: self._limit]

    def _encode(self, texts: list[str], **options: Any) -> list[list[int]]:
        return self._tokenizer(texts, return_attention_mask=False, verbose=False, **options)["input_ids"]


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data
