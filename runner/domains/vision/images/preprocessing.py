"""New images, brought to the form that a model was trained on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
from PIL import Image

from runner.data.array_data import ArrayData
from runner.data.arrays.files import ArrayFiles, blocks
from runner.data.arrays.targets import class_ids
from runner.data.preprocessing import Description, Inputs, Preprocessing, from_fields
from runner.domains.vision.idx import find_idx, is_idx, read_idx, read_pair
from runner.domains.vision.images.files import ImageFiles
from runner.domains.vision.images.folders import labelled_collection, scan
from runner.domains.vision.images.normalise import Normalise
from runner.domains.vision.images.pixels import ImageFormat, name_unreadable
from runner.errors import DataError
from runner.integrations.hf.processors import save_image_settings

_ARRAYS = (".npy", ".npz")
_RESIZE_STEPS = {
    "crop": "take the largest central box with the shape of `size`, times `crop_fraction` a side, "
    "and resize it to `size`",
    "pad": "resize to fit inside `size`, keeping the proportions, and centre on black",
    "stretch": "resize to `size`",
}


@dataclass
class ImagePreprocessing(Preprocessing):
    """Resizes and normalises images as in training."""

    kind = "images"

    form: ImageFormat
    normalise: Normalise
    classes: list[str]
    pretrained: str | None = None
    """The Hugging Face model that the settings were taken from."""

    def describe(self) -> Description:
        return {
            "size": [self.form.height, self.form.width],
            "channels": self.form.channels,
            "resize": self.form.resize,
            "crop_fraction": self.form.crop_fraction,
            "resample": self.form.resample,
            **({"deep": True} if self.form.deep else {}),
            "mean": self.normalise.mean,
            "std": self.normalise.std,
            "classes": self.classes,
            "steps": [
                "open with Pillow; draft a JPEG to at least 2 * max(size) / crop_fraction a side",
                "turn upright by the EXIF orientation",
                f"scale 16-bit and float pixels to 0..255{' without rounding' * self.form.deep}, "
                "and lay transparent ones over white",
                f"convert to {'L' if self.form.channels == 1 else 'RGB'}",
                f"{_RESIZE_STEPS[self.form.resize]} (`size` is [height, width])",
                "(pixel / 255 - mean) / std, as float32 of shape (batch, channels, height, width)",
            ],
        }

    @classmethod
    def from_description(cls, description: Description) -> Self:
        height, width = cast("list[int]", description["size"])
        form = from_fields(ImageFormat, description | {"height": height, "width": width})
        parts = {"form": form, "normalise": from_fields(Normalise, description)}
        return from_fields(cls, description | parts)

    def save(self, folder: Path) -> None:
        if self.pretrained:
            save_image_settings(self.pretrained, folder)

    def dataset(self, images: np.ndarray, labels: np.ndarray) -> ArrayData:
        """Over (N, C, H, W) pixels. A read-only map, too large for memory, stays with NumPy."""
        inputs = torch.from_numpy(images) if images.flags.writeable else images
        return ArrayData((inputs, torch.from_numpy(labels)), transform=self.normalise)

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """An image, a folder of them at any depth, or pixels in a .npy, .npz or IDX file."""
        if is_idx(path) or path.suffix.lower() in _ARRAYS:
            array = read_idx(path, 3) if is_idx(path) else ArrayFiles(path).inputs().values
            start = 0
            for images in self._from_array(array, path, batch_size):
                rows = list(range(start, start := start + len(images)))
                yield Inputs(self.normalise(torch.from_numpy(images)), {"row": rows})
            return
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        files = scan(path).all_images() if path.is_dir() else [path]
        for start in range(0, len(files), batch_size):
            batch = files[start : start + batch_size]
            images = np.empty((len(batch), *self.form.shape), self.form.dtype)
            if failures := self.form.read_into(images, batch):
                raise DataError(name_unreadable(batch, failures))
            keys = {"file": file_names(batch, path)}
            yield Inputs(self.normalise(torch.from_numpy(images)), keys)

    def labelled(self, path: Path) -> ArrayData:
        """Class folders, a .npz file with `x` and `y`, or a folder with IDX test files."""
        if path.suffix.lower() in _ARRAYS:
            part = ArrayFiles(path).only_split()
            images = part["x"].values
            labels = class_ids(part["y"], self.classes)
        elif (idx := find_idx(path)).keys() >= {("test", "images"), ("test", "labels")}:
            images, labels = read_pair(
                idx["test", "images"], idx["test", "labels"], len(self.classes)
            )
        else:
            collection = labelled_collection(path, self.classes)
            images, _, failures = ImageFiles(collection.files).decode(self.form)
            if failures:
                raise DataError(name_unreadable(collection.files, failures))
            return self.dataset(images, np.array(collection.labels, dtype=np.int64))
        return self.dataset(np.concatenate(list(self._from_array(images, path, 1024))), labels)

    def _from_array(self, array: np.ndarray, path: Path, batch_size: int) -> Iterator[np.ndarray]:
        """Batches of (N, C, H, W) pixels."""
        if self.form.deep and array.dtype.kind in "iuf" and array.dtype != np.uint8:
            scale = np.float32(255 if array.dtype.kind == "f" else 255 / 65535)
            array = self._channels_last(array, path)[..., :3]
            for start in range(0, len(array), batch_size):
                batch = (array[start : start + batch_size] * scale).astype(np.float32)
                yield np.stack([self.form.convert_floats(picture) for picture in batch])
            return
        scale = _byte_scale(array, path)
        array = self._channels_last(array, path)
        for start in range(0, len(array), batch_size):
            batch = np.rint(array[start : start + batch_size] * scale).astype(np.uint8)
            pictures = batch[..., 0] if batch.shape[3] == 1 else batch
            yield np.ascontiguousarray([self.form.convert(Image.fromarray(p)) for p in pictures])

    def _channels_last(self, array: np.ndarray, path: Path) -> np.ndarray:
        channels, height, width = self.form.shape
        if array.shape in ((height, width), (height, width, channels), self.form.shape):
            array = array[None]
        if channels == 1 and array.shape[1:] == (height * width,):
            return array.reshape(-1, height, width, 1)
        if array.ndim == 3:
            return array[..., None]
        if array.ndim == 4 and array.shape[1] in (1, 3):
            return array.transpose(0, 2, 3, 1)
        if array.ndim == 4 and array.shape[3] in (1, 3, 4):
            return array
        raise DataError(
            f"{path} has shape {array.shape}, which is not a stack of images. Give (N, height, "
            "width), (N, channels, height, width) or (N, height, width, channels)."
        )


def _byte_scale(array: np.ndarray, path: Path) -> np.float32:
    """What turns these pixels into bytes: floats that never pass 1 are fractions of white."""
    low = high = math.nan
    if array.dtype.kind in "biuf" and array.size:
        ranges = np.array([(block.min(), block.max()) for _, block in blocks(array)], dtype=float)
        low, high = ranges.min(), ranges.max()
    if not 0 <= low <= high <= 255:
        raise DataError(
            f"{path} must hold raw pixels, from 0 to 255 or from 0.0 to 1.0, but has {array.dtype} "
            f"values from {low:g} to {high:g}. Don't normalise them: the run does that itself."
        )
    return np.float32(255 if array.dtype.kind in "bf" and high <= 1 else 1)


def file_names(files: list[Path], root: Path) -> list[str]:
    names = (file.name if file == root else file.relative_to(root).as_posix() for file in files)
    # A name that is not valid UTF-8 could not be written to the predictions.
    return [name.encode(errors="surrogateescape").decode(errors="replace") for name in names]
