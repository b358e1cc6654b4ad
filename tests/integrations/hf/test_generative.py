import json
import shutil

import pytest
import sacrebleu
import torch
import transformers

import runner
from runner.common import findings
from runner.errors import ConfigError, DataError, RunnerWarning

pytestmark = pytest.mark.needs("tables", "language")

QA = ("data=table", "data.path=qa.jsonl", "data.prompt=question", "data.target=answer")
ALL = {"split": {"val": 0}, "task": "causal_lm"}
AUTO = {"t5": transformers.AutoModelForSeq2SeqLM}


def load_table(*arguments, **options):
    from runner.domains.tables import reader

    return reader.load_table(*arguments, **options)


def task_of(kind):
    return "task=seq2seq" if kind == "t5" else "task=causal_lm"


def by_hand(kind, tokenizer, row):
    """A row's prompt, and the arguments that give the model's own loss on its answer."""
    if kind == "t5":
        prompt = tokenizer(row["question"]).input_ids
        return prompt, {"input_ids": prompt, "labels": tokenizer(row["answer"]).input_ids}
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        chat.append({"role": "assistant", "content": row["answer"]})
        whole = tokenizer.apply_chat_template(chat)["input_ids"]
    else:
        prompt = tokenizer(row["question"] + "\n").input_ids
        whole = [*prompt, *tokenizer(row["answer"]).input_ids, tokenizer.eos_token_id]
    return prompt, {"input_ids": whole, "labels": [-100] * len(prompt) + whole[len(prompt) :]}


def learnt_text(splits, row=0):
    sample, tokenizer = splits.train[row], splits.preprocessing.encoder.tokenizer
    return tokenizer.decode(sample["labels"][sample["labels"] >= 0])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "chat"), [("gpt2", None), ("llama", True), ("t5", None)])
