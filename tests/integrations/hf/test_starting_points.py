"""A run starts with the outputs of what it is given: another run, or a trained head."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import runner
from runner.errors import ConfigError
from runner.inference.export import OnnxExporter

pytestmark = [pytest.mark.needs("language", "tables"), pytest.mark.slow]

TABLE = ("data=table", "data.path=qa.jsonl", "data.target=answer", "loader.pack=false")
WRITER = (*TABLE, "task=causal_lm", "data.prompt=question", "evaluators=[]")
LEARNING, STILL = (
    ("optimizer.lr=3e-2", "trainer.steps=2"),
    ("optimizer.lr=1e-12", "trainer.steps=1"),
)
LORA = ["model.lora.r=2"]
IDS = torch.tensor([[1, 40, 50, 60, 2]])


def logits(run):
    return runner.load(run, weights="last").model(input_ids=IDS).logits


@pytest.mark.parametrize(("kind", "task"), [("llama", WRITER), ("bert", TABLE)])
def test_init_from_crosses_adapters(tiny, pairs, train, kind, task):
    words = (*tiny(kind, initializer_range=0.2), *task)
    train(*words, *LEARNING, *LORA, run="first")
    wanted = logits("first")
    train(*words, *STILL, *LORA, "model.lora.alpha=32", "init_from=first", run="scaled")
    train(*words, *STILL, "init_from=scaled", run="whole")
    train(*words, *STILL, *LORA, "init_from=whole")
    shutil.rmtree("whole")
    runner.resume("run", ["trainer.steps=2"], quiet=True)
    torch.testing.assert_close(logits("run"), wanted, atol=1e-4, rtol=0)
    opened = eval(runner.export("run", "out", format="hf", quiet=True)["open_with"])
    torch.testing.assert_close(opened(IDS).logits, wanted, atol=1e-4, rtol=0)
    with pytest.raises(ConfigError, match="can't be used alone"):
        runner.export("run", "adapter", adapter=True, quiet=True)


def test_an_adapter_on_a_tied_layer_needs_an_export(tiny, pairs, train):
    words = (*tiny("llama", tie_word_embeddings=True), *WRITER)
    train(*words, *LEARNING, "model.lora.targets=[lm_head]", run="old")
    with pytest.raises(ConfigError, match="runner export .*old --format hf"):
        train(*words, "init_from=old")


def test_a_regression_starts_with_the_heads_own_predictions(tiny, pairs, train, predict):
    words = (*tiny("bert", initializer_range=0.2), *TABLE, "task=regression", *STILL)
    rows = [row | {"answer": 5 + n * 0.07} for n, row in enumerate(pairs)]
    Path("qa.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def first(run):
        return predict("qa.jsonl", run=run)[0]["prediction"]

    train(*words, run="new")
    runner.export("new", "out", format="hf", quiet=True)
    train(*words, "model.name=out", run="again")
    assert first("again") == pytest.approx(first("new"))
    Path("out/runner.json").unlink()
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    tokens = transformers.AutoTokenizer.from_pretrained("out")(rows[0]["question"])
    wanted = model(torch.tensor([tokens.input_ids])).logits.item()
    train(*words, "model.name=out", *LORA)
    train(*words, "model.name=out", "init_from=run", run="next")
    assert [first("run"), first("next")] == pytest.approx([wanted] * 2, abs=1e-5)
    prices = [row | {"answer": 50_000 + n * 70} for n, row in enumerate(pairs)]
    Path("qa.jsonl").write_text("\n".join(map(json.dumps, prices)))
    train(*words, "model.name=out", run="prices")
    assert 45_000 < first("prices") < 57_000


def test_an_onnx_output_may_have_an_operators_name(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(64, 2), torch.nn.Tanh())
    signature = {"inputs": [{"name": "ids", "shape": [1, 5]}], "outputs": [{"name": "embedding"}]}
    program = torch.export.export(model.eval(), (IDS,))
    run = OnnxExporter.write(None, program, signature, "{}", tmp_path / "model.onnx")
    torch.testing.assert_close(run(IDS)[0], model(IDS))


def test_bitsandbytes_gets_no_kernel_from_the_hub(tmp_path):
    pytest.importorskip("bitsandbytes")
    Path(tmp_path, "kernels.py").write_text("def get_kernel(*_, **__): print('asked')")
    code = "from runner.integrations.hf import hub\nhub.import_extra = lambda *_: None\n"
    code += "hub.import_peft()\nimport bitsandbytes, kernels"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
