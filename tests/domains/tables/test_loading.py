"""Types, targets, splits, warnings and the cache."""

import inspect
import re
import shlex
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from runner.common.findings import CheckError
from runner.data.frames.names import override
from runner.domains.tables.reader import load_table
from runner.errors import ConfigError, DataError

RANDOM = np.random.default_rng(0)
NOISE, OTHER = RANDOM.normal(size=(2, 100)).round(4)
LABELS = RANDOM.permutation(["a"] * 70 + ["b"] * 30)


def table(**columns):
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def rows_of(splits):
    """Which rows each split has, for tables whose weight is the row's number from 1."""
    return {name: data.fields[2].long().numpy() - 1 for name, data in splits.items()}


def test_encodings_are_fitted_on_the_training_split_alone(load):
    colours = np.array(["red", "green", "blue", "red"] * 24 + ["late"] * 4)
    content = table(x=NOISE, c=colours, t=range(100), w=range(1, 101), y=OTHER)
    splits = load(content, task="regression", weight="w", time="t", drop="t", split={"val": 0.2})
    scaler = StandardScaler().fit(NOISE[:80, None])
    onehot = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(colours[:80, None])
    expected = np.hstack([scaler.transform(NOISE[:, None]), onehot.transform(colours[:, None])])
    for name, rows in rows_of(splits).items():
        features, targets, weights = splits[name].fields
        assert features.dtype == targets.dtype == weights.dtype == torch.float32
        np.testing.assert_allclose(features, expected[rows], atol=1e-6)
        np.testing.assert_allclose(targets, OTHER[rows, None], atol=1e-6)
    assert splits.target_mean == pytest.approx([OTHER[:80].mean()])
    assert splits.target_std == pytest.approx([OTHER[:80].std()])
    assert (splits.outputs, splits.classes) == (1, None)


def test_missing_numbers_rare_categories_and_words(load):
    content = "x,c,t,y\n1,p,Go go STOP!,a\n,P,,b\n3,q,go,a\n2,r,stop,b\n"
    features = load(content, max_categories=1, text="t", text_features=8).train.fields[0].numpy()
    scale = np.std([1, 3, 2])
    expected = [[-1 / scale, 0, 1, 0], [0, 1, 1, 0], [1 / scale, 0, 0, 1], [0, 0, 0, 1]]
    np.testing.assert_allclose(features[:, :4], expected, atol=1e-6)
    words = np.zeros(8)
    words[[zlib.crc32(b"go") % 8, zlib.crc32(b"stop") % 8]] = np.log([3, 2])
    np.testing.assert_allclose(features[:2, 5:], [words / np.linalg.norm(words), 0 * words], 1e-6)


def test_infers_types(load):
    splits = load(
        table(
            CustomerID=range(500, 600),
            token=[f"f{n * 7919:x}z" for n in range(100)],
            zip=["01234", "99999"] * 50,
            kids=["0", "1", "2", "3+"] * 25,
            region=["NA", "EU"] * 50,
            review=[f"this is review {n} here" for n in range(100)],
            chinese=[f"这是第{n}条评论" for n in range(100)],
            when=[f"2024-01-{1 + n % 28:02} 10:00" for n in range(100)],
            nothing=["", "NA"] * 50,
            x=NOISE,
            y=LABELS,
        )
    )
    assert " ".join(splits.types.values()) == (
        "id id categorical categorical categorical text text date empty numeric target"
    )
    assert "an id or a row number: 'CustomerID', 'token'" in splits.decisions
    assert "leak" not in splits.warnings


@pytest.mark.parametrize(
    "classes",
    [
        ["0", "1"],
        ["no", "Yes"],
        ["False", "True"],
        ["-1", "2", "007", "10"],
        ["1.0", "2.50"],
        ["c2", "c10"],
        ["AS", "EU"],
    ],
    ids=str,
)
def test_labels_stay_as_written_in_natural_order(load, classes):
    labels = classes[::-1] * 5
    splits = load(table(x=NOISE[: len(labels)], y=labels))
    assert (splits.classes, splits.outputs) == (classes, len(classes))
    assert splits.train.fields[1].dtype == torch.int64
    assert [classes[number] for number in splits.train.fields[1]] == labels


def test_several_targets(load):
    content = "x,p,q\n1,1,no\n2,0.0,TRUE\n"
    splits = load(content, ["p", "q"], task="multilabel")
    assert (splits.classes, splits.train.fields[1].tolist()) == (["p", "q"], [[1, 0], [0, 1]])
    with pytest.raises(ConfigError, match="task=multilabel"):
        load(content, ["p", "q"])


def test_a_target_that_float32_would_flatten_is_float64(load):
    targets = load(table(x=NOISE, y=1e9 + OTHER), task="regression").train.fields[1]
    assert targets[:, 0].tolist() == (1e9 + OTHER).tolist()


