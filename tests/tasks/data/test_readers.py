"""The readers give the rows and values that were written, from one version of a file."""

import csv
import json
import os
import pickle
import random
import time
from decimal import Decimal

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from postrain.config import DataConfig
from postrain.errors import PostrainError
from postrain.tasks.data.sources import open_source


def opened(path):
    return open_source(str(path), DataConfig(), held_out=False)


def rows_of(source):
    return [source[index] for index in range(len(source))]


@pytest.fixture
def source(tmp_path):
    def write(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return opened(tmp_path / name)

    return write


def cells_of(source):
    return [list(row.values()) for row in rows_of(source)]


@pytest.mark.parametrize(
    "rows",
    [
        [['"Hello, he said', "1"], ["How long?", "2"], ['A board of 6"', "3"]],
        [["a", '"1'], ["b", "2"], ["c", '6"']],
        [['"Hello" is a word', "1"], ['"Hi"', "2"]],
        [['Say "hi"', '"hi"'], ["b", "2"]],
        [['    """A docstring."""', "1"], ["b", "2"]],
        [['"Hi"', "0"], ['"Hello', "1"], ['6"', "2"]],
        [['"Never closed', "1"], ["b", "2"]],
        [['"Hello', "yes"], ["b", "2"], ['A board of 2x6"', "3"]],
        [['"Hello.', "1"], *[["More.", "2"]] * 30, ['Bye."', "3"]],
    ],
)
def test_a_tsv_without_quoting_keeps_its_rows_and_quotation_marks(source, rows):
    assert cells_of(source("a.tsv", "".join("\t".join(row) + "\n" for row in [["prompt", "answer"], *rows]))) == rows


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_pandas_writes_is_read_back(tmp_path, separator, quoting):
    cells = ['"Hello', '6"', '"a"', "two\nlines", "a\tb", "a, b; c", "    def f(x):", "end  ", "007", "f():\n\treturn"]
    generator = random.Random(0)
    for _ in range(150):
        rows = [generator.choices(cells, k=2) for _ in range(generator.randint(1, 3))]
        table = pd.DataFrame(rows, columns=["prompt", "answer"])
        table.to_csv(tmp_path / "a.csv", sep=separator, quoting=quoting, index=False)
        assert cells_of(opened(tmp_path / "a.csv")) == rows


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.tsv", 'prompt\tanswer\n"a\t1\nb\t2\n6"\t3\n', 3),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n6",3\n', 1),
        ("a.tsv", 'prompt\n"a\nb\n6"\n', 1),
        ("a.tsv", '"prompt"\tanswer\n"a\t1\nb\t2\n6"\t3\n', 1),
    ],
)
def test_lines_that_may_be_one_row_or_several_are_pointed_out(source, name, text, rows):
    read = source(name, text)
    assert len(read) == rows
    assert "lines 2 to 4" in read.warnings[0]


@pytest.mark.parametrize(
    "rows",
    [
        [["line1\tx\nline2", "1"], ["b", "2"]],
        [["line1\tx\nline2", "yes"], ["b", "no"]],
        [["name\tsize\nIs it 6", "1"], ["b", "2"]],
        [["a\t1\nb\t2\nWhat is the sum?", "3"]],
        [["a", "x\ny\tz"]],
        [["a", "\n6\t6"]],
    ],
)
def test_a_cell_of_pandas_whose_lines_look_like_rows_is_read_back_and_pointed_out(tmp_path, rows):
    pd.DataFrame(rows, columns=["prompt", "answer"]).to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert cells_of(read := opened(tmp_path / "a.tsv")) == rows
    assert "lines 2 to" in read.warnings[0]


