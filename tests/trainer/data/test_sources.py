"""The kinds of file and folder that `data.train_files` takes."""

import bz2
import gzip
import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from conf.errors import ConfigError
from conf.file_spec import FileSpec
from tests.support.reading import read_rows, write_json_lines
from tests.support.samples import noise
from trainer.data import tables
from trainer.data.errors import BadRow
from trainer.data.media import read_into_memory

ANSWERS = ["007", "1/2", "NA", "3:15", "1e5", "TRUE", "[1, 2]"]
ROWS = [{"problem": f'Say "{number}", é;\nthen stop', "answer": answer} for number, answer in enumerate(ANSWERS)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
PICTURE = noise(64, 64)["bytes"]


def table(separator=",", header=("problem", "answer"), end="\n"):
    cells = [header, *(('"' + row["problem"].replace('"', '""') + '"', f'"{row["answer"]}"') for row in ROWS)]
    return "".join(separator.join(line) + end for line in cells)


def assert_holds_the_rows(entry):
    assert [(row.messages, row.answer) for row in read_rows(entry)] == [
        ([("user", row["problem"])], row["answer"]) for row in ROWS
    ]


FILES = {
    "plain.csv": table().encode(),
    "plain.tsv": table("\t").encode(),
    "excel.CSV": table(";", ("Problem ", "ANSWER")).replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.tsv": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "powershell.jsonl": LINES.replace("\n", "\r\n").encode("utf-16"),
    "titled.csv": f"Sums, by me, May;\n;\n{table(';')}".encode(),
    "commented.tsv": ("# Exported: 2020-01-03\n" + table("\t")).encode(),
    "declared.csv": f"sep=|\n{table('|')}".encode(),
    "padded.csv": ("\n" + table(", ", end=",\n \n") + ",,\n").encode(),
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "rows.json.gz": gzip.compress(json.dumps(ROWS, indent=1).encode()),
    "rows.csv.bz2": bz2.compress(table().encode()),
    "rows.ndjson": LINES.encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_text_files_keep_their_cells_as_text(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert_holds_the_rows(tmp_path / name)
    assert read_rows(tmp_path / name)[0].data_source == name.partition(".")[0]


def test_numbers_that_a_spreadsheet_formatted_draw_a_warning(tmp_path):
    misread = ["12,5", "-3,25", "0,125", "1250,500", "1.250,5", "12,5 %", "(3.25)", "(1,250.50)", "3.25-"]
    plain = ["12.5", "1,250", "-1,250,000.5", "1, 2", "1,2,3", "(1,2)", "(3)", "18-24", "A,C"]
    (tmp_path / "rows.csv").write_text("problem;answer\n" + "".join(f"Q;{cell}\n" for cell in misread + plain))
    rows = read_rows(tmp_path / "rows.csv")
    assert [row.answer for row in rows] == misread + plain
    assert [row.answer for row in rows if "decimal comma" in "".join(row.warnings)] == misread


def test_a_csv_file_that_pandas_wrote_from_nested_rows(tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    chat = [{"role": "user", "content": "<image>Q"}]
    row = {"prompt": chat, "images": ["a.png"], "answer": ["7", "seven"], "extra_info": {"index": 3}}
    pa.Table.from_pylist([row]).to_pandas().assign(answer=[row["answer"]]).to_csv(tmp_path / "rows.csv")
    (read,) = read_rows(tmp_path / "rows.csv")
    assert (read.messages, read.images) == ([("user", "<image>Q")], [str(tmp_path / "a.png")])
    assert (read.answer, read.extra_info["index"]) == (["7", "seven"], 3)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", b'problem,answer\n"a\nb",1\nHow much?,1,000', "line 4 has 3 cells, but line 1 names 2 columns"),
        ("a.csv", b"Export,\n\nproblem,answer\nQ,1,2", "line 4 has 3 cells, but line 3 names 2 columns"),
        ("a.csv", b"id,problem,answer\nQ,1", "line 2 has 2 cells"),
        ("a.csv", b"Export,\n\ntext,gold\nQ,1", "line 3 has a value in column 2, .* remove any lines above"),
        ("a.csv", b"problem,answer,answer\nQ,1,2", "line 1 names two columns 'answer'"),
        ("a.csv", b'problem,answer\nQ,1\n"Q,2\nQ,3', "line 3 has a cell that cannot be read"),
        ("a.csv", "problem,answer\né,1".encode("cp1252"), "Save it as UTF-8"),
        ("a.tsv", "problem\tanswer\nQ\t1".encode("utf-16")[:-1], "Save it as UTF-8"),
        ("a.csv", b"problem,answer\n", "has no rows"),
        ("a.csv", b"Exported,\nBy me,\ntext,gold", "columns Exported, or remove any lines above"),
        ("a.json", b'\n[{"problem": "Q"},\n]', "A comma follows the last row: line 3"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "Cannot read .* ended before"),
        ("a.json", b"[" * 50_000, "nested over the limit of 100 levels: line 1"),
        ("a.jsonl", b'{"a":' * 50_000, "nested over the limit of 100 levels"),
        ("a.zip", b"junk", "cannot be unpacked"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_or_damaged_file_is_refused(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    with pytest.raises((ConfigError, BadRow), match=expected):
        read_rows(tmp_path / name)


def test_parquet_with_unusual_columns_and_empty_row_groups(tmp_path):
    rows = pa.Table.from_pylist(ROWS)
    rows = rows.set_column(1, "answer", rows["answer"].dictionary_encode())
    rows = rows.append_column("tags", pa.array([[("a", 1)]] * len(ROWS), pa.map_(pa.string(), pa.int8())))
    rows = rows.append_column("id", pa.array([uuid.UUID(int=5).bytes] * len(ROWS), pa.uuid()))
    with pq.ParquetWriter(tmp_path / "rows.parquet", rows.schema) as writer:
        for part in (rows[:0], rows[:3], rows[:0], rows[3:]):
            writer.write_table(part)
    assert_holds_the_rows(tmp_path / "rows.parquet")
    columns = read_rows(tmp_path / "rows.parquet")[0].extra_info
    assert (columns["tags"], columns["id"]) == ({"a": 1}, uuid.UUID(int=5))


def test_values_of_mixed_types_that_datasets_stored_as_json(tmp_path):
    mixed = datasets.Json()
    message = {"role": datasets.Value("string"), "content": mixed}
    records = [
        {"prompt": [{"role": "user", "content": content}], "answer": answer}
        for content, answer in (("Q", "seven"), ([{"type": "text", "text": "Q"}], 7))
    ]
    rows = datasets.Dataset.from_list(records, datasets.Features(prompt=datasets.List(message), answer=mixed))
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for entry in ("rows.parquet", "saved"):
        read = [(row.messages, row.answer) for row in read_rows(tmp_path / entry)]
        assert read == [([("user", "Q")], "seven"), ([("user", "Q")], 7)]


def test_folders_that_datasets_saved(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=rows.select([0]), test=rows).save_to_disk(tmp_path / "two")
    assert_holds_the_rows(tmp_path / "one")
    assert_holds_the_rows(f"{tmp_path}/two@test")
    with pytest.raises(ConfigError, match="its splits are train, test"):
        read_rows(f"{tmp_path}/two@dev")


def test_shards_by_folder_pattern_and_config(tmp_path):
    for name in ("easy", "hard"):
        (tmp_path / name).mkdir()
    for number, rows in enumerate([ROWS[:3], ROWS[3:]]):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"easy/part-{number}.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS[:1]), tmp_path / "hard/part-0.parquet")
    configs = [{"config_name": name, "data_files": f"{name}/*"} for name in ("hard", "easy")]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for entry in ("/easy", "/easy/*.parquet", ":easy", ":easy@train"):
        assert_holds_the_rows(f"{tmp_path}{entry}")
    assert [row.set_name for row in read_rows(f"{tmp_path}:hard")] == [f"{tmp_path.name}_hard"]
    with pytest.raises(ConfigError, match=r"'medium' not found.*hard"):
        read_rows(f"{tmp_path}:medium")


def test_a_hub_id_with_a_config():
    spec = FileSpec.parse("val=org/name:sub-1.0@test#5").absolute()
    assert spec == FileSpec("org/name", "val", "test", 5, "sub-1.0") and spec.is_hub_id
    assert str(spec) == "val=org/name:sub-1.0@test#5"


def zip_of(file, members):
    file.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("entry", ["folder", "folder.zip", "zips", "beside"])
def test_image_folders_zipped_or_not(tmp_path, entry):
    members = {"metadata.csv": "file_name,problem,answer\na.png,Q,007", "a.png": PICTURE, "b.png": b"", "c.png": b""}
    zip_of(tmp_path / "folder.zip", {f"set/train/{name}": content for name, content in members.items()})
    zip_of(tmp_path / "zips/train.zip", members)
    for name in ("folder", "beside"):
        shutil.unpack_archive(tmp_path / "zips/train.zip", tmp_path / name)
    (tmp_path / "beside/metadata.csv").unlink()
    write_json_lines(tmp_path / "beside/rows.jsonl", [{"problem": "Q", "image": "a.png", "answer": "007"}])
    (row,) = read_rows(tmp_path / entry)
    assert (row.messages, row.answer, read_into_memory(row.images[0])) == ([("user", "<image>Q")], "007", PICTURE)


def test_paths_into_a_zip_file(tmp_path):
    zip_of(tmp_path / "flat.zip", {"a.png": PICTURE})
    zip_of(tmp_path / "deep.zip", {"deep\\x\\a.png": PICTURE})
    paths = ["flat.zip/a.png", "flat/a.png", "deep/x/a.png", f"zip://a.png::{tmp_path}/flat.zip"]
    file = write_json_lines(tmp_path / "rows.jsonl", [{"problem": "Q", "images": paths, "answer": "7"}])
    assert list(map(read_into_memory, read_rows(file)[0].images)) == [PICTURE] * 4
    zip_of(tmp_path / "flat.zip", {"other.png": PICTURE})
    with pytest.raises(BadRow, match=r"there is no file flat\.zip/a\.png"):
        read_rows(file)


def test_a_class_label_answer_is_its_name(tmp_path):
    label = datasets.ClassLabel(names=["cat", "dog"])
    features = {"problem": datasets.Value("string"), "label": label, "all": datasets.List(label), "gold": {"y": label}}
    records = [{"problem": "Q", "label": index, "all": [index, 0], "gold": {"y": index}} for index in (1, 0, -1)]
    rows = datasets.Dataset.from_list(records, datasets.Features(features))
    rows.to_parquet(file := tmp_path / "set/train.parquet")
    rows.save_to_disk(tmp_path / "saved")

    def answers(entry, key=None):
        return [row.answer for row in read_rows(entry, answer_key=key, require_answer=False)]

    for entry in (file, file.parent, tmp_path / "saved"):
        assert answers(entry) == answers(entry, "gold.y") == ["dog", "cat", None]
        assert answers(entry, "all")[0] == ["dog", "cat"]
    with pytest.raises(BadRow, match="there is no answer"):
        read_rows(file)


@pytest.mark.parametrize("entry", ["set/train.parquet", "set/train.jsonl", "set/train.csv", "set", "set.zip"])
def test_a_replaced_file_is_read_again_and_cached_once(tmp_path, monkeypatch, entry):
    """The size and the modification time stay the same."""
    monkeypatch.setenv("LOOKONCE_CACHE", str(tmp_path / "cache"))
    file = tmp_path / (entry if "/" in entry else "set/train.parquet")
    file.parent.mkdir()
    for answer in "123":
        row = {"problem": "Q", "answer": answer}
        if file.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist([row]), file)
        else:
            file.write_text(json.dumps(row) if file.suffix == ".jsonl" else f"problem,answer\nQ,{answer}")
        for written in (file, shutil.make_archive(tmp_path / "set", "zip", file.parent)):
            os.utime(written, (1e9, 1e9))
        assert read_rows(tmp_path / entry)[0].answer == answer
    (copy,) = Path(tmp_path / "cache/data").rglob("*.arrow")
    made = copy.stat().st_mtime_ns
    file.touch()
    read_rows(tmp_path / entry)
    assert copy.stat().st_mtime_ns == made


@pytest.mark.parametrize(("can_map", "most_pages"), [(True, 2.5), (False, 6)])  # Of the file's ten.
def test_reading_parquet_holds_a_few_pages_however_many_it_has(tmp_path, monkeypatch, can_map, most_pages):
    page, write, before, held = 1024 * 1000, tables._write, pa.total_allocated_bytes(), []
    pictures = [os.urandom(1000) for _ in range(10 * 1024)]
    pq.write_table(pa.table({"image": pictures}), tmp_path / "rows.parquet", dictionary_pagesize_limit=page)

    def watched(batches):
        for batch in batches:
            held.append(pa.total_allocated_bytes() - before)
            yield batch

    def map_only_the_cache(path, memory_map=pa.memory_map):
        return memory_map(path if can_map or path.endswith(b".arrow") else tmp_path.as_posix())

    monkeypatch.setattr(tables, "_write", lambda folder, schema, batches: write(folder, schema, watched(batches)))
    monkeypatch.setattr(pa, "memory_map", map_only_the_cache)
    shard, _ = tables.open_table(str(tmp_path / "rows.parquet"), None)
    assert pa.Table.from_batches(shard.batches)["image"].to_pylist() == pictures
    assert max(held) < most_pages * page
