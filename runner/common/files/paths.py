"""Paths that users give, their wildcards such as `parts/*.csv`, and their permissions."""

import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from glob import iglob
from itertools import islice
from pathlib import Path

from runner.errors import UserError

_ADDRESS = re.compile(r"[A-Za-z][\w+.-]+(::[\w+.-]+)*:/")  # A Path keeps only one slash of two.
_MOST_INSPECTED = 200


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "runner"
    return local_path(os.environ.get("RUNNER_CACHE") or usual, "RUNNER_CACHE")


def is_pattern(path: Path) -> bool:
    """Whether the path has wildcards. In the name of a file that exists, they are plain text."""
    return re.search(r"[*?]|\[.+\]", str(path.relative_to(fixed_folder(path)))) is not None


def fixed_folder(path: Path) -> Path:
    """The longest start of the path that exists as it is written."""
    return next((each for each in (path, *path.parents) if os.path.lexists(each)), path)


def matches(path: Path) -> Iterator[Path]:
    """What a pattern matches, or else the path itself if it exists."""
    if is_pattern(path):
        root = fixed_folder(path)
        names = iglob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        yield from (root / name for name in names)
    elif path.exists():
        yield path


def size_of(path: Path) -> int:
    """The bytes in a file, or in a folder's files. A link counts as itself."""
    paths = [str(path)]
    if path.is_dir() and not path.is_symlink():
        paths = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names]
    total = 0
    for each in paths:
        with suppress(OSError):
            total += os.lstat(each).st_size
    return total


def local_path(given: str | Path, what: str = "") -> Path:
    """The user's path with `~` expanded. Refuses a URL. `what` is its key or option."""
    if _ADDRESS.match(str(given)):
        raise UserError(
            f"{what or 'The path'} is {given}, which is an address. Give a local path. Only runs, "
            "sweeps and data may be elsewhere, at s3://, gs:// or az://."
        )
    return Path(os.path.expanduser(given))  # noqa: PTH111  Path's own refuses an unknown ~user.


def refuse_foreign(path: Path, mark: bytes) -> None:
    """Refuse to replace `path` unless it is runner's own output, which contains `mark`."""
    if not os.path.lexists(path):
        return
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if content.find(mark) >= 0:
            return
    raise UserError(
        f"{path} exists, and is no output of runner's, so it would be lost. "
        "Move it, or name the output with -o."
    )


def withheld_permissions(source: Path, copy: Path) -> int:
    """The mode bits that `copy` must lack, to be as private as a file, a folder or a pattern.

    A closed folder around the source counts too, unless the copy is in it as well.
    """
    mask = 0
    with suppress(OSError, ValueError):
        copy = copy.resolve()
        place = next(each for each in (copy, *copy.parents) if each.exists()).stat()
        group = place.st_gid if place.st_mode & 0o2000 else os.getegid()
        found = list(islice(matches(source), _MOST_INSPECTED))
        inside = (file for each in found if each.is_dir() for file in each.rglob("[!.]*"))
        paths = {path.resolve() for path in (*found, *islice(inside, _MOST_INSPECTED))}
        around = {folder for path in paths for folder in path.parents} - {copy, *copy.parents}
        for path in filter(Path.exists, paths | around):
            about, needed = path.stat(), 0o1 if path.is_dir() else 0o4
            if not about.st_mode & needed:
                mask |= 0o007 if about.st_mode & needed << 3 and about.st_gid == group else 0o077
    return mask


@contextmanager
def as_private_as(sources: Iterable[Path], copy: Path) -> Iterator[int]:
    """Keep files made in the block as private as `sources`. Yields the denied mode bits.

    It works through the umask, so that it also covers libraries, hooks and child processes.
    """
    mask = 0
    for source in sources if os.name == "posix" else ():
        mask |= withheld_permissions(source, copy)
    if not mask:
        yield 0
        return
    usual = os.umask(0o077)
    os.umask(usual | mask)
    try:
        yield mask
    finally:
        os.umask(usual)


def restrict(folder: Path, mask: int) -> None:
    """Take these mode bits from a folder and from all that is in it."""
    for path in (folder, *folder.rglob("*")) if mask else ():
        with suppress(OSError):
            if not path.is_symlink() or path == folder:
                path.chmod(path.stat().st_mode & 0o7777 & ~mask)
