"""What a run takes over from its base model: the head, the pad id, an adapter, 4-bit weights."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import runner
from runner.common.findings import CheckError
from runner.errors import ConfigError

pytestmark = [pytest.mark.needs("language", "tables"), pytest.mark.slow]

CLASSIFIER = transformers.AutoModelForSequenceClassification
TABLE = ("data=table", "data.path=t.jsonl", "data.target=label")
STILL = ("optimizer.lr=1e-12", "trainer.steps=1")
CAUSAL = ("task=causal_lm", "data=table", "data.path=qa.jsonl", "evaluators=[]")
CAUSAL += ("data.prompt=question", "data.target=answer")
CUES = ["lost", "fee", "help"]
FILLERS = ["the", "a", "card", "bank", "my", "why", "is", "twice"]
TEXTS = [f"{CUES[n % 3]} {FILLERS[n % 8]} {FILLERS[n // 8]}" + " a" * (n % 4) for n in range(60)]
IDS = torch.tensor([[1, 40, 50, 60, 2]])


def write_rows(rows):
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))


def labelled(names):
    """Gives the texts of each cue its label, and leaves out those of a cue that has none."""
    rows = [{"text": text, "label": names[n % 3]} for n, text in enumerate(TEXTS)]
    write_rows(row for row in rows if row["label"] is not None)


def teach(labels, targets, *texts):
    """Puts a trained head on the model in `bert`, and gives its logits for the texts."""
    torch.manual_seed(0)
    model = CLASSIFIER.from_pretrained("bert", id2label=dict(enumerate(labels))).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
    batch = tokenizer(*texts, padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        logits = model(**batch).logits
        padded = torch.nn.functional.pad(logits, (int(len(labels) == 1), 0))
        torch.nn.functional.cross_entropy(padded, torch.tensor(targets)).backward()
        optimizer.step()
    assert padded.argmax(1).tolist() == targets
    model.save_pretrained("bert")
    return model(**batch).logits.detach()


def exported(run="run", **options):
    shutil.rmtree("out", ignore_errors=True)
    return eval(runner.export(run, "out", format="hf", quiet=True, **options)["open_with"])


def test_a_trained_head_gives_each_label_its_own_weights(project, tiny, train, predict):
    words = (*tiny("bert", initializer_range=0.2), *TABLE, *STILL)
    logits = teach(["UP", "FLAT", "DOWN"], [n % 3 for n in range(60)], TEXTS)
    cases = [
        (["up", "flat", "down"], ["up", "flat", "down"], []),
        (["UP", None, "DOWN"], ["UP", "FLAT", "DOWN"], ["model.lora.r=2"]),
        (["up", None, "down"], ["down", "up"], ["task=binary"]),
        ([0, 1, 2], ["0", "1", "2"], []),
        ([2, 0, 1], ["0", "1", "2"], ["model.lora.r=2"]),
        (["rise", "level", "fall"], ["fall", "level", "rise"], []),
        (["up", "new", "down"], ["up", "down", "new"], []),
    ]
    for number, (names, order, more) in enumerate(cases):
        labelled(names)
        train(*words, *more, run=(run := f"run{number}"))
        runner.resume(run, ["trainer.steps=2"], quiet=True)
        assert list(exported(run).config.id2label.values()) == order
        row = predict("t.jsonl", run=run)[0]
        odds = row[f"probability_{names[0]}"] / row[f"probability_{names[2]}"]
        assert odds == pytest.approx((logits[0, 0] - logits[0, 2]).exp().item(), rel=1e-3), names


def test_a_head_for_other_labels_is_new(project, tiny, train):
    words = (*tiny("bert", initializer_range=0.2), *TABLE, *STILL)
    teach(["up", "flat", "down"], [n % 3 for n in range(60)], TEXTS)
    write_rows({"text": text, "label": "xyz"[n // 20]} for n, text in enumerate(TEXTS))
    assert train(*words).metrics["val/loss"] == pytest.approx(1.0986, abs=0.1)


def test_a_reranker_keeps_its_ranking(project, tiny, train, predict):
    words = (*tiny("bert", initializer_range=0.2), *TABLE, *STILL, "task=binary")
    queries, good = ["why is my card", "the fee"] * 30, [int(n % 3 > 0) for n in range(60)]
    scores = teach(["LABEL_0"], good, queries, TEXTS)[:, 0].sigmoid().tolist()

    def rows(labels, first="query"):
        each = zip(TEXTS, queries, good, strict=True)
        write_rows({"passage": a, first: b, "label": labels[c]} for a, b, c in each)

    rows(["irrelevant", "relevant"])
    train(*words, "model.lora.r=2")
    runner.resume("run", ["trainer.steps=2"], quiet=True)
    found = [row["probability_relevant"] for row in predict("t.jsonl")]
    assert found == pytest.approx(scores, abs=1e-5)
    assert exported().config.id2label == {0: "relevant"}

    rows(["miss", "hit"], "asked")
    with pytest.raises(CheckError, match=r"data.features=\[passage, ?asked\]"):
        train(*words, run="unordered")
    words += ("data.features=[asked,passage]",)
    with pytest.raises(CheckError, match="Set data.positive=hit"):
        train(*words, run="reversed")
    for positive in ("hit", "miss"):
        train(*words, f"data.positive={positive}", run=positive)
        found = [row["probability_hit"] for row in predict("t.jsonl", run=positive)]
        assert found == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("case", ["other pad", "ends with pad", "nested"])
def test_a_decoder_classifies_by_the_last_real_token(project, tiny, train, predict, case):
    words = tiny("llama", pad_token_id=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained("llama")
    end = "<|end|>" if case == "ends with pad" else ""
    if end:
        tokenizer.pad_token = end
        tokenizer.save_pretrained("llama")
    if case == "nested":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        text = sizes | {"vocab_size": len(tokenizer), "head_dim": 8, "pad_token_id": 1}
        vision = sizes | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        config = transformers.Gemma3Config(text_config=text, vision_config=vision)
        transformers.Gemma3ForConditionalGeneration(config).save_pretrained("llama")
    write_rows({"text": text + end, "label": CUES[n % 3]} for n, text in enumerate(TEXTS))
    train(*words, *TABLE, "trainer.steps=2")
    model = exported()
    pad = transformers.AutoTokenizer.from_pretrained("out").pad_token_id
    assert model.config.get_text_config().pad_token_id == pad
    states = model.model(**tokenizer(TEXTS[0] + end, return_tensors="pt")).last_hidden_state
    wanted = model.score(states[0, -1]).softmax(0)[0].item()
    assert predict("t.jsonl")[0]["probability_fee"] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("more", [[], ["model.lora.r=2"], ["model.lora.r=4"]], ids=str)
def test_training_goes_on_from_an_adapter(project, tiny, pairs, train, more):
    tiny("llama")
    base = transformers.AutoModelForCausalLM.from_pretrained("llama")
    settings = peft.LoraConfig(r=2, lora_alpha=32, init_lora_weights=False, task_type="CAUSAL_LM")
    first = peft.get_peft_model(base, settings)
    first.save_pretrained("first")
    words = ("model=hf", "model.name=first", *CAUSAL, *more)
    train(*words, *STILL, run="still")
    torch.testing.assert_close(runner.load("still").model(input_ids=IDS).logits, first(IDS).logits)
    train(*words, "trainer.steps=4", "optimizer.lr=1e-2", run="straight")
    train(*words, "trainer.steps=2", "optimizer.lr=1e-2")
    shutil.rmtree("first")
    runner.resume("run", ["trainer.steps=4"], quiet=True)
    assert project.weights("run") == project.weights("straight")
    model = exported(adapter=more == ["model.lora.r=2"])
    torch.testing.assert_close(model(IDS).logits, runner.load("run").model(input_ids=IDS).logits)
    assert not Path("out/first_adapter").exists()


def test_an_exported_adapter_keeps_its_head(project, tiny, train, predict):
    labelled(CUES)
    lora = ["model.lora.r=2", "model.lora.targets=all-linear"]
    train(*tiny("bert"), *TABLE, *lora, "optimizer.lr=1e-2", "trainer.steps=8")
    runner.export("run", "first", adapter=True, quiet=True)
    wanted = [row["probability_fee"] for row in predict("t.jsonl")]
    for run, more in {"merged": [], "same": lora, "new": ["model.lora.r=1"]}.items():
        train("model=hf", "model.name=first", *TABLE, *STILL, *more, run=run)
        found = [row["probability_fee"] for row in predict("t.jsonl", run=run)]
        assert found == pytest.approx(wanted, abs=1e-5)
    assert list(exported("same", adapter=True).config.id2label.values()) == sorted(CUES)
    with pytest.raises(ConfigError, match="on top of another"):
        exported("new", adapter=True)


@pytest.mark.parametrize(
    ("kind", "target"),
    [("llama", "lm_head"), ("gpt2", "wte"), ("t5", "lm_head"), ("t5", "embed_tokens")],
)
def test_an_adapter_on_a_tied_layer_merges(project, tiny, pairs, train, kind, target):
    words = (*tiny(kind, tie_word_embeddings=True), *CAUSAL, f"model.lora.targets=[{target}]")
    given = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if kind == "t5" else {})
    more = ["task=seq2seq"] if kind == "t5" else []
    train(*words, *more, "optimizer.lr=1e-1", "trainer.steps=3")
    wanted = runner.load("run").model(**given).logits
    torch.testing.assert_close(exported()(**given).logits, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("task", ["causal_lm", "classification"])
def test_an_adapter_trains_on_a_4_bit_base(project, tiny, pairs, train, task):
    pytest.importorskip("bitsandbytes")
    words = tiny("llama", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    four = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    auto = transformers.AutoModelForCausalLM
    auto.from_pretrained("llama", quantization_config=four).save_pretrained("llama")
    labelled(CUES)
    words += CAUSAL if task == "causal_lm" else TABLE
    with pytest.raises(ConfigError, match="Set model.lora"):
        train(*words, run="whole")
    words += ("model.lora.r=2", "optimizer.lr=1e-2", "trainer.epochs=1")
    straight = train(*words, "trainer.epochs=2", run="straight")
    train(*words)
    runner.resume("run", ["trainer.epochs=2"], quiet=True)
    assert project.weights("run") == project.weights("straight")
    assert not [name for name in load_file("run/weights/last.safetensors") if "base_layer" in name]
    assert runner.evaluate("run", quiet=True).metrics["val/loss"] == straight.best["value"]
    wanted = runner.load("run").model(input_ids=IDS).logits
    torch.testing.assert_close(exported()(IDS).logits, wanted, atol=1e-4, rtol=0)
    # In evaluation mode, bitsandbytes rounds to bf16 on some CPUs.
    torch.testing.assert_close(exported(adapter=True).train()(IDS).logits, wanted)


QUANTISED = """
import peft, torch, transformers

