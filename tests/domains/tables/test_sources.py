"""A file as people save it reads like a clean one, or the message names the line and the fix."""

import csv
import datetime
import gzip
import io
import json
import random
import subprocess
import sys

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from runner.common.findings import CheckError
from runner.data.frames.dialect import Dialect
from runner.data.frames.sources import open_source
from runner.errors import DataError

CLEAN = """price,day,city,y
1234.5,2024-01-31,Zürich,yes
-0.25,2024-02-01,New York,no
,2023-12-05,Zürich,no
12,2024-03-04,Bern,yes
"""
SEMICOLONS = CLEAN.replace(",", ";")
RECORDS = [
    {"price": 1234.5, "day": datetime.date(2024, 1, 31), "city": "Zürich", "y": "yes"},
    {"price": -0.25, "day": datetime.date(2024, 2, 1), "city": "New York", "y": "no"},
    {"price": None, "day": datetime.date(2023, 12, 5), "city": "Zürich", "y": "no"},
    {"price": 12, "day": datetime.date(2024, 3, 4), "city": "Bern", "y": "yes"},
]
JSON_LINES = "".join(json.dumps(record, default=str) + "\n" for record in RECORDS)


def dated(spelling):
    text = SEMICOLONS
    for record in RECORDS:
        text = text.replace(str(record["day"]), record["day"].strftime(spelling))
    return text


