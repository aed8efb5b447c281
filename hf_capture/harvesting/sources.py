"""Whatever `harvest` is given to read, as one stream of records."""

import codecs
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .files import FORMATS, arrow_rows, file_records, format_of
from .opening import optional
from .records import Columns, Record, is_ids, record_of

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# What lies beside the data in a folder.
_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e)(\..*)?|.*\.md|dataset_infos?\.json", re.IGNORECASE)


class Source:
    """Making one checks what can be checked without reading. Blank lines are no records, and are counted."""

    def __init__(
        self,
        texts: Any,
        *,
        column: str | None = None,
        keep: str | Sequence[str] | None = None,
        format: str | None = None,
        encoding: str | None = None,
        split: str | None = None,
        subset: str | None = None,
        max_inputs: int | None = None,
    ) -> None:
        names = [keep] if isinstance(keep, str) else list(keep or ())
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"keep takes the names of columns, not {keep!r:.60}.")
        self.columns, self.blank_lines = Columns(column, tuple(dict.fromkeys(names))), 0
        self._most = max_inputs
        self._looked_at: list[Record] = []
        self._records: Iterator[Record | None]
        if isinstance(texts, str | os.PathLike) and not _is_dataset(texts, split, subset):
            paths = _paths(Path(texts), format)
            _refuse_for("a dataset", split=split, subset=subset)
            _require_readable(paths, self.columns, format, encoding)
            self._records = chain.from_iterable(file_records(path, self.columns, format, encoding) for path in paths)
            return
        _refuse_for("a file", format=format, encoding=encoding)
        if isinstance(texts, str | os.PathLike):
            texts = _loaded(os.fspath(texts), split, subset)
        else:
            _refuse_for("a dataset that is given by name", split=split, subset=subset)
        self._records = _object_records(texts, self.columns)

    def __iter__(self) -> Iterator[Record]:
        return islice(chain(self._looked_at, self._filled()), self._most)

    def begins_with_ids(self) -> bool:
        self._looked_at = self._looked_at or list(islice(self._filled(), 1))
        return bool(self._looked_at) and is_ids(self._looked_at[0].content)

    def _filled(self) -> Iterator[Record]:
        for record in self._records:
            if record is None:
                self.blank_lines += 1
            else:
                yield record


def _refuse_for(what: str, **options: Any) -> None:
    if any(value is not None for value in options.values()):
        raise ValueError(f"{' and '.join(options)} describe {what}, and the input is not one. Drop them.")


def _is_dataset(name: str | os.PathLike[str], split: str | None, subset: str | None) -> bool:
    path = Path(name)
    if path.is_dir():
        return _is_saved(path) or split is not None or subset is not None
    if split is not None or subset is not None:
        return not path.exists() and not glob.has_magic(str(path))
    # A mistyped file's name is not sent to the Hub.
    could_be_file = path.exists() or path.parent.is_dir() or format_of(path) is not None
    return isinstance(name, str) and bool(_HUB_NAME.fullmatch(name)) and not could_be_file


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def _loaded(name: str, split: str | None, subset: str | None) -> Any:
    datasets = optional("datasets", f"the dataset {name}")
    if _is_saved(Path(name)):
        _refuse_for("a dataset that has subsets", subset=subset)
        loaded = datasets.load_from_disk(name)
    else:
        try:
            loaded = datasets.load_dataset(name, subset, streaming=True)
        except OSError as error:
            cause = str(error).strip().partition("\n")[0]
            raise FileNotFoundError(f"There is no file at {name}, and no dataset loads from it. {cause}") from error
    if not isinstance(loaded, Mapping):
        _refuse_for("a dataset that has splits", split=split)
        return loaded
    if split not in loaded and (split is not None or len(loaded) > 1):
        raise ValueError(f"{name} has the splits {', '.join(map(str, loaded))}. Name one with --split, or split=.")
    return loaded[split or next(iter(loaded))]


def _paths(path: Path, format: str | None) -> list[Path]:
    if path.is_dir():
        found = [
            one
            for one in path.rglob("*")
            if one.is_file() and not any(map(_NOT_DATA.fullmatch, one.relative_to(path).parts))
        ]
        if len(kinds := {format_of(one): one for one in found}) > 1 and format is None:
            first, second, *_ = kinds.values()
            raise ValueError(f"{path} holds several kinds of file, such as {first} and {second}. Give a glob for one.")
    elif path.exists():
        found = [path]
    else:
        found = [one for one in map(Path, glob.glob(str(path), recursive=True)) if one.is_file()]
    if not found:
        raise FileNotFoundError(
            f"There is no file at {path}. Give a file, a folder, a glob, a dataset's owner/name or, in Python, a list."
        )
    return sorted(found, key=_counting_order)


def _counting_order(path: Path) -> tuple[list[Any], str]:
    """part-2 comes before part-10."""
    parts = re.split(r"(\d+)", path.as_posix())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.as_posix()


def _require_readable(paths: list[Path], columns: Columns, format: str | None, encoding: str | None) -> None:
    for path in paths:
        if (format or format_of(path)) not in FORMATS:
            raise ValueError(f"The format of {path} is not known. Give --format as one of {', '.join(FORMATS)}.")
    if encoding is not None:
        try:
            codecs.lookup(encoding)
        except LookupError:
            raise ValueError(f"There is no encoding {encoding!r}. Give one such as utf-8 or cp1252.") from None
    if format == "txt" and columns.are_named:
        raise ValueError("Plain text has no columns. Drop --column and --keep, or give another --format.")


def _object_records(texts: Any, columns: Columns) -> Iterator[Record]:
    if isinstance(texts, Mapping):
        raise TypeError(f"texts is a mapping. Pass one split or column of it: {', '.join(map(repr, list(texts)[:9]))}.")
    if isinstance(texts, Set | bytes) or not (isinstance(texts, Iterable) or hasattr(texts, "__getitem__")):
        raise TypeError(
            f"texts takes a list or other ordered iterable, a dataset or a path, not a {type(texts).__name__}."
        )
    rows: Iterable[Sequence[Any]] | None = None
    if hasattr(texts, "iloc") and hasattr(texts, "columns"):
        rows = zip(*(_cells(texts.iloc[:, index]) for index in columns.among(list(texts.columns))), strict=True)
    elif hasattr(texts, "iloc"):
        texts = _cells(texts)
    elif names := getattr(texts, "column_names", None):
        wanted = [names[index] for index in columns.among(names)]
        if hasattr(texts, "to_batches"):
            rows = arrow_rows(texts.to_batches(), wanted)
        else:
            # A dataset would decode its other columns, such as images, for every row.
            chosen = texts.select_columns(list(dict.fromkeys(wanted)))
            rows = ([row[name] for name in wanted] for row in chosen)
    if rows is not None:
        return (record_of(f"Input {index}", cells) for index, cells in enumerate(rows))
    return (columns.record(f"Input {index}", item) for index, item in enumerate(texts))


def _cells(series: Any) -> Iterator[Any]:
    return (None if is_missing else value for value, is_missing in zip(series, series.isna(), strict=True))
