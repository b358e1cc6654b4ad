import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import runner
from runner.common import findings
from runner.errors import ConfigError, DataError
from runner.integrations.hf.model import load_model
from runner.integrations.hf.processors import image_settings

pytestmark = pytest.mark.needs("tables", "language")

WORDS = ["good", "bad", "the", "film", "was", "very"]
TEXT = ("model=hf", "model.name=tiny", "data=table", "data.path=t.csv")


def load_table(*arguments, **options):
    from runner.domains.tables import reader

    return reader.load_table(*arguments, **options)


@pytest.fixture
def texts(project):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, max_position_embeddings=24, **sizes
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained("tiny")
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)})
    tokenizer.save_pretrained("tiny")
    rng = np.random.default_rng(0)
    rows = [" ".join([WORDS[n % 2], *rng.choice(WORDS[2:], 2 + n % 9)]) for n in range(60)]
    lines = [
        f"{text},{WORDS[n % 2]},{n % 7}.5,{n % 2},{int(n % 3 == 0)}" for n, text in enumerate(rows)
    ]
    project.write("t.csv", "\n".join(["review,mood,score,p,q", *lines]))
    return rows


def train(*words, run="run"):
    return runner.train([f"run.dir={run}", *words], quiet=True)


def predictions(source):
    runner.predict("run", source, "p.jsonl", quiet=True)
    return list(map(json.loads, Path("p.jsonl").read_text().splitlines()))


def as_transformers_loads_it(auto):
    shutil.copy("run/weights/best.safetensors", "run/pretrained/model.safetensors")
    return auto.from_pretrained("run/pretrained").eval()


@pytest.mark.slow
def test_text_run_stands_alone(project, texts):
    words = (*TEXT, "data.target=mood", "freeze=[bert.embeddings]", "loader.batch_size=8")
    train(*words, "trainer.epochs=2", run="straight")
    train(*words, "trainer.epochs=1")
    from safetensors.numpy import load_file

    first = load_file("tiny/model.safetensors")["embeddings.word_embeddings.weight"]
    shutil.rmtree("tiny")
    result = runner.resume("run", ["trainer.epochs=2"], quiet=True)
    assert project.weights("run") == project.weights("straight")
    assert project.weights("run")["bert.embeddings.word_embeddings.weight"] == first.tobytes()
    assert result.metrics["lr"] == 5e-5
    assert runner.evaluate("run", quiet=True).metrics["val/loss"] == result.best["value"]

    new = [*texts[:3], "good " * 100, "film"]
    project.write("new.csv", "\n".join(["review", *new]))
    found = [row["probability_good"] for row in predictions("new.csv")]
    described = runner.export("run", "m.onnx", quiet=True)
    assert described["inputs"][0]["shape"] == ["batch", "length"]
    model = as_transformers_loads_it(transformers.AutoModelForSequenceClassification)
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/pretrained")
    batch = tokenizer(new, padding=True, truncation=True, max_length=24, return_tensors="pt")
    logits = model(**batch).logits
    assert found == pytest.approx(logits.softmax(1)[:, model.config.label2id["good"]].tolist())
    import onnxruntime

    feed = {name: tensor.numpy() for name, tensor in batch.items()}
    exported = onnxruntime.InferenceSession("m.onnx").run(None, feed)[0]
    np.testing.assert_allclose(exported, logits.detach(), atol=1e-6)
    assert Path(described["preprocessing"]["tokenizer"]).is_file()


@pytest.mark.parametrize(
    ("words", "column"),
    [
        (["task=regression", "data.target=score"], "prediction"),
        (["task=multilabel", "data.target=[p,q]"], "probability_q"),
    ],
)
def test_other_tasks(project, texts, words, column):
    train(*TEXT, *words, "trainer.steps=2")
    low, high = (2.5, 4.5) if column == "prediction" else (0.4, 0.6)
    assert all(low < row[column] < high for row in predictions("t.csv"))


def test_texts_that_are_mostly_cut_stop(project, texts):
    def load(name, **options):
        return load_table(name, "mood", pretrained="tiny", split={"val": 0}, **options)

    for name, words in {"fits.csv": 22, "long.csv": 23}.items():
        project.write(name, "review,mood\n" + f"{'film ' * words},good\n{'the ' * words},bad\n" * 6)
    fitting = load("fits.csv", text="review").preprocessing
    with pytest.raises(findings.CheckError, match="100% of the texts .*data.max_length=24"):
        load("long.csv", text="review")
    with pytest.raises(findings.CheckError, match="long.csv: 100% of the texts"):
        list(fitting.inputs(Path("long.csv"), 16))
    with findings.allow("cut_texts"):
        allowed = load("long.csv", text="review")
    for splits in (allowed, load("long.csv", text="review", max_length=24)):
        [batch] = splits.preprocessing.inputs(Path("long.csv"), 16)
        assert batch.values["input_ids"].shape == (12, 24)