def build():
    four = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained("llama", quantization_config=four)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
"""


def test_an_adapter_opens_on_a_base_that_own_code_quantises(project, tiny, pairs, train):
    pytest.importorskip("bitsandbytes")
    tiny("llama", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    project.write("own.py", QUANTISED)
    train("model._target_=own.build", *CAUSAL, "data.pretrained=llama", "trainer.steps=2")
    wanted = runner.load("run").model(input_ids=IDS).logits
    torch.testing.assert_close(exported(adapter=True).train()(IDS).logits, wanted)


SUBCLASS = """
import runner.tasks

class Mine(runner.tasks.CausalLM):
    def __init__(self, scale=1.0):
        super().__init__()
"""


@pytest.mark.parametrize("how", ["task._target_=mine.Mine", "task=mine", "--config"])
def test_a_subclass_predicts_as_its_base_class(project, tiny, pairs, train, predict, how):
    words = (*tiny("llama"), *CAUSAL[1:3], *CAUSAL[4:], "model.lora.r=2", "trainer.steps=2")
    usual = train(*words, "task=causal_lm", run="usual")
    project.write("mine.py", SUBCLASS)
    project.write("conf/task/mine.yaml", "_target_: mine.Mine")
    if how == "--config":
        project.write("conf/config.yaml", "task: {_target_: mine.Mine, scale: 2}")
    result = train(*words, *([] if how == "--config" else [how]))
    assert result.metrics == usual.metrics
    assert predict("qa.jsonl") == predict("qa.jsonl", run="usual")
    assert exported().can_generate()


class Gated(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("X-Error-Message", "Accept the licence first.")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(
    ("offline", "advice"), [("0", "Accept the licence first"), ("1", "HF_HUB_OFFLINE is set")]
)
def test_the_hubs_advice_is_kept(project, pairs, offline, advice):
    with HTTPServer(("127.0.0.1", 0), Gated) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        names = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": "hub"}
        done = project.run(
            *("train", "model=hf", "model.name=some/model", *CAUSAL),
            env=project.env | names | {"HF_HUB_OFFLINE": offline},
            code=2,
        )
        server.shutdown()
    assert advice in " ".join(done.err.split())
