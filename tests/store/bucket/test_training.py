import random
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from scripts import s3_proxy
from tests.distributed.test_launch import TORCHRUN

pytestmark = pytest.mark.slow
GATE = """
import os, time
from pathlib import Path
import runner


class Gate(runner.Hook):
    '''Waits before the step in $WAIT_AT, until the file `go` is there.'''

    def on_step_start(self, trainer):
        if str(trainer.counter.next_step) == os.environ.get("WAIT_AT"):
            Path("waiting").touch()
            while not Path("go").exists():
                time.sleep(0.01)

    def on_train_end(self, trainer):
        (trainer.run.folder / "hook's [1] 100%.txt").write_text("mine")
        (trainer.run.folder / "no bucket takes\\tthis").touch()
        Path("trained").touch()
"""


@pytest.fixture
def train(project, own, bucket):
    """A command that trains in the bucket, for 20 steps in 4 epochs."""
    project.write("gate.py", GATE)
    return ["train", *own, "+hooks.gate._target_=gate.Gate", f"run.dir={bucket / 'run'}"]


def unbroken(project, train, *words):
    project.run(*train[:-1], "run.dir=local", *words)
    return project.path / "local"


def held_at(project, train, step):
    process = project.start(*train, env=project.env | {"WAIT_AT": str(step)})
    project.wait_for(lambda: (project.path / "waiting").exists() or process.poll() is not None)
    assert process.poll() is None, process.communicate()
    return process


def saved_steps(bucket):
    return [int(name[5:13]) for name in bucket.names("run/checkpoints/")]


def test_the_same_command_goes_on_to_the_same_bits_on_each_new_machine(project, bucket, train):
    faults = ["drop", "lose", "cut", "503", 0.05, *[None] * 45]
    drawn = random.Random(0)
    bucket.proxy.fault = lambda *_: drawn.choice(faults)
    words = [*train, "loader.workers=1"]
    project.env["AT"] = "7"
    assert "interrupted" in project.run(*words, code=143).out
    assert saved_steps(bucket) == [5, 7]
    del project.env["AT"]

    bucket.move_to("second")
    killed = held_at(project, words, 13)
    project.wait_for(lambda: 10 in saved_steps(bucket))
    assert [key for key in bucket.served("GET") if key.endswith("tensors")][-1:] == [
        "run/checkpoints/step-00000007.safetensors"
    ]
    killed.kill()

    bucket.move_to("third")
    done = project.run(*words, "--json")
    assert "from step 10" in done.err
    assert done.json["dir"] == bucket / "run"
    assert "buckets-" not in done.err
    bucket.assert_same("run", unbroken(project, train))
    assert bucket.get("run/hook's [1] 100%.txt") == b"mine"
    assert not [key for key in bucket.names() if s3_proxy.SECRET.encode() in bucket.get(key)]
    assert not list(project.path.glob("s3*"))

    # The first machine's copy is behind now, and must not win.
    bucket.move_to("first")
    assert "already finished" in project.run(*words).out
    bucket.assert_same("run", project.path / "local")


def test_a_checkpoint_follows_its_files_and_precedes_any_pruning(project, bucket, train):
    process = held_at(project, [*train, "hooks.checkpoint.keep=1"], 7)
    project.wait_for(lambda: saved_steps(bucket) == [5])
    assert bucket.json("run/run.json")["data"]
    assert b'"step": 5,' in bucket.get("run/metrics.jsonl")

    # The store refuses later checkpoints. Training ends all the same, but doesn't say so.
    refused = []
    bucket.proxy.fault = lambda _, path: "step-00000020" in path and not refused.append(1) and "403"
    project.write("go", "")
    project.wait_for(lambda: len(refused) > 1)
    assert (project.path / "trained").exists() and process.poll() is None
    assert bucket.json("run/result.json")["status"] == "interrupted"
    assert len(saved_steps(bucket)) >= 1 and 20 not in saved_steps(bucket)

    bucket.proxy.fault = lambda *_: None
    out, err = process.communicate()
    assert process.returncode == 0 and "finished" in out and "403" in err
    assert saved_steps(bucket) == [20]
    written = [key for key in bucket.served("PUT") if not key.endswith(("lease", "train.log"))]
    assert written[-1] == "run/result.json"


def test_what_could_not_be_uploaded_is_sent_by_the_same_command(project, bucket, train):
    project.env["RUNNER_LEASE_SECONDS"] = "1"
    project.env["RUNNER_STOP_SECONDS"] = "1"
    process = held_at(project, train, 2)
    bucket.proxy.fault = lambda *_: "403"
    project.write("go", "")
    project.wait_for((project.path / "trained").exists)
    process.terminate()
    out, err = process.communicate()
    assert "finished" not in out and "may lack the last checkpoint" in err
    assert not saved_steps(bucket)
    assert project.run("cache", "--prune", "--json").json["removed_bytes"] == 0

    bucket.proxy.fault = lambda *_: None
    again = project.run(*train)
    assert "from step 20" in again.out and "Waiting" not in again.err
    bucket.assert_same("run", unbroken(project, train))
    next(bucket.cache.rglob("no bucket takes*")).unlink()
    assert bucket / "run  removed" in project.run("cache", "--prune").out


