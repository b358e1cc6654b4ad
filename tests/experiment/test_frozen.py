"""`trainer.cache_frozen`, against the same run without it."""

import gc
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.experiment.frozen import hook

USUAL = {
    "model._target_": "lab.Nested",
    "data._target_": "lab.Images",
    "loader.batch_size": 8,
    "split.val": 0.2,
    "trainer.epochs": 3,
    "optimizer": "sgd",
    "hooks.summary": "null",
    "hooks.worst": "null",
}
FLAT = {"model._target_": "lab.Flat"}
TEXT = {"model._target_": "lab.Text", "data._target_": "lab.Texts", "loader.collate": "lab.pad"}
OF_FLAT = ("private", "chance", "between")
CHANGE = {"hooks.change._target_": "lab.Change"}


def words(run, settings):
    return [f"run.dir={run}", *(f"{key}={value}" for key, value in (USUAL | settings).items())]


def said(run):
    return " ".join(Path(run, "train.log").read_text().split())


@pytest.fixture
def train(project, monkeypatch):
    """Trains, and returns how many rows the frozen part has computed."""
    project.write("lab.py", Path(__file__).with_name("frozen_lab.py").read_text())
    monkeypatch.setenv("RUNNER_CACHE", str(project.path / "cache"))
    project.env["RUNNER_CACHE"] = str(project.path / "cache")

    def run(name, settings):
        sys.modules.pop("lab", None)
        runner.train(words(name, settings), quiet=True)
        return sum(sys.modules["lab"].ROWS)

    return run


def assert_agree(project, one, other):
    torch.testing.assert_close(
        *(load_file(f"{run}/weights/last.safetensors") for run in (one, other))
    )
    ours, theirs = ([row.get("val/loss", 0) for row in project.rows(run)] for run in (one, other))
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(
    "settings", [{}, FLAT, TEXT, {"task.ema": 0.5}], ids=["nested", "flat", "text", "ema"]
)
def test_each_row_is_computed_once(project, train, settings):
    settings = settings | {"trainer.epochs": 12}
    plain = train("plain", settings | {"trainer.cache_frozen": "false"})
    first = train("kept", settings)
    assert_agree(project, "kept", "plain")
    assert first < plain / 3
    assert train("again", settings | {"seed": 1, "optimizer.lr": 0.02}) == first - 50


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model.quirk": "dropout"}, "training: it draws random numbers"),
        ({"model.quirk": "statistics"}, "training: its batch norm is in training mode"),
        ({"model.quirk": "mixes"}, "depends on other rows"),
        ({"model.quirk": "counts"}, "changes its state"),
        ({"model.quirk": "hooked"}, "it has forward hooks"),
        ({"model.quirk": "gradients"}, "need gradients"),
        ({"data._target_": "lab.augmented", "split.val": 0}, "random augmentation"),
        (FLAT | {"model.quirk": "skips"}, "computed once: first."),
        (FLAT | {"model.quirk": "stashes"}, "computed once: first."),
        (FLAT | {"model.quirk": "peeks"}, "computed once: all up to pool"),
        (TEXT | {"model.quirk": "'reads padding'"}, "not cached for training"),
        ({"trainer.epochs": "null", "trainer.steps": 2}, "shorter than an epoch"),
    ],
    ids=lambda value: value.split()[-1] if isinstance(value, str) else "",
)
def test_what_may_differ_is_not_kept(project, train, settings, reason):
    train("plain", settings | {"trainer.cache_frozen": "false"})
    train("kept", settings)
    assert reason in said("kept")
    assert_agree(project, "kept", "plain")
    if reason.startswith(("training", "random")):
        assert "For validation, the frozen part is computed once" in said("kept")


@pytest.mark.parametrize("kind", ["weights", "helper", "mode", "thaw", "global", *OF_FLAT])
def test_a_change_to_the_part_ends_it(project, train, kind):
    settings = CHANGE | {"hooks.change.kind": kind}
    settings |= FLAT | {"model.quirk": "'jitters later'"} if kind in OF_FLAT else {}
    train("plain", settings | {"trainer.cache_frozen": "false"})
    train("kept", settings)
    step = 11 if kind in ("global", "chance") else 8
    assert f"From step {step}, training runs the frozen" in said("kept")
    assert_agree(project, "kept", "plain")


def test_a_setting_that_few_rows_show_gets_its_own_entries(project, train):
    settings = {"data._target_": "lab.Bright", "model.quirk": "clips", "optimizer.lr": 1e-4}
    train("other", settings | {"model.quirk": "'clips not'"})
    train("kept", settings)
    train("plain", settings | {"trainer.cache_frozen": "false"})
    assert_agree(project, "kept", "plain")


@pytest.mark.parametrize(
    ("kind", "at", "left"),
    [(None, 7, 0), (None, 3, 1), ("weights", 7, 2), ("weights", 9, 2), ("word", 7, 2)],
)
def test_a_resume_keeps_its_bits_whatever_the_cache_holds(
    project, train, monkeypatch, kind, at, left
):
    settings = CHANGE | {"hooks.change.kind": kind or "null", "loader.batch_size": 7}
    train("straight", settings)
    shutil.rmtree("cache/prepared")
    train("other", settings | {"seed": 5})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("AT", str(at))
        train("run", settings)
    for entry in sorted(Path("cache/prepared").glob("features-*/"))[left:]:
        shutil.rmtree(entry)
    runner.resume("run", quiet=True)
    assert project.weights("run") == project.weights("straight")
    assert project.rows("run")[-1]["val/loss"] == project.rows("straight")[-1]["val/loss"]


def test_the_cache_is_bounded(train, monkeypatch):
    train("first", {})
    old = set(Path("cache/prepared").glob("features-*/"))
    gc.collect()  # What a run has mapped is never removed.
    monkeypatch.setattr(hook, "MOST_ON_DISK", 1)
    monkeypatch.setattr(hook, "MOST_BYTES", 6000)
    train("second", FLAT)
    assert "not cached for training: its output would take more than" in said("second")
    assert old
    assert not any(entry.exists() for entry in old)


@pytest.mark.slow
def test_several_processes_agree_with_the_uncached_run(project, train):
    for run, setting in (("kept", "auto"), ("plain", "false")):
        project.run("train", *words(run, {"trainer.devices": 2, "trainer.cache_frozen": setting}))
    assert "For training, the frozen part is computed once" in said("kept")
    assert "From step" not in said("kept")
    assert_agree(project, "kept", "plain")
