"""Files that could be read in a wrong way without any error."""

import json
import re
import shlex
import warnings

import numpy as np
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.common import findings
from runner.common.findings import CheckError
from runner.domains.tables.reader import TablePreprocessing
from runner.errors import ConfigError, DataError, RunnerWarning

ROWS = 200


def table(**columns):
    """CSV text, with a target `y` unless one is given."""
    columns.setdefault("y", [n % 2 for n in range(len(next(iter(columns.values()))))])
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def amounts(seed=0, rows=ROWS):
    return np.random.default_rng(seed).lognormal(2, 0.5, rows).round(2)


def days(first, count):
    return np.datetime64(first) + np.arange(count)


@pytest.fixture
def apply(save):
    """The features and the warnings that a stored preprocessing gives for another file."""

    def apply(splits, content, edit=lambda description: None):
        description = json.loads(json.dumps(splits.preprocessing.describe()))
        edit(description)
        with warnings.catch_warnings(record=True, action="always") as caught:
            batches = list(
                TablePreprocessing.from_description(description).inputs(save(content), 64)
            )
        return torch.cat([b.values for b in batches]), "\n".join(str(w.message) for w in caught)

    return apply


def test_numbers_are_held_a_tenth_beyond_their_range(load, apply):
    content, new = table(x=[0, 10, 0, 10]), table(x=[-500, -0.5, 3, 10.5, 1e6])
    held, _ = apply(load(content, clip=True), new)
    free, _ = apply(load(content, clip=False), new)
    assert held[:, 0].tolist() == pytest.approx([-1.2, -1.1, -0.4, 1.1, 1.2])
    assert free[-1, 0] == pytest.approx((1e6 - 5) / 5)


def test_later_dates_give_features_like_those_of_training(load, apply):
    splits = load(table(day=days("2019-03-01", 31)), clip=True)
    features, said = apply(splits, table(day=days("2020-08-01", 60)))
    trained = splits.train.fields[0]
    assert trained.shape[1] == 3  # The time and the week: a month shows too little of the year.
    assert (features <= trained.max(0).values + 1e-4).all()
    assert (features >= trained.min(0).values - 1e-4).all()
    assert "'day' is far outside its training range, 2019-03-01 to 2019-03-31, in 60 of 60" in said
    assert not apply(splits, table(day=days("2019-04-01", 14)))[1]
    assert load(table(day=days("2019-03-01", 400)), clip=True).train.fields[0].shape[1] == 5


@pytest.mark.parametrize(
    ("new", "warning"),
    [
        (amounts(1), ""),
        (amounts(1, 1), ""),
        ([*amounts(1), 900], ""),
        (amounts(1) + 25, "'x' is far outside its training range"),
        ([900], "in 1 of 1 row, as far as 900"),
        ([*amounts(1), *[-200] * 9], "as far as -200"),
        ([3, "", "NA"], "'x' is blank in 2 of 3 rows, against none in training"),
    ],
)
def test_warns_of_numbers_unlike_those_of_training(load, apply, small_blocks, new, warning):
    _, said = apply(load(table(x=amounts())), table(x=new))
    assert warning in said if warning else not said


@pytest.mark.parametrize(
    "new", [amounts(1) * 100, amounts(1, 12) / 100, amounts(1, 4) * 1000, amounts(1) * 6 + 32]
)
def test_another_unit_stops(load, apply, small_blocks, new):
    splits = load(table(x=amounts()))
    with pytest.raises(CheckError, match="'x' has a typical value of .* against 7.57"):
        apply(splits, table(x=new))
    with findings.allow("other_unit"):
        assert len(apply(splits, table(x=new))[0]) == len(new)


def test_another_unit_stops_though_it_begins_where_training_ended(load, apply):
    kilograms = np.linspace(45, 100, ROWS).round(1)
    with pytest.raises(CheckError, match="other_unit"):
        apply(load(table(x=kilograms)), table(x=kilograms * 2.2))


@pytest.mark.parametrize(
    ("trained", "new"),
    [
        (amounts(), amounts(1) * 1.3),
        (amounts(), amounts(1, 2) * 100),
        (amounts().cumsum(), amounts().sum() + amounts(1, 500).cumsum()),
        (2015 + np.arange(ROWS) % 5, [2031] * 50),
        (amounts() ** 4, np.sort(amounts() ** 4)[-12:]),
    ],
    ids=["inflation", "two rows", "running total", "later year", "largest cases"],
)
def test_honest_drift_is_predicted(load, apply, trained, new):
    assert len(apply(load(table(x=trained)), table(x=new))[0]) == len(new)


