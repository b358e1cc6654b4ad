"""task=preference: against trl, and wherever its reference has to come from."""

import io
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import runner
from runner.config import Composer
from runner.display.output import Output
from runner.domains.language.preference import Preference
from runner.domains.tables.reader import load_table
from runner.errors import DataError, StoreError
from runner.experiment.preview import preview

pytestmark = [pytest.mark.slow, pytest.mark.needs("language", "tables")]
DPO = ("task=preference", "data=table", "data.path=pairs.jsonl")
SGD = ("optimizer=sgd", "optimizer.lr=0.5", "optimizer.momentum=0", "task.beta=0.3")
LORA = ("model.lora.r=2", "optimizer.lr=0.02")
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
STOP = """
import os, signal, runner

class Stop(runner.Hook):
    def on_step_end(self, trainer):
        if str(trainer.counter.step) == os.environ.get("AT"):
            os.kill(os.getpid(), signal.SIGTERM)
"""


def turn(role, content):
    return {"role": role, "content": content}


def write(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return rows


@pytest.fixture
def rows(pairs):
    """pairs.jsonl, with 30 different prompts."""
    other = {"card help": "bank", "bank": "card help twice"}
    made = [
        {"prompt": f"{n} {p['question']}", "chosen": p["answer"], "rejected": other[p["answer"]]}
        for n, p in enumerate(pairs)
    ]
    return write("pairs.jsonl", made)


@pytest.fixture
def scored(monkeypatch, tmp_path):
    """A list that gets the size of each batch that the reference scores. The cache is empty."""
    monkeypatch.setenv("RUNNER_CACHE", str(tmp_path / "cache"))
    sizes, scoring, fitting = [], Preference.score_answers, Preference.fit_batch

    def score_answers(task, model, batch):
        sizes.append(len(batch["labels"]))
        return scoring(task, model, batch)

    def fit_batch(task, model, batch):
        before = len(sizes)
        result = fitting(task, model, batch)
        del sizes[before:]
        return result

    monkeypatch.setattr(Preference, "score_answers", score_answers)
    monkeypatch.setattr(Preference, "fit_batch", fit_batch)
    return sizes


def in_layout(row, layout):
    asked = [turn("system", "help"), turn("user", "why"), turn("assistant", "fee")]
    asked.append(turn("user", row["prompt"]))
    answers = {key: [turn("assistant", row[key])] for key in ("chosen", "rejected")}
    if layout == "messages":
        return {"prompt": asked, **answers}
    if layout == "whole chats":
        return {key: asked + reply for key, reply in answers.items()}
    if layout == "whole texts":
        return {key: f"Human: {row['prompt']}\nAssistant: {row[key]}" for key in answers}
    if layout == "tools":
        tool = {"type": "function", "function": {"name": "fee"}}
        return {"prompt": asked, **answers, "tools": json.dumps([tool])}
    return row


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("llama", "tools"), ("mistral", "whole chats"), ("gpt2", "whole texts"), ("gpt2", "texts")],
)
def test_steps_equal_those_of_trl(project, tiny, rows, train, kind, layout):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    given = write("pairs.jsonl", [in_layout(row, layout) for row in rows[:6]])
    words = tiny(kind, chat=None if layout == "texts" else WITH_TOOLS, max_position_embeddings=128)
    if kind == "mistral":  # Its twin with experts.
        sizes = transformers.AutoConfig.from_pretrained(kind).to_diff_dict()
        del sizes["model_type"]
        config = transformers.MixtralConfig(**sizes, num_local_experts=3, output_router_logits=True)
        transformers.MixtralForCausalLM(config).save_pretrained(kind)
    ours = train(*words, *DPO, *SGD, "split.val=0", "trainer.steps=3", "hooks.log.every=1")

    if layout == "texts":  # Without a chat template, a prompt ends with a line break.
        given = [row | {"prompt": row["prompt"] + "\n"} for row in given]
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(kind) for _ in "ab")
    theirs = trl.DPOTrainer(
        model,
        reference,
        trl.DPOConfig("trl", beta=0.3, **settings),
        train_dataset=datasets.Dataset.from_list(given),
        processing_class=transformers.AutoTokenizer.from_pretrained(kind),
    )
    batch = theirs.data_collator(list(theirs.train_dataset))
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.5), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := theirs.compute_loss(model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.68
    logged = [row["train/loss"] for row in project.rows(ours["dir"])]
    assert logged == pytest.approx(losses, rel=1e-4)
    for name, weight in load_file("run/weights/last.safetensors").items():
        torch.testing.assert_close(weight, model.state_dict()[name], atol=2e-5, rtol=1e-4)


def by_hand(model, reference, tokenizer, rows, beta=0.1):
    """The loss and the accuracy, from one text at a time."""

    def score(network, prompt, answer):
        asked = tokenizer(prompt + "\n").input_ids
        ids = torch.tensor([*asked, *tokenizer(answer).input_ids, tokenizer.eos_token_id])
        each = network.eval()(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
        return each[len(asked) - 1 :].sum().item()

    def reward(row, key):
        return beta * (
            score(model, row["prompt"], row[key]) - score(reference, row["prompt"], row[key])
        )

    margins = [reward(row, "chosen") - reward(row, "rejected") for row in rows]
    return {
        "val/loss": sum(math.log1p(math.exp(-each)) for each in margins) / len(rows),
        "val/preference_accuracy": sum(each > 0 for each in margins) / len(rows),
        "val/reward_margin": sum(margins) / len(rows),
    }


@pytest.mark.parametrize("how", [("optimizer.lr=0.01",), LORA])
def test_the_reference_is_the_run_that_it_starts_from(tiny, rows, train, predict, how):
    words = (*tiny("llama"), *how, "trainer.epochs=2")
    sft = ("task=causal_lm", *DPO[1:], "data.prompt=prompt", "data.target=chosen")
    train(*words, *sft, "evaluators=[]", run="sft")
    new = write("new.jsonl", [row | {"prompt": "why " + row["prompt"]} for row in rows[:9]])
    trained = train(*words, *DPO, "init_from=sft", "data.test_path=new.jsonl")
    reference, model = runner.load("sft").model, runner.load("run").model
    shutil.rmtree("sft")

    wanted = by_hand(model, reference, transformers.AutoTokenizer.from_pretrained("llama"), new)
    assert wanted["val/loss"] < 0.692
    found = runner.evaluate("run", ["data.path=new.jsonl"], quiet=True).metrics
    assert found == pytest.approx(wanted, rel=1e-3)
    assert trained.metrics["test/loss"] == found["val/loss"]
    assert runner.evaluate("run", quiet=True).metrics["val/loss"] == trained.best["value"]
    assert [row["prompt"] for row in predict("new.jsonl")] == [row["prompt"] for row in new]

    Path("run/weights/initial.safetensors").unlink()
    with pytest.raises(StoreError, match=r"initial\.safetensors is gone"):
        runner.evaluate("run", quiet=True)


def test_a_pair_is_scored_once_and_a_resume_keeps_its_bits(
    project, tiny, rows, train, scored, monkeypatch
):
    project.write("stop.py", STOP)
    words = (*tiny("gpt2"), *DPO, *SGD, "loader.batch_size=4", "hooks.stop._target_=stop.Stop")
    train(*words, "trainer.epochs=2", run="whole")
    assert sum(scored) == len(rows)

    scored.clear()  # Another trial finds the values in the cache, but for a batch of each split.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("AT", "3")
        train(*words, "trainer.epochs=2", run="stopped")
    assert len(scored) == 2

    scored.clear()
    shutil.rmtree("cache/prepared")
    runner.resume("stopped", quiet=True)
    assert not scored
    assert project.weights("stopped") == project.weights("whole")

    train(*words, "trainer.steps=2", "hooks.evaluate=null", run="short")
    assert sum(scored) == 8
    runner.resume("short", ["trainer.steps=12"], quiet=True)
    assert sum(scored) == 24
    assert project.weights("short") == project.weights("whole")


def test_the_cache_is_not_used_for_another_model(tiny, rows, train, scored):
    words = (*DPO, *SGD, "split.val=0", "trainer.epochs=1")
    for run, other in enumerate([(), ("model.config.rms_norm_eps=0.1",), ("init_from=0",)]):
        scored.clear()
        train(*tiny("llama"), *words, *other, run=run)
        assert sum(scored) == len(rows)


def test_processes_and_accumulation_give_the_same_step(project, tiny, rows, train):
    write("pairs.jsonl", [row | {"w": 1 + n % 3} for n, row in enumerate(rows)])
    words = (*tiny("llama"), *DPO, *SGD, "trainer.epochs=2", "split.test=0.1")
    plain = train(*words, run="plain").metrics
    assert train(*words, "loader.drop_last=true", run="dropping").steps == 4
    words += ("data.weight=w",)
    one = train(*words).metrics
    parts = train(*words, "loader.batch_size=4", "trainer.accumulate=2", run="parts").metrics
    two = project.run("train", *words, "loader.batch_size=8", "trainer.devices=2", "--json").json
    assert plain["train/loss"] != pytest.approx(one["train/loss"], rel=1e-3)
    for other in (parts, two["metrics"]):
        for name in ("train/loss", "val/loss", "val/reward_margin", "test/loss"):
            assert other[name] == pytest.approx(one[name], rel=1e-3)


def test_a_variant_trains_predicts_and_exports(project, tiny, rows, train, predict):
    project.write(
        "ipo.py",
        "from runner.tasks import Preference\n"
        "class IPO(Preference):\n"
        "    def pair_losses(self, pairs):\n"
        "        chosen, rejected = ((pairs.policy - pairs.reference) / pairs.lengths).unbind(1)\n"
        "        return (chosen - rejected - 1 / (2 * self.beta)) ** 2\n",
    )
    chats = write("pairs.jsonl", [in_layout(row, "whole chats") for row in rows])
    words = (*tiny("llama", chat=True, max_position_embeddings=128), *DPO, *LORA)
    words += ("task._target_=ipo.IPO", "evaluators=[preference,text_match]", "hooks.log.every=1")
    assert "val/chrf" in train(*words, "trainer.steps=2", "task.ema=0.5").metrics
    assert next(row for row in project.rows("run") if row["step"])["train/loss"] == 25

    write("asked.jsonl", [{"prompt": row["chosen"][:-1]} for row in chats])
    texts = [
        [row["prediction"] for row in predict(file)] for file in ("pairs.jsonl", "asked.jsonl")
    ]
    assert texts[0] == texts[1]
    assert len(texts[0]) == len(rows)
    runner.export("run", "folder", format="hf", quiet=True)
    ids = torch.tensor([[5, 6, 7]])
    exported = transformers.AutoModelForCausalLM.from_pretrained("folder")
    torch.testing.assert_close(exported(ids).logits, runner.load("run").model(ids).logits)
    assert len(project.read_json("run/preprocessing.json")["inputs"]["input_ids"]["shape"]) == 1


def test_a_sweep_over_beta_is_not_ranked_by_the_loss(project, tiny, rows):
    words = ("sweep", *tiny("llama"), *DPO, "task.beta=0.1,0.5", "trainer.steps=1")
    assert "differ in task.beta" in project.run(*words, code=2).err


def test_a_preview_marks_both_answers(tiny, rows):
    words = [*tiny("llama"), *DPO, "loader.shuffle=false", "split.val=0"]
    screen = io.StringIO()
    with Composer().compose(words).in_scratch_folder() as config:
        preview(config, 1, "preview.png", Output(screen))
    assert "⟦card help<|end|>⟧" in screen.getvalue().partition("rejected: ")[0]
    assert "⟦bank<|end|>⟧" in screen.getvalue().partition("rejected: ")[2]


def read(**options):
    return load_table("pairs.jsonl", task="preference", pretrained="llama", **options)


@pytest.mark.parametrize("layout", ["texts", "whole chats", "whole texts"])
def test_the_pairs_of_a_prompt_stay_in_one_split(tiny, rows, layout):
    tiny("llama", chat=True, max_position_embeddings=128)
    more = [row | {"rejected": f"no {n}"} for row in rows for n in range(3)]
    write("pairs.jsonl", [in_layout(row, layout) for row in more])
    splits = read(split={"val": 0.3})
    train, val = (set(splits[name].row_digests()) for name in ("train", "val"))
    assert len(train) + len(val) == len(train | val) == len(rows)


@pytest.mark.parametrize(
    ("layout", "change", "problem"),
    [
        ("texts", {"rejected": "bank"}, "the chosen and the rejected answer are the same"),
        ("texts", {"rejected": " "}, "the answer in 'rejected' is empty"),
        ("whole chats", {"rejected": "bank"}, "the chosen and the rejected answer are the same"),
        ("messages", {"chosen": ""}, "the answer in 'chosen' is empty"),
        (
            "texts",
            {"chosen": "a " * 199, "rejected": "a " * 198},
            r"the answers don't .*max_length",
        ),
    ],
)
def test_a_row_without_a_preference_is_refused_or_dropped(tiny, rows, layout, change, problem):
    tiny("llama", chat=True, max_position_embeddings=128)
    rows[3] |= change
    write("pairs.jsonl", [in_layout(row, layout) for row in rows])
    with pytest.raises(DataError, match=f"line 4: {problem}.*missing_target=drop"):
        read()
    assert len(read(missing_target="drop", split={"val": 0}).train) == len(rows) - 1


def test_a_rows_history_is_no_part_of_its_answers(tiny, rows):
    tiny("llama", chat=True)
    write("pairs.jsonl", [rows[0] | {"history": [["why", "fee"]]}])
    splits = read(split={"val": 0})
    learnt = [
        splits.preprocessing.encoder.text(t[t >= 0].tolist()) for t in splits.train[0]["labels"]
    ]
    assert learnt == ["card help<|end|>\n", "bank<|end|>\n"]


def test_a_cut_leaves_answers_of_several_turns_the_same_prompt(tiny, rows):
    tiny("llama", chat=True)
    chosen = [turn("assistant", "fee"), turn("user", "why"), turn("assistant", "card")]
    write("pairs.jsonl", [{"prompt": "my card " * 50, "chosen": chosen, "rejected": "bank"}])
    splits = read(split={"val": 0}, max_length=60)
    chosen, rejected = splits.preprocessing.show_row(splits.train[0]).values()
    assert chosen[0] == rejected[0]
    assert [each.text for each in chosen if each.learnt] == ["fee<|end|>\n", "card<|end|>\n"]


def test_a_prompt_that_is_not_named_is_asked_for(tiny, rows):
    tiny("llama")
    write("pairs.jsonl", [{"question": row.pop("prompt"), **row} for row in rows])
    with pytest.raises(DataError, match=r"name it with data\.prompt"):
        read()
    assert len(read(prompt="question").train) == 24


def test_whole_chats_must_ask_the_same(tiny, rows):
    tiny("llama", chat=True, max_position_embeddings=128)
    opening, reply = turn("system", "help"), turn("assistant", "fee")
    asked = {key: [opening, turn("user", key), reply] for key in ("chosen", "rejected")}
    write("pairs.jsonl", [asked])
    with pytest.raises(DataError, match="begin with the same prompt"):
        read()
    asked["rejected"] = [opening | {"id": 2}, asked["chosen"][1], turn("assistant", "bank")]
    write("pairs.jsonl", [asked])
    assert len(read(split={"val": 0}).train) == 1
