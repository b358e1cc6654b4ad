"""Telling a collection's images from its masks, pairing them, and finding each pair's split."""

import os
import re
from fnmatch import fnmatch
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from runner.common import findings
from runner.common.words import first_few
from runner.data.splits import SPLITS
from runner.domains.vision.folders import Collection, Folder, leave_out, read_lines, role_of
from runner.errors import DataError

Pattern = str | None
"""A folder or a wildcard pattern, inside the collection. None goes by the names."""
_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(ing|val)?)|(?P<val>val(id(ation)?)?)|(?P<test>test(ing)?))"
    r"(?=annot|mask|label|image|[^a-z]|$)"
)
_MASK_WORDS = r"masks?|labels?|seg(mentation)?|gt|annot(ation)?|manual\d"
_MASK_NAME = re.compile(rf"^({_MASK_WORDS})(?![a-z])|(?<![a-z])({_MASK_WORDS})$")
_ROLE_WORD = re.compile(rf"(?<![a-z])({_MASK_WORDS}|image|img|sat|leftimg8bit|training)(?![a-z])")
_CHOOSE = "Name the folders or patterns, as in data.images=photos 'data.masks=\"*_ids.png\"'."


class _File(NamedTuple):
    path: Path
    split: str | None
    role: str | None
    """`image` or `mask`, if the innermost folder that tells says so."""
    place: tuple[str, ...]
    """The folders that tell neither a role nor a split."""
    words: tuple[str, ...]
    """The name's words, less those such as `mask`."""


def find_pairs(root: Folder, images: Pattern, masks: Pattern) -> tuple[Collection, list[Path]]:
    """The images by split, and the mask of each."""
    top = Path(os.path.commonpath([path.parent for path in root.all_images()]))
    files = [_describe(path, top) for path in root.all_images()]
    of_masks = _chosen(files, root.path, "mask", masks)
    of_masks = of_masks or [file for file in files if _MASK_NAME.search(file.path.stem.lower())]
    rest = list(filterfalse(set(of_masks).__contains__, files))
    of_images = _chosen(rest, root.path, "image", images) or [f for f in rest if not f.role]
    if not (pairs := _paired(of_images, of_masks)):
        raise DataError(
            f"{root.path} has no images with masks, such as images/1.jpg with masks/1.png, or "
            f"1.jpg with 1_mask.png. {_CHOOSE}"
        )
    listed = _listed_splits(root) if not any(image.split for image in pairs) else {}
    unlisted = None if "train" in listed.values() else "train"
    splits = {image: image.split or listed.get(image.path.stem, unlisted) for image in of_images}
    collection, mask_files = Collection([]), list[Path]()
    for split in SPLITS:
        if own := [image for image in of_images if splits[image] == split and image in pairs]:
            collection.rows[split] = range(len(mask_files), len(mask_files) + len(own))
            collection.files += [image.path for image in own]
            mask_files += [pairs[image].path for image in own]
    collection.labels = [0] * len(mask_files)
    lone = [f.path for f in of_images if f not in pairs and splits[f] in (*collection.rows, "val")]
    leave_out("image", "without a mask", lone, "Add masks of the same names, empty if need be.")
    used = {*collection.files, *mask_files, *lone}
    leave_out("file", "of no pair", [file.path for file in files if file.path not in used])
    return collection, mask_files


def _describe(path: Path, top: Path) -> _File:
    folders = [name.lower() for name in path.relative_to(top).parts[:-1]]
    splits = [named.lastgroup for name in folders if (named := _SPLIT.search(name))]
    place = tuple(name for name in folders if not (role_of(name) or _SPLIT.search(name)))
    words = re.findall(r"[^-_. ]+", _ROLE_WORD.sub(" ", path.stem.lower()))
    return _File(path, splits[-1] if splits else None, role_of(*folders), place, tuple(words))


def _chosen(files: list[_File], root: Path, role: str, pattern: Pattern) -> list[_File]:
    if pattern is None:
        return [file for file in files if file.role == role]
    form = f"*/{Path(str(pattern))}/*"
    if found := [f for f in files if fnmatch(f"/{f.path.relative_to(root)}/", form)]:
        return found
    raise DataError(f"data.{role}s={pattern} matches no image file inside {root}.")


def _paired(images: list[_File], masks: list[_File]) -> dict[_File, _File]:
    """Each image's mask, by name. If names repeat, also by split, and then by the other folders."""
    for depth in range(3):
        by_key = {((f.split, f.place)[:depth], f.words): f for f in images}
        if len(by_key) == len(images):
            break
    else:
        twin = next(f for f in images if by_key[(f.split, f.place), f.words] != f)
        other = by_key[(twin.split, twin.place), twin.words]
        raise DataError(f"{twin.path} and {other.path} would have the same mask. {_CHOOSE}")
    pairs: dict[_File, _File] = {}
    for mask in masks:
        where, words = (mask.split, mask.place)[:depth], mask.words
        while words and (where, words) not in by_key and not words[-1].isdigit():
            words = words[:-1]  # An ending such as `_L` or `_gtFine_labelIds`.
        if (image := by_key.get((where, words))) and pairs.setdefault(image, mask) != mask:
            both = f"{pairs[image].path} and {mask.path}"
            raise DataError(f"{image.path} has several masks: {both}. {_CHOOSE}")
    return pairs


def _listed_splits(root: Folder) -> dict[str, str]:
    """The split of each name in lists such as VOC's ImageSets/Segmentation/val.txt."""
    lists = [f for f in root.others if f.suffix == ".txt" and _SPLIT.fullmatch(f.stem.lower())]
    lists = [file for file in lists if file.parent.name == "Segmentation"] or lists
    if any(file.stem.lower() == "train" for file in lists):
        lists = [file for file in lists if file.stem.lower() != "trainval"]
    if lists:
        findings.decide(f"The splits are those of {first_few(map(str, lists))}.")
    splits: dict[str, str] = {}
    stems = {path.stem for path in root.all_images()}
    for file in lists:
        split = next(name for name in SPLITS if file.stem.lower().startswith(name))
        absent = []
        for line in read_lines(file):
            names = (line, Path(line).stem, line.split()[0], Path(line.split()[0]).stem)
            if (name := next(filter(stems.__contains__, names), None)) is None:
                absent.append(Path(line))
            elif splits.setdefault(name, split) != split:
                raise DataError(f"{name} is listed for both {splits[name]} and {split}.")
        leave_out("image", f"listed in {file}, but absent", absent, "Add them, or edit the list.")
    return splits