@pytest.mark.parametrize("transform", [None, "log"])
def test_a_target_in_another_unit_stops(load, save, transform):
    def said(target):
        test = save(table(x=amounts(2), y=target))
        content = table(x=amounts(), y=amounts(1))
        return load(content, task="regression", test_path=test, target_transform=transform).warnings

    assert not said(amounts(3))
    with pytest.raises(CheckError, match="'y' has a typical value of 752"):
        said(amounts(3) * 100)


def test_unseen_and_blank_columns_stop_together(load, apply):
    splits = load(table(x=amounts(), sex=["m", "m", "f", "f"] * 50))
    with pytest.raises(CheckError, match="2 checks.*\n.*'x' is blank in all.*\n.*'Female', 'Male'"):
        apply(splits, table(x=[""] * 10, sex=["Male", "Female"] * 5))
    assert "such as 'Male'" in apply(splits, table(x=[""], sex=["Male"]))[1]
    assert "in 20 of 40" in apply(splits, table(x=amounts(1, 40), sex=["m", "x"] * 20))[1]
    # Where most values occur once, new ones are to be expected.
    splits = load(table(x=amounts(), who=[f"p{n % 160}" for n in range(ROWS)]))
    assert len(apply(splits, table(x=amounts(1), who=[f"q{n}" for n in range(ROWS)]))[0]) == ROWS


def test_another_file_without_a_header_is_told_the_option(load, apply):
    content = table(x=amounts(), z=amounts(1))
    with pytest.raises(DataError, match=r"If it has no header, add data\.header=false"):
        apply(load(content), content.partition("\n")[2])


def test_warns_of_more_blanks_and_other_categories(load, apply):
    codes = ["a", "b"] * 45 + ["c", "d", "e", "f", "g"] * 2
    splits = load(table(x=["", *amounts(rows=99)], code=codes), max_categories=2)
    assert not apply(splits, table(x=["", "", *amounts(1, 98)], code=codes))[1]
    _, said = apply(splits, table(x=["", 5] * 50, code=["z", "", "a", ""] * 25))
    assert (
        "'x' is blank in 50 of 100 rows, against 1.0% in training. Also newly blank: 'code'" in said
    )
    assert "such as 'z', in 25 of 100 rows" in said


def test_a_run_without_profiles_still_warns(load, apply):
    splits = load(table(x=amounts(), z=amounts(2)))
    new = table(x=amounts(1) * 100, z=[""] * ROWS)
    with pytest.raises(CheckError, match="'z' is blank in all 200"):
        apply(splits, new, lambda description: description.pop("profiles"))
    with findings.allow("blank_column"):
        _, said = apply(splits, new, lambda description: description.pop("profiles"))
    assert "'x' is far outside" in said


SPELLINGS = [("False", "True"), ("0", "1"), ("0.0", "1.0"), ("no", "YES"), ("N", "Y"), ("f", "t")]


@pytest.mark.parametrize("trained", SPELLINGS)
def test_yes_and_no_in_any_spelling(load, save, trained):
    def content(words):
        return table(flag=[*words, words[1], "NA"], y=[*words, *words])

    splits = load(content(trained))
    for given in SPELLINGS:
        with warnings.catch_warnings(action="ignore"):
            other = splits.preprocessing.labelled(save(content(given)))
        assert all(map(torch.equal, other.fields, splits.train.fields)), given


def test_categories_as_pandas_or_a_spreadsheet_respells_them(load, apply):
    codes, pools = ["020", "007", "120", "000"] * 9, ["NA", "NA", "good", "fair"] * 9
    splits = load(table(code=codes, pool=pools), revision=2)
    same, _ = apply(splits, table(code=codes, pool=pools))
    new = table(code=["20", "7.0", "120", "0"] * 9, pool=["", "", "good", "fair"] * 9)
    respelled, said = apply(splits, new)
    assert torch.equal(respelled, same)
    assert not said
    assert "'pool' is blank in 36 of 36" in apply(splits, table(code=codes, pool=[""] * 36))[1]


def test_a_respelling_that_could_be_two_values_is_neither(load, apply):
    splits = load(table(code=["01", "001", "1x"] * 9, pool=["NA", "null", "x"] * 9), revision=2)
    features, said = apply(splits, table(code=["1"], pool=[""]))
    assert not features.any()
    assert "were not seen in training" in said


def test_grades_are_not_yes_and_no(load, apply):
    features, said = apply(load(table(grade=["f", "t", "c", "f"])), table(grade=[0, 1]))
    assert not features.any()
    assert "not seen in training" in said


