"""The schedulers, on made-up learning curves, and then through the command."""

import math
import signal
from datetime import datetime
from itertools import accumulate
from pathlib import Path

import pytest

import runner
from runner.common.status import Status
from runner.errors import ConfigError
from runner.sweep.automatic import Automatic
from runner.sweep.plan import Plan, read_request
from runner.sweep.scheduler import Contender, Halving, Limits, Median
from runner.sweep.space import params_of

RATE = "optimizer.lr=tag(log,interval(1e-5,1))"
AUTO = ["sweep.sampler=auto", "sweep.dir=s"]


def space_of(*words):
    return Plan(read_request([*words, *AUTO, "sweep.budget=9"]), datetime.now()).space


def drive(scheduler, losses, length=20, jobs=1):
    """Run the jobs. `losses` gives a contender's curve, which may be short, or None to fail."""
    running, log = [], []
    while True:
        while len(running) < jobs and (job := scheduler.next_job()):
            running.append((job, scheduler.pause_point(job)))
        if not running:
            return log
        job, point = running.pop(0)
        if (curve := losses(job)) is None:
            job.status = Status.FAILED
            continue
        start = round(job.kept * length)
        ends = range(start + 1, len(curve))
        end = next((n for n in ends if point and point.is_reached(n, n / length)), len(curve))
        job.curve = [(n / length, loss) for n, loss in enumerate(accumulate(curve[:end], min), 1)]
        job.status = Status.FINISHED if end == len(curve) else Status.PAUSED
        job.loss, job.kept = job.curve[-1][1], end / length
        job.spent += (end - start) / length
        log.append((job.number, start, end))
        for each in scheduler.expendable():
            each.kept = 0


def listed(kind, values, **limits):
    scheduler = kind([Contender(n, ()) for n in range(len(values))], Limits(**limits), None)
    return drive(scheduler, lambda each: [values[each.number]] * 9, 9)


def winner(scheduler):
    finished = [each for each in scheduler.contenders if each.status == Status.FINISHED]
    return params_of(min(finished, key=lambda each: each.loss).combination)


def test_asha_revives_a_trial_once_it_is_in_the_best_third():
    log = listed(Halving, [1, 2, 5, 6, 7, 8])
    assert log == [(0, 0, 9), *((n, 0, 1) for n in range(1, 6)), (1, 1, 3)]


def test_median_needs_three_rivals_at_every_rung():
    log = listed(Median, [1, 2, 9, 8, 0])
    assert log[:4] == [(0, 0, 9), (1, 0, 9), (2, 0, 9), (3, 0, 1)]
    assert log[-1] == (4, 8, 9)


def slow_wins(contender):
    """A high rate leads for the first fifth, and 1e-3 wins in the end."""
    params = params_of(contender.combination)
    if (rate := math.log10(params["optimizer.lr"])) > -0.3:
        return None
    final = 0.3 * (rate + 3) ** 2 + (params.get("optimizer") == "sgd")
    wild = 1e30 if rate < -4.7 else 1
    return [wild * (final + (1 - n / 20) ** 6 * -4 * rate) for n in range(1, 21)]


@pytest.mark.parametrize("jobs", [1, 4, 64])
@pytest.mark.slow
def test_auto_finds_a_late_winner_within_its_budget(project, jobs):
    excluded = "sweep.exclude=[{optimizer:adam,seed:2}]"
    space = space_of(RATE, "optimizer=sgd,adam", "seed=range(3)", excluded)
    scheduler = Automatic([], Limits(10), space, 0, {})
    log = drive(scheduler, slow_wins, jobs=jobs)
    assert 8 * 20 < sum(end - start for _, start, end in log) <= 10 * 20
    assert winner(scheduler)["optimizer"] == "adam"
    assert 2e-4 < winner(scheduler)["optimizer.lr"] < 5e-3
    tried = scheduler.contenders
    assert len({each.identity for each in tried}) == len(tried) > 15
    assert not any(space.excludes(each.combination) for each in tried)
    assert sum(each.kept > 0 for each in tried if each.status == Status.PAUSED) <= 10


@pytest.mark.parametrize("length", [1, 2, 3])
def test_auto_keeps_its_budget_with_few_evaluations(project, length):
    scheduler = Automatic([], Limits(4), space_of(RATE), 0, {})
    log = drive(scheduler, lambda each: [each.number % 3] * length, length, jobs=8)
    assert 3 * length <= sum(end - start for _, start, end in log) <= 4 * length
    assert winner(scheduler)


@pytest.mark.slow
def test_a_training_that_stops_early_is_a_full_one(project):
    scheduler = Automatic([], Limits(6), space_of(RATE), 0, {})
    log = drive(scheduler, slow_wins, length=1000)
    assert 4 * 20 < sum(end - start for _, start, end in log) <= 7 * 20


