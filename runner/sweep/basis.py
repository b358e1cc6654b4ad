"""The basis that a sweep's trials share: one state of the code, the data and the environment."""

import copy
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path

from runner.common.files.atomic import writing
from runner.common.secrets import hide
from runner.common.status import Status
from runner.common.trees import dotted, leaves, lookup
from runner.common.words import argument, first_few
from runner.config import Config
from runner.config.imports import make_importable
from runner.errors import ConfigError, DataError, RunnerError, StoreError
from runner.experiment.provenance import code, environment, trust
from runner.experiment.provenance import record as run_record
from runner.experiment.provenance.changes import affects_result, is_data_location
from runner.experiment.provenance.record import DataReading
from runner.experiment.saved import SavedRun
from runner.store.migrations import bases_of, unlisted_code
from runner.store.run_folder import RunFolder, remove
from runner.store.sweep_records import Basis, Request, SealedSetting, SweepRecord, TrialRecord
from runner.sweep.folder import SweepFolder
from runner.sweep.launchers.base import Launcher
from runner.sweep.plan import Plan
from runner.sweep.state import SweepState

_ACCEPT = "sweep.accept"
_KINDS = ("code", "data", "env")
_HASHED_WHOLE, _PIECES = 2**28, 256
_MOST_REBUILT = 8


def take_accepted(request: Request) -> tuple[Request, set[str]]:
    """Take `sweep.accept` out of the request, as it holds for one command and isn't stored."""
    words = [word for word in request["overrides"] if word.partition("=")[0] == _ACCEPT]
    kinds = {kind for word in words for kind in re.findall(r"\w+", word.partition("=")[2])}
    if kinds - set(_KINDS):
        raise ConfigError(f"{_ACCEPT} takes code, data or env, or a list such as [code,data].")
    return request | {"overrides": [w for w in request["overrides"] if w not in words]}, kinds


