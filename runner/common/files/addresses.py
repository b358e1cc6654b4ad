"""Addresses in object storage, such as s3://bucket/name, and their local copies in the cache."""

import copy
import os
import re
from pathlib import Path
from typing import Literal, TypeVar, cast

from runner.common.files.paths import cache_folder
from runner.errors import UserError

T = TypeVar("T")
Use = Literal["work", "view", "data"]
"""A writer works in a copy of its own, so a reader's copy has only what the bucket does."""
_START = re.compile(r"(s3|gs|az)://?")  # A Path keeps only one slash of two.
_COPIES = f"buckets-{os.getuid() if os.name == 'posix' else 0}"


def is_address(given: object) -> bool:
    return _START.match(str(given)) is not None


def copies_folder() -> Path:
    return Path(os.path.abspath(cache_folder() / _COPIES))  # noqa: PTH100


def local_copy(address: str | Path, use: Use) -> Path:
    """Where the address's files are kept on this machine. Nothing is fetched."""
    scheme, _, rest = str(address).partition(":")
    bucket, *names = [name for name in rest.split("/") if name] or [""]
    if not re.fullmatch(r"\w[\w.-]*", bucket) or {".", ".."}.intersection(names):
        raise UserError(
            f"An address has the form {scheme}://BUCKET/NAME, without . or .. in it. "
            "Credentials go in the provider's environment variables."
        )
    return copies_folder().joinpath(use, scheme, bucket, *names)


def address_of(path: str | Path) -> str | None:
    """The address that a path is, or is a copy of. None for an ordinary path."""
    if is_address(path):
        path = local_copy(path, "view")
    found = with_addresses(Path(path).absolute().as_posix()) if _COPIES in str(path) else None
    return found if is_address(found) else None


def with_addresses(value: T) -> T:
    """A text, or the texts in lists and dicts, with each local copy named by its address."""
    if isinstance(value, str) and _COPIES in value:
        root = r"[/\\]".join(map(re.escape, copies_folder().as_posix().split("/")))
        return cast(T, re.sub(rf"{root}[/\\]\w+[/\\](s3|gs|az)[/\\]", r"\1://", value))
    if isinstance(value, list):
        return cast(T, list(map(with_addresses, value)))
    if isinstance(value, dict):
        (same_kind := copy.copy(value)).clear()
        for key, each in value.items():
            same_kind[with_addresses(key)] = with_addresses(each)
        return cast(T, same_kind)
    return value


def is_placeholder(path: str | Path) -> bool:
    """Whether this is the empty file that stands for weights or a checkpoint not yet fetched."""
    return _COPIES in str(path) and Path(path).is_file() and not Path(path).stat().st_size
