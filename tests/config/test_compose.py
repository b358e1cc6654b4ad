from dataclasses import replace
from datetime import datetime

import pytest

from runner.common.files.yaml_files import read_yaml, to_yaml
from runner.common.trees import lookup
from runner.config import Composer, compose
from runner.config.overrides import parse_overrides
from runner.errors import ConfigError, RunnerWarning

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.needs("vision")
@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        (["optimizer.lr=3e-4"], "optimizer.lr", 0.0003),
        (["optimizer.lr=.5"], "optimizer.lr", 0.5),
        (["trainer.steps=1e4"], "trainer.steps", 10_000),
        (["trainer.steps=10_000"], "trainer.epochs", None),
        (["trainer.epochs", "=", "3"], "trainer.epochs", 3),
        (["trainer.compile=yes"], "trainer.compile", True),
        (["trainer.clip_norm=None"], "trainer.clip_norm", None),
        (["trainer.precision=16"], "trainer.precision", "fp16"),
        (["model.hidden=[64,", "32]"], "model.hidden", [64, 32]),
        (["model.hidden=128"], "model.hidden", [128]),
        (["model.hidden=[]"], "model.hidden", []),
        (["model.hidden.0=7"], "model.hidden", [7]),
        (["run.name=007"], "run.name", "007"),
        (["run.name=lr=0.1 (größer)"], "run.name", "lr=0.1 (größer)"),
        (["run.name='a,b'"], "run.name", "a,b"),
        ([r"run.dir=C:\new\table"], "run.dir", r"C:\new\table"),
        (["hydra.run.dir=here", "hydra.job.chdir=false"], "run.dir", "here"),
        (["~model.dropout"], "model.dropout", None),
        (["~hooks.summary"], "hooks.summary", None),
        (["hooks.log=null", "hooks.log.every=5"], "hooks.log.unit", "step"),
        (["+model.extra=1"], "model.extra", 1),
        (["scheduler=null"], "scheduler", None),
        (["+experiment=digits_ctc"], "task._target_", "runner.tasks.CTC"),
        (["experiment=digits_ctc", "trainer.steps=5"], "trainer.epochs", None),
        (["model.width=3", "model._target_=my.Net"], "model", {"_target_": "my.Net", "width": 3}),
        (["optimizer._target_=x.Y"], "optimizer", {"_target_": "x.Y"}),
        (["seed=4", "split.seed=${seed}"], "data.split.seed", 4),
    ],
)
def test_values_as_people_type_them(words, key, value):
    found = lookup(compose(words).values, key, None)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("words", "task", "evaluators"),
    [
        ([], "Classification", ["classification_error"]),
        (["data=diabetes"], "Regression", ["regression"]),
        (
            ["task=multilabel", "data=diabetes"],
            "MultiLabel",
            ["precision_recall", "classification_error"],
        ),
        (["data=breast_cancer", "evaluators=[sum]"], "Binary", ["sum"]),
        (["data=diabetes", "+evaluators=sum"], "Regression", ["regression", "sum"]),
        (["evaluators=[]"], "Classification", []),
        (["data=mine"], "Classification", ["classification_error"]),
        (["data=mine", "task=regression"], "Regression", ["regression"]),
        (["data=numbers"], "Regression", ["regression"]),
    ],
)
def test_data_brings_its_task_and_a_task_its_evaluators(project, words, task, evaluators):
    project.write("conf/data/mine.yaml", "_target_: my.Data")
    project.write("conf/data/numbers.yaml", "defaults: [/task: regression]\n_target_: my.Data")
    config = compose(words)
    assert lookup(config.values, "task._target_") == f"runner.tasks.{task}"
    assert list(lookup(config.values, "evaluators")) == evaluators


