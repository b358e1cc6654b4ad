"""What the values of masks stand for: classes, and void."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ImageColor import getrgb

from runner.common import arguments, findings
from runner.common.words import first_few, override
from runner.domains.vision.folders import Folder, read_lines
from runner.domains.vision.segmentation.masks import Masks
from runner.errors import ConfigError, DataError
from runner.tasks.losses import USUALLY_IGNORED as VOID

Value = int | str
"""A value of a mask: a number, or a colour as `#rrggbb`."""
Classes = Path | Sequence[str] | Mapping[str, Value] | None
_Table = dict[str, list[Value]]
_NUMBER = re.compile(r"(?<![^\s,;:(\[\"])(\d+|#[0-9a-fA-F]{6})(?:\.0)?(?![^\s,;:)\]\"])")
_VOID_NAME = re.compile(r"_*(void|ignored?|unlabell?ed)_*", re.IGNORECASE)
_HEADING = re.compile(r"(class|label)?[ _]?(names?)?", re.IGNORECASE)
_TABLE = r"_?(class(es|_?names|_?dict)|label_?(map|colou?rs|class_dict)|codes)\.(txt|csv)"
_MOST_VOID = 0.3


@dataclass
class MaskEncoding:
    """Turns the values of masks into class ids, and back."""

    mode: str = "L"
    """The mode in Pillow of the masks that are written: 1, L, I;16, P or RGB."""
    values: dict[str, Value] = field(default_factory=dict)
    """Each class's value by its name, in the order of the ids."""
    void: list[Value] = field(default_factory=list)
    threshold: int | None = None
    """If set, values from this on are the second class, and lower ones the first."""
    palette: dict[str, str] = field(default_factory=dict)
    """With mode P, the colour of each index."""

    def values_in(self, masks: Masks) -> list[Value]:
        """The value of each record of the masks' tally."""
        return list(map(self._value, masks.tally.number.tolist(), masks.tally.colour.tolist()))

    def _value(self, number: int, colour: int) -> Value:
        is_grey, text = colour == (colour & 255) * 0x010101, f"#{colour:06x}"
        if colour < 0 or (self.mode == "P" and self.palette.get(str(number), text) == text):
            return text if number < 0 else number
        is_level = self.threshold is not None or (is_grey and self.mode != "RGB")
        return max(colour.to_bytes(3)) if is_level else text

    def ids(self, masks: Masks, splits: Iterable[Sequence[int]], narrow: bool) -> np.ndarray:
        """The class id of each record of the masks' tally. `splits` has each split's rows."""
        values, tally = self.values_in(masks), masks.tally
        known = {value: place for place, value in enumerate(self.values.values())}
        if self.threshold is not None:
            known = {v: int(v >= self.threshold) for v in values if isinstance(v, int)}
        known |= dict.fromkeys(self.void, VOID)
        if unknown := {str(v): row for row, v in enumerate(values) if v not in known}:
            example = masks.paths[tally.file[next(iter(unknown.values()))]]
            findings.fail(
                "unknown_mask_values",
                f"Masks such as {example} have values of no class: {first_few(unknown, 4)}. Add "
                "them to data.classes or data.void. Going on makes them void.",
            )
        ids = np.array([known.get(v, VOID) for v in values], np.int16 if narrow else int)
        # Masks of small ids have none of the many values that JPEG or smoothing leaves.
        lost = (tally.number == 1) & (tally.inner > 0) & (np.bincount(tally.file)[tally.file] < 8)
        lost &= (self.threshold == 128) & (np.array(masks.modes)[tally.file] != "JPEG")
        for own in (np.isin(tally.file, rows) for rows in splits):
            lost |= own & (np.ptp(tally.colour[own]) > 0) & (len({*ids[own]} - {VOID}) < 2)
        if lost.any():
            self._mismatch(f"What {masks.paths[tally.file[lost][0]]} marks would count as nothing")
        return ids

    def check_table(self, root: Folder) -> None:
        """Fail if another collection's own table gives the classes other values."""
        table: _Table = {}
        with suppress(DataError):
            table = _as_table(_table_in(root))
        shared = [name for name in self.values if name in table]
        for name, place in zip(shared, filter(shared.__contains__, table), strict=True):
            alike = {v for v in table[name] if isinstance(v, type(self.values[name]))}
            if alike - {self.values[name]} if table[name] else name != place:
                self._mismatch(f"{_table_in(root)} gives {name} another value")
                break

    def _mismatch(self, problem: str) -> None:
        legend = first_few(f"{value} for {name}" for name, value in self.values.items())
        findings.fail("mask_encoding", f"{problem}. Save all masks with {legend}.")

    def image(self, ids: np.ndarray) -> Image.Image:
        """Class ids as a mask like those of training."""
        values = [getrgb(v) if isinstance(v, str) else v for v in self.values.values()]
        kind = {"1": bool, "I;16": np.uint16}.get(self.mode, np.uint8)
        image = Image.fromarray(np.array(values).astype(kind)[ids])
        if self.mode == "P":
            colours = (self.palette.get(str(index), "#000000") for index in range(256))
            image.putpalette([part for colour in colours for part in getrgb(colour)])
        return image