def test_quotation_marks_that_may_be_text_are_pointed_out(source):
    read = source("a.tsv", 'prompt\tanswer\n"a, b"\t1\n"Hi"\t2\n')
    assert cells_of(read) == [["a, b", "1"], ["Hi", "2"]]
    assert 'line 3: "Hi" is read without its quotation marks' in read.warnings[0]


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("prompt,answer\n    def f(x):,  return x \n", ["    def f(x):", "  return x "]),
        ("prompt\n    def f(x):\n", ["    def f(x):"]),
        ('prompt, answer\n    def f(x):, "a, b"\n', ["    def f(x):", "a, b"]),
        ('prompt,"answer, short"\na,  b\n', ["a", "  b"]),
        ("prompt, answer\n1 + 1, 2\n", ["1 + 1", "2"]),
        ('prompt,answer\n  x, "a, b"\n', ["  x", "a, b"]),
    ],
)
def test_a_cell_keeps_its_spaces_unless_they_pad_the_separator(source, text, cells):
    assert cells_of(source("a.csv", text)) == [cells]


def test_json_in_a_cell_stays_text_unless_it_is_a_conversation(source):
    text = 'prompt\tanswer\tother\na\t[{"role": "admin"}]\t[{\'role\': 1}]\n'
    assert cells_of(source("a.tsv", text)) == [["a", '[{"role": "admin"}]', "[{'role': 1}]"]]


def test_cells_under_no_name_are_pointed_out_unless_they_number_the_rows(source):
    assert not source("a.csv", ",prompt,answer,\n0,a,1,\n").warnings
    assert "line 3" in source("a.csv", "prompt,answer,\na,1,\n1,000 + 1,1001\n").warnings[0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "a", "answer": 1, "answer": 2}', "line 2 has two values for 'answer'"),
        ("a.json", '[{"prompt": "a", "info": {"x": 1, "x": 2}}]', "has two values for 'x'"),
        ("a.tsv", 'prompt\tanswer\n"a" b\t1\nc\n', "line 3 has 1 cells"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", "two columns named answer"),
    ],
)
def test_a_row_that_has_no_one_reading_is_refused(source, name, text, message):
    with pytest.raises(PostrainError, match=message):
        source(name, text)


@pytest.mark.parametrize("number", ["3.14159265358979323846264", "12345678901234567890.5", "1e-400", "9" * 40, "0.5"])
def test_a_json_number_keeps_all_its_digits(source, number):
    (row,) = rows_of(source("a.jsonl", f'{{"prompt": "a", "answer": {number}}}'))
    answer = pickle.loads(pickle.dumps(row))["answer"]  # as a reward's process gets it
    assert Decimal(str(answer)) == Decimal(number)
    assert answer == json.loads(number)


def test_a_column_that_only_a_late_row_has_is_known(source):
    read = source("a.jsonl", '{"prompt": "a"}\n' * 3000 + '{"prompt": "a", "tests": [1]}')
    assert (read.columns, read[3000]["tests"]) == (["prompt", "tests"], [1])


@pytest.mark.parametrize("place", ["data/train.parquet", "data"])
def test_a_class_label_gives_its_name_at_any_depth(tmp_path, place):
    label = datasets.ClassLabel(names=["no", "yes"])
    kinds = {"prompt": datasets.Value("string"), "label": label, "more": {"all": [label], "each": [{"one": label}]}}
    more = {"all": [0, 1], "each": [{"one": 1}]}
    stored = [{"prompt": "a", "label": 1, "more": more}, {"prompt": "b", "label": -1, "more": None}]
    datasets.Dataset.from_list(stored, datasets.Features(kinds)).to_parquet(tmp_path / "data/train.parquet")
    named = {"all": ["no", "yes"], "each": [{"one": "yes"}]}
    assert cells_of(opened(tmp_path / place)) == [["a", "yes", named], ["b", None, None]]


def test_a_short_float_is_the_number_that_was_written(tmp_path):
    columns = {
        "answer": pa.array([0.1], pa.float32()),
        "all": pa.array([[2.7]], pa.list_(pa.float32())),
        "wide": [1 / 3],
    }
    pq.write_table(pa.table({"prompt": ["a"], **columns}), tmp_path / "a.parquet")
    assert cells_of(opened(tmp_path / "a.parquet")) == [["a", 0.1, [2.7], 1 / 3]]


