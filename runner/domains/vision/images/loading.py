"""`data=images`: class folders to normalised splits."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from runner.common import arguments, findings
from runner.common.artefacts import Artefact
from runner.data import inherited
from runner.data.splits import SPLITS, Origins, SplitOptions, SplitPlan, Splits
from runner.domains.vision.augment import crop_and_flip
from runner.domains.vision.images.files import ImageFiles
from runner.domains.vision.images.folders import Collection, training_collection
from runner.domains.vision.images.normalise import Normalise, PerChannel, per_channel
from runner.domains.vision.images.pixels import RESAMPLES, RESIZES, ImageFormat, name_unreadable
from runner.domains.vision.images.preprocessing import ImagePreprocessing, file_names
from runner.errors import ConfigError, DataError, warn
from runner.integrations.hf.processors import ImageSettings, image_settings, keeps_processor

LARGEST_KEPT_SIDE = 256
LARGEST_CHOSEN_SIDE = 128
_SHOWN_CLASSES = 12
_DEPTH_SAMPLE = 64


@keeps_processor
def load_images(
    path: str | Path,
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    resize: str | None = None,
    crop_fraction: float | None = None,
    resample: str | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    crop: int = 0,
    flip: bool = False,
    skip_unreadable: bool = False,
    pretrained: str | None = None,
    split: SplitOptions | None = None,
) -> Splits:
    """What is left as None is as `init_from` or `pretrained` had it, or fits the training split.

    Args:
        path: Holds a folder for each class, or `train`, `val` and `test` folders that do.
        size: One side, or [height, width].
        channels: 1 for grey, or 3 for RGB.
        resize: `crop`, `pad` or `stretch`.
        crop_fraction: The share of each side that `resize=crop` keeps.
        resample: The name of one of Pillow's filters.
        mean, std: One number, or one for each channel, for pixels from 0 to 1.
        crop: By up to how many pixels a training image is shifted.
        flip: Whether to mirror half of the training images.
        skip_unreadable: Whether to leave a damaged image out.
        pretrained: The name or folder of a Hugging Face model.
        split: The config's `split` section.
    """
    usual = image_settings(pretrained) if pretrained else ImageSettings()
    old = inherited.preprocessing(ImagePreprocessing)
    if old:
        usual = ImageSettings(
            size=[old.form.height, old.form.width],
            channels=old.form.channels,
            resize=old.form.resize,
            crop_fraction=old.form.crop_fraction,
            resample=old.form.resample,
        )
    size = usual.get("size") if size is None else size
    channels = usual.get("channels") if channels is None else channels
    mean = usual.get("mean") if mean is None else mean
    std = usual.get("std") if std is None else std
    resize = arguments.one_of("data.resize", resize or usual.get("resize", "crop"), RESIZES)
    resample = resample or usual.get("resample", "bilinear")
    resample = arguments.one_of("data.resample", resample, RESAMPLES)
    if crop_fraction is None:
        crop_fraction = usual.get("crop_fraction", 1.0) if resize == "crop" else 1.0
    # Made before any file is read, so that a wrong setting is refused at once.
    sides = _height_and_width(1 if size is None else size)
    form = ImageFormat(*sides, 3 if channels is None else channels, resize, crop_fraction, resample)
    root = Path(str(path)).expanduser()
    collection = training_collection(root)
    files, labels = ImageFiles(collection.files), np.array(collection.labels, dtype=np.int64)
    headers, failures = files.headers()
    if not skip_unreadable:
        _refuse_unreadable(collection, failures)
    plan = SplitPlan.of(split)
    with findings.recording():  # The split is made again once copies show in the pixels.
        parts = _split(collection, labels, plan, failures, files.digests)

    if size is None:
        height, width = _fitting_size(headers[parts["train"], :2])
        form = replace(form, height=height, width=width)
    three_given = any(isinstance(given, Sequence) and len(given) == 3 for given in (mean, std))
    if channels is None and headers[parts["train"], 2].all() and not three_given:
        form = replace(form, channels=1)
    form = replace(form, deep=bool(headers[:, 3].any()))
    mean, std = per_channel("mean", mean, form.channels), per_channel("std", std, form.channels)
    augment = crop_and_flip(crop, flip, (form.height, form.width))

    images, sums, failures = files.decode(form)
    if failures:
        if not skip_unreadable:
            _refuse_unreadable(collection, failures)
        findings.decide(f"{name_unreadable(collection.files, failures)} Training goes on without.")
    parts = _split(collection, labels, plan, failures, _contents(images, sums))
    _check_depths(collection, headers[:, 3] > 0, images, failures)

    normalise = Normalise.fit(sums[parts["train"]], form.height * form.width, mean, std)
    if old and old.form.channels == form.channels:
        normalise = Normalise(mean or old.normalise.mean, std := std or old.normalise.std)
    if form.deep and std is not None:
        _check_range(Normalise.fit(sums[parts["train"]], form.height * form.width), std)
    preprocessing = ImagePreprocessing(form, normalise, collection.classes, pretrained)
    data = preprocessing.dataset(images, labels).subsets(parts)
    data["train"].augment = augment
    content = [files.digest, collection.classes, collection.labels, str(collection.rows)]
    val_files = [collection.files[row] for row in parts.get("val", ())]
    kind = "grey" if form.channels == 1 else "RGB"
    return Splits(
        **data,
        outputs=len(collection.classes),
        classes=collection.classes,
        preprocessing=preprocessing.with_source_files(collection.files),
        fingerprint=hashlib.sha256(json.dumps(content).encode()).hexdigest(),
        tables={f"Images ({form.height}x{form.width}, {kind})": _counts(collection, labels, parts)},
        val_origins=Origins("file", file_names(val_files, root)),
        vouched=[name for name in parts if name not in collection.rows],
    )


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    if not isinstance(size, Sequence):
        return size, size
    if isinstance(size, str) or len(size) != 2:
        raise ConfigError(f"data.size must be one number or [height,width], not {size!r}.")
    return size[0], size[1]


def _fitting_size(sizes: np.ndarray) -> tuple[int, int]:
    """Small images of one size keep it. Others get a square that a CPU can train on."""
    if (sizes == sizes[0]).all() and sizes.max() <= LARGEST_KEPT_SIDE:
        return int(sizes[0, 0]), int(sizes[0, 1])
    side = min(int(np.median(sizes.min(axis=1))), LARGEST_CHOSEN_SIDE)
    return side, side


def _check_depths(
    collection: Collection, is_deep: np.ndarray, images: np.ndarray, failures: dict[int, str]
) -> None:
    """Beside bytes, deeper images must use their whole range, which a 12-bit camera's don't."""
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
    """As for a 12-bit camera, whose 16-bit files are all but black."""
    if not 1 / 8 < max(measured.std) / max(std) < 8:
        mean, deviation = (f"{sum(v) / len(v):.3g}" for v in (measured.mean, measured.std))
        findings.fail(
            "pixel_range",
            f"data.std is {max(std):.3g}, but these images have a deviation of {deviation}, where "
            f"white is 1. To use their range, set data.mean={mean} data.std={deviation}.",
        )


def _contents(images: np.ndarray, sums: np.ndarray) -> list[bytes]:
    """Equal for images with equal pixels. Only those whose sums agree are read."""
    keys = [each.tobytes() for each in sums]
    counts = Counter(keys)
    return [
        hashlib.sha256(image.tobytes()).digest() if counts[key] > 1 else key
        for image, key in zip(images, keys, strict=True)
    ]


def _split(
    collection: Collection,
    labels: np.ndarray,
    plan: SplitPlan,
    failures: dict[int, str],
    contents: Sequence[bytes],
) -> dict[str, np.ndarray]:
    parts = {}
    for name, rows in collection.rows.items():
        parts[name] = np.array([row for row in rows if row not in failures], dtype=np.int64)
        if not len(parts[name]):
            problem = name_unreadable(collection.files, failures)
            raise DataError(f"No image of the {name} split is left. {problem}")
    pool = parts["train"]
    chosen = plan.split(
        len(pool),
        labels[pool],
        has_val="val" in parts,
        has_test="test" in parts,
        inputs=[[contents[row] for row in pool]],
    )
    return parts | {name: pool[rows] for name, rows in chosen.items()}


def _refuse_unreadable(collection: Collection, failures: dict[int, str]) -> None:
    if failures:
        raise DataError(
            f"{name_unreadable(collection.files, failures)}\n"
            "Replace or remove such files, or set data.skip_unreadable=true."
        )


def _counts(collection: Collection, labels: np.ndarray, parts: dict[str, np.ndarray]) -> Artefact:
    names, classes = [name for name in SPLITS if name in parts], collection.classes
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