def test_the_positive_class(load):
    quoted = table(x=[1, 2, 3], y=["'-1'", "'1'", "'-1'"])
    assert load(quoted, revision=2).classes == ["'-1'", "'1'"]
    assert load(quoted, revision=1).classes == ["'1'", "'-1'"]  # As stored runs have them.
    chosen = load(quoted, revision=2, positive=-1)
    assert (chosen.classes, chosen.train.fields[1].tolist()) == (["'1'", "'-1'"], [1, 0, 1])
    assert load(table(x=[1, 2], y=["yes", "no"]), positive=False).classes == ["yes", "no"]
    with pytest.raises(DataError, match="no label 'fraud'"):
        load(quoted, positive="fraud")
    with pytest.raises(DataError, match="3 classes, but data.positive is for two"):
        load(table(x=[1, 2, 3], y=list("abc")), positive="a")
    with pytest.raises(ConfigError, match="needs task=binary"):
        load(table(x=[1, 2]), positive=1, task="regression")


def test_a_transform_refuses_targets_that_have_no_logarithm(load):
    with pytest.raises(DataError, match="line 2: .* is 0, which has no log .*=log1p"):
        load(table(x=[1, 2]), task="regression", target_transform="log")
    with pytest.raises(ConfigError, match="Add task=regression"):
        load(table(x=[1, 2]), target_transform="log")


PEOPLE = table(
    age=[20 + n % 30 for n in range(40)],
    job=["clerk", "cook", "nurse"] * 13 + ["cook"],
    hours=[15 if n == 34 else 40 - n % 4 for n in range(40)],
    town=["Bern", "Oslo"] * 20,
    y=["low", "low", "high", "low"] * 10,
)
HEADLESS = PEOPLE.partition("\n")[2]


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        (HEADLESS, "low", "is on line 1, which looks like data.*\n.*data.header=false"),
        (HEADLESS, 15, "is on line 35, which looks like data.*\n.*from 1 to 5"),
        (HEADLESS, "income", "If the file has no header, set data.header=false"),
        (PEOPLE, 15, "names no column, but a value on line 36. Choose from 'age'"),
        ("p,x,s\ne,x,y\ne,b,s\np,x,y\n", "p", "looks like data"),
        ("ham\tsee you soon\nspam\twin a prize\nham\tok then\n", "ham", "looks like data"),
    ],
)
def test_a_record_is_not_taken_for_the_header(load, content, target, message):
    with pytest.raises(DataError, match=message):
        load(content, target, revision=2)


def test_the_advice_about_a_header_works(load):
    assert len(load(HEADLESS, 5, header=False, revision=2).train) == 40
    assert len(load(HEADLESS, "low", header=1, revision=2).train) == 39
    assert len(load(HEADLESS, "low", revision=1).train) == 39  # A stored run opens as it began.


@pytest.mark.parametrize("names", ["0,1,2", "2019,2020,2021", "a,b,2020", "400,500,600"])
def test_columns_may_be_named_by_numbers(load, names):
    splits = load(f"{names}\n1,2,0\n0,1,1\n2,0,1\n", names.split(",")[-1], revision=2)
    assert len(splits.train) == 3


RANDOM = np.random.default_rng(0)
SERIALS = RANDOM.integers(43_000, 44_000, ROWS)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("SaleDate", SERIALS, "date"),
        ("sold_on", SERIALS + 0.25, "date"),
        ("dob", SERIALS - 25_000, "date"),
        ("time", SERIALS * 1000 + 1_600_000_001, "date"),
        ("ts", SERIALS * 10**6 + 16 * 10**11, "date"),
        ("sold", [str(day).replace("-", "") for day in days("2023-01-01", ROWS)], "date"),
        ("instant", RANDOM.permutation(250)[:ROWS], "id"),
        ("no", [*range(500), *range(400)], "id"),
        ("year", range(1950, 2020), "numeric"),
        ("steps_per_day", SERIALS - 30_000, "numeric"),
        ("income", SERIALS, "numeric"),
        ("salary", RANDOM.integers(340, 490, ROWS) * 100, "numeric"),
        ("people", RANDOM.integers(0, 10**7, ROWS), "numeric"),
        ("hour", [n % 24 for n in range(ROWS)], "numeric"),
    ],
)
def test_numbers_that_are_dates_or_ids(load, apply, name, values, kind):
    y = np.random.default_rng(5).integers(0, 2, len(values))
    content = table(**{name: values}, other=amounts(3, len(values)), y=y)
    splits = load(content)
    assert splits.types[name] == kind
    assert (name in splits.decisions) == (kind != "numeric")
    assert torch.equal(apply(splits, content)[0], splits.train.fields[0])
    assert load(content, numeric=name).types[name] == "numeric"
    assert load(content, revision=2).types[name] == "numeric"


