"""Reading texts from a file as people save it. What is ambiguous is an error that names the line."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

DEFAULT_COLUMN = "text"
FORMATS = ("txt", "jsonl", "csv", "tsv", "raw-tsv")
_FORMAT_OF = {"txt": "txt", "text": "txt", "csv": "csv", "tsv": "tsv", "tab": "tsv"} | dict.fromkeys(
    ("jsonl", "ndjson", "json"), "jsonl"
)
# UTF-32's first, because it begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_DELIMITERS = ",;\t|"
# A header is looked for in this many lines.
_TITLE_LINES = 50

Lines = Iterator[tuple[int, str]]


class TextFile:
    """Iterating gives each text, with `None` for a missing one. Blank lines are no texts, and are counted."""

    def __init__(self, path: Path, column: str | None, format: str | None, encoding: str | None) -> None:
        if not path.exists() or path.is_dir():
            raise FileNotFoundError(f"There is no file at {path}. Give a file of texts or, in Python, a list of them.")
        self._format = format or _FORMAT_OF.get(path.suffix.lower()[1:])
        if self._format not in FORMATS:
            raise ValueError(f"The format of {path} is not known. Give --format as one of {', '.join(FORMATS)}.")
        if encoding is not None:
            try:
                codecs.lookup(encoding)
            except LookupError:
                raise ValueError(f"There is no encoding {encoding!r}. Give one such as utf-8 or cp1252.") from None
        if format == "txt" and column is not None:
            raise ValueError("Plain text has no columns. Drop --column, or give another --format.")
        self._path, self._column, self._encoding, self._is_guessed = path, column, encoding, format is None
        self.blank_lines = 0

    def __iter__(self) -> Iterator[str | None]:
        if self._format == "jsonl":
            return self._json_lines(self._filled(self._lines()))
        # Spreadsheets save tab-separated tables as .txt.
        if self._format == "txt" and self._column is None:
            return self._plain(self._filled(self._lines()))
        return self._table(self._lines())

    def _problem(self, line: int, what: str) -> ValueError:
        return ValueError(f"{self._path}, line {line}: {what}")

    def _lines(self) -> Lines:
        number, remedy = 0, "Save it as UTF-8 text, or give its --encoding, such as cp1252."
        with self._path.open("rb") as file:
            encoding = self._encoding or _encoding_of(file.peek(4096))
            try:
                for number, line in enumerate(io.TextIOWrapper(file, encoding, "surrogateescape"), 1):
                    if found := _UNDECODED.search(line):
                        cause = "holds a NUL, as binary files do" if found[0] == "\0" else f"is not {encoding} text"
                        raise self._problem(number, f"this {cause}. {remedy}")
                    # Files that were joined keep a mark at each seam.
                    yield number, line.lstrip("\ufeff")
            except UnicodeError:
                raise self._problem(number + 1, f"from here or soon after, this is not {encoding}. {remedy}") from None

    def _filled(self, lines: Lines) -> Lines:
        for number, line in lines:
            if line.strip():
                yield number, line.removesuffix("\n")
            else:
                self.blank_lines += 1

    def _plain(self, lines: Lines) -> Iterator[str]:
        for index, (number, line) in enumerate(lines):
            if index == 0 and self._is_guessed and (kind := _looks_like(line)):
                raise self._problem(number, f"this looks like {kind}. Give --format {kind}, or --format txt.")
            yield line

    def _json_lines(self, lines: Lines) -> Iterator[str | None]:
        for number, line in lines:
            if line.lstrip().startswith("["):
                raise self._problem(number, "this begins a JSON array. Save it as JSON Lines, one object on each line.")
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise self._problem(number, f"this is not JSON ({cause}). Put one whole object on each line.") from None
            try:
                if isinstance(record, dict):
                    record = record[list(record)[find_column(list(record), self._column)]]
                elif self._column is not None:
                    raise ValueError(f"this is not an object, so it has no {self._column!r}. Put one on each line.")
                yield require_text(record)
            except (TypeError, ValueError) as error:
                raise self._problem(number, str(error)) from None

    def _table(self, lines: Lines) -> Iterator[str]:
        top = list(islice(lines, _TITLE_LINES))
        if not any(line.strip() for _, line in top) and len(top) < _TITLE_LINES:
            return
        start, delimiter, header = self._header(top)
        try:
            column = find_column(header, self._column)
        except ValueError as error:
            raise self._problem(start, str(error)) from None
        rows = csv.reader(
            (line for _, line in chain(top[start:], lines)),
            delimiter=delimiter,
            strict=True,
            skipinitialspace=len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]),
            quoting=csv.QUOTE_NONE if self._format == "raw-tsv" else csv.QUOTE_MINIMAL,
        )
        named = max(index for index, cell in enumerate(header, 1) if cell.strip())
        # The limit is the whole process's, and a long text would pass it.
        limit, number = csv.field_size_limit(2**31 - 1), start + 1
        try:
            for row in rows:
                if not "".join(row).strip() and not (row == [""] and named == 1):
                    self.blank_lines += 1
                elif len(row) < named or "".join(row[named:]).strip():
                    raise self._problem(
                        number,
                        f"this row has {len(row)} cells, and the header on line {start} has {named}. Put double "
                        f"quotes around a text that holds {delimiter!r} or a line break, and remove any footer.",
                    )
                elif named > 1 and list(map(_folded, row)) == list(map(_folded, header)):
                    raise self._problem(number, "this repeats the header. Remove it.")
                else:
                    yield row[column]
                number = start + rows.line_num + 1
        except csv.Error as error:
            remedy = "If quotes are plain characters here, give --format raw-tsv." if delimiter == "\t" else ""
            raise self._problem(
                number,
                f"a quoted text does not end where its cell does ({error}). Double each quote inside it. {remedy}",
            ) from None
        finally:
            csv.field_size_limit(limit)

    def _header(self, top: list[tuple[int, str]]) -> tuple[int, str, list[str]]:
        """The first line that names the column, with its delimiter and its cells."""
        wanted = self._column or DEFAULT_COLUMN
        usual = "," if self._format == "csv" else "\t"
        splits = [
            (number, delimiter, next(csv.reader([line[:65536].rstrip("\n")], delimiter=delimiter)))
            for number, line in top
            for delimiter in dict.fromkeys(usual + _DELIMITERS)
        ]
        naming = [split for split in splits if _folded(wanted) in map(_folded, split[2])]
        if not naming:
            number, _, cells = max(splits, key=lambda split: (sum(_is_name(cell) for cell in split[2]), -split[0]))
            raise self._problem(number, f"{_no_column(cells, wanted)} A table needs a header.")
        first = max((split for split in naming if split[0] == naming[0][0]), key=lambda split: len(split[2]))
        following = next((number for number, line in top[first[0] :] if line.strip(f" \n{_DELIMITERS}")), None)
        is_alone = sum(bool(cell.strip()) for cell in first[2]) == 1
        if is_alone and any(number == following and len(cells) > 1 for number, _, cells in naming):
            raise self._problem(first[0], f"either this or line {following} could be the header. Remove the title.")
        return first


def find_column(names: Sequence[Any], column: str | None) -> int:
    """Case and surrounding spaces matter only where they tell two columns apart."""
    wanted = column or DEFAULT_COLUMN
    found = [index for index, name in enumerate(names) if name == wanted] or [
        index for index, name in enumerate(names) if _folded(str(name)) == _folded(wanted)
    ]
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are called {wanted!r}. Rename all but one.")
    if not found:
        raise ValueError(_no_column(names, wanted))
    return found[0]


def require_text(value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"a text must be a string, and this is the {type(value).__name__} {value!r:.40}.")
    return value


def _no_column(names: Sequence[Any], wanted: str) -> str:
    listed = ", ".join(f"{name!r:.40}" for name in names[:20])
    return f"there is no column {wanted!r} among {listed or 'none'}. Name one with --column, or column= in Python."


def _folded(name: str) -> str:
    return name.strip().strip('"').casefold()


def _is_name(cell: str) -> bool:
    return cell.strip().replace(" ", "_", 1).isidentifier()


def _encoding_of(start: bytes) -> str:
    if marked := next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None):
        return marked
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(1, len(start) / 8, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _looks_like(line: str) -> str | None:
    if re.fullmatch(r'\s*\{\s*".*":.*\}\s*', line):
        return "jsonl"
    cells = re.split(f"[{_DELIMITERS}]", line)
    if len(cells) > 1 and DEFAULT_COLUMN in map(_folded, cells) and all(_folded(one).isidentifier() for one in cells):
        return "tsv" if "\t" in line else "csv"
    return None
