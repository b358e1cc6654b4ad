"""A head on a frozen ResNet-50, beside Lightning. All are whole processes, with an empty cache.

    python scripts/bench_frozen.py [one] [many] [sweep] [lightning] [--images 1000] [--epochs 20]

The images are drawn at random, as only the time is measured. Lightning gets them decoded and
scaled in memory, and both sides validate and save a checkpoint after every epoch.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from benchmarks.processes import RUNNER, measure
from PIL import Image

MODEL, CLASSES, SIZE = "microsoft/resnet-50", 3, 224
CASES = ("one", "many", "sweep", "lightning")
RATES = "1e-4,2e-4,5e-4,1e-3,2e-3,5e-3,1e-2,2e-2"


def write_images(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for number in range(count):
        (place := folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 256, (14, 14, 3), np.uint8)
        Image.fromarray(pixels).resize((SIZE, SIZE)).save(place / f"{number}.jpg")


def with_lightning(folder: Path, epochs: int) -> None:
    import lightning
    import torch
    from torch.utils.data import DataLoader, TensorDataset, random_split
    from transformers import AutoModel

    class Probe(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            backbone = AutoModel.from_pretrained(MODEL).requires_grad_(False).eval()
            self.backbone, self.head = backbone, torch.nn.Linear(2048, CLASSES)

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            features = self.backbone(batch[0]).pooler_output.flatten(1)
            return torch.nn.functional.cross_entropy(self.head(features), batch[1])

        def validation_step(self, batch: list[torch.Tensor]) -> None:
            self.log("val/loss", self.training_step(batch))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.head.parameters(), 1e-3)

    files = sorted(folder.glob("*/*.jpg"))
    pixels = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
    labels = torch.tensor([int(file.parent.name) for file in files])
    train, val = random_split(TensorDataset(pixels / 127.5 - 1, labels), [0.9, 0.1])
    trainer = lightning.Trainer(max_epochs=epochs, logger=False, num_sanity_val_steps=0)
    trainer.fit(Probe(), DataLoader(train, 32, shuffle=True), DataLoader(val, 32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"Of {', '.join(CASES)}. All by default.")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--lightning-on", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.lightning_on:
        with_lightning(options.lightning_on, options.epochs)
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_images(images := Path(scratch, "images"), options.images)
        words = ["model=hf", f"model.name={MODEL}", "freeze=[resnet]", "data=images"]
        words += [f"data.path={images}", "split.val=0.1", "loader.batch_size=32"]
        epochs, script = f"trainer.epochs={options.epochs}", Path(__file__).resolve()
        commands = {
            "one": [RUNNER, "train", *words, "trainer.epochs=1", "trainer.cache_frozen=false"],
            "many": [RUNNER, "train", *words, epochs],
            "sweep": [RUNNER, "sweep", *words, epochs, f"optimizer.lr={RATES}"],
            "lightning": [sys.executable, script, f"--lightning-on={images}", *sys.argv[1:]],
        }
        labels = {"one": "1 epoch, without the cache", "many": f"{options.epochs} epochs"}
        labels |= {"sweep": "A sweep of 8 rates", "lightning": f"Lightning, {labels['many']}"}
        print("| Work | Seconds | Its folder, MB |\n|---|---|---|")
        for case in options.cases or CASES:
            (folder := Path(scratch, case)).mkdir()
            cache = {"RUNNER_CACHE": str(Path(scratch, f"{case}-cache"))}
            seconds = measure(commands[case], folder, cache).seconds
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            print(f"| {labels[case]} | {seconds:.1f} | {size / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    main()
