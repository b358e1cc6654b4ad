import csv
import datetime
import json
import random
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.data.frames.dialect import Dialect
from runner.data.frames.names import fold_value
from runner.data.frames.parsing import numbered_date, read_date
from runner.domains.tables.reader.encoders import CategoricalEncoder, DateEncoder
from runner.domains.tables.reader.preprocessing import TablePreprocessing
from runner.errors import ConfigError, RunnerError, UserError

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore::runner.errors.RunnerWarning")
QUICK = ["trainer.steps=20", "optimizer.lr=0.02", "hooks.summary=null", "run.dir=a"]
NAMES = ["size (cm)", "_/0", "when", "prediction", "paid"]
NEW = [
    ["1.5", "RED ", "2024-03-01 08:30:00", "3", "1"],
    ["", "Straße", "31/01/2024", "-999", "no"],
    ["1e9", "purple", "5 Mar 2031 7:05 pm", "0", ""],
    ["-4", "", "", "", "TRUE"],
    ["2", "n/a", "n/a", "1", "False"],
]


def write(name, header, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def train(target, *words, names=NAMES):
    rows = []
    for n in range(120):
        kind = ["red", "Blue.", "STRASSE", "", "7.0"][n % 5] if n % 13 else f"rare{n}"
        when = datetime.datetime(2024, 1, 1) + datetime.timedelta(hours=79 * n)
        cells = [n % 11 / 4 if n % 7 else "", kind, f"{when:%d/%m/%Y %H:%M}", n % 4, n % 3 == 0]
        rows.append([*cells, "abc"[n % 3], n % 2 * 2 - 1, 1.5 ** (n % 9), n % 2, int(n % 5 == 0)])
    write("t.csv", [*NAMES, "letter", "sign", "amount", "odd", "fifth"], rows)
    data = ["data=table", "data.path=t.csv", f"data.target={target}", "data.max_categories=6"]
    data += [f"data.features={json.dumps(names)}", "data.missing=[-999,n/a]"]
    runner.train([*data, *QUICK, *words], quiet=True)


def both(**options):
    """For the same new rows, the file's outputs by name, and the rows that predict writes."""
    write("new.csv", NAMES, NEW)
    runner.predict("a", "new.csv", "p.jsonl", quiet=True, **options)
    session = onnxruntime.InferenceSession("m.onnx")
    assert [each.name for each in session.get_inputs()] == NAMES
    feed = {
        each.name: np.array(cells, object)
        if each.type == "tensor(string)"
        else np.array([float(cell or "nan") for cell in cells])
        for each, cells in zip(session.get_inputs(), zip(*NEW, strict=True), strict=True)
    }
    names = [each.name.removesuffix(" (output)") for each in session.get_outputs()]
    found = dict(zip(names, session.run(None, feed), strict=True))
    return found, list(map(json.loads, Path("p.jsonl").read_text().splitlines()))


def probabilities(rows):
    return np.array([[v for k, v in row.items() if k.startswith("probability_")] for row in rows])


@pytest.mark.slow
def test_one_file_gives_what_predict_does(project):
    train("letter")
    about = runner.export("a", "m.onnx", raw=True, quiet=True)
    assert [path.name for path in Path().glob("m.*")] == ["m.onnx"]
    assert (about["classes"], about["checked"]["training_rows"]) == (["a", "b", "c"], 120)
    found, rows = both()
    assert found["prediction"].tolist() == [row["prediction"] for row in rows]
    assert found["probabilities"] == pytest.approx(probabilities(rows), abs=1e-5)
    assert str(project.path).encode() not in Path("m.onnx").read_bytes()


@pytest.mark.slow
def test_numbers_on_a_log_scale_without_the_training_file(project):
    train("amount", "task=regression", "data.target_transform=log")
    Path("t.csv").unlink()
    assert runner.export("a", "m.onnx", raw=True, quiet=True)["checked"]["training_rows"] == 0
    found, rows = both()
    assert found["prediction"] == pytest.approx([row["prediction"] for row in rows], rel=1e-5)


@pytest.mark.slow
def test_folds_are_averaged_and_a_threshold_is_of_the_positive_class(project, monkeypatch):
    for fold, name in enumerate("ab"):
        words = ["split.folds=2", f"split.fold={fold}", f"run.dir={name}"]
        train("sign", "task=binary", "data.positive=-1", *words)
    monkeypatch.setattr("runner.inference.reopen.find_folds", lambda _: [Path("a"), Path("b")])
    about = runner.export("a", "m.onnx", raw=True, threshold=0.3, quiet=True)
    found, rows = both(threshold=0.3)
    assert (about["classes"], len(about["averaged"])) == (["1", "-1"], 2)
    assert found["probabilities"] == pytest.approx(probabilities(rows), abs=1e-5)
    wanted = np.where(found["probabilities"][:, 1] >= 0.3, -1, 1).tolist()
    assert found["prediction"].tolist() == [row["prediction"] for row in rows] == wanted
    assert wanted != np.where(found["probabilities"][:, 1] >= 0.5, -1, 1).tolist()
    monkeypatch.setattr("runner.inference.reopen.find_folds", lambda _: [])
    assert runner.explain("a", repeats=1, quiet=True)["label"] == "-1"


def test_the_file_reads_respelled_categories():
    from runner.domains.tables.raw_export.assemble import encoders_alone

    encoder = CategoricalEncoder("c", ["020", "na"], False, {"20": "020", "": "na"})
    model = encoders_alone(TablePreprocessing([encoder], None, [], ["c"], {}, Dialect()))
    cells = np.array(["020", "20.0", "NA", "", "nan", "2"], object)
    [found] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"c": cells})
    assert found.tolist() == [[1, 0]] * 2 + [[0, 1]] * 3 + [[0, 0]]