@pytest.mark.needs("tables")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model=tabular", "data.path=x.csv", "data.target=y"], "add data=table"),
        (["data.target=y"], "add data=table"),
        ([__file__], "write: data.path="),
        (["trainer.epoch=3"], "Did you mean 'trainer.epochs'"),
        (["+trainer.epoch=3"], "Did you mean 'trainer.epochs'"),
        (["trianer.epochs=3"], "Did you mean 'trainer.epochs'"),
        (["trainer.max_epochs=3"], "Did you mean 'trainer.epochs'"),
        (["trainer.batch_size=3"], "Did you mean 'loader.batch_size'"),
        (["lr=0.1"], "Did you mean 'optimizer.lr'"),
        (["+epochs=3"], "Did you mean 'trainer.epochs'"),
        (["modle=cnn"], "Did you mean 'model'"),
        (["model=mlpp"], "Did you mean 'mlp'"),
        (["model=my.Net"], "model._target_=my.Net"),
        (["model=my.pyramid.Net"], "model._target_=my.pyramid.Net"),
        (["model=nets/my.py"], "model._target_=nets.my.CLASS"),
        (["model=my.py:Net"], "model._target_=my.Net"),
        (["data=arrays", "data.target=label"], "use data=table"),
        (["model.hiden=[3]"], "Did you mean 'model.hidden'"),
        (["evaluators=[clasification_error]"], "Did you mean 'classification_error'"),
        (["evaluators.sum.of=label"], r"\+evaluators=sum"),
        (["hooks.evalute.every=2"], "Did you mean 'hooks.evaluate'"),
        (["hooks.evaluate.evry=2"], "Did you mean 'hooks.evaluate.every'"),
        (["hooks.evaluate.unit=stp"], "Did you mean 'step'"),
        (["hooks.evaluate.every=0.5"], "unit=step"),
        (["scheduler.warmup=3"], "scheduler=NAME"),
        (["trainer.epochs=many"], "must be a whole number"),
        (["trainer.epochs=0"], "1 or more"),
        (["trainer.epochs=true"], "must be a whole number"),
        (["trainer.epochs=null"], "no budget"),
        (["trainer.epochs=2", "trainer.steps=2"], "Both trainer.epochs and trainer.steps"),
        (["optimizer.lr=-1"], "at least 0"),
        (["optimizer.lr=nan"], "must be a number"),
        (["optimizer.lr=0,001"], "optimizer.lr=0.001"),
        (["split.val=20"], "below 1"),
        (["trainer=3"], "is a section"),
        (["model.hidden=64,32"], r"'model.hidden=\[64,32\]'"),
        (["model.hidden=[64"], "brackets"),
        (["--epochs", "3"], "trainer.epochs=3"),
        (["trainer.epochs", "3"], "trainer.epochs=3"),
        (["data=table"], "data.path needs a value"),
        (["seed=${split.sed}"], r"Did you mean \$\{split.seed\}"),
        (["seed=${oc.env:NOT_SET_ANYWHERE}"], "give a default"),
        (["hydra.job.chdir=true"], "run.dir"),
        (["hydra/launcher=submitit_slurm"], "launcher=slurm"),
    ],
)
def test_a_mistake_names_its_fix(words, message):
    with pytest.raises(ConfigError, match=message) as caught:
        compose(words)
    assert len(str(caught.value).splitlines()) <= 5


def test_a_projects_files_win(project):
    project.write("conf/model/mlp.yaml", "_target_: my.Net")
    project.write("elsewhere/model/mlp.yaml", "_target_: other.Net")
    project.write("conf/config.yaml", "defaults: [data: diabetes]\ntrainer: {steps: 9}")
    project.write("conf/long.yaml", "defaults: [config, _self_]\ntrainer: {epochs: 99}")
    config = compose()
    assert (lookup(config.values, "model"), lookup(config.values, "trainer.epochs")) == (
        {"_target_": "my.Net"},
        None,
    )
    assert lookup(config.values, "task._target_").endswith("Regression")
    assert lookup(compose(config_dir="elsewhere").values, "model._target_") == "other.Net"
    long = compose(config_name="long")
    assert (long.settings.trainer.epochs, long.settings.trainer.steps) == (99, None)
    assert long.choices["data"] == "diabetes"


@pytest.mark.needs("vision")
def test_a_choice_on_the_command_line_replaces_an_object_from_a_file(project):
    project.write("conf/config.yaml", "model: {_target_: my.Net, width: 3}")
    assert lookup(compose().values, "model") == {"_target_": "my.Net", "width": 3}
    assert "width" not in lookup(compose(["model=cnn"]).values, "model")


