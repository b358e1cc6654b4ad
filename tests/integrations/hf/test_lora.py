import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import runner
from runner.errors import ConfigError

pytestmark = pytest.mark.needs("language", "tables")

QA = ("data=table", "data.path=qa.jsonl", "data.target=answer")
CAUSAL = ("task=causal_lm", *QA, "data.prompt=question", "evaluators=[]")
LORA = ("model.lora.r=2", "optimizer.lr=1e-2")
IDS = torch.tensor([[1, 40, 50, 60, 2]])


def stored(run):
    names = {name for file in Path(run).rglob("*.safetensors") for name in load_file(file)}
    return {name for name in names if name.endswith((".weight", ".bias"))}


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["model.dtype=bf16", "task.ema=0.5"]], ids=["fp32", "bf16"])
def test_only_the_adapter_is_stored_and_its_base_is_checked(project, tiny, pairs, train, more):
    words = (*tiny("gpt2"), *CAUSAL, *LORA, "model.lora.dropout=0.1", *more)
    train(*words, "trainer.steps=6", run="straight")
    train(*words, "trainer.steps=2")
    assert stored("run")
    assert all("lora_" in name for name in stored("run"))
    runner.resume("run", ["trainer.steps=4"], quiet=True)

    shutil.move("gpt2", "moved")
    with pytest.raises(ConfigError, match="only an adapter.*set model.base"):
        runner.evaluate("run", quiet=True)
    tiny("gpt2", seed=1)
    for command in (runner.evaluate, lambda run: runner.resume(run, ["trainer.steps=6"])):
        with pytest.raises(
            ConfigError, match="trained on the base .*gpt2, and that has other weights"
        ):
            command("run")
    runner.resume("run", ["trainer.steps=6", "model.base=moved"], quiet=True)
    assert project.weights("run") == project.weights("straight")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "words", "auto"),
    [
        ("llama", CAUSAL, "CausalLM"),
        ("t5", ["task=seq2seq", *CAUSAL[1:], "model.lora.targets=all-linear"], "Seq2SeqLM"),
        ("bert", [*QA, "data.text=question"], "SequenceClassification"),
        ("roberta", [*QA, "data.text=question", "model.dtype=bf16"], "SequenceClassification"),
    ],
)
def test_transformers_opens_the_adapter_and_the_merged_model(
    project, tiny, pairs, train, kind, words, auto
):
    train(*tiny(kind), *words, *LORA, "trainer.steps=4", "hooks.summary={depth: 9}")
    assert "original_module" not in str(project.read_json("run/graph.json")["unused"])
    given = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if kind == "t5" else {})
    wanted = runner.load("run").model(**given).logits
    how = {
        folder: runner.export("run", folder, format="hf", adapter=folder == "adapter", quiet=True)
        for folder in ("adapter", "merged")
    }
    assert not Path("adapter/model.safetensors").exists()
    tolerance = 2e-2 if "model.dtype=bf16" in words else 1e-5
    for folder in ("adapter", "merged"):
        if folder == "adapter":
            model = eval(how[folder]["open_with"])
        else:
            model = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(folder)
        torch.testing.assert_close(model(**given).logits.float(), wanted, atol=tolerance, rtol=0)
        assert transformers.AutoTokenizer.from_pretrained(folder)("card").input_ids
        assert model.can_generate() or model.config.id2label == {0: "bank", 1: "card help"}
        shutil.rmtree(kind, ignore_errors=True)
    with pytest.raises(runner.errors.UserError, match="exists already"):
        runner.export("run", "merged", format="hf", quiet=True)


OWN = """
import peft, runner, transformers

def build():
    model = transformers.AutoModelForCausalLM.from_pretrained("llama")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))

class Meddle(runner.Hook):
    def on_step_end(self, trainer):
        if trainer.counter.step == 1:
            trainer.model.get_base_model().model.norm.weight.data *= 2
"""


@pytest.mark.slow
def test_a_base_weight_that_changes_is_stored(project, tiny, pairs, train):
    tiny("llama")
    project.write("own.py", OWN)
    words = ("model._target_=own.build", *CAUSAL, "data.pretrained=llama")
    words += ("hooks.meddle._target_=own.Meddle",)
    train(*words, "trainer.steps=4", run="straight")
    train(*words, "trainer.steps=2")
    others = [name for name in project.weights("run") if "lora_" not in name]
    assert others == ["base_model.model.model.norm.weight"]
    runner.resume("run", ["trainer.steps=4"], quiet=True)
    assert project.weights("run") == project.weights("straight")


def test_a_misspelt_target_is_refused(project, tiny, pairs, train):
    with pytest.raises(ConfigError, match="'v_prj', which names no layer. Did you mean 'v_proj'"):
        train(*tiny("llama"), *CAUSAL, "model.lora.targets=[q_proj,v_prj]")


@pytest.mark.slow
def test_recomputing_changes_no_bit(project, tiny, pairs, train):
    words = (*tiny("gpt2"), *CAUSAL, *LORA, "trainer.steps=3")
    train(*words, run="kept")
    train(*words, "trainer.recompute=[transformer.h.*]")
    assert project.weights("run") == project.weights("kept")