class BasisKeeper:
    """Checks a sweep against its latest basis, and adds a new basis for an accepted change."""

    def __init__(self, folder: SweepFolder, record: SweepRecord, accepted: set[str]) -> None:
        self.folder, self.record, self.accepted = folder, record, accepted
        self._bases = record.setdefault("bases", [])
        self._packages: set[str] = set()

    @property
    def number(self) -> int:
        return len(self._bases) - 1

    @property
    def current(self) -> Basis:
        return self._bases[-1]

    @property
    def kept_code(self) -> Path:
        return self.folder.code / self.current["code"]

    def resume_command(self, kind: str) -> str:
        return f"runner resume {argument(self.folder.shown)} {_ACCEPT}={kind}"

    def use_kept_code(self, held: ExitStack) -> None:
        """Switch to the sweep's copy of the code, before any of the user's modules is imported."""
        make_importable()
        if not self._bases:
            sources = code.read_sources(unlisted_code(sorted(self.folder.path.glob("[0-9]*/code"))))
            self._bases.append(self._new_basis(sources))
        if "code" in self.accepted:
            before = self.current["code_files"]
            basis = self._new_basis(code.importable(before))
            now = basis["code_files"]
            if names := [name for name in before | now if now.get(name) != before.get(name)]:
                self._record_change(f"code ({first_few(self._used(names) or names, 10)})")
            # Even without an edit, the new copy replaces the old one, which may be damaged.
            self.current.update({"code": basis["code"], "code_files": now})
        if name := code.first_damaged(self.kept_code, self.current["code_files"]):
            raise StoreError(
                f"{self.kept_code / name} is damaged: it is not the copy that the sweep made. Put "
                f"it back, or go on with the working folder's code: {self.resume_command('code')}"
            )
        held.enter_context(code.Snapshot(self.kept_code).in_use())

    def record_or_check(self, plan: Plan, configs: Sequence[Config], held: ExitStack) -> None:
        """Record the code, data and environment. Raises for a change that isn't accepted."""
        if not self._bases:
            self._packages = {name for each in configs for name in run_record.packages_in(each)}
            self._bases.append(self._new_basis({}))
            held.enter_context(code.Snapshot(self.kept_code).in_use())
        self._check_environment(plan, configs)
        if "data" in self.accepted:
            self._record_change("data", restarts=True)
            self.current.update({"data_files": {}, "any_data": True})
        for config in configs:
            self.check_files(config)

    def _check_environment(self, plan: Plan, configs: Sequence[Config]) -> None:
        changed: dict[str, None] = {}
        for each in self.current["environment"]:
            config = plan.config_of(each["overrides"])
            keys = filter(affects_result, environment.changed_keys(config, each["sealed"]))
            changed |= dict.fromkeys(f"{key}={lookup(config.shown, key)}" for key in keys)
        if changed and "env" not in self.accepted:
            raise ConfigError(
                f"The environment has changed since {self.folder.shown} began: "
                f"{first_few(changed, 10)} has another value. New trials would not compare with "
                "the others. Set it as it was, or start a new sweep.\n"
                f"To rank them together anyway: {self.resume_command('env')}"
            )
        if changed:
            self._record_change(f"environment ({first_few(changed, 10)})", restarts=True)
            self.current["environment"] = []
        sealed = self.current["environment"]
        known = [plan.config_of(each["overrides"]) for each in sealed]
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

    def changed_data(self, evidence: str) -> DataError:
        return DataError(
            f"The data has changed since {self.folder.shown} began: {evidence}. New trials would "
            "not compare with the others. Put the data back, or start a new sweep; if it is drawn "
            "at random, seed that.\n"
            f"To rank them together anyway: {self.resume_command('data')}"
        )

    def edited_code(self) -> str | None:
        """A warning, if the user's files are no longer those that the trials run."""
        kept = self.current["code_files"] if self._bases else {}
        roots = [root for root in sys.path if not Path(root).is_relative_to(self.folder.code)]
        names = code.edited(kept, code.importable(kept, roots))
        # A trial that failed early has stored no code, so any file may be the one that mends it.
        if not any(trial["status"] == Status.FAILED for trial in self.record["trials"]):
            names = self._used(names)
        if not names:
            return None
        return (
            f"Your code has changed since the sweep began: {first_few(names, 10)}. Its trials run "
            f"the copy in {Path(self.folder.shown, self.folder.code.name, self.current['code'])}.\n"
            "To run those that are left, and failed ones, with your edits: "
            f"{self.resume_command('code')}"
        )

    def _used(self, names: Sequence[str]) -> list[str]:
        """The files among `names` that this process or a trial has imported."""
        used = set(code.imported([Path.cwd()], self._packages)) if names else set()
        for folder in self.folder.path.glob("[0-9]*/code") if names else ():
            used |= {path.relative_to(folder).as_posix() for path in folder.rglob("*.py")}
        # The snapshot has `src/net.py` where a trial has `net.py`.
        return [name for name in names if any(f"/{name}".endswith(f"/{each}") for each in used)]

    def _record_change(self, what: str, restarts: bool = False) -> None:
        """Later trials get a basis of their own, unless none has used the present one."""
        started = (trial for trial in self.record["trials"] if trial["steps"] or "bases" in trial)
        if any(self.number in bases_of(trial) for trial in started):
            self._bases.append(copy.deepcopy(self.current) | {"changed": [], "restarts": False})
        self.current["changed"] = list(dict.fromkeys([*self.current["changed"], what]))
        self.current["restarts"] |= restarts

    def _new_basis(self, overlay: code.Sources) -> Basis:
        """A basis with a new copy of the code, in which `overlay` replaces the working folder's."""
        taken = {basis["code"] for basis in self._bases}
        kept = self.folder.code / next(str(n) for n in itertools.count() if str(n) not in taken)
        remove(kept)  # A command that was refused may have left it.
        with writing(kept):
            kept.mkdir(parents=True)
        code.Snapshot(kept).take(self._packages)
        code.write_sources(kept, overlay)
        paths = {file.relative_to(kept).as_posix(): file for file in sorted(kept.rglob("*.py"))}
        return Basis(
            changed=[],
            restarts=False,
            code=kept.name,
            code_files=code.digests(code.read_sources(paths)),
            environment=[],
            data_files={},
            any_data=False,
        )