def test_loss_text_and_scores_are_those_of_the_model_itself(
    project, tiny, pairs, train, predict, kind, chat
):
    project.write("val.jsonl", "\n".join(map(json.dumps, pairs[:13])))
    words = (*tiny(kind, chat), task_of(kind), *QA, "data.val_path=val.jsonl", "optimizer.lr=1e-2")
    words += ("allow=[held_out_copies]",)  # Rows that were learnt give texts worth comparing.
    found = train(*words, "trainer.epochs=12", "hooks.evaluate.every=12").metrics
    assert project.read_json("run/run.json")["packing"]
    runner.export("run", "out", format="hf", quiet=True)
    model = AUTO.get(kind, transformers.AutoModelForCausalLM).from_pretrained("out").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    total, tokens, texts = 0, 0, []
    most = max(sum(t >= 0 for t in by_hand(kind, tokenizer, row)[1]["labels"]) for row in pairs)
    for row in pairs[:13]:
        prompt, given = by_hand(kind, tokenizer, row)
        count = sum(label >= 0 for label in given["labels"])
        loss = model(**{key: torch.tensor([value]) for key, value in given.items()}).loss.item()
        total, tokens = total + loss * count, tokens + count
        new = model.generate(torch.tensor([prompt]), max_new_tokens=most + most // 4 + 4)[0]
        new = new if kind == "t5" else new[len(prompt) :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True).strip())
    assert found["val/loss"] == pytest.approx(total / tokens, rel=1e-5)
    assert found["val/perplexity"] == pytest.approx(torch.e ** (total / tokens), rel=1e-5)
    answers = [row["answer"] for row in pairs[:13]]
    assert found["val/chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, [answers]).score)
    assert found["val/exact_match"] == sum(map(str.__eq__, texts, answers)) / 13 > 0.4
    assert [row["prediction"] for row in predict("val.jsonl")] == texts
    assert runner.evaluate("run", quiet=True).metrics["val/loss"] == found["val/loss"]
    project.run("report", "run", "--rows", "-o", "r.html")
    assert "... " * bool(chat) + pairs[3]["question"] in (project.path / "r.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_resume_is_exact_and_needs_no_files_of_the_model(project, tiny, pairs, train, kind):
    words = (*tiny(kind), task_of(kind), *QA, "hooks.summary.depth=2")
    train(*words, "trainer.steps=5", run="straight")
    train(*words, "trainer.steps=2")
    shutil.rmtree(kind)
    runner.resume("run", ["trainer.steps=5"], quiet=True)
    assert project.weights("run") == project.weights("straight")


@pytest.mark.slow
def test_accumulating_and_two_processes_weigh_by_tokens(project, tiny, pairs, train):
    words = (*tiny("llama"), "task=causal_lm", *QA, "optimizer=sgd", "trainer.steps=3")
    one = train(*words).metrics
    parts = train(*words, "loader.batch_size=2", "trainer.accumulate=4", run="parts").metrics
    two = project.run("train", *words, "loader.batch_size=8", "trainer.devices=2", "--json").json
    for other in (parts, two["metrics"]):
        for name in ("train/loss", "val/loss", "val/chrf"):
            assert other[name] == pytest.approx(one[name], rel=1e-5)


def test_a_chat_is_learnt_on_the_replies_alone(project, tiny):
    turns = [("system", "help"), ("user", "why"), ("assistant", "fee"), ("user", "fee")]
    turns += [("assistant", "bank fee"), ("user", "please")]
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    usual = [{"role": role, "content": text} for role, text in turns]
    shared = [{"from": names[role], "value": text} for role, text in turns]
    project.write("a.jsonl", json.dumps({"chat": usual}))
    project.write("b.jsonl", json.dumps({"chat": shared}))
    project.write("c.csv", f'id,chat\n1,"{usual}"')
    tiny("llama", chat=True)
    for file in ("a.jsonl", "b.jsonl", "c.csv"):
        splits = load_table(file, messages="chat", pretrained="llama", **ALL)
        assert learnt_text(splits) == "fee<|end|>\nbank fee<|end|>\n"

    marks_the_last = (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}twice {% endif %}{{ m.content }}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    tiny("llama", chat=marks_the_last)
    splits = load_table("a.jsonl", messages="chat", pretrained="llama", **ALL)
    assert learnt_text(splits) == "fee<|end|>twice bank fee<|end|>"


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ("hello", "line 1: 'hello' is not a chat"),
        ([{"role": "user", "content": "why"}], "no reply of the assistant"),
        ([{"role": "agent", "content": "why"}], "the role 'agent'"),
        ([{"role": "user"}], "has no text"),
    ],
)
def test_bad_chats(project, tiny, chat, message):
    tiny("llama", chat=True)
    project.write("a.jsonl", json.dumps({"chat": chat}))
    with pytest.raises(DataError, match=message):
        load_table("a.jsonl", messages="chat", pretrained="llama", **ALL)


def test_what_is_cut_is_counted_and_plain_text_loses_nothing(project, tiny):
    tiny("gpt2")
    long = "why " + "the card " * 20 + "pending"
    project.write("t.csv", f"q,a\nwhy,fee\n{long},fee\n{long},bank\nwhy,{long}")
    options = {"pretrained": "gpt2", "max_length": 16, **ALL}
    with findings.recording() as found:
        splits = load_table("t.csv", "a", prompt="q", template="{q} is", **options)
    prompts, answers = (message for check, message in found if check is None)
    assert "2 prompts of 4" in prompts
    assert "line 3" in prompts
    assert "1 answer of 4" in answers
    text = splits.preprocessing.encoder.text(splits.train[1]["input_ids"].tolist())
    assert text.startswith("why the")
    assert text.endswith("pending isfee<|end|>")
    assert [len(splits.train[row]["labels"]) for row in (1, 2, 3)] == [16] * 3
    assert not learnt_text(splits, 3).endswith("<|end|>")

    plain = load_table("t.csv", text="a", **options)
    rows = [plain.train[row]["input_ids"].tolist() for row in range(3, len(plain.train))]
    whole = rows[0][:1] + [token for row in rows for token in row[1:]]
    assert plain.preprocessing.encoder.text(whole) == f"{long}<|end|>"
    with pytest.raises(findings.CheckError, match="Name the prompt, as in data.prompt=q"):
        load_table("t.csv", "a", **options)
    project.write("long.csv", "q,a\n" + f"why,{long}\n" * 10)
    with pytest.raises(findings.CheckError, match="end from 10 answers of 10.*\n.*cut_texts"):
        load_table("long.csv", "a", prompt="q", **options)


