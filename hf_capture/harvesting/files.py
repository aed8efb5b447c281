"""The records of one file, by its format."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .opening import Lines, ending_of, is_compressed, lines_of, opened, optional, problem
from .records import DEFAULT_COLUMN, Columns, Record, folded, record_of
from .tables import DELIMITERS, table_records

FORMATS = ("txt", "jsonl", "json", "csv", "tsv", "raw-tsv", "parquet", "arrow")
_OTHER_ENDINGS = {"text": "txt", "tab": "tsv", "ndjson": "jsonl", "pq": "parquet", "feather": "arrow", "ipc": "arrow"}
ROWS_AT_ONCE = 256


def format_of(path: Path) -> str | None:
    ending = _OTHER_ENDINGS.get(ending_of(path), ending_of(path))
    return ending if ending in FORMATS else None


def file_records(path: Path, columns: Columns, format: str | None, encoding: str | None) -> Iterator[Record | None]:
    """`None` stands for a blank line."""
    kind = format or format_of(path) or ""
    if kind in ("parquet", "arrow"):
        return _columnar(path, columns, kind)
    lines = lines_of(path, encoding)
    if kind in ("json", "jsonl"):
        return _json(path, lines, columns)
    # Spreadsheets save tab-separated tables as .txt.
    if kind == "txt" and not columns.are_named:
        return _plain(path, lines, is_guessed=format is None)
    return table_records(path, lines, columns, kind)


def arrow_rows(batches: Iterable[Any], names: list[str]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        for start in range(0, len(batch), ROWS_AT_ONCE):
            part = batch.slice(start, ROWS_AT_ONCE)
            yield from zip(*(part.column(name).to_pylist() for name in names), strict=True)


def _plain(path: Path, lines: Lines, *, is_guessed: bool) -> Iterator[Record | None]:
    for number, line in lines:
        if _is_blank(line):
            yield None
            continue
        if is_guessed and (kind := _looks_like(line)):
            raise problem(path, number, f"this looks like {kind}. Give --format {kind}, or --format txt.")
        is_guessed = False
        yield Record(f"{path}, line {number}", line.removesuffix("\n"), b"")


def _json(path: Path, lines: Lines, columns: Columns) -> Iterator[Record | None]:
    top: list[tuple[int, str]] = []
    filled: list[str] = []
    while len(filled) < 2 and (following := list(islice(lines, 1))):
        top += following
        filled += [line for _, line in following if not _is_blank(line)]
    # Lines may be arrays too, of messages or of ids. Then the first is whole, and another follows.
    if filled and filled[0].lstrip().startswith("[") and not (len(filled) > 1 and _is_json(filled[0])):
        items = _parsed(path, 1, "".join(line for _, line in chain(top, lines)), "Mend the array.")
        for index, item in enumerate(items, 1):
            yield _json_record(f"{path}, item {index}", item, columns)
        return
    for number, line in chain(top, lines):
        if _is_blank(line):
            yield None
        else:
            item = _parsed(path, number, line.rstrip(), "Put one whole object on each line, or all in one array.")
            yield _json_record(f"{path}, line {number}", item, columns)


def _json_record(place: str, item: Any, columns: Columns) -> Record:
    try:
        return columns.record(place, item)
    except TypeError as error:
        # The fault is in the file, and not in an argument.
        raise ValueError(str(error)) from None


def _parsed(path: Path, first_line: int, text: str, remedy: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise problem(path, line, f"this is not JSON ({getattr(error, 'msg', error)}). {remedy}") from None


def _is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _columnar(path: Path, columns: Columns, kind: str) -> Iterator[Record]:
    arrow, number = optional("pyarrow", path.name), 0
    with opened(path) as file:
        # Both keep their index at the end, and a compressed stream cannot be read backwards.
        source = io.BytesIO(file.read()) if is_compressed(path) else file
        try:
            for number, cells in enumerate(_columnar_rows(path, source, columns, kind), 1):
                yield record_of(f"{path}, row {number}", cells)
        except (arrow.ArrowException, OSError) as error:
            raise ValueError(
                f"{path}, row {number + 1}: from here this is not {kind} ({error}). Copy it again, or give --format."
            ) from error


def _columnar_rows(path: Path, file: Any, columns: Columns, kind: str) -> Iterator[tuple[Any, ...]]:
    def wanted(names: list[str]) -> list[str]:
        try:
            return [names[index] for index in columns.among(names)]
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    if kind == "parquet":
        table = optional("pyarrow.parquet", path.name).ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        names = wanted(table.schema_arrow.names)
        return arrow_rows(table.iter_batches(ROWS_AT_ONCE, columns=list(dict.fromkeys(names))), names)
    ipc, has_index = optional("pyarrow.ipc", path.name), file.read(6) == b"ARROW1"
    file.seek(0)
    reader = ipc.open_file(file) if has_index else ipc.open_stream(file)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if has_index else reader
    return arrow_rows(batches, wanted(reader.schema.names))


def _is_blank(line: str) -> bool:
    return not line or line.isspace()


def _looks_like(line: str) -> str | None:
    if re.fullmatch(r'\s*\{\s*".*":.*\}\s*', line):
        return "jsonl"
    cells = re.split(f"[{DELIMITERS}]", line[:65536])
    if len(cells) > 1 and DEFAULT_COLUMN in map(folded, cells) and all(folded(one).isidentifier() for one in cells):
        return "tsv" if "\t" in line else "csv"
    return None
