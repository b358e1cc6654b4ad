"""The user's own Python files: which of them run, and running a copy in their place.

A file is named by its module, as in `models/net.py`, so a folder of copies can be imported from.
"""

import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import cast

from runner.common.files.atomic import replacing
from runner.common.files.paths import cache_folder

Sources = dict[str, bytes]
"""The content of files, by name."""

_RUNNER = Path(__file__).parents[2]
_VARIABLE = "RUNNER_SNAPSHOT"
_LARGEST_SOURCE = 2**24
_MOST_ENTRIES = 20_000
"""A snapshot stops after this many entries, as the working folder may hold a whole data set."""
NOT_CODE = {"pyvenv.cfg", "conda-meta", "run.json", "sweep.json"}
"""A folder that holds one of these names is a Python environment, a run or a sweep."""
NOTEBOOK = re.compile(r"notebook_[0-9a-f]{10}")
"""The name of a module that was made from a notebook's cells."""
_INSTALLED = tuple(f"{folder}{os.sep}" for folder in (_RUNNER, sysconfig.get_path("stdlib")))


@dataclass(frozen=True)
class Snapshot:
    """A folder of copies that stand in for the files of `home`, the working folder."""

    folder: Path
    home: Path = field(default_factory=Path.cwd)

    def take(self, packages: Collection[str] = ()) -> None:
        """Copy what is imported already, and whatever else could be imported from `home`."""
        files = _python_files(self.home, self.folder.absolute())
        on_disk = read_sources({file.relative_to(self.home).as_posix(): file for file in files})
        write_sources(self.folder, on_disk | imported([self.home], packages))

    @contextmanager
    def in_use(self, modules: dict[str, ModuleType] | None = None) -> Iterator[None]:
        """Inside, this process and its children import the copies, and runs store the copies.

        Modules that were imported from other code are set aside meanwhile. `modules` holds the
        copies' modules from one use to the next.
        """
        used = Snapshot(self.folder.absolute(), self.home.absolute())
        before, variable = _FINDER.snapshot, os.environ.get(_VARIABLE)
        aside = {name: sys.modules.pop(name) for name in used._stale_modules()}
        known = set(sys.modules)
        sys.modules.update(modules or {})
        _FINDER.snapshot, _FINDER.started_in = used, Path.cwd()
        resolvers = dict(_resolvers())
        os.environ[_VARIABLE] = f"{used.folder}\n{used.home}"
        # For a worker that unpickles the user's objects before it imports runner.
        sys.path[:0] = [str(used.folder), *{str(Path.cwd())}.difference(sys.path)]
        try:
            yield
        finally:
            sys.path.remove(str(used.folder))
            _FINDER.snapshot = before
            os.environ.pop(_VARIABLE, None)
            os.environ.update({_VARIABLE: variable} if variable else {})
            ours = {name: sys.modules.pop(name) for name in used._foreign_modules(known, aside)}
            if modules is not None:
                modules.update(ours)
            sys.modules.update(aside)
            if ours:  # The copies' resolvers would clash with those of the working folder.
                _resolvers().clear()
                _resolvers().update(resolvers)

    def copy_of(self, module: str) -> Path | None:
        base = self.folder.joinpath(*module.split("."))
        return next(filter(Path.is_file, (base / "__init__.py", base.with_suffix(".py"))), None)

    def _stale_modules(self) -> set[str]:
        """The loaded modules that differ from their copies, and the modules that refer to those."""
        loaded = {name: _source_of(module) or b"" for name, module, _ in _own_modules()}
        copies = {name: copy for name in loaded if (copy := self.copy_of(name))}
        stale = {name for name, copy in copies.items() if copy.read_bytes() != loaded[name]}
        while stale:
            words = {part.encode() for name in stale for part in name.split(".")}
            tops = {name.partition(".")[0] for name in stale}
            more = {name for name in sys.modules if name.partition(".")[0] in tops}
            more |= {name for name in copies if words & set(re.findall(rb"\w+", loaded[name]))}
            if more <= stale:
                break
            stale |= more
        return stale - {"__main__"}

    def _foreign_modules(self, known: set[str], aside: Collection[str]) -> list[str]:
        """The modules loaded under the snapshot, unless the working folder has the same files."""
        new = {name: module for name, module in list(sys.modules.items()) if name not in known}
        copied = {name: module for name, module in new.items() if _is_copy(module)}
        if not aside and all(_read(m.__file__) == _source_of(m) for m in copied.values()):
            return []
        tops = {name.partition(".")[0] for name in (*copied, *aside)}
        return [name for name in new if name.partition(".")[0] in tops]


