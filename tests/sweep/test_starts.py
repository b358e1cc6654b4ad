"""`init_from=SWEEP` in a sweep."""

import shlex
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
TINY = ["data=breast_cancer", "trainer.epochs=1", "hooks.summary=null", "hooks.worst=null"]


def started_from(project, sweep):
    """For each trial, the folder whose weights it really read."""
    records = (project.read_json(f"{trial['dir']}/run.json") for trial in sweep["trials"])
    files = (record.get("initial_weights", {}).get("file") for record in records)
    return [file and "/".join(Path(file).parts[-4:-2]) for file in files]


def test_each_seed_starts_from_its_own_trial_of_the_best_setting(project):
    words = [*TINY, "sweep.seeds=2", "--json"]
    pre = project.run("sweep", *words, "optimizer.lr=1e-6,0.01", "sweep.dir=pre").json
    assert pre["best"]["setting"] == 1
    fine = project.run("sweep", *words, "init_from=null,pre", "sweep.dir=fine").json
    assert started_from(project, fine) == [None, None, "pre/002", "pre/003"]

    project.run(*shlex.split(fine["best"]["command"])[1:], "run.dir=again")
    assert project.weights("again") == project.weights(fine["best"]["dir"])
    compared = project.run("compare", "fine", "--baseline", "null", "--json").json
    assert [len(group["runs"]) for group in compared["groups"]] == [2, 2]
    assert compared["group_by"] == ["init_from"] and not compared["warnings"]

    stopped = project.run("resume", "fine", "sweep.seeds=3", code=2).err
    assert "seed 2" in stopped and "runner resume pre sweep.seeds=3" in stopped
    assert len(project.read_json("fine/sweep.json")["trials"]) == 4

    # Another setting wins the first sweep. The later trials must still compare with the earlier.
    pre = project.run("resume", "pre", "sweep.seeds=3", "optimizer.lr=0.03", "--json").json
    assert pre["best"]["setting"] == 2
    fine = project.run("resume", "fine", "sweep.seeds=3", "--json").json
    assert started_from(project, fine)[4:] == [None, "pre/005"]

    shutil.copy("pre/000/weights/best.safetensors", "pre/003/weights/best.safetensors")
    again = [*TINY, "sweep.seeds=3", "init_from=null,pre", "sweep.dir=fine"]
    assert "pre/003 has other content" in project.run("sweep", *again, code=2).err


def test_a_fold_starts_from_the_same_fold(project):
    project.run("sweep", *TINY, "sweep.folds=2", "sweep.dir=cv")
    fine = project.run("sweep", *TINY, "sweep.folds=2", "init_from=cv", "--json").json
    assert started_from(project, fine) == ["cv/000", "cv/001"]
    rows = [project.read_json(f"{each['dir']}/run.json")["data"]["rows"] for each in fine["trials"]]
    assert [each["val"] for each in rows] == [285, 284]

    for folds in (1, 3):
        words = [f"sweep.folds={folds}", "init_from=cv", "sweep.dir=other"]
        assert "that one has 2" in project.run("sweep", *TINY, *words, code=2).err
        assert not Path("other").exists()


def test_seeds_that_were_swept_as_settings_are_matched_too(project):
    project.run("sweep", *TINY, "seed=5,7", "sweep.dir=pre")
    fine = project.run("sweep", *TINY, "seed=7,5", "init_from=last", "--json").json
    assert started_from(project, fine) == ["pre/001", "pre/000"]
    search = ["sweep.sampler=random", "sweep.trials=1", "optimizer.lr=0.1,0.2", "sweep.seeds=3"]
    stopped = project.run("sweep", *TINY, *search, "seed=5", "init_from=pre", code=2)
    assert "with seed 6" in stopped.err and "the seeds that it has: 5, 7" in stopped.err
    same_rows = project.run("sweep", *TINY, "seed=5", "sweep.folds=2", "init_from=pre", code=2)
    assert "that one has 1" in same_rows.err
