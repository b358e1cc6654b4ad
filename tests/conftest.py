import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "runner"]

# Under nohup, the commands that tests start would ignore SIGHUP too. A handler isn't inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RUNNER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Project:
    """An empty working folder, in which the real command runs as a real process."""

    def __init__(self, path):
        self.path = path
        self.env = os.environ | {"OMP_NUM_THREADS": "1"}
        self.env.pop("COLUMNS", None)
        self._started = []

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def start(self, *words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = pipes | {"cwd": self.path, "env": self.env} | options
        self._started.append(subprocess.Popen([*COMMAND, *map(str, words)], **options))
        return self._started[-1]

    def run(self, *words, code=0, **options):
        """Runs to the end, and checks the exit code unless `code` is None."""
        process = self.start(*words, **options)
        out, err = process.communicate(timeout=300)
        assert code in (None, process.returncode), f"exit {process.returncode}\n{out}\n{err}"
        return Finished(process.returncode, out, err)

    def wait_for(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.01)

    def read_json(self, name):
        return json.loads((self.path / name).read_text())

    def rows(self, run):
        lines = (self.path / run / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def weights(self, run, which="last"):
        """Each tensor's bytes, so that `==` compares bits."""
        from safetensors.numpy import load_file

        tensors = load_file(self.path / run / "weights" / f"{which}.safetensors")
        return {name: tensor.tobytes() for name, tensor in tensors.items()}

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Also the test's own working folder, for `runner.train` in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    made = Project(tmp_path)
    yield made
    made.close()
    for name, module in list(sys.modules.items()):
        if Path(vars(module).get("__file__") or "/").is_relative_to(tmp_path):
            del sys.modules[name]


@pytest.fixture
def own(project):
    """Overrides for a user's own model, data and hook. An epoch is 5 steps."""
    project.write("own.py", Path(__file__).with_name("own_code.py").read_text())
    return [
        *(
            "model._target_=own.Net",
            "data._target_=own.Noisy",
            "hooks.trouble._target_=own.Trouble",
        ),
        *("loader.batch_size=8", "trainer.epochs=4", "trainer.device=cpu"),
    ]
