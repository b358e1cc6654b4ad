import csv
import io
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

import runner

pytestmark = pytest.mark.slow

SWEEP = "sweep optimizer.lr=0.1,0.12 sweep.seeds=3 split.test=0.15 trainer.epochs=5 sweep.dir=s"


@pytest.fixture(scope="session")
def swept(tmp_path_factory):
    """A real sweep, with rates so high that the last weights are often not the best."""
    folder = tmp_path_factory.mktemp("swept")
    env = os.environ | {"OMP_NUM_THREADS": "1", "RUNNER_CACHE": str(folder / "cache")}
    env.pop("COLUMNS", None)
    command = [sys.executable, "-m", "runner", *SWEEP.split()]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder / "s", done.stdout


@pytest.fixture
def trials(project, swept):
    """The folders of a copy of it: three seeds of one rate, then of the other."""
    shutil.copytree(swept[0], project.path / "s")
    return sorted((project.path / "s").glob("00?"))


def values_of(project, trials, metric):
    """At each run's lowest validation loss, from metrics.jsonl."""
    found = []
    for rows in map(project.rows, trials):
        having = [row for row in rows if metric in row]
        found.append(min(having, key=lambda row: row.get("val/loss", 0))[metric])
    return np.array(found)


def test_every_output_has_scipys_numbers_at_the_best_weights(project, trials, swept):
    results = [project.read_json(trial / "result.json") for trial in trials]
    assert any(result["best"]["step"] < result["steps"] for result in results)
    compared = project.run("compare", "s", "--group-by", "optimizer.lr", "--json").json
    shown = project.run("show", "s", "--json").json["statistics"]
    [reported] = project.run("report", "s", "--json").json["sweeps"].values()
    page = (project.path / "report.html").read_text()
    for metric in ("val/loss", "val/accuracy", "test/accuracy"):
        by_rate = dict(
            zip((0.1, 0.12), values_of(project, trials, metric).reshape(2, 3), strict=True)
        )
        p = stats.ttest_rel(*by_rate.values()).pvalue
        for document in (compared, shown, reported):
            for place, group in enumerate(document["groups"]):
                values, found = by_rate[group["settings"]["optimizer.lr"]], group["metrics"][metric]
                low, high = stats.t.interval(0.95, 2, values.mean(), stats.sem(values))
                assert found["interval"] == pytest.approx([low, high])
                assert f"[{low:.4f}, {high:.4f}]" in page
                mean = f"{values.mean():.4f} ± {stats.tstd(values):.4f}"
                assert mean in page and mean in swept[1]
                if place != document["leader"][metric]:
                    assert found["difference"]["p"] == pytest.approx(p)
        [sentence] = [line for line in shown["conclusions"] if line.startswith(f"On {metric},")]
        assert ("within the noise" in sentence) == (p >= 0.05)
        assert sentence in page
        assert sentence in swept[1] or metric == "val/accuracy"


def test_failed_and_undefined_repeats_are_left_out_and_named(project, trials, edit):
    edit(trials[0] / "result.json", status="failed")
    metrics = project.read_json(trials[1] / "result.json")["metrics"]
    edit(trials[1] / "result.json", metrics=metrics | {"test/loss": None})
    done = project.run("compare", *trials, "--group-by", "optimizer.lr", "--csv")
    assert "trial 0 (failed)" in done.err
    assert "test/loss, which is undefined or missing: trial 1" in done.err
    rows = {(r["optimizer.lr"], r["metric"]): r for r in csv.DictReader(io.StringIO(done.out))}
    assert (
        float(rows["0.1", "val/loss"]["mean"]) == values_of(project, trials[1:3], "val/loss").mean()
    )
    assert {rows[rate, "test/loss"]["verdict"] for rate in ("0.1", "0.12")} == {
        "",
        "too_few_repeats",
    }


def test_runs_that_are_no_plain_repeats_are_told(project, trials):
    done = project.run("compare", "s", "--group-by", "model", "--markdown", "-m", "val/loss")
    assert "--group-by model,optimizer.lr" in done.err
    means = values_of(project, trials, "val/loss").reshape(2, 3).mean(axis=0)
    assert f"| mlp | 3 | {means.mean():.4f} ± {stats.tstd(means):.4f} |" in done.out
    refused = project.run("compare", "s", "--group-by", "optimizer.lrr", code=2)
    assert "Did you mean 'optimizer.lr'" in refused.err