def imported(
    homes: Sequence[Path], packages: Collection[str] = (), known: Collection[str] = ()
) -> Sources:
    """The user's modules that are loaded, as they were when they were imported.

    A module counts if it lies in `homes`, or beside one of `packages` that is not installed, or
    if it is `known`.
    """
    found = []
    for name, module, file in _own_modules():
        parts = tuple((f"{name}.__init__" if file.stem == "__init__" else name).split("."))
        is_named = parts[0] in packages or bool(NOTEBOOK.fullmatch(name))
        if is_named or (name != "__main__" and file.with_suffix("").parts[-len(parts) :] == parts):
            root = file.parents[min(len(parts), len(file.parents)) - 1]
            found.append(("/".join(parts) + ".py", module, root, is_named))
    roots = {root for _, _, root, is_named in found if is_named}
    sources = {
        name: _source_of(each)
        for name, each, root, _ in found
        if root in roots or name in known or any(map(root.is_relative_to, homes)) or _is_copy(each)
    }
    return {name: source for name, source in sources.items() if source is not None}


def importable(names: Collection[str], roots: Sequence[str | Path] | None = None) -> Sources:
    """What importing these files from `roots` or `sys.path` would read now, where they exist."""
    places = {name: [Path(root, name) for root in roots or sys.path] for name in names}
    found = {name: next(filter(Path.is_file, files), None) for name, files in places.items()}
    return read_sources({name: file for name, file in found.items() if file})


def read_sources(files: Mapping[str, Path]) -> Sources:
    return {name: source for name, file in files.items() if (source := _read(file)) is not None}


def digests(sources: Sources) -> dict[str, str]:
    return {name: hashlib.sha256(source).hexdigest() for name, source in sources.items()}


def edited(recorded: Mapping[str, str], sources: Sources) -> list[str]:
    """The recorded files whose digests differ. One that `sources` lacks is no edit."""
    now = digests(sources)
    return [name for name, digest in recorded.items() if now.get(name, digest) != digest]


def first_damaged(copy: Path, recorded: Mapping[str, str]) -> str | None:
    """The first recorded file that is missing from the folder of copies, or differs there."""
    found = digests(importable(recorded, [copy]))
    return next((name for name, digest in recorded.items() if found.get(name) != digest), None)


def write_sources(folder: Path, sources: Sources) -> None:
    for name, source in sources.items():
        with replacing(folder / name, durable=False) as partial:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(source)


def watch_imports() -> None:
    """From now on, note each of the user's files as it is imported: it may be edited next.

    A process that was started under a snapshot goes on with it.
    """
    for _, module, file in _own_modules():
        spec = _vars(module).get("__spec__")
        if isinstance(spec, ModuleSpec) and spec.loader_state is None:
            spec.loader_state = _read(file)
    finders: list[object] = list(sys.meta_path)
    sys.meta_path.insert(finders.index(PathFinder), _FINDER)
    if _VARIABLE in os.environ:
        folder, _, home = os.environ[_VARIABLE].partition("\n")
        _FINDER.snapshot = Snapshot(Path(folder), Path(home))
        sys.path[:0] = {folder}.difference(sys.path)


def notebooks_folder() -> Path:
    return cache_folder() / "notebooks"


def forbid_bytecode(folder: Path) -> None:
    """An import from this folder leaves no __pycache__ there."""
    _FINDER.read_only.add(folder)


class _Finder:
    """Notes the source of each of the user's modules, and serves a snapshot's copies."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self.started_in = Path()
        self.read_only: set[Path] = set()
        self.libraries: set[str] = set()
        """Loaded modules that are not the user's. A run looks at each of thousands only once."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self.libraries.discard(name)
        if name.startswith("runner."):
            return _find_in_runner(name, path)
        if path and not any(map(_is_own, (f"{folder}{os.sep}" for folder in path))):
            return None
        snapshot = self.snapshot
        if snapshot and path is None:
            path = self._search_path(snapshot, name)
        spec = PathFinder.find_spec(name, path, target)
        origin = Path(spec.origin) if spec and spec.origin and _is_own(spec.origin) else None
        if snapshot and (copied := _from_copy(snapshot, name, origin)):
            return copied
        if not spec and NOTEBOOK.fullmatch(name):
            return PathFinder.find_spec(name, [str(notebooks_folder())])
        if snapshot and not spec and snapshot.folder.joinpath(*name.split(".")).is_dir():
            spec = ModuleSpec(name, None, is_package=True)  # A package without __init__.py.
            spec.submodule_search_locations = [str(snapshot.home.joinpath(*name.split(".")))]
        elif spec and origin and origin.suffix == ".py":
            spec.loader_state = _read(origin)
            if any(map(origin.is_relative_to, self.read_only)):
                spec.loader = _CopyLoader(name, str(origin))
        return spec

    def _search_path(self, snapshot: Snapshot, name: str) -> list[str]:
        """Where a copy's original may be: not among other copies, nor in the user's own folder."""
        folders = [folder for folder in sys.path if folder != str(snapshot.folder)]
        if not (snapshot.copy_of(name) or (snapshot.folder / name).is_dir()):
            return folders
        others = (each for each in map(Path, folders) if each not in (Path(), self.started_in))
        kept = (each for each in others if not any(map(each.is_relative_to, self.read_only)))
        return [str(folder) for folder in (snapshot.home, *kept)]