def test_a_second_writer_is_kept_out_and_a_lapsed_one_stops(project, bucket, train):
    first = held_at(project, train, 8)
    project.wait_for(lambda: saved_steps(bucket) == [5])
    bucket.move_to("second")
    assert "is in use by a process on" in project.run(*train, code=2).err
    assert project.run("ls", bucket / "", "--json").json[0]["status"] == "running"
    assert "is running" in project.run("rm", bucket / "run", "--yes", code=2).err

    family = [psutil.Process(first.pid), *psutil.Process(first.pid).children()]
    for process in family:
        process.suspend()  # As when its machine is cut off.
    assert "from step 5" in project.run(*train).out
    before = {key: bucket.get(key) for key in bucket.names()}
    project.write("go", "")
    for process in family:
        process.resume()
    out, err = first.communicate()
    assert first.returncode == 1 and "taken" in err and "finished" not in out
    assert {key: bucket.get(key) for key in bucket.names()} == before
    bucket.assert_same("run", unbroken(project, train))


def test_a_run_stops_when_nothing_would_upload_it(project, bucket, train):
    process = held_at(project, train, 8)
    [uploader] = psutil.Process(process.pid).children()
    uploader.kill()
    project.wait_for(lambda: not list(bucket.cache.rglob(".runner.lock")))
    project.write("go", "")
    assert "uploads has ended" in process.communicate()[1] and process.returncode == 1


def test_losing_the_cache_loses_nothing_in_the_bucket(project, bucket, train):
    process = held_at(project, train, 8)
    project.wait_for(lambda: "weights/last.safetensors" in bucket.names("run/"))
    before = bucket.names()
    shutil.rmtree(bucket.cache, ignore_errors=True)
    project.write("go", "")
    assert "lost its hold" in process.communicate()[1]
    assert bucket.names() == before


def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, bucket, train):
    project.env["AT"] = "12"
    project.run(*train, code=143)
    del project.env["AT"]
    bucket.put(key := "run/checkpoints/step-00000012.safetensors", bucket.get(key)[:-1] + b"?")
    bucket.move_to("second")
    assert "from step 10" in project.run(*train).out
    bucket.assert_same("run", unbroken(project, train))


def test_mistakes_are_named_and_leave_the_bucket_as_it_was(project, bucket):
    def refusal(*words, code=2):
        return project.run("train", *words, code=code).err

    run = f"run.dir={bucket / 'run'}"
    bucket.put("photos/cat.jpg", b"cat")
    assert "holds other files (cat.jpg)" in refusal(f"run.dir={bucket / 'photos'}")
    assert "NoSuchBucket" in refusal("run.dir=s3://nowhere/run", code=1)
    assert "s3://BUCKET/NAME" in refusal(f"run.dir={bucket / '../x'}")
    assert "hydra:runtime.output_dir" in refusal(run, "run.note=${run.dir}/x")
    assert "no argument" in refusal(run, "+model.depht=3")
    bucket.proxy.fault = lambda *_: "ignore"
    assert "ignores conditional writes" in refusal(run)
    bucket.proxy.fault = lambda method, _: "403" if method == "PUT" else None
    assert "Check the credentials" in refusal(run, code=1)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        del project.env[name]
    project.env["AWS_SHARED_CREDENTIALS_FILE"] = "profiles"
    assert "No credentials" in refusal(run, code=1)
    assert bucket.names() == ["photos/cat.jpg"]

    project.write("profiles", "[lab]\naws_access_key_id=FROMLAB\naws_secret_access_key=x")
    project.env["AWS_PROFILE"] = "lab"
    assert "no run at" in project.run("ls", bucket / "", code=2).err


def test_machines_that_share_no_files_upload_their_own_shards(project, bucket):
    words = ["train", "trainer.strategy=fsdp", "trainer.devices=2", "hooks.summary=null"]
    words += ["loader.batch_size=512"]

    def on_two_machines(names, *more):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = [sys.executable, "-c", TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1"]
        nodes = []
        for rank, name in enumerate(names):
            bucket.move_to(name)
            own = [f"--master-port={port}", f"--node-rank={rank}", "-m", "runner", *more]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            nodes.append(subprocess.Popen([*launcher, *own], env=project.env, **pipes))
        try:
            said = [node.communicate(timeout=200)[0] for node in nodes]
        finally:
            for node in nodes:
                node.terminate()
        assert [node.returncode for node in nodes] == [0, 0], "\n".join(said)

    on_two_machines("ab", *words, "trainer.epochs=3", f"run.dir={bucket / 'run'}")
    assert not list((project.path / ".machines/a").rglob("rank-00001*"))
    on_two_machines("cd", "resume", bucket / "run", "trainer.epochs=6")
    project.run(*words, "trainer.epochs=6", "run.dir=local")
    bucket.assert_same_tensors("run", project.path / "local")
