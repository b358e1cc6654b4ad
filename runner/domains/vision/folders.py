"""Finding the images in a folder, with the split and the class of each."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from runner.common import findings
from runner.common.files.encodings import detect_encoding
from runner.common.words import counted, first_few, natural_order, override
from runner.data import inherited
from runner.data.misreads import check_label_case
from runner.domains.vision.pixels import opened, read_headers
from runner.errors import DataError, did_you_mean

MAX_CLASSES = 100_000
_EXTENSIONS = "jpg jpeg jpe jfif jp2 png bmp gif tif tiff webp avif ppm pgm pbm pnm tga"
SUFFIXES = frozenset(f".{each}" for each in _EXTENSIONS.split())
_UNREAD_SUFFIXES = re.compile(
    r"\.(hei[cf]|jxl|dcm|dicom|nii(\.gz)?|exr|psd|svg|fits|dng|cr[23]|nef|arw|raf|orf)$", re.I
)
_MOST_OPENED = 100
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r", "__pycache__")
_SPLIT = re.compile(
    r"(?:.*[-_ ])?"
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?|dev)|(?P<test>test(?:ing)?))"
    r"(?:[-_ ]?(?:set|data|images|\d+))?",
    re.IGNORECASE,
)
_HELD_OUT = re.compile(
    r"(val(id(ation)?)?|test(ing)?|eval(uation)?|hold[-_ ]?out|unlabell?ed)"
    r"([-_ ]?(set|data|images))?",
    re.IGNORECASE,
)
_PART = re.compile(r"(fold|split|part|batch|set|shard)[-_ ]?(\d+|[a-z])", re.IGNORECASE)
_ROLES = {
    "mask": r"(masks?|labels?|annot(ations?)?|ann_dir|ground.?truths?|trimaps?"
    r"|segmentation(s|class)?|(?<![a-z])(gts?|gtfine|segs?|targets?|manual))(png)?(?![a-z])",
    "image": r"(images?|imgs?|photos?|frames?|leftimg8bit)(?![a-z])",
}
_FEW_CLASSES = 50
"""With more classes than this, as in a dictionary of signs, one may be called `test`."""
_LAYOUT = "Put the images in a folder for each class, such as DIR/cat/1.jpg or DIR/train/cat/1.jpg."


@dataclass
class Folder:
    """A folder, without hidden files and what file managers leave behind."""

    path: Path
    images: list[Path] = field(default_factory=list)
    folders: list[Folder] = field(default_factory=list)
    """The subfolders that have an image somewhere inside."""
    others: list[Path] = field(default_factory=list)
    """The files that are not images, at any depth."""
    empty: list[Path] = field(default_factory=list)

    @property
    def name(self) -> str:
        # macOS and Linux spell an accented name with different code points.
        return unicodedata.normalize("NFC", os.fsencode(self.path.name).decode(errors="replace"))

    def is_one_of(self, classes: Iterable[str]) -> bool:
        return _folded(self.name) in map(_folded, classes)

    @property
    def inner_names(self) -> set[str]:
        return {_folded(folder.name) for folder in self.folders}

    def all_images(self) -> list[Path]:
        return self.images + [path for folder in self.folders for path in folder.all_images()]


@dataclass
class Collection:
    """The image files of all splits, each with its class id."""

    classes: list[str]
    files: list[Path] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    rows: dict[str, range] = field(default_factory=dict)
    """Where each split that has a folder lies in `files`. Training comes first."""

    def add(self, split: str, folder: Folder) -> None:
        start, ids = len(self.files), _class_ids(folder.folders, self.classes)
        for label, inner in sorted(zip(ids, folder.folders, strict=True), key=lambda pair: pair[0]):
            images = inner.all_images()
            self.files += images
            self.labels += [label] * len(images)
        self.rows[split] = range(start, len(self.files))
        # A few loose images, such as a preview of the collection, are probably not samples.
        is_much = len(folder.images) > max(3, len(self.rows[split]) // 10)
        fix = "Move them into a class's folder, or elsewhere." if is_much else None
        leave_out("image", "outside any class folder", folder.images, fix)
        leave_out("folder", "with no images", folder.empty)


def scan(path: Path) -> Folder:
    """Everything under `path` in natural order (2 before 10), following links."""
    if not path.exists():
        raise DataError(f"The folder {path} does not exist.")
    if not path.is_dir():
        raise DataError(f"{path} is a file, not a folder. If it is an archive, unpack it first.")
    root = _scan(path, frozenset())
    if not root.images and not root.folders:
        found = f"It has other files, such as {root.others[0]}. " if root.others else ""
        raise DataError(
            f"{path} has no images. {found}"
            "The formats are JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF, JPEG 2000, PNM and TGA."
        )
    fix = "Save them as PNG or JPEG, with a name that ends accordingly."
    leave_out("image", "of a type that is not read", _unread_images(root), fix)
    return root


def training_collection(path: Path) -> Collection:
    root = _unwrapped(scan(path))
    _check_for_masks(root)
    splits = _split_folders(root)
    used = [folder.path for folder in splits.values()]
    unused = [folder for folder in root.folders if splits and folder.path not in used]
    if splits:
        leave_out("image", "outside any class folder", root.images)
    train = _unwrapped(splits.pop("train", root))
    classes = sorted({folder.name for folder in train.folders}, key=_natural)
    if len(classes) < 2:
        has = f"only the class folder '{classes[0]}'" if classes else "images but no class folders"
        raise DataError(f"{train.path} has {has}, and two or more are needed. {_LAYOUT}")
    if len(classes) > MAX_CLASSES:
        raise DataError(f"{train.path} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    check_label_case(classes, train.path, "Merge their folders.")
    if problem := _splits_among_classes(train):
        findings.fail("split_as_class", problem)
    for folder in unused:
        fix = None
        if _unwrapped(folder, classes).inner_names & train.inner_names:
            fix = "It has the classes, so name it val or test, merge it into one, or move it away."
        leave_out("folder", "not named train, val or test", [folder.path], fix)
    collection = Collection(inherited.labels(classes))
    collection.add("train", train)
    for split, folder in sorted(splits.items(), reverse=True):
        folder = _unwrapped(folder, classes)
        if len(folder.folders) > 1 or any(inner.is_one_of(classes) for inner in folder.folders):
            collection.add(split, folder)
        else:
            findings.decide(
                f"{folder.path} has no class folders, so it is not used as the {split} split. "
                "`runner predict` can label its images."
            )
    return collection


def labelled_collection(path: Path, classes: list[str]) -> Collection:
    """The images of one split, whose classes are known already."""
    root = _unwrapped(scan(path), classes)
    if not {folder.name for folder in root.folders} & set(classes) and _split_folders(root):
        names = ", ".join(str(folder.path) for folder in root.folders)
        raise DataError(f"{root.path} holds several splits. Name one of them: {names}.")
    if not root.folders:
        raise DataError(f"{root.path} has no class folders, so it can't be scored. {_LAYOUT}")
    collection = Collection(classes)
    collection.add("test", root)
    return collection


def read_lines(file: Path) -> list[str]:
    """The lines of a list of names, without blank lines and comments."""
    with file.open("rb") as content:
        text = file.read_text(detect_encoding(content), errors="replace")
    return [line for line in map(str.strip, text.splitlines()) if line[:1] not in "#"]


@cache
def role_of(*folders: str) -> str | None:
    """`mask` or `image`, if the name of one of these nested folders says so. Inner ones decide."""
    found = (
        role for name in folders[::-1] for role in _ROLES if re.search(_ROLES[role], name, re.I)
    )
    return next(found, None)


def _check_for_masks(root: Folder) -> None:
    """Fail if a folder has the other images' masks. Photos in mask/ and no_mask/ are classes."""
    depth, files = len(root.path.parts), root.all_images()
    roles = [role_of(*path.parts[depth:-1]) for path in files]
    if roles.count("mask") < len(files) / 4:
        return
    mask = files[roles.index("mask")]
    if "image" in roles or _is_flat(mask):
        findings.fail(
            "masks_as_class",
            f"{mask.parent} seems to hold masks, and data=images would take it for a class. To "
            "learn the masks, use data=segmentation.",
        )