def workbook(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def parquet(table):
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


CELLS = [list(RECORDS[0])] + [list(record.values()) for record in RECORDS]
VARIANTS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1234", "1\u202f234"),
    "accounting": CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "($0.25)"),
    "typographic minus": CLEAN.replace("-0.25", "\u22120.25"),
    "n/a": CLEAN.replace("\n,", "\nN/A,"),
    "sep line": "sep=|\n" + CLEAN.replace(",", "|"),
    "title": "Sales, 2024\nExported,today\n\n" + CLEAN,
    "padded title": "Sales;;;\n;;;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("no\n", "no\n\n  \n") + ",,,\n",
    "bare separators": CLEAN + ",,,\n",
    "header case": CLEAN.replace("price,day,city,y", " Price ,DAY,City,Y "),
    "spaces": CLEAN.replace(",", ", ").replace("Bern", '"Bern"'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below": CLEAN.replace("\n", ",\n").replace("y,\n", "y\n", 1),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%y"),
    "points": dated("%d.%m.%Y"),
    "month names": dated("%B %d, %Y"),
    "offsets": dated("%Y-%m-%dT05:30:00+05:30"),
    "twelve hours": dated("%d %b %Y 12:00 AM"),
    "json lines": JSON_LINES,
    "json without nulls": JSON_LINES.replace('"price": null, ', ""),
    "json array": json.dumps(RECORDS, default=str, indent=2),
    "parquet": parquet(pa.Table.from_pylist(RECORDS)),
    "xlsx": workbook({"Data": CELLS}),
    "xlsx offset": workbook(
        {"Notes": [["Hi"]], "Data": [[], [None, *CELLS[0]]] + [[None, *r] for r in CELLS[1:]]}
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_reads_like_the_clean_file(load, save, name):
    clean, variant = load(CLEAN), load(VARIANTS[name])
    assert variant.classes == ["no", "yes"]
    assert variant.train.fields[1].tolist() == [1, 0, 0, 1]
    assert torch.equal(variant.train.fields[0], clean.train.fields[0])


@pytest.mark.filterwarnings("ignore::runner.errors.RunnerWarning")
@pytest.mark.parametrize("name", VARIANTS)
def test_predicts_from_any_variant(load, save, name):
    clean = load(CLEAN)
    (batch,) = clean.preprocessing.inputs(save(VARIANTS[name]), 10)
    assert torch.equal(batch.values, clean.train.fields[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,a\n\n2\n", r"line 4: '2' has 1 cell.*data.skip=4"),
        ('t,y\n"a\nb",a\nc,d,e\n', "line 4: 'c,d,e' has 3 cells"),
        ("x,z,y\n1,2,a\n1,5,2,\n", "line 3: .* has 4 cells"),
        ('y,t\na,ok\nb,"open\na,more\n', "line 3: a quotation mark.*data.quoted=false"),
        ('y,t\na,"open\nb,"next"\n', "line 2: a quotation mark"),
        ('y,t\na,ok\nb,"open\n', "line 3: a quotation mark"),
        ("x,y\n1,a\n2,b\n3,a\nabout 4,b\n5,a\n", "line 5: 'about 4' in column 'x'"),
        ("x,y\n1,a\n2,b\ninf,a\n", "line 4: 'inf'.*finite"),
        ("x,y\n1 kg,a\n2 kg,b\n500 g,a\n", "line 4: '500 g'.*number in kg"),
        ('x,y\n7,a\n"1,234",b\n', "line 3: '1,234'.*data.decimal=comma"),
        ("x;y\n1.234;a\n7;b\n", "line 2: '1.234'.*data.decimal=point"),
        ("d,y\n01/01/2024,a\n01/02/2024,b\n", "line 3: '01/02/2024'.*2024-02-01 .*date_order=dmy"),
        ("d,y\n13/01/2024,a\n14/01/2024,b\n01/15/2024,a\n", "line 4: '01/15/2024'.*order dmy"),
        ("d,y\n2024-01-01,a\n2024-02-30,b\n2024-01-03,a\n", "line 3: '2024-02-30'.*not a date"),
        ("n,x,y\np,1,a\nq,2,b\nTotal,3,\n", "line 4: 'Total'.*data.skip=4"),
        ("x,y\nkg,\n1,a\n2,b\n", "line 2: .*data.skip=2"),
        ("t,y\nééé,a\n".encode() + b"\xff,b\n", "line 3: the text is not valid utf-8"),
        ("x,yy\n1,a\n", "no column 'y'.*Did you mean 'yy'"),
        ("1,2,0\n3,4,1\n", "data.header=false"),
        ("x,y\n", "no rows of data"),
        ("x,y\np,a\nq,b\nx,y\np,a\n", "line 4: the header is repeated"),
        ("\n \n", "is empty"),
        ("<!DOCTYPE html><p>Sign in", "not a table"),
        (b"PAR1 cut short", "can't be read as Parquet"),
        (b"PK\x03\x04 cut short", "can't be read as a spreadsheet"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged gzip"),
        ('{"x": 1, "y": "a"}\n\n{"x": 2, "y": }\n', "line 3: .*not valid JSON"),
        ('# export\n{"x": 1, "y": "a"}\n', "line 1: '# export' is not valid JSON"),
        ('{"x": [1], "y": "a"}\n{"x": [2], "y": "b"}\n', "'x' holds lists"),
        (workbook({"S": [[], [], ["x", "y"], [1, "a"], [], [2, None]]}), "row 6: the target"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_names_the_line_and_the_fix(load, content, message):
    with pytest.raises(DataError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("content", "options", "mean"),
    [
        ('x,y\n2,a\n"1,234",b\n', {"decimal": "point"}, 618),
        ('x,y\n2,a\n"1,234",b\n', {"decimal": "comma"}, 1.617),
        ("x;z;y\n2;0,5;a\n1.234;1;b\n", {}, 618),
        ("x,y\n10%,a\n30%,b\n", {}, 0.2),
        ("x,y\n1,a\n-999.0,b\n3,a\n", {"missing": -999}, 2),
        ("x,y\nkg,\n1,a\n2,b\nTotal,\n", {"skip": [2, 5]}, 1.5),
        ("x,y\n01/02/1970,a\n01/02/1970,b\n", {"date_order": "mdy"}, 86400),
        ("x,z,y\n02/01/1970,13/01/2024,a\n02/01/1970,14/01/2024,b\n", {}, 86400),
        ("x,y\n25570,a\n19700102,b\n", {"date": "x"}, 86400),
        ("1,5;a\n2,5;b\n", {"header": False, "target": 2}, 2),
        ("x,y\n9,9\nx,y\n1,a\n3,b\n", {"header": 3}, 2),
        ('x\tt\ty\n1\t"so\ta\n3\tit is\tb\n', {"quoted": False}, 2),
        ("х,y\n1,да\n3,нет\n".encode("cp1251"), {"encoding": "cp1251", "features": "х"}, 2),
        (
            workbook({"A": [["x", "y"], [1, "a"]], "B": [["x", "y"], [5, "a"], [7, "b"]]}),
            {"sheet": "b"},
            6,
        ),
    ],
    ids=lambda value: "" if isinstance(value, str | bytes) else str(value),
)
def test_options_settle_doubts(load, content, options, mean):
    assert load(content, **options).preprocessing.encoders[0].mean == pytest.approx(mean)


@pytest.mark.parametrize("seed", range(20))
def test_every_cell_and_line_survives_any_block_boundary(save, small_blocks, seed):
    draw = random.Random(seed)
    text, rows, lines = io.StringIO(), [], []
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["a", "b", "y"])
    for number in range(60):
        text.write("\n" * (draw.random() < 0.1))
        alphabet = 'ab,"\né' if draw.random() < 0.3 else "ab"
        rows.append([f"r{number}"] + ["".join(draw.choices(alphabet, k=4)) for _ in range(2)])
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow(rows[-1])
    chunks = list(open_source(save(text.getvalue()), Dialect(), ["y"]).chunks())
    assert len(chunks) > 5
    assert [line for chunk in chunks for line in chunk.lines] == lines
    for place, name in enumerate("aby"):
        assert [c for chunk in chunks for c in chunk[name].to_pylist()] == [r[place] for r in rows]


def test_what_comes_late_in_a_file_counts(load, small_blocks):
    kinds = ["1", "2"] * 20 + ["3+", "3+"] * 5
    table = load("x,y\n" + "".join(f"{x},{'ab'[n % 3 > 0]}\n" for n, x in enumerate(kinds)))
    assert table.preprocessing.encoders[0].values == ["1", "2", "3+"]
    records = [{"x": n % 7, "y": 1.0 + n % 2} for n in range(30)] + [{"y": 1.0, "z": {"k": 5}}]
    table = load("".join(json.dumps(record) + "\n" for record in records))
    assert table.types == {"x": "numeric", "y": "target", "z.k": "numeric"}
    assert table.classes == ["1.0", "2.0"]


@pytest.mark.slow
@pytest.mark.parametrize("content", [CLEAN, "1,y\n" + "1.5,0\n2.5,1\n" * 20])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_may_need_its_encoding_named(load, content, encoding):
    wanted, raw = load(content, header=1).train.fields[0], content.encode(encoding)
    assert load(raw, header=1, encoding=encoding).train.fields[0].tolist() == wanted.tolist()
    try:  # chardet can tell the byte order of some such files, but none may be misread.
        assert load(raw, header=1).train.fields[0].tolist() == wanted.tolist()
    except DataError as error:
        assert "data.encoding=utf-16" in str(error)


def test_imports_neither_pandas_nor_scikit_learn(save):
    names = ("accounting", "offsets", "json lines", "parquet", "xlsx")
    text = "t,y\nthe first of two texts,a\nand here is another one,b\n"
    script = (
        "import sys; from runner.domains.tables.reader import load_table\n"
        "for f in sys.argv[1:]: list(load_table(f, 'y', missing='x').preprocessing.inputs(f, 2))\n"
        "print([name for name in ('pandas', 'sklearn') if name in sys.modules])"
    )
    files = [save(VARIANTS[name]) for name in names] + [save(text)]
    run = subprocess.run([sys.executable, "-c", script, *files], capture_output=True, text=True)
    assert run.stdout == "[]\n", run.stderr


@pytest.mark.parametrize("late", ["1.5", "1.234,5", " 7 ", "Null", "-999", "3 kg", '"8,5"', "1e3"])
def test_a_late_cell_reads_as_an_early_one(load, monkeypatch, late):
    content = "x;y\n" + "".join(f"{n},25;{n % 2}\n" for n in range(30)) + f"{late};1\n;\n"

    def outcome(seed):
        try:
            return (
                load(content, missing=-999, split={"val": 0, "seed": seed}).train.fields[0].tolist()
            )
        except DataError as error:
            return str(error).partition(", ")[2]

    whole = outcome(0)
    monkeypatch.setattr("runner.data.frames.sources.delimited.BLOCK", 8)
    assert outcome(1) == whole


def test_a_late_row_of_na_is_not_an_empty_row(load, small_blocks):
    with pytest.raises(DataError, match="line 32: the target 'y' has no value"):
        load("x,y\n" + "1.5,2.5\n" * 30 + "NA,NA\n", task="regression")


@pytest.mark.parametrize("city", ["Bern", '"Bern, CH"'])
@pytest.mark.parametrize("block", [8, 1 << 20])
def test_titles_and_empty_lines_keep_the_fast_parser_and_the_line_numbers(
    save, monkeypatch, city, block
):
    monkeypatch.setattr("runner.data.frames.sources.delimited.BLOCK", block)
    monkeypatch.delattr("runner.data.frames.sources.delimited.Delimited._read_with_csv")
    text = f"Sales\n\ncity,y\n\n{city},1\n\n\n{city},2\n,\n{city},3\n\n\n"
    chunks = list(open_source(save(text), Dialect(), ["y"]).chunks())
    assert [line for chunk in chunks for line in chunk.lines] == [5, 8, 10]
    assert [y for chunk in chunks for y in chunk["y"].to_pylist()] == ["1", "2", "3"]


@pytest.mark.parametrize("header", ["\ufeffx,y", '\ufeff"x","y"', "x , y "])
def test_files_joined_end_to_end_are_refused(load, header):
    with pytest.raises(DataError, match="line 4: the header is repeated"):
        load(f"{header}\np,a\nq,b\n" * 2)


def test_empty_json_lines_keep_the_fast_parser_and_the_line_numbers(save, monkeypatch):
    source = open_source(save('\n{"y": 1}\n\n{"y": 2}\n\n', ".jsonl"), Dialect(), ["y"])
    monkeypatch.delattr(type(source), "_chunk")
    assert [line for chunk in source.chunks() for line in chunk.lines] == [2, 4]


@pytest.mark.filterwarnings("ignore::runner.errors.RunnerWarning")
@pytest.mark.parametrize("block", [4, 1 << 20])
@pytest.mark.parametrize(
    ("content", "values"),
    [
        ('x,note\n,\n1,a\n,\n\n,\n3,"b\nc"\n3,d\n,\n,\n', [0, -1, 0, 0, 1, 1]),
        ('x\n1\n""\n3\n""\n', [-1, 0, 1, 0]),
        ("x\n\n1\n\n\n3\n\n\n", [0, -1, 0, 0, 1]),
        ('Title\n\nx,"long\nname"\n1,"a\n\nb"\n3,c\n\n', [-1, 1]),
        ('{"x": 1}\n\n{}\n{"x": 3}\n', [-1, 0, 1]),
        (workbook({"S": [[], ["x"], [], [1], [], [3]]}), [0, -1, 0, 1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_empty_row_is_predicted_in_its_place(load, save, monkeypatch, block, content, values):
    monkeypatch.setattr("runner.data.frames.sources.delimited.BLOCK", block)
    batches = list(load("x,y\n1,a\n3,b\n").preprocessing.inputs(save(content), 8))
    assert torch.cat([batch.values for batch in batches])[:, 0].tolist() == values
    assert batches[-1].keys["row"][-1] == len(values)


def test_sheets_that_could_each_be_the_table_stop(load):
    with pytest.raises(CheckError, match="'Jan', 'Feb' could each be .*data.sheet=Jan"):
        load(workbook({"Jan": CELLS, "Feb": CELLS}))
    with_key = workbook({"Jan": CELLS, "Key": [["name", "meaning"], ["y", "whether sold"]]})
    assert "The sheet 'Jan' is read" in load(with_key).decisions


def test_a_far_cell_is_refused_before_the_sheet_is_loaded(load):
    book = openpyxl.load_workbook(io.BytesIO(workbook({"Data": CELLS, "Notes": [["Hi"]]})))
    book["Data"]["XFD9000"].number_format = "0.0"  # A format alone takes no memory.
    book["Notes"]["XFD1048576"] = "x"
    book.save(buffer := io.BytesIO())
    with pytest.raises(DataError, match="'Notes' .* row 1,048,576 and column 16,384"):
        load(buffer.getvalue())
    assert len(load(buffer.getvalue(), sheet="Data").train) == 4


def test_a_line_past_the_column_limit_is_refused(load):
    with pytest.raises(DataError, match="more than 20,000 columns"):
        load("a," * 200_000 + "y")
