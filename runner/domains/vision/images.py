"""`data=images`: class folders as normalised splits, and new images in the same form."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Self, cast

import numpy as np
import torch

from runner.common import arguments, findings
from runner.common.artefacts import Artefact
from runner.common.types import Batch
from runner.data import inherited
from runner.data.array_data import ArrayData
from runner.data.arrays.files import ArrayFiles, blocks
from runner.data.arrays.targets import class_ids
from runner.data.preprocessing import Description, Inputs, Preprocessing, from_fields
from runner.data.shown import ShownRow
from runner.data.splits import SPLITS, Origins, SplitOptions, SplitPlan, Splits
from runner.domains.vision.augment import Steps, augmented, checked_steps
from runner.domains.vision.folders import Collection, labelled_collection, scan, training_collection
from runner.domains.vision.idx import find_idx, is_idx, read_idx, read_pair
from runner.domains.vision.models import from_timm
from runner.domains.vision.own_transform import OwnTransform
from runner.domains.vision.pixels import ImageFiles, ImageFormat, as_image, name_unreadable
from runner.domains.vision.transforms import Normalise, PerChannel, crop_and_flip, per_channel
from runner.errors import ConfigError, DataError, warn
from runner.integrations.hf import processors

LARGEST_KEPT_SIDE = 256
LARGEST_CHOSEN_SIDE = 128
_SHOWN_CLASSES = 12
_DEPTH_SAMPLE = 64
_ARRAYS = (".npy", ".npz")
_RESAMPLES = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
_AUTO_BACKGROUND = "white, or black or grey 128 if over a quarter of the opaque ones would vanish"
_RESIZE_STEPS = {
    "crop": "take the largest central box with the shape of `size`, times `crop_fraction` a side, "
    "and resize it to `size`",
    "pad": "resize to fit inside `size`, keeping the proportions, and centre on black",
    "stretch": "resize to `size`",
}


@processors.keeps_processor
def load_images(
    path: str | Path,
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    resize: str | None = None,
    crop_fraction: float | None = None,
    resample: str | None = None,
    background: str = "auto",
    mean: PerChannel = None,
    std: PerChannel = None,
    crop: int = 0,
    flip: bool = False,
    augment: Steps = None,
    transform: object = None,
    skip_unreadable: bool = False,
    pretrained: str | None = None,
    split: SplitOptions | None = None,
) -> Splits:
    """Images as splits. conf/data/images.yaml describes the options."""
    own = None if transform is None else OwnTransform(transform)
    options: dict[str, object] = {"size": size, "channels": channels, "resize": resize}
    options |= {"crop_fraction": crop_fraction, "background": background, "pretrained": pretrained}
    options |= {"resample": resample, "mean": mean, "std": std, "skip_unreadable": skip_unreadable}
    steps = checked_steps(augment, own)
    root = Path(str(path)).expanduser()
    collection = training_collection(root)
    files, images, parts, form, normalise = decode_collection(
        ImagePreprocessing, collection, options, SplitPlan.of(split), own
    )
    labels = np.array(collection.labels, dtype=np.int64)
    preprocessing = ImagePreprocessing(form, normalise, collection.classes, pretrained)
    data = preprocessing.dataset(images, labels).subsets(parts)
    data["train"].augment = crop_and_flip(crop, flip, (form.height, form.width))
    photos = files.photos(form) if "resized_crop" in steps or (own and own.resizes) else ()
    data["train"] = augmented(data["train"], steps, own, photos=photos, resample=form.resample)
    content = [files.digest, collection.classes, collection.labels, str(collection.rows)]
    val_files = [collection.files[row] for row in parts.get("val", ())]
    title = f"Images ({form.height}x{form.width}, {'grey' if form.channels == 1 else 'RGB'})"
    return Splits(
        **data,
        outputs=len(collection.classes),
        classes=collection.classes,
        preprocessing=preprocessing.with_source_files(collection.files),
        fingerprint=hashlib.sha256(json.dumps(content).encode()).hexdigest(),
        tables={title: _class_counts(collection.classes, labels, parts)},
        val_origins=Origins("file", file_names(val_files, root)),
        vouched=[name for name in parts if name not in collection.rows],
    )


def decode_collection(
    kind: "type[ImagePreprocessing]",
    collection: Collection,
    options: Mapping[str, object],
    plan: SplitPlan,
    own: OwnTransform | None = None,
    default_size: Sequence[int] = (),
) -> tuple[ImageFiles, np.ndarray, dict[str, np.ndarray], ImageFormat, Normalise]:
    """The files, their pixels, each split's rows, and the format and scaling that were chosen.

    A None among the `options` of `data=images` comes from `init_from`, `pretrained` or the images.
    """
    source, skip_unreadable = str(options["pretrained"] or ""), options.get("skip_unreadable")
    if old := inherited.preprocessing(kind) or inherited.preprocessing(ImagePreprocessing):
        # The old mean and std are taken below, if the number of channels stays the same.
        defaults = old.describe() | {"mean": None, "std": None}
    else:
        defaults = dict(_library(source).image_settings(source)) if source else {}
    given = {key: value for key, value in options.items() if value is not None}
    known = cast(processors.ImageSettings, {**defaults, **given})
    resize = arguments.one_of("data.resize", known.get("resize", "crop"), _RESIZE_STEPS)
    # Make the format before any file is read, so that a wrong setting is refused at once.
    form = ImageFormat(
        *_height_and_width(known.get("size", 1)),
        known.get("channels", 3),
        resize,
        known.get("crop_fraction", 1.0) if resize == "crop" or "crop_fraction" in given else 1.0,
        arguments.one_of("data.resample", known.get("resample", "bilinear"), _RESAMPLES),
        background=arguments.one_of("data.background", options["background"], ("auto", "white")),
    )
    files = ImageFiles(collection.files)
    headers, failures = files.headers()
    if not skip_unreadable:
        _refuse_unreadable(collection, failures)
    with findings.recording():  # This split is provisional: decoding may reveal copies.
        parts = _split(collection, plan, failures, files.digests)

    mean, std = (cast(PerChannel, known.get(key)) for key in ("mean", "std"))
    sizes = headers[parts["train"], :2]
    if "size" not in known:
        height, width = default_size or _fitting_size(sizes)
        form = replace(form, height=height, width=width)
    three_given = any(isinstance(each, Sequence) and len(each) == 3 for each in (mean, std))
    if "channels" not in known and headers[parts["train"], 2].all() and not three_given:
        form = replace(form, channels=1)
    form = replace(form, deep=bool(headers[:, 3].any()))
    if own:
        side, are_grey = int(np.median(sizes.min(1))), bool(headers[:, 2].all())
        form, mean, std = own.settle(form, side, are_grey, given, mean, std)
    mean, std = per_channel("mean", mean, form.channels), per_channel("std", std, form.channels)

    images, sums, failures = files.decode(form)
    if not skip_unreadable:
        _refuse_unreadable(collection, failures)
    elif failures:
        findings.decide(f"{name_unreadable(collection.files, failures)} Training goes on without.")
    parts = _split(collection, plan, failures, _pixel_keys(images, sums))
    _check_depths(collection, headers[:, 3] > 0, images, failures)

    measured = Normalise.fit(sums[parts["train"]], form.height * form.width)
    usual = old.normalise if old and old.form.channels == form.channels else measured
    normalise = Normalise(mean or usual.mean, std or usual.std)
    if form.deep:
        _check_range(measured, normalise.std)
    return files, images, parts, form, normalise


@dataclass
class ImagePreprocessing(Preprocessing):
    """Resizes and normalises images as in training."""

    kind = "images"

    form: ImageFormat
    normalise: Normalise
    classes: list[str]
    pretrained: str | None = None
    """The model of Hugging Face or timm that the settings were taken from."""

    def describe(self) -> Description:
        rounding = " without rounding" if self.form.deep else ""
        is_white = self.form.background == "white"
        return {
            "size": [self.form.height, self.form.width],
            "channels": self.form.channels,
            "resize": self.form.resize,
            "crop_fraction": self.form.crop_fraction,
            "resample": self.form.resample,
            **({"deep": True} if self.form.deep else {}),
            **({} if is_white else {"background": self.form.background}),
            "mean": self.normalise.mean,
            "std": self.normalise.std,
            "classes": self.classes,
            "steps": [
                "open with Pillow; draft a JPEG to at least 2 * max(size) / crop_fraction a side",
                "turn upright by the EXIF orientation",
                f"scale 16-bit and float pixels to 0..255{rounding}, "
                f"and lay transparent ones over {'white' if is_white else _AUTO_BACKGROUND}",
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
            _library(self.pretrained).save_image_settings(self.pretrained, folder)

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow:
        mean, std = (
            np.reshape(each, (-1, 1, 1)) for each in (self.normalise.mean, self.normalise.std)
        )
        return {
            "image": ((row["input"].numpy() * std + mean).clip(0, 1) * 255).round().astype("u1")
        }

    def dataset(self, images: np.ndarray, labels: np.ndarray) -> ArrayData:
        """A data set of (N, C, H, W) pixels. A read-only memory map stays a NumPy array."""
        inputs = torch.from_numpy(images) if images.flags.writeable else images
        return ArrayData((inputs, torch.from_numpy(labels)), transform=self.normalise)

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """Read an image, a folder of them at any depth, or pixels in a .npy, .npz or IDX file."""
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
        """Read class folders, a .npz file with `x` and `y`, or a folder with IDX test files."""
        if path.suffix.lower() in _ARRAYS:
            part = ArrayFiles(path).only_split()
            images, labels = part["x"].values, class_ids(part["y"], self.classes)
        elif (idx := find_idx(path)).keys() >= {("test", "images"), ("test", "labels")}:
            pair = idx["test", "images"], idx["test", "labels"]
            images, labels = read_pair(*pair, len(self.classes))
        else:
            collection = labelled_collection(path, self.classes)
            return self.dataset(self.decoded(collection.files), np.array(collection.labels, "i8"))
        return self.dataset(np.concatenate(list(self._from_array(images, path, 1024))), labels)

    def decoded(self, files: Sequence[Path]) -> np.ndarray:
        images, _, failures = ImageFiles(files).decode(self.form)
        if failures:
            raise DataError(name_unreadable(files, failures))
        return images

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
            yield np.ascontiguousarray([self.form.convert(as_image(each)) for each in batch])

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


def _library(source: str) -> ModuleType:
    return from_timm if from_timm.is_source(source) else processors


def file_names(files: list[Path], root: Path) -> list[str]:
    names = (file.name if file == root else file.relative_to(root).as_posix() for file in files)
    # A name that is not valid UTF-8 could not be written to the predictions.
    return [name.encode(errors="surrogateescape").decode(errors="replace") for name in names]


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    if not isinstance(size, Sequence):
        return size, size
    if isinstance(size, str) or len(size) != 2:
        raise ConfigError(f"data.size must be one number or [height,width], not {size!r}.")
    return size[0], size[1]


def _fitting_size(sizes: np.ndarray) -> tuple[int, int]:
    """The size to train at. Small images of one size keep it; others get a small square."""
    if (sizes == sizes[0]).all() and sizes.max() <= LARGEST_KEPT_SIDE:
        return int(sizes[0, 0]), int(sizes[0, 1])
    side = min(int(np.median(sizes.min(axis=1))), LARGEST_CHOSEN_SIDE)
    return side, side


def _check_depths(
    collection: Collection, is_deep: np.ndarray, images: np.ndarray, failures: dict[int, str]
) -> None:
    """Fail if 16-bit or float images among 8-bit ones don't use their whole range."""
    deep = [row for row in np.flatnonzero(is_deep).tolist() if row not in failures]
    if not 0 < len(deep) < len(images) - len(failures):
        return
    found = (
        f"{len(deep):,} of the {len(images):,} images have more than 8 bits, such as "
        f"{collection.files[deep[0]]}."
    )
    brightest = max(images[row].max() for row in deep[:: len(deep) // _DEPTH_SAMPLE + 1]) / 255
    if 1 / 4 < brightest < 4:
        findings.decide(f"{found} 65535 in those, or 1.0, counts as 255 in the others.")
    else:
        findings.fail(
            "mixed_bit_depths",
            f"{found} Their brightest pixel is {brightest:.3g} times white, so they are on "
            "another scale than the rest. Save all the images with one depth and range.",
        )


def _check_range(measured: Normalise, std: list[float]) -> None:
    """Fail if `std` is far from the measured one, as with a 12-bit camera's nearly black files."""
    if not 1 / 8 < max(measured.std) / max(std) < 8:
        mean, deviation = (f"{sum(v) / len(v):.3g}" for v in (measured.mean, measured.std))
        findings.fail(
            "pixel_range",
            f"data.std is {max(std):.3g}, but these images have a deviation of {deviation}, where "
            f"white is 1. To use their range, set data.mean={mean} data.std={deviation}.",
        )


def _pixel_keys(images: np.ndarray, sums: np.ndarray) -> list[bytes]:
    """A key for each image, equal for equal pixels. Only images with equal sums are hashed."""
    keys = [each.tobytes() for each in sums]
    counts = Counter(keys)
    return [
        hashlib.sha256(image.tobytes()).digest() if counts[key] > 1 else key
        for image, key in zip(images, keys, strict=True)
    ]


def _split(
    collection: Collection, plan: SplitPlan, failures: dict[int, str], contents: Sequence[bytes]
) -> dict[str, np.ndarray]:
    parts = {}
    for name, rows in collection.rows.items():
        parts[name] = np.array([row for row in rows if row not in failures], dtype=np.int64)
        if not len(parts[name]):
            problem = name_unreadable(collection.files, failures)
            raise DataError(f"No image of the {name} split is left. {problem}")
    pool = parts["train"]
    labels, inputs = np.array(collection.labels)[pool], [[contents[row] for row in pool]]
    has_val, has_test = "val" in parts, "test" in parts
    chosen = plan.split(len(pool), labels, has_val=has_val, has_test=has_test, inputs=inputs)
    return parts | {name: pool[rows] for name, rows in chosen.items()}


def _refuse_unreadable(collection: Collection, failures: dict[int, str]) -> None:
    if failures:
        raise DataError(
            f"{name_unreadable(collection.files, failures)}\n"
            "Replace or remove such files, or set data.skip_unreadable=true."
        )


def _class_counts(classes: list[str], labels: np.ndarray, parts: dict[str, np.ndarray]) -> Artefact:
    names = [name for name in SPLITS if name in parts]
    counts = np.stack([np.bincount(labels[parts[n]], minlength=len(classes)) for n in names], 1)
    is_held_out = (counts[:, 0] == 0) & counts.any(1)
    if untrained := [classes[label] for label in np.flatnonzero(is_held_out)]:
        warn(
            f"No training image is left for {len(untrained)} of the classes, such as "
            f"'{untrained[0]}'. Add images, or lower split.val and split.test."
        )
    rows = [[name, *row] for name, row in zip(classes, counts.tolist(), strict=True)]
    if len(rows) > _SHOWN_CLASSES + 1:
        rest = counts[_SHOWN_CLASSES:]
        rows[_SHOWN_CLASSES:] = [[f"({len(rest):,} more)", *rest.sum(0).tolist()]]
    return {"kind": "table", "columns": ["class", *names], "rows": rows}


def _byte_scale(array: np.ndarray, path: Path) -> np.float32:
    """The factor that turns these pixels into bytes. Floats up to 1 are fractions of white."""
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