def _is_flat(path: Path) -> bool:
    """Whether most of a picture's pixels equal their neighbours, as no photo's do."""
    with suppress(DataError), opened(path) as image:
        pixels = np.asarray(image.convert("F"))
        return bool(np.mean(pixels[1:] == pixels[:-1]) > 0.8)
    return False


def _unread_images(root: Folder) -> list[Path]:
    """Images of other formats, told by suffix or content. A JPEG's raw twin doesn't count."""
    if not root.others:
        return []
    read = {path.with_suffix("") for path in root.all_images()}
    others = [path for path in root.others if path.with_suffix("") not in read]
    spread = others[:: len(others) // _MOST_OPENED + 1]
    tried = [path for path in spread if path.is_file()]
    failures = read_headers(tried)[1]
    known = {path for row, path in enumerate(tried) if row not in failures}
    return [path for path in others if path in known or _UNREAD_SUFFIXES.search(path.name)]


def _scan(path: Path, parents: frozenset[Path]) -> Folder:
    folder, real = Folder(path), path.resolve()
    if real in parents:
        return folder  # A link back to a folder above.
    try:
        with os.scandir(path) as listing:
            entries = sorted(listing, key=lambda entry: _natural(entry.name))
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
                continue
            child = path / entry.name
            if entry.is_dir():
                inner = _scan(child, parents | {real})
                folder.others += inner.others
                if inner.images or inner.folders:
                    folder.folders.append(inner)
                else:
                    folder.empty.append(child)
            # A broken link counts as an image, so that it is named. Reading a pipe would hang.
            elif child.suffix.lower() in SUFFIXES and (entry.is_file() or not child.exists()):
                folder.images.append(child)
            else:
                folder.others.append(child)
    except OSError as error:
        raise DataError(f"{error.filename} can't be listed: {error.strerror}.") from error
    return folder


def _unwrapped(folder: Folder, classes: Sequence[str] = ()) -> Folder:
    """Step inside the lone folders that unpacking an archive leaves."""
    while len(folder.folders) == 1:
        inner = folder.folders[0]
        if not inner.folders or inner.is_one_of(classes):
            break
        leave_out("image", "outside any class folder", folder.images)
        folder = inner
    return folder


def _split_folders(root: Folder) -> dict[str, Folder]:
    """The folder of each split, or nothing if the folders are classes."""
    named: dict[str, list[Folder]] = {}
    for folder in root.folders:
        if match := _SPLIT.fullmatch(folder.name):
            named.setdefault(str(match.lastgroup), []).append(folder)
    if "train" not in named:
        if len(named) == 2 and all(folder.folders for folder in root.folders):
            raise DataError(f"{root.path} has val and test folders, but no folder named train.")
        return {}
    train = named["train"][0]
    if len(named) == 1 and len(root.folders) > 1:
        return {}  # Beside `bus` and `car`, `train` is a class.
    if not train.folders and sum(map(len, named.values())) < len(root.folders) - 1:
        return {}
    for split, folders in named.items():
        if len(folders) > 1:
            raise DataError(
                f"Both {folders[0].path} and {folders[1].path} look like the {split} split. "
                "Merge them, or rename one."
            )
    return {split: folders[0] for split, folders in named.items()}


def _splits_among_classes(root: Folder) -> str | None:
    """Why the folders that are taken for classes may be splits, or mix them."""
    for folder in root.folders:
        inside, others = _unwrapped(folder), [each for each in root.folders if each is not folder]
        names, split = inside.inner_names, _SPLIT.fullmatch(folder.name)
        kinds = {match.lastgroup for name in names if (match := _SPLIT.fullmatch(name))}
        if "train" in kinds and len(kinds) > 1:
            return (
                f"{inside.path} has a folder for each split, which would be mixed as one class. "
                f"Put the splits above the classes, as in {root.path / 'train' / folder.name}, "
                f"or train on that folder alone: {override('data.path', inside.path)}."
            )
        is_shared = any(names & each.inner_names for each in others)
        # Beside bus/school and car/estate, train/freight is a class with kinds of its own.
        is_like_others = len(others) > 1 and all(each.folders for each in others) and not is_shared
        is_training = split and split["train"] and not is_like_others
        if len(names) > 1 and (is_training or (is_shared and _PART.fullmatch(folder.name))):
            return (
                f"{folder.path} would be one class, but it has folders of its own: "
                f"{first_few(sorted(names), 3)}. If those are the classes, set "
                f"{override('data.path', folder.path)}."
            )
        is_named_so = _HELD_OUT.fullmatch(folder.name) and len(others) < _FEW_CLASSES
        if is_named_so or (split and not split["train"] and names & root.inner_names):
            return (
                f"{folder.path} would be a class beside {first_few((o.name for o in others), 3)}. "
                f"If it is held out, move the classes into {root.path / 'train'}."
            )
    return None


def _class_ids(folders: Iterable[Folder], classes: list[str]) -> list[int]:
    """Each folder's class: by exact name, or else ignoring letter case and separators."""
    exact = {name: number for number, name in enumerate(classes)}
    loose: dict[str, list[int]] = {}
    for name, number in exact.items():
        loose.setdefault(_folded(name), []).append(number)
    ids = []
    for folder in folders:
        found = [exact[folder.name]] if folder.name in exact else loose.get(_folded(folder.name))
        if not found or len(found) > 1:
            raise DataError(
                f"{folder.path} is not one of the training classes, so the model can't predict "
                f"it. Rename or remove the folder. {did_you_mean(folder.name, classes)}"
            )
        ids.append(found[0])
    return ids


def _folded(name: str) -> str:
    return re.sub(r"(?<=.)[-_/ ]+", " ", name.casefold().strip())


def _natural(name: str) -> tuple[list[str | int], str]:
    return natural_order(unicodedata.normalize("NFC", name))


def leave_out(noun: str, why: str, paths: Sequence[Path], fix: str | None = None) -> None:
    """Report skipped paths. With a `fix` they were probably meant to be used, so a check fails."""
    if not paths:
        return
    found = f"{counted(len(paths), noun)} {why}: {first_few(map(str, paths), 3)}."
    if fix:
        findings.fail("images_left_out", f"This would leave out {found} {fix}")
    else:
        findings.decide(f"Left out {found}")
