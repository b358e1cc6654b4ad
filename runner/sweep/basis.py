"""What all of a sweep's trials rest on: one state of the code, the data and the environment."""

import copy
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path

from runner.common.files.atomic import writing
from runner.common.secrets import hide, is_credential
from runner.common.status import Status
from runner.common.trees import dotted, is_within, leaves, lookup
from runner.common.words import argument, first_few
from runner.config import Config
from runner.config.imports import make_importable
from runner.config.settings import Settings
from runner.errors import ConfigError, DataError, StoreError
from runner.experiment.provenance import code, environment
from runner.experiment.provenance import record as run_record
from runner.store.migrations import unlisted_code
from runner.store.run_folder import remove
from runner.store.sweep_records import Basis, Request, SealedSetting, SweepRecord
from runner.sweep.folder import SweepFolder, digest_of
from runner.sweep.plan import Plan

_ACCEPT = "sweep.accept"
_KINDS = ("code", "data", "env")
_NEUTRAL = (
    *("run", "sweep", "launcher", "loggers", "hooks.log", "hooks.checkpoint", "loader.workers"),
    *("trainer.device", "trainer.devices", "trainer.threads"),
)
_LOCATION = re.compile(r"data\.(.*[._])?(path|root|dir|file|folder|url)s?(\W\d+\W?)?")
_HASHED_WHOLE, _PIECES = 2**28, 256


def take_accepted(request: Request) -> tuple[Request, set[str]]:
    """`sweep.accept` holds for one command, so it is no part of the config, and isn't stored."""
    words = [word for word in request["overrides"] if word.partition("=")[0] == _ACCEPT]
    kinds = {kind for word in words for kind in re.findall(r"\w+", word.partition("=")[2])}
    if kinds - set(_KINDS):
        raise ConfigError(f"{_ACCEPT} takes code, data or env, or a list such as [code,data].")
    return request | {"overrides": [w for w in request["overrides"] if w not in words]}, kinds


def affects_result(key: str) -> bool:
    """Where the data lies does not, as its content is checked."""
    is_ours = key.partition(".")[0] in Settings.model_fields
    is_access = _LOCATION.fullmatch(key) or is_credential(key)
    return is_ours and not (is_within(key, *_NEUTRAL) or is_access)


