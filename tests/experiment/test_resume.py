import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.common.status import Status
from runner.errors import ConfigError, DataError, NonFiniteError, UserError
from runner.store.records import Result

STORED = Path(__file__).parents[1] / "stored"
EVERYTHING = [
    *("loader.batch_size=4", "trainer.accumulate=3", "trainer.epochs=3", "task.ema=0.7"),
    *("task.evaluate_training=true", "hooks.log.every=3", "hooks.evaluate={every:2,unit:step}"),
    "split.test=0.2",
]


@pytest.fixture
def stop(own, monkeypatch):
    """Trains, and sends SIGTERM during step `at`."""

    def run(folder, at, *overrides):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setenv("AT", str(at))
            runner.train([*own, f"run.dir={folder}", *overrides], quiet=True)

    return run


def outcome(project, run):
    result = project.read_json(f"{run}/result.json") | {"dir": None, "seconds": None}
    return result, project.rows(run), project.weights(run), project.weights(run, "best")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        [*EVERYTHING, "scheduler=one_cycle"],
        ["optimizer=sgd", "optimizer.momentum=0.9", "scheduler=step", "scheduler.step_size=1"],
        ["optimizer.lr=0.5", "scheduler=plateau", "scheduler.patience=0", "trainer.epochs=30",
         "hooks.early_stop.patience=2", "hooks.evaluate.unit=step"],
        ["data._target_=own.streams", "trainer.epochs=2", "trainer.precision=fp16"],
    ],
)  # fmt: skip
def test_the_same_bits_from_every_step(project, own, stop, settings):
    unbroken = runner.train([*own, "run.dir=unbroken", *settings], quiet=True)
    assert unbroken.status == ("early_stopped" if "scheduler=plateau" in settings else "finished")
    for step in range(1, min(unbroken.steps, 9)):
        stop(f"at{step}", step, *settings)
        assert project.read_json(f"at{step}/result.json")["steps"] == step
        runner.resume(f"at{step}", quiet=True)
        assert outcome(project, f"at{step}") == outcome(project, "unbroken")


@pytest.mark.slow
def test_the_number_of_workers_may_change(project, own, stop):
    runner.train([*own, "run.dir=unbroken"], quiet=True)
    stop("broken", 7, "loader.workers=2")
    runner.resume("broken", ["loader.workers=0"], quiet=True)
    assert outcome(project, "broken") == outcome(project, "unbroken")


@pytest.mark.needs("vision")
def test_channels_last_convolutions_resume_exactly(project, own, stop):
    settings = [
        "model._target_=runner.domains.vision.models.cnn.CNN",
        "data._target_=runner.data.bundled.digits",
    ]
    settings += ["trainer.epochs=null", "trainer.steps=6", "trainer.channels_last=true"]
    runner.train([*own, "run.dir=unbroken", *settings], quiet=True)
    assert project.read_json("unbroken/run.json")["channels_last"]
    stop("broken", 3, *settings)
    runner.resume("broken", quiet=True)
    assert outcome(project, "broken") == outcome(project, "unbroken")


def test_consumed_samples_are_not_loaded_again(project, stop):
    stop("run", 3, "trainer.epochs=1")
    loaded = sys.modules["own"].loaded
    consumed = set(loaded[-24:])
    loaded.clear()
    runner.resume("run", quiet=True)
    assert len(consumed) == 24
    assert set(loaded) == set(range(50)) - consumed


@pytest.mark.slow
def test_a_moved_run_resumes_from_anywhere_without_its_project(project, own, stop, monkeypatch):
    runner.train([*own, "run.dir=unbroken"], quiet=True)
    stop("run", 7)
    (project.path / "own.py").unlink()
    (project.path / "far").mkdir()
    shutil.move("run", "far/away")
    project.run("resume", "away", cwd="far")
    assert outcome(project, "far/away") == outcome(project, "unbroken")


