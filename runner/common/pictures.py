"""Tensors, arrays, PIL images and matplotlib figures as PNG files."""

import io
import math
from collections.abc import Sequence
from os import PathLike

import numpy as np
from PIL import Image

from runner.errors import DataError, warn

_LAYOUTS = ("HW", "CHW", "HWC", "NHW", "NCHW", "NHWC")
_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-3
_GAP_SHADE = 128


def is_picture(value: object) -> bool:
    """Whether the value's type can hold a picture. Its shape is not checked."""
    if isinstance(value, list | tuple):
        return bool(value) and (is_picture(value[0]) or isinstance(value[0], list))
    if isinstance(value, str | PathLike):
        return "." + str(value).rpartition(".")[2].lower() in Image.registered_extensions()
    is_figure = hasattr(getattr(value, "figure", value), "savefig")
    return is_figure or isinstance(value, Image.Image | bytes) or getattr(value, "ndim", 0) >= 2


def to_png(
    value: object, value_range: object = None, layout: object = None, columns: object = None
) -> bytes:
    """Encode a picture as PNG. A batch or a list becomes a grid, `columns` wide or square."""
    if layout is not None and layout not in _LAYOUTS:
        raise DataError(f"`layout` must be one of {', '.join(_LAYOUTS)}, not {layout!r}.")
    if not (columns is None or (isinstance(columns, int) and columns > 0)):
        raise DataError(f"`columns` must be a whole number above 0, not {columns!r}.")
    pictures = _pictures(value, _checked_range(value_range), layout and str(layout))
    file = io.BytesIO()
    _grid(pictures, columns or math.ceil(math.sqrt(len(pictures)))).save(file, "PNG")
    return file.getvalue()


def _checked_range(given: object) -> tuple[float, float] | None:
    if given is None:
        return None
    try:
        low, high = map(float, given)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise DataError(f"`range` must be the values of black and white, as (-1, 1), not {given}.")
    return low, high


def _pictures(
    value: object, value_range: tuple[float, float] | None, layout: str | None
) -> list[Image.Image]:
    if isinstance(value, list | tuple) and value and _is_list_of_pictures(value):
        return [picture for each in value for picture in _pictures(each, value_range, layout)]
    if hasattr(figure := getattr(value, "figure", value), "savefig"):
        file = io.BytesIO()
        figure.savefig(file, format="png")
        value = file.getvalue()
    if isinstance(value, bytes | str | PathLike):
        try:
            with Image.open(io.BytesIO(value) if isinstance(value, bytes) else value) as opened:
                value = opened.copy()
        except OSError as error:
            raise DataError(f"it can't be opened as a picture ({error}).") from None
    if isinstance(value, Image.Image):
        if not value.mode.startswith(("I", "F")):
            mode = "L" if value.mode in ("1", "L") else "RGB"
            return [value.convert("RGBA" if value.has_transparency_data else mode)]
        layout = None
    batch = _pixels(_as_nhwc(_array(value), layout), value_range)
    return [Image.fromarray(each[..., 0] if each.shape[2] == 1 else each) for each in batch]


def _is_list_of_pictures(values: Sequence[object]) -> bool:
    """False for a single picture that is given as nested lists of numbers."""
    first = values[0]
    if isinstance(first, list | tuple):
        return bool(first) and _is_list_of_pictures(first)
    return is_picture(first)


def _array(value: object) -> np.ndarray:
    import torch

    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().to_dense().resolve_conj()
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks bf16.
        value = (tensor.float() if is_narrow else tensor).numpy()
    try:
        array = np.asarray(value)
    except (ValueError, RuntimeError, TypeError):
        raise DataError("its rows must be lists of numbers, all of one length.") from None
    if array.dtype.kind not in "buif" or not array.size:
        raise DataError(f"it holds no real numbers: shape {array.shape}, dtype {array.dtype}.")
    return array


def _as_nhwc(array: np.ndarray, layout: str | None) -> np.ndarray:
    shape = array.shape
    fitting = [
        each
        for each in ([layout] if layout else _LAYOUTS)
        if len(each) == len(shape) and ("C" not in each or shape[each.index("C")] in _CHANNELS)
    ]
    if not fitting:
        raise DataError(
            f"its shape {shape} is not {layout or 'one of ' + ', '.join(_LAYOUTS)}, where C is "
            "1, 3 or 4 channels."
        )
    layout = layout or _evident_layout(shape, fitting)
    for axis in "NC":
        if axis not in layout:
            array, layout = array[..., None], layout + axis
    return array.transpose([layout.index(axis) for axis in "NHWC"])


def _evident_layout(shape: tuple[int, ...], fitting: list[str]) -> str:
    """Guess the layout: prefer channels to a batch of grey pictures, and square to oblong."""

    def is_square(layout: str) -> bool:
        return shape[layout.index("H")] == shape[layout.index("W")]

    likely = [each for each in fitting if each != "NHW"]
    if len(likely) != 1:
        likely = list(filter(is_square, likely or fitting))
    if len(likely) != 1 or (likely == ["CHW"] and shape[0] == 4):  # RGBA, or four grey ones?
        options = " or ".join(f'"{each}"' for each in fitting)
        raise DataError(f'its shape {shape} doesn\'t tell the axes apart. Add "layout": {options}.')
    return likely[0]


def _pixels(array: np.ndarray, value_range: tuple[float, float] | None) -> np.ndarray:
    if array.dtype == np.uint8 and value_range is None:
        return array
    values = array.astype(np.float64)
    known = values[np.isfinite(values)]
    if known.size < values.size:
        warn("A published picture holds NaN or infinity. NaN is drawn black.")
    low, high = value_range or ((known.min(), known.max()) if known.size else (0, 1))
    if low == high or (not value_range and low >= -_ROUNDING and high <= 1 + _ROUNDING):
        low, high = 0, 1
    shades = np.nan_to_num((values - low) / (high - low)).clip(0, 1)
    return np.asarray((shades * 255).round(), np.uint8)


def _grid(pictures: list[Image.Image], columns: int) -> Image.Image:
    """The pictures in rows, with a grey line of one pixel between them."""
    mode = max((each.mode for each in pictures), key=len)
    width, height = (max(sides) + 1 for sides in zip(*(p.size for p in pictures), strict=True))
    columns = min(columns, len(pictures))
    size = (columns * width - 1, math.ceil(len(pictures) / columns) * height - 1)
    grid = Image.new("L", size, _GAP_SHADE).convert(mode)
    for place, picture in enumerate(pictures):
        grid.paste(picture.convert(mode), (place % columns * width, place // columns * height))
    return grid
