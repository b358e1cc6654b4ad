"""Writing `-o` safely: whole, and never over the input, the run's data or its own files."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runner.common.files.atomic import partial_for, writing
from runner.common.files.locks import taking_turns
from runner.common.files.paths import as_private_as, is_pattern, local_path, matches, refuse_foreign
from runner.data.preprocessing import load_preprocessing
from runner.errors import RunnerError, UserError
from runner.experiment import damage
from runner.experiment.provenance.record import input_paths, is_source_file
from runner.experiment.saved import SavedRun

DESCRIPTION_MARK = b'"model_format"'
"""Every FILE.json that describes an export has this key."""
_NO_SPACE = re.compile(rf"(?:os error|Errno) ({errno.ENOSPC}|{errno.EDQUOT}|{errno.EFBIG})\b")
"""safetensors, tokenizers and copytree report a failed write only in their message."""


def checked_output(
    output: str | Path, run: SavedRun, mark: bytes, source: Path | None = None
) -> Path:
    """The path of a file that may be written.

    Args:
        mark: Bytes that every such output has. Inside a folder of data, only a file that has them
            may be replaced, since a reader need not say which files it reads there.
        source: What the command is about to read.
    """
    path = local_path(output, "-o")
    if not path.exists():
        parent = next(folder for folder in path.absolute().parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise UserError(f"{parent} is no folder that can be written to. Give -o another file.")
    elif not path.is_file():
        raise UserError(f"{path} is {'a folder' if path.is_dir() else 'no file'}. Give -o a file.")
    elif role := _role_of(path, run, mark, source):
        raise UserError(f"{path} is {role}, and would be lost. Give -o another file.")
    return path


@contextmanager
def scratch_folder(path: Path, run: SavedRun) -> Iterator[Path]:
    """A folder to prepare `path` in. It is as private as the run, whose labels an export holds."""
    whole = path.absolute()
    place = next(each for each in (whole, *whole.parents) if each.parent.exists())
    with as_private_as([run.folder.record], path), writing(path), partial_for(place) as scratch:
        scratch.mkdir()
        try:
            yield scratch
        except Exception as error:
            if not (found := _NO_SPACE.search(str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error


@contextmanager
def staging(path: Path, run: SavedRun) -> Iterator[Path]:
    """A temporary path to write to. On success, that file and any beside it move into place."""
    with scratch_folder(path, run) as scratch:
        yield (made := scratch / path.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with taking_turns(path.parent):  # Two exports at once must not mix their files.
            files = sorted(scratch.iterdir(), key=made.__eq__)  # The model is last.
            for each in files[:-1] if not Path(f"{path}.json").exists() else ():
                refuse_foreign(path.with_name(each.name), DESCRIPTION_MARK)
            for each in files:
                each.replace(path.with_name(each.name))


def _role_of(file: Path, run: SavedRun, mark: bytes, source: Path | None) -> str | None:
    """Why an existing file must be kept, or None if it may be replaced."""

    def is_among(others: Iterable[Path]) -> bool:
        return any(other.exists() and other.samefile(file) for other in others)

    config, sources = run.reachable(run.config), [source] if source else []
    data = list(input_paths(config))
    given = config.settings.data.items()
    paths = [Path(v).expanduser() for k, v in given if k.endswith("path") and isinstance(v, str)]
    for place in filter(_is_folder_or_glob, [*sources, *paths]):
        if is_among(_files_at(place, run)):
            return f"a part of {place}"
    if is_among(sources):
        return "the input"
    if is_among(_own_files(run)):
        return "a file of the run"
    if is_among(data) or is_source_file(run, file):
        return "the run's data"
    for place in filter(_is_folder_or_glob, [*sources, *data]):
        found = list(matches(place))
        if is_among(found) or (_is_inside(file, found) and not _is_replaceable(file, mark)):
            return f"a part of {place}"
    return None


def _is_folder_or_glob(path: Path) -> bool:
    return path.is_dir() or is_pattern(path)


def _files_at(place: Path, run: SavedRun) -> Iterable[Path]:
    # Loading the run reports any damage, so this stays silent.
    with suppress(RunnerError, LookupError, TypeError, AttributeError, ValueError):
        stored = damage.read_inputs(run.folder)
        if preprocessing := load_preprocessing(stored, run.folder.pretrained):
            return list(preprocessing.files_at(place))
    return matches(place)


def _own_files(run: SavedRun) -> list[Path]:
    folder = run.folder
    files = [file for file in vars(folder).values() if isinstance(file, Path)]
    for inner in (folder.weights("last").parent, folder.checkpoints, folder.pretrained):
        files += inner.glob("*")
    return [*files, *folder.path.glob("code*/**/*.py")]


def _is_inside(file: Path, folders: Iterable[Path]) -> bool:
    parents = {*file.resolve().parents, *file.parent.resolve().joinpath(file.name).parents}
    return any(folder.resolve() in parents for folder in folders)


def _is_replaceable(file: Path, mark: bytes) -> bool:
    """Whether the file is empty, or an earlier output."""
    try:
        refuse_foreign(file, mark)
    except UserError:
        return not file.stat().st_size
    return True
