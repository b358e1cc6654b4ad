import json

import pytest
import torch
import transformers

import runner
from runner.errors import ConfigError
from runner.integrations.hf.block_mask import BlockMask
from runner.integrations.hf.packing import Packed, bodies

pytestmark = pytest.mark.needs("language", "tables")

QA = ("data=table", "data.path=qa.jsonl", "data.target=answer")
CAUSAL = ("task=causal_lm", "data.prompt=question", "evaluators=[]")
STILL = {
    "bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "t5": {"dropout_rate": 0.0},
    "fnet": {"hidden_dropout_prob": 0},
}
STILL["roberta"] = STILL["bert"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "words", "ways"),
    [
        ("bert", ["data.text=question"], ["rows"]),
        ("roberta", ["data.text=question"], ["rows"]),
        ("gpt2", ["data.text=question"], ["shared"]),
        ("gpt2", CAUSAL, ["shared"]),
        ("llama", CAUSAL, ["shared"]),
        ("mistral", CAUSAL, ["shared"]),  # No row is wider than its window.
        ("bloom", CAUSAL, ["groups"]),  # Its position bias is made from a flat mask.
        ("t5", ["task=seq2seq", *CAUSAL[1:]], ["rows", "groups"]),
        ("fnet", ["data.text=question"], []),  # It mixes the padding in.
    ],
)
def test_the_steps_are_those_of_padded_batches(project, tiny, pairs, train, kind, words, ways):
    from safetensors.torch import load_file

    words = (*tiny(kind, **STILL.get(kind, {})), *QA, *words, "optimizer=sgd", "trainer.steps=2")
    train(*words, "loader.batch_size=24")
    train(*words, "loader.batch_size=24", "loader.pack=false", run="padded")
    assert list(project.read_json("run/run.json")["packing"].values()) == ways
    packed, padded = (load_file(f"{run}/weights/last.safetensors") for run in ("run", "padded"))
    torch.testing.assert_close(packed, padded, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("way", ["rows", "groups"])
def test_little_padding_is_computed_on(tiny, way):
    tiny("bert")
    model, seen = transformers.AutoModel.from_pretrained("bert"), []
    random = torch.Generator().manual_seed(0)
    model.embeddings.register_forward_hook(lambda *call: seen.append(call[2].shape[:2].numel()))
    for _ in range(10):
        lengths = (torch.rand(32, generator=random) ** 4 * 60).long() + 1
        mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
        given = {
            "input_ids": torch.randint(3, 99, mask.shape, generator=random),
            "attention_mask": mask,
        }
        plain = model(**given)
        seen.clear()
        packed = Packed(bodies(model)[""], way)(**given)
        torch.testing.assert_close(packed[0][mask.bool()], plain[0][mask.bool()])
        torch.testing.assert_close(packed.pooler_output, plain.pooler_output)
        assert sum(seen) < lengths.sum() * (1.15 if way == "rows" else 1.7)


@pytest.mark.parametrize(("kind", "longest"), [("llama", 60), ("mistral", 24), ("mistral", 60)])
def test_texts_that_begin_alike_get_their_own_states_and_gradients(tiny, kind, longest):
    tiny(kind, use_cache=False)
    model, random = transformers.AutoModel.from_pretrained(kind), torch.Generator().manual_seed(0)
    for _ in range(10):  # With two tokens to draw from, texts branch at every depth.
        lengths = torch.randint(1, longest + 1, (12,), generator=random)
        real = torch.arange(longest) < lengths[:, None]
        ids = 3 + (torch.rand(real.shape, generator=random) < 0.05).long()
        slopes, found = torch.randn(int(real.sum()), 16, generator=random), []
        for forward in (model, Packed(model, "shared")):
            states = forward(input_ids=ids, attention_mask=real.long())[0][real]
            found.append(
                [states, *torch.autograd.grad((states * slopes).mean(), model.parameters())]
            )
        torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "positions", "words", "rounding"),
    [
        ("llama", {"max_position_embeddings": 120}, [], 1e-6),
        ("gpt2", {"n_positions": 999}, ["trainer.recompute=[GPT2Block]"], 1e-6),
        ("llama", {"max_position_embeddings": 999}, ["trainer.precision=bf16"], 2e-3),
    ],
)
def test_attention_in_blocks_gives_the_steps_of_padded_batches(
    tiny, pairs, monkeypatch, kind, positions, words, rounding
):
    from safetensors.torch import load_file

    attend, rows = BlockMask.attend, []
    monkeypatch.setattr(BlockMask, "attend", lambda *a: rows.append(len(a[1])) or attend(*a))
    monkeypatch.setattr("runner.integrations.hf.packing.keys_in_blocks", lambda longest: longest)
    words = (*tiny(kind, **positions, **STILL.get(kind, {})), *QA, *CAUSAL, *words, "split.val=0")
    words += (f"data.template='{'why is the fee ' * 8}{{prompt}}'", "loader.batch_size=30")
    words += ("optimizer=sgd", "optimizer.lr=0.1", "trainer.steps=2")
    runner.train([*words, "run.dir=run"], quiet=True)
    runner.train([*words, "run.dir=padded", "loader.pack=false"], quiet=True)
    assert max(rows) > (1 if 120 in positions.values() else 0)
    packed, padded = (load_file(f"{run}/weights/last.safetensors") for run in ("run", "padded"))
    torch.testing.assert_close(packed, padded, atol=rounding, rtol=1e-5)


