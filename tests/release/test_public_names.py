"""A program that follows a release's manual keeps working, unless CHANGELOG.md has the step."""

import inspect
import pkgutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

import runner
from tests.release import surface

RELEASES = sorted(Path(__file__).parent.glob("names-*.yaml"))
CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.stem)
def pinned(request):
    return yaml.safe_load(request.param.read_text())


def changes(then, now):
    """What was there and now is missing or different. True is not 1 here, though 1.0 is."""
    return {
        key: f"was {value!r}, is {now.get(key, 'missing')!r}"
        for key, value in then.items()
        if key not in now
        or now[key] != value
        or isinstance(now[key], bool) != isinstance(value, bool)
        if f"`{key}" not in CHANGELOG and f"`{key.replace('.-', ' -')}`" not in CHANGELOG
    }


def parameters(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters


def broken_calls(then, now):
    """The parameters for which a call that bound then doesn't now, or gets another default."""
    old, new = parameters(then), parameters(now)
    positional = [p for p in new.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    broken, matched = [], set()
    for place, p in enumerate(old.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            shifted = p.kind is p.VAR_POSITIONAL and len(positional) != place
            if shifted or all(q.kind is not p.kind for q in new.values()):
                broken.append(p.name)
            continue
        at_place = positional[place] if place < len(positional) else None
        q = at_place if p.kind is p.POSITIONAL_ONLY else new.get(p.name)
        matched.add(q and q.name)
        if (
            q is None
            or q.kind not in (p.kind, p.POSITIONAL_OR_KEYWORD)
            or (p.kind is p.POSITIONAL_OR_KEYWORD and q is not at_place)
            or (p.default is not p.empty and q.default != p.default)
        ):
            broken.append(p.name)
    named = [q for q in new.values() if q.kind not in (q.VAR_POSITIONAL, q.VAR_KEYWORD)]
    return broken + [q.name for q in named if q.default is q.empty and q.name not in matched]


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ("(a, b=1, *, c=2)", []),
        ("(a=0, b=1, c=2, d=3, **more)", []),
        ("(b=1, a=0, *, c=2)", ["a", "b"]),
        ("(a, *, b=1, c=2)", ["b"]),
        ("(a, /, b=1, *, c=2)", ["a"]),
        ("(a, b=5, *, c)", ["b", "c"]),
        ("(a, b=1, *, d)", ["c", "d"]),
    ],
)
def test_the_comparison_allows_additions_only(now, broken):
    assert broken_calls("(a, b=1, *, c=2)", now) == broken


@pytest.mark.needs("language", "vision")
def test_calls_still_bind(pinned):
    wrong = {}
    for name, then in pinned["names"].items():
        try:
            now = surface.describe(name)
        except (ImportError, AttributeError) as error:
            wrong[name] = repr(error)
            continue
        broken = broken_calls(then, now) if then[0] == now[0] == "(" else [name] * (then != now)
        if any(f"`{each}" not in CHANGELOG for each in broken):
            wrong[name] = f"was {then}, is {now}"
    assert wrong == {}


@pytest.mark.needs("language", "vision")
def test_classes_keep_their_bases(pinned):
    find = pkgutil.resolve_name
    pairs = [(name, base) for name, bases in pinned["bases"].items() for base in bases.split()]
    assert [(name, base) for name, base in pairs if not issubclass(find(name), find(base))] == []


@pytest.mark.parametrize(
    "name", ["data", "errors", "evaluators", "graph", "hooks", "models", "sweep", "tasks"]
)
def test_import_runner_is_enough_to_reach_a_package(name, monkeypatch):
    module = pkgutil.resolve_name(f"runner.{name}")
    monkeypatch.delitem(vars(runner), name)  # As if nothing had imported it yet.
    assert getattr(runner, name) is module


def test_commands_keep_their_arguments_and_flags(pinned):
    then, now = surface.flatten(pinned["commands"]), surface.flatten(surface.commands())
    repeatable = {key: was for key, was in then.items() if now.get(key) == f"{was}..."}
    assert changes(then, now | repeatable) == {}
    added = {key for key in now.keys() - then.keys() if key.split(".")[0] in pinned["commands"]}
    assert [key for key in added if now[key].startswith("required")] == []


@pytest.mark.needs("language", "tables")
def test_config_keys_keep_their_defaults(pinned, project):
    assert changes(pinned["config"], surface.config()) == {}


@pytest.mark.needs("language", "tables", "vision")
@pytest.mark.slow
def test_options_keep_their_values(pinned, project):
    wrong = {}
    for choice, values in pinned["options"].items():
        dropped = tuple(f"{key}." for key in values.get("without", "").split())
        then = {k: v for k, v in pinned["config"].items() if not f"{k}.".startswith(dropped)}
        then |= {k: v for k, v in values.items() if k != "without"}
        if changed := changes(then, surface.config(choice)):
            wrong[choice] = changed
    assert wrong == {}


@pytest.mark.slow
def test_values_keep_their_spellings(pinned, project):
    for key, then in pinned["spellings"].items():
        now = {word: surface.config(f"{key}={word}")[key] for word in then}
        assert changes(then, now) == {}, key
    for theirs, ours in pinned["hydra"].items():
        assert surface.config(f"{theirs}=here")[ours] == "here"


@pytest.mark.needs("language", "tables")
@pytest.mark.slow
def test_runs_keep_their_exit_codes_keys_and_attributes(pinned, project):
    surface.write_project()
    for line, then in pinned["outcomes"].items():
        now = surface.outcome(line)
        assert now["exit"] == then["exit"], line
        assert set(then["keys"].split()) - now["keys"] == set(), line
    for name, then in pinned["files"].items():
        assert set(then.split()) - surface.file_keys(name) == set(), name
    now = {path: surface.attribute(path) for path in pinned["trainer"]}
    assert changes(pinned["trainer"], now) == {}

    trainer = sys.modules["probe"].Probe.trainer
    assert f"{trainer.status} {trainer.monitor.mode}" == "finished min"
    assert trainer.run.config["trainer"]["epochs"] == 2
    assert trainer.ranks.gather(3) == [3]
    assert trainer.ranks.with_weights(trainer.model, lambda: 4) == 4
    assert trainer.optimizer.param_groups[0]["lr"] == 0.001
    assert any("val/loss" in row for row in trainer.history)


def test_a_result_is_a_dict_with_attributes_and_a_status_in_text(project):
    result = runner.train(["trainer.steps=1", "run.dir=a"], quiet=True)
    assert isinstance(result, runner.Result)
    assert result == project.read_json("a/result.json")
    assert result.status == result["status"] == f"{result.status}" == "finished"
    assert (result.steps, result.best["metric"]) == (1, "val/loss")
    assert result.metrics["val/loss"] == result.best["value"]


def test_a_batch_result_has_its_arguments_as_attributes():
    given = {"count": 2, "extras": {"lengths": 3}, "values": {"penalty": torch.ones(())}}
    given |= {name: torch.ones(()) for name in ("loss", "output", "target", "weight")}
    result = runner.BatchResult(**given)
    assert {name: getattr(result, name) for name in given} == given


def test_fit_and_evaluate_take_the_loader_keywords():
    """They go through `**loading`, so no signature shows them."""
    data = torch.utils.data.TensorDataset(torch.ones(70, 2), torch.arange(70) % 2)
    model = torch.nn.Linear(2, 2)
    trainer = runner.Trainer(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    trainer.fit(data, epochs=1)
    assert trainer.counter.step == 3
    trainer.fit(data, epochs=1, batch_size=8, shuffle=False, drop_last=True, workers=0)
    assert (trainer.counter.step, trainer.status) == (8, "finished")
    assert "val/loss" in trainer.evaluate(data, batch_size=8)


def test_the_module_runs_as_the_command(project):
    assert project.run("--version").out == f"runner {runner.__version__}\n"
