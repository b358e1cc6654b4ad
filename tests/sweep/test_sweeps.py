import os
import pty
import shlex
import shutil
import signal
import statistics
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import runner
from runner.errors import UserError
from runner.sweep.launchers import local

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


@on_linux
@pytest.mark.slow
def test_a_sweep_ends_with_an_answer_that_reproduces(toy):
    toy.env["TOKEN"] = "hunter2-secret"
    words = ["optimizer.lr=0.001,0.1", "sweep.seeds=2", "sweep.folds=2", "run.name=${oc.env:TOKEN}"]
    done = toy.run("train", "-m", *words, "sweep.jobs=2", "--json")
    sweep = done.json
    tested = sweep.pop("statistics")
    assert sweep == toy.stored(sweep["dir"])
    assert tested == toy.run("show", sweep["dir"], "--json").json["statistics"]
    assert tested["conclusions"][0] in done.err
    assert Path(sweep["dir"]).parent == toy.path / "runs"
    assert toy.statuses(sweep) == ["finished"] * 8
    repeats = [
        (trial["params"]["seed"], trial["params"]["split.fold"]) for trial in sweep["trials"]
    ]
    assert repeats == [(0, 0), (0, 1), (1, 0), (1, 1)] * 2
    losses = [min(row.get("val/loss", 9) for row in toy.rows(t["dir"])) for t in sweep["trials"]]
    assert [trial["value"] for trial in sweep["trials"]] == losses
    assert sweep["best"]["value"] == pytest.approx(statistics.mean(losses[4:]))
    assert sweep["settings"][1]["spread"] == pytest.approx(statistics.stdev(losses[4:]))
    assert f"{statistics.mean(losses[4:]):.4f} ± {statistics.stdev(losses[4:]):.4f}" in done.err
    assert len((toy.notes.path / "prepared").read_text().split()) == 1
    assert len({toy.notes.starts(number)[0][0] for number in range(8)}) == 8
    assert "hello" not in done.err
    assert Path(sweep["dir"], "003/output.log").read_text() == "hello from 003\n"
    files = [path for path in Path(sweep["dir"]).rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]
    assert "hunter2" not in done.out + done.err

    assert f"Reproduce: {sweep['best']['command']}\n" in done.err
    toy.run(*shlex.split(sweep["best"]["command"])[1:], "run.dir=again")
    assert toy.weights("again") == toy.weights(sweep["best"]["dir"])


@on_linux
@pytest.mark.slow
def test_failures_stand_alone_and_are_retried(toy):
    faults = "model.fault=raise,nan,segfault,kill,exit,leak,none"
    done = toy.run("sweep", faults, "sweep.dir=s", "sweep.jobs=1", code=1)
    sweep = toy.stored("s")
    assert toy.statuses(sweep) == ["failed"] * 5 + ["finished"] * 2
    reasons = ["KeyError: '[bold]no such thing'", "nan", "SIGSEGV", "SIGKILL", "SystemExit: 3"]
    listed = done.out.partition("Leaderboard")[2]
    for trial, reason in zip(sweep["trials"], reasons, strict=False):
        assert reason in trial["error"]
        assert reason in listed
        assert toy.read_json(f"{trial['dir']}/result.json")["status"] == "failed"
    assert 'parts.py", line' in listed
    assert "in forward" in (toy.path / "s/002/output.log").read_text()
    assert toy.notes.starts(6)[0][2] < toy.notes.starts(5)[0][2] + 5000  # The leak is 25,000 pages.

    toy.notes.touch("mended")
    again = runner.sweep.resume("s", ["sweep.fail_fast=true"], quiet=True)
    assert toy.statuses(again) == ["finished", "failed", *["interrupted"] * 3, *["finished"] * 2]
    assert again.exit_code == 1


def test_fail_fast_stops_the_others_with_their_state_saved(toy):
    words = ["model.fault=none,raise,leak", "hooks.gate.seeds=[0]", "sweep.fail_fast=true"]
    sweep = runner.sweep.run([*words, "sweep.jobs=2"], quiet=True)
    assert toy.statuses(sweep) == ["interrupted", "failed", "pending"]
    assert sweep.status == "failed"


