"""Trials that take too long or hang, and what they print."""

import signal
import sys
import threading

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runner
from runner.common.secrets import Secrets
from runner.sweep.launchers import base, local
from runner.sweep.launchers.base import FilteredLog

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


@pytest.mark.slow
def test_a_slow_or_hung_trial_fails_alone_and_goes_on_at_a_resume(toy, monkeypatch):
    monkeypatch.setattr(base, "_LEAST_SECONDS_TO_SAVE", 0)
    # The limit passes when the trials are where they should be, however slow the machine is.
    is_late = lambda: toy.notes.is_held(2) and (toy.notes.path / "hung").exists()  # noqa: E731
    monkeypatch.setattr(base.WatchedTrial, "seconds", property(lambda _: 99 * is_late()))
    toy.notes.touch("hang")
    words = ["seed=0,1,2", "model.fault=none,hang,none", "sweep.paired=[seed,model.fault]"]
    words += ["hooks.gate.seeds=[2]", "sweep.jobs=2", "sweep.dir=s", "sweep.trial_minutes=0.03"]
    sweep = runner.sweep.run(words, quiet=True)
    assert toy.statuses(sweep) == ["finished", "failed", "failed"]
    for trial in sweep.trials[1:]:
        assert "longer than sweep.trial_minutes=0.03" in trial["error"]
        assert toy.read_json(f"{trial['dir']}/result.json")["status"] == "failed"
    assert not toy.notes.is_alive(1)
    assert "in forward" in (toy.path / "s/001/output.log").read_text()

    (toy.notes.path / "hang").unlink()
    toy.notes.touch("open")
    sweep = runner.sweep.resume("s", ["sweep.trial_minutes=null"], quiet=True)
    assert toy.statuses(sweep) == ["finished"] * 3
    assert toy.notes.steps(2)[1] >= 4


@pytest.mark.slow
def test_a_hung_trial_does_not_block_a_stop(toy):
    toy.notes.touch("hang")
    toy.env["RUNNER_STOP_SECONDS"] = "2"
    sweep = toy.start("sweep", "model.fault=none,hang", "sweep.jobs=1", "sweep.dir=s")
    toy.wait_for((toy.notes.path / "hung").exists)
    toy.wait_for(psutil.Process(toy.notes.starts(1)[0][0]).children)
    family = psutil.Process(sweep.pid).children(recursive=True)
    sweep.send_signal(signal.SIGUSR1)
    assert sweep.wait(100) == 128 + signal.SIGUSR1
    assert toy.statuses(toy.stored("s")) == ["finished", "interrupted"]
    toy.wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family), 30)


def test_no_trial_is_forked_beside_a_thread():
    tqdm = pytest.importorskip("tqdm")
    if local.has_other_threads():
        pytest.skip("an earlier test left a thread")
    tqdm.tqdm(disable=False, file=None).close()
    assert threading.active_count() == 2
    assert not local.has_other_threads()
    assert threading.active_count() == 1
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        assert local.has_other_threads()
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
def test_no_secret_reaches_the_folder_or_its_name(toy, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2\\'secret")
    monkeypatch.setenv("HF_TOKEN", "hf_hunter2")
    words = ["model.fault=tell", "run.note=${oc.env:TOKEN}", "run.name=a-${run.note}"]
    sweep = runner.sweep.run(words, quiet=True)
    assert "hunter2" not in str(sweep)
    log = (toy.path / sweep.dir / "000/output.log").read_text()
    assert '${oc.env:TOKEN}["${oc.env:TOKEN}"] ${oc.env:HF_TOKEN}' in log
    files = [path for path in (toy.path / "runs").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


@given(st.lists(st.sampled_from([b"a", b"b", b"ab", b"abab", b"x", b"\n"])))
@settings(derandomize=True, max_examples=100, deadline=None, database=None)
def test_a_log_is_the_same_however_it_is_cut_up(tmp_path_factory, pieces):
    log = tmp_path_factory.mktemp("log") / "log"
    filtered = FilteredLog(log, Secrets(["KEY"], {"KEY": "ababa"}))
    with filtered.path.open("ab", buffering=0) as printed:
        for piece in pieces:
            printed.write(piece)
            filtered.copy()
    filtered.close()
    assert log.read_bytes() == b"".join(pieces).replace(b"ababa", b"${oc.env:KEY}")
