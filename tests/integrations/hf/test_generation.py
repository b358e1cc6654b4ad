"""Where generated text stops, what it keeps, and which of the base model's settings reach it."""

import pytest
import torch
import transformers

import runner
from runner.integrations.hf.generation import Generator, reply_end

QA = ("data=table", "data.path=qa.jsonl", "data.prompt=question", "data.target=answer")
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}"


def tokenizer_with(tiny, end):
    tiny("llama", chat=TURNS.replace("END", end))
    tokenizer = transformers.AutoTokenizer.from_pretrained("llama")
    tokenizer.add_tokens(["<eot>", "<eom>", "<think>"], special_tokens=True)
    tokenizer.save_pretrained("llama")
    return tokenizer


@pytest.mark.parametrize(
    ("end", "tokens", "text"),
    [
        ("<eot>\n", {"<eot>"}, ""),
        (" <eot>\n<|end|>", {"<eot>"}, ""),
        ("</reply><eot>", {"<eot>"}, "</reply>"),
        ("[END]\n", set(), "[END]"),
        ("{{ m.tool_calls ~ '<eom>' if m.tool_calls else '<eot>' }}", {"<eot>", "<eom>"}, ""),
    ],
)
def test_the_template_says_what_ends_a_reply(tiny, end, tokens, text):
    tokenizer = tokenizer_with(tiny, end)
    found = reply_end(tokenizer)
    assert (set(tokenizer.convert_ids_to_tokens(found.tokens)), found.text) == (tokens, text)


def test_added_tokens_stay_in_the_text(tiny):
    ids = tokenizer_with(tiny, "<eot>").encode("<think>why<think> fee<eot><pad>")
    assert Generator("llama", {}).decode([ids]) == ["<think>why<think> fee"]


@pytest.mark.slow
@pytest.mark.needs("tables", "language")
@pytest.mark.parametrize("adapter", [False, True])
def test_a_base_model_stops_and_its_settings_bend_nothing(tiny, pairs, train, predict, adapter):
    words = tiny("llama", chat=True, eos_token_id=0, initializer_range=0.3)
    tokenizer = transformers.AutoTokenizer.from_pretrained("llama", eos_token="<pad>")
    tokenizer.save_pretrained("llama")
    odd = transformers.GenerationConfig(eos_token_id=0, min_new_tokens=9, num_beams=2)
    vars(odd).update(suppress_tokens=tokenizer.encode("card"), temperature=0.5)
    odd.to_json_file("llama/generation_config.json")
    lora = ("model.lora.r=8", "model.lora.targets=all-linear") if adapter else ()
    quick = ("optimizer.lr=3e-2", "trainer.steps=60", "evaluators=[perplexity]")
    train(*words, "task=causal_lm", *QA, *lora, *quick)
    assert predict("qa.jsonl")[0]["prediction"] == pairs[0]["answer"] == "card help"
    how = runner.export("run", "out", format="hf", adapter=adapter, quiet=True)
    chat = [{"role": "user", "content": pairs[0]["question"]}]
    given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        new = eval(how["open_with"]).generate(**given)[0, given["input_ids"].shape[1] :]
    assert tokenizer.decode(new) == "card help<|end|>"


@pytest.mark.slow
@pytest.mark.needs("tables", "language")
def test_an_answer_is_scored_without_the_templates_empty_reasoning(tiny, pairs, train, predict):
    thinks = "{{ '<think>\\n</think>\\n' if m.role == 'assistant' }}{{ m.content }}<|end|>"
    prompt = "{{ 'assistant: ' if add_generation_prompt }}"
    words = tiny("llama", chat=TURNS.replace("{{ m.content }}END", thinks) + prompt)
    result = train(
        *words,
        "task=causal_lm",
        *QA,
        "optimizer.lr=2e-2",
        "trainer.epochs=30",
        "hooks.evaluate.every=30",
        "hooks.checkpoint.every=30",
    )
    assert predict("qa.jsonl")[0]["prediction"] == "<think>\n</think>\ncard help"
    assert result.metrics["val/exact_match"] == 1
