"""What a Hydra project brings: resolvers, the ConfigStore, search paths and `${hydra:...}`."""

import copy
import shutil

import pytest
import torch
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

import runner
from runner.common.files.yaml_files import read_yaml
from runner.config import Composer, compose
from runner.config.schema import suggest_key
from runner.errors import ConfigError, RunnerWarning

EXTRAS = """
import enum, pathlib, uuid
from dataclasses import dataclass, field
from typing import Any

import torch
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

OmegaConf.register_new_resolver("mul", lambda a, b: a * b)
OmegaConf.register_new_resolver("unique", lambda: uuid.uuid4().hex)
OmegaConf.register_new_resolver("sibling", lambda name, _parent_: _parent_[name])


class Size(enum.Enum):
    small = 1
    large = 2


def net(inputs, outputs, width=4, size=None, notes=None, tag=None):
    if notes:
        pathlib.Path(notes, f"{tag}.txt").touch()
    layers = torch.nn.Linear(inputs, width), torch.nn.Linear(width, outputs)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)


@dataclass
class Net:
    _target_: str = "extras.net"
    inputs: int = "${facts.features}"
    outputs: int = "${facts.outputs}"
    width: int = "${mul:${facts.outputs},2}"
    size: Size = Size.small
    notes: str = "${hydra:runtime.output_dir}"
    tag: str = "${unique:}"


@dataclass
class Database:
    port: int = 5
    rate: float = 1.0
    user: str = MISSING


@dataclass
class Main:
    defaults: list[Any] = field(default_factory=lambda: [{"model": "net"}, "_self_"])
    seed: int = 7


store = ConfigStore.instance()
store.store(group="model", name="net", node=Net)
store.store(group="db", name="schema", node=Database)
store.store(name="main", node=Main)
"""
SHORT = ["data=breast_cancer", "trainer.steps=3", "trainer.device=cpu"]
pytestmark = pytest.mark.filterwarnings("ignore:Nothing reads the key")


@pytest.fixture(autouse=True)
def _extras(project, monkeypatch):
    project.write("extras.py", EXTRAS)
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", copy.deepcopy(store.repo))
    monkeypatch.setattr(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))


def refusal(*words, **options):
    with pytest.raises(ConfigError) as raised:
        compose(*words, **options)
    return str(raised.value)


@pytest.mark.parametrize("file", ["config.yaml", "experiment/mine.yaml"])
def test_a_file_imports_what_its_own_defaults_list_needs(project, file):
    project.write("conf/experiment/mine.yaml", "seed: 1")
    project.write(f"conf/{file}", "imports: [extras]\ndefaults: [{override /model: net}]")
    assert compose(["experiment=mine"]).values["model"]["_target_"] == "extras.net"


def test_an_unknown_resolver_or_module_is_named_with_the_fix():
    assert "--import my.resolvers" in refusal(["optimizer.lr=${mul:2,3}"])
    assert "--import my.resolvers" in refusal(["model.hidden=[${mul:${facts.outputs},3}]"])
    assert "Did you mean ${oc.env:...}?" in refusal(["run.name=${env:HOME}"])
    assert "Did you mean 'extras'?" in refusal(["+imports=extra"])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${mul:${seed},${mul:${seed},2}}", 18),
        ("[${mul:${seed},2},{a:${mul:${seed},3}}]", [6, {"a": 9}]),
        ("'a,${oc.select:none,${seed}}'", "a,3"),
        ("${oc.env:NOT_SET,${oc.env:NOR_THIS,x}}/${seed}", "x/3"),
        ("${trainer.${which}}", 2),
    ],
)
def test_an_override_may_nest_interpolations(text, value):
    words = ["+imports=extras", "seed=3", "trainer.epochs=2", "+which=epochs", f"+mine={text}"]
    assert compose(words).values["mine"] == value


def test_a_call_is_repeated_only_when_what_it_reads_changes():
    words = ["+imports=extras", "+a=${unique:}", "+b=${mul:${seed},2}", "+c=${sibling:seed}"]
    first = compose(words)
    later = Composer().revise(first, ["seed=4"]).values
    assert (later["a"], later["b"], later["c"]) == (first.values["a"], 8, 4)
    assert compose(words).values["a"] != first.values["a"]


def test_a_dataclass_gives_defaults_and_types_to_a_file(project):
    project.write("conf/config.yaml", "imports: [extras]\ndefaults: [{db: local}]")
    project.write("conf/db/local.yaml", "defaults: [schema]\nuser: 12\nrate: ${seed}")
    assert repr(compose(["db.port='6'"]).values["db"]) == "{'port': 6, 'rate': 0.0, 'user': '12'}"
    assert "db.port doesn't fit its field in Database" in refusal(["db.port=many"])
    assert "no key 'db.prot'. Did you mean 'port'?" in refusal(["db.prot=1"])
    assert "db.user needs a value" in refusal(["db=schema"])
    assert "expected one of [small, large]" in refusal(["model=net", "model.size=huge"])
    assert compose(["+db.more=1"]).values["db"]["more"] == 1


def test_the_main_config_may_be_a_dataclass():
    config = compose(["+imports=extras"], config_name="main")
    assert (config.settings.seed, config.choices["model"]) == (7, "net")


