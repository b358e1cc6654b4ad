"""Images with more than 8 bits a channel, as floats on the scale where white is 255."""

import numpy as np
from PIL import Image, ImageFile, ImageOps

from runner.errors import DataError

_GREY_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # Those of Pillow's `convert("L")`.


def is_deep(image: Image.Image) -> bool:
    """From the header alone."""
    return is_deep_grey(image) or _raw_mode(image) is not None


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def is_grey_with_alpha(image: Image.Image) -> bool:
    """Pillow calls such a file RGBA if it has 16 bits."""
    return _raw_mode(image) == "LA;16B"


def read_colour(image: Image.Image, again: Image.Image) -> np.ndarray:
    """(H, W, 3), upright, from two openings of one file.

    Pillow keeps only the high byte of 16-bit colour. Given the other byte order, it keeps the low.
    """
    raw_mode, white = str(_raw_mode(image)), _ppm_white(image) or 65535
    if raw_mode == "LA;16B":
        pairs = _decoded(image, "RGBA")
        values = (pairs[..., ::2] * 256 + pairs[..., 1::2])[..., [0, 0, 0, 1]]
    else:
        opposite = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        values = _decoded(image, raw_mode) * 256 + _decoded(again, opposite)
    colour = values[..., :3] * np.float32(255 / white)
    return colour if values.shape[2] == 3 else 255 - (255 - colour) * values[..., 3:] / white


def read_grey(image: Image.Image) -> np.ndarray:
    """(H, W, 1). White is 1.0 in a file of floats, and 65535 in one of whole numbers."""
    values = np.asarray(image)[..., None]
    if not np.isfinite(values).all():
        raise DataError("it has pixels that are NaN or infinite")
    return (values * (255 if image.mode == "F" else 255 / 65535)).astype(np.float32)


def with_channels(values: np.ndarray, channels: int) -> np.ndarray:
    if values.shape[2] == channels:
        return values
    return values.repeat(3, axis=2) if channels == 3 else (values @ _GREY_WEIGHTS)[..., None]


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


def _decoded(image: Image.Image, raw_mode: str) -> np.ndarray:
    assert isinstance(image, ImageFile.ImageFile)
    for number, tile in enumerate(image.tile):
        if tile.codec_name == "ppm" or not isinstance(tile.args, tuple):
            name = "raw" if tile.codec_name == "ppm" else tile.codec_name
            image.tile[number] = tile._replace(codec_name=name, args=raw_mode)
        else:
            image.tile[number] = tile._replace(args=(raw_mode, *tile.args[1:]))
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image, np.float32)