@pytest.mark.slow
def test_several_labels(project):
    train("[odd,fifth]", "task=multilabel")
    runner.export("a", "m.onnx", raw=True, quiet=True)
    found, rows = both()
    labels = [np.array(["odd", "fifth"])[row].tolist() for row in found["prediction"]]
    assert labels == [row["prediction"] for row in rows]
    assert found["probabilities"] == pytest.approx(probabilities(rows), abs=1e-5)


def test_what_cannot_be_expressed_is_refused_by_name(project):
    train("letter", "data.text=_/0")
    with pytest.raises(UserError, match=r"column of text: '_/0'(.|\n)*data.categ.*text=\[\]"):
        runner.export("a", "m.onnx", raw=True, quiet=True)
    with pytest.raises(ConfigError, match="writes ONNX"):
        runner.export("a", "m.pt2", raw=True, quiet=True)
    rows = [[f"{n % 28 + 1}/01/2024", f"01/{n % 28 + 1}/2024", n % 2] for n in range(60)]
    write("two.csv", ["day first", "month first", "y"], rows)
    runner.train(
        ["data=table", "data.path=two.csv", "data.target=y", *QUICK, "run.dir=b"], quiet=True
    )
    with pytest.raises(RunnerError, match="'day first' is no date"):
        runner.export("b", "m.onnx", raw=True, quiet=True)
    assert not list(Path().glob("*m.*"))


def features(encoder, dialect):
    from runner.domains.tables.raw_export.assemble import encoders_alone

    model = encoders_alone(TablePreprocessing([encoder], None, [], [], {}, dialect))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda texts: session.run(None, {encoder.name: np.array(texts, object)})[0]


def test_rare_categories_are_looked_up_in_their_likely_spellings():
    rare = ["", "7", "strasse", "école", *(f"item {n}" for n in range(20_000))]
    means = [[float(number) for number in range(1, len(rare) + 1)]]
    encoder = CategoricalEncoder("c", ["a"], True, {}, rare, means, ["Straße"])
    encode = features(encoder, Dialect())
    cells = ["A", None, "7.0", "Straße", "ÉCOLE", " Item 19999 ", "new"]
    assert encode(cells)[:, 2].tolist() == [0, 1, 2, 3, 4, 20_004, 0]
    assert encode([""]).tolist() == [[0, 1, 1]]


