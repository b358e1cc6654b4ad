"""task=embedding, with sentence-transformers as the oracle."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.errors import ConfigError, DataError, UserError

pytestmark = [pytest.mark.needs("language", "tables"), pytest.mark.slow]

WORDS = ["the", "a", "card", "bank", "lost", "my", "why", "is", "pending", "fee", "twice", "help"]
STEADY = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DATA = ["task=embedding", "data=table", "data.path=rows.jsonl", "data.query=q", "data.document=d"]
SGD = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0", "optimizer.weight_decay=0"]
IN_ORDER = ["loader.shuffle=false", "trainer.epochs=1", "split.val=0"]
UNTRAINED = ["optimizer.lr=0", "trainer.steps=1"]
TEXTS = ["Lost my CARD", "why", "the bank is pending " * 20 + "a", "why"]


def write(rows, name="rows.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return rows


def make_rows(count, seed=0):
    """Rows whose texts all differ."""
    random = np.random.default_rng(seed)

    def text(mark):
        return " ".join([*random.choice(WORDS, random.integers(1, 9)), mark])

    return [{key: text(f"{key}{n}") for key in "qdn"} for n in range(count)]


def library(name, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu", local_files_only=True, **options)


def save_stack(body, mode, *, dense=False, normalize=False, text=None, **options):
    """Saves a model of sentence-transformers as `stack`."""
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(body), modules.Pooling(16, mode)]
    width = parts[1].get_embedding_dimension()
    parts += [modules.Dense(width, 8)] * dense + [modules.Normalize()] * normalize
    library(None, modules=parts, **options).save("stack", create_model_card=False)
    if text:
        Path("stack/sentence_bert_config.json").write_text(json.dumps(text))
    return ["model=hf", "model.name=stack"]


def vectors(texts, *words, run="run"):
    return np.array([row["embedding"] for row in runner.load(run, words).predict(texts)])


def library_loss(model, rows, keys="qdn"):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    columns = [model.preprocess([row[key] for row in rows]) for key in keys]
    return MultipleNegativesRankingLoss(model)(columns, None)


def library_steps(name, rows, size):
    """The weights after plain SGD on the library's loss, and the mean loss."""
    model, losses = library(name).train(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for start in range(0, len(rows), size):
        optimizer.zero_grad()
        (loss := library_loss(model, rows[start : start + size])).backward()
        optimizer.step()
        losses += [loss.item()] * len(rows[start : start + size])
    return model[0].auto_model.state_dict(), np.mean(losses)


def assert_trained_like(project, run, wanted):
    weights, loss = wanted
    found, start = load_file(f"{run}/weights/last.safetensors"), load_file("bert/model.safetensors")
    assert max((found[name] - start[name]).abs().max() for name in start) > 1e-2
    torch.testing.assert_close(found, dict(weights), atol=2e-5, rtol=1e-4)
    assert project.rows(run)[-1]["train/loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("size, accumulate", [(12, 1), (4, 3)])
def test_loss_and_gradients_are_the_librarys(project, tiny, train, size, accumulate):
    model, rows = tiny("bert", **STEADY), make_rows(21)
    rows[1]["d"] = rows[5]["d"] = rows[6]["n"] = rows[0]["d"]
    write(rows)
    batching = [f"loader.batch_size={size}", f"trainer.accumulate={accumulate}"]
    train(*model, *DATA, "data.negative=n", *SGD, *IN_ORDER, *batching)
    assert_trained_like(project, "run", library_steps("bert", rows, 12))
    assert project.read_json("run/run.json")["packing"]


def test_processes_train_and_score_as_one(project, tiny):
    """The last batch of each split has one row, so the second process has only filler."""
    model, rows = tiny("bert", **STEADY), write(make_rows(19))
    held_out = write(make_rows(7, seed=1), "val.jsonl")
    words = [*model, *DATA, "data.negative=n", "data.val_path=val.jsonl", *SGD, *IN_ORDER[:2]]
    words += ["loader.batch_size=6", "trainer.accumulate=2", "trainer.devices=2"]
    project.run("train", *words, "run.dir=run")
    weights, loss = library_steps("bert", rows, 12)
    assert_trained_like(project, "run", (weights, loss))
    (trained := library("bert"))[0].auto_model.load_state_dict(weights)
    logged = project.rows("run")[-1]
    assert logged["val/loss"] == pytest.approx(library_loss(trained, held_out).item(), abs=1e-4)
    for name, value in library_scores(trained, held_out).items():
        assert logged[f"val/{name}"] == pytest.approx(value)


def test_accumulation_replays_dropout(tiny, train):
    """Against one graph over all three parts, with the same random draws."""
    from runner.domains.language.from_tables.pairs import PairPreprocessing
    from runner.integrations.hf.model import load_model

    tiny("bert", hidden_dropout_prob=0.3)
    write(make_rows(10))
    train("model=hf", "model.name=bert", *DATA, *UNTRAINED)
    stored = json.loads(Path("run/preprocessing.json").read_text())["settings"]
    data = PairPreprocessing.load(stored, Path("run/pretrained")).labelled(Path("rows.jsonl"))
    model, seen = load_model("bert", "embedding"), []
    model.register_forward_hook(lambda _, __, output: seen.append(output["sentence_embedding"]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    task = runner.tasks.Embedding()
    trainer = runner.Trainer(model, task=task, optimizer=optimizer, accumulate=3, device="cpu")
    trainer.fit(data, steps=1, batch_size=4, shuffle=False)
    first, *ahead, second, third = seen[-5:]
    assert [each.requires_grad for each in seen[-5:]] == [True, False, False, True, True]
    assert ahead[0].equal(second) and ahead[1].equal(third)
    assert (
        not model(**{key: value[None] for key, value in list(data[0].items())[:2]})[
            "sentence_embedding"
        ][0]
        .isclose(first)
        .all(1)
        .any()
    )


def test_a_repeated_text_is_embedded_once_and_is_no_negative_of_its_query(project, tiny, train):
    model = tiny("bert", **STEADY)
    pairs = [("lost", "card"), ("my card", "card"), ("why", "fee"), ("why", "bank"), ("a", "fee")]
    negatives = ["fee", "", "help", None, "fee"]
    write([{"q": q, "d": d, "n": n} for (q, d), n in zip(pairs, negatives, strict=True)])
    project.write("counting.py", COUNTING)
    train(*model, *DATA, "data.negative=n", *IN_ORDER, "task._target_=counting.Counting")
    oracle, documents = library("bert"), [*(d for _, d in pairs), *filter(None, negatives)]
    losses = []
    for query, document in pairs:
        own = [d for d in documents if d == document or (query, d) not in pairs]
        logits = 20 * oracle.similarity(oracle.encode([query]), oracle.encode(own))[0]
        losses.append(-logits.log_softmax(0)[own.index(document)].item())
    logged = project.rows("run")[-1]
    assert logged["train/loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    assert logged["train/texts"] == 8


COUNTING = """
import runner

class Counting(runner.tasks.Embedding):
    def fit_batch(self, model, batch):
        rows = []
        with model.register_forward_hook(lambda _, __, output: rows.append(len(output[0]))):
            result = super().fit_batch(model, batch)
        result.values = {"texts": sum(rows)}
        return result
"""


def library_scores(model, rows):
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    corpus = {row[key]: row[key] for row in rows for key in "dn"}
    relevant = {row["q"]: {each["d"] for each in rows if each["q"] == row["q"]} for row in rows}
    cuts = {"precision_recall_at_k": [1, 10], "mrr_at_k": [1000], "ndcg_at_k": [10]}
    found = InformationRetrievalEvaluator({q: q for q in relevant}, corpus, relevant, **cuts)(model)
    names = {"recall_at_1": "recall@1", "recall_at_10": "recall@10", "mrr": "mrr@1000"}
    names["ndcg_at_10"] = "ndcg@10"
    return {ours: found[f"{model.similarity_fn_name}_{theirs}"] for ours, theirs in names.items()}


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_retrieval_on_a_new_file_is_the_librarys(tiny, train, monkeypatch, similarity):
    monkeypatch.setattr("runner.domains.language.retrieval._SCORES_AT_A_TIME", 500)
    tiny("bert")
    model = save_stack("bert", "mean", similarity_fn_name=similarity)
    write(make_rows(10))
    train(*model, *DATA, "data.negative=n", *UNTRAINED)
    rows = make_rows(50, seed=1)
    for n, row in enumerate(rows):  # One query has 14 documents, and others share some.
        row |= {"q": rows[max(13, n - n % 3)]["q"], "d": rows[n % 40]["d"]}
    write(rows, "new.jsonl")
    found = runner.evaluate("run", ["data.path=new.jsonl"], quiet=True).metrics
    for name, value in library_scores(library("stack"), rows).items():
        assert found[f"test/{name}" if f"test/{name}" in found else f"val/{name}"] == pytest.approx(
            value
        )
    again = runner.evaluate("run", ["data.path=new.jsonl", "loader.batch_size=3"], quiet=True)
    assert again.metrics == pytest.approx(found, abs=1e-5)


def test_ties_and_nan_do_not_flatter():
    labels = torch.arange(1, 41).view(20, 2)
    collapsed, broken = runner.evaluators.Retrieval(), runner.evaluators.Retrieval()
    collapsed.update(torch.ones(20, 2, 4), labels)
    assert list(collapsed.compute().values()) == [0, 0, pytest.approx(1 / 20), 0]
    broken.update(torch.full((20, 2, 4), torch.nan), labels)
    assert np.isnan(list(broken.compute().values())).all()


PROMPTS = {"query": "why: ", "document": "help: "}
STACKS = {
    "cls": {"mode": "cls", "normalize": True, "truncate_dim": 6},
    "max": {"mode": "max", "text": {"max_seq_length": 9, "do_lower_case": True}},
    "several": {"mode": ["weightedmean", "lasttoken", "mean_sqrt_len_tokens"], "dense": True},
    "prompts": {"mode": "mean", "dense": True, "normalize": True, "prompts": PROMPTS},
    "default prompt": {"mode": "mean", "prompts": {"any": "the "}, "default_prompt_name": "any"},
}


@pytest.mark.parametrize("name", [*STACKS, "bert", "llama", "chat", "t5"])
def test_vectors_are_the_librarys_at_the_start_and_in_the_export(tiny, train, name):
    if name in STACKS:
        tiny("bert")
        model = save_stack("bert", **STACKS[name])
    else:
        model = tiny("llama", chat=True) if name == "chat" else tiny(name)
    if name == "bert":
        file = Path("bert/tokenizer_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"truncation_side": "left"}))
    write(make_rows(10))
    train(*model, *DATA, *UNTRAINED)
    train(*model, *DATA, "optimizer.lr=0.01", "trainer.steps=2", run="trained")
    runner.export("trained", "out", format="hf", quiet=True)
    for run, folder in (("run", model[1].partition("=")[2]), ("trained", "out")):
        oracle = library(folder)
        for role in ("query", "document"):
            encode = getattr(oracle, f"encode_{role}") if name == "prompts" else oracle.encode
            found = vectors(TEXTS, f"data.embed={role}", run=run)
            np.testing.assert_allclose(found, encode(TEXTS), atol=1e-5)
    assert not any("pooling" in key for key in load_file("out/model.safetensors"))


@pytest.mark.parametrize(
    "file, old, new, problem",
    [
        ("modules.json", ".Normalize", ".LayerNorm", "module .*LayerNorm"),
        ("2_Dense/config.json", "torch.nn.modules.activation", "mine", "activation mine"),
        ("1_Pooling/config.json", "true", "false", "leaves out the prompt"),
        ("sentence_bert_config.json", "{", '{"query_length": 5,', "query_length=5"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(tiny, train, file, old, new, problem):
    tiny("bert")
    model, path = save_stack("bert", **STACKS["prompts"]), Path("stack", file)
    path.write_text(path.read_text().replace(old, new, 1))
    write(make_rows(10))
    with pytest.raises(ConfigError, match=problem):
        train(*model, *DATA)


def test_predict_takes_queries_documents_or_lines(project, tiny, train, predict):
    import pandas as pd

    write(rows := make_rows(10))
    train(*tiny("bert"), *DATA, "data.query_prompt='why: '", *UNTRAINED)
    texts, oracle = [row["d"] for row in rows], library("bert")
    as_queries, as_documents = oracle.encode(texts, prompt="why: "), oracle.encode(texts)
    write([{"q": text} for text in texts], "queries.jsonl")
    write([{"d": text, "id": 1} for text in texts], "documents.jsonl")
    project.write("lines.txt", "\n".join(texts))
    for source, words, wanted in [
        ("queries.jsonl", [], as_queries),
        ("documents.jsonl", [], as_documents),
        ("rows.jsonl", ["data.embed=document"], as_documents),
        ("lines.txt", ["data.embed=query"], as_queries),
    ]:
        found = [row["embedding"] for row in predict(source, *words)]
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    with pytest.raises(ConfigError, match="data.embed=query or data.embed=document"):
        predict("lines.txt")
    for file in ("p.csv", "p.parquet"):
        runner.predict("run", "documents.jsonl", file, quiet=True)
    in_csv = list(map(json.loads, pd.read_csv("p.csv")["embedding"]))
    np.testing.assert_allclose(in_csv, as_documents, atol=1e-5)
    assert np.array_equal(np.stack(pd.read_parquet("p.parquet")["embedding"]), in_csv)


def test_lora_resumes_exactly_and_exports(project, tiny, train, interrupt):
    tiny("bert")
    model = save_stack("bert", **STACKS["prompts"])
    write(make_rows(30))
    words = [*model, *DATA, "model.lora.r=2", "optimizer.lr=0.01", "trainer.accumulate=2"]
    words += ["loader.batch_size=4", "trainer.epochs=2", "hooks.trouble._target_=own.Trouble"]
    train(*words)
    interrupt([*words, "run.dir=cut"], 4)
    Path("stack/modules.json").unlink()  # The run has its own copy.
    runner.resume("cut", quiet=True)
    assert project.weights("cut") == project.weights("run")
    assert project.rows("cut")[-1] == project.rows("run")[-1]
    wanted = vectors(TEXTS, "data.embed=query")
    for form in ("hf", "adapter"):
        runner.export("run", form, format=form, quiet=True)
        np.testing.assert_allclose(library(form).encode_query(TEXTS), wanted, atol=1e-5)


BAG = """
from torch import nn

class Bag(nn.Module):
    def __init__(self, pools=True):
        super().__init__()
        self.words, self.pools = nn.Embedding(330, 8, padding_idx=0), pools

    def forward(self, input_ids, attention_mask):
        return self.words(input_ids).sum(1) if self.pools else self.words(input_ids)
"""


@pytest.mark.parametrize("is_own", [False, True])
def test_a_graph_gives_the_embedding(project, tiny, train, is_own):
    import onnxruntime

    model = tiny("bert")
    if is_own:
        project.write("bag.py", BAG)
        project.write("conf/model/bag.yaml", "_target_: bag.Bag")
        model = ["model=bag", "data.pretrained=bert"]
    write(make_rows(20))
    train(*model, *DATA, "trainer.epochs=1")
    runner.export("run", "model.pt2", quiet=True)
    tokens = library("bert").preprocess(TEXTS[:2])
    found = torch.export.load("model.pt2").module()(tokens["input_ids"], tokens["attention_mask"])
    np.testing.assert_allclose(found, vectors(TEXTS[:2]), atol=1e-5)
    if is_own:
        runner.export("run", "model.onnx", quiet=True)
        feed = {name: tokens[name].numpy() for name in ("input_ids", "attention_mask")}
        (in_onnx,) = onnxruntime.InferenceSession("model.onnx").run(["sentence_embedding"], feed)
        np.testing.assert_allclose(in_onnx, found, atol=1e-5)
        with pytest.raises(DataError, match="one vector for each text"):
            train(*model, *DATA, "+model.pools=false", run="states")


def test_held_out_queries_are_new(tiny, train):
    from runner.domains.tables.reader import load_table

    model, rows = tiny("bert"), make_rows(60)
    rows = write([row | {"q": rows[n // 3]["q"]} for n, row in enumerate(rows)])
    splits = load_table("rows.jsonl", task="embedding", query="q", document="d", pretrained="bert")
    trained, held_out = ({row["labels"][0].item() for row in splits[s]} for s in ("train", "val"))
    assert (len(trained), len(held_out), len(trained | held_out)) == (16, 4, 20)
    write([*make_rows(5, seed=1), *rows[:30:3]], "val.jsonl")
    with pytest.raises(UserError, match="copies of training rows"):
        train(*model, *DATA, "data.val_path=val.jsonl")


def test_a_row_without_its_document_is_named(tiny, train):
    write([*make_rows(5), {"q": "why", "d": " "}])
    with pytest.raises(DataError, match="line 6.*'d' is empty"):
        train(*tiny("bert"), *DATA)


def test_steps_without_negatives_stop_the_run(tiny, train):
    write(make_rows(5))
    words = [*tiny("bert"), *DATA, "loader.batch_size=1", "trainer.epochs=1"]
    with pytest.raises(UserError, match="only one document"):
        train(*words)
    assert train(*words, "trainer.accumulate=2", run="pairs").metrics["train/loss"] > 0


def test_offline_a_models_pooling_is_not_guessed(monkeypatch, tmp_path):
    from runner.integrations.hf.pooling import TextSettings

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="Offline"):
        TextSettings.of("some/model", False, {})


def test_lists_of_texts_read_like_rows_and_columns(project, tiny, train):
    import pandas as pd

    words = [*tiny("bert", **STEADY), *DATA, *IN_ORDER]
    nested = [
        {"q": "a", "d": ["fee", "it's "], "n": ["why", "is"]},
        {"q": "my", "d": ["card"], "n": []},
    ]
    flat = [{"q": "a", "d": d, "n": "why", "m": "is"} for d in ("fee", "it's")]
    write([*flat, {"q": "my", "d": "card"}])
    train(*words, "data.negative=[n,m]")
    write(nested, "lists.jsonl")
    pd.DataFrame(nested).to_csv("lists.csv")
    pd.DataFrame(nested).to_parquet("lists.parquet")
    for kind in ("jsonl", "csv", "parquet"):
        train(*words, "data.negative=n", f"data.path=lists.{kind}", run=kind)
        assert project.weights(kind) == project.weights("run")
    write([{"q": "a", "d": [{"text": "fee"}]}] * 2)
    with pytest.raises(DataError, match="'d' holds lists"):
        train(*words, run="dicts")
