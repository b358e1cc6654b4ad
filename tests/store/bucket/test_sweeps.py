import sys
import tempfile

import pytest

pytestmark = pytest.mark.slow
GATE = """
import os, time
import runner


class Gate(runner.Hook):
    '''With $HOLD, the second trial stops for good after its second epoch.'''

    def on_step_start(self, trainer):
        print("step", trainer.counter.next_step)
        place = trainer.run.folder.name, trainer.counter.step
        if os.environ.get("HOLD") and place == ("001", 11):
            time.sleep(600)
"""


@pytest.fixture
def sweep(project, own):
    project.write("gate.py", GATE)
    project.write(
        "conf/experiment/mine.yaml", "# @package _global_\noptimizer: {weight_decay: 0.1}"
    )
    return ["sweep", *own, "+hooks.gate._target_=gate.Gate", "experiment=mine", "sweep.jobs=1"]


def test_a_killed_sweep_goes_on_elsewhere_to_the_same_bits(project, bucket, sweep):
    sweep.append("optimizer.lr=0.1,0.01,0.001")
    words = [*sweep, f"sweep.dir={bucket / 's'}"]
    killed = project.start(*words, env=project.env | {"HOLD": "1"})
    saved = "step-00000010.safetensors"
    project.wait_for(lambda: saved in bucket.names("s/001/checkpoints/") or killed.poll())
    killed.kill()

    # Code in the bucket that the working folder doesn't have is not run.
    bucket.move_to("wary")
    bucket.put("s/001/code/extra.py", b"print('not yours')")
    assert "--trust" in project.run(*words, code=2).err
    bucket.s3.delete_object(Bucket=bucket.name, Key="s/001/code/extra.py")

    bucket.move_to("second")
    done = project.run(*words, "--json")
    assert not [key for key in bucket.served("GET") if key.startswith("s/000/weights")]
    assert "from step 10" in bucket.get("s/001/train.log").decode()
    assert b"step 20" in bucket.get("s/002/output.log")
    local = project.run(*sweep, "sweep.dir=local", "--json").json
    for trial in ("000", "001", "002"):
        bucket.assert_same(f"s/{trial}", project.path / "local" / trial)
    assert bucket.json("s/sweep.json")["status"] == "finished"
    assert done.json["best"]["dir"] == bucket / f"s/{local['best']['trial']:03}"
    assert "buckets-" not in done.out + done.err + bucket.get("s/sweep.json").decode()

    bucket.move_to("third")
    scored = project.run("eval", bucket / "s", "--trust", "--json").json
    assert scored["metrics"]["val/loss"] == local["best"]["value"]
    assert len({key for key in bucket.served("GET") if key.endswith(".safetensors")}) == 1
    assert "is a trial" in project.run("rm", bucket / "s/000", "--yes", code=2).err
    project.run("rm", bucket / "s", "--yes")
    assert not bucket.names()


def test_a_search_that_pauses_trials_chooses_as_in_a_folder(project, bucket, sweep):
    sweep += ["optimizer.lr=tag(log,interval(1e-4,1))", "sweep.sampler=auto", "sweep.budget=2"]
    project.run(*sweep, f"sweep.dir={bucket / 's'}")
    local = project.run(*sweep, "sweep.dir=local", "--json").json["trials"]
    stored = bucket.json("s/sweep.json")["trials"]
    assert "paused" in [trial["status"] for trial in stored]
    for ours, theirs in zip(stored, local, strict=True):
        assert all(ours[key] == theirs[key] for key in ("params", "status", "steps", "value"))
    tensors = project.path.glob("local/[0-9]*/*/*.safetensors")
    kept = sorted(str(path.relative_to(project.path / "local")) for path in tensors)
    assert [key for key in bucket.names("s/") if key.endswith(".safetensors")] == kept


@pytest.mark.skipif(sys.platform != "linux", reason="Ray is tested on Linux")
def test_ray_needs_no_shared_files(project, bucket, sweep):
    sweep.append("seed=1,2")
    on_node = f"launcher.runtime_env={{env_vars:{{RUNNER_CACHE:'{project.path}/.node'}}}}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        project.env |= {"HOME": home, "RAY_TMPDIR": home, "RAY_ADDRESS": "local"}
        done = project.run(*sweep, "launcher=ray", on_node, f"sweep.dir={bucket / 's'}", "--json")
    assert not [path for path in bucket.cache.rglob("*.safetensors") if path.stat().st_size]
    local = project.run(*sweep, "sweep.dir=local", "--json").json
    assert done.json["best"]["value"] == local["best"]["value"]
    bucket.assert_same("s/001", project.path / "local/001")
    assert b"step 20" in bucket.get("s/001/output.log")
    project.run("eval", bucket / "s")  # The trials are trusted where the sweep began.
