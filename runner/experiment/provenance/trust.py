"""Whether a stored run may run code. One from elsewhere may only build installed parts.

The user's cache lists digests of what they wrote or trusted: each text of a run's config and each
of its Python files. So trust follows a run that is moved, and ends where its content changes.
"""

import hashlib
import importlib
import inspect
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path

from runner.common import plugins
from runner.common.files.json_files import read_json
from runner.common.files.paths import cache_folder
from runner.common.trees import KeyPath, Tree, dotted, is_within, leaves, lookup
from runner.common.words import first_few
from runner.config.arguments import parameters_of, wants_callable
from runner.errors import StoreError, UserError
from runner.experiment.provenance.changes import is_location
from runner.store.migrations import edition_of, predates_checks
from runner.store.records import RunRecord
from runner.store.run_folder import RunFolder
from runner.store.sweep_records import SweepRecord

Content = dict[str, Path]
"""The digests of all that decides which code runs, each with the file that it is from."""

_IMPORTABLE = (".py", ".pyc", ".pyd", ".so")
_WORD = r"[\w./~-]*"
_VARIABLE = rf"\$\{{oc\.env:\w+(, ?{_WORD})?\}}"
_CALLS_NOTHING = re.compile(
    rf"\\\\|\\\$\{{|{_VARIABLE}|\$\{{oc\.decode:{_VARIABLE}\}}|\$\{{hydra:[\w.]+\}}"
    rf"|\$\{{\.*\w[\w.\[\]-]*\}}|\$\{{oc\.select:\w[\w.-]*(, ?{_WORD})?\}}"
)
"""An escape, a reference or a variable. Any other `${...}` could call a resolver."""
_PUBLIC_NAME = re.compile(r"\w+(\.[a-zA-Z]\w*)+")
_CORE_PACKAGES = (
    *("torch.nn", "torch.optim", "runner.Task", "runner.data", "runner.evaluators"),
    *("runner.models", "runner.optim", "runner.tasks"),
)
"""Where parts may be imported from, besides the plug-ins' packages."""
_CODE_KEY = re.compile(r"_target_|_args_|\$\{|imports|collate|trust_remote|launcher|loggers|hydra")
_PARTS = ("Module", "Optimizer", "LRScheduler", "Task", "Evaluator", "Preprocessing")
_FUNCTIONAL = ("torch.nn.functional", "torch._C._nn", "torch")
"""The modules that define torch.nn.functional's own functions, as against its imports."""
_SECONDS_TO_START = 600

_is_granted = False


class TrustError(UserError):
    """A stored run or sweep would run code that the user hasn't agreed to."""


@contextmanager
def granted(trust: bool = True) -> Iterator[None]:
    """`--trust`: the runs and sweeps that are opened inside are trusted from then on."""
    global _is_granted
    before, _is_granted = _is_granted, _is_granted or trust
    try:
        yield
    finally:
        _is_granted = before


def content_of(file: Path, values: Iterable[object]) -> Content:
    return {hashlib.sha256(ascii(each).encode()).hexdigest()[:32]: file for each in values}


def python_files(root: Path, *folders: Path) -> Iterator[Path]:
    for file in (file for folder in folders for file in folder.rglob("*")):
        is_cached = "__pycache__" in file.relative_to(root).parts
        if (file.suffix in _IMPORTABLE and not is_cached) or file.is_symlink():
            yield file


def run_content(folder: RunFolder, record: RunRecord, config: Tree) -> Content:
    """The digests that a run's trust covers. Numbers name no code, so they may be edited."""
    texts = [
        (dotted(key), value)
        for key, value in leaves(config, in_lists=True)
        if isinstance(value, str) or key[-1] == "trust_remote_code"
    ]
    content = content_of(folder.config, texts)
    recorded = [
        *((key, record.get(key)) for key in ("workdir", "workdir_from_run")),
        *((".".join(map(str, r["key"])), r["expression"]) for r in record.get("references", ())),
        *record.get("calls", {}).items(),
        *(version["folder"] for version in record.get("code", ())),
    ]
    content |= content_of(folder.record, recorded)
    if target := preprocessing_target(folder):
        content |= content_of(folder.preprocessing, [("preprocessing", target)])
    copies = (folder.code, *folder.path.glob("code-*"), folder.path / "pretrained")
    for file in python_files(folder.path, *copies):
        source = file.read_bytes() if file.suffix in _IMPORTABLE and file.is_file() else None
        content |= content_of(file, [(file.relative_to(folder.path).as_posix(), source)])
    return content


def sweep_content(file: Path, record: SweepRecord) -> Content:
    """The digests that a sweep's trust covers, including those of its code and config copies."""
    copies = [[basis["code"], basis["code_files"]] for basis in record.get("bases", ())]
    parts = (record.get("request"), record.get("workdir"), record.get("config_files"), *copies)
    texts = (json.dumps(each, default=str) for each in parts)
    return content_of(file, [*overrides_of(record), *texts])


def overrides_of(record: SweepRecord) -> set[str]:
    """All the overrides that a sweep composes configs from."""
    sealed = [each for basis in record.get("bases", ()) for each in basis["environment"]]
    plans = (*record["trials"], *record["settings"], *sealed)
    asked = record["request"]["overrides"] if "request" in record else []
    return {*asked, *(word for each in plans for word in each["overrides"])}


def may_name_code(word: str) -> bool:
    """Whether an override may name code, judged by its text, as composing it would run the code."""
    key, _, value = word.partition("=")
    is_dotted = not is_location(key) and re.search(r"\w\.[^\W\d]", value)
    return bool(is_dotted or _CODE_KEY.search(word))


