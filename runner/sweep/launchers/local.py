"""Trials on this machine, each in its own process."""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path

from runner.errors import ConfigError, UserError
from runner.sweep import checks, trial
from runner.sweep.folder import SweepFolder
from runner.sweep.launchers import forking
from runner.sweep.launchers.base import Ending, Launcher, Needs
from runner.sweep.launchers.shared_data import SharedData

_SECONDS_TO_REHEARSE = 10


class Local(Launcher):
    """`fork` starts trials as copies of a warm process, where that is safe."""

    def __init__(self, fork: bool = True, share_data: bool = True) -> None:
        self.fork, self.share_data = fork, share_data
        self._shared = SharedData()
        self._running: dict[int, tuple[int, BaseProcess | subprocess.Popen[bytes]]] = {}
        """Each trial's slot and process."""
        self._undo = ExitStack()

    def rehearse(self, needs: Needs) -> None:
        import torch
        from threadpoolctl import threadpool_limits

        self._divide(needs)
        self.fork = self.fork and forking.ready_to_fork()
        if not self.fork:
            return
        # Copies inherit these, where a fresh process would read them from the environment.
        threads = int(self._limits["OPENBLAS_NUM_THREADS"])
        self._undo.callback(torch.set_num_threads, torch.get_num_threads())
        self._undo.enter_context(threadpool_limits(threads, "blas"))
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        if self.share_data:
            self._shared = SharedData.of(needs.examples)
        self.fork = forking.ready_to_fork()
        if self.fork:
            self._build_in_a_copy(needs.examples)

    def _divide(self, needs: Needs) -> None:
        import torch

        from runner.common.devices import usable_cores

        cores, devices = usable_cores(), set(needs.values("trainer.device"))
        self._gpus = visible_gpus() if devices & {"auto", "cuda"} else []
        self._devices = needs.devices
        if self._gpus:
            fit = len(self._gpus) // needs.devices
        elif devices - {"auto", "cpu"} or ("auto" in devices and torch.backends.mps.is_available()):
            fit = 1  # One device, which the user named.
        else:
            fit = cores // needs.cores
        if any(":" in device for device in devices):
            self._gpus = []
        self.jobs = int(max(1, min(needs.jobs or fit, needs.count)))
        self._cores = max(1, cores // self.jobs - needs.workers)
        self._limits = trial.limits(self._cores, needs.devices)

    def _build_in_a_copy(self, examples: Sequence[checks.Example]) -> None:
        """In a copy, which may crash or open a GPU without harm. Slow builds go unchecked."""
        ours, theirs = multiprocessing.Pipe(duplex=False)

        def build() -> None:
            loaded = set(sys.modules)
            try:
                for point, config in examples:
                    checks.build(point, self._shared.given_to(config))
            except UserError as error:
                theirs.send(str(error))
            theirs.send([name for name in list(sys.modules) if name not in loaded])

        process = forking.fork(build, Path(os.devnull), self._environment(0))
        theirs.close()
        answer: str | list[str] = []
        try:
            with ours, suppress(EOFError):
                answer = ours.recv() if ours.poll(_SECONDS_TO_REHEARSE) else []
        finally:
            process.kill()
            process.join()
        if isinstance(answer, str):
            raise ConfigError(answer)
        self.learn(answer)

    def open(self, folder: SweepFolder, needs: Needs) -> str:
        gpus, cores = len(self._gpus), self._cores
        place = (
            f"on {gpus} GPU{'s' * (gpus > 1)}"
            if gpus
            else f"with {cores} core{'s' * (cores > 1)} each"
        )
        return place if self.fork else f"{place}, spawned"

    def _environment(self, slot: int) -> dict[str, str]:
        if len(self._gpus) < self._devices:
            return self._limits
        first = slot * self._devices
        own = (self._gpus[(first + n) % len(self._gpus)] for n in range(self._devices))
        return self._limits | {"CUDA_VISIBLE_DEVICES": ",".join(own)}

    def start(self, order: trial.Order) -> None:
        slot = min(set(range(self.jobs)) - {slot for slot, _ in self._running.values()})
        environment = self._environment(slot)
        process: BaseProcess | subprocess.Popen[bytes]
        if self.fork:
            order = replace(order, config=self._shared.given_to(order.config))
            process = forking.fork(lambda: trial.carry_out(order), order.log, environment)
        else:
            process = trial.spawn(order, environment)
        self._running[order.number] = slot, process

    def ended(self) -> dict[int, Ending]:
        found = {}
        for number, (_, process) in list(self._running.items()):
            code = process.exitcode if isinstance(process, BaseProcess) else process.poll()
            if code is not None:
                found[number] = Ending.of(code)
                del self._running[number]
        return found

    def stop(self) -> None:
        for _, process in self._running.values():
            process.terminate()

    def learn(self, imported: Sequence[str]) -> None:
        if self.fork and forking.import_ahead(imported):
            self.fork = forking.ready_to_fork()

    def close(self) -> None:
        for _, process in self._running.values():
            process.kill()
            process.join() if isinstance(process, BaseProcess) else process.wait()
        self._undo.close()


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Counting them doesn't start CUDA."""
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [str(n) for n in range(count)] if named is None else named.split(",")[:count]