def infer_encoding(
    masks: Masks, root: Folder, classes: Classes, void: list[Value] | None, threshold: int | None
) -> MaskEncoding:
    """The encoding of these masks of `root`. The other arguments are the `data` options."""
    encoding, table = _by_mode(masks), _as_table(_table_in(root) if classes is None else classes)
    table = {"background": [], **table} if [*table.values()] == [[]] else table  # A lone name.
    if threshold := threshold or _threshold_for(masks, encoding.values_in(masks), bool(table)):
        encoding.threshold = arguments.whole_number("data.threshold", threshold)
        encoding.mode = encoding.mode.replace("RGB", "L")
    encoding.void = [_as_value(each) for each in void or () if each not in table]
    values = encoding.values_in(masks)
    found = sorted(set(values) - set(encoding.void), key=lambda v: (isinstance(v, str), v))
    if threshold:
        found = [0, {"P": 1, "I;16": 65535}.get(encoding.mode, 255)]
    elif void is None and _is_void(masks, values, found, table):
        encoding.void.append(found.pop())
    if not classes:  # A table that lies in the folder may be for other masks.
        _check_instances(masks, found, max(255, len(table)))

    if table:
        colours = dict(zip((f"#{c:06x}" for c in masks.tally.colour.tolist()), values, strict=True))
        named = _named(table, found, colours)
    elif found in ([0, 1], [0, 255], [0, 65535]):
        named = {"background": 0, "foreground": found[1]}
    else:
        strays = {each for each in _on_edges(masks, values, 1e-5) if isinstance(each, str)}
        named = {str(value): value for value in found if value not in strays}
    for name, value in named.items():
        if _VOID_NAME.fullmatch(name) if void is None else name in void:
            encoding.void.append(value)
        elif value not in encoding.void:
            encoding.values[name] = value
    if len(encoding.values) < 2:
        raise DataError(f"Two or more classes are needed besides data.void: {[*encoding.values]}.")
    share = np.average([value in encoding.void for value in values], weights=masks.tally.pixels)
    if void is None and share > _MOST_VOID:
        findings.fail(
            "ambiguous_void",
            f"{encoding.void[0]} looks like void, but is {share:.0%} of the masks. Set "
            f"'data.void=[]' to learn it, or {override('data.void', encoding.void)} to ignore it.",
        )
    legend = first_few(f"{n} ({v})" if n != str(v) else n for n, v in encoding.values.items())
    ignored = f" Void, and not scored: {first_few(map(str, encoding.void))} ({share:.1%})."
    findings.decide(f"The classes are {legend}.{ignored if encoding.void else ''}")
    return encoding


def _by_mode(masks: Masks) -> MaskEncoding:
    """An encoding with no classes yet. Palette indices count if all files agree on them."""
    tally, modes = masks.tally, np.array(masks.modes)
    are_grey = ((tally.colour < 0) | (tally.colour == (tally.colour & 255) * 0x010101)).all()
    indexed = tally[modes[tally.file] == "P"]
    pairs = set(zip(indexed.number.tolist(), indexed.colour.tolist(), strict=True))
    is_one_palette = pairs and len(dict(pairs)) == len(pairs) and (tally.number >= 0).all()
    if is_one_palette and (len(indexed) == len(tally) or not are_grey):
        return MaskEncoding("P", palette={str(n): f"#{colour:06x}" for n, colour in sorted(pairs)})
    if not are_grey:
        return MaskEncoding("RGB")
    is_deep = any(mode.startswith("I") for mode in masks.modes) or tally.number.max() > 255
    return MaskEncoding("I;16" if is_deep else "1" if (modes == "1").all() else "L")


def _on_edges(masks: Masks, values: list[Value], least_share: float = 0) -> set[Value]:
    """The values that fill no area, or less than a share of the masks, as on smoothed edges."""
    inner: dict[Value, float] = defaultdict(float)
    for value, surplus in zip(values, masks.tally.inner - masks.tally.pixels / 10, strict=True):
        inner[value] += surplus
    least = masks.tally.pixels.sum() * least_share
    return {value for value, surplus in inner.items() if surplus < least}


