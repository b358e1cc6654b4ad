"""One epoch on Banking77 with transformers' Trainer, as its users write it.

python hf_trainer.py classifier|lora MODEL FILE BATCH_SIZE RATE [grouped]
"""

import csv
import sys

import transformers


def main(kind: str, name: str, file: str, batch_size: str, rate: str, order: str = "") -> None:
    with open(file, newline="", encoding="utf-8") as opened:  # noqa: PTH123
        rows = [(row["text"].strip(), row["category"]) for row in csv.DictReader(opened)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if kind == "classifier":
        labels = {label: n for n, label in enumerate(sorted({label for _, label in rows}))}
        auto = transformers.AutoModelForSequenceClassification
        model = auto.from_pretrained(name, num_labels=len(labels))
        ids = tokenizer([text for text, _ in rows], truncation=True)["input_ids"]
        data = [
            {"input_ids": each, "labels": labels[label]}
            for each, (_, label) in zip(ids, rows, strict=True)
        ]
        collate = transformers.DataCollatorWithPadding(tokenizer)
    else:
        import peft

        tokenizer.pad_token = tokenizer.eos_token
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8))
        prompts = tokenizer([f"{text}\n" for text, _ in rows])["input_ids"]
        answers = tokenizer([label + tokenizer.eos_token for _, label in rows])["input_ids"]
        data = [
            {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    settings = transformers.TrainingArguments(
        "trainer",
        num_train_epochs=1,
        per_device_train_batch_size=int(batch_size),
        learning_rate=float(rate),
        train_sampling_strategy="group_by_length" if order else "random",
    )
    trainer = transformers.Trainer(model, settings, data_collator=collate, train_dataset=data)
    print(trainer.train().training_loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