def test_serials_under_any_name_are_dates_if_the_weekday_matters(load, apply):
    def content(dates):
        return table(sold=dates, y=(SERIALS % 7 < 2).astype(int))

    serial, written = load(content(SERIALS)), load(content(np.datetime64("1899-12-30") + SERIALS))
    assert torch.equal(serial.train.fields[0], written.train.fields[0])
    assert torch.equal(apply(serial, content(SERIALS * 1.0))[0], written.train.fields[0])


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (amounts(), [-200] * 50),
        (amounts() * 200, [-200] * 50),
        (amounts() - 9, [-999]),
        (amounts(), [-999.9] * 5 + [9999] * 5 + [9998] * 5),
        (RANDOM.integers(18, 80, ROWS), [-1] * 9),
        (RANDOM.integers(0, 30, ROWS), [999] * 300),
        (RANDOM.integers(1, 6, ROWS), [99] * 9),
        (RANDOM.integers(-1, 7, ROWS), []),
        (RANDOM.integers(-15, 30, ROWS), []),
        (RANDOM.integers(0, 100, 900), []),
        ([*(amounts() + 500), *[0] * 90], []),
    ],
)
def test_a_code_for_no_value_reads_as_a_blank(load, apply, values, codes):
    content = table(x=[*values, *codes])
    coded, blank = load(content), load(table(x=[*values, *[""] * len(codes)]), numeric="x")
    assert torch.equal(coded.train.fields[0], blank.train.fields[0])
    assert torch.equal(apply(coded, content)[0], blank.train.fields[0])
    assert ("code for no value in 'x'" in coded.decisions) == bool(codes)
    assert load(content, revision=2).train.fields[0].shape[1] == 1


def mended(load, content, check, choice=0, **options):
    """The table as it loads with the settings of one of the stop's sentences."""
    with pytest.raises(CheckError, match=rf"allow=\[{check}\]") as stop:
        load(content, **options)
    fixes = re.findall(r"(?:set|as in|perhaps) ('?data\..*?)(?:\.\s|, )", str(stop.value))
    words = OverridesParser.create().parse_overrides(shlex.split(fixes[choice]))
    return load(content, **options, **{w.key_or_group[5:]: w.value() for w in words})


@pytest.mark.parametrize(
    ("y", "code", "task"),
    [
        (amounts(), -200, "regression"),
        (amounts(), 9999, "regression"),
        ([0, 1] * 100, -999, "classification"),
        (["AS", "EU"] * 100, "NA", "classification"),
    ],
)
def test_a_code_in_the_target_stops(load, y, code, task):
    content = table(x=amounts(1, 250), y=[*y, *[code] * 50])
    assert len(mended(load, content, "missing_code", task=task).train) == 200
    assert len(mended(load, content, "missing_code", 1, task=task).train) == 250


@pytest.mark.parametrize("words", [["unknown"] * 40, ["tbd", "no reading"] * 200])
@pytest.mark.parametrize("kind", ["numeric", "date"])
def test_words_among_numbers_or_dates_stop(load, words, kind):
    content = table(x=[*(amounts() if kind == "numeric" else days("2020-01-01", ROWS)), *words])
    assert mended(load, content, "stray_words").types["x"] == kind
    assert mended(load, content, "stray_words", 1).types["x"] == "categorical"


def test_codes_of_which_many_are_numbers_are_categories(load):
    tickets = [n % 150 + 1000 if n % 3 else f"PC {n % 90}" for n in range(600)]
    assert load(table(ticket=tickets)).types["ticket"] == "categorical"


def test_labels_that_differ_in_case_are_one(load):
    content = table(x=amounts(rows=6), y=["Yes", "no", "yes", "NO", "Yes", "no"])
    splits = load(content)
    assert (splits.classes, splits.train.fields[1].tolist()) == (["no", "Yes"], [1, 0] * 3)
    assert (
        len(load(content, categorical="y").classes) == len(load(content, revision=2).classes) == 4
    )
    assert len(load(table(x=amounts(rows=100), y=list("abcdefghijABCDEFGHIJ") * 5)).classes) == 20


@pytest.mark.parametrize(
    ("rare", "common", "positive"),
    [("churned", "stayed", "churned"), ("no", "yes", "yes"), ("not spam", "spam", "spam")],
)
def test_the_rare_class_is_positive_unless_the_names_tell(load, rare, common, positive):
    y = [rare, common, common, common] * 50
    splits = load(content := table(x=amounts(), y=y), rare_positive=True)
    assert splits.train.fields[1].tolist() == [label == positive for label in y]
    for options in ({"revision": 2}, {"positive": common}, {"rare_positive": False}):
        assert load(content, **{"rare_positive": True} | options).classes[1] == common


