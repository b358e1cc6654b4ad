import json

import pytest

from runner.common.status import Status
from runner.results.compare import differing_settings
from runner.results.entries import read_entries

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


def test_a_sweep_without_a_process_is_interrupted(tmp_path):
    trials = [{"status": "failed", "params": {"a": 1}}, {"status": "pending", "params": {"b": 1}}]
    sweep = read(tmp_path, sweep={"status": "running", "trials": trials})
    assert sweep.status is Status.INTERRUPTED
    assert (sweep.trials_done, sweep.trial_count, sweep.swept_keys) == (1, 2, ["a", "b"])
    assert sweep.current_record() is None
    assert "parts of it are missing" in sweep.notes[0]
