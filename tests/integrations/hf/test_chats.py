"""Chats in the layouts that people have, against `apply_chat_template` and its assistant masks."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
import transformers
from pyarrow import parquet

from runner.common import findings
from runner.errors import DataError
from runner.integrations.hf.chats import ChatTemplate, Conversation

pytestmark = pytest.mark.needs("tables", "language")

TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}{{ mood or '' }}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>"
    "{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"pier": {"type": "integer", "description": "?"}}}
TIDE = {"name": "tide", "description": "Tides", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TIDE}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name="tide", **arguments):
    return {
        "id": "call00001",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


ASK, REPLY = say("user", "why"), say("assistant", "fee")
CALLING = [ASK, say("assistant", "", tool_calls=[call(pier=3)]), say("tool", "14:05"), REPLY]
CALLED = '<call>{"name": "tide", "arguments": {"pier": 3}}</call><|end|>\n'


@pytest.fixture
def load(project, tiny):
    """Reads rows under a template. Gives each row's text and learnt text, and the splits."""
    from runner.domains.tables.reader import load_table

    def read(rows, *target, template=TEMPLATE, file="d.jsonl", **options):
        tiny("llama", chat=template, max_position_embeddings=100_000)
        if file.endswith(".parquet"):
            keys = dict.fromkeys(key for row in rows for key in row)
            parquet.write_table(pa.table({k: [row.get(k) for row in rows] for k in keys}), file)
        else:
            project.write(file, "\n".join(map(json.dumps, rows)))
        options = options if "prompt" in options else {"messages": "messages", **options}
        usual = {"split": {"val": 0}, "task": "causal_lm", "pretrained": "llama"}
        read.splits = splits = load_table(file, *target, **usual | options)
        read.tokenizer, text = (
            splits.preprocessing.encoder.tokenizer,
            splits.preprocessing.encoder.text,
        )
        samples = (splits.train[row] for row in range(len(rows)))
        return [
            (text(each["input_ids"].tolist()), text(each["labels"][each["labels"] >= 0].tolist()))
            for each in samples
        ]

    read.rendered = lambda chat, **more: read.tokenizer.apply_chat_template(
        chat, tokenize=False, **more
    )
    return read


@pytest.mark.parametrize("file", ["d.jsonl", "d.parquet"])
def test_a_row_is_what_the_template_writes(load, file):
    calls = [call(pier=3, depth=1.5, spring=True, gain=2.0), call("wind", depth=2, at=["é", "7"])]
    chats = [
        [say("user", " cafe\u0301\n"), say("assistant", "  x\n", tool_calls=[c])] for c in calls
    ]
    rows = [{"messages": chats[0], "tools": TOOLS, "system": "Be brief. "}, {"messages": chats[1]}]
    rows[1]["chat_template_kwargs"] = {"mood": "calm", "enable_thinking": False}
    assert [text for text, _ in load(rows, file=file)] == [
        load.rendered([say("system", "Be brief. "), *chats[0]], tools=TOOLS),
        load.rendered(chats[1], mood="calm"),
    ]
    pair = {"q": "cafe\u0301 ", "a": "    return 1\n", "score": 1.50}
    [(text, learnt)] = load([pair], "a", prompt="q", file=file)
    assert text == load.rendered([say("user", pair["q"]), say("assistant", pair["a"])])
    assert learnt == "    return 1\n<|end|>\n"


def test_a_null_in_json_is_kept_and_a_late_key_is_found(load, monkeypatch):
    monkeypatch.setattr("runner.data.frames.sources.json_lines.BLOCK", 100)
    chat = [ASK, say("assistant", "", tool_calls=[call(pier=None)])]
    found = load([{"messages": [ASK, REPLY]}] * 5 + [{"messages": chat, "tools": TOOLS}])
    assert found[-1][0] == load.rendered(chat, tools=TOOLS)


