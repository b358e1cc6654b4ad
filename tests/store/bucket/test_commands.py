import filecmp
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import runner
from runner.store.bucket import fetch_input

pytestmark = pytest.mark.slow
QUICK = ["trainer.epochs=2", "hooks.summary=null"]


def tensors_in(keys):
    return sorted({key for key in keys if key.endswith((".safetensors", ".ckpt"))})


def test_commands_take_addresses_and_fetch_only_what_they_need(project, bucket):
    a, b = bucket / "exp/a", bucket / "exp/b"
    trained = runner.train([*QUICK, f"run.dir={a}"], quiet=True)
    assert trained.dir == a
    runner.train([*QUICK, f"run.dir={b}", "seed=1", "optimizer.lr=0.3"], quiet=True)
    assert [each["dir"] for each in project.run("ls", "--json").json] == [b, a]
    assert project.run("show", "last", "--json").json["dir"] == b
    assert runner.load(a).dir == a and list(runner.runs(a)["dir"]) == [a]
    bucket.put("exp/a/mine/epoch=1.ckpt", b"large")
    said = []

    def run(*words):
        bucket.move_to(f"for {len(said)}")
        said.append(done := project.run(*words))
        return done

    listed = run("ls", bucket / "exp", "seed=0", "--json").json
    assert [(each["dir"], each["metrics"]) for each in listed] == [(a, trained.metrics)]
    small = {"run.json", "result.json", "config.yaml", "timing.jsonl", ".runner.lease"}
    assert {key.rpartition("/")[2] for key in bucket.served("GET")} == small
    assert f"{trained.metrics['val/loss']:.4f}" in run("show", a).out
    assert b in run("compare", a, b, "--csv").out
    run("report", bucket / "exp", "-o", "report.html")
    assert not tensors_in(bucket.served("GET"))
    assert a in (page := (project.path / "report.html").read_text()) and "buckets-" not in page

    scored = run("eval", a, "--save", "again", "--json").json["metrics"]
    assert scored["again/loss"] == trained.metrics["val/loss"]
    assert tensors_in(bucket.served("GET")) == ["exp/a/weights/best.safetensors"]
    run("tag", a, "keep")
    run("note", a, "the good one")
    [found] = run("ls", bucket / "", "tag=keep", "--json").json
    assert found["note"] == "the good one"
    assert found["metrics"]["again/loss"] == trained.metrics["val/loss"]

    np.save("x.npy", x := np.random.default_rng(0).random((3, 1, 8, 8), np.float32))
    run("export", a, "-o", "model.pt2")
    bucket.put("x.npy", (project.path / "x.npy").read_bytes())
    run("predict", a, bucket / "x.npy", "-o", "predicted.csv")
    runner.train([*QUICK, "run.dir=local"], quiet=True)
    runner.predict("local", "x.npy", "expected.csv", quiet=True)
    assert filecmp.cmp("predicted.csv", "expected.csv", shallow=False)
    exported, inputs = torch.export.load("model.pt2").module(), torch.from_numpy(x)
    assert torch.equal(exported(inputs), runner.load("local").model(inputs))

    assert "bit for bit" in run("rerun", a).out
    for name, source in {"c": a, "d": f"{a}/weights/best.safetensors"}.items():
        run("train", *QUICK, f"init_from={source}", f"run.dir={name}")
        assert project.rows(name)[0]["val/loss"] == trained.metrics["val/loss"]
    assert not [done for done in said if "buckets-" in done.out + done.err or "Warn" in done.err]
    assert "no run at" in project.run("show", bucket / "exp/c", code=2).err


def test_rm_takes_only_the_run_and_forgets_its_copy(project, bucket):
    words = ["train", *QUICK, f"run.dir={bucket / 'run'}"]
    project.run(*words)
    bucket.put("run2/run.txt", b"another")
    project.run("rm", bucket / "run", "--checkpoints", "--yes")
    assert tensors_in(bucket.names("run/")) == [
        "weights/best.safetensors",
        "weights/last.safetensors",
    ]
    project.wait_for(lambda: _is_later(bucket, "run/notes.md", "run/.runner.lease"))
    bucket.move_to("second")
    assert "notes.md" in project.run("rm", bucket / "run", "--yes").out
    assert bucket.names() == ["run/notes.md", "run2/run.txt"]

    # The machine that trained it still has a copy, which must not come back.
    bucket.s3.delete_object(Bucket=bucket.name, Key="run/notes.md")
    bucket.move_to("first")
    assert not project.run("ls", "--json").json
    assert project.run(*words, "trainer.epochs=1", "--json").json["epochs"] == 1
    assert bucket.names("run/checkpoints/") == ["step-00000045.safetensors"]


