"""What an earlier release began goes on with the defaults that it began with."""

import json
import pkgutil
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import runner
from runner.common import plugins
from runner.errors import ConfigError
from runner.store import migrations

pytestmark = pytest.mark.needs("tables")

STORED = Path(__file__).parents[1] / "stored"
RELEASED_TARGETS = """
Task data.arrays.load_arrays data.bundled.breast_cancer data.bundled.diabetes data.bundled.digits
data.conll.load_conll data.images.load_images data.mnist.load_mnist data.none.no_data
data.strips.digit_sequences data.strips.digit_sets data.table.load_table data.text.load_text
data.tokens.load_tokens engine.muon.MuonWithAdamW engine.muon_fp32.Float32Muon
engine.schedulers.Cosine engine.schedulers.OneCycle engine.soap.SOAP evaluators.AveragePrecision
evaluators.CTCEditDistance evaluators.Chunk evaluators.ClassificationError
evaluators.ConfusionMatrix evaluators.IoU evaluators.LastColumnAUC evaluators.LastColumnSum
evaluators.Perplexity evaluators.PrecisionRecall evaluators.Regression evaluators.Sum
evaluators.TextMatch evaluators.TorchMetric hooks.Evaluate hooks.loggers.CSV hooks.loggers.MLflow
hooks.loggers.TensorBoard hooks.loggers.WandB hooks.samples.Samples
integrations.lightning.LightningTask models.cnn.CNN models.gan.GAN models.gpt.GPT
models.hf.load_classifier models.hf.load_model models.mlp.MLP models.resnet.ResNet
models.strip_readers.CRNN models.strip_readers.Spotter models.tabular.Tabular sweep.launchers.Local
sweep.launchers.Ray sweep.launchers.Slurm tasks.Binary tasks.CTC tasks.CausalLM tasks.Classification
tasks.EMA tasks.Language tasks.MultiLabel tasks.Regression tasks.Seq2Seq tasks.Tagging
tasks.adversarial.Adversarial
"""
RELEASED_PREPROCESSINGS = """
data.tokenised_text.TokenisedText data.text.TextPreprocessing data.bundled.ScaledArrays
data.images.preprocessing.ImagePreprocessing data.conll.loading.TagPreprocessing
data.arrays.preprocessing.ArrayPreprocessing data.arrays.preprocessing.SeveralArrays
data.table.tokens.TokenPreprocessing data.table.prompts.PromptPreprocessing
data.table.preprocessing.TablePreprocessing data.tokens.preprocessing.TokenIds
"""
OLD_MODEL = """
defaults: [{override /model: cnn}]
imports: [mine]
model: {_target_: runner.models.cnn.CNN}
"""


@pytest.mark.needs("language", "vision")
def test_every_name_that_a_release_stored_resolves():
    released = [f"runner.{name}" for name in (RELEASED_TARGETS + RELEASED_PREPROCESSINGS).split()]
    by_kind = migrations._PREPROCESSING_BY_KIND.values()
    for name in (*map(migrations.current_name, released), *migrations.MOVED.values(), *by_kind):
        _, package, domain, *_ = f"{name}.".split(".")
        if package != "domains" or domain in plugins.installed():
            assert pkgutil.resolve_name(name), name


def as_released(file):
    """Turns a record that was made today into one of the release."""
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"defaults": 2}))


@pytest.mark.slow
@pytest.mark.needs("vision")
def test_old_names_serve_an_old_sweep_and_its_trials_but_no_new_run(project):
    project.write("mine.py", "from runner.models.cnn import CNN")
    project.write("conf/experiment/old.yaml", "# @package _global_" + OLD_MODEL)
    words = ["experiment=old", "trainer.steps=2", "scheduler=cosine"]
    words.append("scheduler._target_=runner.engine.schedulers.Cosine")
    refused = project.run("train", *words, "run.dir=new", code=2).err
    assert "'runner.models.cnn', which has moved. Import 'runner.domains.vision" in refused
    assert "Traceback" not in refused and not Path("new").exists()

    project.env["RUNNER_OLD_NAMES"] = "1"  # Stands in for the release, which had those names.
    project.run("sweep", *words, "seed=0,1", "sweep.dir=old")
    del project.env["RUNNER_OLD_NAMES"]
    as_released("old/sweep.json")
    sweep = project.run("resume", "old", "seed=2", "--json").json
    assert [trial["status"] for trial in sweep["trials"]] == ["finished"] * 3
    assert "runner.optim.schedulers.Cosine" in sweep["best"]["command"] and not sweep["caveats"]
    again = project.run("sweep", *words, "seed=0,1,2", "sweep.dir=old")
    assert "no trials left" in again.err + again.out
    assert project.run("rerun", "old/002", "--json").json["rerun"]["same_weights"]


@pytest.mark.slow
@pytest.mark.needs("tables")
def test_a_move_is_no_difference_between_runs(project):
    shutil.copytree(STORED / "format-2/tabular", ".", dirs_exist_ok=True)
    project.run("rerun", "run", "run.dir=again", "hooks.stopper=null", "--trust")
    assert "runner.domains.tables" in Path("again/config.yaml").read_text()
    compared = project.run("compare", "run", "again").out
    assert "again" in compared and "data._target_" not in compared


def test_a_newer_key_that_the_user_sets_is_a_change(project):
    shutil.copytree(STORED / "format-1/table", ".", dirs_exist_ok=True)
    words = json.loads(Path("run/run.json").read_text())["overrides"]
    with pytest.raises(ConfigError, match=r"config:\n  data.clip: False -> True\nChoose"):
        runner.train([*words, "data.clip=true"], quiet=True)
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("data: {revision: 2}")
    with pytest.raises(ConfigError, match=r"config:\n  data.revision: 1 -> 2\nChoose"):
        runner.train(words, quiet=True)


@pytest.mark.slow
def test_later_trials_of_a_sweep_are_like_its_first_and_so_is_its_command(project):
    shutil.copytree(STORED / "format-2/folds", ".", dirs_exist_ok=True)
    sweep = runner.sweep.resume("run", quiet=True, trust=True)
    first, last = (project.read_json(f"run/00{n}/preprocessing.json") for n in (1, 3))
    assert first["classes"] == last["classes"] == ["left", "Stayed", "stayed"]

    words = shlex.split(sweep.best["command"])[2:]
    runner.train([*words, "run.dir=again"], quiet=True)
    assert yaml.safe_load(Path("again/config.yaml").read_text())["allow"] == ["all"]
    assert project.read_json("again/preprocessing.json")["classes"] == first["classes"]
