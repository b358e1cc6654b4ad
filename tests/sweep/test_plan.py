import itertools
import shlex
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.common.words import as_text
from runner.config.overrides import parse_overrides
from runner.errors import ConfigError
from runner.sweep.plan import Plan, read_request
from runner.sweep.space import params_of


def planned(command):
    return Plan(read_request(shlex.split(command)), datetime.now())


def values(command):
    return [tuple(params_of(point).values()) for point in planned(command).grid]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("seed=1,2 loader.batch_size=8,16", [(1, 8), (1, 16), (2, 8), (2, 16)]),
        ("seed=1, 2", [(1,), (2,)]),
        ("seed=1,2,1", [(1,), (2,)]),
        ("seed=choice(3,1)", [(3,), (1,)]),
        ("seed=range(1,8,3)", [(1,), (4,), (7,)]),
        ("seed=range(3,0,-1)", [(3,), (2,), (1,)]),
        ("seed=sort(3,1,2)", [(1,), (2,), (3,)]),
        ("seed=int(interval(1,3))", [(1,), (2,), (3,)]),
        ("model.dropout=range(0.1,0.35,0.1)", [(0.1,), (0.2,), (0.3,)]),
        ("model.hidden=[8],[8,8],[]", [([8],), ([8, 8],), ([],)]),
        ("optimizer=glob(ada*,exclude=adam)", [("adamw",)]),
        ("trainer.clip_norm=null,1", [(None,), (1,)]),
        ("\"run.name='a, b','1'\"", [("a, b",), ("1",)]),
        ("run.name=données.csv,b.csv", [("données.csv",), ("b.csv",)]),
        ("'seed=range(1,\xa03)'", [(1,), (2,)]),
        ("seed=1,2 seed=3,4", [(3,), (4,)]),
        ("seed=1,2 seed=3", [()]),
        ("seed=range(9) sweep.trials=2", [(0,), (1,)]),
        ("hydra.sweeper.params.seed=4,5", [(4,), (5,)]),
        ("seed=1,2 split.seed=3,4 sweep.paired=[seed,split.seed]", [(1, 3), (2, 4)]),
        ("seed=1,2 split.seed=3,4 sweep.exclude=[{seed:1,split.seed:3}]", [(1, 4), (2, 3), (2, 4)]),
    ],
)
def test_grammar(project, command, expected):
    assert values(command) == expected


SPACE = """
params:
  model.hidden: [[8], [8, 8]]
  loader: {batch_size: "range(8, 25, 8)"}
  trainer.epochs: 3
paired:
  - {optimizer: sgd, optimizer.lr: "0.1,0.2", optimizer.momentum: 0.5}
  - {optimizer: adam, optimizer.lr: 1e-3}
exclude:
  - {optimizer: sgd, loader.batch_size: [8, 16]}
  - {model.hidden: [8, 8], optimizer.lr: 0.2}
seeds: 2
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_space_in_a_file(project, encoding):
    (project.path / "space.yaml").write_text(SPACE, encoding, newline="\r\n")
    rows = [("sgd", 0.1, 0.5), ("sgd", 0.2, 0.5), ("adam", 0.001)]
    expected = [
        (hidden, size, *row)
        for hidden, size, row in itertools.product([[8], [8, 8]], [8, 16, 24], rows)
        if not (row[0] == "sgd" and size < 24) and (hidden, row[1]) != ([8, 8], 0.2)
    ]
    assert values("space.yaml") == expected
    plan = planned("space.yaml seed=5")
    assert plan.config.settings.trainer.epochs == 3
    assert [params_of(repeat) for repeat in plan.repeats(plan.grid[0])] == [
        {"seed": 5},
        {"seed": 6},
    ]
    shown = {str(word) for point in plan.space.examples() for word in point}
    assert {"optimizer=adam", "optimizer.lr=0.2", "model.hidden=[8,8]"} <= shown


@pytest.mark.needs("vision")
def test_hydras_own_keys_work_and_the_command_line_wins(project):
    project.write(
        "conf/config.yaml",
        "hydra:\n  sweep: {dir: there}\n  sweeper:\n    params:\n"
        "      model: mlp,cnn\n      seed: range(2)\n      +optimizer.amsgrad: true,false\n",
    )
    assert planned("").folder == "there"
    assert len(values("")) == 8
    assert values("model=cnn seed=7,8 +optimizer.amsgrad=true") == [(7,), (8,)]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("optimizer.lr=interval(0,1)", "sweep.sampler=auto"),
        ("seed=1,2 sweep.sampler=tpe", "sweep.trials=N"),
        ("sweep.sampler=tpe sweep.trials=2", "nothing to vary"),
        ("optimizer.lr=tag(log,interval(0,1))", "above 0"),
        ("optimizer.lr=interval(2,1)", "lower end"),
        ("seed=range(3,3)", "no values"),
        ("seed=glob(*)", "config group"),
        ("model=glob(z*)", "matches none"),
        ("optimizer.lrr=1,2", "Did you mean 'optimizer.lr'"),
        ("seed=1,2 sweep.seeds=2", "varies seed already"),
        ("sweep.jobs=1,2", "only one value"),
        ("seed=range(1000) split.seed=range(1000)", "1,000,000 points"),
        (
            "seed=1,2 split.seed=1,2,3 sweep.paired=[seed,split.seed]",
            "seed has 2 and split.seed has 3",
        ),
        ("seed=1,2 sweep.paired=[seed,sead]", "isn't varied"),
        ("seed=1,2 sweep.paired=seed", "is a list"),
        ("seed=1,2 sweep.exclude=[{sed:1}]", "Did you mean 'seed'"),
        ("seed=1,2 sweep.exclude=[{seed:3}]", "never tries"),
        ("seed=1,2 sweep.exclude=[{seed:[1,2]}]", "nothing to try"),
        ("absent.yaml", "Can't read absent.yaml"),
    ],
)
def test_mistakes_name_the_fix(project, command, said):
    with pytest.raises(ConfigError) as raised:
        planned(command)
    assert said in str(raised.value)


TEXT = st.text("aeE1.-_ ,:[]{}()='\"\\/é#", max_size=6) | st.sampled_from(["null", "None", "true"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT


@pytest.mark.slow
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2), max_leaves=3))
def test_any_value_survives_becoming_an_override(value):
    (read,) = parse_overrides([f"key={as_text(value)}"])
    assert repr(read.value) == repr(value)