def test_a_list_stops_rather_than_leave_out_runs_that_it_cannot_reach(project, bucket):
    project.run("train", *QUICK, f"run.dir={bucket / 'run'}")
    bucket.proxy.fault = lambda *_: "403"
    assert "runner cache --prune" in project.run("ls", code=1).err
    project.run("cache", "--prune")
    assert project.run("ls", "--json").json == []


def _is_later(bucket, key, other):
    """Write `key`, and tell whether the store's clock has passed the time of `other`."""
    bucket.put(key, b"mine")
    times = [bucket.s3.head_object(Bucket=bucket.name, Key=k)["LastModified"] for k in (key, other)]
    return times[0] > times[1]


@pytest.mark.needs("tables")
def test_data_comes_through_the_cache_and_is_never_stale(project, bucket):
    def part(seed):
        rows = np.random.default_rng(seed).normal(size=(60, 2))
        return "a,b,y\n" + "".join(f"{a},{b},{'up' if a > b else 'down'}\n" for a, b in rows)

    for number in range(2):
        bucket.put(
            f"data/part {number}.csv",
            project.write(f"part {number}.csv", part(number)).read_bytes(),
        )
    bucket.put("data/README.md", b"not a table")
    words = [*QUICK, "data=table", "data.target=y"]

    def trained(path, name):
        bucket.proxy.served.clear()
        runner.train([*words, f"data.path='{path}'", f"run.dir={name}"], quiet=True)
        return project.weights(name)

    assert (
        trained(bucket / "data/part*.csv", "a")
        == trained("part*.csv", "b")
        != trained("part 0.csv", "c")
    )
    assert trained(bucket / "data/part*.csv", "d") == project.weights("a")
    assert not bucket.served("GET")
    assert bucket / "data/part*.csv" in (project.path / "a/config.yaml").read_text()
    scores = [
        runner.evaluate("a", [f"data.path='{p}'"], quiet=True).metrics
        for p in (bucket / "data/part 1.csv", "part 1.csv")
    ]
    assert scores[0] == scores[1]

    bucket.s3.delete_object(Bucket=bucket.name, Key="data/part 1.csv")
    assert trained(bucket / "data/part*.csv", "e") == project.weights("c")
    bucket.put("data/part 0.csv", part(1).encode())
    assert trained(bucket / "data/part 0.csv", "f") == trained("part 1.csv", "g")
    with pytest.raises(ValueError, match=f"nothing at {bucket / 'data/none.csv'}"):
        trained(bucket / "data/none.csv", "h")


def test_addresses_that_overlap_keep_one_anothers_files(bucket):
    for name in ("train.csv", "val-1.csv", "old/val-0.csv", "v[2]/a.csv", "old/x/val-3.csv"):
        bucket.put(f"d/{name}", name.encode())
    folder = fetch_input(bucket / "d/train.csv").parent

    def fetched(pattern):
        fetch_input(bucket / f"d/{pattern}")
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.csv"))

    assert fetched("*-?.csv") == ["train.csv", "val-1.csv"]
    assert fetched("v[2]") == ["train.csv", "v[2]/a.csv", "val-1.csv"]
    assert fetched("**/val*")[:2] == ["old/val-0.csv", "old/x/val-3.csv"]
    assert len(bucket.served("GET")) == 5


def test_a_long_listing_and_a_large_file_arrive_whole(project, bucket):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: bucket.put(f"many/{n:04}.txt", b"-"), range(1001)))
    bucket.put("many/z.bin", content := np.random.default_rng(0).bytes(17 * 2**20))
    assert (fetch_input(bucket / "many/z*").parent / "z.bin").read_bytes() == content

    runner.train([*QUICK, "model.hidden=[3000,600]", f"run.dir={bucket / 'wide'}"], quiet=True)
    assert [path for _, path in bucket.proxy.served if "partNumber=2" in path]
    bucket.move_to("second")
    assert runner.resume(bucket / "wide", ["trainer.epochs=3"], quiet=True).epochs == 3
