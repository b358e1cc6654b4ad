"""`sweep.seeds=auto` and `sweep.objectives`."""

import runpy
import statistics
from pathlib import Path

import pytest

from runner.results.race import decide

BENCH = runpy.run_path(str(Path(__file__).parents[2] / "scripts/bench_seeds.py"))
SCORE = '''
import os, pathlib, random, signal

import runner


class Score(runner.Hook):
    """Records `level` with noise, and `early`, which is best at the first epoch."""

    def __init__(self, level=0.0, noise=1.0, fails=None):
        self.level, self.noise, self.fails = level, noise, fails

    def on_epoch_start(self, trainer):
        if [self.level, trainer.seed] == self.fails and not pathlib.Path("mended").exists():
            raise KeyError("unlucky")
        if trainer.seed == 2 and pathlib.Path("kill").exists():
            pathlib.Path("kill").unlink()
            os.kill(os.getppid(), signal.SIGKILL)

    def on_step_end(self, trainer):
        noise = random.Random(f"{self.level} {trainer.seed}").gauss(0, self.noise)
        step = trainer.counter.step
        trainer.record({"score": self.level + noise - abs(step - 1), "late": step * self.level})
'''
WORDS = [
    "+hooks.score={_target_:score.Score,level:0,noise:1,fails:null}",
    *("monitor.metric=score", "monitor.mode=max", "trainer.epochs=1", "hooks.worst=null"),
]


@pytest.fixture
def sweep(toy):
    toy.write("score.py", SCORE)
    return lambda *words, **how: toy.run("sweep", *WORDS, *words, **how)


def seeds_of(sweep):
    return [len(setting["trials"]) for setting in sweep["settings"]]


@pytest.mark.slow
@pytest.mark.parametrize("noise", BENCH["NOISES"])
def test_equal_settings_are_seldom_called_different(noise):
    assert BENCH["error_rate"](noise, 2, 10, 200) <= 0.05
    assert BENCH["error_rate"](noise, 5, 6, 60) <= 0.05


def test_equal_values_prove_nothing_at_first():
    def outcome(one, other, most):
        verdict, _ = decide({0: [one] * most, 1: [other] * most}, most, 0)
        return verdict["outcome"], verdict["seeds"]

    assert outcome(0.1, 0.2, 6) == outcome(0.1, 0.1, 6) == ("undecided", 6)
    assert (outcome(0.1, 0.2, 20), outcome(0.1, 0.1, 20)) == (("leads", 7), ("tie", 7))


def test_a_round_ignores_seeds_that_ended_early():
    one, other = [0.0, 0.1, 0.0, 99], [5.0, 5.0, 5.1]
    assert decide({0: one, 1: other}, 10, 0) == decide({0: one[:3], 1: other}, 10, 0)
    assert decide({0: one, 1: other}, 10, 0)[0]["settings"] == [0]


@pytest.mark.slow
def test_a_grid_drops_what_is_behind_and_every_view_agrees(toy, sweep):
    words = ["hooks.score.level=-500,0,0.01", "sweep.seeds=auto", "sweep.max_seeds=4"]
    out = sweep(*words, "sweep.dir=s").out
    assert "Undecided after 4 seeds" in out and "sweep.max_seeds=8" in out
    assert seeds_of(toy.stored("s")) == [3, 4, 4]
    assert "Undecided after 4 seeds" in toy.run("show", "s").out
    toy.run("report", "s", "-o", "s.html")
    assert "Undecided after 4 seeds" in Path("s.html").read_text()
    stored = {s["params"]["hooks.score.level"]: s["race"]["p"] for s in toy.stored("s")["settings"]}
    for group in toy.run("compare", "s", "--group-by", "hooks.score.level", "--json").json[
        "groups"
    ]:
        level, found = group["settings"]["hooks.score.level"], group["metrics"]["score"]
        tested = found["difference"] or {"verdict": None, "p_adjusted": None}
        assert (tested["verdict"] == "clear", tested["p_adjusted"]) == (level < 0, stored[level])

    Path("kill").touch()  # A new value's third seed kills the sweep.
    toy.run("resume", "s", "sweep.max_seeds=5", "hooks.score.level=-900", "sweep.jobs=1", code=-9)
    killed = toy.stored("s")
    assert killed["verdict"]["outcome"] == "open" and killed["best"]["setting"] in (1, 2)
    assert seeds_of(toy.run("resume", "s", "--json").json) == [3, 5, 5, 3]
    assert (
        "Verdict after 3 seeds: a tie, within 50" in toy.run("resume", "s", "sweep.margin=50").out
    )
    assert toy.run("resume", "s", "--json").json["verdict"]["outcome"] == "tie"
    assert "sweep.seeds=5 or more" in toy.run("resume", "s", "sweep.seeds=4", code=2).err
    words = ["init_from=s", "sweep.seeds=auto", "optimizer.lr=0.1,0.2"]
    assert "sweep.max_seeds=5" in sweep(*words, code=2).err


