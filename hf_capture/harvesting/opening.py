"""A file's bytes, unpacked if it is compressed, and its numbered lines."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

Lines = Iterator[tuple[int, str]]

# A few copies of a line are made on its way to the tokenizer.
MOST_LINE_CHARACTERS = 2**27
_UNDECODED = re.compile("[\0\udc80-\udcff]")
# Any other would be a guess, and a wrong guess reads without an error.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_BINARY = "A Parquet, Arrow or compressed file needs its usual ending, and UTF-16 may need --encoding."


def optional(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f'Reading {purpose} needs {module}. Run: pip install "hf_capture[data]"') from error


def _through_arrow(path: Path) -> Any:
    return io.BufferedReader(optional("pyarrow", path.name).input_stream(path, compression="detect"))


def _only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise ValueError(f"{path} holds {len(names)} files. Unpack it, and give one of them or their folder.")
        return archive.open(names[0])


_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": _through_arrow,
    ".lz4": _through_arrow,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _UNPACKERS


def ending_of(path: Path) -> str:
    """
    >>> ending_of(Path("a.JSONL.gz")), ending_of(Path("a.csv"))
    ('jsonl', 'csv')
    """
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()[1:]


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    if not is_compressed(path):
        with path.open("rb") as file:
            yield file
        return
    try:
        with _UNPACKERS[path.suffix.lower()](path) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} does not unpack ({error}). Copy it again, or correct its ending.") from error


def problem(path: Path, line: int, what: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {what}")


def lines_of(path: Path, encoding: str | None) -> Lines:
    number, remedy = 0, "Save it as UTF-8 text, or give its --encoding, such as cp1252."
    with opened(path) as file:
        encoding = encoding or _encoding_of(path, file.peek(4096)[:4096])
        text = io.TextIOWrapper(file, encoding, "surrogateescape")
        try:
            for number, line in enumerate(iter(partial(text.readline, MOST_LINE_CHARACTERS), ""), 1):
                if len(line) == MOST_LINE_CHARACTERS:
                    raise problem(path, number, f"this has {len(line):,} characters or more. Split it into lines.")
                if _UNDECODED.search(line):
                    if "\0" in line:
                        raise problem(path, number, f"this holds a NUL, as binary files do. {_BINARY}")
                    raise problem(path, number, f"this is not {encoding} text. {remedy}")
                # Files that were joined keep a mark at each seam.
                yield number, line.lstrip("\ufeff")
        except UnicodeError:
            raise problem(path, number + 1, f"from here or soon after, this is not {encoding}. {remedy}") from None


def _encoding_of(path: Path, start: bytes) -> str:
    # Only text files need it, and every command imports this module.
    import chardet

    guess = chardet.detect(start, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"]
    found = (guess or "utf-8").lower()
    # With no byte-order mark, the wrong order or a stray NUL in UTF-8 would read as nonsense, and with no error.
    if (
        found.endswith(("-le", "-be"))
        and len(start.decode(found, "ignore").encode("latin-1", "ignore")) <= len(start) / 8
    ):
        raise problem(path, 1, "this holds a NUL, and its encoding is not clear. Give --encoding, such as utf-16-le.")
    return found