def test_the_first_folder_that_has_a_file_wins(project):
    places = ["one", "two", "conf", "three", "package/conf"]
    for number, place in enumerate(places):
        for name in "abcde"[: number + 1]:
            project.write(f"{place}/{name}/it.yaml", f"place: {place}")
    project.write("package/__init__.py", "raise SystemExit('This is not to be run.')")
    project.write(
        "conf/config.yaml",
        "more: three\nhydra: {searchpath: ['file://${more}', pkg://package.conf]}",
    )
    values = compose([f"+{name}=it" for name in "abcde"], ["two", "one"]).values
    assert [values[name]["place"] for name in "abcde"] == places
    assert compose(["hydra.searchpath=[package/conf]", "+d=it"]).values["d"]["place"] == places[-1]
    with pytest.warns(RunnerWarning, match="hydra.searchpath has pkg://absent"):
        compose(["hydra.searchpath=[pkg://absent]"])


@pytest.mark.needs("vision")
def test_choices_are_available_as_in_hydra(project):
    project.write("conf/config.yaml", "defaults: [{db: null}]")
    name = "run.name=${hydra:runtime.choices.model}-${hydra:runtime.choices.db}"
    assert compose(["model=cnn", name]).settings.run.name == "cnn-None"
    assert "Did you mean 'model'?" in refusal(["run.name=${hydra:runtime.choices.modle}"])
    assert "named after it" in refusal(["run.dir=${hydra:runtime.output_dir}/x"])


def test_self_first_yields_only_to_the_options_that_the_file_chooses(project):
    project.write("conf/data/mine.yaml", "{_target_: my.data, size: 2}")
    text = "defaults: [_self_, data: mine]\ndata: {size: 1}\noptimizer: {lr: 0.5}"
    project.write("conf/config.yaml", text)
    values = compose().values
    assert (values["data"]["size"], values["optimizer"]["lr"]) == (2, 0.5)


def test_a_foreign_conf_gets_all_its_problems_at_once(project):
    project.write(
        "conf/config.yaml",
        """
defaults: [{override hydra/launcher: submitit_slurm}]
hydra: {job: {chdir: true}}
trainer: {max_epochs: 3, gradient_clip_val: 1, min_epochs: 1}
root: ${nowhere}
""",
    )
    message = refusal()
    for part in ("launcher=slurm", "chdir=false", "trainer.epochs", "trainer.clip_norm"):
        assert part in message
    for part in ("6 problems", "There is no key 'trainer.min_epochs'.", "${nowhere}"):
        assert part in message
    assert "4 problems" in refusal(["hydra.job.chdir=false", "hydra/launcher=basic"])


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("trainer.max_grad_norm", "trainer.clip_norm"),
        ("trainer.val_check_interval", "hooks.evaluate.every"),
        ("eval.batch_size", "loader.eval_batch_size"),
        ("lr_scheduler.name", "scheduler"),
        ("training.epochs", "trainer.epochs"),
        ("trainer.min_epochs", None),
        ("trainer.min_steps", None),
        ("backbone.name", None),
        ("sampling.steps", None),
    ],
)
def test_advice_for_a_foreign_key_names_the_right_one_or_none(key, meant):
    assert suggest_key(key) == meant


@pytest.mark.needs("vision")
def test_a_dict_says_what_words_would():
    given = {
        "model": "cnn",
        "optimizer": {"_target_": torch.optim.SGD, "lr": 1e-5, "momentum": 0.9},
        "run.name": "1e3, 'null'",
        "mine": {"list": [1, "2", None, {"a": True}], "same": "${seed}"},
    }
    values = compose(given).values
    assert values["model"] == compose(["model=cnn"]).values["model"]
    assert values["optimizer"] == {"_target_": "torch.optim.sgd.SGD", "lr": 1e-5, "momentum": 0.9}
    assert values["run"]["name"] == given["run.name"]
    assert values["mine"] == given["mine"] | {"same": 0}
    assert compose(OmegaConf.create({"trainer": {"steps": 4}})).settings.trainer.steps == 4
    assert "Did you mean 'trainer.epochs'?" in refusal({"trainer": {"epohcs": 1}})
    assert "can't be stored with the run" in refusal({"model": torch.nn.Linear(1, 1)})
    assert "can't be imported by name" in refusal({"loader.collate": lambda rows: rows})


def test_train_takes_a_dict(project):
    runner.train([*SHORT, "optimizer.lr=0.1", "run.dir=words"], quiet=True)
    given = {"data": "breast_cancer", "trainer": {"steps": 3, "device": "cpu"}, "optimizer.lr": 0.1}
    runner.train(given | {"run": {"dir": project.path / "dict"}}, quiet=True)
    assert project.weights("dict") == project.weights("words")


@pytest.mark.slow
def test_imports_and_the_output_folder_follow_a_run_through_every_command(project):
    command = ["train", "--import", "extras", "model=net", *SHORT, "run.dir=first"]
    project.run(*command)
    assert "nothing to do" in project.run(*command).out
    [note] = (project.path / "first").glob("*.txt")
    note.unlink()
    shutil.move(project.path / "first", project.path / "moved")
    (project.path / "extras.py").unlink()  # The run has a copy.
    project.run("resume", "moved", "trainer.steps=5")
    project.run("eval", "moved")
    assert [path.name for path in (project.path / "moved").glob("*.txt")] == [note.name]
    assert not (project.path / "first").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "runs"),
    [
        (["sweep", "seed=1,2", "sweep.dir=out"], 2),
        (["train", "trainer.devices=2", "run.dir=out"], 1),
    ],
)
def test_trials_and_ranks_have_the_imports_and_one_value_for_each_call(project, words, runs):
    project.run(*words, "--import", "extras", "model=net", *SHORT)
    notes = list((project.path / "out").rglob("*.txt"))
    assert len(notes) == runs
    for note in notes:
        model = read_yaml(note.with_name("config.yaml"))["model"]
        assert (model["tag"], model["width"]) == (note.stem, 4)