class BasisKeeper:
    """Holds a sweep to the last of its record's `bases`, or adds one for what is accepted."""

    def __init__(self, folder: SweepFolder, record: SweepRecord, accepted: set[str]) -> None:
        self.folder, self.record, self.accepted = folder, record, accepted
        self._bases = record.setdefault("bases", [])
        self._packages: set[str] = set()
        self._snapshot: code.Snapshot | None = None

    @property
    def number(self) -> int:
        return len(self._bases) - 1

    @property
    def current(self) -> Basis:
        return self._bases[-1]

    def way_on(self, kind: str) -> str:
        return f"runner resume {argument(self.folder.shown)} {_ACCEPT}={kind}"

    def use_kept_code(self, held: ExitStack) -> None:
        """For a sweep that has begun. Call it before any of the user's modules is imported."""
        make_importable()
        if not self._bases:
            sources = code.read_sources(unlisted_code(sorted(self.folder.path.glob("[0-9]*/code"))))
            self._bases.append(_new_basis(self._take_snapshot(sources)))
        if "code" in self.accepted:
            before = self.current["code_files"]
            kept = self._take_snapshot(code.importable(before))
            basis = _new_basis(kept)
            names = [
                n
                for n in before | basis["code_files"]
                if basis["code_files"].get(n) != before.get(n)
            ]
            if names:
                self._change(f"code ({first_few(self._used(names) or names, 10)})")
                self.current.update({"code": basis["code"], "code_files": basis["code_files"]})
            else:  # The new copy stands in for the old one, which may be damaged.
                self.current["code"] = basis["code"]
        kept = self.folder.code / self.current["code"]
        for name, digest in self.current["code_files"].items():
            if digest_of(kept / name) != digest:
                raise StoreError(
                    f"{kept / name} is damaged: it is not the copy that the sweep made. Put it "
                    f"back, or go on with the working folder's code: {self.way_on('code')}"
                )
        self._use(kept, held)

    def settle(self, plan: Plan, configs: Sequence[Config], held: ExitStack) -> None:
        """Record what the trials rest on. Raises if that has changed, and isn't accepted."""
        if self._snapshot is None:
            self._packages = {name for each in configs for name in run_record.packages_in(each)}
            kept = self._take_snapshot({})
            self._bases.append(_new_basis(kept))
            self._use(kept, held)
        self._settle_environment(plan, configs)
        if "data" in self.accepted:
            self._change("data", restarts=True)
            self.current.update({"data_files": {}, "any_data": True})
        for config in configs:
            self.check_files(config)

    def _settle_environment(self, plan: Plan, configs: Sequence[Config]) -> None:
        changed: dict[str, None] = {}
        for each in self.current["environment"]:
            config = plan.compose(plan.parse(each["overrides"]))
            keys = filter(affects_result, environment.changed_keys(config, each["sealed"]))
            changed |= dict.fromkeys(f"{key}={lookup(config.shown, key)}" for key in keys)
        if changed and "env" not in self.accepted:
            raise ConfigError(
                f"The environment has changed since {self.folder.shown} began: "
                f"{first_few(changed, 10)} has another value. New trials would not compare with "
                "the others. Set it as it was, or start a new sweep.\n"
                f"To rank them together anyway: {self.way_on('env')}"
            )
        if changed:
            self._change(f"environment ({first_few(changed, 10)})", restarts=True)
            self.current["environment"] = []
        sealed = self.current["environment"]
        known = [plan.compose(plan.parse(each["overrides"])) for each in sealed]
        covered = {use for config in known for use in _uses_of_environment(config)}
        for config in configs:
            uses = _uses_of_environment(config)
            if uses - covered and (seal := environment.seal(config)):
                sealed.append(SealedSetting(overrides=config.overrides, sealed=seal))
                covered |= uses

    def check_files(self, config: Config, with_data: bool = True) -> None:
        """Raises if a file of data or weights that the config names is not as first seen."""
        for name, path in _input_files(config, with_data):
            with suppress(OSError):
                about = path.stat()
                digest = _digest_of_data(path.absolute(), about.st_size, about.st_ctime_ns)
                if self.current["data_files"].setdefault(name, digest) != digest:
                    raise self.changed_data(f"{name} has other content")

    def changed_data(self, sign: str) -> DataError:
        return DataError(
            f"The data has changed since {self.folder.shown} began: {sign}. New trials would not "
            "compare with the others. Put the data back, or start a new sweep; if it is drawn at "
            f"random, seed that.\nTo rank them together anyway: {self.way_on('data')}"
        )

    def edited_code(self) -> str | None:
        """A warning, if the user's files are no longer those that the trials run."""
        kept = self.current["code_files"] if self._bases else {}
        folders = [
            Path(root) for root in sys.path if not Path(root).is_relative_to(self.folder.code)
        ]
        places = {name: [root / name for root in folders] for name in kept}
        now = {
            name: next(filter(None, map(digest_of, paths)), None) for name, paths in places.items()
        }
        names = [name for name in kept if now[name] not in (kept[name], None)]
        # A trial that failed early has stored no code, so any file may be the one that mends it.
        if not any(trial["status"] == Status.FAILED for trial in self.record["trials"]):
            names = self._used(names)
        if not names:
            return None
        return (
            f"Your code has changed since the sweep began: {first_few(names, 10)}. Its trials run "
            f"the copy in {Path(self.folder.shown, self.folder.code.name, self.current['code'])}.\n"
            f"To run those that are left, and failed ones, with your edits: {self.way_on('code')}"
        )

    def _used(self, names: Sequence[str]) -> list[str]:
        """Those that this process or a trial has imported."""
        used = set(code.imported([Path.cwd()], self._packages)) if names else set()
        for folder in self.folder.path.glob("[0-9]*/code") if names else ():
            used |= {path.relative_to(folder).as_posix() for path in folder.rglob("*.py")}
        # The snapshot has `src/net.py` where a trial has `net.py`.
        return [name for name in names if any(f"/{name}".endswith(f"/{each}") for each in used)]

    def _change(self, what: str, restarts: bool = False) -> None:
        """Later trials get a basis of their own, unless none has used the present one."""
        if any(
            self.number in trial.get("bases", [0] if trial["steps"] else [])
            for trial in self.record["trials"]
        ):
            self._bases.append(copy.deepcopy(self.current) | {"changed": [], "restarts": False})
        self.current["changed"] = list(dict.fromkeys([*self.current["changed"], what]))
        self.current["restarts"] |= restarts

    def _take_snapshot(self, overlay: code.Sources) -> Path:
        taken = {basis["code"] for basis in self._bases}
        kept = self.folder.code / next(str(n) for n in itertools.count() if str(n) not in taken)
        remove(kept)  # A command that was refused may have left it.
        with writing(kept):
            kept.mkdir(parents=True)
        code.Snapshot(kept).take(self._packages)
        code.write_sources(kept, overlay)
        return kept

    def _use(self, kept: Path, held: ExitStack) -> None:
        self._snapshot = code.Snapshot(kept)
        held.enter_context(self._snapshot.in_use())


def _new_basis(kept: Path) -> Basis:
    files = {name: hashlib.sha256(source).hexdigest() for name, source in _sources_in(kept).items()}
    return Basis(
        changed=[],
        restarts=False,
        code=kept.name,
        code_files=files,
        environment=[],
        data_files={},
        any_data=False,
    )


def _sources_in(folder: Path) -> code.Sources:
    files = sorted(folder.rglob("*.py"))
    return code.read_sources({file.relative_to(folder).as_posix(): file for file in files})


def _uses_of_environment(config: Config) -> set[str]:
    keys = environment.keys_from_environment(config)
    return {f"{key}={lookup(config.tree, key)}" for key in keys} | config.environment


def _input_files(config: Config, with_data: bool) -> Iterator[tuple[str, Path]]:
    """Each with its name for messages, which holds no value from the environment."""
    sections = {key: config.values[key] for key in ("init_from", *["data"] * with_data)}
    for path, value in leaves(sections, in_lists=True):
        is_input = path == ("init_from",) or _LOCATION.fullmatch(dotted(path))
        if is_input and isinstance(value, str) and path not in config.in_folder:
            parts = ("", "weights/best.safetensors") if path == ("init_from",) else ("",)
            for file in (Path(os.path.expanduser(value), part) for part in parts):  # noqa: PTH111
                if os.path.isfile(file):  # noqa: PTH113  # Path's raises for a long URL.
                    yield hide(value, config.environment), file


@lru_cache
def _digest_of_data(path: Path, size: int, _changed_at: int) -> str:
    """A file of over 256 MB is sampled."""
    digest, piece = hashlib.sha256(str(size).encode()), _HASHED_WHOLE // _PIECES
    with path.open("rb") as file:
        for start in range(0, size, max(piece, size // _PIECES)):
            file.seek(start)
            digest.update(file.read(piece))
    return digest.hexdigest()
