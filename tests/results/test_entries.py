import json

import pytest

from runner.common.status import Status
from runner.results.compare import differing_settings
from runner.results.curves import read_curves
from runner.results.entries import read_entries
from runner.store.migrations import DEFAULTS

RECORD = {"id": "ab", "name": "n", "created": "2025-01-01T00:00:00", "overrides": ["seed=1"]}
RECORD |= {"resumes": [], "choices": {"model": "mlp"}, "references": [], "directions": {}}
RESULT = {"status": "finished", "steps": 3, "epochs": 1, "metrics": {"val/loss": 1.5}}
RESULT |= {"best": {"step": 3, "metric": "val/loss", "value": 1.5}, "error": None}


def read(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps({"format": 1} | content))
    (folder / "config.yaml").write_text("seed: 1\n")
    return read_entries([folder])[0]


@pytest.mark.parametrize("junk", [None, "x", 1e400, [[1], {"key": 1}], {"value": {}}])
def test_a_value_of_the_wrong_type_costs_only_itself(tmp_path, junk):
    for key in RECORD:
        run = read(tmp_path, run=RECORD | {key: junk}, result=RESULT)
        assert run.result == RESULT | {"dir": str(tmp_path)}
        assert run.direction("val/loss") == "min"
        assert differing_settings([run]) == [{}]
    for key in RESULT:
        run = read(tmp_path, run=RECORD, result=RESULT | {key: junk})
        assert run.status is (Status.DAMAGED if key == "status" else Status.FINISHED)
        assert bool(run.notes) == (key == "status")
        assert (run.name, run.settings) == ("n", {"seed": 1})


@pytest.mark.parametrize(("edition", "hidden"), [(1, True), (DEFAULTS, False)])
def test_a_key_that_a_release_added_differs_only_if_it_was_set(tmp_path, edition, hidden):
    old = read(tmp_path, run=RECORD | {"defaults": edition}, result=RESULT)
    new = read(tmp_path, run=RECORD | {"defaults": DEFAULTS}, result=RESULT)
    added, chosen = {"trainer.cache_frozen": "auto", "model.dropout": 0.0}, {"loader.inputs": 2}
    new.settings |= added | chosen
    assert differing_settings([old, new]) == [{}, chosen if hidden else added | chosen]


def test_a_live_runs_best_is_never_its_starting_weights(tmp_path):
    run = read(tmp_path, run=RECORD, result=RESULT)
    run.status = Status.RUNNING
    rows = ({"step": step, "epoch": 0, "val/loss": loss} for step, loss in enumerate([1, 3, 2]))
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    read_curves(run, update_run=True)
    assert run.best == {"step": 2, "metric": "val/loss", "value": 2}


def test_a_sweep_without_a_process_is_interrupted(tmp_path):
    trials = [{"status": "failed", "params": {"a": 1}}, {"status": "pending", "params": {"b": 1}}]
    sweep = read(tmp_path, sweep={"status": "running", "trials": trials})
    assert sweep.status is Status.INTERRUPTED
    assert (sweep.trials_done, sweep.trial_count, sweep.swept_keys) == (1, 2, ["a", "b"])
    assert sweep.current_record() is None
    assert "parts of it are missing" in sweep.notes[0]