@pytest.mark.slow
def test_plain_text_is_scored_by_perplexity_and_continued(project, tiny, pairs, train, predict):
    words = (*tiny("gpt2"), "task=causal_lm", "data=table", "data.path=qa.jsonl")
    found = train(*words, "data.text=question", "trainer.steps=2").metrics
    assert {name for name in found if name.startswith("val")} == {"val/loss", "val/perplexity"}
    with pytest.warns(RunnerWarning, match="of the texts reached the limit of 3 new tokens"):
        assert len(predict("qa.jsonl", "task.generate.max_new_tokens=3")) == 30


@pytest.mark.slow
def test_a_text_file_is_read_as_the_models_own_tokens(project, tiny, train, predict):
    project.write("book.txt", "the card is pending twice " * 60)
    words = (*tiny("llama"), "task=causal_lm", "data=text", "data.path=book.txt", "data.context=12")
    assert train(*words, "optimizer.lr=2e-2", "trainer.steps=40").metrics["val/loss"] < 0.2
    project.write("start.csv", "prompt\ntwice the\npending twice the card")
    with pytest.warns(RunnerWarning, match="reached the limit"):
        rows = predict("start.csv", "task.generate.max_new_tokens=2")
    assert [row["prediction"] for row in rows] == [" card is", " is pending"]


def test_a_weight_counts_as_repeats_do(project, tiny, pairs, train):
    words = (
        *tiny("llama"),
        "task=causal_lm",
        *QA,
        "optimizer=sgd",
        "split.val=0",
        "trainer.steps=1",
    )
    project.write("qa.jsonl", "\n".join(map(json.dumps, [*pairs[:4], pairs[1]])))
    repeated = train(*words).metrics["train/loss"]
    weighted = [row | {"w": 1 + (n == 1)} for n, row in enumerate(pairs[:4])]
    project.write("qa.jsonl", "\n".join(map(json.dumps, weighted)))
    assert train(*words, "data.weight=w", run="w").metrics["train/loss"] == pytest.approx(repeated)


@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        ("t5", ["task=causal_lm", *QA], "has an encoder, so it needs task=seq2seq"),
        ("gpt2", ["task=seq2seq", *QA], "has no encoder, so it needs task=causal_lm"),
        ("bert", ["task=causal_lm", *QA], "is an encoder"),
        ("gpt2", QA, "data.prompt needs task=causal_lm"),
        ("gpt2", ["task=causal_lm", *QA[:3]], "needs data.prompt=COLUMN and one data.target"),
        ("gpt2", ["task=causal_lm", *QA[:2], "data.messages=answer"], "has no chat template"),
        ("gpt2", ["task=causal_lm", *QA, "data.template='{questoin}'"], "must hold {prompt}"),
        ("gpt2", ["task=causal_lm", *QA, "task.generate.num_beam=2"], "Did you mean 'num_beams'"),
        ("gpt2", ["task=causal_lm", *QA, "model.dtype=bf16"], "trainer.precision=bf16"),
    ],
)
def test_mistakes(project, tiny, pairs, train, kind, words, message):
    with pytest.raises(ConfigError, match=message):
        train(*tiny(kind), *words)


