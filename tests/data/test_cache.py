import os
import subprocess
import sys

import numpy as np
import pytest

from runner.data.cache import _map, cached, digest_files
from runner.errors import RunnerWarning


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RUNNER_CACHE", str(folder))
    return folder


class Prepare:
    calls = 0

    def __call__(self):
        self.calls += 1
        return {"x": np.arange(1000)}, {"name": "é"}


def is_right(prepared):
    return prepared[0]["x"].tolist() == list(range(1000)) and prepared[1] == {"name": "é"}


def test_it_prepares_once_for_each_key():
    prepare = Prepare()
    for key in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 2}):
        assert is_right(cached("test", key, prepare))
    assert prepare.calls == 2


def test_writing_to_an_array_leaves_the_entry_alone():
    cached("test", {}, Prepare())[0]["x"][:] = 0
    assert is_right(cached("test", {}, Prepare()))


WORKER = """
import sys, time, numpy as np
from runner.data.cache import cached
def prepare():
    print("prepared", flush=True)
    time.sleep(float(sys.argv[1]))
    return {"x": np.arange(1000)}, {"name": "\\xe9"}
print("ready", flush=True)
input()
print(cached("test", {}, prepare)[0]["x"].sum())
"""


def start(seconds):
    command = [sys.executable, "-c", WORKER, str(seconds)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def release(workers):
    for worker in workers:
        assert worker.stdout.readline() == "ready\n"
    for worker in workers:
        print(file=worker.stdin, flush=True)


@pytest.mark.slow
def test_concurrent_processes_prepare_once():
    workers = [start(0.3) for _ in range(3)]
    release(workers)
    outputs = sorted(worker.communicate(timeout=60)[0] for worker in workers)
    assert outputs == ["499500\n", "499500\n", "prepared\n499500\n"]


def test_a_process_killed_while_preparing_blocks_nobody():
    with start(60) as worker:
        release([worker])
        assert worker.stdout.readline() == "prepared\n"
        worker.kill()
    assert is_right(cached("test", {}, Prepare()))


@pytest.mark.parametrize("name", ["0.npy", "index.json"])
@pytest.mark.parametrize("keep", [0, 20, 500, None])
def test_a_damaged_entry_is_prepared_again_and_mended(cache, name, keep):
    cached("test", {}, Prepare())
    (file,) = cache.glob(f"prepared/*/{name}")
    content = file.read_bytes()
    file.unlink()
    if keep is not None:
        file.write_bytes(content[: min(keep, len(content) - 1)])
    prepare = Prepare()
    assert is_right(cached("test", {}, prepare))
    assert is_right(cached("test", {}, prepare))
    assert prepare.calls == 1


def test_an_unwritable_folder_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RUNNER_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(RunnerWarning, match="Set RUNNER_CACHE"):
        assert is_right(cached("test", {}, Prepare()))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_file_larger_than_memory_is_still_mapped(tmp_path):
    file = tmp_path / "0.npy"  # Not through `cached`, whose checksum would read all of it.
    size = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    np.lib.format.open_memmap(file, "w+", np.uint8, (size,))
    try:
        assert len(_map(file)) == size
    finally:
        file.unlink()


def test_a_digest_depends_on_content_and_order_but_not_on_names(tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    for path, text in ((a, "1"), (b, "2"), (c, "1")):
        path.write_text(text)
    assert digest_files([a, b]) == digest_files([c, b]) != digest_files([b, a])
