"""Mask files of any mode, decoded once into runs of equal pixels, which take little room."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL
from PIL import ExifTags, Image, ImageOps

from runner.common import findings
from runner.data.cache import Prepared, cached, progress_bar
from runner.domains.vision.pixels import ImageFiles, opened, quiet_decoders
from runner.errors import DataError

_MOST_VALUES = 4096
_TALLY = [(name, np.int64) for name in ("file", "number", "colour", "pixels", "inner")]


class Masks:
    """The masks of a collection, before their values are given a meaning.

    Attributes:
        tally: A record for each value of each file. `number` is a palette's index or a grey level,
            and `colour` is 0xRRGGBB; either is -1 if there is none. `inner` counts those of the
            `pixels` that are inside an area, and not on its edge.
        modes: Each file's mode in Pillow, or JPEG.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths, self.digest = paths, ImageFiles(paths).digest
        self._key = {"version": 1, "pillow": PIL.__version__, "content": self.digest}
        arrays, self.modes = cached("masks", self._key, self._decode)
        self.tally, self.shapes = np.rec.fromarrays(arrays["tally"], _TALLY), arrays["shapes"]
        self._runs, self._ends = arrays["runs"], arrays["ends"]

    def pixels(self, row: int, ids: np.ndarray) -> np.ndarray:
        """One mask at its own size. `ids` has the class id for each record of `tally`."""
        records, lengths = self._runs[:, self._ends[row] : self._ends[row + 1]]
        return ids[records].repeat(lengths).reshape(self.shapes[row])

    def resized(self, ids: np.ndarray, sizes: Sequence[tuple[int, ...]]) -> np.ndarray:
        """The class ids of all masks, each at its size, one after another in a flat array."""
        masks = (nearest(self.pixels(row, ids), size).ravel() for row, size in enumerate(sizes))
        key = self._key | {"ids": ids.tolist(), "type": ids.dtype, "sizes": sizes}
        return cached("mask-ids", key, lambda: ({"ids": np.hstack([*masks])}, None))[0]["ids"]

    def check_fit(self, images: Sequence[Path]) -> None:
        """Fail for the first mask that may not lie on its image."""
        for path, mask, (height, width) in zip(images, self.paths, self.shapes, strict=True):
            (across, down), turn = _upright(path)
            fits = abs(width * down - height * across) <= max(across, down, width, height)
            # A quarter turn shows in the proportions, unless the image is square.
            if turn > 1 and (turn < 5 or across == down or not fits) and _upright(mask)[1] != turn:
                problem = "is turned by its EXIF orientation. Save it as annotated, without that"
            elif not fits:
                problem = f"is {down}x{across}, not {height}x{width}. Give both one shape"
            else:
                continue
            findings.fail("mask_mismatch", f"{mask} may not lie on {path}, which {problem}.")
            return

    def _decode(self) -> Prepared[list[str]]:
        tallies, runs, shapes, modes, records = [], [], [], [], 0
        with quiet_decoders(), progress_bar("Decoding masks", len(self.paths)) as advance:
            for row, path in enumerate(self.paths):
                try:
                    with opened(path) as image:
                        modes.append("JPEG" if image.format == "JPEG" else image.mode)
                        ImageOps.exif_transpose(image, in_place=True)
                        tally, places, lengths = _as_runs(image)
                except DataError as error:
                    raise DataError(f"The mask {path} can't be read: {error}.") from None
                runs.append(np.array([places + records, lengths], np.int32))
                tallies.append(np.array([np.full(len(tally[0]), row), *tally], np.int64))
                shapes.append((image.height, image.width))
                records += len(tally[0])
                advance(1)
        ends = np.cumsum([0, *(each.shape[1] for each in runs)])
        every, joined = np.hstack(tallies), np.hstack(runs)
        return {"tally": every, "runs": joined, "ends": ends, "shapes": np.array(shapes)}, modes


def _upright(path: Path) -> tuple[tuple[int, int], int]:
    """An image's upright width and height, and its EXIF orientation."""
    with quiet_decoders(), opened(path) as image:
        turn = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
        return image.size[::-1] if turn > 4 else image.size, turn


def _as_runs(image: Image.Image) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """The columns of the mask's tally; and each run's place in that, and its length."""
    is_colour = len(image.getbands()) > 1
    flat = (_colours(image) if is_colour else np.asarray(image)).ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    lengths = np.diff(starts, append=len(flat))
    values, places = np.unique(flat[starts], return_inverse=True)
    if len(values) > _MOST_VALUES:
        raise DataError(f"it has {len(values):,} values, like a photo. Give masks as lossless PNG")
    if not is_colour and ((values % 1 != 0) | (values < -1) | (values > 65535)).any():
        raise DataError("its values aren't whole numbers from 0 to 65535")
    numbers = colours = values.astype(np.int64) * (255 if image.mode == "1" else 1)
    if is_colour:
        numbers = np.where(colours == (colours & 255) * 0x010101, colours & 255, -1)
    elif image.mode == "P":
        palette = np.resize(image.getpalette() or 0, (256, 3))
        colours = palette[numbers] @ [65536, 256, 1]
    else:
        numbers %= 65536  # -1 marks void, as the highest value does.
        colours = np.where(numbers < 256, numbers * 0x010101, -1)
    below = flat.take(starts + lengths // 2 + image.width, mode="clip")
    inner = lengths * ((lengths > 2) & (below == flat[starts]))
    counts = [np.bincount(places, each) for each in (lengths, inner)]
    return [numbers, colours, *counts], places, lengths


def _colours(image: Image.Image) -> np.ndarray:
    """Each pixel as 0xRRGGBB. What is transparent is black, and black paint on that is white."""
    pixels = np.asarray(image.convert("RGBA"), np.int32)
    colours, alpha = pixels[..., :3], pixels[..., 3:]
    if alpha.min() < 255:
        colours = colours * alpha // 255
        colours = colours if colours.any() else alpha.repeat(3, 2)
    return colours[..., 0] << 16 | colours[..., 1] << 8 | colours[..., 2]


def nearest(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """The mask at another size. Each pixel takes the class at its centre."""
    sides = zip(mask.shape, size, strict=True)
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides)
    return mask[rows][:, columns]