@pytest.mark.slow
def test_a_sweeps_best_adapter_answers_from_python_and_exports(project, tiny, pairs, predict):
    words = (*tiny("llama"), "task=causal_lm", *QA, "hooks.summary=null", "optimizer.lr=1e-2")
    done = project.run("sweep", *words, "model.lora.r=1,2", "sweep.jobs=1", "run.dir=all", "--json")
    assert [trial["status"] for trial in done.json["trials"]] == ["finished"] * 2
    loaded = runner.load("all")
    texts = [row["prediction"] for row in loaded.predict(pairs[:3])]
    assert texts == [row["prediction"] for row in predict("qa.jsonl", run="all")[:3]]
    runner.export("all", "m.pt2", quiet=True)
    ids = torch.tensor([[5, 9, 7], [8, 3, 4]])
    logits = torch.export.load("m.pt2").module()(ids, torch.ones_like(ids))
    torch.testing.assert_close(logits, loaded.model(ids).logits)


@pytest.mark.slow
def test_an_export_says_how_to_get_the_same_text(project, tiny, pairs, train, predict):
    words = (*tiny("gpt2", eos_token_id=1), "task=causal_lm", *QA, "data.template='Q: {prompt} A:'")
    train(*words, "model.lora.r=2", "trainer.steps=1", "evaluators=[perplexity]")
    how = runner.export("run", "out", adapter=True, quiet=True)
    usage = project.read_json("out/runner.json")
    assert (usage["prompt"], usage["chat"]) == ("Q: {question} A:", False)
    assert usage["generate"]["eos_token_id"] == [1, 2]
    model = eval(how["open_with"]).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    ids = tokenizer(usage["prompt"].format(**pairs[0]), return_tensors="pt").input_ids
    new = model.generate(ids, **usage["generate"])[0, ids.shape[1] :]
    text = tokenizer.decode(new, skip_special_tokens=True).strip()
    project.write("lines.txt", pairs[0]["question"])
    [row] = predict("lines.txt")
    assert row["prediction"] == text
    loaded = runner.load("run")
    assert loaded.predict([pairs[0]["question"]]) == [row]
    for rows in ("lost card", [[{"role": "user", "content": "why"}]]):
        with pytest.raises(DataError, match="For a prompt, give|must be a list of texts"):
            loaded.predict(rows)


@pytest.mark.slow
def test_an_exported_regression_says_how_to_get_its_units(project, tiny, train, predict):
    project.write("t.csv", "text,y\n" + "lost card,900\nbank fee,500\n" * 5)
    train(*tiny("bert"), "task=regression", "data=table", "data.path=t.csv", "data.target=y")
    scale = runner.export("run", "out", format="hf", quiet=True)["constants"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    given = transformers.AutoTokenizer.from_pretrained("out")("lost card", return_tensors="pt")
    value = model(**given).logits.item() * scale["std"][0] + scale["mean"][0]
    assert value == pytest.approx(predict("t.csv")[0]["prediction"], rel=1e-5)


def test_a_template_that_is_not_filled_in_stops(project, tiny):
    project.write("t.csv", "question,context,answer\nwhy,bank,fee\n")
    tiny("gpt2")
    template = r'{question} {context} {qestion} {"a": 1}\n{answer}'
    with findings.recording() as found:
        load_table(
            "t.csv", "answer", prompt="question", template=template, pretrained="gpt2", **ALL
        )
    fixes = ["[question,context]", "{prompt}, {question}", "Leave it out", "a backslash"]
    stops = [message for check, message in found if check == "template"]
    assert all(fix in stop for fix, stop in zip(fixes, stops, strict=True))


def test_the_rows_of_one_prompt_share_a_split(project, tiny):
    tiny("gpt2")
    rows = [f"why {'card ' * (n % 40)},{['fee', 'bank'][n // 40]}" for n in range(80)]
    project.write("t.csv", "\n".join(["q,a", *rows]))
    splits = load_table("t.csv", "a", prompt="q", pretrained="gpt2", task="causal_lm")
    train, val = (
        {int((part[row]["labels"] < 0).sum()) for row in range(len(part))}
        for part in splits.values()
    )
    assert (len(train), len(val), train & val) == (32, 8, set())
