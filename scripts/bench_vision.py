"""An epoch of resized crops, flips and mixup from JPEGs, against torchvision in a DataLoader.

    python scripts/bench_vision.py [FOLDER] [--sizes 64 128] [--images 2000]

It needs torchvision; scripts/check_vision.py makes an environment with it. Without a FOLDER of
class folders, it cuts JPEGs of 500 x 375, ImageNet's usual size, from scikit-learn's two photos.
All contenders train `model=cnn` with fused AdamW, and each one's fastest epoch counts.
"""

import argparse
import json
import os
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
from benchmarks.processes import RUNNER, measure
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader
from torchvision import datasets, io
from torchvision.transforms import v2

from runner.domains.vision.models.cnn import CNN

BATCH = 64


def write_photos(folder: Path, count: int) -> Path:
    """Parts of two photos, each of which is a class."""
    random, photos = np.random.default_rng(0), load_sample_images().images
    for row in range(count):
        left, top = random.uniform(0, (140, 52))
        part = Image.fromarray(photos[row % 2]).crop((left, top, left + 500, top + 375))
        (inner := folder / ("temple", "flower")[row % 2]).mkdir(parents=True, exist_ok=True)
        part.save(inner / f"{row}.jpg", quality=90)
    return folder


def ours(folder: Path, size: int, count: int, run: Path) -> tuple[float, float]:
    """The seconds of an epoch, and of all else: starting up, and decoding into the cache."""
    words = ["data=images", f"data.path={folder}", f"data.size={size}", "model=cnn", "split.val=0"]
    words += ["data.augment=[resized_crop,flip]", "task.mixup=0.2", f"loader.batch_size={BATCH}"]
    words += [f"trainer.epochs={count}", f"run.dir={run}", "trainer.device=cpu"]
    whole = measure([RUNNER, "train", *words, "hooks.log.every=1", "hooks.log.unit=epoch"]).seconds
    rows = map(json.loads, (run / "timing.jsonl").read_text().splitlines())
    ends = [0, *{row["step"]: row["seconds"] for row in rows}.values()]
    return np.diff(ends).min(), whole - ends[-1]


def decode(path: str) -> torch.Tensor:
    return io.decode_image(path, io.ImageReadMode.RGB)


def theirs(folder: Path, size: int, count: int, workers: int, as_tensors: bool) -> float:
    steps = v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.ToImage()])
    data = datasets.ImageFolder(folder, steps, **({"loader": decode} if as_tensors else {}))
    loader = DataLoader(data, BATCH, True, num_workers=workers, persistent_workers=workers > 0)
    mix = v2.MixUp(alpha=0.2, num_classes=len(data.classes))
    model = CNN([3, size, size], len(data.classes)).to(memory_format=torch.channels_last)
    optimizer, times = torch.optim.AdamW(model.parameters(), fused=True), []
    for _ in range(count):
        began = time.perf_counter()
        for images, labels in loader:
            images, targets = mix(images.float().sub_(115).div_(58), labels)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), targets).backward()
            optimizer.step()
        times.append(time.perf_counter() - began)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--sizes", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=3)
    given, cores = parser.parse_args(), torch.get_num_threads()
    with tempfile.TemporaryDirectory() as name:
        os.environ["RUNNER_CACHE"] = str((scratch := Path(name)) / "cache")
        folder = given.folder or write_photos(scratch / "photos", given.images)
        for size in given.sizes:
            peers = {}
            pairs = sorted({(0, cores), (cores // 2, -(-cores // 2)), (cores, 1), (cores, cores)})
            for (workers, threads), as_tensors in product(pairs, (False, True)):
                torch.set_num_threads(threads)
                setting = f"{('PIL', 'tensors')[as_tensors]}, {workers} workers, {threads} threads"
                peers[setting] = theirs(folder, size, given.epochs, workers, as_tensors)
                print(f"{size} px, torchvision with {setting}: {peers[setting]:.2f} s", flush=True)
            seconds, rest = ours(folder, size, given.epochs, scratch / f"run{size}")
            print(
                f"{size} px, runner: {seconds:.2f} s, {min(peers.values()) / seconds:.2f} times as "
                f"fast as the best of those. The rest of its first run took {rest:.1f} s."
            )


if __name__ == "__main__":
    main()
