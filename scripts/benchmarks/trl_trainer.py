"""One epoch of LoRA with trl, at its fastest settings on a CPU.

python trl_trainer.py chats|preference MODEL FILE BATCH_SIZE RATE fp32|bf16

Activation checkpointing is off, and chats are grouped by length. trl's packing keeps texts apart
only under FlashAttention, which needs a GPU.
"""

import sys

import datasets
import peft
import trl

MODEL_SETTINGS = {
    "fp32": {"dtype": "float32"},
    "bf16": {"dtype": "bfloat16", "attn_implementation": "eager"},  # Faster than sdpa in 16 bits.
}


def main(kind: str, name: str, file: str, batch_size: str, rate: str, precision: str) -> None:
    settings = {
        "output_dir": "trainer",
        "num_train_epochs": 1,
        "per_device_train_batch_size": int(batch_size),
        "learning_rate": float(rate),
        "use_cpu": True,
        "activation_checkpointing": False,
        "bf16": precision == "bf16",
        "model_init_kwargs": MODEL_SETTINGS[precision],
    }
    given = {
        "train_dataset": datasets.Dataset.from_json(file, cache_dir="datasets"),
        "peft_config": peft.LoraConfig(task_type="CAUSAL_LM", r=8),
    }
    if kind == "chats":
        grouped = trl.SFTConfig(**settings, train_sampling_strategy="group_by_length")
        trainer = trl.SFTTrainer(name, args=grouped, **given)
    else:
        trainer = trl.DPOTrainer(name, args=trl.DPOConfig(**settings), **given)
    print(trainer.train().training_loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