def test_a_trial_that_is_trained_further_brings_no_new_numbers(project, trials):
    before = project.run("show", "s", "--json").json
    best = before["best"]["dir"]
    runner.resume(best, ["trainer.epochs=8"], quiet=True)
    for after in (
        project.run("show", "s", "--json").json["statistics"],
        project.run("compare", "s", "--group-by", "optimizer.lr,trainer.epochs", "--json").json,
    ):
        old, new = before["statistics"]["groups"][0], after["groups"][0]
        assert new["left_out"] == {best: "trained further"}
        assert new["metrics"]["val/loss"]["mean"] == pytest.approx(
            old["metrics"]["val/loss"]["mean"]
        )
        assert new["metrics"]["test/loss"]["n"] == 2
    other = next(trial for trial in trials if str(trial) != best)
    done = project.run("compare", "s", other, "--markdown")
    assert f"trial {before['best']['trial']} (trained further)" in done.out
    assert "stands for its best setting (optimizer.lr=" in done.err
    assert f"trial {best[-3:]}." in done.err


def test_a_sweep_without_repeats_says_so_and_one_over_seeds_is_pooled(project, trials, edit):
    sweep = project.read_json("s/sweep.json")
    singles = [
        sweep["settings"][0] | {"params": t["params"], "trials": [t["number"]], "mean": t["value"]}
        for t in sweep["trials"]
    ]
    edit(project.path / "s/sweep.json", settings=singles, caveats=["Trial 0 read other data."])
    done = project.run("show", "s")
    p = stats.ttest_rel(*values_of(project, trials, "val/loss").reshape(2, 3)).pvalue
    assert f"paired t test over 3 seeds, p = {p:.3f})" in done.out
    assert "Trial 0 read other data." in done.err
    firsts = [setting | {"trials": setting["trials"][:1]} for setting in sweep["settings"]]
    edit(project.path / "s/sweep.json", settings=firsts)
    assert "too few repeats to tell a lead from noise" in project.run("show", "s").out


def test_other_code_and_data_are_shown_with_tags_and_notes(project, trials, edit):
    def version(digest, step):
        files = {"net.py": digest, "same.py": "0"}
        return {"digest": digest, "step": step, "folder": "code", "files": files}

    edit(
        trials[0] / "run.json", code=[version("aaaa", 0)], data={"fingerprint": "eeee", "rows": {}}
    )
    edit(trials[1] / "run.json", code=[version("aaaa", 0), version("bbbb", 74)])
    config = trials[0] / "config.yaml"
    text = config.read_text().replace("tags: []", "tags: [paper]")
    config.write_text(text.replace("note: null", "note: my words"))
    done = project.run("compare", *trials[:2])
    project.run("report", *trials[:2])
    for text in (done.out + done.err, (project.path / "report.html").read_text()):
        assert "trial 1 was trained by 2 versions of the code. Changed: net.py at step 74." in text
        assert "by different code, in net.py: aaaa (trial 0)" in text
        assert "different data" in text
        assert "my words" in text
        assert "paper" in text.partition("<script")[0]
    assert project.run("compare", *trials[2:], "--json").json["warnings"] == []


@pytest.mark.parametrize(
    ("flags", "about"),
    [([], "± standard deviation"), (["--spread", "ci"], "and 95% confidence interval")],
)
def test_plot_draws_the_mean_and_its_spread_and_keeps_text(project, trials, flags, about):
    labels = ["_first $a$", r"$\nothing{ <b>"]
    words = ["--label", labels[0], "--label", labels[1], "--title", "$5 or $6", "--x", "epoch"]
    lines = project.run("plot", "s", "-o", "new/f.svg", *words, *flags, "--json").json["lines"]
    texts = set(ElementTree.parse("new/f.svg").getroot().itertext())
    assert {*labels, "$5 or $6", f"Mean {about} over repeats"} <= texts
    assert lines[0]["settings"] == project.read_json("s/sweep.json")["best"]["params"]
    for line in lines:
        rows = map(project.rows, line["runs"])
        losses = np.array([[row["val/loss"] for row in run if "val/loss" in row] for run in rows])
        low, high = stats.t.interval(0.95, 2, losses.mean(axis=0), stats.sem(losses))
        if not flags:
            low, high = losses.mean(axis=0) + np.outer([-1, 1], losses.std(axis=0, ddof=1))
        curve = line["curves"]["val/loss"]
        assert curve["x"] == [1, 2, 3, 4, 5]
        assert [*curve["low"], *curve["high"]] == pytest.approx([*low, *high])


def test_plot_keeps_runs_with_one_seed_apart(project, trials):
    for name in ("before", "after"):
        shutil.copytree(trials[0], project.path / name)
    lines = project.run("plot", "before", "after", "-o", "f.pdf", "--json").json["lines"]
    assert [line["label"] for line in lines] == ["before", "after"]
    assert (project.path / "f.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("words", ["report x.pdf", "report new/x.md", "plot x.html", "plot x"])
def test_a_misleading_suffix_is_refused(project, trials, words):
    command, file = words.split()
    assert "file by its name" in project.run(command, "s", "-o", file, code=2).err
    assert [path.name for path in project.path.iterdir()] == ["s"]


def test_piped_output_refers_to_no_bold_text(swept):
    assert "Bold" not in swept[1]
    assert "First row: the best setting on val/loss." in " ".join(swept[1].split())
