"""`data=segmentation`: folders of images and masks as splits, and new images in the same form."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from runner.common import findings
from runner.common.types import Batch
from runner.data.array_data import ArrayData
from runner.data.preprocessing import Description, Inputs, from_fields
from runner.data.shown import ShownRow
from runner.data.splits import Origins, SplitOptions, SplitPlan, Splits
from runner.domains.vision.augment import Steps, augmented, checked_steps
from runner.domains.vision.folders import scan
from runner.domains.vision.images import ImagePreprocessing, decode_collection, file_names
from runner.domains.vision.own_transform import OwnTransform
from runner.domains.vision.pixels import read_headers
from runner.domains.vision.segmentation.encoding import VOID, MaskEncoding, Value, infer_encoding
from runner.domains.vision.segmentation.layouts import find_pairs
from runner.domains.vision.segmentation.masks import Masks
from runner.domains.vision.segmentation.task import OUTSIDE, NewImages, Segmentation, overlay
from runner.domains.vision.transforms import PerChannel
from runner.errors import DataError

_LONGEST_SIDE = 256


def load_segmentation(
    path: str | Path,
    *,
    images: str | None = None,
    masks: str | None = None,
    classes: str | Sequence[str] | Mapping[str, Value] | None = None,
    void: Value | list[Value] | None = None,
    threshold: int | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    augment: Steps = None,
    transform: object = None,
    task: str = Segmentation.targets,
    split: SplitOptions | None = None,
) -> Splits:
    """Images and masks as splits. conf/data/segmentation.yaml describes the options."""
    own = None if transform is None else OwnTransform(transform, has_masks=True)
    steps, root = checked_steps(augment, own), scan(Path(str(path)).expanduser())
    collection, mask_files = find_pairs(root, images, masks)
    if "train" not in collection.rows:
        raise DataError(f"{path} has held-out images with masks, but none for training.")
    stored = Masks(mask_files)
    table = Path(classes).expanduser() if isinstance(classes, str) else classes
    if isinstance(table, Path) and not table.is_file():
        raise DataError(f"data.classes must be a file or a list, but there is no file {table}.")
    void = [void] if isinstance(void, int | str) else void
    encoding = infer_encoding(stored, root, table, void, threshold)
    own_size = task == Segmentation.targets  # Another task's loss may need 64-bit ids.
    ids, names = encoding.ids(stored, collection.rows.values(), own_size), list(encoding.values)

    usual = np.median(stored.shapes[collection.rows["train"]], 0)
    fitting = [math.ceil(side * min(1, _LONGEST_SIDE / usual.max())) for side in usual]
    options: dict[str, object] = {"size": size, "channels": channels, "mean": mean, "std": std}
    options |= {"resize": "stretch", "background": "auto", "pretrained": None}
    files, pixels, parts, form, scale = decode_collection(
        SegmentationPreprocessing, collection, options, SplitPlan.of(split), own, fitting
    )
    stored.check_fit(collection.files)

    scored = "the masks' own size" if own_size else "that size"
    findings.decide(f"The model sees {form.height}x{form.width}, and is scored at {scored}.")
    reader = SegmentationPreprocessing(form, scale, names, None, encoding, images, masks, own_size)
    every = reader.with_masks(pixels, stored, ids)
    data = (_AtOwnSize(every, stored, ids) if own_size else every).subsets(parts)
    photos, whole = list[np.ndarray](), list[np.ndarray]()
    if "resized_crop" in steps or (own and own.resizes):
        photos = files.photos(form)
        sizes = [photo.shape[:2] for photo in photos]
        flat = np.split(stored.resized(ids, sizes), np.prod(sizes, 1).cumsum()[:-1])
        whole = list(map(np.reshape, flat, sizes))
    train = every.subsets(parts)["train"]
    data["train"] = augmented(train, steps, own, photos=photos, masks=whole, void=VOID)
    content = (files.digest, stored.digest, encoding, collection.rows)
    val_files = [collection.files[row] for row in parts.get("val", ())]
    return Splits(
        **data,
        outputs=len(names),
        classes=names,
        preprocessing=reader.with_source_files([*collection.files, *mask_files]),
        fingerprint=hashlib.sha256(repr(content).encode()).hexdigest(),
        val_origins=Origins("file", file_names(val_files, root.path)),
        vouched=[name for name in parts if name not in collection.rows],
    )


@dataclass
class SegmentationPreprocessing(ImagePreprocessing):
    """Reads images and masks as in training."""

    kind = "segmentation"

    encoding: MaskEncoding = field(default_factory=MaskEncoding)
    images: str | None = None
    masks: str | None = None
    own_size: bool = True
    """Whether held-out masks keep their size, as `task=segmentation` takes them."""

    def describe(self) -> Description:
        own = {"images": self.images, "masks": self.masks, "own_size": self.own_size}
        return super().describe() | own | {"encoding": asdict(self.encoding)}

    @classmethod
    def from_description(cls, description: Description) -> Self:
        encoding = from_fields(MaskEncoding, cast(Description, description["encoding"]))
        return super().from_description(description | {"encoding": encoding})

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow:
        shown = super().show_row(row)
        return shown | {"mask": overlay(np.asarray(shown["image"]), row["target"].numpy())}

    def with_masks(self, pixels: np.ndarray, masks: Masks, ids: np.ndarray) -> ArrayData:
        """A data set whose masks have the size of the images."""
        size = pixels.shape[2:]
        return self.dataset(pixels, masks.resized(ids, [size] * len(pixels)).reshape(-1, *size))

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        for batch in super().inputs(path, batch_size):
            if "file" not in batch.keys:
                raise DataError(f"Masks are predicted for image files, and {path} is an array.")
            files = [path / str(name) if path.is_dir() else path for name in batch.keys["file"]]
            yield NewImages(batch.values, batch.keys, read_headers(files)[0][:, :2], self.encoding)

    def labelled(self, path: Path) -> ArrayData:
        collection, mask_files = find_pairs(root := scan(path), self.images, self.masks)
        if len(collection.rows) > 1:
            raise DataError(f"{path} holds several splits. Name the folder of one of them.")
        pixels, masks = self.decoded(collection.files), Masks(mask_files)
        masks.check_fit(collection.files)
        self.encoding.check_table(root)
        ids = self.encoding.ids(masks, collection.rows.values(), self.own_size)
        data = self.with_masks(pixels, masks, ids)
        return _AtOwnSize(data, masks, ids) if self.own_size else data


class _AtOwnSize(ArrayData):
    """A batch has its masks at their own sizes, padded with `OUTSIDE`."""

    def __init__(self, data: ArrayData, masks: Masks, ids: np.ndarray) -> None:
        # An array keeps the data on the host, where the masks are unpacked.
        super().__init__((data.fields[0], np.asarray(data.fields[1])), transform=data.transform)
        self.masks, self.ids = masks, ids

    def take(self, indices: Tensor, noise: Tensor | None = None) -> Batch:
        rows = (indices if self.rows is None else self.rows[indices]).tolist()
        padded = np.full((len(rows), *self.masks.shapes[rows].max(0)), OUTSIDE, self.ids.dtype)
        for place, (height, width) in enumerate(self.masks.shapes[rows]):
            padded[place, :height, :width] = self.masks.pixels(rows[place], self.ids)
        return super().take(indices)[0], torch.from_numpy(padded)
