"""Trials as tasks on a Ray cluster. A cluster that runner starts listens only on loopback."""

from __future__ import annotations

import filecmp
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

from runner.common.files.addresses import address_of, local_copy
from runner.common.processes.signals import GRACE_VARIABLE
from runner.errors import ConfigError, import_extra
from runner.experiment.provenance.code import NOT_CODE
from runner.store.bucket import fetch_input, fetch_runs
from runner.sweep import trial
from runner.sweep.folder import SweepFolder
from runner.sweep.launchers.base import Launcher, Requirements, TrialExit, WatchedTrial

if TYPE_CHECKING:
    from ray import ObjectRef

_SECONDS_BETWEEN_COUNTS = 2
_SHIP_ALL = {
    "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1",
    "RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES": "",
}
"""Without these variables, Ray silently omits what a .gitignore or its own list excludes."""


class Ray(Launcher):
    """Runs each trial as a Ray task. conf/launcher/ray.yaml explains the arguments."""

    poll_seconds = 0.05
    shares_files = False

    def __init__(
        self,
        address: str | None = None,
        cpus: float | None = None,
        gpus: float | None = None,
        resources: dict[str, float] | None = None,
        ship: Sequence[str] = (),
        runtime_env: dict[str, object] | None = None,
    ) -> None:
        self.address = address or os.environ.get("RAY_ADDRESS") or "local"
        self.cpus, self.gpus, self.resources = cpus, gpus, resources or {}
        self.ship, self.runtime_env = ship, runtime_env or {}
        if (cpus is not None and cpus <= 0) or (gpus or 0) < 0:
            raise ConfigError("launcher.cpus must be above 0, and launcher.gpus 0 or more.")
        self._tasks: dict[ObjectRef, trial.TrialSpec] = {}
        self._cancelled: set[ObjectRef] = set()
        self._cleanup = ExitStack()

    def open(self, folder: SweepFolder, needs: Requirements) -> str:
        self._ray = ray = import_ray(private=self.address == "local")
        self._needs = needs
        staged = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="runner-"))
        self._shipped = stage_files(Path.cwd(), self.ship, Path(staged))
        self._connect(self.runtime_env | ({"working_dir": staged} if self._shipped else {}))
        cpus, gpus = self.cpus or needs.cores, self.gpus
        if gpus is None:
            takes_gpu = "auto" in needs.device_names and ray.cluster_resources().get("GPU")
            gpus = needs.devices if needs.names_gpu or takes_gpu else 0
        options = {"num_cpus": cpus, "num_gpus": gpus, "resources": self.resources}
        self._task = ray.remote(**options, max_retries=0)(_run)
        amounts = {"CPU": cpus, "GPU": gpus, **self.resources}
        self._demand = {name: amount for name, amount in amounts.items() if amount}
        self._limits = needs.thread_limits(int(cpus))
        # Ray would otherwise give each of a trial's processes all the task's CPUs.
        self._limits.setdefault("OMP_NUM_THREADS", self._limits["OPENBLAS_NUM_THREADS"])
        if not gpus:  # Ray leaves every GPU visible to a task that asks for none.
            self._limits["CUDA_VISIBLE_DEVICES"] = ""
        demand = ", ".join(f"{amount:g} {name}" for name, amount in self._demand.items())
        if self._count_jobs():
            return f"on Ray with {demand} each"
        if self.address == "local":
            raise ConfigError(
                f"A trial needs {demand}, which this machine doesn't have. Lower launcher.cpus "
                "or launcher.gpus, or name a cluster with launcher.address."
            )
        return f"on Ray with {demand} each, once a node that has as much joins"

    def _connect(self, runtime_env: dict[str, object]) -> None:
        from unittest import mock  # Slow to import, and a local sweep loads this file too.

        ray, private = self._ray, self.address == "local"
        if ray.is_initialized():
            raise ConfigError(
                "This process is connected to Ray already. Call ray.shutdown() first."
            )
        options = {"log_to_driver": False, "logging_level": logging.ERROR}
        options |= {"include_dashboard": False} if private else {}
        self._cleanup.callback(ray.shutdown)
        nodes = private_nodes() if private else nullcontext()
        ours = signal.getsignal(signal.SIGTERM)
        try:
            with nodes, mock.patch.dict(os.environ, _SHIP_ALL):
                ray.init(self.address, runtime_env=runtime_env, **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"Ray can't be used at '{self.address}': {str(error).strip().splitlines()[0]}\n"
                "Check launcher.address, or set it to `local` to start Ray on this machine."
            ) from None
        if signal.getsignal(signal.SIGTERM) is not ours:  # Ray's handler lets no trial save.
            signal.signal(signal.SIGTERM, ours)

    def _count_jobs(self) -> int:
        """How many trials the nodes have room for. That changes as nodes come and go."""
        room = sum(
            min(int(node["Resources"].get(name, 0) / n) for name, n in self._demand.items())
            for node in self._ray.nodes()
            if node["Alive"]
        )
        self.jobs = self._needs.jobs(room)
        self._counted_at: float = time.monotonic()
        return room

    def start(self, spec: trial.TrialSpec) -> None:
        names = (*spec.config.environment, GRACE_VARIABLE)
        read = {name: os.environ[name] for name in names if name in os.environ}
        places = (
            address_of(spec.folder),
            address_of(spec.code) if any(spec.code.iterdir()) else None,
        )
        task = self._task.remote(spec, read | self._limits, Path.cwd(), self._shipped, *places)
        self._tasks[task] = spec

    def ended(self) -> dict[int, TrialExit]:
        if time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._count_jobs()
        ready, _ = self._ray.wait(list(self._tasks), num_returns=len(self._tasks), timeout=0)
        specs = {task: self._tasks.pop(task) for task in ready}
        exits = {spec.number: self._exit_of(task, spec) for task, spec in specs.items()}
        fetch_runs([spec.folder for spec in specs.values()], "curves", "work")
        return exits

    def _exit_of(self, task: ObjectRef, spec: trial.TrialSpec) -> TrialExit:
        errors = self._ray.exceptions
        try:
            exit, files = self._ray.get(task)
            for name, content in files.items():
                spec.folder.with_name(name).write_bytes(content)
            return cast(TrialExit, exit)
        except (errors.WorkerCrashedError, errors.NodeDiedError, errors.ObjectLostError):
            return TrialExit("Its Ray worker or node was lost.", lost=True)
        except errors.RayError as error:
            cause = getattr(error, "cause", error)
            said = f"{type(cause).__name__}: {str(cause).strip()[-600:]}"
            return TrialExit(f"Ray could not run it. {said}")

    def stop(self) -> None:
        for task in self._tasks.keys() - self._cancelled:
            self._ray.cancel(task)
            self._cancelled.add(task)

    def kill(self) -> None:
        for task in self._tasks:
            self._ray.cancel(task, force=True)  # A trial ends with its worker.

    def close(self) -> None:
        self._cleanup.close()


