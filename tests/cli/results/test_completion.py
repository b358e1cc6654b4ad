import re
import shutil
import subprocess
import sys

import pytest

# What bash does at a Tab: it splits the line, also at `=`, and calls the script's function.
TAB = """
eval "$(_RUNNER_COMPLETE=source_bash runner)"
COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
_runner_completion runner
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.fixture
def offers(project):
    if shutil.which("bash") is None:
        pytest.skip("no bash on PATH")
    project.write("trap/torch.py", "open('torch was imported', 'w')")
    program = project.write("bin/runner", f'#!/bin/sh\nexec "{sys.executable}" -m runner "$@"\n')
    program.chmod(0o755)
    env = project.env | {"PATH": f"{program.parent}:{project.env['PATH']}", "PYTHONPATH": "trap"}

    def press_tab(line):
        words = re.findall(r"=|[^= ]+", line) + [""] * line.endswith(" ")
        command = ["bash", "--norc", "-c", TAB, "bash", *words]
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout.split()

    yield press_tab
    assert not (project.path / "torch was imported").exists()


@pytest.mark.slow
@pytest.mark.needs("vision")
def test_groups_options_keys_and_values(project, offers):
    project.write("conf/model/crab.yaml", "_target_: torch.Crab\nlegs: 8\n")
    assert offers("runner train mod") == ["model.", "model="]
    assert offers("runner train seed=1 model=cr") == ["crab", "crnn"]
    assert offers("runner sweep model=crab model.") == ["model.legs=", "model.legs=8"]
    assert offers("runner train trainer.precision=") == ["fp32", "bf16", "fp16"]
    assert offers("runner train loggers=[csv,w") == ["[csv,wandb", "[csv,wandb,"]


@pytest.mark.slow
def test_runs_and_their_keys(project, runs, offers, edit):
    edit(runs["slow"] / "run.json", name="fa$(date)")
    assert [name for name in offers("runner show ") if name[0] in "fl"] == ["last", "fast"]
    assert offers("runner resume fast optimizer.lr=") == ["0.01"]


def test_zsh_gets_whole_words(project):
    project.env |= {
        "_RUNNER_COMPLETE": "complete_zsh",
        "_TYPER_COMPLETE_ARGS": "runner train model=ml",
    }
    assert '"model=mlp"' in project.run().out