def test_an_answer_that_parquet_holds_as_bytes_is_text(task, tmp_path):
    pq.write_table(pa.table({"prompt": ["a"], "answer": ["é".encode()]}), tmp_path / "a.parquet")
    assert task(None, name="a.parquet").prompts.draw(0, 1).prompts[0].answer == "é"


def test_an_answer_that_is_a_timestamp_is_pointed_out(task, tmp_path):
    pd.DataFrame({"prompt": ["a"], "answer": pd.to_datetime(["2024-01-01"])}).to_parquet(tmp_path / "a.parquet")
    assert "row 1: The answer is a timestamp" in task(None, name="a.parquet").notices[0]


def test_a_value_that_python_cannot_hold_is_named(tmp_path):
    pq.write_table(pa.table({"prompt": ["a"], "when": pa.array([2**62], pa.timestamp("us"))}), tmp_path / "a.parquet")
    with pytest.raises(PostrainError, match="row 1 cannot be read"):
        opened(tmp_path / "a.parquet")[0]


def test_a_parquet_file_that_was_replaced_under_its_old_date_is_read_anew(tmp_path):
    for prompt in "ab":
        pq.write_table(pa.table({"prompt": [prompt]}), tmp_path / "a.parquet")
        os.utime(tmp_path / "a.parquet", (1, 1))
        assert cells_of(opened(tmp_path / "a.parquet")) == [[prompt]]


def test_a_folder_of_csv_files_warns_that_its_values_are_typed(tmp_path):
    (tmp_path / "train.csv").write_text("prompt,answer\na,007\n")
    assert "007 becomes 7" in opened(tmp_path).warnings[0]


FILES = {
    "a.jsonl": "".join(f'{{"prompt": "p{i}", "answer": {i}}}\n' for i in range(5)),
    "a.csv": "prompt,answer\n" + "".join(f'"p{i}\nq",{i}\n' for i in range(5)),
}


def replace(path, text):
    path.with_name("new").write_text(text)
    path.with_name("new").replace(path)


HARMLESS = {
    "touched": lambda path, _: os.utime(path, (1, 1)),
    "written again": lambda path, text: path.write_text(text),
    "replaced by a copy": replace,
    "replaced by another": lambda path, text: replace(path, text.replace("p3", "x3")),
    "extended": lambda path, text: path.write_text(text + text),
    "deleted": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("change", HARMLESS)
def test_the_rows_that_were_opened_outlast_a_change_that_leaves_them_whole(source, tmp_path, name, change):
    before = rows_of(read := source(name, FILES[name]))
    HARMLESS[change](tmp_path / name, FILES[name])
    if change != "deleted":
        os.utime(tmp_path / name, (2, 2))  # a clock may be too coarse to tell
    assert rows_of(read) == before


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("edit", [lambda text: text.replace("p3", "x3"), lambda text: text[: text.index("p3")]])
def test_a_row_that_was_edited_in_place_is_never_read_even_under_the_old_date(
    source, tmp_path, monkeypatch, name, edit
):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    read = source(name, FILES[name])
    path = tmp_path / name
    date = path.stat().st_mtime_ns
    path.write_text(edit(FILES[name]))
    os.utime(path, ns=(date, date))
    with pytest.raises(PostrainError, match=r"line \d has changed .* Restore the file"):
        read[3]
    path.write_text(FILES[name])
    assert read[3]["prompt"].startswith("p3")


def test_a_copy_of_the_same_bytes_that_is_under_way_is_waited_for(source, tmp_path, monkeypatch):
    before = rows_of(read := source("a.jsonl", FILES["a.jsonl"]))
    lines = iter(FILES["a.jsonl"].splitlines(keepends=True))
    with (tmp_path / "a.jsonl").open("w", buffering=1) as copy:
        monkeypatch.setattr(time, "sleep", lambda _: copy.write(next(lines)))
        assert read[4] == before[4]
