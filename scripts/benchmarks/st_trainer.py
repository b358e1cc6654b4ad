"""One epoch on Banking77 with sentence-transformers' trainer, as its documentation recommends.

python st_trainer.py MODEL FILE BATCH_SIZE RATE FOLDER [bf16] [duplicates]
python st_trainer.py FOLDER FILE    scores a model's folder on held-out pairs
"""

import csv
import sys
from pathlib import Path

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss


def read_pairs(file: str) -> list[dict[str, str]]:
    with Path(file).open(newline="", encoding="utf-8") as opened:
        rows = csv.DictReader(opened)
        return [{"query": row["text"].strip(), "document": row["category"]} for row in rows]


def train(name: str, file: str, batch_size: str, rate: str, folder: str, *options: str) -> None:
    model = SentenceTransformer(name, device="cpu")
    settings = SentenceTransformerTrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=int(batch_size),
        learning_rate=float(rate),
        batch_sampler="batch_sampler" if "duplicates" in options else "no_duplicates",
        bf16="bf16" in options,
        use_cpu=True,
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data, loss = Dataset.from_list(read_pairs(file)), MultipleNegativesRankingLoss(model)
    trainer = SentenceTransformerTrainer(model, settings, train_dataset=data, loss=loss)
    print(trainer.train().training_loss)
    model.save(folder, create_model_card=False)


def score(folder: str, file: str) -> None:
    relevant: dict[str, set[str]] = {}
    for pair in read_pairs(file):
        relevant.setdefault(pair["query"], set()).add(pair["document"])
    queries = {query: query for query in relevant}
    corpus = {document: document for document in set().union(*relevant.values())}
    evaluator = InformationRetrievalEvaluator(queries, corpus, relevant, mrr_at_k=[len(corpus)])
    found = evaluator(SentenceTransformer(folder, device="cpu"))
    for name in ("recall@1", "recall@10", f"mrr@{len(corpus)}", "ndcg@10"):
        print(f"{name} {found[f'cosine_{name}']:.4f}")


if __name__ == "__main__":
    (score if len(sys.argv) == 3 else train)(*sys.argv[1:])
