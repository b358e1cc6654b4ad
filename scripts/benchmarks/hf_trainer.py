"""One epoch of a classifier on Banking77 with transformers' Trainer, as its users write it.

python hf_trainer.py MODEL FILE BATCH_SIZE RATE [grouped]
"""

import csv
import sys

import transformers


def main(name: str, file: str, batch_size: str, rate: str, order: str = "") -> None:
    with open(file, newline="", encoding="utf-8") as opened:  # noqa: PTH123
        rows = [(row["text"].strip(), row["category"]) for row in csv.DictReader(opened)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    labels = {label: n for n, label in enumerate(sorted({label for _, label in rows}))}
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(name, num_labels=len(labels))
    ids = tokenizer([text for text, _ in rows], truncation=True)["input_ids"]
    data = [
        {"input_ids": each, "labels": labels[label]}
        for each, (_, label) in zip(ids, rows, strict=True)
    ]
    settings = transformers.TrainingArguments(
        "trainer",
        num_train_epochs=1,
        per_device_train_batch_size=int(batch_size),
        learning_rate=float(rate),
        train_sampling_strategy="group_by_length" if order else "random",
    )
    collate = transformers.DataCollatorWithPadding(tokenizer)
    trainer = transformers.Trainer(model, settings, data_collator=collate, train_dataset=data)
    print(trainer.train().training_loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