def test_a_damaged_checkpoint_costs_a_warning_and_no_row_twice(project, own, stop, capsys):
    runner.train([*own, "run.dir=unbroken"], quiet=True)
    stop("run", 12)
    newest = max(Path("run/checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-20])
    runner.resume("run")
    printed = capsys.readouterr()
    assert "step-00000012.safetensors is damaged" in printed.err
    assert "from step 10" in printed.out
    assert outcome(project, "run") == outcome(project, "unbroken")


def test_the_same_command_continues_then_says_it_is_done(project, own, stop, capsys):
    stop("run", 7)
    assert runner.train([*own, "run.dir=run"]).status == "finished"
    before = contents("run")
    assert runner.train([*own, "run.dir=./run/"]).steps == 20
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="(?s)seed: 0 -> 1.*optimizer.lr: 0.001 -> 0.1"):
        runner.train([*own, "run.dir=run", "optimizer.lr=0.1", "seed=1"])
    assert contents("run") == before


def test_a_folder_that_holds_something_else_is_left_alone(project):
    project.write("mine/config.yaml", "precious: true")
    with pytest.raises(UserError, match="holds other files"):
        runner.train(["run.dir=mine"])
    assert list(contents("mine").values()) == [b"precious: true"]


@pytest.mark.slow
def test_a_longer_budget_equals_a_longer_run(project, own):
    settings = [*own, "hooks.log.every=5", "split.test=0.2", "loader.batch_size=6"]
    runner.train([*settings, "run.dir=long", "trainer.epochs=6"], quiet=True)
    runner.train([*settings, "run.dir=short"], quiet=True)
    runner.resume("short", ["trainer.epochs=6"], quiet=True)
    assert outcome(project, "short") == outcome(project, "long")
    (resumed,) = project.read_json("short/run.json")["resumes"]
    assert (resumed["step"], resumed["changed"]) == (20, {"trainer.epochs": {"from": 4, "to": 6}})


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ([], ["optimizer.lr=0.05"]),
        ([], ["scheduler=cosine"]),
        (["scheduler=cosine"], ["optimizer.lr=0.05"]),
        (["scheduler=cosine"], ["trainer.epochs=5"]),
        (["scheduler=one_cycle"], ["scheduler=step", "scheduler.step_size=1"]),
        (["scheduler=plateau"], ["optimizer.lr=0.05"]),
    ],
)
def test_a_new_rate_or_schedule_is_as_if_it_had_been_so(project, own, stop, first, then):
    runner.train([*own, "run.dir=always", "hooks.log.every=1", *first, *then], quiet=True)
    stop("changed", 7, "hooks.log.every=1", *first)
    runner.resume("changed", then, quiet=True)
    rates = [[row["lr"] for row in project.rows(run)[7:]] for run in ("always", "changed")]
    assert rates[0] == rates[1]


def test_smaller_batches_with_more_accumulation_may_follow(project, stop):
    stop("run", 7)
    assert runner.resume("run", ["loader.batch_size=4", "trainer.accumulate=2"]).steps == 20


@pytest.mark.needs("vision")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed: 0 -> 1"),
        ("model.width=9", "model.width"),
        ("loader.batch_size=4", "loader.batch_size: 8 -> 4"),
        ("optimizer=sgd", "optimizer._target_"),
        ("monitor.metric=val/accuracy", "monitor.metric"),
        ("trainer.epochs=1", "less than the run has done"),
        ("optimizer.lrr=1", "Did you mean"),
        ("experiment=digits_ctc", "can't be applied"),
    ],
)
def test_an_override_that_cannot_apply_is_refused_by_name(stop, override, message):
    stop("run", 7)
    before = contents("run")
    with pytest.raises(ConfigError, match=message):
        runner.resume("run", [override], quiet=True)
    assert contents("run") == before


def test_an_override_on_a_finished_run_is_not_ignored(own):
    runner.train([*own, "run.dir=run"], quiet=True)
    with pytest.raises(ConfigError, match="optimizer.lr would have no effect"):
        runner.resume("run", ["optimizer.lr=0.1"], quiet=True)


def test_changed_data_is_noticed(project, stop, monkeypatch):
    stop("lazy", 5)
    monkeypatch.setenv("SHIFT", "1")
    with pytest.raises(DataError, match="data has changed"):
        runner.resume("lazy", quiet=True)

    x, y = np.ones((20, 3), "float32"), np.arange(20) % 2
    np.savez("rows.npz", x=x, y=y)
    runner.train(["run.dir=file", "data=arrays", "data.path=rows.npz", "trainer.epochs=1"])
    x[7, 1] = 2
    np.savez("rows.npz", x=x, y=y)
    with pytest.raises(DataError, match="data has changed"):
        runner.resume("file", ["trainer.epochs=2"], quiet=True)


@pytest.mark.parametrize("where", ["model", "data", "hook"])
def test_after_an_exception_in_own_code_the_run_resumes(project, own, monkeypatch, where):
    runner.train([*own, "run.dir=unbroken"], quiet=True)
    sys.modules["own"].loaded.clear()
    with monkeypatch.context() as patch, pytest.raises((ZeroDivisionError, KeyError)) as caught:
        patch.setenv("BREAK", where)
        patch.setenv("AT", "13")
        runner.train([*own, "run.dir=run"], quiet=True)
    result = project.read_json("run/result.json")
    assert (result["status"], result["error"]) == ("failed", f"{caught.typename}: {caught.value}")
    runner.resume("run", quiet=True)
    assert outcome(project, "run") == outcome(project, "unbroken")