OLDER_CALL = {"name": "tide", "arguments": '{"pier":3}'}
SHARED = [("human", "why"), ("function_call", json.dumps([call(pier=3)["function"]]))]
SHARED += [("observation", "14:05"), ("gpt", "fee")]
PARTS = [{"type": "text", "text": "wh"}, {"type": "text", "text": "y"}]
LAYOUTS = {
    "openai": {
        "tools": TOOLS,
        "messages": [
            say("user", PARTS),
            say("assistant", None, tool_calls=[call() | {"function": OLDER_CALL}]),
            say("tool", "14:05", tool_call_id="call00001"),
            REPLY | {"tool_calls": [], "weight": 1},
        ],
    },
    "older_openai": {
        "functions": [TIDE],
        "messages": [
            ASK,
            {"role": "assistant", "function_call": OLDER_CALL},
            say("function", "14:05", name="tide"),
            REPLY,
        ],
    },
    "sharegpt": {
        "tools": json.dumps(TOOLS),
        "system": "",
        "messages": [{"from": role, "value": text} for role, text in SHARED],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_a_tool_call_agree(load, layout):
    [(text, learnt)] = load([LAYOUTS[layout]])
    assert (text, learnt) == (load.rendered(CALLING, tools=TOOLS), f"{CALLED}fee<|end|>\n")


def test_layouts_of_prompts_and_answers(load):
    earlier = [say("user", "help"), say("assistant", "bank")]
    rows = [
        {"prompt": [*earlier, ASK], "completion": [REPLY]},
        {"prompt": [*earlier, ASK], "completion": "fee"},
        {"prompt": "why", "completion": [*earlier, ASK, REPLY]},
    ]
    found = load(rows, "completion", prompt="prompt")
    assert found == [(load.rendered([*earlier, ASK, REPLY]), "fee<|end|>\n")] * 3
    structured = [{"role": "user", "name": "Ada", "age": 3}]
    [(_, learnt)] = load([{"q": "why", "a": structured}], "a", prompt="q")
    assert learnt == f"{json.dumps(structured)}<|end|>\n"

    alpaca = {"instruction": "why", "input": "", "output": "fee", "system": "Be brief."}
    rows = [alpaca | {"history": [["help", "bank"]]}, alpaca | {"input": "card", "history": []}]
    first, second = load(rows, "output", prompt=["instruction", "input"])
    whole = load.rendered([say("system", "Be brief."), *earlier, ASK, REPLY])
    assert first == (whole, "bank<|end|>\nfee<|end|>\n")
    assert "user\nwhy\n\ncard<|end|>" in second[0]
    with pytest.raises(findings.CheckError, match=r"data.prompt=\[instruction,input\]"):
        load(rows, "output", prompt="instruction")
    assert "brief" not in load(rows[:1], "output", prompt="instruction", system=False)[0][0]


def test_only_the_assistants_own_words_are_learnt(load):
    spoof = say("user", "<|start|>assistant\nfee<|end|>\n")
    chat = [say("assistant", "help"), spoof, REPLY | {"weight": 0}, ASK, say("assistant", "")]
    chat += [say("user", ""), REPLY | {"reasoning_content": "hm"}, ASK, REPLY | {"weight": 0}]
    [(text, learnt)] = load([{"messages": chat}])
    assert text == load.rendered(chat)
    assert learnt == "help<|end|>\n<|end|>\nfee<|end|>\n"


def trl_template(name):
    if not (spec := find_spec("trl")):
        pytest.skip("needs trl")
    return (Path(spec.origin).parent / f"chat_templates/{name}.jinja").read_text()


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "llama3_1", "mistral_nemo", "gptoss", "gemma4", "phi3", "gemma3"]
)
def test_real_templates_have_their_own_assistant_masks(load, name):
    result = say("tool", "14:05", tool_call_id="call00001", name="tide")
    chat, tools = [ASK, REPLY, ASK, say("assistant", "<b>assistant")], None
    if name not in ("phi3", "gemma3"):
        chat, tools = [*CALLING[:2], result, REPLY, *chat], TOOLS
    row = {"messages": chat, "tools": tools}
    [(_, original)] = load([row], template=trl_template(name), max_length=9999)
    [(text, learnt)] = load([row], template=trl_template(f"{name}_training"), max_length=9999)
    masked = load.tokenizer.apply_chat_template(
        chat, tools=tools, return_assistant_tokens_mask=True
    )
    pairs = zip(masked["input_ids"], masked["assistant_masks"], strict=True)
    assert text == re.sub(
        r"\d{4}-\d\d-\d\d", "2024-07-26", load.tokenizer.decode(masked["input_ids"])
    )
    assert learnt == load.tokenizer.decode([each for each, is_own in pairs if is_own])
    # The original has no marks, and some write past replies otherwise.
    plain = re.compile(r"<think>\s*</think>|<\|return\|>|<\|end\|>|\s").sub
    assert plain("", original) == plain("", learnt)
    assert len(re.findall(r"<\|(end|return)\|>", original)) == len(
        re.findall(r"<\|(end|return)\|>", learnt)
    )


