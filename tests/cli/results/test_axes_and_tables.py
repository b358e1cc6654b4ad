import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import runner


@pytest.fixture
def seeds(runs, edit):
    """The three trials as seeds of one setting. Returns their accuracies."""
    values = [0.91, 0.94, 0.955]
    for seed, value in enumerate(values):
        trial = runs["grid"] / f"00{seed}"
        config = (runs["grid"] / "000/config.yaml").read_text()
        (trial / "config.yaml").write_text(config.replace("seed: 0", f"seed: {seed}", 1))
        metrics = {"val/loss": 0.25, "val/accuracy": value, "val/error": 1 - value}
        edit(trial / "result.json", metrics=metrics, best=None)
    return values


@pytest.mark.slow
def test_every_format_has_the_chosen_spread_and_digits(project, runs, seeds):
    words = ["compare", *runs["grid"].glob("00*"), "-g", "model", "--percent", "--digits", 1]
    sd, ci = stats.tstd(seeds), stats.t.ppf(0.975, 2) * stats.sem(seeds)
    for flags, value, label in (([], sd, "sd"), (["--spread", "ci"], ci, "95% CI")):
        shown = f"93.5 ± {100 * value:.1f}"
        terminal = project.run(*words, *flags).out
        assert shown in terminal and f"mean ± {label}" in terminal
        markdown = project.run(*words, *flags, "--markdown").out
        assert shown in markdown and "| val/loss | val/accuracy (%) |" in markdown
        assert ("standard deviation" in markdown) == (label == "sd")
        assert shown.replace("±", r"$\pm$") in project.run(*words, *flags, "--latex").out
        rows = csv.DictReader(project.run(*words, *flags, "--csv").out.splitlines())
        row = next(row for row in rows if row["metric"] == "val/accuracy (%)")
        assert f"{row['mean']} ± {row[label]}" == shown
    assert "every digit" in project.run(*words, "--json", code=2).err


@pytest.mark.slow
def test_times_are_shown_and_a_run_may_lack_them(project, runs, edit):
    times = {"step": 9, "seconds": 100, "samples": 9, "samples_per_second": 1234}
    times |= {"loading": 70, "compute": 20, "evaluation": 6, "hooks": 4}
    (runs["slow"] / "timing.jsonl").write_text(json.dumps(times) + "\n")
    edit(runs["slow"] / "result.json", seconds=100)
    (runs["fast"] / "timing.jsonl").unlink()
    edit(runs["fast"] / "result.json", seconds=None)
    for words in (["ls"], ["show", "slow"], ["compare", "fast", "slow"]):
        out = project.run(*words).out
        assert "1:40" in out and "1,234" in out and "Loading is the bottleneck: 70%" in out
        assert "70/20/6/4" in out or "20%" in out
    assert "samples/s" not in project.run("show", "fast").out
    assert [run["name"] for run in project.run("ls", "seconds>99", "--json").json] == ["slow"]
    assert "neither recorded" in project.run("plot", "fast", "--x", "seconds", code=2).err


@pytest.mark.slow
def test_any_x_axis(project, runs):
    def points(name, x, metric):
        drawn = project.run("plot", name, "--x", x, "-m", metric, "-o", "-", "--json").json
        [line] = drawn["lines"]
        return drawn["log_x"], line["curves"][metric]["x"], line["curves"][metric]["mean"]

    rows = [row for row in project.rows(runs["fast"]) if "val/loss" in row]
    losses, errors = ([row[name] for row in rows] for name in ("val/loss", "val/error"))
    assert points("fast", "val/loss", "val/error")[1:] == (losses, errors)
    clock = map(json.loads, (runs["fast"] / "timing.jsonl").read_text().splitlines()[::-1])
    seconds = {row["step"]: row["seconds"] for row in clock}
    assert points("fast", "seconds", "val/loss") == (
        False,
        [seconds[r["step"]] for r in rows],
        losses,
    )
    best = [project.read_json(f"runs/grid/00{n}/result.json")["best"]["value"] for n in (0, 2, 1)]
    assert points("grid", "optimizer.lr", "val/loss") == (True, [1e-4, 1e-3, 1e-2], best)
    assert points("fast", "parameters", "val/loss")[1] == [64 * 65 + 10 * 65]
    assert "'optimizer.lr'" in project.run("plot", "grid", "--x", "optimiser.lr", code=2).err


@pytest.mark.slow
def test_a_figure_over_values_that_are_no_numbers(project, runs):
    project.run("plot", "fast", "deep", "--x", "model", "-o", "models.svg")
    assert ">deep<" in (project.path / "models.svg").read_text()


@pytest.mark.filterwarnings("ignore:.*(weights|checkpoint)")
def test_data_frames(project, runs):
    frame = runner.runs()
    assert list(frame.id) == [run["id"] for run in project.run("ls", "--json").json]
    assert frame["steps"].dtype == "Int64" and frame["val/loss"].dtype == float
    assert frame["created"].dt.tz and frame.groupby("model.hidden").size().sum() == 3
    assert list(runner.runs("optimizer.lr>0.005", trials=True)["optimizer.lr"]) == [0.01, 0.01]
    assert runner.runs("best>99").empty
    expected = pd.DataFrame(project.rows(runs["slow"])).groupby("step", as_index=False).last()
    curves = runner.history("slow")
    pd.testing.assert_frame_equal(curves.drop(columns="seconds"), expected, check_like=True)
    assert curves.seconds.is_monotonic_increasing
    last = runner.history("grid").groupby("trial").last()
    assert list(last["optimizer.lr"]) == [1e-4, 1e-2, 1e-3] and list(last.index) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("monitored", ["val/loss", "train/loss"])
def test_training_shows_one_train_loss_and_f1_first(project, monitored):
    x = np.random.default_rng(0).normal(size=(200, 4))
    np.savez("rare.npz", x=x, y=(x[:, :3] > 1.5).astype(int))
    words = ["data=arrays", "data.path=rare.npz", "task=multilabel", "hooks.log.every=3"]
    out = project.run("train", *words, "trainer.epochs=1", f"monitor.metric={monitored}").out
    lines = out.splitlines()
    place = next(n for n, line in enumerate(lines) if line.startswith("epoch"))
    row = dict(zip(re.split(" {2,}", lines[place]), lines[place + 1].split(), strict=False))
    assert list(row)[3:5] == ["val/loss", "val/macro_f1"]
    shown = project.run("show").out
    assert shown.index("_f1") < shown.index("_recall") < shown.index("val/accuracy")
    shown += out
    values = set(re.findall(r"train/loss[ │|]+(\d\.\d+)", shown))
    assert len(values) == 1 and values == {row.get("train/loss", min(values))}


def test_a_result_with_hundreds_of_metrics_keeps_the_held_out_ones(project, runs, edit):
    metrics = {f"grad_norm/{n}": 1.0 for n in range(200)} | {"val/loss": 0.5}
    edit(runs["fast"] / "result.json", metrics=metrics, best=None)
    out = project.run("show", "fast").out
    assert "0.5000" in out and "171 metrics, in result.json" in out