def test_columns_and_padding(project, texts):
    with findings.recording() as found:
        splits = load_table("t.csv", "mood", pretrained="tiny", split={"val": 0})
    assert "reads only 'review', and not 'score'" in found[0][1]
    model, seen = load_model("tiny", "classification", 2), []
    model.bert.embeddings.register_forward_hook(lambda *call: seen.append(call[2].shape[1]))
    batch = splits.train.take(torch.tensor([0, 1]))
    model(**{name: value for name, value in batch.items() if name != "target"})
    assert (batch["input_ids"].shape[1], seen) == (13, [6])

    pair = load_table(
        "t.csv", "p", features=["review", "mood"], pretrained="tiny", split={"val": 0}
    )
    wanted = transformers.AutoTokenizer.from_pretrained("tiny")(texts[0], "good")
    for name, values in wanted.items():
        assert pair.train[0][name][: len(values)].tolist() == values
    with pytest.raises(DataError, match="needs a column of text"):
        load_table("t.csv", "mood", drop="review", pretrained="tiny")
    with pytest.raises(ConfigError, match="data.max_length must be from 5 to 24"):
        load_table("t.csv", "mood", pretrained="tiny", max_length=99)
    with pytest.raises(DataError, match="is a text model"):
        train("model=hf", "model.name=tiny")


@pytest.mark.needs("vision")
@pytest.mark.slow
def test_image_run_uses_the_models_own_preparation(project):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=5)
    transformers.ResNetForImageClassification(config).save_pretrained("tiny")
    stored = {"size": 16, "crop_pct": 0.8, "resample": 3, "image_mean": [0.1, 0.2, 0.3]}
    project.write("tiny/preprocessor_config.json", json.dumps(stored | {"image_std": [0.5] * 3}))
    for name, shade in (("dark", 30), ("light", 220)):
        Path("pics", name).mkdir(parents=True)
        for number in range(5):
            Image.new("L", (30, 40), shade + number).save(f"pics/{name}/{number}.png")
    result = train("model=hf", "model.name=tiny", "data=images", "data.path=pics")
    shutil.rmtree("tiny")
    assert runner.evaluate("run", quiet=True).metrics["val/loss"] == result.best["value"]
    assert project.read_json("run/artefacts/val/worst.json")["columns"][0] == "file"
    found = predictions("pics/dark/0.png")[0]["probability_dark"]
    pixels = (
        ((30 / 255 - torch.tensor([0.1, 0.2, 0.3])) / 0.5).view(1, 3, 1, 1).repeat(1, 1, 16, 16)
    )
    runner.export("run", "m.pt2", quiet=True)
    logits = as_transformers_loads_it(transformers.AutoModelForImageClassification)(pixels).logits
    assert found == pytest.approx(logits.softmax(1)[0, 0].item(), abs=1e-6)
    torch.testing.assert_close(torch.export.load("m.pt2").module()(pixels), logits)


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        ({"size": 224}, ([224, 224], "stretch", 1.0)),
        ({"size": {"shortest_edge": 224}, "crop_pct": 0.875}, ([224, 224], "crop", 0.875)),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.875}, ([384, 384], "stretch", 1.0)),
        ({"size": {"shortest_edge": 256}, "crop_size": 224}, ([224, 224], "crop", 0.875)),
        ({"size": {"height": 32, "width": 48}}, ([32, 48], "stretch", 1.0)),
    ],
)
def test_image_settings(project, stored, wanted):
    project.write("m/preprocessor_config.json", json.dumps(stored))
    project.write("m/config.json", "{}")
    found = image_settings("m")
    assert (found["size"], found["resize"], found["crop_fraction"]) == wanted


def test_code_that_comes_with_a_model_is_not_run(project):
    mapped = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    project.write("m/config.json", json.dumps(mapped))
    project.write("m/own.py", "open('ran', 'w')")
    with pytest.raises(ConfigError, match="model.trust_remote_code=true"):
        load_model("m", "classification", 2)
    assert not Path("ran").exists()