def preprocessing_target(folder: RunFolder) -> object:
    with suppress(StoreError):  # The code that needs the file reports the damage.
        return read_json(folder.preprocessing).get("_target_")
    return None


def remember(record: Mapping[str, object], content: Content) -> None:
    """Add `content` to the trust list. If the cache is read-only, `--trust` is needed each time."""
    if new := content.keys() - _remembered(record):
        with suppress(OSError):
            (path := _list_file(record)).parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="ascii") as file:
                file.write("\n" + "\n".join(new))


def distrust_reason(
    folder: Path, shown: str, record: Mapping[str, object], content: Content
) -> str | None:
    """Why the run or sweep isn't trusted, as a sentence, or None if it is."""
    known = _remembered(record)
    if _is_granted or (not known and _was_made_here(folder, record)):
        remember(record, content)
        return None
    if not known:
        return f"{shown} was made elsewhere, or with another cache folder."
    changed = (file for digest, file in content.items() if digest not in known)
    if file := next(changed, None):
        return f"{Path(shown, file.relative_to(folder))} is damaged or was edited."
    return None


def refusal(why: str, code: Iterable[str]) -> TrustError:
    return TrustError(
        f"{why} Using it would run code: {first_few(code, 6, '; ')}.\n"
        "If you trust it as you would a script, add --trust, or trust=True in Python. "
        "That is remembered."
    )


def _list_file(record: Mapping[str, object]) -> Path:
    user = os.getuid() if os.name == "posix" else None  # Colleagues may share a cache.
    name = hashlib.sha256(ascii((user, record["id"])).encode()).hexdigest()[:32]
    return cache_folder() / "trusted" / name


def _remembered(record: Mapping[str, object]) -> set[str]:
    with suppress(OSError, ValueError):
        return set(_list_file(record).read_text(encoding="ascii").split())
    return set()


def _was_made_here(folder: Path, record: Mapping[str, object]) -> bool:
    """Whether an old release's run was made here. A copy can't be given an earlier ctime."""
    with suppress(OSError, StoreError, ValueError, KeyError):
        first = record["dir"] if "dir" in record else read_json(folder / "result.json")["dir"]
        oldest = min((each.lstat() for each in folder.iterdir()), key=lambda each: each.st_ctime)
        began = datetime.fromisoformat(str(record["created"])).timestamp()
        return (
            predates_checks(edition_of(record))
            and Path(str(first)) in (folder, folder.resolve())
            and (os.name != "posix" or oldest.st_uid == os.getuid())
            and abs(oldest.st_ctime - began) < _SECONDS_TO_START
        )
    return False


def code_named(config: Tree, unbuilt: Collection[str] = ()) -> list[str]:
    """What a config, with its `${...}` unresolved, would run beyond the harmless parts."""
    return [
        f"{dotted(key)}={value}"
        for key, value in leaves(config, in_lists=True)
        if (isinstance(value, str) and "${" in _CALLS_NOTHING.sub("", value))
        or not (key[0] in unbuilt or _is_harmless(config, key, value))
    ]


def _is_harmless(config: Tree, key: KeyPath, value: object) -> bool:
    if key[0] == "imports" or key[-1] == "trust_remote_code":
        return not value
    if key[-1] == "_target_" or (key[-1] == "collate" and isinstance(value, str)):
        return is_part(value)
    targets = ((n, lookup(config, (*key[:n], "_target_"))) for n in reversed(range(len(key))))
    depth, target = next((pair for pair in targets if isinstance(pair[1], str)), (0, None))
    if not is_part(target):
        return True  # The key has no `_target_` above it, or that is reported itself.
    if key[depth] == "_args_":  # By position, a flag such as trust_remote_code can't be seen.
        return str(target).startswith("torch.")
    if not (isinstance(value, str) and ("." in value or "${" in value)):
        return True
    if key[0] in ("optimizer", "optimizers") and value.startswith("torch."):
        return is_part(value)
    part = _imported(str(target))
    parameter = parameters_of(part)[0].get(str(key[-1])) if callable(part) else None
    return not (parameter and wants_callable(parameter)) or is_part(value)


def is_part(name: object) -> bool:
    """Whether `name` is a model, loss, optimizer or the like from runner, torch or a plug-in."""
    if not (isinstance(name, str) and _PUBLIC_NAME.fullmatch(name)):
        return False
    if name in _option_targets() or name == "torch.utils.data.default_collate":
        return True
    found = _imported(name) if is_within(name, *_part_packages()) else None
    if inspect.isclass(found):
        is_defined_there = is_within(found.__module__, "runner", *_part_packages())
        return is_defined_there and any(base.__name__ in _PARTS for base in found.__mro__)
    is_functional = name.rpartition(".")[0] == _FUNCTIONAL[0] and inspect.isroutine(found)
    return is_functional and getattr(found, "__module__", None) in _FUNCTIONAL


def _imported(name: str) -> object:
    """Import `module.attribute`. A longer chain could reach anything that the module imports."""
    module, _, attribute = name.rpartition(".")
    with suppress(ImportError, UserError):
        return getattr(importlib.import_module(module), attribute, None)
    return None


@cache
def _part_packages() -> tuple[str, ...]:
    return (*_CORE_PACKAGES, *plugins.packages())


@cache
def _option_targets() -> set[str]:
    """The installed options' `_target_`s in runner or a plug-in, except launchers and loggers.

    Loggers write wherever they are told to, and a library's function, such as torch.load, is
    dangerous with other arguments.
    """
    own = ("runner", *plugins.packages())
    return {
        target
        for target, group in plugins.option_targets().items()
        if group not in ("launcher", "loggers") and is_within(target, *own)
    }
