"""Trials as tasks on a Ray cluster."""

import logging
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from runner.errors import ConfigError
from runner.sweep import trial
from runner.sweep.folder import SweepFolder
from runner.sweep.launchers import shipping
from runner.sweep.launchers.base import Ending, Launcher, Needs
from runner.sweep.launchers.ray_cluster import import_ray, private_nodes

_SECONDS_BETWEEN_COUNTS = 2


class Ray(Launcher):
    """Without an `address` or RAY_ADDRESS, it starts a cluster on this machine."""

    pause = 0.05

    def __init__(
        self,
        address: str | None = None,
        cpus: float | None = None,
        gpus: float | None = None,
        resources: dict[str, float] | None = None,
        ship: Sequence[str] = (),
        runtime_env: dict[str, Any] | None = None,
    ) -> None:
        self.address = address or os.environ.get("RAY_ADDRESS") or "local"
        self.cpus, self.gpus, self.resources = cpus, gpus, resources or {}
        self.ship, self.runtime_env = ship, runtime_env or {}
        if (cpus is not None and cpus <= 0) or (gpus or 0) < 0:
            raise ConfigError("launcher.cpus must be above 0, and launcher.gpus 0 or more.")
        self._tasks: dict[Any, int] = {}
        self._cancelled: set[Any] = set()
        self._undo = ExitStack()

    def open(self, folder: SweepFolder, needs: Needs) -> str:
        self._ray = ray = import_ray(private=self.address == "local")
        staged = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="runner-")))
        self._shipped = shipping.gather(Path.cwd(), self.ship, staged)
        self._environment = self.runtime_env | (
            {"working_dir": str(staged)} if self._shipped else {}
        )
        self._connect()
        there = ray.cluster_resources()
        wants_gpu = needs.insists_on_gpu or (
            "auto" in needs.values("trainer.device") and there.get("GPU")
        )
        cpus = needs.cores if self.cpus is None else self.cpus
        gpus = (needs.devices if wants_gpu else 0) if self.gpus is None else self.gpus
        self._asked = {"CPU": cpus, "GPU": gpus} | self.resources
        self._needs, self._counted_at = needs, 0.0
        self._limits = trial.limits(max(1, int(cpus) - needs.workers), needs.devices)
        # Or Ray sets it to all the task's CPUs, for each of a trial's processes.
        self._limits.setdefault("OMP_NUM_THREADS", self._limits["OPENBLAS_NUM_THREADS"])
        self._task = ray.remote(
            num_cpus=cpus, num_gpus=gpus, resources=self.resources, max_retries=0
        )(_run)
        said = ", ".join(f"{amount:g} {name}" for name, amount in self._asked.items() if amount)
        if not self._count_jobs():
            if self.address == "local":
                raise ConfigError(
                    f"A trial needs {said}, which this machine doesn't have. Lower launcher.cpus "
                    "or launcher.gpus, or name a cluster with launcher.address."
                )
            return f"on Ray with {said} each, once a node that has as much joins"
        return f"on Ray with {said} each"

    def _connect(self) -> None:
        ray, private = self._ray, self.address == "local"
        if ray.is_initialized():
            raise ConfigError(
                "This process is connected to Ray already. Call ray.shutdown() first."
            )
        options = {"log_to_driver": False, "logging_level": logging.ERROR}
        options |= {"include_dashboard": False} if private else {}
        self._undo.callback(ray.shutdown)
        ours = signal.getsignal(signal.SIGTERM)
        try:
            with private_nodes() if private else nullcontext():
                ray.init(self.address, runtime_env=self._environment, **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"Ray can't be used at '{self.address}': {str(error).strip().splitlines()[0]}\n"
                "Check launcher.address, or set it to `local` to start Ray on this machine."
            ) from None
        if signal.getsignal(signal.SIGTERM) is not ours:  # Ray's exits, and lets no trial save.
            signal.signal(signal.SIGTERM, ours)

    def _count_jobs(self) -> int:
        """How many trials the nodes have room for. That changes as nodes come and go."""
        room = sum(
            min(int(node["Resources"].get(name, 0) / n) for name, n in self._asked.items() if n)
            for node in self._ray.nodes()
            if node["Alive"]
        )
        self.jobs = int(max(1, min(self._needs.jobs or room, self._needs.count)))
        self._counted_at = time.monotonic()
        return room

    def start(self, order: trial.Order) -> None:
        read = {name: os.environ[name] for name in order.config.environment if name in os.environ}
        task = self._task.remote(order, read | self._limits, Path.cwd(), self._shipped)
        self._tasks[task] = order.number

    def ended(self) -> dict[int, Ending]:
        if time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._count_jobs()
        ready, _ = self._ray.wait(list(self._tasks), num_returns=len(self._tasks), timeout=0)
        return {self._tasks.pop(task): self._ending(task) for task in ready}

    def _ending(self, task: Any) -> Ending:
        errors = self._ray.exceptions
        try:
            return self._ray.get(task)
        except (errors.WorkerCrashedError, errors.NodeDiedError, errors.ObjectLostError):
            return Ending("Its Ray worker or node was lost.", lost=True)
        except errors.RayError as error:
            cause = getattr(error, "cause", error)
            return Ending(
                f"Ray could not run it. {type(cause).__name__}: {str(cause).strip()[-600:]}"
            )

    def stop(self) -> None:
        for task in self._tasks.keys() - self._cancelled:
            self._ray.cancel(task)
            self._cancelled.add(task)

    def close(self) -> None:
        self._undo.close()


def _run(order: trial.Order, environment: dict[str, str], home: Path, shipped: list[str]) -> Ending:
    """On a worker. The trial gets a process of its own, as Ray's outlive their tasks."""
    if not (order.folder.parent / "sweep.json").is_file():
        return Ending(
            f"This Ray node doesn't have {order.folder.parent}. Put sweep.dir on storage that "
            "every node has at the same path."
        )
    here = Path.cwd()
    process = trial.spawn(
        order, environment, home if shipping.has_the_same(home, here, shipped) else here
    )
    cancelled = False
    while process.poll() is None:
        try:
            if cancelled:
                process.terminate()
            time.sleep(0.05)
        except KeyboardInterrupt:  # This is how Ray cancels a task.
            cancelled = True
    return Ending.of(process.returncode)
