"""An exported folder is opened and compared with the run before it is kept."""

import gc
import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import runner
from runner.inference.export import ExportError
from runner.integrations.hf import export, export_checks

pytestmark = [pytest.mark.slow, pytest.mark.needs("tables", "language")]

TABLE = ("data=table", "data.path=qa.jsonl", "data.target=answer", "trainer.steps=3")
WRITER = (*TABLE, "task=causal_lm", "data.prompt=question", "evaluators=[perplexity]")
LORA = ("model.lora.r=2", "optimizer.lr=5e-2")


def test_a_folder_that_differs_from_the_run_is_not_kept(tiny, pairs, train, monkeypatch):
    train(*tiny("llama"), *WRITER, *LORA)
    save, fit = export._save_whole, export_checks.processors.load_tokenizer

    def without_a_layer(model, folder, generation):
        model.model.layers[0].mlp.down_proj.weight.data.normal_()
        save(model, folder, generation)

    def unreadable(model, folder, generation):
        save(model, folder, generation)
        (folder / "model.safetensors").write_text("no")

    def with_another_token(source):
        tokenizer = fit(source)
        tokenizer.add_tokens([] if source.endswith("pretrained") else ["Why"])
        return tokenizer

    faults = [
        ("opened by transformers, its outputs are", export, "_save_whole", without_a_layer),
        ("transformers fails on the folder", export, "_save_whole", unreadable),
        ("its tokenizer", export_checks.processors, "load_tokenizer", with_another_token),
        ("with its adapter merged", "peft.tuners.lora.Linear.merge", lambda *_, **__: None),
    ]
    before = set(Path().iterdir())
    for message, *patch in faults:
        with monkeypatch.context() as patched, pytest.raises(ExportError, match=message):
            patched.setattr(*patch)
            runner.export("run", "out", format="hf", quiet=True)
        assert set(Path().iterdir()) == before


def test_a_lost_adapter_is_noticed_in_16_bits(tiny, pairs, train, monkeypatch):
    train(*tiny("llama"), *WRITER, *LORA, "model.dtype=bf16", "optimizer.lr=3e-2")
    assert runner.export("run", "whole", format="hf", quiet=True)["checked"]
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *_, **__: None)
    with pytest.raises(ExportError, match="nearer the base's"):
        runner.export("run", "out", format="hf", quiet=True)


def test_the_card_and_one_model_at_a_time(project, tiny, pairs, train, monkeypatch):
    tiny("llama")
    train("model=hf", f"model.name={Path('llama').absolute()}", *WRITER, *LORA)
    check, alive = export_checks.Opening.check, []

    def models():
        return sum(type(each) is transformers.LlamaForCausalLM for each in gc.get_objects())

    gc.collect()
    before = models()
    monkeypatch.setattr(export.Opening, "check", lambda *a: alive.append(models()) or check(*a))
    how = runner.export("run", "out", format="hf", quiet=True)
    assert alive == [before]
    assert how["open_with"] == "transformers.AutoModelForCausalLM.from_pretrained('out')"
    assert how["checked"]["transformers"] < 1e-5
    card = huggingface_hub.ModelCard.load("out/README.md")
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
    }
    loss = project.read_json("run/result.json")["metrics"]["val/loss"]
    for part in (
        how["open_with"],
        f"| val/loss | {loss:.4f} |",
        "| model.lora.r | 2 |",
        "{question}",
    ):
        assert part in card.text
    assert not any(part in card.content for part in (str(Path.cwd()), "card help", "qa.jsonl"))


def test_an_adapter_opens_with_the_runs_precision_and_config(tiny, pairs, train):
    words = tiny("llama", initializer_range=0.3)
    transformers.AutoModelForCausalLM.from_pretrained("llama").bfloat16().save_pretrained("llama")
    train(*words, *WRITER, *LORA, "+model.config.rms_norm_eps=0.1")
    model, ids = (
        eval(runner.export("run", "out", adapter=True)["open_with"]),
        torch.tensor([[5, 9]]),
    )
    torch.testing.assert_close(model(ids).logits, runner.load("run").model(ids).logits)


def test_a_classifiers_tokenizer_pads_and_cuts_as_in_training(tiny, pairs, train):
    words = tiny("gpt2", initializer_range=0.3)
    transformers.AutoTokenizer.from_pretrained("gpt2", padding_side="left").save_pretrained("gpt2")
    train(*words, *TABLE, "data.text=question", "data.max_length=6")
    model = eval(runner.export("run", "out", format="hf", quiet=True)["open_with"])
    texts, tokenizer = (
        ["fee", "lost the card " * 5],
        transformers.AutoTokenizer.from_pretrained("out"),
    )
    found = model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits
    rows = runner.load("run").predict([{"question": text} for text in texts])
    wanted = [row["probability_bank"] for row in rows]
    assert found.softmax(1)[:, 0].tolist() == pytest.approx(wanted, abs=1e-5)


@pytest.mark.needs("vision")
@pytest.mark.parametrize("words", [[], ["data.size=24", "data.resize=crop"], ["data.resize=pad"]])
def test_an_image_processor_prepares_as_the_run_does_or_is_left_out(project, train, predict, words):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("tiny")
    stored = {
        "image_processor_type": "ViTImageProcessor",
        "size": 16,
        "image_mean": [0.1, 0.2, 0.3],
    }
    project.write("tiny/preprocessor_config.json", json.dumps(stored))
    for number in range(10):
        Path(f"pics/{number % 2}").mkdir(parents=True, exist_ok=True)
        shades = np.linspace(0, 25 * number, 48 * 72 * 3).reshape(48, 72, 3).astype(np.uint8)
        Image.fromarray(shades).save(file := f"pics/{number % 2}/{number}.png")
    train("model=hf", "model.name=tiny", "data=images", "data.path=pics", "trainer.steps=2", *words)
    how = runner.export("run", "out", format="hf", quiet=True)
    if "data.resize=pad" in words:
        assert how["preprocessing"]["resize"] == "pad"
        assert not Path("out/preprocessor_config.json").exists()
        return
    given = transformers.AutoImageProcessor.from_pretrained("out")(
        Image.open(file), return_tensors="pt"
    )
    found = eval(how["open_with"])(**given).logits.softmax(1)[0, 0].item()
    assert found == pytest.approx(predict(file)[0]["probability_0"], abs=1e-3)


def test_a_model_of_grey_arrays_is_checked_without_a_processor(project, train):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("tiny")
    train("model=hf", "model.name=tiny", "data=digits", "trainer.steps=1")
    assert runner.export("run", "out", format="hf", quiet=True)["checked"]["transformers"] < 1e-5