@pytest.mark.slow
def test_a_failed_setting_is_out_until_it_is_mended(toy, sweep):
    words = ["hooks.score.level=0,500,1000", "hooks.score.fails=[1000,1]", "sweep.seeds=auto"]
    found = sweep(*words, "sweep.dir=s", "--json", code=1).json
    assert [each["race"]["role"] for each in found["settings"]] == ["dropped", "leader", "out"]
    Path("mended").touch()
    found = toy.run("resume", "s", "--json").json
    assert found["verdict"]["outcome"] == "leads" and found["best"]["setting"] == 2


@pytest.mark.slow
def test_a_search_tests_its_best_on_fresh_seeds(toy, sweep):
    words = ["hooks.score.level=interval(0,9000)", "sweep.sampler=random", "sweep.trials=6"]
    found = sweep(*words, "sweep.seeds=auto", "sweep.max_seeds=4", "sweep.dir=s", "--json").json
    by_level = sorted(found["settings"], key=lambda each: each["params"]["hooks.score.level"])
    assert [len(each["trials"]) for each in by_level] == [1, 4, 4, 4, 4, 4]
    fresh = statistics.fmean(found["trials"][n]["value"] for n in by_level[-1]["trials"][1:])
    shown = found["statistics"]["groups"][0]["metrics"]["score"]
    assert found["best"]["value"] == fresh == pytest.approx(shown["mean"]) and shown["n"] == 3
    assert "no trials left" in toy.run("resume", "s").out


@pytest.mark.slow
def test_the_front_has_the_settings_that_nothing_beats(toy, sweep):
    toy.write("conf/config.yaml", Path("conf/config.yaml").read_text().replace("summary: null", ""))
    words = ["hooks.score.level=1,2", "model.width=4,8", "hooks.score.noise=0", "sweep.seeds=2"]
    found = sweep(*words, "sweep.objectives=[late:max,parameters]", "sweep.dir=s", "--json")
    values = [list(each["objectives"].values()) for each in found.json["settings"]]
    assert values == [[1, 30], [1, 58], [2, 30], [2, 58]]  # `late` is from the best step.
    assert found.json["front"] == [2]
    again = toy.run("resume", "s", "sweep.objectives=[score,late:min,macs]", "--json").json
    assert again["front"] == [0, 2] and again["objectives"]["score"] == "max"
    assert "Front" in toy.run("show", "s").out
    toy.run("report", "s", "-o", "s.html")
    assert "the settings that nothing beats" in Path("s.html").read_text()


@pytest.mark.slow
def test_tpe_serves_all_objectives_and_seconds_are_each_trials_own(toy):
    import optuna

    from runner.sweep.search import storage_at

    words = ["trainer.epochs=int(interval(1,12))", "sweep.sampler=tpe", "sweep.trials=10"]
    found = toy.run("sweep", *words, "sweep.objectives=[val/loss,seconds]", "sweep.dir=s", "--json")
    for trial in found.json["trials"]:
        own = toy.read_json(f"{trial['dir']}/result.json")["seconds"]
        assert trial["objectives"]["seconds"] == own > 0
    study = optuna.load_study(study_name="sweep", storage=storage_at(Path("s/optuna.journal")))
    assert sorted(each.user_attrs["setting"] for each in study.best_trials) == found.json["front"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("sweep.seeds=auto sweep.folds=2", "sweep.seeds=2"),
        ("sweep.seeds=auto sweep.max_seeds=2", "3 or more"),
        ("sweep.objectives=[val/loss,parameters]", "hooks.summary"),
        ("sweep.objectives=[val/loss,secnods]", "secnods:min"),
        ("sweep.objectives=[test/loss,seconds]", "spoil"),
        ("sweep.objectives=[seconds]", "two or more"),
        ("sweep.objectives=[val/loss,seconds] sweep.pruner=asha", "sweep.pruner=null"),
        ("sweep.objectives=[val/loss,seconds] sweep.seeds=auto", "sweep.seeds=3"),
    ],
)
def test_mistakes_stop_before_training(toy, words, fix):
    assert fix in toy.run("sweep", "model.width=2,3", *words.split(), "sweep.dir=s", code=2).err
    assert not Path("s").exists()