def stage_files(home: Path, more: Sequence[str], destination: Path) -> list[str]:
    """Copy the Python files under `home`, and the paths in `more`. Returns their relative names."""
    files = [path for path in _walk(home) if path.suffix == ".py"]
    for name in more:
        path = Path(os.path.normpath(home / name))
        if not (path.exists() and path.is_relative_to(home)):
            raise ConfigError(f"launcher.ship names '{name}', which is not in the working folder.")
        files += _walk(path) if path.is_dir() else [path]
    names = [path.relative_to(home).as_posix() for path in dict.fromkeys(files)]
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(home / name, destination / name)
    return names


def import_ray(private: bool) -> ModuleType:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if private and "ray" not in sys.modules:
        # Despite its name, this is how Ray is told to use loopback, on Linux as well.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return import_extra("ray", "ray")


@contextmanager
def private_nodes() -> Iterator[None]:
    """Nodes that are started inside use loopback, and have no dashboard process.

    Ray starts that process even with the dashboard and usage statistics off, and it then asks the
    cloud providers' metadata addresses where it is running. There is no setting against that.
    """
    from unittest import mock

    import_ray(private=True)
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _walk(top: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(top):
        if Path(folder) != top and NOT_CODE & {*folders, *files}:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        yield from (path for name in files if (path := Path(folder, name)).is_file())


def _has_same_files(home: Path, shipped: Path, names: Sequence[str]) -> bool:
    """Whether this machine has the working folder too, just as it was sent."""
    return home.is_dir() and len(filecmp.cmpfiles(home, shipped, names, False)[0]) == len(names)


def _run(
    spec: trial.TrialSpec,
    environment: dict[str, str],
    home: Path,
    shipped: list[str],
    address: str | None,
    code_address: str | None,
) -> tuple[TrialExit, dict[str, bytes]]:
    """Run a trial on a worker, in a process of its own, as Ray's workers outlive their tasks.

    A trial with an `address` works in this node's copy, and returns its reply and its log by name.
    """
    if address:
        fetch_runs([address], "records", "work")
        code = fetch_input(code_address) if code_address else spec.code
        spec = replace(spec, folder=local_copy(address, "work"), code=code)
        spec.folder.parent.mkdir(parents=True, exist_ok=True)
    elif not SweepFolder(spec.folder.parent).is_sweep:
        lacks = f"This Ray node doesn't have {spec.folder.parent}."
        fix = "Put sweep.dir in a bucket, or on storage that every node has at the same path."
        return TrialExit(f"{lacks} {fix}"), {}
    workdir = home if _has_same_files(home, Path.cwd(), shipped) else Path.cwd()
    watched = WatchedTrial(spec, partial(trial.spawn, spec, environment, workdir), environment)
    cancelled, exit = False, None
    while exit is None:
        try:
            if cancelled:
                watched.stop()
            exit = watched.wait()
        except KeyboardInterrupt:  # This is how Ray cancels a task.
            cancelled = True
    files = {}
    for path in filter(Path.exists, (spec.reply.path, spec.log) if address else ()):
        files[path.name] = path.read_bytes()
        path.unlink()
    return exit, files