def test_auto_ends_when_nothing_is_left_or_nothing_works(project):
    scheduler = Automatic([], Limits(50), space_of("seed=1,2,3"), 0, {})
    drive(scheduler, lambda each: [1.0] * 20)
    assert [each.status for each in scheduler.contenders] == ["finished"] * 3
    scheduler = Automatic([], Limits(50), space_of(RATE), 0, {})
    drive(scheduler, lambda each: None)
    assert len(scheduler.contenders) == 10


def test_the_leader_is_finished_when_the_time_is_up(project):
    paused = [Contender(n, (), Status.PAUSED, [(0.05, loss)]) for n, loss in enumerate([3, 1, 2])]
    scheduler = Automatic(paused, Limits(), space_of(RATE), 0, {})
    assert (scheduler.next_job(1.0), paused[1].goal) == (paused[1], None)
    assert scheduler.next_job(1.0) is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sweep.trials=5", "Add sweep.budget=10"),
        ("sweep.budget=5 sweep.pruner=asha", "pauses trials itself"),
        ("sweep.budget=2 sweep.seeds=3", "takes 3 trainings"),
    ],
)
def test_mistakes(project, words, message):
    with pytest.raises(ConfigError, match=message):
        runner.sweep.run([RATE, *AUTO, *words.split()], quiet=True)


SEARCH = ["optimizer.lr=tag(log,interval(1e-3,1))", "model.width=int(interval(2,9))"]
SEARCH += ["scheduler=cosine", "trainer.epochs=8", "sweep.jobs=1", "sweep.sampler=auto"]


@pytest.mark.slow
def test_a_search_that_is_killed_ends_like_an_unbroken_one(toy):
    words = [*SEARCH, "sweep.budget=3", "monitor.metric=val/accuracy"]
    whole = runner.sweep.run([*words, "sweep.dir=whole"], quiet=True)
    assert whole["steps_trained"] == sum(trial["steps"] for trial in whole.trials) <= 3 * 16
    assert {"paused", "finished"} == set(toy.statuses(whole))
    assert whole.best["value"] == max(trial["value"] for trial in whole.trials)
    assert len(toy.notes.steps(whole.best["trial"])) > 1
    alone = runner.train(whole.best["overrides"], quiet=True)
    assert toy.weights(alone.dir) == toy.weights(whole.best["dir"])
    assert toy.rows(alone.dir) == toy.rows(whole.best["dir"])

    killed = toy.start("sweep", *words, "sweep.dir=s")
    toy.wait_for(lambda: Path("s/005/run.json").exists())
    killed.send_signal(signal.SIGKILL)
    killed.communicate()
    resumed = runner.sweep.resume("s", quiet=True)
    for key in ("params", "status", "value", "steps"):
        assert [trial[key] for trial in resumed.trials] == [trial[key] for trial in whole.trials]
    assert runner.sweep.resume("s", quiet=True).trials == resumed.trials
    more = runner.sweep.resume("s", ["sweep.budget=4.5"], quiet=True)
    assert resumed["steps_trained"] < more["steps_trained"] <= 4.5 * 16


@pytest.mark.slow
def test_a_trial_that_lost_its_checkpoint_is_trained_again(toy):
    rates = ",".join(str(n / 1000) for n in range(50, 42, -1))
    words = [f"optimizer.lr={rates}", "sweep.pruner=asha", "sweep.jobs=1", "sweep.grace=2"]
    first = runner.sweep.run([*words, "sweep.dir=s"], quiet=True)
    assert toy.statuses(first) == ["finished"] * 2 + ["paused"] * 6
    assert [path.parent.name for path in Path("s").glob("*/weights")].count("006") == 1
    assert not any(Path("s/007", name).exists() for name in ("weights", "checkpoints"))
    toy.run("rm", "s/002", "--checkpoints", "--yes")
    more = runner.sweep.resume("s", ["optimizer.lr=0.001"], quiet=True)
    assert toy.statuses(more) == ["finished"] * 3 + ["paused"] * 6
    assert toy.notes.steps(2) == [0, 0]
    assert more["steps_trained"] == first["steps_trained"] + 4 + 8
    assert toy.rows(runner.train(["optimizer.lr=0.048"], quiet=True).dir) == toy.rows("s/002")


@pytest.mark.slow
def test_only_the_settings_that_finish_are_repeated(toy):
    sweep = runner.sweep.run([*SEARCH, "sweep.budget=3", "sweep.seeds=2"], quiet=True)
    statuses = toy.statuses(sweep)
    pairs = set(zip(statuses[::2], statuses[1::2], strict=True))
    assert pairs == {("paused", "skipped"), ("finished", "finished")}
    assert sweep["steps_trained"] <= 3 * 16


@pytest.mark.slow
def test_a_trial_that_failed_as_it_paused_is_retried(toy):
    words = ["optimizer.lr=0.05,0.001", "sweep.pruner=asha", "sweep.jobs=1", "sweep.dir=s"]
    assert toy.statuses(runner.sweep.run(words, quiet=True)) == ["finished", "paused"]
    toy.write(
        "s/001/result.json", Path("s/001/result.json").read_text().replace("paused", "failed")
    )
    runner.sweep.resume("s", quiet=True)
    assert toy.notes.steps(1) == [0, 2]
