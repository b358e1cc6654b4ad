"""Each tracker is read back with its own library."""

import csv
import json
import os
import random
import struct
import sys
import threading
import warnings
from collections import Counter
from pathlib import Path

import psutil
import pytest

import runner
from runner.errors import ConfigError, RunnerWarning
from runner.hooks import loggers
from runner.hooks.loggers import CSV

ALL = "loggers=[tensorboard,mlflow,wandb,csv]"
HOOKS = """
import os, signal, time
import runner

class Kill(runner.Hook):
    def __init__(self, step, wait):
        self.step, self.wait = step, wait

    def on_step_start(self, trainer):
        mark = f"killed at {self.step}"
        if trainer.counter.step == self.step and not os.path.exists(mark):
            open(mark, "w").close()
            time.sleep(self.wait)
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def _offline(project, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
        del project.env[name]
    env = {f"WANDB_{name}_DIR": str(project.path / "w") for name in ("DATA", "CACHE", "CONFIG")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    project.env |= env
    for name, value in env.items():
        monkeypatch.setenv(name, value)


def recorded(project, run):
    """Each (name, step, value) of metrics.jsonl."""
    rows = project.rows(run)
    return sorted((k, row["step"], v) for row in rows for k, v in row.items() if "/" in k)


def from_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if "/" in tag]
    return sorted((tag, e.step, e.value) for tag in tags for e in events.Scalars(tag)), events


def from_mlflow(project):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{project.path / 'mlflow.db'}")
    found = {}
    for run in client.search_runs([client.get_experiment_by_name("runner").experiment_id]):
        names = [name for name in run.data.metrics if "/" in name]
        history = (m for name in names for m in client.get_metric_history(run.info.run_id, name))
        assert run.data.tags["runner.id"] not in found
        found[run.data.tags["runner.id"]] = sorted((m.key, m.step, m.value) for m in history), run
    return found


def wandb_records(file):
    """The file is a LevelDB log of protocol buffers, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 < 7:
            at += -at % 32768
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4) and at <= len(data):
            yield Record.FromString(pieces)
            pieces = b""


def from_wandb(run):
    records = [
        r for file in sorted(run.glob("wandb/offline-*/*.wandb")) for r in wandb_records(file)
    ]
    values = [
        (name, record.history.step.num, json.loads(item.value_json))
        for record in records
        for item in record.history.item
        if "/" in (name := item.key or item.nested_key[0]) and len(item.nested_key) < 2
    ]
    starts = [record.run for record in records if record.HasField("run")]
    return sorted(value for value in values if isinstance(value[2], float)), starts


def from_csv(run):
    rows = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    return sorted(
        (k, int(r["step"]), float(v)) for r in rows for k, v in r.items() if "/" in k and v
    )


def assert_all_agree(project, name, killed=False):
    run, expected = project.path / name, recorded(project, name)
    identifier = project.read_json(run / "run.json")["id"]
    assert from_csv(run) == expected
    assert from_mlflow(project)[identifier][0] == expected
    assert from_tensorboard(run)[0] == [(k, step, pytest.approx(v)) for k, step, v in expected]
    values, starts = from_wandb(run)
    # After a kill, W&B gets the last rows again, since it may not have written them.
    assert (sorted(set(values)) if killed else values) == expected
    assert {start.run_id for start in starts} == {identifier}


def processes_in(folder):
    found = psutil.process_iter(["cwd", "status"])
    alive = [p for p in found if p.info["cwd"] == str(folder) and p.info["status"] != "zombie"]
    return [process.name() for process in alive if process.pid != os.getpid()]