def test_long_names_of_categories_log_nothing(capfd):
    words = "senior junior regional assistant deputy software marketing logistics analyst"
    draw = random.Random(0)
    titles = sorted({" ".join(draw.sample(words.split(), 4)) for _ in range(100)})
    found = features(CategoricalEncoder("c", titles, False), Dialect())(titles)
    assert found.argmax(1).tolist() == list(range(len(titles)))
    assert not capfd.readouterr().err


def test_categories_are_matched_as_the_reader_folds_them(count=300):
    draw = random.Random(0)
    parts = [*"aAsSßẞfiﬁ.0３-é|\\[(*İ Σςｶ한™º", "e\u0301", "ss", "…", "\n", "\xa0", "ガ", "𐐀", "3"]
    texts = ["".join(draw.choices(parts, k=draw.randint(0, 5))) for _ in range(count)]
    changes = (str.upper, str.casefold, " {}\t".format, "{}.".format, "{}.00".format)
    others = [change(text) for text in texts for change in changes]
    others += [unicodedata.normalize(form, text) for text in texts for form in ("NFD", "NFKC")]

    def folded(text):
        return fold_value(unicodedata.normalize("NFC", text.strip()))

    values = sorted({"", *map(folded, texts)})
    encode = features(CategoricalEncoder("c", values, has_other=True), Dialect())
    found = encode(texts + others)
    assert (found.sum(1) == 1).all()
    for text, place in zip(texts + others, found.argmax(1), strict=True):
        assert [*values, None][place] == (folded(text) if folded(text) in values else None), text
    assert encode([float("nan"), None]).argmax(1).tolist() == [0, 0]
    with pytest.raises(Exception, match="'c' has mathematical letters"):
        encode(["\U0001d41a"])


@pytest.mark.parametrize("order", ["dmy", "mdy", "ymd"])
def test_dates_are_read_as_the_reader_does(order, count=200):
    draw = random.Random(0)
    days = ["%Y-%m-%d", "%Y/%-m/%-d", "%Y年%-m月%-d日", "%-d %b %Y", "%A, %B %-dth, %Y", "%d-%b-%y"]
    days += {"dmy": ["%d.%m.%Y", "%-d/%-m/%y"], "mdy": ["%m-%d-%Y", "%-m/%-d/%y"]}.get(order, [])
    days += ["%y/%m/%d"] * (order == "ymd")
    clocks = [
        "",
        " %H:%M",
        "T%H:%M:%S.125Z",
        ", %-I:%M %p",
        " %H:%M:%S-03:30",
        " at %H:%M UTC+0100",
    ]
    texts = ["2024-02", "2024", "20240229", "45000.5", "1700000000", "1700000000123"]
    for _ in range(count):
        moment = datetime.datetime(1890, 1, 1) + datetime.timedelta(
            seconds=draw.randrange(8 * 10**9)
        )
        texts.append(moment.strftime(draw.choice(days) + draw.choice(clocks)))
    readings = map(read_date, texts)
    wanted = [
        r.get("", r.get(order, numbered_date(t))) for r, t in zip(readings, texts, strict=True)
    ]
    # Periods of 1,000 and 1 second tell apart what float32 can't in the number itself.
    encoder = DateEncoder("d", 0.0, 1e9, True, None, (1e6, 1e3, 1.0))
    expected = np.zeros((len(texts) + 1, encoder.width), np.float32)
    encoder.encode(np.array([*wanted, np.nan]), expected)
    encode = features(encoder, Dialect(date_order=order))
    assert encode([*texts, " NaN"]) == pytest.approx(expected, abs=1e-5)
    for text in ("2023-02-29", "2024-13-01", "tomorrow", "2024-01-01 25:00", "20241301"):
        with pytest.raises(Exception, match="'d' is no date"):
            encode([text])
