"""`data.transform`: the user's own augmentation, and what it means for validation.

Only training calls the transform. So it is tried on made-up images, which show how it resizes and
scales them, and the reader does the same for validation, predict and export.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from runner.common import findings
from runner.common.tensors import rng
from runner.common.types import Sample
from runner.config.imports import locate
from runner.data.preprocessing import Arguments
from runner.domains.vision.pixels import ImageFormat, as_image
from runner.domains.vision.transforms import PerChannel
from runner.errors import ConfigError
from runner.loading.dataset_state import fork_with, held_generators, reseed

Images = list[np.ndarray]
Masks = list[np.ndarray | None]
Shape = tuple[int, ...]
_WAVES = 8
_ONLY_TRAINING = "but validation and predict don't call it"


class OwnTransform:
    """Calls a transform as its library expects, and gives back (H, W, C) pixels from 0 to 255."""

    resizes = False
    """Whether the transform brings images of any size to one."""

    def __init__(self, given: object, has_masks: bool = False) -> None:
        found = locate(given, "data.transform") if isinstance(given, str) else given
        if not callable(found) or isinstance(found, type):
            raise ConfigError(f"data.transform must be a function of an image, not {found!r}.")
        self.call: Callable[..., Sample] = found
        self.libraries = {kind.__module__.partition(".")[0] for kind in type(found).__mro__}
        self.has_masks, self.takes_tensors, self.shape = has_masks, False, tuple[int, ...]()
        self._scale, self._shift = np.ones(1, np.float32), np.zeros(1, np.float32)
        named = inspect.getclosurevars(found)[:2] if inspect.isfunction(found) else ()
        self._generators = held_generators([found, *named])

    def apply(self, images: Images, masks: Masks, seeds: Sequence[int]) -> tuple[Images, Masks]:
        outputs, moved = Images(), Masks()
        with fork_with(self._generators, 0):
            for image, mask, seed in zip(images, masks, seeds, strict=True):
                rng.seed_all(seed)
                reseed(self._generators, seed)
                output, own = self._called(image.copy(), None if mask is None else mask.copy())
                x = np.atleast_3d(np.asarray(output))
                x = x.transpose(1, 2, 0) if isinstance(output, Tensor) or x.shape[2] > 3 else x
                if self.shape and x.shape != self.shape:
                    raise ConfigError(f"data.transform gave shapes {self.shape} and {x.shape}.")
                outputs.append(x if x.dtype == "u1" else x.astype("f4") * self._scale + self._shift)
                moved.append(None if mask is None else np.asarray(own).astype(mask.dtype))
        return outputs, moved

    def settle(
        self, form: ImageFormat, side: int, grey: bool, given: Arguments, *usual: PerChannel
    ) -> tuple[ImageFormat, PerChannel, PerChannel]:
        """The format, mean and std that match the transform, in place of `form` and `usual`.

        The files are about `side` on the shorter side, and may all be `grey`. `given` has the
        user's `data` settings.
        """
        first = self._first_output(form.channels, side := min(side, 1024))
        height, width, channels = self._draws((2 * side, 2 * side, first[2]), 0, 1)[0].shape
        self.resizes = first == (height, width, channels)
        found = replace(form, channels=channels)
        found = replace(found, height=height, width=width) if self.resizes else found
        self.shape = shape = (found.height, found.width, channels)
        own: dict[str, ArrayLike] = {"size": list(shape[:2]), "channels": channels}
        if self.resizes:
            shape = (*found.photo_size(side, 2 * side), channels)
            resize, kept = self._find_resize(shape)
            # With masks, validation must cover the whole image, however training crops it.
            own["resize"] = resize = form.resize if self.has_masks else resize
            kept = (kept or form.crop_fraction) if resize == "crop" else 1.0
            own["crop_fraction"] = kept = cast(float, given.get("crop_fraction", kept))
            found = replace(found, resize=resize, crop_fraction=kept)
        if scaling := self._find_scaling(shape, given):
            own["mean"], own["std"] = scaling
        self._check_draws(shape, np.array([90] if grey else [90, 180, 40][:channels]))
        for key, value in own.items():
            other = np.array(given.get(key, value))
            if other != value if key == "resize" else not np.allclose(other, value, atol=2e-3):
                _mismatch(f"has {key}={value!s}, but data.{key} is {given[key]}. Leave that out.")
        settings = ", ".join(f"{key}={value!s}" for key, value in own.items())
        findings.decide(f"Only training calls data.transform. All else matches it by {settings}.")
        mean, std = scaling or usual
        return found, mean, std

    def _first_output(self, channels: int, side: int) -> tuple[int, ...]:
        """The shape of an output. Also finds whether the transform needs tensors."""
        errors = []
        for count, self.takes_tensors in product((channels, 3), (False, True)):
            try:
                return self._draws((side, side, count), 0, 12)[0].shape
            except Exception as error:  # The user's code may raise anything for a wrong input.
                errors.append(error)
        message = f"data.transform fails on a PIL image, and on a tensor of bytes: {errors[0]!r}"
        raise ConfigError(message) from errors[0]

    def _find_scaling(self, shape: Shape, given: Arguments) -> list[list[float]] | None:
        """The mean and std that the transform normalises by, seen from black and white images.

        `apply` undoes that from now on, so that the reader's scaling serves every split.
        """
        (black, is_sure), (white, is_white_sure) = (self._usual(shape, n) for n in (0, 255))
        for top in (1, 255):
            if (abs(black) < top / 10).all() and (abs(white - 0.8 * top) < 0.3 * top).all():
                self._scale *= 255 / top
                return None
        if not (white > black).all():
            raise ConfigError(f"data.transform doesn't keep white above black, {_ONLY_TRAINING}.")
        scaling = (np.stack([-black, np.ones_like(black)]) / (white - black)).round(6)
        if not (is_sure and is_white_sure) and given.keys() >= {"mean", "std"}:
            scaling = np.stack([np.resize(np.array(given[k]), shape[2]) for k in ("mean", "std")])
        elif not (is_sure and is_white_sure):  # As under noise that is always added.
            _mismatch("normalises by unclear values. Give them as data.mean and data.std.")
        self._shift, self._scale = 255 * scaling.astype(np.float32)
        return scaling.tolist()

    def _usual(self, shape: Shape, value: int) -> tuple[np.ndarray, bool]:
        """What most often becomes of this grey, and True, or else the median and False."""
        centres = self._draws(shape, value)[:, self.shape[0] // 2, self.shape[1] // 2].astype(float)
        rows, counts = np.unique(centres, axis=0, return_counts=True)
        return (rows[counts.argmax()], True) if counts.max() > 3 else (np.median(centres, 0), False)

    def _check_draws(self, shape: Shape, colour: np.ndarray) -> None:
        centres = self._draws(shape, colour)[:, self.shape[0] // 2, self.shape[1] // 2]
        # Jitter seldom leaves a colour as it is, but it scatters around it.
        if ((centres.min(0) > colour + 12) | (centres.max(0) < colour - 12)).any():
            _mismatch(f"always changes the colours, {_ONLY_TRAINING}. Do that in the model.")
        noise = np.random.default_rng(0).integers(256, size=shape)
        if not np.array_equal(self._draws(shape, noise, 8), self._draws(shape, noise, 8)):
            _mismatch("differs for the same seed. Draw from torch's or NumPy's global generator.")

    def _find_resize(self, shape: Shape) -> tuple[str, float | None]:
        """How a wide image is fitted, and any fixed share of its height, by the waves kept."""
        down, across = (np.sin(np.linspace(0, 2 * np.pi * _WAVES, n)) for n in shape[:2])
        planes = self._draws(shape, 128 + 50 * (down[:, None] + across)[..., None]).mean(3)
        tall, wide = _waves(planes.swapaxes(1, 2)), _waves(planes)
        kept, as_is = np.median(wide / tall), self.shape[1] / self.shape[0] / 2
        if abs(np.log(kept)) + 0.1 < abs(np.log(kept / as_is)):
            return "stretch", None
        if max(tall.max(), wide.max()) < 0.6:
            _mismatch("shows only small parts, and validation whole images. Resize, then crop.")
        usual = float(np.median(tall))
        is_fixed = (abs(tall - usual) < 0.02).mean() > 0.5 and 0.1 < usual < 0.97
        return "pad" if usual > 1.5 else "crop", usual if is_fixed else None

    def _draws(self, shape: Shape, pixels: np.ndarray | int, count: int = 32) -> np.ndarray:
        image = np.broadcast_to(pixels, shape).astype(np.uint8)
        mask = np.zeros(shape[:2], np.int16) if self.has_masks else None
        return np.stack(self.apply([image] * count, [mask] * count, range(count))[0])

    def _called(self, image: np.ndarray, mask: np.ndarray | None) -> tuple[object, object]:
        if "albumentations" in self.libraries:
            named = self.call(image=image, **({} if mask is None else {"mask": mask}))
            return named["image"], named.get("mask")
        taken = torch.from_numpy(image).permute(2, 0, 1) if self.takes_tensors else as_image(image)
        if mask is None:
            return self.call(taken), None
        if "torchvision" in self.libraries:
            from torchvision.tv_tensors import Mask

            mask = Mask(mask)
        return self.call(taken, mask)


def _waves(planes: np.ndarray) -> np.ndarray:
    """The share of the pattern's waves that each plane's rows have, to 1/64."""
    rows = planes[:, :: planes.shape[1] // 16 + 1]
    spectra = abs(np.fft.rfft(rows - rows.mean(2, keepdims=True), 8 * rows.shape[2])).mean(1)
    # The weights keep the edges of any padding from passing for the longest wave.
    peaks = (spectra * (bins := np.arange(spectra.shape[1])) ** 0.75).argmax(1, keepdims=True)
    return (spectra * (abs(bins - peaks) < 4)).argmax(1).clip(1) / (8 * _WAVES)


def _mismatch(problem: str) -> None:
    findings.fail("transform_mismatch", f"data.transform {problem}")
