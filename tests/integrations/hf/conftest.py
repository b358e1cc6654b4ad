"""Tiny models with random weights, saved as the hub's are."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import runner
from runner.integrations.hf.hub import import_peft

import_peft()  # Before a test uses peft by itself.

TEXT = "the a card bank lost my transfer why is pending fee charged twice help please"
WORDS = TEXT.split()
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = SIZES | {"intermediate_size": 32, "max_position_embeddings": 66}
DECODER = ENCODER | {"num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": ("CausalLM", {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}),
    "llama": ("CausalLM", DECODER),
    "mistral": ("CausalLM", DECODER | {"sliding_window": 24}),
    "bloom": ("CausalLM", {"hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "t5": ("Seq2SeqLM", {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}),
    "lfm2": ("CausalLM", DECODER),
    "convbert": ("", ENCODER),
    "bert": ("", ENCODER),
    "roberta": ("", ENCODER),
    "fnet": ("", {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32}),
}


def make_tokenizer(around):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["<pad>", "<|start|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TEXT, *WORDS, "user assistant"], trainer)
    if around:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            around, special_tokens=[("<|start|>", 1), ("<|end|>", 2)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<|end|>"
    )


@pytest.fixture
def tiny(project):
    """Saves a model of that architecture in the folder of its name, and gives its overrides."""

    def save(kind, chat=None, seed=0, **settings):
        head, sizes = ARCHITECTURES[kind]
        tokenizer = make_tokenizer(
            {"Seq2SeqLM": "$A <|end|>", "": "<|start|> $A <|end|>"}.get(head)
        )
        tokenizer.chat_template = CHATML if chat is True else chat
        ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        ids |= {"decoder_start_token_id": 0} if kind == "t5" else {}
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(tokenizer), **ids | sizes | settings
        )
        torch.manual_seed(seed)
        auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
        auto.from_config(config).save_pretrained(kind)
        tokenizer.save_pretrained(kind)
        return ["model=hf", f"model.name={kind}"]

    return save


@pytest.fixture
def pairs(project):
    """qa.jsonl, whose answers follow from a question's first word. Gives the rows."""
    random = np.random.default_rng(0)
    rows = [
        {
            "question": " ".join([["lost", "fee"][n % 2], *random.choice(WORDS[:4], n % 11)]),
            "answer": ["card help", "bank"][n % 2],
        }
        for n in range(30)
    ]
    project.write("qa.jsonl", "\n".join(map(json.dumps, rows)))
    return rows


@pytest.fixture
def train(project):
    def run(*words, run="run"):
        usual = ["loader.batch_size=8", "hooks.summary=null"]
        keys = {word.partition("=")[0] for word in words}
        usual = [word for word in usual if word.partition("=")[0] not in keys]
        return runner.train([f"run.dir={run}", *usual, *words], quiet=True)

    return run


@pytest.fixture
def predict(project):
    def run(source, *words, run="run"):
        runner.predict(run, source, "p.jsonl", words, quiet=True)
        return list(map(json.loads, Path("p.jsonl").read_text().splitlines()))

    return run