@on_linux
@pytest.mark.slow
def test_ctrl_c_and_kill_9_lose_nothing(toy):
    words = ["seed=range(4)", "hooks.gate.seeds=[1,2]", "sweep.jobs=2", "sweep.dir=s"]
    process = toy.start("sweep", *words)
    toy.wait_for(lambda: toy.notes.is_held(1, 2))
    with pytest.raises(UserError, match="in use"):
        runner.sweep.resume("s")
    process.kill()
    toy.wait_for(lambda: not (toy.notes.is_alive(1) or toy.notes.is_alive(2)), seconds=10)
    assert toy.stored("s")["status"] == "interrupted"

    # On a terminal, whose Ctrl-C reaches every process.
    screen, terminal = pty.openpty()
    env = toy.env | {"TERM": "xterm", "COLUMNS": "100"}
    process = toy.start("sweep", *words, stdout=terminal, env=env, start_new_session=True)
    os.close(terminal)
    shown = b""
    while shown.count(b"running") < 2 or min(len(toy.notes.starts(n)) for n in (1, 2)) < 2:
        shown += os.read(screen, 65536)
    os.killpg(process.pid, signal.SIGINT)
    with suppress(OSError), os.fdopen(screen, "rb", 0) as rest:
        while chunk := rest.read(65536):
            shown += chunk
    assert process.wait() == 130
    assert b"runner resume s" in shown
    assert toy.statuses(toy.stored("s")) == ["finished", "interrupted", "interrupted", "pending"]

    # From another folder, after the project has moved and its config has changed.
    toy.notes.touch("open")
    (toy.path / "moved").mkdir()
    for name in ("s", "parts.py", "conf"):
        shutil.move(name, "moved")
    toy.write("moved/conf/config.yaml", "trainer: {epochs: 1}")
    sweep = toy.run("resume", "moved/s", "--json").json
    assert toy.statuses(sweep) == ["finished"] * 4
    assert [toy.notes.steps(n) for n in range(4)] == [[0], [0, 4, 5], [0, 4, 5], [0]]
    os.chdir("moved")
    for seed in (1, 3):
        whole = runner.train([f"seed={seed}"], config_dir="s/.conf", quiet=True)
        assert toy.weights(whole.dir) == toy.weights(sweep["trials"][seed]["dir"])


@pytest.mark.slow
def test_a_sweep_takes_more_values_and_seeds_but_no_other_change(toy):
    runner.sweep.run(["model.width=2,3", "hydra.sweep.dir=s"], quiet=True)
    before = (toy.path / "s/sweep.json").read_text()
    for words, said in [
        (["trainer.device=cpu"], "trainer.device: .* -> .?cpu"),
        (["seed=1,2", "hooks.log.every=7"], "hooks.log.every: .* -> 7"),
        (["sweep.folds=2"], "sweep.folds: 1 -> 2"),
    ]:
        with pytest.raises(UserError, match=said):
            runner.sweep.resume("s", words)
    config = (toy.path / "conf/config.yaml").read_text()
    toy.write("conf/config.yaml", config.replace("0.05", "0.5"))
    with pytest.raises(UserError, match=r"optimizer.lr: 0.05 -> 0.5"):
        runner.sweep.run(["model.width=2,3", "sweep.dir=s"])
    assert (toy.path / "s/sweep.json").read_text() == before

    sweep = runner.sweep.resume("s", ["model.width=5,3", "sweep.seeds=2"], quiet=True)
    tried = [(s["params"]["model.width"], s["trials"]) for s in sweep.settings]
    assert tried == [(2, [0, 2]), (3, [1, 3]), (5, [4, 5])]
    assert [toy.notes.steps(number) for number in range(6)] == [[0]] * 6
    assert sweep.trials[2]["params"]["seed"] == 1


@pytest.mark.needs("tables")
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("optimizer.lr=0.1,-1", "In the setting: optimizer.lr=-1"),
        ("optimizer=sgd,adamw optimizer.nesterov=true", "optimizer.nesterov"),
        ("model.width=2,wide", "model.width must be a whole number"),
        ("model._target_=parts.Net,parts.Nett", "Did you mean 'parts.Net'"),
        ("seed=1,2 monitor.metric=val/acuracy", "Did you mean 'val/accuracy'"),
        ("seed=1,2 sweep.dir=conf", "holds other files"),
        pytest.param("optimizer.eps=0.1,-1", "Invalid epsilon", marks=on_linux),
        pytest.param("data=table data.path=no.csv data.target=y", "no.csv", marks=on_linux),
    ],
)
def test_a_mistake_shows_before_any_trial_and_leaves_nothing(toy, words, said):
    with pytest.raises(UserError) as raised:
        runner.sweep.run(words.split(), quiet=True)
    assert said in str(raised.value)
    assert not (toy.path / "runs").exists()
    assert not list(toy.notes.path.glob("*.starts"))


