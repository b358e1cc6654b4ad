"""Files that could be read in a wrong way without any error."""

import json
import re
import warnings

import numpy as np
import pytest
import torch

from runner.data.table import TablePreprocessing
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
    free, _ = apply(load(content), new)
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
        (amounts(1) * 100, "'x' is far from its training range: a typical value is 7"),
        (amounts(1) / 100, "'x' is far from its training range: a typical value is 0.07"),
        (amounts(1) + 25, "'x' is far outside its training range"),
        ([900], "in 1 of 1 row, as far as 900"),
        ([*amounts(1), *[-200] * 9], "as far as -200"),
        ([3, "", "NA"], "'x' is blank in 2 of 3 rows, against none in training"),
    ],
)
def test_warns_of_numbers_unlike_those_of_training(load, apply, small_blocks, new, warning):
    _, said = apply(load(table(x=amounts())), table(x=new))
    assert warning in said if warning else not said


@pytest.mark.parametrize("transform", [None, "log"])
def test_warns_of_a_target_in_another_unit(load, save, transform):
    def said(target):
        test = save(table(x=amounts(2), y=target))
        content = table(x=amounts(), y=amounts(1))
        return load(content, task="regression", test_path=test, target_transform=transform).warnings

    assert not said(amounts(3))
    assert "'y' is far from its training range: a typical value is 7" in said(amounts(3) * 100)


def test_another_file_without_a_header_is_told_the_option(load, apply):
    content = table(x=amounts(), z=amounts(1))
    with pytest.raises(DataError, match=r"If it has no header, add data\.header=false"):
        apply(load(content), content.partition("\n")[2])


def test_warns_of_more_blanks_and_other_categories(load, apply):
    codes = ["a", "b"] * 45 + ["c", "d", "e", "f", "g"] * 2
    splits = load(table(x=["", *amounts(rows=99)], code=codes), max_categories=2)
    assert not apply(splits, table(x=["", "", *amounts(1, 98)], code=codes))[1]
    _, said = apply(splits, table(x=["", 5] * 50, code=["z", ""] * 50))
    assert (
        "'x' is blank in 50 of 100 rows, against 1.0% in training. Also newly blank: 'code'" in said
    )
    assert "'code' has rare or unseen values, which all count alike, in 50% of rows" in said


def test_a_run_without_profiles_still_warns(load, apply):
    splits = load(table(x=amounts(), z=amounts(2)))
    new = table(x=amounts(1) * 100, z=[""] * ROWS)
    _, said = apply(splits, new, lambda description: description.pop("profiles"))
    assert "'x' is far outside" in said
    assert "'z' is blank in 200 of 200" in said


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
    assert load(quoted).classes == ["'1'", "'-1'"]  # As stored runs have them.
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
    assert len(load(HEADLESS, "low").train) == 39  # A stored run opens as it began.


@pytest.mark.parametrize("names", ["0,1,2", "2019,2020,2021", "a,b,2020", "400,500,600"])
def test_columns_may_be_named_by_numbers(load, names):
    splits = load(f"{names}\n1,2,0\n0,1,1\n2,0,1\n", names.split(",")[-1], revision=2)
    assert len(splits.train) == 3


RANDOM = np.random.default_rng(0)
SERIALS = RANDOM.integers(43_000, 44_000, ROWS)


@pytest.mark.parametrize(
    ("name", "values", "option"),
    [
        ("sold", SERIALS, "date"),
        ("sold", SERIALS + 0.25, "date"),
        ("dob", SERIALS - 25_000, "date"),
        ("seen", SERIALS * 1000 + 1_600_000_001, "date"),
        ("sold", [str(day).replace("-", "") for day in days("2023-01-01", ROWS)], "date"),
        ("instant", RANDOM.permutation(250)[:ROWS], "drop"),
        ("no", [*range(500), *range(400)], "drop"),
        ("gas", [*amounts(), *[-200] * 50], "missing"),
        ("gas", [*(amounts() * 200), *[-200] * 50], "missing"),
        ("heat", [*(amounts() - 9), *[-999] * 5], "missing"),
        ("age", [*RANDOM.integers(18, 80, ROWS), *[-1] * 9], "missing"),
        ("wait", [*RANDOM.integers(0, 30, ROWS), *[999] * 300], "missing"),
        ("salary", RANDOM.integers(340, 490, ROWS) * 100, None),
        ("people", RANDOM.integers(0, 10**7, ROWS), None),
        ("hour", [n % 24 for n in range(ROWS)], None),
        ("level", RANDOM.integers(-1, 7, ROWS), None),
        ("heat", RANDOM.integers(-15, 30, ROWS), None),
        ("gain", [*(amounts() + 500), *[0] * 90], None),
    ],
)
def test_numbers_that_are_no_quantities(load, name, values, option):
    content = table(**{name: values}, other=amounts(3, len(values)))
    said = load(content).warnings
    if option is None:
        assert not said
        return
    advice = re.search(rf'data\.{option}="?([-\w]+)', said)
    assert advice, said
    assert not load(content, **{option: advice[1]}).warnings
    assert not load(content, numeric=name).warnings


def test_a_code_in_the_target(load):
    content = table(x=amounts(1, 250), y=[*amounts(), *[-200] * 50])
    said = load(content, task="regression").warnings
    assert "-200 fills 20.0% of column 'y'" in said
    assert "data.missing_target=drop" in said


def test_a_count_with_many_classes(load):
    counts = np.repeat(np.arange(150), 3 + np.arange(150) % 5)
    content = table(x=amounts(rows=len(counts)), y=counts)
    assert "150 different numbers, from 0 to 149" in load(content).warnings
    assert "add task=regression" in load(content).warnings
    assert not load(content, categorical="y").warnings
    assert not load(table(x=amounts(), y=np.arange(ROWS) % 40)).warnings


def test_names_that_are_taken_for_text_get_a_warning(load):
    content = table(zone=[f"Upper East Side {n % 12}" for n in range(ROWS)])
    assert "set data.categorical=zone, or confirm" in load(content, max_categories=10).warnings
    assert not load(content, max_categories=10, text="zone").warnings


def test_a_text_file_has_a_text_on_each_line(load, save):
    texts = ["where is my card?", '"top up", please', "lost; stolen"]
    options = {"text": "text", "quoted": False}
    splits = load("text\ty\n" + "".join(f"{t}\t{len(t) % 2}\n" for t in texts), **options)
    with pytest.warns(RunnerWarning, match="each line is read as one text"):
        [batch] = splits.preprocessing.inputs(save("\r\n".join(texts), ".txt"), 8)
    assert torch.equal(batch.values, splits.train.fields[0])
    [batch] = splits.preprocessing.inputs(save(f"n,Text\n1,{texts[0]}\n", ".txt"), 8)
    assert torch.equal(batch.values, splits.train.fields[0][:1])
    with pytest.raises(DataError, match="is empty"):
        list(splits.preprocessing.inputs(save("\n", ".txt"), 8))