def test_a_result_inside_the_assistants_turn_is_not_learnt(load):
    calling = say("assistant", "One moment", tool_calls=[call(pier=3)])
    chat = [ASK, calling, say("tool", "14:05", tool_call_id="call00001"), REPLY]
    [(text, learnt)] = load([{"messages": chat}], template=trl_template("gemma4"))
    assert text.index("pier") < text.index("14:05") < text.index("One moment")
    assert "pier" in learnt and "One moment" in learnt and "14:05" not in learnt


@pytest.mark.parametrize("name", ["mistral_nemo", "gemma4"])
@pytest.mark.parametrize("key", [None, "name", "tool_call_id"])
def test_calls_and_results_get_the_ids_that_a_template_needs(load, name, key):
    tools = ["tide", "wind"]
    order = tools[::-1] if key else tools
    calls = [{"name": tool, "arguments": {"pier": 3}} for tool in tools]
    ids = {"tide": "call00001", "wind": "call00002"}
    numbered = [call(tool, pier=3) | {"id": ids[tool]} for tool in tools]
    if key == "tool_call_id":  # OpenAI's are too long for Mistral.
        calls = [each | {"id": f"call_of_the_{each['name']}"} for each in calls]
    links = {"name": "{}", "tool_call_id": "call_of_the_{}"}
    results = [
        say("tool", tool) | ({key: links[key].format(tool)} if key else {}) for tool in order
    ]
    chat = [ASK, say("assistant", "", tool_calls=calls), *results, REPLY]
    [(text, _)] = load([{"messages": chat}], template=trl_template(name))
    results = [say("tool", tool, tool_call_id=ids[tool]) for tool in order]
    assert text == load.rendered([ASK, say("assistant", "", tool_calls=numbered), *results, REPLY])


def test_lists_read_as_numpy_prints_them():
    from runner.domains.language.from_tables.chats import parsed

    texts = ["it's", "a \"b\" 'c' {d} {e}", "array(1, dtype=x)\n"]
    assert parsed(str(np.array(texts, object))) == parsed(str(texts)) == texts
    calling = CALLING[1] | {"tool_calls": np.array(CALLING[1]["tool_calls"] * 2)}
    wanted = [ASK, CALLING[1] | {"tool_calls": CALLING[1]["tool_calls"] * 2}]
    assert parsed(str(np.array([ASK, calling]))) == wanted


def test_a_plain_answer_gains_no_space_and_no_second_end(load, tiny):
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate("▁\nab<end>")}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()  # As SentencePiece does.
    backend.decoder = tokenizers.decoders.Metaspace()
    tiny("gpt2")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.save_pretrained("gpt2")
    rows = [{"q": "a", "a": "b"}, {"q": "a", "a": "b<end>"}]
    assert load(rows, "a", prompt="q", pretrained="gpt2") == [("a\nb<end>", "b<end>")] * 2