_FINDER = _Finder()


def _find_in_runner(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """One of runner's modules. The user's code may name one that has moved since a release."""
    spec = PathFinder.find_spec(name, path)
    if spec and spec.origin:  # A folder that holds only __pycache__ has no origin.
        return spec
    from runner.store.migrations import find_old_module

    return find_old_module(name) or spec


def _from_copy(snapshot: Snapshot, name: str, origin: Path | None) -> ModuleSpec | None:
    """The module's `__file__` stays the original's, so that it finds the data files beside it."""
    copy = snapshot.copy_of(name)
    if copy is None and origin and origin.is_relative_to(snapshot.home):
        copy = snapshot.folder / origin.relative_to(snapshot.home)  # As under src/.
    if copy is None or (source := _read(copy)) is None:
        return None
    if origin is None or origin.name != copy.name:
        origin = snapshot.home / copy.relative_to(snapshot.folder)
    spec = spec_from_file_location(name, origin, loader=_CopyLoader(name, str(copy)))
    if spec:
        spec.loader_state = source
        if copy.stem == "__init__":
            spec.submodule_search_locations = [str(origin.parent)]
    return spec


class _CopyLoader(SourceFileLoader):
    """Leaves no __pycache__ among the copies."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        """Run the module with its resolvers unregistered, as OmegaConf refuses duplicates."""
        registry = _resolvers()
        words = set(re.findall(r"[\w.-]+", self.get_source(self.name) or ""))
        named = words & registry.keys() if "register_new_resolver" in " ".join(words) else ()
        others = {name: registry.pop(name) for name in named if not name.startswith("oc.")}
        try:
            super().exec_module(module)
        finally:
            registry.update(others | registry)


def _resolvers() -> dict[str, Callable[..., object]]:
    from omegaconf.basecontainer import BaseContainer

    return cast("dict[str, Callable[..., object]]", BaseContainer._resolvers)


def _vars(module: object) -> Mapping[str, object]:
    """The module's attributes, without loading a lazy module as getattr would."""
    with suppress(AttributeError):
        return object.__getattribute__(module, "__dict__")
    return {}


def _own_modules() -> Iterator[tuple[str, ModuleType, Path]]:
    for name in [name for name in list(sys.modules) if name not in _FINDER.libraries]:
        file = _vars(module := sys.modules.get(name)).get("__file__")
        if isinstance(file, str) and not _is_own(file):
            _FINDER.libraries.add(name)
        elif module is not None and isinstance(file, str) and file.endswith(".py"):
            # A library may generate modules elsewhere, as torch's compiler does in its cache.
            package = _vars(sys.modules.get(name.partition(".")[0], module)).get("__file__")
            if not isinstance(package, str) or _is_own(package):
                yield name, module, Path(file).absolute()


def _is_copy(module: ModuleType) -> bool:
    return isinstance(_vars(module).get("__loader__"), _CopyLoader)


def _is_own(path: str) -> bool:
    return not (path.startswith(_INSTALLED) or "site-packages" in path or "dist-packages" in path)


def _source_of(module: ModuleType) -> bytes | None:
    noted = getattr(_vars(module).get("__spec__"), "loader_state", None)
    return noted if isinstance(noted, bytes) else _read(module.__file__)


def _read(file: str | Path | None) -> bytes | None:
    with suppress(OSError):
        if file and Path(file).is_file() and Path(file).stat().st_size < _LARGEST_SOURCE:
            return Path(file).read_bytes()
    return None


def _python_files(home: Path, skipped: Path) -> Iterator[Path]:
    """The files under `home`, nearest first. A folder whose name is no module's is left out."""
    folders, seen = [home], 0
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as found:
            entries = {entry.name: entry for entry in found}
            if folder != home and (folder == skipped or NOT_CODE & entries.keys()):
                continue
            yield from (folder / name for name in entries if name.endswith(".py"))
            inner = (name for name in sorted(entries) if name.isidentifier())
            folders += [folder / name for name in inner if entries[name].is_dir()]
            if (seen := seen + len(entries)) > _MOST_ENTRIES:
                return
