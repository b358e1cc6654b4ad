"""Decoding image files, of any size, mode and bit depth, into cached arrays of one shape."""

import hashlib
import math
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import PIL
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from runner.common.files.paths import cache_folder
from runner.common.processes.settings import usable_cores
from runner.common.words import counted
from runner.data.cache import Prepared, cached, progress_bar
from runner.domains.vision.transforms import pixel_sums
from runner.errors import ConfigError, DataError

_CACHE_VERSION = 2
IN_MEMORY_BYTES = 512 * 2**20
_BLOCK = 256
_Failures = dict[str, list[tuple[int, str]]]
"""Under "failures", the row and the reason of each file that can't be read."""
_TO_GREY = np.array([0.299, 0.587, 0.114], np.float32)  # As in Pillow's `convert("L")`.
MAX_PIXELS = 120_000_000
MAX_SIDE = 2048
MAX_THREADS = 8
# Only these decoders may open a file, since Pillow hands some others to outside programs.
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
    """Whether pixels are kept as floats from 0 to 255, for images of more than 8 bits."""
    background: str = "white"
    """What transparent pixels are laid over. `auto` is white, unless that would hide the image."""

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

    def photo_size(self, height: int, width: int) -> tuple[int, int]:
        """The size at which a whole image is kept for random crops: up to twice what is needed."""
        needed = max(self.height / height, self.width / width)
        scale = min(1, 2 * needed, MAX_SIDE / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def read(self, path: Path) -> np.ndarray:
        with opened(path) as image:
            if self.deep and _is_deep(image) and not _is_deep_grey(image):
                with opened(path) as again:
                    return self.convert_floats(_read_deep_colour(image, again, self.background))
            # A JPEG decodes several times faster at 1/2, 1/4 or 1/8 scale. Twice the needed
            # size is kept, so that the result hardly differs.
            side = int(2 * max(self.height, self.width) / self.crop_fraction)
            image.draft(None, (side, side))
            ImageOps.exif_transpose(image, in_place=True)
            return self.convert(image)

    def convert(self, image: Image.Image) -> np.ndarray:
        """The image in this format, as (C, H, W) pixels."""
        if self.deep and _is_deep_grey(image):
            return self.convert_floats(_read_deep_grey(image))
        image = _opaque(image, self.background)
        image = self.resized(image.convert("L" if self.channels == 1 else "RGB"))
        pixels = np.asarray(image).astype(self.dtype, copy=False)
        return pixels.reshape(self.height, self.width, -1).transpose(2, 0, 1)

    def convert_floats(self, values: np.ndarray) -> np.ndarray:
        """(C, H, W) floats, from (H, W, 1) or (H, W, 3) of any size."""
        if values.shape[2] != self.channels:
            values = values.repeat(3, 2) if self.channels == 3 else (values @ _TO_GREY)[..., None]
        planes = values.transpose(2, 0, 1)
        return np.stack([np.asarray(self.resized(Image.fromarray(plane))) for plane in planes])

    def resized(self, image: Image.Image) -> Image.Image:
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
        return _in_threads(lambda row: np.copyto(out[row], self.read(paths[row])), len(paths))


class ImageFiles:
    """Decodes files through a cache that is keyed by content, so a moved copy hits it too."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.digests = []
        with progress_bar("Reading images", len(paths)) as advance:
            for path in paths:
                self.digests.append(_file_digest(path))
                advance(1)
        self.digest = hashlib.sha256(b"".join(self.digests)).hexdigest()
        self._key = {"version": _CACHE_VERSION, "pillow": PIL.__version__, "content": self.digest}

    def headers(self) -> tuple[np.ndarray, dict[int, str]]:
        """The result of `read_headers` for these files, from the cache if it is there."""

        def prepare() -> Prepared[_Failures]:
            headers, failures = read_headers(self.paths)
            return {"headers": headers}, {"failures": list(failures.items())}

        arrays, values = cached("image-headers", self._key, prepare)
        return arrays["headers"], dict(values["failures"])

    def decode(self, form: ImageFormat) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        """The images, their `pixel_sums`, and the reason for each that failed."""

        def prepare() -> Prepared[_Failures]:
            images, failures = allocate(len(self.paths), form), []
            with progress_bar("Decoding images", len(self.paths)) as advance:
                for start in range(0, len(self.paths), _BLOCK):
                    paths = self.paths[start : start + _BLOCK]
                    failed = form.read_into(images[start : start + _BLOCK], paths)
                    failures += [(start + row, reason) for row, reason in failed.items()]
                    advance(len(paths))
            return {"images": images, "sums": pixel_sums(images)}, {"failures": failures}

        arrays, values = cached("images", self._key | asdict(form), prepare)
        return arrays["images"], arrays["sums"], dict(values["failures"])

    def photos(self, form: ImageFormat) -> list[np.ndarray]:
        """The whole images (H, W, C), at `form.photo_size`. Unreadable ones are black."""
        sizes = [form.photo_size(*size) for size in self.headers()[0][:, :2].clip(1).tolist()]
        ends = np.prod(sizes, 1).cumsum() * form.channels
        form = replace(form, resize="stretch", crop_fraction=1.0)

        def split(flat: np.ndarray) -> list[np.ndarray]:
            parts = zip(np.split(flat, ends), sizes, strict=False)
            return [part.reshape(*size, -1) for part, size in parts]

        def prepare() -> Prepared[None]:
            photos = split(flat := allocate(ends[-1] // math.prod(form.shape) + 1, form).ravel())

            def read(row: int) -> None:
                own = replace(form, height=sizes[row][0], width=sizes[row][1])
                photos[row][:] = own.read(self.paths[row]).transpose(1, 2, 0)
                advance(1)

            with progress_bar("Decoding images for crops", len(photos)) as advance:
                _in_threads(read, len(photos))
            return {"pixels": flat}, None

        return split(cached("photos", self._key | asdict(form), prepare)[0]["pixels"])


def as_image(pixels: np.ndarray) -> Image.Image:
    """Pillow's image of an array (H, W), or (H, W, C)."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _in_threads(read: Callable[[int], None], count: int) -> dict[int, str]:
    """Call `read` for each row. Gives the reason for each that failed."""
    failures: dict[int, str] = {}
    threads = min(MAX_THREADS, usable_cores())

    def read_share(first: int) -> None:
        for row in range(first, count, threads):
            try:
                read(row)
            except DataError as error:
                failures[row] = str(error)

    with quiet_decoders(), ThreadPoolExecutor(threads) as pool:
        list(pool.map(read_share, range(threads)))
    return dict(sorted(failures.items()))


def read_headers(paths: Sequence[Path]) -> tuple[np.ndarray, dict[int, str]]:
    """Each file's (upright height, width, is grey, is deep), and why any failed."""
    headers, failures = np.zeros((len(paths), 4), np.int64), {}
    with quiet_decoders():
        for row, path in enumerate(paths):
            try:
                with opened(path) as image:
                    # Pillow calls a grey file with alpha RGBA if it has 16 bits.
                    is_grey = image.mode in _GREY_MODES or _raw_mode(image) == "LA;16B"
                    # Asking a PNG for EXIF data that it hasn't announced would decode it.
                    turned = "exif" in image.info and image.getexif().get(_ORIENTATION, 1) > 4
                    width, height = image.size[::-1] if turned else image.size
                    headers[row] = height, width, is_grey, _is_deep(image)
            except DataError as error:
                failures[row] = str(error)
    return headers, failures


def name_unreadable(paths: Sequence[Path], failures: dict[int, str]) -> str:
    named = [f"{paths[row]} ({reason})" for row, reason in list(failures.items())[:5]]
    if len(failures) > len(named):
        named.append(f"and {len(failures) - len(named):,} more")
    return f"{counted(len(failures), 'image')} can't be read: {', '.join(named)}."


def _is_deep(image: Image.Image) -> bool:
    """Whether the image has more than 8 bits a channel. Only its header is read."""
    return _is_deep_grey(image) or _raw_mode(image) is not None


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _read_deep_colour(image: Image.Image, again: Image.Image, background: str) -> np.ndarray:
    """Upright floats (H, W, 3) where white is 255, from two openings of one file.

    Pillow keeps only the high byte of 16-bit colour. Given the other byte order, it keeps the low.
    """
    raw_mode, white = str(_raw_mode(image)), _ppm_white(image) or 65535
    if raw_mode == "LA;16B":
        pairs = _decoded_as(image, "RGBA")
        values = (pairs[..., ::2] * 256 + pairs[..., 1::2])[..., [0, 0, 0, 1]]
    else:
        opposite = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        values = _decoded_as(image, raw_mode) * 256 + _decoded_as(again, opposite)
    colour = values[..., :3] * np.float32(255 / white)
    if values.shape[2] == 3:
        return colour
    level = _level(as_image((values * (255 / white)).astype(np.uint8)), background)
    return level - (level - colour) * values[..., 3:] / white


def _read_deep_grey(image: Image.Image) -> np.ndarray:
    """Floats (H, W, 1) where white is 255. In the file, white is 1.0 or 65535."""
    values = np.asarray(image)[..., None]
    if not np.isfinite(values).all():
        raise DataError("it has pixels that are NaN or infinite")
    return (values * (255 if image.mode == "F" else 255 / 65535)).astype(np.float32)


def _file_digest(path: Path) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:  # Reported with the other unreadable images, once it is opened.
        return hashlib.sha256(f"unreadable: {error.errno}".encode()).digest()


def allocate(count: int, form: ImageFormat) -> np.ndarray:
    """An array for the images: in memory, or on disk if it is large."""
    shape = (count, *form.shape)
    size = math.prod(shape) * form.dtype.itemsize
    if size <= IN_MEMORY_BYTES:
        return np.zeros(shape, form.dtype)
    folder = cache_folder()
    try:
        # The space is needed twice, as this scratch file is copied into the cache.
        if (free := shutil.disk_usage(folder).free) >= 2 * size:
            with tempfile.TemporaryFile(dir=folder) as file:
                return np.memmap(file, form.dtype, "w+", shape=shape)
        problem = f"has {free / 1e9:,.1f} GB free"
    except OSError as error:
        problem = f"can't be used ({error.strerror})"
    raise DataError(
        f"Preparing {count:,} images at {form.height}x{form.width} needs {2 * size / 1e9:,.1f} GB "
        f"of disk, but {folder} {problem}. Lower data.size, or set RUNNER_CACHE to another folder."
    )


def _raw_mode(image: Image.Image) -> str | None:
    """How the file lays out 16-bit colour, if it has that and isn't decoded yet."""
    if _ppm_white(image):
        return "RGB;16B"
    for _, _, _, arguments in getattr(image, "tile", None) or ():
        mode = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
        return mode if mode[:-1] in ("RGB;16", "RGBA;16", "RGBX;16", "LA;16") else None
    return None


def _ppm_white(image: Image.Image) -> int | None:
    for decoder, _, _, arguments in getattr(image, "tile", None) or ():
        if decoder == "ppm" and image.mode == "RGB" and arguments[-1] > 255:
            return arguments[-1]
    return None


def _decoded_as(image: Image.Image, raw_mode: str) -> np.ndarray:
    assert isinstance(image, ImageFile.ImageFile)
    for number, tile in enumerate(image.tile):
        if tile.codec_name == "ppm" or not isinstance(tile.args, tuple):
            name = "raw" if tile.codec_name == "ppm" else tile.codec_name
            image.tile[number] = tile._replace(codec_name=name, args=raw_mode)
        else:
            image.tile[number] = tile._replace(args=(raw_mode, *tile.args[1:]))
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image, np.float32)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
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
def quiet_decoders() -> Iterator[None]:
    """Silence Pillow's warnings of odd metadata, and of sizes, which `MAX_PIXELS` limits."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _level(image: Image.Image, background: str) -> int:
    """The grey to lay an RGBA image over: the first that hides little of what is drawn."""
    if background == "white":
        return 255
    light, opacity = np.asarray(image.convert("LA")).reshape(-1, 2).T
    ink = np.bincount(light, opacity, 256)
    hidden = {255: ink[224:].sum(), 0: ink[:32].sum(), 128: ink[96:160].sum()}
    return min(hidden, key=lambda level: max(hidden[level], ink.sum() / 4))


def _opaque(image: Image.Image, background: str) -> Image.Image:
    """The image with 8 bits a channel, and the background wherever it was transparent."""
    if _is_deep_grey(image):
        # Pillow's own conversion clips at 255, which turns most 16-bit images white.
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise DataError(
                f"its values run from {values.min():g} to {values.max():g}, outside 0 to {top}, "
                "and the run was trained on 8-bit images"
            )
        return Image.fromarray(np.rint(values * np.float32(255 / top)).astype(np.uint8))
    if "transparency" in image.info or image.mode in ("RGBA", "LA", "PA"):
        level = _level(image := image.convert("RGBA"), background)
        return Image.alpha_composite(Image.new("RGBA", image.size, (level,) * 3), image)
    return image
