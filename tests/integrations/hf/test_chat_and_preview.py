"""`runner chat` and `runner preview` with the tiny models."""

import io
import json
from pathlib import Path

import pytest
import transformers

import runner
from runner.config import Composer
from runner.display.output import Output
from runner.domains.language.conversation import converse
from runner.errors import ConfigError
from runner.experiment.preview import preview
from runner.inference.reopen import using_run

pytestmark = [pytest.mark.slow, pytest.mark.needs("tables", "language")]

QA = ("data=table", "data.path=qa.jsonl", "data.prompt=question", "data.target=answer")
QUICK = ("trainer.steps=1", "evaluators=[perplexity]", "task.generate.max_new_tokens=4")
IN_ORDER = ("loader.shuffle=false", "split.val=0", "loader.batch_size=2")


@pytest.fixture
def chat(monkeypatch):
    def talk(lines, *words, system=None, is_live=False):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        monkeypatch.setattr(Output, "is_live", is_live)
        screen, notes = io.StringIO(), Output(quiet=True)
        with using_run("chat", "run", words, notes, None, False, False) as opened:
            said = converse(opened, system, Output(screen), notes)["messages"]
        return [each["content"] for each in said[1::2]], screen.getvalue()

    return talk


def reply_of_transformers(folder, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    new = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**given)
    return tokenizer.decode(new[0, given["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def test_a_chat_has_its_history_wording_and_system_prompt(project, tiny, pairs, train, chat):
    project.write("qa.jsonl", "\n".join(json.dumps(row | {"system": "help"}) for row in pairs))
    words = tiny("llama", chat=True, initializer_range=0.5, max_position_embeddings=128)
    train(*words, "task=causal_lm", *QA, *QUICK, "data.template='why {prompt}'")
    runner.export("run", "out", format="hf", quiet=True)
    assert "'help'" not in Path("out/README.md").read_text()
    for system in (None, "bank"):
        replies, screen = chat("fee\n\nlost card\n/new\nfee\n", system=system)
        messages = [{"role": "system", "content": system or "help"}]
        for line, reply in zip(("fee", "lost card"), replies, strict=False):
            messages.append({"role": "user", "content": f"why {line}"})
            assert reply == reply_of_transformers("out", messages)
            messages.append({"role": "assistant", "content": reply})
        assert replies[2] == replies[0] != replies[1]
        assert chat("fee\nlost card\n/new\nfee", system=system, is_live=True) == (replies, screen)
    assert len(chat("lost my card\n" * 9, "task.generate.max_new_tokens=1")[0]) == 9


@pytest.mark.parametrize(("kind", "task"), [("gpt2", "causal_lm"), ("t5", "seq2seq")])
def test_without_a_template_each_line_is_a_prompt(tiny, pairs, train, predict, chat, kind, task):
    train(*tiny(kind), f"task={task}", *QA, *QUICK)
    wanted = [row["prediction"] for row in predict("qa.jsonl")[:3]]
    lines = "\n".join(row["question"] for row in pairs[:3])
    assert chat(lines)[0] == chat(lines, is_live=True)[0] == wanted
    with pytest.raises(ConfigError, match="without a chat template"):
        chat(lines, system="help")
    for useless in ("optimizer.lr=1", "data.missing_target=drop"):
        with pytest.raises(ConfigError, match="no effect.* runner chat"):
            chat(lines, useless)


def test_a_preference_run_chats_as_its_export_does(project, tiny, pairs, train, chat):
    project.write("qa.jsonl", "\n".join(json.dumps(row | {"other": "why"}) for row in pairs))
    words = (*tiny("llama", chat=True), "task=preference", *QA[:3], "data.chosen=answer")
    train(*words, "data.rejected=other", "trainer.steps=1", "model.lora.r=2")
    runner.export("run", "out", format="hf", quiet=True)
    wanted = reply_of_transformers("out", [{"role": "user", "content": "fee"}])
    assert chat("fee")[0] == [wanted]


def test_a_classifier_cannot_chat(tiny, pairs, train, chat):
    train(*tiny("bert"), *QA[:2], QA[3], "data.text=question", "trainer.steps=1")
    with pytest.raises(ConfigError, match="writes no text.*runner predict"):
        chat("fee")


def test_the_command_keeps_control_codes_off_the_terminal(project, train):
    project.write("book.txt", "a\x1b[2J" * 200)
    small = ("model.width=16", "model.depth=1", "model.heads=2", "data.context=8", "allow=[all]")
    train(
        "model=gpt",
        "data=text",
        "data.path=book.txt",
        *small,
        "trainer.steps=40",
        "optimizer.lr=0.02",
    )
    project.write("lines.txt", "a\n")
    with Path("lines.txt").open() as lines:
        done = project.run(
            "chat",
            "run",
            "task.generate.max_new_tokens=4",
            "task.generate.top_k=1",
            "--json",
            stdin=lines,
        )
    assert done.json["messages"][1] == {"role": "assistant", "content": "\x1b[2J"}
    assert "\\x1b[2J\n" in done.err


def previewed(*words):
    screen = io.StringIO()
    with Composer().compose([*words, *IN_ORDER]).in_scratch_folder() as config:
        assert len(preview(config, 3, "preview.png", Output(screen))["rows"]) == 3
    return screen.getvalue()


PAIRS = ("data=table", "data.path=qa.jsonl")


@pytest.mark.parametrize(
    ("kind", "words", "wanted"),
    [
        ("llama", ["task=causal_lm", *QA], "lost<|end|>\n<|start|>assistant\n⟦card help<|end|>"),
        ("t5", ["task=seq2seq", *QA], "prompt: lost<|end|>\nanswer: ⟦card help<|end|>⟧\n"),
        ("bert", [*PAIRS, QA[3], "data.text=question"], "lost<|end|>\ntarget: card help\n"),
        ("bert", ["task=tagging", "data=conll", "data.path=t.conll"], "⟦ bank → B-ORG⟧"),
        (
            "gpt2",
            ["task=causal_lm", "data=text", "data.path=t.conll", "data.context=8"],
            "text: my⟦ O\nbank",
        ),
        (
            "bert",
            ["task=embedding", *PAIRS, "data.query=question", "data.document=answer"],
            "question: <|start|>lost<|end|>\nanswer: <|start|>card help<|end|>\n",
        ),
        (
            "gpt2",
            ["task=preference", *PAIRS, QA[2], "data.chosen=answer", "data.rejected=other"],
            "chosen: lost\n⟦card help<|end|>⟧\nrejected: lost\n⟦né\\x1b<|end|>⟧\n",
        ),
    ],
)
def test_a_preview_marks_what_is_learnt_and_loads_no_weights(
    project, tiny, pairs, kind, words, wanted
):
    model = tiny(kind, chat=kind == "llama" or None)
    Path(kind, "model.safetensors").unlink()
    project.write("qa.jsonl", "\n".join(json.dumps(row | {"other": "né\x1b"}) for row in pairs))
    project.write("t.conll", "".join(f"my O\nbank B-ORG\n{n} O\n\n" for n in range(9)))
    before = set(Path().iterdir())
    assert wanted in previewed(*model, *words)
    assert set(Path().iterdir()) == before
