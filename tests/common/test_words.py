"""What a message offers to paste reaches the command as it was meant."""

import subprocess
from pathlib import Path

from runner.cli.command import take_run
from runner.common.words import argument, override
from runner.config import compose

NAMES = ["my run", "a,b", "a=b", "a[1]", "it's", 'a "b"', "007", "null", "é (2)", "a\\", 'a\\"']
NAMES += ["$HOME", "${x}", "`id`", "-x", "~x", "*", "{a}", "a\nb"]


def through_a_shell(words):
    said = subprocess.run(["sh", "-c", f"printf '%s\\0' {' '.join(words)}"], capture_output=True)
    return said.stdout.decode().split("\0")[:-1]


def test_an_override_gives_its_value():
    words = through_a_shell(override("run.note", name) for name in NAMES)
    assert [compose([word]).settings.run.note for word in words] == NAMES


def test_an_argument_names_its_folder(project):
    for name, word in zip(NAMES, through_a_shell(map(argument, NAMES)), strict=True):
        Path(name).mkdir(exist_ok=True)
        assert Path(take_run([word])[0]) == Path(name)
