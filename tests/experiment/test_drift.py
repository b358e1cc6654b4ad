"""What may differ when a run is opened again: the environment, and its own files."""

import json
import shutil
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.config import compose
from runner.display.output import Output
from runner.errors import ConfigError, RunnerError, UserError
from runner.experiment import lifecycle
from runner.experiment.provenance import changes

QUICK = ["data=breast_cancer", "trainer.steps=3", "hooks.summary=null"]
DOUBTER = """
import runner
from runner.experiment.provenance import changes
from runner.common import findings

class Doubter(runner.Hook):
    def on_step_end(self, trainer):
        if trainer.counter.step == 2:
            findings.fail("doubt", "Something is amiss.")
"""


def train(*words):
    return runner.train([*QUICK, "run.dir=a", *words], quiet=True)


def from_environment(name):
    return f"'${{oc.decode:${{oc.env:{name}}}}}'"


def replace_in(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def test_a_changed_variable_is_checked_as_an_override_is(project, monkeypatch):
    words = [f"+drop={from_environment('DROP')}", "model.dropout=${drop}"]
    words.append(f"optimizer.lr={from_environment('RATE')}")
    monkeypatch.setenv("DROP", "0.12345")
    monkeypatch.setenv("RATE", "0.01")
    train(*words)
    monkeypatch.setenv("DROP", "0.5")
    with pytest.raises(ConfigError, match=r"(?s)can't change.*model\.dropout"):
        runner.resume("a", ["trainer.steps=5"])
    with pytest.raises(ConfigError, match=r"(?s)another config.*model\.dropout"):
        train(*words)
    with pytest.raises(UserError, match=r"other values than in training: model\.dropout"):
        runner.evaluate("a", quiet=True)
    runner.evaluate("a", ["allow=[changed_environment]"], quiet=True)
    monkeypatch.setenv("DROP", "0.12345")
    monkeypatch.setenv("RATE", "0.02")
    runner.resume("a", ["trainer.steps=5"], quiet=True)
    assert "optimizer.lr" in project.read_json("a/run.json")["resumes"][-1]["changed"]
    assert not any(b"0.12345" in file.read_bytes() for file in Path("a").glob("*.*"))


def test_the_run_folder_alone_cannot_test_a_guess(project, monkeypatch, capsys):
    monkeypatch.setenv("DROP", "0.1")
    train(f"model.dropout={from_environment('DROP')}")
    monkeypatch.setenv("RUNNER_CACHE", str(project.path / "of-someone-else"))
    said = []
    warnings.simplefilter("always")
    for guess in ("0.1", "0.2"):
        monkeypatch.setenv("DROP", guess)
        runner.resume("a")
        said.append(capsys.readouterr())
    assert said[0] == said[1] and "The environment gives model.dropout" in said[0].err


@pytest.mark.parametrize("name", ["${oc.env:TOKEN}", "x-${alias}", "${oc.select:own.token}"])
def test_a_secret_is_not_in_the_name(project, monkeypatch, name):
    monkeypatch.setenv("TOKEN", "hunter2")
    words = ["+own.token=${oc.env:TOKEN}", "+alias=${own.token}", f"run.name='{name}'"]
    folder = Path(runner.train([*QUICK, *words], quiet=True).dir)
    assert "hunter2" not in folder.name
    assert not any(b"hunter2" in file.read_bytes() for file in folder.glob("*.*"))


def test_an_edit_of_the_config_is_checked_as_an_override_is(project):
    train()
    replace_in("a/config.yaml", "  steps: 3", "  steps: 5")
    runner.evaluate("a", quiet=True)  # The budget has no bearing on its answers.
    assert runner.resume("a", quiet=True).steps == 5
    changed = project.read_json("a/run.json")["resumes"][-1]["changed"]
    assert changed == {"trainer.steps": {"from": 3, "to": 5}}
    replace_in("a/config.yaml", "shuffle: true", "shuffle: false")
    with pytest.raises(ConfigError, match=r"loader\.shuffle"):
        runner.resume("a")


def test_an_edited_file_does_not_change_the_answers(project):
    loss = train().metrics["val/loss"]
    replace_in("a/config.yaml", "dropout: 0.0", "dropout: 0.5")
    with pytest.raises(UserError, match=r"(?s)model\.dropout=0\.0.*edited_config"):
        runner.evaluate("a", quiet=True)
    assert runner.evaluate("a", ["model.dropout=0.0"], quiet=True).metrics["val/loss"] == loss
    replace_in("a/config.yaml", "dropout: 0.5", "dropout: 0.0")

    stored = project.read_json("a/preprocessing.json")
    project.write("a/preprocessing.json", json.dumps(stored | {"classes": stored["classes"][::-1]}))
    with pytest.raises(UserError, match=r"with runner\.allow\('edited_preprocessing'\)"):
        runner.load("a")
    with runner.allow("edited_preprocessing"):
        rows = runner.load("a").predict(np.ones((1, 30)))
    assert runner.load("a", ["allow=[edited_preprocessing]"]).predict(np.ones((1, 30))) == rows
    with pytest.raises(UserError, match="was edited"):
        runner.load("a")


@pytest.mark.needs("tables")
def test_the_same_command_refuses_a_result_from_other_inputs(project):
    table = "x,y\n" + "".join(f"{n * 7 % 40}.5,{'ab'[n % 2]}\n" for n in range(40))
    project.write("t.csv", table)
    words = ["data=table", "data.path=t.csv", "data.target=y", "model=mlp"]
    train(*words, "run.dir=base")
    first = train(*words, "init_from=base")
    assert train(*words, "init_from=base") == first
    before = project.weights("a")
    project.write("t.csv", table.replace("7.5", "7.25"))
    with pytest.raises(UserError, match="The data has changed since a was trained"):
        train(*words, "init_from=base")
    project.write("t.csv", table)
    shutil.rmtree("base")
    train(*words, "run.dir=base", "seed=1")
    with pytest.raises(UserError, match="weights of init_from"):
        train(*words, "init_from=base")
    assert project.weights("a") == before


def test_a_run_that_a_check_stopped_goes_on_when_it_is_allowed(project):
    project.write("doubter.py", DOUBTER)
    saving = ["hooks.checkpoint.unit=step", "hooks.checkpoint.every=1"]
    with pytest.raises(UserError, match=r"allow=\[doubt\]"):
        train("hooks.doubter._target_=doubter.Doubter", *saving)
    assert runner.resume("a", ["allow=[doubt]"], quiet=True).steps == 3
    assert project.read_json("a/run.json")["resumes"][0]["step"] > 0


def test_tags_and_the_note_are_no_part_of_the_work(project):
    train("run.tags=[one]")
    before = Path("a/result.json").read_bytes()
    runner.resume("a", ["run.note=hello"], quiet=True)
    train("run.tags=[two]")
    stored = runner.load("a").config.run
    assert (stored.tags, stored.note) == (["two"], "hello")
    assert Path("a/result.json").read_bytes() == before


@pytest.mark.needs("tables")
def test_a_folder_name_is_not_interpolated(project, monkeypatch):
    rows = "".join(f"{n}.5,{'ab'[n % 2]}\n" for n in range(40))
    monkeypatch.chdir(project.write("w${x}/t.csv", f"x,y\n{rows}").parent)
    train("data=table", "data.path=t.csv", "data.target=y", r"run.dir='r\${y}'")
    monkeypatch.chdir(project.path)
    assert runner.rerun("w${x}/r${y}", quiet=True)["rerun"]["same_weights"]
    assert runner.resume("w${x}/r${y}", ["trainer.steps=5"], quiet=True).steps == 5


def test_the_closing_table_has_the_best_weights_metrics(project, capsys):
    result = runner.train([*QUICK, "run.dir=a", "trainer.steps=45", "monitor.mode=max"])
    table = capsys.readouterr().out.rpartition("Result")[2].splitlines()
    shown = dict(map(str.strip, line.split("│")[1:3]) for line in table if "│" in line)
    assert result.best["step"] < result.steps
    best = runner.evaluate("a", quiet=True).metrics["val/accuracy"]
    assert float(shown["val/accuracy"]) == pytest.approx(best, abs=1e-4)
    last = result.metrics["val/accuracy"]
    assert float(shown["last val/accuracy"]) == pytest.approx(last, abs=1e-4) != best


def test_the_closing_table_gives_the_last_evaluation_once_if_it_is_the_best(project, capsys):
    words = ["trainer.steps=9", "hooks.evaluate.unit=step", "hooks.evaluate.every=4"]

    class Interrupt(runner.Hook):
        def on_step_end(self, trainer):
            if trainer.counter.step == 5:
                signal.raise_signal(signal.SIGTERM)

    result = lifecycle.train(compose([*QUICK, *words]), Output(), {"stop": Interrupt()})
    table = capsys.readouterr().out.rpartition("Result")[2]
    assert (result.best["step"], result.steps) == (4, 5)
    assert table.count("val/accuracy") == 1


def damages(file):
    whole = file.read_bytes()
    yield from (b"", whole[: len(whole) // 2], whole[:-30], b"[1]", b'{"format": 1}')
    if file.suffix == ".json":
        content = json.loads(whole)
        for key in {"resumes", "data", "workdir", "inputs", "classes", "metrics"} & content.keys():
            yield json.dumps(content | {key: 7}).encode()
    if file.suffix == ".npz":
        np.savez("other.npz", train=np.arange(3))
        yield Path("other.npz").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["run.json", "config.yaml", "preprocessing.json", "splits.npz", "result.json"]
)
def test_a_damaged_file_is_named(project, own, name, capsys, recwarn):
    runner.train([*own, "trainer.epochs=1", "hooks.summary=null", "run.dir=whole"], quiet=True)
    warnings.simplefilter("always")
    np.save("x.npy", np.zeros((2, 6), "float32"))
    commands = [
        lambda: runner.evaluate("a"),
        lambda: runner.predict("a", "x.npy", "out.csv"),
        lambda: runner.rerun("a"),
        lambda: runner.resume("a", ["trainer.epochs=2"]),
    ]
    for content in damages(Path("whole", name)):
        shutil.rmtree("a", ignore_errors=True)
        shutil.copytree("whole", "a")
        Path("a", name).write_bytes(content)
        for command in commands:
            recwarn.clear()
            try:
                command()
                said = capsys.readouterr().err + "".join(str(each.message) for each in recwarn)
            except RunnerError as error:
                said = str(error)
            assert f"a/{name}" in said, content


def test_a_resume_and_a_sweep_agree_on_what_is_a_location():
    for key in ("data.path", "data.val_path", "data.files", "data.paths[0]"):
        assert changes.is_location(key) and not changes.affects_result(key), key
    for key in ("data.max_files", "data.profile", "model.path"):
        assert not changes.is_location(key) and changes.affects_result(key), key
