"""`data.augment`: random changes to training images, and to their masks.

The CPU crops each image with torch's resize for bytes and changes it with Pillow, which is what
torchvision calls too. The whole batch is then shifted, flipped, scaled and erased on the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor
from torch.nn import functional

from runner.common import arguments
from runner.common.tensors.devices import to_device
from runner.common.types import Batch
from runner.data.array_data import ArrayData
from runner.data.leaks import split_mix
from runner.domains.vision.own_transform import OwnTransform
from runner.domains.vision.pixels import as_image
from runner.domains.vision.transforms import CropAndFlip
from runner.errors import ConfigError

Steps = str | Sequence[str] | Mapping[str, float] | None
USUAL = {"resized_crop": 0.08, "flip": 0.5, "trivial": 1.0, "erase": 0.25}
"""Each step's number: the least share of the area that a crop keeps, or else a probability."""
_TRIES = 10
_ENHANCERS = ("Brightness", "Color", "Contrast", "Sharpness")
_MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
TRIVIAL = ("Identity", *_MOVES, *_ENHANCERS, "Posterize", "Solarize", "AutoContrast", "Equalize")


def checked_steps(given: Steps, own: OwnTransform | None) -> dict[str, float]:
    """`data.augment` as each step's number. Steps with the number 0 are left out."""
    names = given or [] if isinstance(given, list | tuple | Mapping | None) else [given]
    if names and own:
        raise ConfigError("data.transform takes the place of data.augment. Give only one of them.")
    steps = {}
    for name in names:
        step = arguments.one_of("data.augment", name, USUAL)
        steps[step] = number = given[str(name)] if isinstance(given, Mapping) else USUAL[step]
        if not isinstance(number, int | float) or not 0 <= number <= 1:
            raise ConfigError(f"data.augment.{step} must be from 0 to 1, not {number!r}.")
    return {step: USUAL[step] if n is True else n for step, n in steps.items() if n}


def augmented(
    data: ArrayData,
    steps: Steps,
    own: OwnTransform | None = None,
    *,
    photos: Sequence[np.ndarray] = (),
    masks: Sequence[np.ndarray] = (),
    void: int | None = None,
    resample: str = "bilinear",
) -> ArrayData:
    """`data`, of images (N, C, H, W) from 0 to 255, with these steps besides its own `augment`.

    With `void`, the targets are masks (N, H, W), which get that label where no picture is left.
    Crops are taken from the whole `photos` and their `masks`, if those are given for each row.
    """
    numbers = checked_steps(steps, own)
    if not numbers and not own:
        return data
    if (own or "trivial" in numbers) and data.fields[0].dtype not in (np.uint8, torch.uint8):
        raise ConfigError("data.transform and trivial take 8-bit images, but these have more bits.")
    old = data.augment if isinstance(data.augment, CropAndFlip) else CropAndFlip()
    numbers = ({"flip": USUAL["flip"]} if old.flip else {}) | numbers
    mode = "bicubic" if resample in ("bicubic", "lanczos") else "bilinear"
    images = AugmentedImages(numbers, own, photos, masks, void, mode)
    vars(images).update(vars(data), augment=replace(old, flip=False))
    return images


