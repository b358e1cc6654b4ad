"""Splits of a table that would flatter a score are mended or refused."""

import csv
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.common import findings
from runner.config.compose import compose
from runner.domains.tables.reader import load_table
from runner.experiment.assembly.data import BuiltData, read_data

pytestmark = pytest.mark.filterwarnings("ignore::runner.errors.RunnerWarning")


@pytest.fixture
def random(project):
    torch.manual_seed(0)
    return np.random.default_rng(0)


def write(path, x=(), **columns):
    columns |= {f"x{n}": each.round(3) for n, each in enumerate(np.transpose(x))}
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def judged(data):
    """The splits of what a user's `data` returns, and the messages by check."""
    with findings.recording() as found:
        config = compose(["data._target_=builtins.list"]).with_facts(task="other")
        splits, _ = read_data(config, built=BuiltData(data, []))
    return splits, {check: message for check, message in found if check}


def table(path="t.csv", **options):
    with findings.recording() as found:
        splits = load_table(path, "y", **options)
    return splits, {check: message for check, message in found if check} | judged(splits)[1]


def lines(splits):
    """The rows of the file that were held out."""
    return np.asarray(splits.val_origins.values) - 2


@pytest.mark.parametrize("kind", ["numbers", "text"])
def test_a_table_keeps_together_rows_that_differ_only_in_an_id(random, kind):
    which = random.permutation(300) % 100
    inputs = {"x": random.normal(size=(100, 4))[which]}
    if kind == "text":
        inputs = {"note": [f"this is the note numbered {n}" for n in which]}
    write("t.csv", id=[f"r{n}" for n in range(300)], y=random.choice(["a", "b"], 300), **inputs)
    splits, failed = table()
    assert not failed
    assert set(np.bincount(which[lines(splits)])) == {0, 3}


def visits(random, name, likeness):
    who = random.permutation(600) % 150
    x = likeness * random.normal(size=(150, 6))[who] + random.normal(size=(600, 6)) / 10
    y = random.normal(size=150)[who] + random.normal(size=600) / 4
    write("t.csv", x, y=y, **{name: [f"P{n}" for n in who]})
    return who


@pytest.mark.parametrize(
    ("name", "likeness", "drop"),
    [
        ("patientId", 0, None),
        ("patient", 1, "patient"),
        ("specimen", 1, None),
        ("specimen", 1, "specimen"),
    ],
)
def test_an_entity_stops_a_random_split_and_the_fix_works(random, name, likeness, drop):
    who = visits(random, name, likeness)
    failed = table(task="regression", drop=drop)[1]
    assert f"data.group={name}" in failed["split_entities"]
    splits, failed = table(task="regression", drop=drop, group=name)
    assert not failed
    assert set(np.bincount(who[lines(splits)])) == {0, 4}


@pytest.mark.parametrize(("name", "drop"), [("city", None), ("store_id", None), ("user", "user")])
def test_a_category_or_an_id_that_nothing_betrays_is_no_entity(random, name, drop):
    visits(random, name, likeness=0)
    assert table(task="regression", drop=drop)[1] == {}


@pytest.mark.parametrize(
    ("kind", "fix"), [("stamped", "data.drop=at"), ("noisy", "data.group=at"), ("blobs", None)]
)
def test_near_copies_stop_and_the_fix_keeps_them_together(random, kind, fix):
    who = random.permutation(np.repeat(np.arange(100), random.geometric(0.2, 100)))
    who = who % 8 if kind == "blobs" else who
    x = random.normal(size=(100, 12))[who]
    x += random.normal(size=x.shape) / 20 * (kind != "stamped")
    at = 7 * who if kind == "noisy" else random.random(len(who))
    write("t.csv", x, at=at, y=random.integers(2, size=100)[who])
    failed = table()[1]
    assert failed["split_entities"].endswith(f"{fix}.") if fix else not failed
    if fix:
        splits, failed = table(**{"drop" if kind == "stamped" else "group": "at"})
        assert not failed
        assert not set(who[lines(splits)]) & set(np.delete(who, lines(splits)))


def test_a_dropped_date_is_still_a_clock(random):
    days = np.datetime64("2022-01-01") + np.arange(400)
    write(
        "t.csv",
        random.normal(size=(400, 1)).cumsum(0),
        Tag=days,
        y=random.normal(size=400).cumsum(),
    )
    assert "data.time=Tag" in table(task="regression", drop="Tag")[1]["split_in_time"]


@pytest.mark.parametrize("spread", [0, 1])
def test_subjects_are_found_beneath_a_trend_within_each(random, spread):
    who, dose = np.divmod(np.arange(200), 10)
    y = dose + 1.5 * spread * random.normal(size=20)[who] + random.normal(size=200) / 2
    write("t.csv", subject=[f"s{n}" for n in who], dose=dose, y=y)
    assert list(table(task="regression")[1]) == ["split_entities"] * spread


