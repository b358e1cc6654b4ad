import gc
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Timer

import pytest

from runner.common import plugins

os.environ["HF_HUB_OFFLINE"] = "1"  # No test may reach the hub.
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]  # Nor anybody's bucket, nor a cloud's metadata service.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="http://127.0.0.1:9")
COMMAND = [sys.executable, "-m", "runner"]
NEED_TORCH = (
    "train",
    "resume",
    "rerun",
    "preview",
    "sweep",
    "eval",
    "explain",
    "predict",
    "export",
    "summary",
)
USUAL_ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "COLUMNS"} | {
    "OMP_NUM_THREADS": "1"
}
READ_AT_START = ("PYTHON", "OMP_", "LC_", "LANG", "TORCH", "RUNNER_PUBLIC", "COLUMNS", "TMP", "TZ")

# Under nohup, the commands that tests start would ignore SIGHUP too. A handler isn't inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_ignore_collect(collection_path):
    """The tests of a domain that has been removed."""
    is_domain = collection_path.parent == Path(__file__).with_name("domains")
    return (is_domain and collection_path.name not in plugins.installed()) or None


def pytest_collection_modifyitems(items):
    for item in items:
        needed = {name for mark in item.iter_markers("needs") for name in mark.args}
        if missing := needed - plugins.installed().keys():
            item.add_marker(pytest.mark.skip(f"needs the plug-in {min(missing)}"))


def pytest_collection_finish():
    gc.freeze()  # Or each full collection, and each fork, would walk all that the tests import.


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """For the whole session, as a module's fixture trains runs that its tests must trust."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNNER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
        yield


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class WarmPython:
    """Runs commands without importing torch for each, which would be most of the tests' time."""

    def __init__(self):
        self._server = None

    def run(self, words, folder, environment):
        if self._server is None:
            command = [sys.executable, Path(__file__).with_name("warm_python.py")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._server = subprocess.Popen(command, env=USUAL_ENVIRONMENT, cwd=os.sep, **pipes)
        with NamedTemporaryFile("r") as out, NamedTemporaryFile("r") as err:
            request = {"words": words, "folder": str(folder), "environment": environment}
            print(json.dumps(request | {"out": out.name, "err": err.name}), file=self._server.stdin)
            self._server.stdin.flush()
            limit = Timer(300, os.kill, (int(self._server.stdout.readline()), signal.SIGKILL))
            limit.start()
            try:
                return Finished(int(self._server.stdout.readline()), out.read(), err.read())
            finally:
                limit.cancel()

    def close(self):
        if self._server is not None:
            self._server.communicate()


@pytest.fixture(scope="session")
def warm_python():
    python = WarmPython()
    yield python
    python.close()


class Project:
    """An empty working folder, in which the real command runs as a real process."""

    def __init__(self, path, warm_python=None):
        self.path, self._warm_python = path, warm_python
        # Libraries set such variables as they are imported, which would rule out the warm Python.
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(READ_AT_START)}
        self.env |= {k: v for k, v in USUAL_ENVIRONMENT.items() if k.startswith(READ_AT_START)}
        self._started = []

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def register_plugin(self, package):
        """Write the entry point that pip would, beside the folder `package`."""
        name = Path(package).name
        self.write(f"{package}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
        self.write(f"{package}-1.dist-info/entry_points.txt", f"[runner.plugins]\n{name}={name}")

    def start(self, *words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = pipes | {"cwd": self.path, "env": self.env} | options
        self._started.append(subprocess.Popen([*COMMAND, *map(str, words)], **options))
        return self._started[-1]

    def run(self, *words, code=0, **options):
        """Runs to the end, and checks the exit code unless `code` is None."""
        changed = {name for name, _ in self.env.items() ^ USUAL_ENVIRONMENT.items()}
        is_usual = not options and not any(name.startswith(READ_AT_START) for name in changed)
        if self._warm_python and is_usual and words and words[0] in NEED_TORCH:
            done = self._warm_python.run([*COMMAND[1:], *map(str, words)], self.path, self.env)
        else:
            process = self.start(*words, **options)
            out, err = process.communicate(timeout=300)
            done = Finished(process.returncode, out, err)
        assert code in (None, done.code), f"exit {done.code}\n{done.out}\n{done.err}"
        return done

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
def project(tmp_path, monkeypatch, warm_python):
    """Also the test's own working folder, for `runner.train` in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    made = Project(tmp_path, warm_python)
    yield made
    made.close()
    for name, module in list(sys.modules.items()):
        if Path(vars(module).get("__file__") or "/").is_relative_to(tmp_path):
            del sys.modules[name]


@pytest.fixture
def interrupt(own, monkeypatch):
    """Trains with the hook `own.Trouble` among `words`, until it sends SIGTERM at step `at`."""

    def train(words, at):
        import runner

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setenv("AT", str(at))
            runner.train(words, quiet=True)

    return train


@pytest.fixture
def own(project):
    """Overrides for a user's own model, data and hook. An epoch is 5 steps."""
    project.write("own.py", Path(__file__).with_name("own_code.py").read_text())
    return [
        *(
            "model._target_=own.Net",
            "data._target_=own.Noisy",
            "hooks.trouble._target_=own.Trouble",
            "allow=[augmented_held_out]",
        ),
        *("loader.batch_size=8", "trainer.epochs=4", "trainer.device=cpu"),
    ]
