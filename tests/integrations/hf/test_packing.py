import json

import pytest
import torch
import transformers

import runner
from runner.errors import ConfigError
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
        ("gpt2", ["data.text=question"], ["rows"]),
        ("gpt2", CAUSAL, ["rows"]),
        ("llama", CAUSAL, ["rows"]),
        ("mistral", CAUSAL, ["groups"]),  # Its window would span several texts.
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
