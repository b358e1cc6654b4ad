"""`breakpoint()` and `--pdb`, on a real terminal."""

import os
import pty
import re

import pytest

OWN = """
import runner, torch
class Stop(runner.Hook):
    def on_step_end(self, trainer):
        marker = trainer.counter.step * 111
        if marker == 222:
            breakpoint()
            marker += 0
        if marker == 444:
            torch.nn.functional.linear(torch.ones(2), torch.ones(3))
"""
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


@pytest.mark.slow
def test_the_bar_pauses_at_a_breakpoint_and_a_failure_opens_the_users_frame(project):
    project.write("own.py", OWN)
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    words = ["train", "+hooks.stop._target_=own.Stop", "run.dir=run", "--pdb"]
    process = project.start(*words, **streams, env=project.env | {"TERM": "xterm"})
    os.close(theirs)

    def answer(command):
        os.write(ours, command)
        text = b""
        while b"(Pdb) " not in text:
            text += os.read(ours, 65536)
        return text.decode()

    stopped = answer(b"")
    assert stopped.rindex(SHOW_CURSOR) > stopped.rindex(HIDE_CURSOR) and "on_step_end()" in stopped
    assert "222" in answer(b"p marker\n")
    failed = answer(b"continue\n")
    assert HIDE_CURSOR in failed and re.search(r"(?s)RuntimeError.*own.py\(10\)", failed)
    assert "444" in answer(b"p marker\n")
    os.write(ours, b"quit\n")
    assert process.wait() == 1 and project.read_json("run/result.json")["status"] == "failed"


@pytest.mark.slow
def test_pdb_says_where_it_cannot_open(project):
    assert "runner train --pdb" in project.run("sweep", "seed=1,2", "--pdb", code=2).err
    assert "nothing to open" in project.run("eval", "nowhere", "--pdb", code=2).out
