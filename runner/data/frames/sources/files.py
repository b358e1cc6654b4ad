"""The files of a table: one, or the parts that a folder holds or a pattern matches."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from runner.common.files.patterns import fixed_folder, is_pattern, matches
from runner.data.cache import digest_files
from runner.data.frames.names import natural
from runner.errors import DataError, closest

FORMATS = "CSV, TSV, Parquet, JSON Lines or xlsx"
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def existing_table(path: str | Path) -> Path:
    """The path of a table, once it is known that its files can be read."""
    table = Path(str(path)).expanduser()
    for file in table_files(table):
        existing_file(file)
    return table


def has_parts(path: Path) -> bool:
    return path.is_dir() or is_pattern(path)


def table_files(path: Path) -> list[Path]:
    """In natural order, without hidden files and the likes of `_SUCCESS`."""
    if not has_parts(path):
        return [path]
    root = fixed_folder(path)
    found = {file for match in matches(path) for file in _files_in(match, root)}
    if not found and path.is_dir():
        raise DataError(f"{path} is a folder with no table in it: no file of {FORMATS}.")
    if not found:
        raise DataError(f"There is no file that matches {path.absolute()}.")
    return sorted(found, key=lambda file: [natural(part) for part in file.parts])


def partition_of(file: Path, table: Path) -> dict[str, str]:
    """The columns that folders such as `year=2024` give to the rows of a part."""
    folders = file.relative_to(fixed_folder(table)).parts[:-1]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(key): "" if value == _NO_VALUE else unquote(value) for key, value in pairs}


def digest_table(path: Path) -> str:
    """Of the content. Names play no part, unless they are a partition's values."""
    files = table_files(path)
    digest = digest_files(files)
    if not has_parts(path):
        return digest
    partitions = json.dumps([partition_of(file, path) for file in files])
    return hashlib.sha256((digest + partitions).encode()).hexdigest()


def names_of_parts(tables: Iterable[Path]) -> list[list[Path]]:
    """For a cache's key, since the findings that it keeps depend on these names."""
    return [[table, *table_files(table)] for table in tables if has_parts(table)]


def _files_in(path: Path, root: Path) -> list[Path]:
    if any(map(_is_hidden, path.relative_to(root).parts)):
        return []
    if not path.is_dir():
        return [path]
    if any((path / log).is_dir() for log in ("_delta_log", ".hoodie")):
        raise DataError(
            f"{path} is a Delta or Hudi table, whose files also hold deleted rows. Write its "
            "current rows to another folder as Parquet."
        )
    found = []
    for folder, folders, names in os.walk(path, onerror=_unreadable, followlinks=True):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        found += [Path(folder, name) for name in names if not _is_hidden(name)]
    return found


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def _unreadable(error: OSError) -> None:
    raise DataError(f"{error.filename} can't be read: {error.strerror}.") from None


def existing_file(path: str | Path) -> Path:
    file = Path(str(path)).expanduser()
    if file.is_dir():
        raise DataError(f"{file} is a folder. Name one file.")
    if not file.exists():
        beside = [p.name for p in file.parent.glob("*")] if file.parent.is_dir() else []
        near = closest(file.name, beside, cutoff=0.75)
        hint = f" Did you mean {file.with_name(near)}?" if near else ""
        raise DataError(f"There is no file {file.absolute()}.{hint}")
    if not file.is_file():
        raise DataError(f"{file} is a pipe or a device. Save the table to a file first.")
    try:
        file.open("rb").close()
    except OSError as error:
        _unreadable(error)
    return file
