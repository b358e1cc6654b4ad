"""One image file, whatever its size and mode, as pixels of one fixed shape."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from runner.common.processes.settings import usable_cores
from runner.domains.vision.images import depth
from runner.errors import ConfigError, DataError

MAX_PIXELS = 120_000_000
MAX_SIDE = 2048
MAX_THREADS = 8
RESIZES = ("crop", "pad", "stretch")
RESAMPLES = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
# Content is not trusted to pick any decoder: Pillow hands some formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
_GREY_MODES = ("1", "L", "LA", "La", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_ORIENTATION = 0x0112


@dataclass(frozen=True)
class ImageFormat:
    """The shape that every image is brought to, and how."""

    height: int
    width: int
    channels: int
    resize: str = "crop"
    crop_fraction: float = 1.0
    resample: str = "bilinear"
    deep: bool = False
    """Whether pixels are floats from 0 to 255, as bytes would lose what the images hold."""

    def __post_init__(self) -> None:
        if not all(type(n) is int and 1 <= n <= MAX_SIDE for n in (self.height, self.width)):
            raise ConfigError(
                f"data.size must be a whole number from 1 to {MAX_SIDE}, or [height,width], "
                f"not {[self.height, self.width]}."
            )
        if self.channels not in (1, 3):
            raise ConfigError(f"data.channels must be 1 (grey) or 3 (RGB), not {self.channels!r}.")
        if not isinstance(self.crop_fraction, int | float) or not 0.1 <= self.crop_fraction <= 1:
            raise ConfigError(f"data.crop_fraction must be 0.1 to 1, not {self.crop_fraction!r}.")
        if self.crop_fraction != 1 and self.resize != "crop":
            raise ConfigError("data.crop_fraction applies only with data.resize=crop.")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def dtype(self) -> np.dtype[np.uint8 | np.float32]:
        return np.dtype(np.float32) if self.deep else np.dtype(np.uint8)

    def read(self, path: Path) -> np.ndarray:
        with _opened(path) as image:
            if self.deep and depth.is_deep(image) and not depth.is_deep_grey(image):
                with _opened(path) as again:
                    return self.convert_floats(depth.read_colour(image, again))
            # A JPEG decodes several times faster at 1/2, 1/4 or 1/8 scale. Twice the needed
            # size is kept, so that the result hardly differs.
            side = int(2 * max(self.height, self.width) / self.crop_fraction)
            image.draft(None, (side, side))
            ImageOps.exif_transpose(image, in_place=True)
            return self.convert(image)

    def convert(self, image: Image.Image) -> np.ndarray:
        """(C, H, W) pixels."""
        if self.deep and depth.is_deep_grey(image):
            return self.convert_floats(depth.read_grey(image))
        image = self._resized(_opaque(image).convert("L" if self.channels == 1 else "RGB"))
        pixels = np.asarray(image).astype(self.dtype, copy=False)
        return pixels.reshape(self.height, self.width, -1).transpose(2, 0, 1)

    def convert_floats(self, values: np.ndarray) -> np.ndarray:
        """(C, H, W) floats, from (H, W, 1) or (H, W, 3) of any size."""
        planes = depth.with_channels(values, self.channels).transpose(2, 0, 1)
        return np.stack([np.asarray(self._resized(Image.fromarray(plane))) for plane in planes])

    def _resized(self, image: Image.Image) -> Image.Image:
        size, resample = (self.width, self.height), Image.Resampling[self.resample.upper()]
        ratios = (image.width / self.width, image.height / self.height)
        if self.resize == "stretch":
            return image.resize(size, resample)
        if self.resize == "pad":
            width, height = (max(1, round(side / max(ratios))) for side in image.size)
            canvas = Image.new(image.mode, size)
            corner = ((self.width - width) // 2, (self.height - height) // 2)
            canvas.paste(image.resize((width, height), resample), corner)
            return canvas
        scale = min(ratios) * self.crop_fraction
        left = max(0.0, (image.width - self.width * scale) / 2)
        top = max(0.0, (image.height - self.height * scale) / 2)
        return image.resize(size, resample, (left, top, image.width - left, image.height - top))

    def read_into(self, out: np.ndarray, paths: Sequence[Path]) -> dict[int, str]:
        """Fill `out` with these files, in threads. Gives the reason for each that failed."""
        failures: dict[int, str] = {}
        threads = min(MAX_THREADS, usable_cores())

        def read_share(first: int) -> None:
            for row in range(first, len(paths), threads):
                try:
                    out[row] = self.read(paths[row])
                except DataError as error:
                    failures[row] = str(error)

        with _quiet_decoders(), ThreadPoolExecutor(threads) as pool:
            list(pool.map(read_share, range(threads)))
        return dict(sorted(failures.items()))


def read_headers(paths: Sequence[Path]) -> tuple[np.ndarray, dict[int, str]]:
    """Each file's (upright height, width, is grey, is deep), and why any failed."""
    headers, failures = np.zeros((len(paths), 4), np.int64), {}
    with _quiet_decoders():
        for row, path in enumerate(paths):
            try:
                with _opened(path) as image:
                    is_grey = image.mode in _GREY_MODES or depth.is_grey_with_alpha(image)
                    is_deep = depth.is_deep(image)
                    # Asking a PNG for EXIF data that it hasn't announced would decode it.
                    turned = "exif" in image.info and image.getexif().get(_ORIENTATION, 1) > 4
                    width, height = image.size[::-1] if turned else image.size
                    headers[row] = height, width, is_grey, is_deep
            except DataError as error:
                failures[row] = str(error)
    return headers, failures


def name_unreadable(paths: Sequence[Path], failures: dict[int, str]) -> str:
    named = [f"{paths[row]} ({reason})" for row, reason in list(failures.items())[:5]]
    if len(failures) > len(named):
        named.append(f"and {len(failures) - len(named):,} more")
    count = "1 image" if len(failures) == 1 else f"{len(failures):,} images"
    return f"{count} can't be read: {', '.join(named)}."


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """The image, with every failure inside the block turned into a short reason."""
    Image.init()
    limit = f"the limit is {MAX_PIXELS:,} pixels"
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        # Given a path, Pillow maps an uncompressed TIFF, and scrambles one that needs turning.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DataError(f"it is {image.width}x{image.height}, and {limit}")
            yield image
    except Image.DecompressionBombError as error:
        raise DataError(f"it is too large: {limit}") from error
    except UnidentifiedImageError as error:
        raise DataError("not an image" if path.stat().st_size else "the file is empty") from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise DataError(getattr(error, "strerror", None) or str(error) or "damaged") from error


@contextmanager
def _quiet_decoders() -> Iterator[None]:
    """Pillow warns of odd metadata and of sizes that `MAX_PIXELS` already judges."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _opaque(image: Image.Image) -> Image.Image:
    """8 bits a channel, and white wherever it was transparent."""
    if depth.is_deep_grey(image):
        # Pillow's own conversion clips at 255, which turns most 16-bit images white.
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise DataError(
                f"its values run from {values.min():g} to {values.max():g}, outside 0 to {top}, "
                "and the run was trained on 8-bit images"
            )
        return Image.fromarray(np.rint(values * np.float32(255 / top)).astype(np.uint8))
    if "transparency" in image.info or image.mode in ("RGBA", "LA", "PA"):
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