@pytest.mark.parametrize(
    ("what", "at", "message"), [("nan", 12, "nan at step 12"), ("gradient", 15, "By step 15")]
)
def test_nothing_non_finite_replaces_good_files(project, own, monkeypatch, what, at, message):
    settings = [*own, "hooks.evaluate.every=2"]
    runner.train([*settings, "run.dir=good", "trainer.epochs=2"], quiet=True)
    monkeypatch.setenv("BREAK", what)
    monkeypatch.setenv("AT", str(at))
    with pytest.raises(NonFiniteError, match=message):
        runner.train([*settings, "run.dir=run", "hooks.evaluate.every=2"], quiet=True)
    assert project.read_json("run/result.json")["status"] == "failed"
    assert max(Path("run/checkpoints").iterdir()).name == "step-00000010.safetensors"
    assert outcome(project, "run")[2:] == outcome(project, "good")[2:]


def test_out_of_memory_names_what_helps(project, own, monkeypatch):
    monkeypatch.setenv("BREAK", "memory")
    monkeypatch.setenv("AT", "2")
    with pytest.raises(RuntimeError):
        runner.train([*own, "run.dir=run"], quiet=True)
    assert "trainer.micro_batch" in project.read_json("run/result.json")["error"]
    # With so little used, the weights were most of it, and no batch size would help.
    monkeypatch.setattr("runner.experiment.diagnosis.peak_memory", lambda: 1000)
    with pytest.raises(RuntimeError):
        runner.train([*own, "run.dir=large"], quiet=True)
    advice = project.read_json("large/result.json")["error"]
    assert "at any batch size" in advice and "trainer.micro_batch" not in advice


@pytest.mark.slow
def test_init_from_starts_a_new_run_from_old_weights(project, own):
    runner.train([*own, "run.dir=old"], quiet=True)
    still = [*own, "optimizer.lr=0", "freeze=body", "trainer.epochs=1"]
    for name, source in (("a", "old"), ("b", "old/weights/best.safetensors")):
        runner.train([*still, f"run.dir={name}", f"init_from={source}", "seed=3"], quiet=True)
        assert project.weights(name) == project.weights("old", "best")
    with pytest.raises(ConfigError, match=r"(?s)is \(8,\) there and \(9,\) here.*init_strict"):
        runner.train([*own, "init_from=old", "model.width=9"], quiet=True)
    assert runner.train([*own, "init_from=old", "model.outputs=5", "init_strict=false"]).steps == 20


COPIER = """
import os, shutil, own

def Net(outputs):
    if not os.path.exists("first.json"):  # The record as it is before the data is read.
        shutil.copy("run/run.json", "first.json")
    return own.Net(outputs)
"""


@pytest.mark.parametrize("torn", ["the first start", "a longer budget"])
def test_a_kill_between_the_config_and_the_record_loses_no_expression(project, own, torn):
    words, record = [*own, "scheduler=cosine"], project.path / "run/run.json"
    project.write("copier.py", COPIER)
    words[0] = "model._target_=copier.Net"
    runner.train([*words, "run.dir=run"], quiet=True)
    before = (project.path / "first.json" if torn == "the first start" else record).read_bytes()
    if torn == "the first start":
        for name in ("checkpoints", "weights"):
            shutil.rmtree(project.path / "run" / name)
        project.write("run/result.json", json.dumps(Result.empty("run", Status.INTERRUPTED)))
    else:
        runner.resume("run", ["trainer.epochs=5"], quiet=True)
    record.write_bytes(before)
    if torn == "the first start":
        runner.train([*words, "run.dir=run"], quiet=True)
    runner.resume("run", ["trainer.epochs=6"], quiet=True)
    assert project.read_json(record)["config"]["scheduler"]["total_steps"] == 30


def test_a_newer_run_is_refused(project, stop):
    stop("run", 2)
    project.write("run/run.json", json.dumps(project.read_json("run/run.json") | {"format": 2}))
    with pytest.raises(UserError, match="newer runner"):
        runner.resume("run")


@pytest.mark.needs("tables")
@pytest.mark.parametrize("stored", sorted(STORED.glob("run-format-*")), ids=lambda path: path.name)
def test_a_run_stored_by_a_release_opens_and_resumes(project, stored):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    runner.predict("run", "rows.csv", "predicted.csv")
    assert len(Path("predicted.csv").read_text().splitlines()) == 101
    assert runner.resume("run", quiet=True, trust=True).status == "finished"
    assert "from step 30" in Path("run/train.log").read_text()
    expected = [json.loads(line) for line in (stored / "expected.jsonl").read_text().splitlines()]
    # Not the same bits: another processor or torch may round differently.
    assert project.rows("run") == [pytest.approx(row, rel=1e-3) for row in expected]
