"""One input, wherever it came from: a text, a chat or token ids, with the columns that are kept beside it."""

import datetime
import decimal
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

DEFAULT_COLUMN = "text"

Chat = list[dict[str, Any]]
# A missing value is an empty text.
Content = str | Chat | list[int]


class Record(NamedTuple):
    place: str  # for errors, such as "a.csv, line 3"
    content: Content
    kept: bytes  # a JSON array with a value for each kept column, or nothing

    def problem(self, what: str) -> ValueError:
        return ValueError(f"{self.place}: {what}")


class Columns(NamedTuple):
    content: str | None = None
    keep: tuple[str, ...] = ()

    @property
    def are_named(self) -> bool:
        return self.content is not None or bool(self.keep)

    def among(self, names: Sequence[Any]) -> list[int]:
        """Where the content is, and then each kept column."""
        found = [find_column(names, self.content or DEFAULT_COLUMN, "--column, or column=")]
        return found + [find_column(names, name, "--keep, or keep=") for name in self.keep]

    def record(self, place: str, item: Any) -> Record:
        """From a dict, or from the content alone."""
        if isinstance(item, Mapping):
            try:
                values = list(item.values())
                cells = [values[index] for index in self.among(list(item))]
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            return record_of(place, cells)
        if self.are_named:
            name = self.content or self.keep[0]
            raise TypeError(f"{place}: a {type(item).__name__} has no column {name!r}. Give dicts, or name no column.")
        return record_of(place, [item])


def record_of(place: str, cells: Sequence[Any]) -> Record:
    try:
        kept = json.dumps(list(cells[1:]), default=_plain).encode() if len(cells) > 1 else b""
        return Record(place, _content(cells[0]), kept)
    except TypeError as error:
        raise TypeError(f"{place}: {error}") from None


def is_ids(content: Content) -> bool:
    return isinstance(content, list) and isinstance(content[0], int)


def find_column(names: Sequence[Any], wanted: str, option: str) -> int:
    """Case and surrounding spaces matter only where they tell two columns apart."""
    found = [index for index, name in enumerate(names) if name == wanted] or [
        index for index, name in enumerate(names) if folded(str(name)) == folded(wanted)
    ]
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are called {wanted!r}. Rename all but one.")
    if not found:
        raise ValueError(no_column(names, wanted, option))
    return found[0]


def no_column(names: Sequence[Any], wanted: str, option: str = "--column, or column=") -> str:
    listed = ", ".join(f"{name!r:.40}" for name in names[:20])
    return f"there is no column {wanted!r} among {listed or 'none'}. Name one with {option} in Python."


def folded(name: str) -> str:
    return name.strip().strip('"').casefold()


def _content(value: Any) -> Content:
    if isinstance(value, str):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    # pandas gives NaN for an empty cell.
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | tuple):
        if all(isinstance(one, Mapping) for one in value):
            return [_message(one) for one in value] or ""
        ids = [one.tolist() if hasattr(one, "tolist") else one for one in value]
        if all(type(one) is int for one in ids):
            return ids
    raise TypeError(
        f"a text must be a string, and this is the {type(value).__name__} {value!r:.40}. "
        "A chat is a list of messages, and token ids are a list of integers."
    )


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("role"), str) or (message.get("content") is None and not message.get("tool_calls")):
        raise TypeError(f"a message needs a 'role' and a 'content', and this is {dict(message)!r:.80}.")
    # Arrow gives each message the keys of all, and templates test for a key's presence.
    present = {key: value for key, value in message.items() if value is not None or key == "content"}
    return json.loads(json.dumps(present, default=_plain))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be kept. Give numbers, strings, or lists and dicts of them.")