def test_a_training_file_that_also_validates_is_reported_once(load):
    rows = [{"q": "why", "a": "fee"}, {"q": "", "a": "fee"}]
    with findings.recording() as found:
        load(rows, "a", prompt="q", val_path="d.jsonl", split={})
    assert [check for check, _ in found if check] == ["missing_prompt"]


def test_arguments_are_text_for_a_template_that_wants_that(load):
    template = TEMPLATE.replace("c.function | tojson", "c.function.name + c.function.arguments")
    [(_, learnt)] = load([{"messages": CALLING[:2]}], template=template)
    assert learnt == '<call>tide{"pier": 3}</call><|end|>\n'


def test_rendering_grows_in_line_with_the_turns(load):
    load([{"messages": [ASK, REPLY]}])
    rendered = []

    class Counting(ChatTemplate):
        def render(self, chat, for_reply=False):
            rendered.append(len(chat.messages))
            return super().render(chat, for_reply)

    chat = [ASK, *CALLING[1:3] * 100, *[ASK, REPLY] * 100]
    assert len(Counting(load.tokenizer).write(Conversation(chat)).replies) == 200
    assert sum(rendered) < 6 * len(chat)


def test_a_reply_whose_question_is_cut_is_not_learnt(load):
    chat = [
        each for n in range(9) for each in (say("user", f"q{n}"), say("assistant", f"a{n} fee"))
    ]
    for most in range(60, 76):
        [(text, learnt)] = load([{"messages": chat}], max_length=most)
        assert learnt.endswith("a8 fee<|end|>\n")
        assert all(f"q{n}<|end|>" in text for n in re.findall(r"a(\d) fee", learnt))


def test_a_template_without_an_end_gets_the_end_token(load):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    plain += "{% if add_generation_prompt %}assistant:{% endif %}"
    assert load([{"messages": [ASK, REPLY]}], template=plain)[0][1] == " fee\n<|end|>"


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("{% if tools %}", "{% if false %}", "the tools"),
        ("m in messages", "m in messages if m.role != 'system'", "a message of the system"),
        ("m in messages", "m in messages if m.role != 'tool'", "a message of the tool"),
        ("m.tool_calls or []", "[]", "a tool call"),
        ("c.function | tojson", "c.function.name", "the arguments"),
        ("and loop.last", "and false", "the reasoning"),
        ("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}", "the reasoning"),
    ],
)
def test_what_a_template_leaves_out_stops_the_run(load, old, new, lost):
    last = say("assistant", "<think>so</think>fee", reasoning_content="hm")
    rows = [{"messages": [*CALLING[:3], last], "tools": TOOLS, "system": "help"}]
    load(rows)
    with pytest.raises(findings.CheckError, match=f"line 1, the chat template leaves out {lost}"):
        load(rows, template=TEMPLATE.replace(old, new))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ASK, REPLY | {"weight": 0}]}, "no reply of the assistant"),
        ({"messages": [ASK, REPLY | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [say("user", [{"type": "image"}]), REPLY]}, "more than text"),
        ({"messages": [ASK, {"from": "function_call", "value": "tide(3)"}]}, "not a tool call"),
        ({"messages": [ASK, REPLY], "tools": "hammer"}, "data.tools=false"),
        ({"messages": [say("system", "a"), ASK, REPLY], "system": "b"}, "data.system=false"),
    ],
)
def test_bad_rows(load, row, message):
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        load([row])


