"""Peak memory of each of two processes, beyond a tiny model's, as a multiple of the weights.

    python scripts/bench_fsdp.py [--layers 8] [--cases 5]

The model is a Llama of width 1024, with 51 MB a layer. It trains with plain SGD, validates and
saves after each of two epochs, and is tested with the best weights.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import transformers
from benchmarks.processes import RUNNER, measure

HOOK = """
import atexit
import json
from pathlib import Path

import runner
from runner.common.processes.settings import peak_memory


class Peaks(runner.Hook):
    def __init__(self):
        self.peaks = []

    def on_train_start(self, trainer):
        self.peaks.append(peak_memory())
        self.file = Path(f"peaks-{trainer.ranks.rank}.json")

    def on_step_end(self, trainer):
        self.peaks[1:] = self.peaks[1:] or [peak_memory()]

    def on_train_end(self, trainer):
        atexit.register(lambda: self.file.write_text(json.dumps([*self.peaks, peak_memory()])))
"""
TRAIN = [
    *(RUNNER, "train", "model=hf", "task=language", "data=tokens", "data.path=train.npy"),
    *("data.val_path=val.npy", "data.test_path=test.npy", "data.context=4"),
    *("optimizer=sgd", "optimizer.momentum=0", "loader.batch_size=2", "trainer.epochs=2"),
    *("trainer.devices=2", "hooks.checkpoint.keep=1", "+hooks.peaks._target_=peaks.Peaks"),
]
FSDP, RANDOM = "trainer.strategy=fsdp", "model.pretrained=false"
CASES = {
    "FSDP, pretrained": [*TRAIN, FSDP, "model.name=large", "run.dir=first"],
    "FSDP, resumed": [RUNNER, "resume", "first", "trainer.epochs=4"],
    "FSDP, random weights and `init_from`": [
        *(*TRAIN, FSDP, "model.name=large", RANDOM, "init_from=first")
    ],
    "FSDP, pretrained, with `model.lora`": [*TRAIN, FSDP, "model.name=large", "model.lora.r=8"],
    "DDP": [*TRAIN, "model.name=large"],
}


def save_llama(folder: Path, width: int, layers: int) -> int:
    """Returns the bytes of its weights."""
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=8, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    return sum(weight.nbytes for weight in model.parameters())


def peaks_of(words: list[str], folder: Path) -> np.ndarray:
    """By process: before the first step, after it, and at the end."""
    measure(words, folder)
    return np.array([json.loads((folder / f"peaks-{rank}.json").read_text()) for rank in (0, 1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=8)
    transformers.logging.disable_progress_bar()
    parser.add_argument("--cases", type=int, default=len(CASES), help="run only the first few")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "peaks.py").write_text(HOOK)
        for number, split in enumerate(("train", "val", "test")):
            np.save(folder / f"{split}.npy", np.arange(9, dtype=np.uint16) + 10 * number)
        save_llama(folder / "tiny", 16, 1)
        weights = save_llama(folder / "large", 1024, asked.layers)
        empty = peaks_of([*TRAIN, FSDP, "model.name=tiny"], folder)
        print(
            f"{weights / 1e6:.0f} MB of weights; a tiny model takes {empty.max() / 1e6:.0f} MB.\n"
        )
        print("| | Before the first step | After it | Whole run |\n|---|---|---|---|")
        for name, words in list(CASES.items())[: asked.cases]:
            ratios = (peaks_of(words, folder) - empty) / weights
            cells = " | ".join(f"{first:.2f}, {second:.2f}" for first, second in ratios.T)
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