def test_other_tasks_get_classes_or_quantities(load):
    assert load(table(x=NOISE, y=LABELS), task="other").classes == ["a", "b"]
    assert load(table(x=NOISE, y=OTHER), task="other").train.fields[1].shape == (100, 1)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (OTHER, {}, "continuous.*\nAdd task=regression"),
        ((OTHER * 50).astype(int), {}, "task=regression"),
        (LABELS, {"task": "regression"}, "line 2: .*\n.*task=classification"),
        ([0, 1, 2, 1] * 25, {"task": "multilabel"}, "line 4: '2'.*0 or 1"),
        (["a"] * 100, {}, "'a' in every row"),
        ([f"n{n}" for n in range(100)], {}, "too many to be classes"),
        (["a", "b", "", "a"] * 25, {}, r"line 4: .*25 rows.*data.missing_target=drop"),
        ([1, 2, "NA", 3] * 25, {"task": "regression"}, "line 4: .*no value"),
        (LABELS, {"weight": "x", "features": "z"}, "the weight 'x' is -"),
        (LABELS, {"drop": ["x", "z"]}, "no column to learn from"),
        (LABELS, {"text": "x", "text_features": 10**6}, "the limit is 50,000.*'x'"),
        (LABELS, {"group": "z", "split": {"val": 0.2}}, "1 group, but"),
        (LABELS, {"time": "z", "split": {"val": 0.2}}, "1 different value"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_refuses_with_the_fix(load, y, options, message):
    with pytest.raises(DataError, match=message):
        load(table(x=NOISE, z=[1] * 100, y=y), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"drop": "y"},
        {"decimal": ";"},
        {"encoding": "klingon"},
        {"header": "top"},
        {"delimiter": "::"},
        {"text": "x", "date": "x"},
        {"weight": ["x", "y"]},
    ],
    ids=str,
)
def test_refuses_wrong_options_by_name(load, options):
    with pytest.raises(ConfigError, match=f"data.{next(iter(options))}"):
        load("x,y\n1,a\n2,b\n", **options)


