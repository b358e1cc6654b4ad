import itertools
import math
import random
import statistics
from datetime import datetime

import optuna
import pytest

import runner
from runner.common.status import Status
from runner.sweep.importance import importance
from runner.sweep.plan import Plan, read_request
from runner.sweep.scheduler import Contender
from runner.sweep.search import STUDY_NAME, Search, storage_at
from runner.sweep.space import params_of


def searched(words, score, count, reopen_at=None):
    plan = Plan(read_request([*words, "sweep.trials=99"]), datetime.now())
    search, tried = None, []
    for number in range(count):
        if number in (0, reopen_at):
            search = Search(plan.space, plan.options.sampler, 0)
        if (point := search.draw(tried)) is None:
            break
        tried.append(Contender(number, point, Status.FINISHED, loss=score(params_of(point))))
    return [params_of(each.combination) for each in tried]


SPACE = ["optimizer.lr=tag(log,interval(1e-6,1))", "optimizer=sgd,adam", "seed=range(2,90,3)"]


def distance(params):
    return abs(math.log10(params["optimizer.lr"]) + 2) + (params["optimizer"] == "sgd")


def test_tpe_closes_in_and_a_resume_draws_the_same(project):
    drawn = {}
    for sampler in ("tpe", "random"):
        words = [*SPACE, f"sweep.sampler={sampler}"]
        drawn[sampler] = searched(words, distance, 30)
        resumed = searched(words, distance, 16, reopen_at=12)
        unbroken = list(map(distance, drawn[sampler][:16]))
        assert list(map(distance, resumed)) == pytest.approx(unbroken, abs=1e-4)
        assert all(params["seed"] % 3 == 2 for params in drawn[sampler])
    by_chance = 10 / 6 + 1 / 2  # The mean distance of a uniform draw.
    assert statistics.mean(map(distance, drawn["tpe"][15:])) < by_chance * 0.7
    assert 8 < sum(params["optimizer.lr"] < 1e-3 for params in drawn["random"]) < 22


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_a_small_space_is_drawn_once_through(project, sampler):
    words = ["seed=range(4)", "split.seed=1,2,3", "sweep.exclude=[{seed:0}]"]
    drawn = searched([*words, f"sweep.sampler={sampler}"], lambda params: params["seed"], 20)
    pairs = sorted((params["seed"], params["split.seed"]) for params in drawn)
    assert pairs == list(itertools.product([1, 2, 3], repeat=2))


def test_importance_follows_the_effects():
    draws = random.Random(0)
    rows = [{"a": draws.random(), "b": draws.choice("xy"), "c": draws.random()} for _ in range(80)]
    values = [10 * (row["a"] - 0.5) ** 2 + 0.6 * (row["b"] == "x") for row in rows]
    values[0] = 1e30
    shares = importance(rows, values)
    assert list(shares) == ["a", "b", "c"]
    assert shares["c"] < 0.03 < shares["b"]
    assert sum(shares.values()) == pytest.approx(1)
    assert importance(rows[:5], values[:5]) is None
    assert importance(rows, [1.0] * 80) is None


@pytest.mark.parametrize(("pruner", "metric"), [("asha", "val/accuracy"), ("median", "val/loss")])
@pytest.mark.slow
def test_pruning_spares_the_repeats_of_bad_settings(toy, pruner, metric):
    words = ["optimizer.lr=0.2,0.21,0.22,0.00001", "sweep.seeds=2", "sweep.jobs=1", "sweep.dir=s"]
    words += [f"sweep.pruner={pruner}", f"monitor.metric={metric}", "sweep.grace=2"]
    runner.sweep.run([*words, "sweep.trials=3"], quiet=True)
    sweep = runner.sweep.resume("s", ["sweep.trials=4"], quiet=True)
    assert sweep.mode == ("max" if metric == "val/accuracy" else "min")
    assert toy.statuses(sweep)[:2] == ["finished", "finished"]
    assert toy.statuses(sweep)[6:] == ["paused", "skipped"]
    assert toy.read_json("s/006/result.json")["epochs"] == 2
    assert sweep.exit_code == 0
    study = optuna.load_study(
        study_name=STUDY_NAME, storage=storage_at(toy.path / "s/optuna.journal")
    )
    curve = [row[metric] for row in toy.rows("s/000") if metric in row]
    assert study.trials[0].intermediate_values == dict(enumerate(curve, 1))
    assert study.trials[0].value == sweep.settings[0]["mean"]
    assert study.trials[3].state.name == "PRUNED"


@pytest.mark.slow
def test_a_search_keeps_to_its_time_and_can_be_extended(toy):
    words = ["optimizer.lr=interval(0.01,0.2)", "sweep.sampler=tpe", "sweep.jobs=1", "sweep.dir=s"]
    first = runner.sweep.run([*words, "sweep.minutes=0.002"], quiet=True)
    count = len(first.trials)
    assert set(toy.statuses(first)) == {"finished"}
    assert len(runner.sweep.resume("s", quiet=True).trials) == count
    (toy.path / "s/optuna.journal").write_text('{"torn\n{}\n')
    more = runner.sweep.resume("s", ["sweep.minutes=null", f"sweep.trials={count + 2}"], quiet=True)
    assert toy.statuses(more) == ["finished"] * (count + 2)
    assert more.trials[:count] == first.trials