def test_groups_and_keys_of_ones_own(project):
    project.write("conf/config.yaml", "defaults: [size: small]\nmodel: {hidden: '${size.widths}'}")
    project.write("conf/size/small.yaml", "widths: [4]")
    project.write("conf/size/big.yaml", "widths: [400]")
    assert lookup(compose(["size=big"]).values, "model.hidden") == [400]
    with pytest.warns(RunnerWarning, match="Nothing reads the key 'ticket'"):
        assert lookup(compose(["+ticket=7"]).values, "ticket") == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {epoch: 3}", "(?s)Did you mean 'trainer.epochs'.*conf/experiment/mine.yaml"),
        ("trainr: {epochs: 3}", "Did you mean 'trainer.epochs'"),
        ("trainer.epochs: 3", "nested keys"),
        ("trainer: {epochs: 3, steps: 3}", "Both .* in conf/experiment/mine.yaml"),
        ("model: cnn", r"defaults: \[model: cnn\]"),
        ("defaults: [override /model: mlq]", "Did you mean 'mlp'"),
        ("trainer:\n\tepochs: 3", "(?s)line 2.*not tabs"),
        ("seed: 1\nseed: 2", "line 2: the key 'seed' stands twice"),
        ('run: {dir: "C:\\Users"}', "single quotes"),
        ("facts: 3", "(?s)facts is read from the data.*conf/experiment/mine.yaml"),
        ("seed:1", "space after each colon"),
    ],
)
def test_a_mistake_in_a_file_names_it(project, text, message):
    project.write("conf/experiment/mine.yaml", text)
    with pytest.raises(ConfigError, match=message):
        compose(["experiment=mine"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_yaml_saved_on_windows(project, encoding):
    text = "# @package _global_\r\nrun:\r\n  name: Größe €\r\noptimizer:\r\n  lr: 1e-2\r\n"
    project.write("conf/hooks/mine.yml", "").write_bytes(text.encode(encoding))
    config = compose(["hooks=mine"])
    assert (lookup(config.values, "run.name"), lookup(config.values, "optimizer.lr")) == (
        "Größe €",
        0.01,
    )


def test_written_yaml_reads_back_the_same(project):
    tree = {"texts": ["1e3", "007", "no", "null", "2026-01-01", "1:30", "a: b", "é\n"], "n": 1e-8}
    assert read_yaml(project.write("it.yaml", to_yaml(tree))) == tree


def test_values_from_the_environment_are_used_but_not_shown(monkeypatch):
    monkeypatch.setenv("EPOCHS", "7")
    config = compose(["trainer.epochs=${oc.env:EPOCHS}", "seed=${trainer.epochs}"])
    assert (lookup(config.values, "trainer.epochs"), lookup(config.values, "seed")) == (7, 7)
    assert config.shown["trainer"]["epochs"] == "${oc.env:EPOCHS}"
    assert config.shown["seed"] == "${trainer.epochs}"


@pytest.mark.needs("language", "tables", "vision")
@pytest.mark.slow
def test_every_built_in_option_composes():
    composer = Composer()
    for group in composer.sources.groups():
        for option in composer.sources.options(group):
            try:
                chosen = composer.compose([f"{group}={option}"]).choices[group]
            except ConfigError as error:
                assert "needs a value" in str(error)
            else:
                assert option in chosen


def test_a_composer_keeps_its_time_and_its_configs_apart():
    composer = Composer(now=datetime(2001, 2, 3))
    words = ["run.name=${now:%Y}", "model.hidden.0=7"]
    first = composer.compose_parsed(parse_overrides(words), ["recorded"])
    assert (first.settings.run.name, first.overrides) == ("2001", ["recorded"])
    assert composer.compose().settings.model["hidden"] == [64]


@pytest.mark.needs("tables")
def test_a_section_can_be_read_while_the_rest_is_incomplete():
    overrides = parse_overrides(["data=table", "sweep.trials=3"])
    assert Composer().unchecked_section("sweep", overrides)["trials"] == 3


NETS = """
class Net:
    def __init__(self, width=8, depth=1): ...
class Sub(Net): ...
class Flat:
    def __init__(self, width=8, hidden=None): ...
def plain(params, lr): ...
def free(params): ...
def wrapper(params, **options): ...
"""


def test_a_changed_target_keeps_the_users_arguments_that_it_takes(project):
    project.write("nets.py", NETS)
    project.write("conf/model/net.yaml", "{_target_: nets.Net, width: 512, depth: 3}")
    project.write(
        "conf/experiment/flat.yaml",
        "defaults: [override /model: net]\nmodel: {_target_: nets.Flat}",
    )

    def arguments(config):
        return {key: value for key, value in config.values["model"].items() if key != "_target_"}

    assert arguments(compose(["model=net", "model._target_=nets.Sub"])) == {
        "width": 512,
        "depth": 3,
    }
    assert arguments(compose(["experiment=flat"])) == {"width": 512}
    assert arguments(compose(["model._target_=nets.Flat"])) == {}  # `hidden` is the built-in MLP's.
    for words, kept in [([], {}), (["model.hidden=[5]"], {"hidden": [5]})]:
        stored = replace(compose(words), origins={})
        assert arguments(Composer().revise(stored, ["model._target_=nets.Flat"])) == kept


@pytest.mark.parametrize(
    ("target", "file", "lr"),
    [
        ("torch.optim.Adadelta", "{}", 1.0),
        ("torch.optim.Adadelta", "optimizer: {lr: 0.5}", 0.5),
        ("nets.plain", "{}", 1e-3),
        ("nets.free", "{}", None),
        ("nets.wrapper", "{}", None),
    ],
)
def test_an_optimizer_keeps_its_own_rate_unless_the_user_set_one(project, target, file, lr):
    project.write("nets.py", NETS)
    project.write("conf/config.yaml", file)
    expected = {"_target_": target} | ({"lr": lr} if lr else {})
    assert compose([f"optimizer._target_={target}"]).values["optimizer"] == expected


def test_an_optimizer_that_would_be_ignored_is_refused(project):
    several = "optimizers: {all: {match: '*', _target_: torch.optim.SGD}}"
    project.write("conf/config.yaml", "optimizer: {lr: 0.5}")
    project.write("conf/experiment/several.yaml", several)
    project.write("conf/experiment/both.yaml", several + "\noptimizer: {lr: 0.1}")
    assert compose(["experiment=several"]).settings.optimizer is None
    with pytest.raises(ConfigError, match="`optimizer` would have no effect"):
        compose(["experiment=both"])
