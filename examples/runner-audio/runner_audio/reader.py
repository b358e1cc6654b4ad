"""`data=wav`: clips in class folders, as spectrograms."""

import wave
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from runner.data.array_data import ArrayData
from runner.data.preprocessing import Inputs, Preprocessing
from runner.data.splits import SplitOptions, SplitPlan, Splits
from runner.errors import DataError


def load_clips(path: Path, seconds: float, window: int, split: SplitOptions) -> Splits:
    files = find_clips(path)
    rate = read_clip(files[0])[1]
    classes = sorted({file.parent.name for file in files})
    reader = Spectrograms(rate, round(rate * seconds), window, classes)
    data = reader.labelled(path)
    rows = SplitPlan.of(split).split(len(files), labels=reader.labels(files).numpy())
    parts = {name: data.subset(torch.from_numpy(part)) for name, part in rows.items()}
    return Splits(**parts, classes=classes, preprocessing=reader.with_source_files(files))


@dataclass
class Spectrograms(Preprocessing):
    """The run stores these fields, so that eval and predict read clips as training did."""

    kind = "wav"

    rate: int
    samples: int
    window: int
    classes: list[str]

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        files = find_clips(path)
        for start in range(0, len(files), batch_size):
            batch = files[start : start + batch_size]
            yield Inputs(self.spectrograms(batch), {"file": list(map(str, batch))})

    def labelled(self, path: Path) -> ArrayData:
        files = find_clips(path)
        return ArrayData((self.spectrograms(files), self.labels(files)))

    def files_at(self, path: Path) -> list[Path]:
        return find_clips(path)

    def labels(self, files: list[Path]) -> Tensor:
        if unknown := {file.parent.name for file in files} - set(self.classes):
            raise DataError(f"The folder '{min(unknown)}' is none of the classes {self.classes}.")
        return torch.tensor([self.classes.index(file.parent.name) for file in files])

    def spectrograms(self, files: list[Path]) -> Tensor:
        """Shaped (clips, frequencies, frames)."""
        clips = torch.zeros(len(files), self.samples)
        for clip, file in zip(clips, files, strict=True):
            sound, rate = read_clip(file)
            if rate != self.rate:
                raise DataError(f"{file} has {rate} samples a second. Resample it to {self.rate}.")
            clip[: len(sound)] = sound[: self.samples]
        taper = torch.hann_window(self.window)
        return torch.stft(clips, self.window, window=taper, return_complex=True).abs().log1p()


def find_clips(path: Path) -> list[Path]:
    files = [path] if path.is_file() else sorted(path.rglob("[!.]*.[wW][aA][vV]"))
    if not files:
        raise DataError(f"There is no WAV file in {path}.")
    return files


def read_clip(file: Path) -> tuple[Tensor, int]:
    """The mean of the channels, from -1 to 1, and the samples a second."""
    try:
        with wave.open(str(file)) as clip:
            if clip.getsampwidth() != 2:
                raise wave.Error(f"it has {8 * clip.getsampwidth()} bits")
            frames = np.frombuffer(clip.readframes(clip.getnframes()), "<i2")
            sound = frames.reshape(-1, clip.getnchannels()).mean(1) / 2**15
            return torch.from_numpy(sound), clip.getframerate()
    except (wave.Error, EOFError, ValueError) as error:
        raise DataError(f"{file} can't be read ({error}). Save it as 16-bit PCM.") from None