@pytest.mark.parametrize("order", ["series", "shuffled", "sorted"])
def test_the_order_of_the_rows_is_a_clock_only_for_a_series(random, order):
    x = random.normal(size=(600, 5)).cumsum(0)
    x = {"series": x, "shuffled": random.permutation(x), "sorted": np.sort(x, 0)}[order]
    write("t.csv", x[:, 1:], No=np.arange(600), y=x[:, 0])
    failed = table(task="regression")[1]
    assert list(failed) == ["split_in_time"] * (order == "series")
    if failed:
        assert failed["split_in_time"].endswith("set data.time=No.")
        assert lines(table(task="regression", time="No")[0]).min() == 480


@pytest.mark.parametrize("name", ["kelvin", "No"])
def test_shuffled_whole_numbers_that_tell_the_target_are_not_dropped_unasked(random, name):
    values = random.permutation(200)
    write(
        "t.csv", random.normal(size=(200, 1)), y=values + random.normal(size=200), **{name: values}
    )
    assert list(table(task="regression")[1]) == ["row_number"] * (name == "kelvin")
    splits, failed = table(task="regression", numeric=name)
    assert (failed, splits.train.fields[0].shape[1]) == ({}, 2)


@pytest.mark.parametrize("target", ["walk", "walk by shop", "trend", "explained", "noise"])
def test_only_neighbours_in_time_that_tell_the_target_stop_a_run(random, target):
    day, shop = np.divmod(random.permutation(900), 3)
    walks, noise = random.normal(size=(300, 6)).cumsum(0), random.normal(size=900)
    y = {
        "walk": walks[day, 0],
        "walk by shop": walks[day, shop] + 100 * shop,
        "trend": day / 100 + noise,
        "explained": walks[day, 4] + noise,
        "noise": noise,
    }[target]
    x = np.column_stack([walks[day, 3:], random.normal(size=900)])
    write("t.csv", x, sold=np.datetime64("2022-01-01") + day, shop=np.array([*"abc"])[shop], y=y)
    failed = table(task="regression")[1]
    assert list(failed) == (["split_in_time"] if "walk" in target else [])
    if failed:
        assert "data.time=sold" in failed["split_in_time"]
        assert table(task="regression", time="sold")[1] == {}


@pytest.mark.parametrize("stagger", [0, 5])
@pytest.mark.parametrize("plan", [{"test": 0.2}, {"folds": 2, "fold": 0}])
def test_groups_and_time_together_hold_out_later_rows_of_other_groups(random, stagger, plan):
    who, step = np.divmod(np.arange(600), 20)
    when = stagger * who + step
    write("t.csv", random.normal(size=(600, 2)), who=who, when=when, y=np.arange(600))
    splits, failed = table(task="regression", group="who", time="when", split=plan)
    rows = [splits[name].fields[1].long().flatten().numpy() for name in splits]
    assert not failed
    for place in range(1, len(rows)):
        earlier = np.concatenate(rows[:place])
        assert when[earlier].max() < when[rows[place]].min()
        assert not set(who[earlier]) & set(who[rows[place]])


def test_a_held_out_file_may_share_little_unless_it_is_the_training_file(random):
    x, y = random.normal(size=(300, 5)), np.arange(300) % 2
    write("t.csv", x[:200], y=y[:200])
    assert table(val_path=write("few.csv", x[197:], y=y[197:]))[1] == {}
    assert table(val_path="./t.csv")[1] == {}
    failed = table(test_path=write("many.csv", x[100:], y=y[100:]), split={"val": 0})[1]
    assert failed["held_out_copies"].startswith("50% of the test rows")


def test_the_fix_for_a_folder_of_train_and_test_pastes(random, project):
    (project.path / "my data").mkdir()
    for name in ("train-0", "train-1", "test-0"):
        write(f"my data/{name}.csv", random.normal(size=(20, 2)), y=np.arange(20) % 2)
    for path in ("my data", "my data/*.csv"):
        message = table(path)[1]["mixed_splits"]
    fix = shlex.split(message.partition("as in ")[2].removesuffix("."))
    result = runner.train(["data=table", "data.target=y", *fix, "trainer.steps=1"], quiet=True)
    assert "test/accuracy" in result.metrics


@pytest.mark.parametrize("role", ["group", "time"])
def test_copies_under_another_group_or_time_are_not_scored(random, role):
    def read(copied):
        x, y = random.normal(size=(300, 8)), random.integers(0, 2, 300)
        rows = np.concatenate([np.arange(300), np.tile(np.arange(100), 5)[:copied]])
        write("t.csv", x[rows], y=y[rows], key=np.arange(len(rows)))
        return table(**{role: "key"}, drop="key")

    splits, failed = read(30)
    trained = {tuple(splits.train[n][0].tolist()) for n in range(len(splits.train))}
    assert not failed and len(splits.val) > 30
    assert trained.isdisjoint(tuple(splits.val[n][0].tolist()) for n in range(len(splits.val)))
    assert "split.copies=apart" in read(500)[1]["held_out_copies"]