class Guard:
    """Keeps each trial comparable with the others, as it starts and ends."""

    def __init__(self, state: SweepState, basis: BasisKeeper) -> None:
        self.state, self.basis = state, basis
        self._readings: dict[str, DataReading] = {}
        """What the first trial read from each data source."""
        self._weights: dict[str, tuple[int, str]] = {}
        """For each value of `init_from`, the first trial and the digest of what it read."""
        self._conflicts: dict[int, int | None] = {}
        """For each trial, an earlier one that read other data or weights under the same config."""
        self._configs: dict[int, Config] = {}
        """The configs of the trials that have started and have no fingerprint yet."""
        begun = [trial for trial in state.trials if not self._is_outdated(trial)]
        self.record_fingerprints(begun)
        for trial in begun:
            if (other := self._conflicts.get(trial["number"])) is not None:
                trial["caveat"] = f"read other data than trial {other}."

    def check_data(self, launcher: Launcher) -> None:
        """Raises if the data that earlier trials read now reads otherwise."""
        latest = list(self._readings.values())[-_MOST_REBUILT:]
        if (number := launcher.first_with_changed_data(latest)) is not None:
            raise self.basis.changed_data(f"it is not what trial {number} read")

    def before_trial(self, trial: TrialRecord, config: Config, launcher: Launcher) -> None:
        """Raises if the trial would read files that have changed."""
        self.basis.check_files(config, with_data=not launcher.has_data_for(config))
        self._configs[trial["number"]] = config
        folder = RunFolder(trial["dir"])
        if folder.is_run and self._is_outdated(trial):
            self.state.start_over(trial)
        elif folder.is_run and (why := _distrust_reason(trial)):
            raise trust.refusal(why, ["whatever the trial's folder names"])
        # A trial that failed before its first checkpoint keeps nothing of that attempt.
        earlier = bases_of(trial) if any(folder.checkpoints.glob("[!.]*")) else []
        trial["bases"] = sorted({*earlier, self.basis.number})

    def after_trial(self, trial: TrialRecord, launcher: Launcher) -> DataError | None:
        """Return an error if the trial read other data than the rest. A resume starts it over."""
        if not launcher.is_local:  # Trust the trial here too: it used another machine's cache.
            with trust.granted():
                _distrust_reason(trial)
        if (other := self._conflicts.get(trial["number"])) is None:
            return None
        evidence = f"read other data than trial {other}"
        if self.basis.current["any_data"]:
            trial["caveat"] = f"{evidence}."
            return None
        kept = self.state.start_over(trial).relative_to(self.state.folder.path)
        return self.basis.changed_data(f"this trial, now in {kept}, {evidence}")

    def record_fingerprints(self, trials: Iterable[TrialRecord]) -> None:
        """Note the data and weights that each trial has read, if any. Pass the earliest first."""
        for trial in (trial for trial in trials if trial["number"] not in self._conflicts):
            with suppress(StoreError, KeyError, TypeError, AttributeError):
                number, record = trial["number"], RunFolder(trial["dir"]).read_record()
                data, config = record["data"], self._configs.pop(number, None)
                config = config or self.state.plan.config_of(trial["overrides"])
                source = _data_source(config)
                first = self._readings.get(source) or DataReading(number, config.changed({}), data)
                other = None if first.agrees_with(data) else first.number
                self._readings[source] = first
                if weights := record.get("initial_weights"):
                    named = str(config.settings.init_from)
                    earlier, digest = self._weights.setdefault(named, (number, weights["digest"]))
                    other = other if digest == weights["digest"] else earlier
                self._conflicts[number] = other

    def _is_outdated(self, trial: TrialRecord) -> bool:
        """Whether the data or the environment has changed since the trial last ran."""
        later = self.state.record["bases"][max(bases_of(trial)) + 1 :]
        return any(basis["restarts"] for basis in later)


def _distrust_reason(trial: TrialRecord) -> str | None:
    with suppress(RunnerError):  # The trial reports a damaged folder itself.
        return SavedRun.read(RunFolder(trial["dir"])).distrust
    return None


def _data_source(config: Config) -> str:
    """All of the config that a fingerprint may depend on."""
    named = (config.shown if config.in_folder else config.values)["data"]
    loader, trainer = config.settings.loader, config.settings.trainer
    split, task = config.values["split"], config.shown["task"]
    return repr([named, split, task, loader.inputs, trainer.threads, trainer.devices])


def _uses_of_environment(config: Config) -> set[str]:
    keys = environment.keys_from_environment(config)
    return {f"{key}={lookup(config.tree, key)}" for key in keys} | config.environment


def _input_files(config: Config, with_data: bool) -> Iterator[tuple[str, Path]]:
    """Each input file with its name for messages, which holds no value from the environment."""
    keys = ("init_from", "data") if with_data else ("init_from",)
    sections = {key: config.values[key] for key in keys}
    for path, value in leaves(sections, in_lists=True):
        is_input = path == ("init_from",) or is_data_location(dotted(path))
        if is_input and isinstance(value, str) and path not in config.in_folder:
            parts = ("", "weights/best.safetensors") if path == ("init_from",) else ("",)
            for file in (Path(os.path.expanduser(value), part) for part in parts):  # noqa: PTH111
                if os.path.isfile(file):  # noqa: PTH113  # Path's raises for a long URL.
                    yield hide(value, config.environment), file


@lru_cache
def _digest_of_data(path: Path, size: int, _changed_at: int) -> str:
    """The file's SHA-256, sampled if it is over 256 MB. `_changed_at` only keys the cache."""
    digest, piece = hashlib.sha256(str(size).encode()), _HASHED_WHOLE // _PIECES
    with path.open("rb") as file:
        for start in range(0, size, max(piece, size // _PIECES)):
            file.seek(start)
            digest.update(file.read(piece))
    return digest.hexdigest()