@dataclass(eq=False, repr=False)
class AugmentedImages(ArrayData):
    """A row's changes depend only on its noise, from which it gets a seed."""

    steps: dict[str, float]
    own: OwnTransform | None
    photos: Sequence[np.ndarray]
    masks: Sequence[np.ndarray]
    void: int | None
    mode: str
    stays_on_host = True

    def take(self, indices: Tensor, noise: Tensor | None = None) -> Batch:
        return self.finish(self.begin(indices, noise), noise)

    def begin(self, indices: Tensor, noise: Tensor | None) -> Batch:
        self.check_files()
        if noise is None:
            return [self.column(number, indices) for number in range(len(self.fields))]
        return self._each_alone(indices, _seeds(noise))

    def finish(self, begun: Batch, noise: Tensor | None) -> Batch:
        if noise is None:
            return self.pack([self.transform(begun[0]), *begun[1:]] if self.transform else begun)
        (images, targets), seeds = begun, _seeds(noise)
        if isinstance(shift := self.augment, CropAndFlip) and shift.crop:
            images = shift(images, to_device(noise, images.device))
        if "flip" in self.steps:
            chosen = np.flatnonzero(_uniform(seeds, "flip", 1) < self.steps["flip"])
            rows = to_device(torch.from_numpy(chosen), images.device)
            for each in (images,) if self.void is None else (images, targets):
                each.index_copy_(0, rows, each.index_select(0, rows).flip(-1))
        if self.transform is not None:
            images = self.transform(images)
        if "erase" in self.steps:
            erased = self._erased(seeds, images)
            images.masked_fill_(erased[:, None], 0)
            if self.void is not None:
                targets.masked_fill_(erased, self.void)
        return self.pack((images, targets))

    def _each_alone(self, indices: Tensor, seeds: np.ndarray) -> tuple[Tensor, Tensor]:
        """The batch after the steps that go image by image."""
        if not (self.own or self.steps.keys() & {"resized_crop", "trivial"}):
            return self.column(0, indices), self.column(1, indices)
        rows = (indices if self.rows is None else self.rows[indices]).tolist()
        photos = self.photos or np.asarray(self.fields[0]).transpose(0, 2, 3, 1)
        whole = self.masks or np.asarray(self.fields[1])
        images = [photos[row] for row in rows]
        masks = [None if self.void is None else whole[row] for row in rows]
        if self.own:
            images, masks = self.own.apply(images, masks, seeds.tolist())
        if "resized_crop" in self.steps:
            sizes = np.array([image.shape[:2] for image in images])
            # With masks, validation sees whole images, so crops keep near their proportions.
            drawn = sizes if self.void is None else sizes.min(1, keepdims=True).repeat(2, 1)
            boxes = random_boxes(seeds, "crop", drawn, (self.steps["resized_crop"], 1.0), 4 / 3)
            for n, box in enumerate((boxes * np.tile(sizes, 2) // np.tile(drawn, 2)).tolist()):
                images[n] = self._resized(images[n], box, self.mode)
                if (mask := masks[n]) is not None:
                    ids = self._resized(mask[..., None].astype(np.float32), box, "nearest-exact")
                    masks[n] = ids[..., 0].astype(mask.dtype)
        for n, (chance, kind, size, sign) in enumerate(_uniform(seeds, "trivial", 4).tolist()):
            if chance < self.steps.get("trivial", 0):
                name = TRIVIAL[int(kind * len(TRIVIAL))]
                strength = int(size * 31) / 30 * (1 if sign < 0.5 else -1)
                changed = trivial(as_image(images[n]), name, strength)
                images[n] = np.atleast_3d(np.asarray(changed))
                if (mask := masks[n]) is not None and name in _MOVES:
                    moved = trivial(as_image(mask.astype(np.int32)), name, strength, self.void)
                    masks[n] = np.asarray(moved, mask.dtype)
        batch = np.empty((len(rows), *np.roll(images[0].shape, 1)), images[0].dtype)
        np.stack([image.transpose(2, 0, 1) for image in images], out=batch)
        own = self.column(1, indices) if self.void is None else torch.from_numpy(np.array(masks))
        return torch.from_numpy(batch), own

    def _resized(self, image: np.ndarray, box: list[int], mode: str) -> np.ndarray:
        top, left, bottom, right = box
        part = torch.from_numpy(image[None, top:bottom, left:right].copy()).permute(0, 3, 1, 2)
        size, is_smooth = tuple(self.fields[0].shape[2:]), mode != "nearest-exact"
        resized = functional.interpolate(part, size, mode=mode, antialias=is_smooth)
        return resized.numpy()[0].transpose(1, 2, 0)

    def _erased(self, seeds: np.ndarray, images: Tensor) -> Tensor:
        """(N, H, W): true in a random box of some of the images."""
        (height, width), device = images.shape[2:], images.device
        sizes = np.tile((height, width), (len(seeds), 1))
        boxes = random_boxes(seeds, "box", sizes, (0.02, 1 / 3), 3.3)
        boxes *= _uniform(seeds, "erase", 1) < self.steps["erase"]
        top, left, bottom, right = to_device(torch.tensor(boxes.T[..., None, None]), device)
        y = torch.arange(height, device=device)[:, None]
        x = torch.arange(width, device=device)
        return ((top <= y) & (y < bottom)) & ((left <= x) & (x < right))


def _seeds(noise: Tensor) -> np.ndarray:
    return (noise.numpy()[:, :2] * 2**24).astype(np.uint64) @ np.array([2**24, 1], np.uint64)


def random_boxes(
    seeds: np.ndarray, purpose: str, sizes: np.ndarray, area: tuple[float, float], ratio: float
) -> np.ndarray:
    """(top, left, bottom, right) in images of these `sizes`, drawn as for Inception's crops.

    A box has a share of the `area`, and one side up to `ratio` times the other. The first try that
    fits is taken, or else the largest central box.
    """
    draws = _uniform(seeds, purpose, 2 * _TRIES + 2)
    shares, shapes, places = np.split(draws, [_TRIES, 2 * _TRIES], axis=1)
    pixels = sizes.prod(1, keepdims=True) * (area[0] + (area[1] - area[0]) * shares)
    aspects = ratio ** (2 * shapes - 1)
    tries = np.sqrt(np.stack([pixels / aspects, pixels * aspects], 2)).round().clip(1)
    fits = (tries <= sizes[:, None]).all(2)
    found, first = fits.any(1, keepdims=True), tries[np.arange(len(sizes)), fits.argmax(1)]
    sides = np.where(found, first, np.minimum(sizes, (sizes[:, ::-1] * ratio).round()))
    corners = np.where(found, places * (sizes - sides + 1), (sizes - sides) / 2) // 1
    return np.concatenate([corners, corners + sides], 1).astype(np.int64)


def trivial(image: Image.Image, name: str, strength: float, fill: int | None = 0) -> Image.Image:
    """An operation of TrivialAugment, in its wide ranges. `strength` is from -1 to 1."""
    if name == "Rotate":
        return image.rotate(135 * strength, fillcolor=fill)
    if name in _MOVES:
        matrix = [1.0, 0, 0, 0, 1, 0]
        place = {"ShearX": 1, "TranslateX": 2, "ShearY": 3, "TranslateY": 5}[name]
        matrix[place] = 0.99 * strength if name.startswith("Shear") else -int(32 * strength)
        return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=fill)
    if name in _ENHANCERS:
        return getattr(ImageEnhance, name)(image).enhance(1 + 0.99 * strength)
    if name == "Posterize":
        return ImageOps.posterize(image, 8 - round(6 * abs(strength)))
    if name == "Solarize":
        return ImageOps.solarize(image, round(255 * (1 - abs(strength))))
    return image if name == "Identity" else getattr(ImageOps, name.lower())(image)


def _uniform(seeds: np.ndarray, purpose: str, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each seed, and others for each `purpose`."""
    keys = split_mix(np.arange(count, dtype=np.uint64) + int.from_bytes(purpose.encode()))
    return (split_mix(seeds[:, None] + keys) >> np.uint64(11)) / 2**53
