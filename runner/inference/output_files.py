"""Where `-o` may write: not over the input, the run's data or the run's own files."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runner.common import findings
from runner.common.files.atomic import local_path, refuse_foreign
from runner.common.files.patterns import is_pattern, matches
from runner.data.preprocessing import load_preprocessing
from runner.errors import RunnerError, UserError
from runner.experiment import damage
from runner.experiment.provenance.record import input_paths
from runner.experiment.saved import SavedRun
from runner.experiment.source_files import is_source_file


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


def _role_of(file: Path, run: SavedRun, mark: bytes, source: Path | None) -> str | None:
    """Why an existing file must be kept, or None if it may be replaced."""

    def is_among(others: Iterable[Path]) -> bool:
        return any(other.exists() and other.samefile(file) for other in others)

    config, sources = run.reachable(run.config), [source] if source else []
    data = list(input_paths(config))
    given = config.settings.data.items()
    paths = [Path(v).expanduser() for k, v in given if k.endswith("path") and isinstance(v, str)]
    for place in filter(_has_parts, [*sources, *paths]):
        if is_among(_files_at(place, run)):
            return f"a part of {place}"
    if is_among(sources):
        return "the input"
    if is_among(_own_files(run)):
        return "a file of the run"
    if is_among(data) or is_source_file(run, file):
        return "the run's data"
    for place in filter(_has_parts, [*sources, *data]):
        found = list(matches(place))
        if is_among(found) or (_is_inside(file, found) and not _is_replaceable(file, mark)):
            return f"a part of {place}"
    return None


def _has_parts(path: Path) -> bool:
    return path.is_dir() or is_pattern(path)


def _files_at(place: Path, run: SavedRun) -> Iterable[Path]:
    # Loading the run reports any damage, so this stays silent.
    with suppress(RunnerError, LookupError, TypeError, AttributeError, ValueError):
        with findings.recording():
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
    """Whether it is empty, or an earlier output."""
    try:
        refuse_foreign(file, mark)
    except UserError:
        return not file.stat().st_size
    return True