def _threshold_for(masks: Masks, values: list[Value], has_table: bool) -> int | None:
    """128 for blurred masks of black and white. Other blurred masks can't be mended."""
    tally, count, is_lossy = masks.tally, len(set(values)), "JPEG" in masks.modes
    if count < 3 or not (is_lossy or count / 2 < len(_on_edges(masks, values)) < count):
        return None
    between = (tally.number >= 32) & (tally.number < 224)
    is_binary = tally.inner[between].sum() < 0.05 * tally.inner[tally.number >= 224].sum()
    cause = "are JPEG files" if is_lossy else "have blurred edges"
    if is_binary and 0 <= tally.number.min() <= tally.number.max() < 256:
        findings.decide(f"The masks {cause}, so values from 128 on are the foreground.")
        return 128
    if not has_table:
        raise DataError(
            f"The masks {cause}, so they have values of no class. Save them as PNG without "
            "smoothing, or give the true values in data.classes, or for two, data.threshold."
        )
    return None


def _is_void(masks: Masks, values: list[Value], found: list[Value], table: _Table) -> bool:
    """Whether the highest value is 255 or 65535, and marks pixels to ignore."""
    *others, top = found
    if top not in (255, 65535) or len(others) < 2 or any(top in each for each in table.values()):
        return False
    are_ids = int(others[-1]) < max(32, 2 * len(others), len(table))
    if table:
        return are_ids
    files = [set(masks.tally.file[np.equal(values, value)]) for value in (others[-1], top)]
    is_mixed = others == [0, 1] and files[0].isdisjoint(files[1])
    if is_mixed or not are_ids:
        findings.fail(
            "ambiguous_void",
            f"The masks have the values {first_few(map(str, found))}, so {top} could be a class or "
            f"mark pixels to ignore. Set data.void={top} or 'data.void=[]'."
            + (" If it means the same as 1, set data.threshold=1." if is_mixed else ""),
        )
    return are_ids


def _check_instances(masks: Masks, found: list[Value], most: int) -> None:
    """Fail if each mask counts its objects from 1, so that a value means nothing across masks."""
    tally = masks.tally[np.isin(masks.tally.number, [v for v in found if isinstance(v, int) and v])]
    highest = list(dict(zip(tally["file"], tally["number"], strict=True)).values()) or [0]
    vary = len(set(highest)) > min(2, len(highest) // 4) and 3 < max(highest) > 4 / 3 * np.median(
        highest
    )
    if (vary and len(tally) > 0.9 * sum(highest)) or len(found) > most:
        findings.fail(
            "instance_masks",
            f"The masks' {len(found):,} values seem to number objects, not classes. To find all "
            "objects as one class, set data.threshold=1. Or name the classes in data.classes.",
        )


def _table_in(root: Folder) -> Path | None:
    return next((file for file in root.others if re.fullmatch(_TABLE, file.name, re.I)), None)


def _as_table(classes: Classes) -> _Table:
    """A file has lines with a name and, in any order, perhaps an id, and `r g b` or `#rrggbb`."""
    if isinstance(classes, Mapping):
        return {str(name): [_as_value(value)] for name, value in classes.items()}
    if not isinstance(classes, Path):
        return {str(name): [] for name in classes or ()}
    rows = []
    for line in (lines := read_lines(classes)):
        values = list(map(_as_value, _NUMBER.findall(line)))
        if len(values) > 2 and "#" not in line:
            values[-3:] = ["#" + "".join(f"{int(part):02x}" for part in values[-3:])]
        rows.append((re.split('[,;\t"]', _NUMBER.sub("", line).strip(" \t,;:()[]\"'"))[0], values))
    if rows and not rows[0][1] and (rows[-1][1] or _HEADING.fullmatch(lines[0])):
        rows = [] if re.search(r"\bb(lue)?\W+g", lines[0], re.I) else rows[1:]  # Refuses BGR.
    table = dict(rows)
    if len(set(map(len, table.values()))) != 1 or len(table.keys() - {""}) < len(rows):
        raise DataError(
            f"{classes} is no table of classes. Give each a line with its name, and perhaps its "
            "value or RGB colour, as in `road,7` or `road,128,64,128`. Or set data.classes."
        )
    return table


def _named(table: _Table, found: list[Value], seen: dict[str, Value]) -> dict[str, Value]:
    """Each class's value. `seen` has the value that each colour of the masks stands for."""
    colours = {name: v for name, values in table.items() for v in values if isinstance(v, str)}
    if any(isinstance(value, str) for value in found):
        if colours:
            return dict(colours)
        example = override("data.classes", {"sky": "#87ceeb", "road": "#804080"})
        raise DataError(f"The masks have colours, so give each class its own: {example}")
    matched = {name: seen[colour] for name, colour in colours.items() if seen.get(colour) in found}
    if set(matched.values()) == set(found):
        return matched
    numbers = {name: v for name, values in table.items() for v in values if isinstance(v, int)}
    in_order = found if len(found) == len(table) else range(len(table))
    return dict(numbers or zip(table, in_order, strict=True))


def _as_value(given: object) -> Value:
    if not re.fullmatch(r"[0-9]+|#[0-9a-f]{6}", text := str(given).lower()):
        raise ConfigError(f"{given!r} is no class or value. Give a number, or a colour as #rrggbb.")
    return int(text) if text.isdigit() else text
