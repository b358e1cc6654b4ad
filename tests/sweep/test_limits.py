"""What is too large is refused before it is made, and what looks like many values may be one."""

import shlex
from datetime import datetime

import pytest

from runner.errors import ConfigError
from runner.sweep.plan import Plan, extended, read_request
from runner.sweep.space import params_of

SEARCH = "sweep.sampler=random sweep.trials=2"


def planned(command):
    return Plan(read_request(shlex.split(command)), datetime.now())


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("optimizer.lr=range(0,1,1e-12)", "more than 10,000 values"),
        ("optimizer.lr=range(0,inf,1.0)", "must be finite"),
        ("seed=range(1000000000000,0,-1)", "more than 10,000 values"),
        (f"seed=range({10**30}) {SEARCH}", r"below 2\^63"),
        ("seed=range(99999) split.seed=range(99999) sweep.paired=[seed,split.seed]", "10,000"),
        ("""'sweep.paired=[{seed:"range(5000)",split.seed:"range(5000)"}]'""", "10,000"),
        *((f"sweep.{key}=1000000000", "at most") for key in ("seeds", "folds", "trials", "jobs")),
        ("sweep.seeds=9000 sweep.folds=9000", "81,000,000 trials"),
        (" ".join(f"+model.k{n}=1,2" for n in range(101)), "at most 100 keys"),
        ("seed=" + "sort(" * 500 + "1,2" + ")" * 500, "deep"),
    ],
    ids=lambda text: text[:30],
)
def test_too_much_is_refused(command, said):
    with pytest.raises(ConfigError, match=said):
        planned(command)


def test_tags_are_varied_only_when_that_is_spelt_out(project):
    project.write("space.yaml", "params: {seed: [1, 2], run.tags: [a, b]}")
    plan = planned("space.yaml")
    assert (plan.space.keys, plan.config.settings.run.tags) == (["seed"], ["a", "b"])
    assert planned("run.tags=[a],[b]").space.keys == ["run.tags"]


def test_one_value_extends_a_key_despite_its_sign_and_exclusions(project):
    first = planned("+model.layers=[1],[2] seed=0,1 'sweep.exclude=[{model.layers:[[1]],seed:0}]'")
    request = extended(first.request, read_request(["model.layers=[3,4]"]), first.space.keys)
    project.write("kept/config.yaml", "")
    more = Plan(request, datetime.now(), project.path / "kept")
    assert [params_of(each) for each in more.grid] == [
        {"model.layers": [3, 4], "seed": seed} for seed in (0, 1)
    ]