@pytest.mark.parametrize(
    ("columns", "options", "warning"),
    [
        ({"z": np.char.add(LABELS, "!"), "y": LABELS}, {}, "'z' alone gives.*data.drop=z"),
        ({"z": (LABELS == "a") * 9 + OTHER, "y": LABELS}, {}, "'z' alone gives"),
        ({"z": OTHER * 3 + 1, "y": OTHER}, {"task": "regression"}, "'z' alone gives"),
        ({"y": ["yes", "Yes", "no", "no"] * 25}, {}, "'Yes', 'yes' are one class"),
        ({"y": ["a", "b", "", "a"] * 25}, {"missing_target": "drop"}, "25 rows.*line 4, 8"),
        ({"t": range(100), "y": [*LABELS[1:], "c"]}, {"time": "t", "split": {}}, "label 'c'"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_warns_also_on_a_cache_hit(load, monkeypatch, columns, options, warning):
    first = load(table(x=NOISE, **columns), **options)
    monkeypatch.delattr("runner.domains.tables.reader.prepare._prepare")
    second = load(table(x=NOISE, **columns), **options)
    assert all(re.search(warning, each.warnings + each.decisions) for each in (first, second))
    assert torch.equal(first.train.fields[0], second.train.fields[0])


def test_a_file_sorted_by_class_is_no_leak(load):
    assert load(table(x=NOISE, z=[0, 1] * 50, c=list("pqrs") * 25, y=sorted(LABELS))).warnings == ""


def test_fingerprint_follows_content_and_settings(load):
    content = table(x=NOISE, z=OTHER, y=LABELS)
    others = [load(content, drop="z"), load(content + "1,1,a\n"), load(content, split={"seed": 1})]
    assert load(content).fingerprint == load(content).fingerprint
    assert len({splits.fingerprint for splits in [load(content), *others]}) == 4


SPLIT_TABLE = table(
    x=NOISE, g=np.arange(100) % 20, t=np.arange(100)[::-1] // 4, w=range(1, 101), y=LABELS
)


def test_splits_are_stratified(load):
    splits = load(SPLIT_TABLE, weight="w", split={"val": 0.2, "test": 0.1})
    assert sorted(np.concatenate(list(rows_of(splits).values()))) == list(range(100))
    assert [int(data.fields[1].sum()) for data in splits.values()] == [21, 6, 3]


def test_groups_stay_whole_and_folds_cover_them(load):
    seen = []
    for fold in range(3):
        plan = {"folds": 3, "fold": fold, "test": 0.1}
        rows = rows_of(load(SPLIT_TABLE, weight="w", group="g", split=plan))
        assert sum(len(set(part % 20)) for part in rows.values()) == 20
        seen += list(rows["val"])
    assert sorted(seen + list(rows["test"])) == list(range(100))


@pytest.mark.parametrize(
    ("plan", "sizes"),
    [
        ({"val": 0.21}, [60, 20, 20]),
        ({"folds": 3}, [20, 20, 20]),
        ({"folds": 3, "fold": 2}, [60, 20, 20]),
    ],
)
def test_time_splits_never_train_on_the_future(load, plan, sizes):
    rows = rows_of(load(SPLIT_TABLE, weight="w", time="t", split=plan | {"test": 0.2}))
    train, val, test = ((99 - part) // 4 for part in rows.values())
    assert train.max() < val.min() and val.max() < test.min()
    assert [len(part) for part in rows.values()] == sizes


def test_separate_files(load, save):
    content, val = "x,y\n1,no\n3,yes\n", save("Y;X\nyes;2,5\nmaybe;1\n")
    with pytest.raises(DataError, match="line 3: the label 'maybe'.*data.unseen_label=drop"):
        load(content, val_path=val)
    splits = load(content, val_path=val, test_path=save(content), unseen_label="drop", split={})
    assert [field.tolist() for field in splits.val.fields] == [[[0.5]], [1]]
    assert len(splits.train) == len(splits.test) == 2
    assert "Left out 1 row" in splits.decisions


def test_a_wide_table_is_summed_up(load):
    columns = {f"a rather long name, number {n}".replace(",", ""): NOISE for n in range(500)}
    rows = load(table(**columns, c=["p\x1b[31m", "q"] * 50, y=LABELS)).tables["Columns"]["rows"]
    assert len(rows) <= 32 and sum(row[3] for row in rows) == 502
    assert {row[1] for row in rows} == {"numeric", "categorical", "target"}
    assert all(row[4].isprintable() and len(row[0] + row[4]) <= 42 for row in rows)


@pytest.mark.parametrize("name", ["age", "unit price ($)", "it's", 'a "b"', "größe", "007", "true"])
def test_suggested_overrides_can_be_pasted(name):
    (typed,) = shlex.split(override("drop", name, "other"))
    assert OverridesParser.create().parse_override(typed).value() == [name, "other"]


def test_the_config_has_every_option_at_its_default():
    config = yaml.safe_load(
        (Path(__file__).parents[3] / "runner/domains/tables/conf/data/table.yaml").read_text()
    )
    parameters = dict(inspect.signature(load_table).parameters)
    del parameters["extra"]
    of_language = {"pretrained", "max_length", "prompt", "messages", "template", "chat"}
    assert set(config) == {"_target_", *parameters, *of_language}
    for name in set(parameters) - {"path", "target", "split", "task", "rare_positive"}:
        assert (config[name] or None) == parameters[name].default, name


def test_other_spellings_of_a_category_or_label_match(load, save):
    test = save("c,y\nTEA.,>50K.\nｔｅａ,>50K.\n3.0,<=50K.\n")
    splits = load("c,y\ntea,>50K\n3,<=50K\nmilk,<=50K\n", test_path=test)
    assert splits.test.fields[0].tolist() == [[0, 0, 1], [0, 0, 1], [1, 0, 0]]
    assert splits.test.fields[1].tolist() == [1, 1, 0]
    assert "'>50K.' is read as '>50K'" in splits.decisions


def test_advice_keeps_the_columns_that_are_listed_already(load):
    rows = [f"{n % 2},{n % 7},{n % 5},{n if n else 'x'},{'ab'[n % 2]}" for n in range(60)]
    text = "\n".join(["leak,note,zip,flat,y", *rows])
    with pytest.raises(DataError, match=r"data.categorical=\[zip,flat\]"):
        load(text, categorical="zip")
    assert "data.drop=[note,flat,leak]" in load(text, drop=["note", "flat"]).warnings


def test_ids_too_long_for_a_float_are_ids(load):
    text = "order_id,x,y\n" + "".join(f"{2**60 + n},{n % 3},{n % 2}\n" for n in range(30))
    assert load(text).types["order_id"] == "id"


def test_a_percentage_without_its_sign_stops(load, save):
    def both(cell):
        text = "rate,y\n12%,a\n140%,b\n"
        yield lambda: load(f"{text}{cell},a\n").train
        yield lambda: load(text, val_path=save(f"rate,y\n{cell},a\n")).val

    for read in both("15"):
        with pytest.raises(CheckError, match="no % sign"):
            read()
    for cell, share in {"0.15": 0.15, "1.2": 1.2, "130%": 1.3}.items():
        held_out = list(both(cell))[1]()
        assert held_out.fields[0].item() == pytest.approx((share - 0.76) / 0.64)


def test_groups_that_a_held_out_file_shares_with_training_stop(load, save):
    files = {"val_path": save("x,y,Shop\n1,a,p\n2,b,r\n"), "test_path": save("shop,x,y\ns,1,a\n")}
    with pytest.raises(CheckError, match="^1 of the 2 rows .* 'p' in column 'Shop'"):
        load("shop,x,y\np,1,a\nq,2,b\n", group="shop", **files)


def test_splits_say_whether_the_positive_class_was_chosen(load):
    content = "x,y\n1,a\n2,b\n3,b\n"
    assert not load(content).positive_chosen
    assert load(content, positive="b").positive_chosen
    assert load(content, rare_positive=True).positive_chosen