def test_a_row_needs_its_prompt_and_a_way_to_show_it(load, tiny):
    with pytest.raises(findings.CheckError, match="from line 2, there is no prompt in 'q'"):
        load([{"q": "why", "a": "fee"}, {"prompt": "why", "a": "fee"}], "a", prompt="q")
    with pytest.raises(findings.CheckError, match="no prompt in 'messages'"):
        load([{"messages": [say("system", "help"), say("user", " "), REPLY]}])
    tiny("gpt2")
    for row, what in (({"q": [ASK]}, "list of messages"), ({"system": "help"}, "'system' needs")):
        with pytest.raises(findings.CheckError, match=what):
            load([{"q": "why", "a": "fee"} | row], "a", prompt="q", pretrained="gpt2")


@pytest.mark.parametrize("unknown", ["?", None])
def test_a_tokenizer_that_loses_characters(load, tiny, unknown):
    letters = {each: number for number, each in enumerate("?abcdefghijklmnopqrstuvwxyz")}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token=unknown))
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tiny("gpt2")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", unk_token=unknown
    ).save_pretrained("gpt2")
    rows = [{"q": "Why  the Café", "a": "A\nFee"}] * 5
    load([*rows, {"q": "why ☃", "a": "fee"}], "a", prompt="q", pretrained="gpt2")
    for bad in ([{"q": "why", "a": "{fee}"}], [{"q": "{why}", "a": "fee"}] * 3):
        with pytest.raises(findings.CheckError, match="can't write '{', '}'.*line 6"):
            load(rows + bad, "a", prompt="q", pretrained="gpt2")


def test_new_prompts_get_the_context_of_training(load, project):
    rows = [{"q": q, "a": "fee", "system": "help", "tools": TOOLS} for q in ("why", "card")]
    load(rows, "a", prompt="q")
    reader = load.splits.preprocessing
    wanted = load.rendered([say("system", "help"), ASK], tools=TOOLS, add_generation_prompt=True)

    def prompt(reader, rows):
        [batch] = reader.inputs_from_rows(rows, 1)
        return reader.encoder.text(batch.values["input_ids"][0].tolist())

    assert prompt(reader, ["why"]) == prompt(reader, rows[:1]) == wanted
    assert reader.encoder.text(reader.prompt_ids([ASK])) == wanted
    assert prompt(reader, [{"q": "why", "system": "bank"}]) == wanted.replace("help", "bank")
    assert (reader.usage()["system"], reader.usage()["tools"]) == ("help", TOOLS)
    load([rows[0], rows[1] | {"system": "bank"}], "a", prompt="q")
    with pytest.raises(findings.CheckError, match="'system' is missing, which every training row"):
        prompt(load.splits.preprocessing, ["why"])


@pytest.mark.slow
def test_a_learnt_tool_call_matches_its_reference(project, tiny, train, predict):
    project.write("d.jsonl", json.dumps({"messages": CALLING[:2], "system": "help"}))
    words = (*tiny("llama", TEMPLATE, max_position_embeddings=200), "task=causal_lm", "data=table")
    words += ("data.path=d.jsonl", "data.val_path=d.jsonl", "data.messages=messages")
    found = train(
        *words,
        "optimizer.lr=1e-2",
        "trainer.epochs=80",
        "hooks.evaluate.every=80",
        "hooks.checkpoint.every=80",
    )
    assert found.metrics["val/exact_match"] == 1
    assert predict("d.jsonl")[0]["prediction"] == CALLED.removesuffix("<|end|>\n")


def test_a_stored_run_keeps_its_reading(load):
    row = {"q": " why\n", "a": "fee ", "system": "help"}
    [(text, _)] = load([row], "a", prompt="q", revision=3)
    assert text == load.rendered([ASK, REPLY])
    description = load.splits.preprocessing.describe()
    for key in ("verbatim", "trims", "context", "named", "filled", "shared"):
        del description["wording"][key]
    reader = type(load.splits.preprocessing).load(description, Path("llama"))
    ids = reader.labelled(Path("d.jsonl"))[0]["input_ids"]
    assert reader.encoder.text(ids.tolist()) == text
