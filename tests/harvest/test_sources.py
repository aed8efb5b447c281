"""Every kind of input gives the same records."""

import bz2
import datetime
import gzip
import json
import lzma
import sys
import zipfile

import datasets
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from hf_capture.harvesting.sources import Source

CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
ROWS = [
    {"text": "café", "messages": [{"role": "user", "content": "a"}, CALL], "ids": [1, 2], "label": 1, "tags": ["x"]},
    {"text": None, "messages": None, "ids": [], "label": 0, "tags": []},
    {"text": "b\nc", "messages": [{"role": "user", "content": "b"}], "ids": [3], "label": 1, "tags": ["y", "z"]},
]
TABLE = pyarrow.Table.from_pylist(ROWS)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def read(texts, **options):
    return [(one.content, *json.loads(one.kept or "[]")) for one in Source(texts, **options)]


def assert_holds_the_rows(texts, **options):
    for column in ("text", "messages", "ids"):
        expected = [(row[column] or "", row["label"], row["tags"]) for row in ROWS]
        assert read(texts, column=column, keep=["Label", "tags"], **options) == expected


def zipped(path, *names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, LINES)


def streamed(path):
    with pyarrow.ipc.new_stream(path, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=2)


def parquet_in_gzip(path):
    pyarrow.parquet.write_table(TABLE, path)
    path.write_bytes(gzip.compress(path.read_bytes()))


WRITERS = {
    "a.parquet": lambda path: pyarrow.parquet.write_table(TABLE, path, row_group_size=2),
    "a.parquet.gz": parquet_in_gzip,
    "a.feather": lambda path: pyarrow.feather.write_feather(TABLE, path, chunksize=2),
    "a.arrow": streamed,
    "a.json": lambda path: path.write_text(json.dumps(ROWS, indent=1), encoding="utf-16"),
    "one line.json": lambda path: path.write_text(json.dumps(ROWS)),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES)),
    "a.jsonl.bz2": lambda path: path.write_bytes(bz2.compress(LINES)),
    "a.jsonl.xz": lambda path: path.write_bytes(lzma.compress(LINES)),
    "a.jsonl.zst": lambda path: path.write_bytes(pyarrow.compress(LINES, "zstd", asbytes=True)),
    "a.jsonl.lz4": lambda path: path.write_bytes(pyarrow.compress(LINES, "lz4", asbytes=True)),
    "a.jsonl.zip": lambda path: zipped(path, "a.jsonl"),
    "saved": lambda path: datasets.Dataset(TABLE).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_holds_the_rows(tmp_path / name)


def test_objects():
    table = datasets.Dataset(TABLE)
    frames = pandas.DataFrame(ROWS), TABLE.to_pandas(), pandas.DataFrame(ROWS).convert_dtypes()
    for texts in (ROWS, TABLE, table, table.with_format("torch"), table.to_iterable_dataset(), *frames):
        assert_holds_the_rows(texts)
    for texts in (*(frame["text"] for frame in frames), frames[0]["text"].tolist()):
        assert read(texts) == [("café",), ("",), ("b\nc",)]
    assert read(table.with_transform(lambda rows: {"text": ["new"] * len(rows["text"])})) == [("new",)] * 3
    days = pandas.DataFrame({"text": ["a", "b"], "day": [datetime.date(2024, 5, 1), None]})
    assert read(days, keep="day") == [("a", "2024-05-01"), ("b", None)]


def test_lines_that_are_arrays_and_a_tables_kept_columns(tmp_path):
    (tmp_path / "a.jsonl").write_text('[1, 2]\n\n[{"role": "user", "content": "a"}]\n')
    assert read(tmp_path / "a.jsonl") == [([1, 2],), ([{"role": "user", "content": "a"}],)]
    (tmp_path / "a.csv").write_text("label;text\n007;a\n")
    assert read(tmp_path / "a.csv", keep="label") == [("a", "007")]


def test_a_folder_and_a_glob_are_read_in_counting_order(tmp_path):
    for name, row in zip(["data/part-2", "data/part-10", "more/part-1"], ROWS, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
    for name in ("README.md", "LICENSE", ".gitattributes", "_SUCCESS"):
        (tmp_path / name).write_text("not data")
    assert_holds_the_rows(tmp_path)
    (tmp_path / "notes.txt").write_text("not data")
    assert_holds_the_rows(f"{tmp_path}/**/*.jsonl")
    with pytest.raises(ValueError, match=r"several kinds of file.*glob"):
        read(tmp_path)


def test_a_dataset_by_name_is_streamed(tmp_path, monkeypatch):
    (tmp_path / "train.jsonl").write_text(json.dumps(ROWS[0] | {"text": "other"}))
    (tmp_path / "test.jsonl").write_bytes(LINES)
    asked, real = [], datasets.load_dataset

    def from_the_folder(name, subset, **options):
        asked.append((name, subset, options))
        return real(str(tmp_path), **options, cache_dir=str(tmp_path / ".cache"))

    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    assert read("someone/data", split="test", subset="en", max_inputs=2, keep="label") == [("café", 1), ("", 0)]
    assert asked == [("someone/data", "en", {"streaming": True})]
    with pytest.raises(ValueError, match=r"has the splits train, test.*--split"):
        read("someone/data")
    with pytest.raises(FileNotFoundError, match=r"no file at someone/data\.jsonl"):
        read("someone/data.jsonl")
    assert len(asked) == 2


def test_errors_name_the_file_and_the_row(tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.table({"text": [None] * 299 + [1.5]}), tmp_path / "a.parquet")
    with pytest.raises(TypeError, match=r"a.parquet, row 300: a text must be a string"):
        read(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"a.parquet: there is no column 'label' among 'text'.*--keep"):
        read(tmp_path / "a.parquet", keep="label")
    with pytest.raises(TypeError, match="Input 0: a bytes cannot be kept"):
        read([{"text": "a", "image": b""}], keep="image")
    zipped(tmp_path / "a.jsonl.zip", "a", "b")
    with pytest.raises(ValueError, match=r"holds 2 files\. Unpack it"):
        read(tmp_path / "a.jsonl.zip")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"hf_capture\[data\]"):
        read(tmp_path / "a.parquet")
