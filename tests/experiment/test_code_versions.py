"""Edited code: it is noticed, every version is kept, and the stored one can be run."""

import hashlib
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import runner
from runner.errors import RunnerWarning, UserError

NET = """
from torch import nn
from parts import activations

class Net(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.a, self.b = nn.Linear(features, 8), nn.Linear(8, outputs)

    def forward(self, x):
        return self.b(activations.act(self.a(x.flatten(1))))
"""
LATE = """
import runner

class Late(runner.Hook):
    def on_step_end(self, trainer):
        if trainer.counter.step % 4 == 3:
            import late
"""
WORDS = ["data=breast_cancer", "model._target_=net.Net", "trainer.steps=4", "hooks.summary=null"]


def forget():
    """As a new process would."""
    for name in ("net", "parts", "parts.activations", "hook", "late"):
        sys.modules.pop(name, None)


@pytest.fixture
def trained(project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    project.write("net.py", NET)
    project.write("parts/activations.py", "def act(x): return x.relu()\n")
    yield lambda *more, to="a": runner.train([*WORDS, *more, f"run.dir={to}"], quiet=True)
    forget()


def edit(project):
    project.write("parts/activations.py", "def act(x): return x.sigmoid()\n")
    forget()


def test_a_resume_with_edited_code_keeps_both_versions(project, trained, capsys):
    trained()
    edit(project)
    with pytest.raises(UserError, match=r"(?s)code has changed.*=6 --stored-code.*=6 --new-code"):
        runner.resume("a", ["trainer.steps=6"])
    assert project.read_json("a/run.json")["resumes"] == []
    runner.resume("a", ["trainer.steps=6"], new_code=True)
    assert "parts/activations.py differs" in capsys.readouterr().out
    runner.resume("a", ["trainer.steps=8"])
    assert "differs" not in capsys.readouterr().out
    versions = project.read_json("a/run.json")["code"]
    assert [(each["step"], each["folder"]) for each in versions] == [(0, "code"), (4, "code-2")]
    for version, word in zip(versions, (b"relu", b"sigmoid"), strict=True):
        stored = Path("a", version["folder"], "parts/activations.py").read_bytes()
        assert word in stored
        assert version["files"]["parts/activations.py"] == hashlib.sha256(stored).hexdigest()
    again = runner.rerun("a", quiet=True)["rerun"]
    assert not again["same_weights"] and "2 versions of the code" in again["doubts"][-1]


def test_stored_code_gives_the_bits_of_the_unedited_run(project, trained):
    first, _ = trained(), trained("trainer.steps=6", to="whole")
    edit(project)
    new = runner.evaluate("a", quiet=True, new_code=True)
    assert new.metrics["val/loss"] != first.metrics["val/loss"]
    assert runner.evaluate("a", quiet=True, stored_code=False).metrics == new.metrics
    with warnings.catch_warnings(action="error", category=RunnerWarning):
        again = runner.evaluate("a", quiet=True)
    assert again.metrics["val/loss"] == first.metrics["val/loss"]
    runner.resume("a", ["trainer.steps=6"], quiet=True, stored_code=True)
    assert project.weights("a") == project.weights("whole")
    assert len(project.read_json("a/run.json")["code"]) == 1
    assert "sigmoid" in sys.modules["parts.activations"].act.__code__.co_names


def test_a_failed_run_goes_on_with_the_mended_code(project, trained):
    hook = LATE.replace("import late", "assert MENDED").replace("% 4 == 3", "== 3")
    project.write("hook.py", f"MENDED = False\n{hook}")
    saving = ["hooks.checkpoint.unit=step", "hooks.checkpoint.every=2"]
    with pytest.raises(AssertionError):
        trained("hooks.late._target_=hook.Late", *saving)
    project.write("hook.py", f"MENDED = True\n{hook}")
    forget()
    assert runner.resume("a", quiet=True).steps == 4
    assert [each["step"] for each in project.read_json("a/run.json")["code"]] == [0, 2]


def test_the_same_command_asks_which_code_unless_it_is_requeued(
    project, own, interrupt, monkeypatch
):
    words = [*own, "trainer.epochs=2", "run.dir=a"]
    runner.train([*words, "run.dir=whole"], quiet=True)
    interrupt(words, 3)
    project.write("own.py", Path("own.py").read_text() + "\nNet.forward = None\n")
    del sys.modules["own"]
    for folder in ("a", "whole"):
        with pytest.raises(UserError, match="code has changed"):
            runner.train([*words, f"run.dir={folder}"], quiet=True)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    runner.train(words, quiet=True)
    assert project.weights("a") == project.weights("whole")


def test_a_late_import_is_stored_and_compared(project, trained, capsys):
    project.write("hook.py", LATE)
    project.write("late.py", "A = 1\n")
    trained("hooks.late._target_=hook.Late")
    project.write("late.py", "A = 22\n")
    forget()
    runner.resume("a", ["trainer.steps=8"], new_code=True)
    assert "late.py differs" in capsys.readouterr().out
    kept = [Path("a", folder, "late.py").read_text() for folder in ("code", "code-2")]
    assert kept == ["A = 1\n", "A = 22\n"]


def test_the_copy_is_what_was_imported_not_what_the_file_became(project, trained):
    trained(to="first")
    project.write("parts/activations.py", "never imported")
    trained()
    assert "relu" in Path("a/code/parts/activations.py").read_text()


def test_code_in_a_source_folder_is_stored(project, trained):
    Path("src").mkdir()
    shutil.move("parts", "src")
    sys.path.append(str(project.path / "src"))
    trained()
    shutil.rmtree("src")
    forget()
    assert runner.rerun("a", quiet=True)["rerun"]["same_weights"]


def test_a_damaged_copy_is_not_run(project, trained):
    trained()
    project.write("a/code/net.py", NET[:50])
    with pytest.raises(UserError, match=r"net\.py is damaged"):
        runner.rerun("a", quiet=True)


def test_two_runs_load_with_their_own_code(project, trained):
    import torch

    trained()
    edit(project)
    trained(to="b")
    old = runner.load("a").model
    new, x = runner.load("b").model, torch.randn(3, 30)
    assert torch.equal(old(x), old.b(old.a(x).relu()))
    assert torch.equal(new(x), new.b(new.a(x).sigmoid()))


def test_a_stored_module_may_register_its_resolver_again(project, trained):
    register = (
        "from omegaconf import OmegaConf\nOmegaConf.register_new_resolver('rate', lambda: {})\n"
    )
    project.write("net.py", register.format(0.01) + NET)
    try:
        trained("imports=[net]", "optimizer.lr=${rate:}")
        edit(project)
        for _ in range(2):
            assert runner.rerun("a", quiet=True)["rerun"]["same_weights"]
    finally:
        OmegaConf.clear_resolver("rate")


@pytest.mark.slow
def test_a_notebook_that_imports_and_edits_before_its_first_run(project, trained):
    cells = f"""
import runner, net
open("parts/activations.py", "w").write("never imported")
runner.train({[*WORDS, "run.dir=a"]}, quiet=True)
"""
    subprocess.run([sys.executable, "-c", cells], check=True)
    assert "relu" in Path("a/code/parts/activations.py").read_text()
