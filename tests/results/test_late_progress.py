import json
import shlex

import pytest

import runner
from runner.common.status import Status
from runner.results.metrics import late_progress
from runner.store.records import Result


@pytest.mark.parametrize(
    ("curve", "choose", "status", "wanted"),
    [
        ([9, 7, 5, 4], min, Status.FINISHED, (30, 5, 4)),
        ([0.2, 0.5, 0.4, 0.7], max, Status.FINISHED, (20, 0.5, 0.7)),
        ([9, 7, 5, 4.99], min, Status.FINISHED, None),
        ([9, 7, 5, 6], min, Status.FINISHED, None),
        ([9, 4], min, Status.FINISHED, None),
        ([9, 7, 5, 4], min, Status.INTERRUPTED, None),
    ],
)
def test_only_a_clear_gain_at_the_end_counts(tmp_path, curve, choose, status, wanted):
    rows = [{"step": 10 * n, "val/x": value} for n, value in enumerate(curve, 1)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    best = choose(rows, key=lambda row: row["val/x"])
    result = Result.empty(str(tmp_path), status)
    result.steps = rows[-1]["step"]
    result.best = {"metric": "val/x", "value": best["val/x"], "step": best["step"]}
    assert late_progress(result) == (wanted and ("val/x", *wanted))


@pytest.mark.slow
def test_the_notice_gives_a_command_that_trains_on(project, capsys):
    runner.train(["run.dir=run", "trainer.epochs=3", "hooks.summary=null"])
    said = " ".join("".join(capsys.readouterr()).split())
    assert "Still improving: val/loss went from" in said
    run, *words = shlex.split(said.partition("To train longer: runner resume ")[2])
    assert runner.resume(run, words, quiet=True).epochs == 6