def test_a_count_with_many_classes(load):
    for counts in (RANDOM.poisson(20, 3000).clip(8, 32) - 8, RANDOM.integers(18, 60, 3000)):
        content = table(x=amounts(rows=3000), y=counts)
        assert mended(load, content, "numbers_as_classes").outputs == len(set(counts))
    ids = np.repeat(np.arange(40), RANDOM.integers(5, 60, 40))
    assert "add task=regression" in load(table(x=amounts(rows=len(ids)), y=ids)).warnings
    assert not load(table(x=amounts(), y=np.arange(ROWS) % 40)).warnings


def test_names_that_recur_are_categories(load):
    content = table(zone=[f"Upper East Side {n % 12}" for n in range(ROWS)])
    assert load(content, max_categories=10).types["zone"] == "categorical"
    assert load(content, max_categories=10, revision=2).types["zone"] == "text"


@pytest.mark.parametrize("classes", [0, 2, 3, 40])
def test_thousands_of_categories_are_told_apart(load, apply, classes):
    draw = np.random.default_rng(0)
    items, effects = draw.integers(0, 2000, 20_000), draw.integers(0, classes or 100, 2000)
    content = table(
        item=[f"p{n}" for n in items], y=[f"c{e}" if classes else e for e in effects[items]]
    )
    splits = load(content, task="classification" if classes else "regression", split={"val": 0.2})
    (train, y), (val, wanted) = splits.train.fields, splits.val.fields
    assert train.shape[1] <= 117
    rare, new = train[:, 100] == 1, val[:, 100] == 1
    nearest = torch.cdist(val[new, 101:][:500], train[rare, 101:]).argmin(1)
    assert (
        (y[rare][nearest] - wanted[new][:500]).abs() < (1 if classes else 3)
    ).float().mean() > 0.95
    assert apply(splits, table(item=["new"]))[0][0].tolist()[100:102] == [1, 0]


def test_a_rare_category_does_not_give_away_its_own_target(load):
    draw = np.random.default_rng(0)
    items, y = draw.integers(0, 3000, 6000), draw.normal(size=6000)
    features, targets = load(
        table(item=[f"p{n}" for n in items], y=y), task="regression"
    ).train.fields
    assert abs(np.corrcoef(features[:, -1], targets[:, 0])[0, 1]) < 0.06


def test_a_target_that_two_columns_are_named_for_stops(load):
    assert mended(load, "y,x,y\na,1,a\nb,2,b\n", "repeated_column").train.fields[0].shape[1] == 1
    assert "share a name" in load("x,x,y\n1,3,a\n2,1,b\n").decisions


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (["Санкт-Петербург", "Нижний Новгород", "Великие Луки"], "cp1251"),
        (["東京都の新宿区", "大阪府のまち", "さっぽろ市"], "shift_jis"),
    ],
)
def test_an_encoding_that_is_not_western_stops(load, names, encoding):
    splits = mended(load, table(city=names * 20).encode(encoding), "guessed_encoding")
    assert splits.preprocessing.encoders[0].values == sorted(map(str.lower, names))
    western = table(city=["São João", "Größe €", "l’été", "Conceição"]).encode("cp1252")
    assert "read as Windows-1252" in load(western).decisions


def test_a_text_file_has_a_text_on_each_line(load, save):
    texts = ["where is my card?", '"top up", please', "lost; stolen"]
    options = {"text": "text", "quoted": False}
    splits = load("text\ty\n" + "".join(f"{t}\t{len(t) % 2}\n" for t in texts), **options)
    with findings.recording() as found:
        [batch] = splits.preprocessing.inputs(save("\r\n".join(texts), ".txt"), 8)
    assert "each line is read as one text" in found[0][1]
    assert torch.equal(batch.values, splits.train.fields[0])
    with pytest.warns(RunnerWarning, match="blank in 1 of 3"):
        [batch] = splits.preprocessing.inputs(save("card\n\nlost\n\n", ".txt"), 8)
    assert batch.values.any(1).tolist() == [True, False, True]
    [batch] = splits.preprocessing.inputs(save(f"n,Text\n1,{texts[0]}\n", ".txt"), 8)
    assert torch.equal(batch.values, splits.train.fields[0][:1])
    with pytest.raises(DataError, match="is empty"):
        list(splits.preprocessing.inputs(save("\n", ".txt"), 8))