@pytest.mark.slow
def test_a_dry_run_lists_the_trials(toy):
    done = toy.run("sweep", "model.width=2,3", "sweep.seeds=2", "--dry-run", "--json")
    listed = [f"model.width={width} seed={seed}" for width in (2, 3) for seed in (0, 1)]
    assert [" ".join(trial["overrides"]) for trial in done.json["trials"]] == listed
    assert all(line in done.err for line in listed)
    assert not (toy.path / "runs").exists()


@pytest.mark.slow
def test_spawned_trials_and_unshareable_data_give_the_same_bits(toy):
    words = ["data.path=parts.py", "loader.workers=1", "trainer.epochs=1"]
    forked = runner.sweep.run(words, quiet=True)
    assert str(toy.notes.starts(0)[0][0]) in (toy.notes.path / "prepared").read_text().split()
    spawned = runner.sweep.run([*words, "launcher.fork=false"], quiet=True)
    assert toy.weights(forked.best["dir"]) == toy.weights(spawned.best["dir"])


@pytest.mark.slow
@on_linux
def test_forking_works_after_threads_have_computed(toy):
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.ones(10**6).exp().sum()
        sweep = runner.sweep.run(["model.width=20000", "trainer.threads=2"], quiet=True)
    finally:
        torch.set_num_threads(before)
    assert sweep.best["command"] == "runner train model.width=20000 trainer.threads=2"


@pytest.mark.parametrize(
    ("words", "gpus", "jobs", "cores", "assigned"),
    [
        ("", 0, 8, 1, None),
        ("sweep.trials=2", 0, 2, 4, None),
        ("trainer.threads=3", 0, 2, 4, None),
        ("trainer.devices=2 loader.workers=1", 0, 2, 2, None),
        ("sweep.jobs=3", 0, 3, 2, None),
        ("", 4, 4, 2, ["4", "5", "6", "7"]),
        ("trainer.devices=2", 4, 2, 4, ["4,5", "6,7"]),
        ("sweep.jobs=4", 2, 4, 2, ["4", "5", "4", "5"]),
        ("trainer.device=cpu", 2, 8, 1, None),
    ],
)
def test_jobs_share_out_cores_and_gpus(toy, monkeypatch, words, gpus, jobs, cores, assigned):
    class EnoughError(Exception):
        pass

    def spawn(order, environment, workdir, log):
        started.append(environment)

    def ended(_):
        raise EnoughError

    started = []
    monkeypatch.setattr("runner.sweep.launchers.local.usable_cores", lambda: 8)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(local.trial, "spawn", spawn)
    monkeypatch.setattr(local.Local, "ended", ended)
    monkeypatch.setattr(local.Local, "close", lambda _: None)
    with pytest.raises(EnoughError):
        runner.sweep.run(["seed=range(9)", "launcher.fork=false", *words.split()], quiet=True)
    assert [each["RUNNER_CORES"] for each in started] == [str(cores)] * jobs
    assert [each.get("CUDA_VISIBLE_DEVICES") for each in started] == (assigned or [None] * jobs)


@pytest.mark.slow
def test_a_trial_may_use_several_processes(toy):
    sweep = runner.sweep.run(["trainer.devices=2", "sweep.pruner=asha"], quiet=True)
    assert toy.statuses(sweep) == ["finished"], sweep.trials[0]["details"]
    assert toy.read_json(f"{sweep.best['dir']}/run.json")["processes"] == 2


@pytest.mark.slow
def test_a_sweep_of_format_1_opens_and_resumes(project):
    """Never regenerate `stored`: it stands for the sweeps that users have on their disks."""
    shutil.copytree(Path(__file__).with_name("stored"), "old")
    before = project.read_json("old/sweep.json")
    sweep = runner.sweep.resume("old", quiet=True, trust=True)
    assert [trial["status"] for trial in sweep.trials] == ["finished"] * 3
    assert [t["params"] for t in sweep.trials[:2]] == [t["params"] for t in before["trials"]]
    assert sweep.trials[0]["value"] == before["best"]["value"]
    assert [each["step"] for each in project.read_json("old/001/run.json")["resumes"]] == [15]
    assert project.read_json("old/002/result.json")["steps"] == 30