@pytest.mark.slow
def test_a_run_that_is_killed_twice_is_one_whole_run_in_each(project):
    """Once before any checkpoint, with its rows sent; once just after one, with rows unsent."""
    project.write("mine.py", HOOKS)
    project.env["NOTE"] = "hunter22"
    words = [ALL, "run.dir=a", "trainer.epochs=3", "hooks.log.every=5", "split.test=0.1"]
    words += ["+evaluators=confusion_matrix", "+loggers.mlflow.tags={note:mine}"]
    words += ["run.name=${oc.env:NOTE}"]
    words += ["+hooks.first={_target_:mine.Kill,step:22,wait:2}"]
    words += ["+hooks.second={_target_:mine.Kill,step:87,wait:0.1}"]
    project.run("train", *words, code=-9)
    project.run("resume", "a", code=-9)
    done = project.run("resume", "a", "hooks.checkpoint.keep=1")
    assert done.err == ""
    project.wait_for(lambda: not processes_in(project.path), 30)  # W&B's monitor ends by itself.
    assert_all_agree(project, "a", killed=True)

    run = project.path / "a"
    matrix = project.read_json("a/artefacts/test/confusion_matrix.json")["rows"]
    table = [[str(label), *row] for label, row in enumerate(matrix)]
    [(_, tracked)] = from_mlflow(project).values()
    assert (tracked.info.status, tracked.data.tags["note"]) == ("FINISHED", "mine")
    assert tracked.data.params["run.name"] == "${oc.env:NOTE}"
    assert tracked.data.tags["resumed.hooks.checkpoint.keep"] == "1"
    stored = Path(tracked.info.artifact_uri.removeprefix("file://"), "test/confusion_matrix.json")
    assert json.loads(stored.read_text())["data"] == table
    events = from_tensorboard(run)[1]
    [text] = events.Tensors("test/confusion_matrix")[-1].tensor_proto.string_val
    assert f"| {' | '.join(map(str, table[3]))} |" in text.decode()
    assert b"| optimizer.lr | 0.001 |" in events.Tensors("config")[-1].tensor_proto.string_val[0]
    [stored] = run.glob("wandb/offline-*/files/media/table/test/confusion_matrix*")
    assert json.loads(stored.read_text())["data"] == table
    config = {item.key: item.value_json for item in from_wandb(run)[1][0].config.update}
    assert json.loads(config["optimizer"])["lr"] == 0.001
    assert "optimizer.lr,0.001" in (run / "csv/config.csv").read_text()
    files = [path for path in project.path.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter22" in path.read_bytes()] == []


@pytest.mark.slow
def test_an_offline_run_that_is_killed_resends_only_its_last_rows(project):
    """W&B's flushes and the bookmark's delay are both made shorter, so that they happen."""
    slow = """
from runner.hooks import loggers
from runner.integrations.trackers import wandb
loggers._SECONDS_BETWEEN_ROWS, wandb._SECONDS_UNTIL_WRITTEN = 0.05, 1.0

class Slow(Kill):
    def on_step_end(self, trainer):
        time.sleep(0 if os.path.exists("killed at 50") else 0.1)
"""
    project.write("mine.py", HOOKS + slow)
    project.env["WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL"] = "0.1"
    words = ["loggers=[wandb]", "run.dir=a", "trainer.steps=60", "hooks.log.every=1"]
    project.run("train", *words, "+hooks.slow={_target_:mine.Slow,step:50,wait:0}", code=-9)
    bookmark = project.read_json("a/wandb/sent.json")["step"]
    assert 0 < bookmark < 50
    project.run("resume", "a")
    counts = Counter(from_wandb(project.path / "a")[0])
    assert sorted(counts) == recorded(project, "a")
    assert all(step >= bookmark for (_, step, _), count in counts.items() if count > 1)


@pytest.mark.slow
def test_trials_that_start_together_each_get_a_run(project):
    words = ["seed=1,2", "trainer.steps=10", "hooks.log.every=5", "sweep.dir=s", "sweep.jobs=2"]
    done = project.run("sweep", ALL, *words)
    assert "Warning" not in done.out + done.err
    assert processes_in(project.path) == []
    for trial in ("s/000", "s/001"):
        assert_all_agree(project, trial)
    sweep = project.read_json("s/sweep.json")
    assert from_wandb(project.path / "s/000")[1][0].run_group == f"{sweep['name']}-{sweep['id']}"


@pytest.mark.slow
def test_a_failure_at_the_start_costs_one_warning_each(project):
    project.write("file", "not a database, nor a folder" * 9)
    words = ["loggers=[tensorboard,mlflow]", "loggers.mlflow.tracking_uri=sqlite:///file"]
    result = runner.train([*words, "loggers.tensorboard.dir=file", "trainer.steps=3", "run.dir=a"])
    assert result.status == "finished"
    lines = (project.path / "a/train.log").read_text().splitlines()
    warned = Counter(line.split()[1] for line in lines if line.startswith("Warning: "))
    assert warned == {"TensorBoard": 1, "MLflow": 1}


@pytest.mark.parametrize("trouble", ["raises", "hangs"])
def test_a_failure_mid_run_costs_one_warning(project, monkeypatch, trouble):
    import torch

    monkeypatch.setattr(loggers, "_SECONDS_BETWEEN_ROWS", 0.001)
    monkeypatch.setattr(loggers, "_TIMEOUT_SECONDS", 0.3)
    reached, released = threading.Event(), threading.Event()

    class Broken(CSV):
        def send_rows(self, rows):
            reached.set()
            if trouble == "hangs":
                released.wait()
            raise SystemExit("the server is gone")

    class Wait(runner.Hook):
        def on_epoch_start(self, trainer):
            assert trainer.counter.epoch == 0 or reached.wait(30)

    data = torch.utils.data.TensorDataset(torch.eye(2), torch.arange(2))
    trainer = runner.Trainer(torch.nn.Linear(2, 2), hooks=[Broken(), Wait()])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(data, data, epochs=5)
    released.set()
    [warning] = [each for each in caught if each.category is RunnerWarning]
    assert ("the server is gone" if trouble == "raises" else "no answer") in str(warning.message)
    assert (trainer.status, trainer.counter.step) == ("finished", 5)


@pytest.mark.slow
def test_a_longer_run_is_continued_and_no_random_number_is_drawn(project, monkeypatch):
    monkeypatch.setattr(loggers, "_SECONDS_BETWEEN_ROWS", 0.001)
    drawn_elsewhere = []

    def watch(frame, event, function):
        if event == "c_call" and getattr(function, "__self__", None) is random.random.__self__:
            drawn_elsewhere.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")

    send = loggers.Tracker._send_until_the_end

    def watched(tracker):
        sys.setprofile(watch)
        send(tracker)
        sys.setprofile(None)

    monkeypatch.setattr(loggers.Tracker, "_send_until_the_end", watched)
    runner.train([ALL, "run.dir=a", "trainer.steps=10", "hooks.log.every=5"])
    assert drawn_elsewhere == []
    assert_all_agree(project, "a")
    runner.resume("a", ["trainer.steps=20"])  # Each holds the first part, and gets only the rest.
    assert_all_agree(project, "a")


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_a_missing_extra_is_named_before_training(project, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, name, None)
        with pytest.raises(ConfigError, match=rf"pip install 'runner-ml\[{name}\]'"):
            runner.train([f"loggers=[{name}]"])
    assert not (project.path / "runs").exists()