@pytest.mark.slow
def test_a_shared_prompt_is_computed_once_also_in_generating(project, tiny, pairs, train, predict):
    words = (*tiny("llama", initializer_range=0.5, max_position_embeddings=256), *QA, *CAUSAL)
    words += (f"data.template='{'why is the fee ' * 8}{{prompt}}'", "loader.batch_size=24")
    tokens, found = [], {}

    def count(module, args):
        if isinstance(module, torch.nn.Embedding):
            tokens.append(args[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        for pack in ("auto", "false"):
            train(*words, "trainer.steps=1", "split.val=0", f"loader.pack={pack}", run=pack)
            in_step = tokens[-1]
            tokens.clear()
            texts = predict("qa.jsonl", "task.generate.max_new_tokens=3", run=pack)
            in_predict = sum(tokens)
            beams = ("task.generate.max_new_tokens=3", "task.generate.num_beams=2")
            found[pack] = in_step, in_predict, texts, predict("qa.jsonl", *beams, run=pack)
    shared, plain = found.values()
    assert shared[2:] == plain[2:] and len({row["prediction"] for row in plain[2]}) > 3
    assert 3 * shared[0] < plain[0] and 2 * shared[1] < plain[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "words", "ways"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, CAUSAL, ["groups"]),
        ("convbert", {"embedding_size": 16}, ["data.text=question"], []),
        ("llama", {}, CAUSAL, ["shared"]),
    ],
)
def test_a_leak_between_texts_is_found_under_bf16(
    project, tiny, pairs, train, kind, settings, words, ways
):
    adapter = ("model.dtype=bf16", "model.lora.targets=all-linear")
    train(*tiny(kind, **settings), *QA, *words, *adapter, "trainer.steps=1")
    assert list(project.read_json("run/run.json")["packing"].values()) == ways


OWN = """
import torch, transformers
from runner.integrations.hf.model import load_model

def wrapped(task, outputs):
    return load_model("bert", task, outputs)

class Mean(torch.nn.Module):
    def __init__(self, outputs, masked):
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained("bert")
        self.head, self.masked = torch.nn.Linear(16, outputs), masked

    def forward(self, input_ids, attention_mask):
        states = self.body(input_ids, attention_mask=attention_mask).last_hidden_state
        return self.head((states * attention_mask[..., None] if self.masked else states).mean(1))
"""


def test_a_wrapper_around_the_built_in_model_is_packed_like_it(project, tiny, pairs, train):
    tiny("bert")
    project.write("own.py", OWN)
    words = (*QA, "data.text=question", "data.pretrained=bert", "trainer.steps=1")
    train("model._target_=own.wrapped", *words)
    assert project.read_json("run/run.json")["packing"] == {"bert": "rows"}


def test_own_models_ask_for_it_and_are_checked_too(project, tiny, pairs, train):
    tiny("bert")
    project.write("own.py", OWN)
    words = ("model._target_=own.Mean", *QA, "data.text=question", "data.pretrained=bert")
    words += ("trainer.steps=1",)
    train(*words, "model.masked=true", run="auto")
    assert "packing" not in project.read_json("auto/run.json")
    train(*words, "model.masked=true", "loader.pack=true")
    assert project.read_json("run/run.json")["packing"] == {"body": "rows"}
    with pytest.raises(ConfigError, match="no way to skip padding gives this model the same loss"):
        train(*words, "model.masked=false", "loader.pack=true", run="unmasked")


@pytest.mark.slow
def test_a_run_that_began_padded_goes_on_so(project, tiny, pairs, train):
    words = (*tiny("bert"), *QA, "data.text=question")
    train(*words, "loader.pack=false", "trainer.steps=4", run="padded")
    train(*words, "loader.pack=true", "trainer.steps=4", run="packed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runner.integrations.hf.packing.is_wanted", lambda *_: False)
        train(*words, "trainer.steps=2")
    assert "packing" not in json.loads((project.path / "run/run.json").read_text())
    runner.resume("run", ["trainer.steps=4"], quiet=True)
    assert project.weights("run") == project.weights("padded") != project.weights("packed")
