import json
import shutil

import pytest

from runner.common.files.locks import FolderLock
from runner.errors import UserError
from runner.results.find import find_folder
from runner.store.places import remember

pytestmark = pytest.mark.slow  # The runs that these read take a while to train.


def names(project, *words):
    return [row["name"] for row in project.run("ls", "--json", *words).json]


def test_lists_newest_first_with_what_differs(project, runs):
    rows = project.run("ls", "--json").json
    assert [(row["kind"], row["status"]) for row in rows] == [
        ("sweep", "finished"),
        *[("run", "finished")] * 3,
    ]
    assert [row["name"] for row in rows[1:]] == ["deep", "fast", "slow"]
    fast = rows[2]
    assert fast["best"] == project.read_json(runs["fast"] / "result.json")["best"]
    assert (fast["settings"]["optimizer.lr"], fast["settings"]["model"]) == (0.01, "mlp")
    assert not {"seed", "run.name", "model._target_", "data.split.test"} & set(fast["settings"])
    head, *lines = project.run("ls", "model=mlp").out.splitlines()
    assert head.split()[-3:] == ["evaluators", "split.test", "optimizer.lr"]
    assert lines[0].split()[-2:] == ["0", "0.01"]
    assert f"{fast['best']['value']:.4f}" in lines[0]


def test_filters_and_sorts(project, runs):
    assert names(project, "optimizer.lr>=1e-2") == ["fast"]
    assert names(project, "name=s*,f*", "--sort", "val/accuracy") == ["fast", "slow"]
    assert names(project, "model!=deep", "kind=run", "-s", "best", "-r", "-n", "1") == ["slow"]
    trials = project.run("ls", "runs/grid", "--json", "--sort", "optimizer.lr").json
    assert [row["settings"] for row in trials] == [{"optimizer.lr": x} for x in (1e-4, 1e-3, 1e-2)]
    assert "Did you mean 'optimizer.lr'" in project.run("ls", "lr=1", code=2).err
    assert "Did you mean 'failed'" in project.run("ls", "--status", "faild", code=2).err


def test_running_is_told_from_interrupted_by_the_lock(project, runs, edit):
    for name in ("fast", "slow"):
        edit(runs[name] / "result.json", status="interrupted")
    lock = FolderLock(runs["fast"])
    assert lock.acquire()
    rows = project.run("ls", "--json", "--status", "running,interrupted").json
    lock.release()
    assert {row["name"]: row["status"] for row in rows} == {
        "fast": "running",
        "slow": "interrupted",
    }


def test_damaged_runs_get_a_note_and_hide_no_other(project, runs, edit):
    (runs["slow"] / "result.json").write_text('{"format": 1, "sta')
    (runs["deep"] / "config.yaml").write_bytes(b"a: [\0")
    edit(runs["grid"] / "sweep.json", trials=3, best="x", created=[])
    project.write("runs/half/result.json", "[]")
    project.write("runs/half/.runner.lock", "")
    project.write("runs/newer/run.json", '{"format": 2}')
    done = project.run("ls", "--json")
    statuses = {row["name"]: row["status"] for row in done.json}
    assert [statuses[n] for n in ("fast", "deep", "slow", "half", "newer")] == [
        *["finished"] * 2,
        *["damaged"] * 3,
    ]
    for words in ("result.json is damaged", "config.yaml is damaged", "from a newer runner"):
        assert words in done.err
    assert len(project.run("ls").out.splitlines()) == 1 + 6


def test_a_run_is_found_by_path_name_id_or_last(project, runs, edit):
    identifier = project.read_json(runs["fast"] / "run.json")["id"]
    for name in (str(runs["fast"]), runs["fast"].name, "fast", identifier, identifier[:6]):
        assert find_folder(name).samefile(runs["fast"])
    assert find_folder("last").samefile(runs["grid"])
    trial = project.read_json("runs/grid/001/run.json")["id"]
    assert find_folder(trial).samefile(find_folder("grid/001"))
    edit(runs["slow"] / "run.json", resumes=[{"time": "2999-01-01T00:00:00+00:00"}])
    assert find_folder("last").samefile(runs["slow"])


def test_a_name_that_is_wrong_or_ambiguous_says_what_to_type(project, runs, edit):
    with pytest.raises(UserError, match="Did you mean 'fast'"):
        find_folder("fats")
    with pytest.raises(UserError, match="`runner ls runs` lists them"):
        find_folder("runs")
    edit(runs["slow"] / "run.json", name="fast", id="abcdef01")
    edit(runs["fast"] / "run.json", id="abcdef02")
    for name in ("fast", "abcdef"):
        with pytest.raises(UserError, match=r"fits 2 runs.*\n  abcdef02 .*\n  abcdef01 "):
            find_folder(name)


def test_a_run_elsewhere_is_the_last_one(project, runs, edit, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere") / "deep" / "down"
    shutil.move(runs["slow"], elsewhere)
    edit(elsewhere / "run.json", created="2999-01-01T00:00:00+00:00")
    assert names(project, elsewhere.parents[1]) == ["slow"]
    remember(elsewhere)
    assert find_folder("last") == elsewhere
    shutil.rmtree(elsewhere)
    assert find_folder("last").samefile(runs["grid"])


def test_training_notes_a_folder_outside_runs(project):
    import runner

    runner.train(["run.dir=out/a/b", "trainer.steps=1"])
    assert str(find_folder("last")) == "out/a/b"
    assert not (project.path / "runs").exists()
    directions = json.loads((project.path / "out/a/b/run.json").read_text())["directions"]
    assert (directions["val/accuracy"], directions["val/error"]) == ("max", "min")


def test_a_class_of_ones_own_is_its_groups_value(project, runs, edit):
    def use_own(name, target):
        record, config = project.read_json(runs[name] / "run.json"), runs[name] / "config.yaml"
        del record["choices"]["model"]
        overrides = [*record["overrides"], f"model._target_={target}"]
        edit(runs[name] / "run.json", choices=record["choices"], overrides=overrides)
        config.write_text(config.read_text().replace("runner.models.mlp.MLP", target))

    use_own("fast", "net.Net")
    settings = project.run("compare", "slow", "fast", "--json").json["settings"]
    assert settings["model"] == ["mlp", "net.Net"]
    assert settings["model._target_"] == ["runner.models.mlp.MLP", "net.Net"]
    assert names(project, "model=*.Net") == ["fast"]
    use_own("slow", "old.Net")
    grouped = project.run("compare", "slow", "fast", "--group-by", "model", "--json").json
    assert [group["settings"]["model"] for group in grouped["groups"]] == ["old.Net", "net.Net"]
    assert grouped["settings"]["model._target_"] == ["old.Net", "net.Net"]
