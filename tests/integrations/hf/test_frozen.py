"""Frozen pretrained weights: stored by reference, and their output computed once."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.errors import ConfigError

pytestmark = [pytest.mark.needs("language", "tables"), pytest.mark.slow]

QA = ("data=table", "data.path=qa.jsonl", "data.target=answer", "data.text=question")
PROBE = (*QA, "freeze=[bert.embeddings,bert.encoder]", "optimizer.lr=1e-2")
QUERY = "encoder.layer.0.attention.self.query.weight"
HOOKS = """
import runner

class Thaw(runner.Hook):
    def on_epoch_start(self, trainer):
        trainer.model.requires_grad_(trainer.counter.epoch >= 1)
        trainer.model.classifier.requires_grad_()

class Halve(runner.Hook):
    def on_epoch_end(self, trainer):
        trainer.model.bert.encoder.layer[0].intermediate.dense.weight.data.mul_(0.5)
"""


def stored(run):
    return {name for file in Path(run).rglob("*.safetensors") for name in load_file(file)}


def test_frozen_weights_are_a_reference_that_is_checked(project, tiny, pairs, train):
    words = (*tiny("bert", seed=2), *PROBE, "task.ema=0.5")
    train(*words, "trainer.steps=6", run="straight")
    train(*words, "trainer.steps=4")
    assert not any("encoder" in name for name in stored("run"))
    original = load_file("bert/model.safetensors")[QUERY]
    runner.export("run", "exported", format="hf", quiet=True)
    assert load_file("exported/model.safetensors")[f"bert.{QUERY}"].equal(original)

    shutil.move("bert", "moved")
    with pytest.raises(ConfigError, match="reference to .*bert, which can't be read"):
        runner.evaluate("run", quiet=True)
    runner.evaluate("run", overrides=["model.base=moved"], quiet=True)
    tiny("bert", seed=1)
    for command in (runner.evaluate, lambda run: runner.resume(run, ["trainer.steps=6"])):
        with pytest.raises(ConfigError, match="has other weights now"):
            command("run")
    runner.resume("run", ["trainer.steps=6", "model.base=moved"], quiet=True)
    assert project.weights("run") == project.weights("straight")

    # Fine-tuning from the probe gets its frozen weights, and not those of the new model.name.
    train(*words[:2], *QA, "init_from=run", "optimizer.lr=0", "trainer.steps=1", run="tuned")
    assert load_file("tuned/weights/last.safetensors")[f"bert.{QUERY}"].equal(original)


@pytest.mark.parametrize("words", [PROBE, (*QA, "model.lora.r=2")], ids=["freeze", "lora"])
def test_no_reference_leads_into_a_run(project, tiny, pairs, train, words):
    train(*tiny("bert"), *QA, "trainer.steps=1", run="first")
    runner.export("first", "model", format="hf", quiet=True)
    shutil.move("model", "first/model")
    train("model=hf", "model.name=first/model", *words, "trainer.steps=1")
    before = runner.evaluate("run", quiet=True)
    shutil.rmtree("first")
    assert runner.evaluate("run", quiet=True) == before
    runner.resume("run", ["trainer.steps=2"], quiet=True)
    runner.export("run", "exported", format="hf", quiet=True)


def test_weights_that_a_hook_changes_are_stored(project, tiny, pairs, train):
    project.write("changes.py", HOOKS)
    train(*tiny("bert"), *PROBE, "hooks.own._target_=changes.Halve", "trainer.epochs=1")
    name = "encoder.layer.0.intermediate.dense.weight"
    found = runner.load("run", weights="last").model.bert.state_dict()[name]
    assert found.equal(load_file("bert/model.safetensors")[name] / 2)


def test_the_best_weights_can_be_from_before_unfreezing(project, tiny, pairs, train):
    project.write("changes.py", HOOKS)
    ties = ("monitor.metric=val/accuracy", "split.test=0.2")
    train(*tiny("bert"), *PROBE, *ties, "hooks.own._target_=changes.Thaw", "trainer.epochs=4")
    original = load_file("bert/model.safetensors")[QUERY]
    assert runner.load("run", weights="best").model.bert.state_dict()[QUERY].equal(original)
    assert not runner.load("run", weights="last").model.bert.state_dict()[QUERY].equal(original)


@pytest.mark.parametrize(
    ("freeze", "dropout", "cut"),
    [
        ("[bert]", 0.0, "all before dropout"),
        ("[bert.embeddings,bert.encoder.layer.0,bert.encoder.layer.1]", 0.0, "all"),
        ("[bert]", 0.1, None),
    ],
    ids=["head", "first layers", "dropout"],
)
def test_padded_and_packed_texts_are_computed_once(project, tiny, pairs, freeze, dropout, cut):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3}
    chances = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    words = [*tiny("bert", **sizes, **chances), *QA, f"freeze={freeze}", "optimizer=sgd"]
    words += ["loader.batch_size=4", "split.val=0.3", "hooks.summary=null", "optimizer.lr=0.01"]
    runner.train([*words, "run.dir=kept"], quiet=True)
    runner.train([*words, "run.dir=plain", "trainer.cache_frozen=false"], quiet=True)
    said = " ".join(Path("kept/train.log").read_text().split())
    assert "For validation, the frozen part is computed once" in said
    assert "From step" not in said
    assert (f"training, the frozen part is computed once: {cut}" if cut else "as dropout") in said
    kept, plain = (load_file(f"{run}/weights/last.safetensors") for run in ("kept", "plain"))
    torch.testing.assert_close(kept, plain)
    losses = ([row.get("val/loss", 0) for row in project.rows(run)] for run in ("kept", "plain"))
    assert next(losses) == pytest.approx(next(losses), rel=1e-5)
    runner.train([*words, "run.dir=halves", "trainer.epochs=1"], quiet=True)
    runner.resume("halves", ["trainer.epochs=3"], quiet=True)
    assert project.weights("halves") == project.weights("kept")
